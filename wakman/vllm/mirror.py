"""The pool's four operations, on vLLM's blocks.

A scheduler makes these calls with cold processor caches, where each NumPy operation and each array
handed to numba costs more than the work itself. So ids go through one buffer, and the table is
reached by its address.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import pool
from wakman.cache.pool import Pool
from wakman.cache.table import BlockTable, free_count
from wakman.errors import WakmanError
from wakman.jit import brief, portable
from wakman.policies.base import Policy, Request

RESERVED_BLOCKS = 1
"""vLLM never uses its block 0. In a chain, that stands in for the blocks before a window."""

_CLAIM, _ALLOCATE, _STORE, _RELEASE = range(4)
_NO_KEYS = np.empty(0, np.int64)


class OutOfStepError(WakmanError):
    """vLLM changed its pool in a way that the seam did not see."""


class Mirror:
    """It lasts until the pool's next switch, and holds the GIL through its calls."""

    def __init__(self, blocks: Pool) -> None:
        buffer = np.empty(blocks.table.capacity, np.int32)
        self._ids = buffer.data
        self._apply: Callable[..., int] = (
            partial(_run, blocks.table, blocks.policy, buffer)
            if blocks.handle is None
            else partial(_entry_point(blocks), blocks.struct, blocks.handle, buffer)
        )
        self.allocate_one = partial(self._apply, _ALLOCATE, 1, _NO_KEYS, 0, 0, 0, 0)
        """Takes the time and vLLM's count of free blocks, and gives a block's id."""

    def allocate(self, count: int, now: float, free: int) -> Sequence[int]:
        """The ids are valid until the next call."""
        self._apply(_ALLOCATE, count, _NO_KEYS, 0, 0, 0, 0, now, free)
        return self._ids[:count]

    def claim(self, blocks: Sequence[Any], is_hit: bool, request: Request) -> bool:
        """Return False, with nothing changed, if a block lacks the content that it should have."""
        return bool(self._change(_CLAIM, blocks, _NO_KEYS, int(is_hit), request, 0))

    def store(
        self, blocks: Sequence[Any], keys: Int64s, group: int, position: int, request: Request
    ) -> None:
        self._change(_STORE, blocks, keys, group, request, position)

    def release(self, head_first: Sequence[Any], request: Request) -> None:
        self._change(_RELEASE, head_first, _NO_KEYS, 0, request, 0)

    def _change(
        self, kind: int, blocks: Sequence[Any], keys: Int64s, flag: int, request: Request, at: int
    ) -> int:
        number, now, prompt, generated = request
        if len(blocks) > len(self._ids):  # Only a chain with many reserved blocks can be so long.
            blocks = [block for block in blocks if block.block_id]
        struct.pack_into(f"{len(blocks)}i", self._ids, 0, *[block.block_id for block in blocks])
        return self._apply(kind, len(blocks), keys, flag, number, prompt, generated, now, at)


def _entry_point(blocks: Pool) -> Any:
    """numba's dispatch is skipped."""
    example = (
        blocks.struct,
        blocks.handle,
        blocks.table.blanks,
        0,
        0,
        _NO_KEYS,
        0,
        0,
        0,
        0,
        0.0,
        0,
    )
    return _compiled.compile(tuple(map(numba.typeof, example)))


def _run(
    table: BlockTable,
    policy: Policy,
    buffer: Int32s,
    kind: int,
    count: int,
    keys: Int64s,
    flag: int,
    number: int,
    prompt: int,
    generated: int,
    now: float,
    at: int,
) -> int:
    request = Request(number, now, prompt, generated)
    return int(_operate(table, policy, buffer, kind, count, keys, flag, request, at))


_compiled: Any = brief(_run)


@portable
def _operate(
    table: BlockTable,
    policy: Policy,
    buffer: Int32s,
    kind: int,
    count: int,
    keys: Int64s,
    flag: int,
    request: Request,
    at: int,
) -> int:
    """Compiled code checks no bounds, so each case first makes sure that vLLM and we agree.

    `flag` is whether a claim is a hit, or a store's group. `at` is its position, or the free count.
    """
    if kind == _ALLOCATE:
        if not count <= at == free_count(table):
            raise OutOfStepError("vLLM and we count different numbers of free blocks")
        pool.allocate(table, policy, buffer[:count], request.now)
        for index in range(count):
            buffer[index] += RESERVED_BLOCKS
        return buffer[0]

    blocks = buffer[: _renumber(table, buffer, count)]
    if kind == _CLAIM:
        for block in blocks:
            if table.content[block] == NONE and (flag or table.refs[block] == 0):
                return 0
        pool.claim(table, policy, blocks, flag == 1, request)
    elif kind == _STORE:
        if len(keys) != len(blocks):
            raise OutOfStepError("vLLM cached blocks that have no hashes of their own")
        for block in blocks:
            if not table.refs[block] or table.content[block] != NONE:
                raise OutOfStepError("vLLM cached a block that we hold to be free or cached")
        pool.store(table, policy, blocks, keys, flag, at, request)
    else:
        for block in blocks:
            if table.refs[block] <= 0:
                raise OutOfStepError("vLLM freed a block that we hold to be free")
        pool.release(table, policy, blocks, request)
    return 1


@portable
def _renumber(table: BlockTable, ids: Int32s, count: int) -> int:
    """From vLLM's ids to ours, less the reserved block. Return how many are left."""
    kept = 0
    for index in range(count):
        if not 0 <= ids[index] < table.capacity + RESERVED_BLOCKS:
            raise OutOfStepError("vLLM used a block from outside the pool")
        if ids[index] >= RESERVED_BLOCKS:
            ids[kept] = ids[index] - RESERVED_BLOCKS
            kept += 1
    return kept
