"""Makes vLLM's changes to its blocks again in one of our pools.

Each operation first makes sure that vLLM and we agree about those blocks. A scheduler calls these
with cold processor caches, where each array handed to numba costs more than the work itself. So ids
go through one buffer, and all else is reached by one address.
"""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool, Pool
from wakman.cache.table import BlockTable, fetch
from wakman.jit import gil_kernel, jitable
from wakman.jit.structs import Struct
from wakman.vllm.blocks import RESERVED_BLOCKS, OutOfStepError
from wakman.vllm.protocols import (
    Block,
)


class _Link(NamedTuple):
    pool: CompiledPool
    ids: Int32s


class Mirror:
    """Calls to a pool that hold the GIL. After an error, the pool must not be used again."""

    def __init__(self, pool: Pool) -> None:
        ids = np.empty(pool.table.capacity + RESERVED_BLOCKS, np.int32)
        self._ids, self._table = ids.data, pool.table
        link: Any = Struct(_Link(pool.compiled, ids))
        self._link = link
        self.allocate = partial(_allocate, link)
        """Takes a count, the time and vLLM's count of free blocks, and returns the first id."""
        # These change nothing, and see to it that no request waits for the compiler.
        nobody = Request(NONE, 0.0, 0, 0)
        self.claim([], False, nobody)
        self.store([], np.empty(0, np.int64), 0, 0, nobody)
        self.release([], nobody)
        self.demote([])
        self.allocate(0, 0.0, int(pool.table.free_count()))
        pool.discard(ids[:0])
        self.adopt(np.empty((0, 4), np.int64), ids[:0], [], 0.0)

    def adopt(self, contents: Int64s, refs: Int32s, free: Sequence[Block], now: float) -> None:
        """Make an empty pool under LRU the like of vLLM's.

        `contents` has a row for each cached block: our number for it, its key and group, and the
        tokens up to its end. `refs` are by our block, and `free` is vLLM's free list from its head.
        """
        table = self._table
        tokens = contents[:, 3].max(initial=0) + table.specs["size"].max()
        hashes = np.zeros(tokens // table.block_size + 1, np.int64)
        _adopt(self._link, contents, refs, hashes, self._write(free[::-1]), now)

    def allocated(self, count: int) -> Sequence[int]:
        """Return the ids from the last call, if that was to `allocate`."""
        return self._ids[:count]

    def claim(self, blocks: Sequence[Block], is_hit: bool, request: Request) -> bool:
        """Return False, with nothing changed, if a block lacks the content that it should have."""
        return _claim(self._link, self._write(blocks), is_hit, *request)

    def store(
        self, blocks: Sequence[Block], keys: Int64s, group: int, first: int, request: Request
    ) -> None:
        """The blocks are from the index `first` on. `keys` are the request's, and contiguous."""
        _store(self._link, self._write(blocks), keys, group, first, *request)

    def demote(self, blocks: Sequence[Block]) -> None:
        _demote(self._link, self._write(blocks))

    def release(self, tail_first: Sequence[Block], request: Request) -> None:
        _release(self._link, self._write(tail_first), *request)

    def _write(self, blocks: Sequence[Block]) -> int:
        ids = [block.block_id for block in blocks]
        if len(ids) > len(self._ids):  # The null block may come any number of times.
            ids = [id_ for id_ in ids if id_ >= RESERVED_BLOCKS]
        struct.pack_into(f"{len(ids)}i", self._ids, 0, *ids)
        return len(ids)


@jitable
def _translate(link: _Link, count: int) -> int:
    """Turn the buffer's ids from vLLM's into ours, less its null block. Return how many."""
    kept = 0
    for id_ in link.ids[:count]:
        link.ids[kept] = id_ - RESERVED_BLOCKS
        kept += int(id_ >= RESERVED_BLOCKS)
    fetch(link.pool.table, link.ids[:kept])
    return kept


@gil_kernel
def _allocate(link: _Link, count: int, now: float, free: int) -> int:
    if not count <= free == link.pool.table.free_count():
        raise OutOfStepError("vLLM and we count different numbers of free blocks")
    link.pool.allocate(link.ids[:count], now)
    for index in range(count):
        link.ids[index] += RESERVED_BLOCKS
    return link.ids[0]


@gil_kernel
def _claim(
    link: _Link, count: int, is_hit: bool, number: int, now: float, prompt: int, reply: int
) -> bool:
    table, blocks = link.pool.table, link.ids[: _translate(link, count)]
    for block in blocks:
        if table.content[block] == NONE and (is_hit or table.refs[block] == 0):
            return False
    link.pool.claim(blocks, is_hit, Request(number, now, prompt, reply))
    return True


@gil_kernel
def _store(
    link: _Link,
    count: int,
    keys: Int64s,
    group: int,
    first: int,
    number: int,
    now: float,
    prompt: int,
    reply: int,
) -> None:
    table, blocks = link.pool.table, link.ids[: _translate(link, count)]
    if len(keys) * table.block_size < (first + count) * table.specs[group]["size"] or (
        len(blocks) < count
    ):
        raise OutOfStepError("vLLM cached blocks that have no hashes of their own")
    for block in blocks:
        if not table.refs[block] or table.content[block] != NONE:
            raise OutOfStepError("vLLM cached a block that we hold to be free or cached")
    link.pool.store(blocks, keys, group, first, Request(number, now, prompt, reply))


@gil_kernel
def _adopt(
    link: _Link, contents: Int64s, refs: Int32s, hashes: Int64s, free: int, now: float
) -> None:
    if len(refs) == 0:  # This call is just to compile it.
        return
    pool, table, nobody = link.pool, link.pool.table, Request(NONE, now, 0, 0)
    pool.allocate(table.scratch[: table.capacity], now)
    block = table.scratch[:1]
    for row in contents:
        size = table.specs[row[2]]["size"]
        index = max(row[3] - 1, 0) // size
        # A small block's key should be its anchor's, which is lost. Its own is as good a name.
        block[0], hashes[((index + 1) * size - 1) // table.block_size] = row[0], row[1]
        pool.store(block, hashes, row[2], index, nobody)
    for index in range(len(refs)):
        table.refs[index] = max(refs[index], 1)
    pool.release(link.ids[: _translate(link, free)], nobody)


@gil_kernel
def _demote(link: _Link, count: int) -> None:
    for block in link.ids[: _translate(link, count)]:
        link.pool.demote(block)


@gil_kernel
def _release(link: _Link, count: int, number: int, now: float, prompt: int, reply: int) -> None:
    blocks = link.ids[: _translate(link, count)]
    for index in range(len(blocks)):
        if link.pool.table.refs[blocks[index]] <= 0:
            raise OutOfStepError("vLLM freed a block that we hold to be free")
    while len(blocks):  # After a delay, vLLM frees the chains of all groups at once.
        chain = blocks[: _chain_length(link.pool.table, blocks)]
        for index in range(len(chain) // 2):  # The pool takes a chain head first.
            other = len(chain) - 1 - index
            chain[index], chain[other] = chain[other], chain[index]
        link.pool.release(chain, Request(number, now, prompt, reply))
        blocks = blocks[len(chain) :]


@jitable
def _chain_length(table: BlockTable, blocks: Int32s) -> int:
    """Return how many of these come before a second group's. Only cached blocks have a group."""
    group = NONE
    for index in range(len(blocks) * (len(table.specs) > 1)):
        if table.content[blocks[index]] != NONE:
            if group != NONE and group != table.group[blocks[index]]:
                return index
            group = table.group[blocks[index]]
    return len(blocks)
