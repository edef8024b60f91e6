"""The block table: what is known about every block, kept up to date under every policy.

A block is *in use* (held by a request) or *free*. A free block is *evictable* if it has a content,
and *empty* if it has none. Policies get a view of the table that they can only read. A policy that
takes over builds its own state from here, so it starts warm.
"""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s, Records, columns, read_only
from wakman.cache import history
from wakman.cache.history import History
from wakman.cache.layout import FULL, MAX_GROUPS, Layout
from wakman.cache.specs import WINDOW, specs_of
from wakman.errors import PolicyError
from wakman.jit import gil_kernel, jitable
from wakman.jit.prefetch import prefetch

GHOST_POOLS = 8
"""How many pools' worth of evicted contents are remembered."""

EMPTY, EVICTABLE, _RELEASES = range(3)


class BlockTable(NamedTuple):
    """The state of every block in a pool, which a policy can only read.

    Blocks are numbered from 0, and the arrays from `refs` to `previous_copy` are indexed by block.
    A *content* is what a block caches: a block hash within a cache group. `history.uses` and
    `history.used_at` are indexed by content, and outlast its eviction for a while. The first counts
    the requests that stored or hit a content, and the second has when it was last used or released.
    """

    capacity: int
    """The number of blocks, of all cache groups together."""
    block_size: int
    """The tokens in a block. In a planned layout, that is a block of group 0."""
    layout: Layout
    """The cache groups. Where no group has full attention, the first counts as a full one."""
    specs: Records
    """Each group's rules."""
    hits_replies: bool
    """Whether a hit can end within a reply, for which every window group must cache replies."""
    refs: Int32s
    """How many requests hold the block."""
    content: Int32s
    """The block's index into the arrays of `history`, or -1 if the block caches nothing."""
    position: Int32s
    """The block's place in its chain, from 0, counted in blocks of `block_size` tokens."""
    group: Int32s
    """The block's cache group."""
    release_number: Int64s
    """The block's place in the order of release. A chain's tail is released first."""
    next_copy: Int32s
    previous_copy: Int32s
    """The blocks that hold the same content form a ring, in order of age."""
    part: Int32s
    """In a group with smaller blocks: how many blocks follow this one at the same position."""
    history: History
    empty_blocks: Int32s
    """A stack of the free blocks that cache nothing."""
    counts: Int64s
    """Empty blocks, evictable blocks, and releases so far."""
    scratch: Int32s
    """Working space."""

    def uses(self, block: int) -> int:
        """Return how many requests have stored or hit this block's content, or 0 if it has none."""
        content = self.content[block]
        # With no branch, the processor can fetch many blocks' counts at once.
        return self.history.uses[max(content, 0)] * (content != NONE)

    def free_count(self) -> int:
        """Return how many blocks no request holds."""
        return self.counts[EMPTY] + self.counts[EVICTABLE]


def create(
    capacity: int, block_size: int, ghost_pools: int = GHOST_POOLS, layout: Layout = FULL
) -> BlockTable:
    refs, content, position, group, release_number, next_copy, previous_copy = columns(
        capacity, *[np.int32] * 4, np.int64, np.int32, np.int32
    )
    content[:] = NONE
    specs, full = specs_of(layout, block_size), max(layout.full_groups, 1)
    return BlockTable(
        capacity=capacity,
        block_size=block_size,
        layout=Layout(full, len(specs) - full, layout.window_tokens, layout.dense),
        specs=specs,
        hits_replies=layout.dense or WINDOW not in specs["kind"],
        refs=refs,
        content=content,
        position=position,
        group=group,
        release_number=release_number,
        next_copy=next_copy,
        previous_copy=previous_copy,
        part=np.zeros(capacity if specs["parts"].max() > 1 else 0, np.int32),
        history=history.create(capacity, ghost_pools * capacity),
        empty_blocks=np.arange(capacity - 1, -1, -1, dtype=np.int32),
        counts=np.array([capacity, 0, 0], np.int64),
        scratch=np.empty(capacity + 1, np.int32),
    )


