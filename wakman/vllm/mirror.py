"""The pool's four operations, as the seam calls them.

Compiled code checks no bounds, so each first makes sure that the table agrees with vLLM.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import pool
from wakman.cache import table as tables
from wakman.cache.table import BlockTable, free_count
from wakman.errors import WakmanError
from wakman.jit import kernel, portable
from wakman.policies.base import Policy, Request
from wakman.policies.compiled import Handle


class OutOfStepError(WakmanError):
    """vLLM changed its pool in a way that the seam did not see."""


def claim(
    table: BlockTable,
    policy: Policy,
    blocks: Int32s,
    is_hit: bool,
    scratch: Int32s,
    request: Request,
) -> bool:
    """Return False, with nothing changed, if a block lacks the content that it should have."""
    for block in blocks:
        if not 0 <= block < table.capacity:
            raise OutOfStepError("vLLM took a block from outside the pool")
        if table.content[block] == NONE and (is_hit or table.refs[block] == 0):
            return False
    pool.claim(table, policy, blocks, is_hit, request, scratch)
    return True


@portable
def allocate(table: BlockTable, policy: Policy, out: Int32s, now: float, free: int) -> None:
    if not len(out) <= free == free_count(table):
        raise OutOfStepError("vLLM and we count different numbers of free blocks")
    pool.allocate(table, policy, out, now)


def store(
    table: BlockTable,
    policy: Policy,
    blocks: Int32s,
    keys: Int64s,
    group: int,
    position: int,
    request: Request,
) -> None:
    if len(keys) != len(blocks):
        raise OutOfStepError("vLLM cached blocks that have no hashes of their own")
    for block in blocks:
        if not 0 <= block < table.capacity or not table.refs[block] or table.content[block] != NONE:
            raise OutOfStepError("vLLM cached a block that we hold to be free or cached")
    pool.store(table, policy, blocks, keys, group, position, request)


def release(
    table: BlockTable, policy: Policy, blocks: Int32s, scratch: Int32s, request: Request
) -> None:
    for block in blocks:
        if not 0 <= block < table.capacity or table.refs[block] <= 0:
            raise OutOfStepError("vLLM freed a block that we hold to be free")
    pool.release(table, policy, blocks, request, scratch)


def bind_allocate_one(blocks: pool.Pool) -> Callable[[float, int], int]:
    """A function of the time and vLLM's free count, which gives one block. It lasts until a switch.

    Every reply calls this for each of its blocks, and to pass a table costs more than the work.
    """
    out = np.empty(1, np.int32)
    if blocks.handle is not None:
        bound: Any = partial(_entry_point(), *blocks.handle, out)
        bound.policy = blocks.policy  # It owns the memory that the handle points to.
        return bound

    def allocate_one(now: float, free: int) -> int:
        allocate(blocks.table, blocks.policy, out, now, free)
        return int(out[0])

    return allocate_one


@cache
def _entry_point() -> Any:
    signature = tuple(map(numba.typeof, (0, 0, np.empty(1, np.int32), 0.0, 0)))
    dispatcher: Any = kernel(_allocate_one, hold_gil=True)
    return dispatcher.compile(signature)


def _allocate_one(function: int, state: int, out: Int32s, now: float, free: int) -> int:
    policy: Any = Handle(function, state)
    allocate(_table_at(state), policy, out, now, free)
    return out[0]


@intrinsic
def _table_at(_: Any, address: Any) -> Any:
    """A handle's state begins with its table."""
    kind = numba.typeof(tables.create(1, 1))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_data_type(kind).as_pointer())
        return context.unpack_value(builder, kind, pointer)

    return kind(numba.int64), generate
