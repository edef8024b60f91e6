"""What the pool remembers of each content, while it is cached and for a while after.

A *content* is one key: a block hash within a cache group. A content has a dense id for as long as
it is remembered, and becomes a *ghost* when its last copy is evicted. A fixed number of evictions
later the ghost is forgotten and its id reused, so memory stays bounded however long the pool runs.
"""

from typing import NamedTuple

import numpy as np

from wakman.arrays import HASH_FACTOR, NONE, Floats, Int32s, Int64s, columns
from wakman.jit import jitable
from wakman.jit.prefetch import prefetch

MAX_USES = 2**30
"""Use counts saturate here, so that they cannot overflow."""

FORGOTTEN, FRESH = range(2)
_LOOK_AHEAD = 32
CACHED_ROWS = 16_384
"""A history up to this long stays in the processor's cache, so prefetching would not pay."""


class History(NamedTuple):
    """A hash table of contents, and the ghost list. The first four arrays are by content id."""

    key: Int64s
    uses: Int32s
    """Requests that stored or hit the content since it was last forgotten."""
    used_at: Floats
    """When the content was last stored, hit or released."""
    block: Int32s
    """The oldest block that holds the content, which is the one that gets hit. NONE for a ghost."""
    ghosts: Int32s
    """A ring of the latest evictions, with NONE where the content has returned."""
    evictions: Int64s
    """One number: the contents evicted so far."""
    ghost_slot: Int32s
    buckets: Int32s
    link: Int32s
    """The next content in the same bucket. For a forgotten id, the one forgotten before it."""
    unused: Int64s
    """Two numbers: the id that was forgotten last or NONE, and the first that was never used."""


def create(blocks: int, ghosts: int) -> History:
    ghosts = max(ghosts, 1)
    ids = blocks + ghosts
    # While the buckets stay in the processor's cache, a collision costs more than a spare bucket.
    buckets = (4 if ids <= CACHED_ROWS else 2) << ids.bit_length()
    key, used_at, uses, block, ghost_slot, link = columns(ids, np.int64, float, *[np.int32] * 4)
    return History(
        key=key,
        uses=uses,
        used_at=used_at,
        block=block,
        ghosts=np.full(ghosts, NONE, np.int32),
        evictions=np.zeros(1, np.int64),
        ghost_slot=ghost_slot,
        buckets=np.full(buckets, NONE, np.int32),
        link=link,
        unused=np.array([NONE, 0], np.int64),
    )


@jitable
def key_of(block_hash: int, group: int) -> int:
    return block_hash ^ (group * HASH_FACTOR)


@jitable
def _bucket(history: History, key: int) -> int:
    # Consecutive keys, as a trace gives a chain, get consecutive buckets and share cache lines.
    return (((key >> 16) * HASH_FACTOR >> 32) + key) & (len(history.buckets) - 1)


@jitable
def find(history: History, key: int) -> int:
    content = history.buckets[_bucket(history, key)]
    while content != NONE and history.key[content] != key:
        content = history.link[content]
    return content


@jitable
def fetch(history: History, hashes: Int64s, group: int) -> None:
    """Prefetch the hash table's entries for these hashes, so that the cache misses overlap."""
    if len(history.key) > CACHED_ROWS:
        for block_hash in hashes:
            prefetch(history.key, history.buckets[_bucket(history, key_of(block_hash, group))])


@jitable
def store(history: History, key: int, block: int) -> tuple[int, int]:
    """Count a use. Return the content's id, and the block that already holds it or NONE."""
    content = find(history, key)
    if content == NONE:
        content, bucket = history.unused[FORGOTTEN], _bucket(history, key)
        if content == NONE:
            content = history.unused[FRESH]
            history.unused[FRESH] += 1
        else:
            history.unused[FORGOTTEN] = history.link[content]
        history.link[content] = history.buckets[bucket]
        history.buckets[bucket] = content
        history.key[content], history.uses[content], history.block[content] = key, 1, block
        return content, NONE
    count_use(history, content)
    holder = history.block[content]
    if holder == NONE:
        history.ghosts[history.ghost_slot[content]] = NONE
        history.block[content] = block
    return content, holder


@jitable
def count_use(history: History, content: int) -> None:
    history.uses[content] = min(history.uses[content] + 1, MAX_USES)


@jitable
def add_ghosts(history: History, contents: Int32s) -> None:
    """Add contents whose last copy is gone to the ghost list, and forget its oldest."""
    ghosts, unused = history.ghosts, history.unused[FORGOTTEN]
    slot = history.evictions[0] % len(ghosts)
    for content in contents:
        prefetch(history.key, ghosts[min(slot + _LOOK_AHEAD, len(ghosts) - 1)])
        if ghosts[slot] != NONE:
            unused = _forget(history, ghosts[slot], unused)
        ghosts[slot], history.ghost_slot[content] = content, slot
        slot = slot + 1 if slot + 1 < len(ghosts) else 0
    history.evictions[0] += len(contents)
    history.unused[FORGOTTEN] = unused


@jitable
def forget_ghosts(history: History) -> None:
    for slot in range(len(history.ghosts)):
        if history.ghosts[slot] != NONE:
            last = history.unused[FORGOTTEN]
            history.unused[FORGOTTEN] = _forget(history, history.ghosts[slot], last)
            history.ghosts[slot] = NONE


@jitable
def _forget(history: History, content: int, unused: int) -> int:
    """Unlink a ghost, put its id before the list of `unused` ids, and return it."""
    bucket = _bucket(history, history.key[content])
    ahead = history.buckets[bucket]
    if ahead == content:
        history.buckets[bucket] = history.link[content]
    else:
        while history.link[ahead] != content:
            ahead = history.link[ahead]
        history.link[ahead] = history.link[content]
    history.link[content] = unused
    return content