def view_of(table: BlockTable) -> BlockTable:
    """Return the table as policies get it: always up to date, and read-only."""
    return _viewed(table)._replace(history=_viewed(table.history))


def _viewed(fields: Any) -> Any:
    return fields._make(read_only(x) if isinstance(x, np.ndarray) else x for x in fields)


def evictable_blocks(table: BlockTable) -> Int32s:
    """Return every evictable block, in order of release."""
    keys, bits = np.empty(table.counts[EVICTABLE] + 1, np.int64), table.capacity.bit_length()
    _write_sort_keys(table.refs, table.content, table.release_number, table.counts, bits, keys)
    keys[:-1].sort()
    return keys[:-1].astype(np.int32) & (1 << bits) - 1


@gil_kernel
def _write_sort_keys(
    refs: Int32s, content: Int32s, release_number: Int64s, counts: Int64s, bits: int, out: Int64s
) -> None:
    """Write keys that sort by release, with the block in the low `bits`. `out` needs one spare."""
    count, longest_ago = 0, -(1 << 62 - bits)
    for block in range(len(refs)):
        out[count] = max(release_number[block] - counts[_RELEASES], longest_ago) << bits | block
        count += (refs[block] == 0) & (content[block] != NONE)


@jitable
def cached_block(table: BlockTable, block_hash: int, group: int) -> int:
    """Return the block that a hit on this hash would get, or NONE."""
    content = history.find(table.history, history.key_of(block_hash, group))
    return NONE if content == NONE else table.history.block[content]


@jitable
def cached_at(table: BlockTable, hashes: Int64s, group: int, index: int) -> int:
    """Return the cached block at this index of a group's own chain, or NONE."""
    position, part = _place_of(table, group, index)
    return cached_block(table, hashes[position], tag_of(group, part))


@jitable
def tag_of(group: int, part: int) -> int:
    """Return the tag that sets a block's key apart from others with the same hash."""
    return group + MAX_GROUPS * part


@jitable
def part_of(table: BlockTable, block: int) -> int:
    return table.part[block] if table.specs[table.group[block]]["parts"] > 1 else 0


@jitable
def index_of(table: BlockTable, block: int) -> int:
    """Return how many of its own group's blocks come before a block in its chain."""
    end = (table.position[block] + 1) * table.block_size
    return end // table.specs[table.group[block]]["size"] - 1 - part_of(table, block)


@jitable
def _place_of(table: BlockTable, group: int, index: int) -> tuple[int, int]:
    """Return the position in which a group's block ends, and its part."""
    size = table.specs[group]["size"]
    if size == table.block_size:
        return index, 0
    position = ((index + 1) * size - 1) // table.block_size
    return position, (position + 1) * table.block_size // size - 1 - index


@jitable
def claim(table: BlockTable, blocks: Int32s, is_hit: bool, now: float) -> int:
    """Hold cached blocks. Write those that were evictable to `scratch`, and return their number."""
    count = 0
    for block in blocks:
        table.scratch[count] = block
        count += int(table.refs[block] == 0)
        table.refs[block] += 1
        if is_hit:
            content = table.content[block]
            history.count_use(table.history, content)
            table.history.used_at[content] = now
    table.counts[EVICTABLE] -= count
    return count


@jitable
def take_empty(table: BlockTable, out: Int32s) -> int:
    """Hold as many empty blocks as there are and `out` has room for, and return their number."""
    empty = table.counts[EMPTY]
    count = min(len(out), empty)
    for index in range(count):
        out[index] = block = table.empty_blocks[empty - 1 - index]
        table.refs[block] = 1
    table.counts[EMPTY] -= count
    for index in range(count, len(out)):
        out[index] = NONE  # So that a policy which chooses too few victims is caught.
    return count


