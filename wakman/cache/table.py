"""The block table: what is known about every block, kept up to date under every policy.

A block is *in use* (held by a request), *evictable* (free, with a content) or *blank* (free, with
none). Policies read the table and never write it. A policy that takes over builds its own state
from here, so it starts warm.
"""

from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import history, queues
from wakman.cache.history import History
from wakman.cache.layout import FULL, Layout
from wakman.cache.queues import Queues
from wakman.errors import PolicyError
from wakman.jit import kernel, portable

GHOST_POOLS = 8
"""How many pools' worth of evicted contents are remembered."""


class BlockTable(NamedTuple):
    """Blocks are numbered from 0. The arrays from `refs` to `group` are by block."""

    capacity: int
    block_size: int
    layout: Layout
    refs: Int32s
    """How many requests hold the block."""
    content: Int32s
    """An index into the arrays of `history`, or NONE."""
    position: Int32s
    """How many blocks come before it in its chain."""
    group: Int32s
    history: History
    released: Queues
    """One queue: the evictable blocks in order of release, each chain tail first."""
    next_copy: Int32s
    blanks: Int32s
    blank_count: Int64s


def create(
    capacity: int, block_size: int, ghost_pools: int = GHOST_POOLS, layout: Layout = FULL
) -> BlockTable:
    return BlockTable(
        capacity=capacity,
        block_size=block_size,
        layout=layout,
        refs=np.zeros(capacity, np.int32),
        content=np.full(capacity, NONE, np.int32),
        position=np.zeros(capacity, np.int32),
        group=np.zeros(capacity, np.int32),
        history=history.create(capacity, ghost_pools * capacity),
        released=queues.create(capacity, 1),
        next_copy=np.empty(capacity, np.int32),
        blanks=np.arange(capacity - 1, -1, -1, dtype=np.int32),
        blank_count=np.array([capacity], np.int64),
    )


def evictable_blocks(table: BlockTable) -> Int32s:
    """Every evictable block, in order of release."""
    blocks = np.empty(table.released.sizes[0], np.int32)
    oldest(table, blocks)
    return blocks


@portable
def free_count(table: BlockTable) -> int:
    return table.blank_count[0] + table.released.sizes[0]


@portable
def uses(table: BlockTable, block: int) -> int:
    """How many requests have stored or hit this block's content. 0 if it has none."""
    content = table.content[block]
    return 0 if content == NONE else table.history.uses[content]


@kernel
def oldest(table: BlockTable, out: Int32s) -> None:
    """Fill `out` with the evictable blocks that were released first."""
    queues.peek(table.released, 0, out)


@kernel
def find_prefix(table: BlockTable, hashes: Int64s, group: int, out: Int32s) -> int:
    """Write the leading cached run's blocks to `out`, and return how many."""
    for index in range(len(hashes)):
        content = history.find(table.history, history.key_of(hashes[index], group))
        if content == NONE or table.history.block[content] == NONE:
            return index
        out[index] = table.history.block[content]
    return len(hashes)


@kernel
def claim(table: BlockTable, blocks: Int32s, is_hit: bool, now: float, out: Int32s) -> int:
    """Hold cached blocks. Write those that were evictable to `out`, and return how many."""
    count = 0
    for block in blocks:
        if table.refs[block] == 0:
            queues.remove(table.released, block)
            out[count] = block
            count += 1
        table.refs[block] += 1
        if is_hit:
            table.history.uses[table.content[block]] += 1
            table.history.used_at[table.content[block]] = now
    return count


@kernel
def take_blanks(table: BlockTable, out: Int32s) -> int:
    """Hold as many blank blocks as there are and `out` has room for. Return how many."""
    count = min(len(out), table.blank_count[0])
    for index in range(count):
        out[index] = table.blanks[table.blank_count[0] - 1 - index]
        table.refs[out[index]] = 1
    table.blank_count[0] -= count
    out[count:] = NONE  # So that a policy which chooses too few victims is caught.
    return count


@kernel
def evict(table: BlockTable, victims: Int32s) -> None:
    """Drop the victims' contents, and hold the blocks."""
    for block in victims:
        if block < 0 or block >= table.capacity or table.released.home[block] == NONE:
            raise PolicyError("a policy's evict() must fill `victims` with distinct free blocks")
        queues.remove(table.released, block)
        table.refs[block] = 1
        _drop_content(table, block)


@kernel
def discard(table: BlockTable, blocks: Int32s) -> None:
    """Drop whatever contents these blocks have. Those that are free become blank."""
    for block in blocks:
        if table.content[block] == NONE:
            continue
        _drop_content(table, block)
        if table.refs[block] == 0:
            queues.remove(table.released, block)
            table.blanks[table.blank_count[0]] = block
            table.blank_count[0] += 1


@portable
def _drop_content(table: BlockTable, block: int) -> None:
    content = table.content[block]
    table.content[block] = NONE
    ahead = table.history.block[content]
    if ahead == block:
        table.history.block[content] = table.next_copy[block]
        if table.next_copy[block] == NONE:
            history.bury(table.history, content)
    else:
        while table.next_copy[ahead] != block:
            ahead = table.next_copy[ahead]
        table.next_copy[ahead] = table.next_copy[block]


@kernel
def store(
    table: BlockTable, blocks: Int32s, hashes: Int64s, group: int, position: int, now: float
) -> None:
    """Give held blocks their contents. Like vLLM, keep a second copy of one that is cached."""
    for index in range(len(blocks)):
        block = blocks[index]
        content = history.recall(table.history, history.key_of(hashes[index], group))
        table.history.uses[content] += 1
        table.history.used_at[content] = now
        table.content[block] = content
        table.position[block] = position + index
        table.group[block] = group
        table.next_copy[block] = NONE
        last = table.history.block[content]
        if last == NONE:
            table.history.block[content] = block
        else:
            while table.next_copy[last] != NONE:
                last = table.next_copy[last]
            table.next_copy[last] = block


@kernel
def release(table: BlockTable, blocks: Int32s, now: float, out: Int32s) -> int:
    """Let go of a chain, tail first. Write what became evictable to `out`, and return how many."""
    count = 0
    for index in range(len(blocks) - 1, -1, -1):
        block = blocks[index]
        table.refs[block] -= 1
        if table.refs[block] > 0:
            continue
        if table.content[block] == NONE:
            table.blanks[table.blank_count[0]] = block
            table.blank_count[0] += 1
        else:
            table.history.used_at[table.content[block]] = now
            queues.push(table.released, 0, block)
            out[count] = block
            count += 1
    return count


@kernel
def forget(table: BlockTable) -> None:
    """Clear the ghosts and the use counts. Every block keeps its content and its place."""
    for slot in range(len(table.history.ghosts)):
        history.forget_ghost(table.history, slot)
    for content in table.content:
        if content != NONE:
            table.history.uses[content] = 1
