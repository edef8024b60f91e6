"""What the pool remembers of each content, while it is cached and for a while after.

A *content* is one key: a block hash within a cache group. It has a dense id for as long as it is
remembered. Once its last copy is evicted it is a *ghost*, and a fixed number of evictions later it
is forgotten and its id is reused. That bounds memory however long the pool runs.
"""

from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Floats, Int32s, Int64s
from wakman.jit import portable

_ODD = 0x2545F4914F6CDD1D


class History(NamedTuple):
    """The first four arrays are by content id."""

    key: Int64s
    uses: Int32s
    """Requests that stored or hit the content since it was last forgotten."""
    used_at: Floats
    """When it was last stored, hit or released."""
    block: Int32s
    """The oldest block that holds it, which is the one that gets hit. NONE for a ghost."""
    ghosts: Int32s
    """A ring of the latest evictions, with NONE where the content has returned."""
    evictions: Int64s
    """One number: the contents evicted so far."""
    ghost_slot: Int32s
    buckets: Int32s
    link: Int32s
    """The next content in the same bucket, or the next unused id."""
    unused: Int32s
    """One number: the first unused id."""


def create(blocks: int, ghosts: int) -> History:
    ghosts = max(ghosts, 1)
    ids = blocks + ghosts
    return History(
        key=np.empty(ids, np.int64),
        uses=np.zeros(ids, np.int32),
        used_at=np.zeros(ids),
        block=np.empty(ids, np.int32),
        ghosts=np.full(ghosts, NONE, np.int32),
        evictions=np.zeros(1, np.int64),
        ghost_slot=np.empty(ids, np.int32),
        buckets=np.full(1 << ids.bit_length(), NONE, np.int32),
        link=np.arange(1, ids + 1, dtype=np.int32),
        unused=np.zeros(1, np.int32),
    )


@portable
def key_of(block_hash: int, group: int) -> int:
    return block_hash ^ (group * _ODD)


@portable
def _bucket(history: History, key: int) -> int:
    # Consecutive keys, as a trace gives a chain, get consecutive buckets and share cache lines.
    return ((((key >> 8) * _ODD) >> 32) + (key & 255)) & (len(history.buckets) - 1)


@portable
def find(history: History, key: int) -> int:
    content = history.buckets[_bucket(history, key)]
    while content != NONE and history.key[content] != key:
        content = history.link[content]
    return content


@portable
def recall(history: History, key: int) -> int:
    """The id of a content that is about to be stored: its old one, or else a new one."""
    content = find(history, key)
    if content == NONE:
        content = history.unused[0]
        history.unused[0] = history.link[content]
        bucket = _bucket(history, key)
        history.link[content] = history.buckets[bucket]
        history.buckets[bucket] = content
        history.key[content] = key
        history.uses[content] = 0
        history.block[content] = NONE
    elif history.block[content] == NONE:
        history.ghosts[history.ghost_slot[content]] = NONE
    return content


@portable
def bury(history: History, content: int) -> None:
    """Make a ghost of a content whose last copy is gone."""
    slot = history.evictions[0] % len(history.ghosts)
    history.evictions[0] += 1
    forget_ghost(history, slot)
    history.ghosts[slot] = content
    history.ghost_slot[content] = slot


@portable
def forget_ghost(history: History, slot: int) -> None:
    content = history.ghosts[slot]
    if content == NONE:
        return
    history.ghosts[slot] = NONE
    bucket = _bucket(history, history.key[content])
    ahead = history.buckets[bucket]
    if ahead == content:
        history.buckets[bucket] = history.link[content]
    else:
        while history.link[ahead] != content:
            ahead = history.link[ahead]
        history.link[ahead] = history.link[content]
    history.link[content] = history.unused[0]
    history.unused[0] = content