@jitable
def evict(table: BlockTable, victims: Int32s) -> None:
    """Drop the victims' contents, and hold the blocks. The pool has no empty block."""
    count = 0
    fetch(table, victims)
    for block in victims:
        if not 0 <= block < table.capacity or table.refs[block]:
            raise PolicyError("a policy's evict() must fill `victims` with distinct free blocks")
        table.refs[block] = 1
        count = _drop_content(table, block, count)
    table.counts[EVICTABLE] -= len(victims)
    history.add_ghosts(table.history, table.scratch[:count])


@jitable
def discard(table: BlockTable, blocks: Int32s) -> None:
    """Drop the contents of these blocks, which makes the free ones empty."""
    count = 0
    for block in blocks:
        if table.content[block] != NONE:
            count = _drop_content(table, block, count)
            if table.refs[block] == 0:
                table.counts[EVICTABLE] -= 1
                _add_empty(table, block)
    history.add_ghosts(table.history, table.scratch[:count])


@jitable
def fetch(table: BlockTable, blocks: Int32s) -> None:
    """Prefetch these blocks and their contents, so that the cache misses overlap."""
    if len(table.history.key) > history.CACHED_ROWS and len(blocks) > 1:
        for block in blocks:
            prefetch(table.content, block)
        for block in blocks:
            if 0 <= block < table.capacity:
                prefetch(table.history.key, table.content[block])


@jitable
def _add_empty(table: BlockTable, block: int) -> None:
    table.empty_blocks[table.counts[EMPTY]] = block
    table.counts[EMPTY] += 1


@jitable
def _drop_content(table: BlockTable, block: int, gone: int) -> int:
    """Drop a block's content, and add it to the `gone` contents in `scratch` if no copy is left.

    Return the new count of those contents.
    """
    content, following = table.content[block], table.next_copy[block]
    table.content[block] = NONE
    if following == block:
        table.history.block[content], table.scratch[gone] = NONE, content
        return gone + 1
    ahead = table.previous_copy[block]
    table.next_copy[ahead], table.previous_copy[following] = following, ahead
    if table.history.block[content] == block:
        table.history.block[content] = following
    return gone


@jitable
def store(
    table: BlockTable, blocks: Int32s, hashes: Int64s, group: int, first: int, now: float
) -> None:
    """Cache held blocks, from the index `first` of a chain with these hashes.

    As in vLLM, a content that is already cached gets a second copy.
    """
    is_plain = table.specs[group]["size"] == table.block_size
    if is_plain:
        history.fetch(table.history, hashes[first : first + len(blocks)], group)
    for index in range(len(blocks)):
        block, position, part = blocks[index], first + index, 0
        if not is_plain:
            position, part = _place_of(table, group, position)
            if len(table.part):
                table.part[block] = part
        key = history.key_of(hashes[position], tag_of(group, part))
        content, oldest = history.store(table.history, key, block)
        table.history.used_at[content] = now
        table.content[block] = content
        table.position[block] = position
        table.group[block] = group
        table.next_copy[block] = table.previous_copy[block] = block
        if oldest != NONE:
            newest = table.previous_copy[oldest]
            table.previous_copy[block], table.next_copy[block] = newest, oldest
            table.next_copy[newest] = table.previous_copy[oldest] = block


@jitable
def release(table: BlockTable, blocks: Int32s, now: float) -> int:
    """Release a chain. Write what became evictable to `scratch`, tail first, and count it."""
    count, earlier = 0, table.counts[_RELEASES]
    fetch(table, blocks)
    for index in range(len(blocks) - 1, -1, -1):
        block = blocks[index]
        refs, content = table.refs[block] - 1, table.content[block]
        table.refs[block] = refs
        if refs > 0:
            continue
        if content == NONE:
            _add_empty(table, block)
        else:
            table.history.used_at[content] = now
            table.release_number[block] = earlier + count
            table.scratch[count] = block
            count += 1
    table.counts[EVICTABLE] += count
    table.counts[_RELEASES] += count
    return count


@jitable
def forget(table: BlockTable) -> None:
    """Clear the ghosts and the use counts. Every block keeps its content and its place."""
    history.forget_ghosts(table.history)
    for content in table.content:
        if content != NONE:
            table.history.uses[content] = 1
