"""A block table with the policy that governs it.

The simulator, the shadows and the seam in vLLM all change a pool through the four operations here,
which is why a policy behaves alike in each. The operations are compiled together with a compiled
policy, and run as plain Python around any other.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from wakman.arrays import Int32s, Int64s
from wakman.cache import table as tables
from wakman.cache.table import GHOST_POOLS, BlockTable
from wakman.jit import kernel, portable
from wakman.policies.base import Policy, Request

Result = TypeVar("Result")
PolicyFactory = Callable[[BlockTable], Policy]

_compile = cache(kernel)


class Pool:
    def __init__(
        self, capacity: int, block_size: int, policy: PolicyFactory, ghost_pools: int = GHOST_POOLS
    ) -> None:
        self.table = tables.create(capacity, block_size, ghost_pools)
        self.scratch = np.empty(capacity, np.int32)
        self.switch(policy, now=0.0)

    def switch(self, policy: PolicyFactory, now: float, warm: bool = True) -> None:
        """Hand the pool to another policy. No block moves, and none is dropped."""
        self._policy = policy(self.table)
        self._compiled = self._policy.compiled()
        if not warm:
            tables.forget(self.table)
        self.run(_start, tables.evictable_blocks(self.table), float(now))

    def run(self, operation: Callable[..., Result], *arguments: Any) -> Result:
        """Call a `portable` function of (table, policy, *arguments), compiled if the policy is."""
        if self._compiled is None:
            return operation(self.table, self._policy, *arguments)
        return _compile(operation)(self.table, self._compiled, *arguments)


def _start(table: BlockTable, policy: Policy, evictable: Int32s, now: float) -> None:
    policy.start(table, evictable, now)


@portable
def claim(
    table: BlockTable,
    policy: Policy,
    blocks: Int32s,
    is_hit: bool,
    request: Request,
    scratch: Int32s,
) -> None:
    """Hold cached blocks. It is no hit when a preempted request takes its own blocks back."""
    count = tables.claim(table, blocks, is_hit, request.now, scratch)
    if count:
        policy.on_claim(table, scratch[:count])
    if is_hit and len(blocks):
        policy.on_hit(table, blocks, request)


@portable
def allocate(table: BlockTable, policy: Policy, out: Int32s, now: float) -> None:
    """Fill `out` with newly held blocks: blank ones first, then the policy's victims."""
    victims = out[tables.take_blanks(table, out) :]
    if len(victims):
        policy.evict(table, victims, now)
        tables.evict(table, victims)


@portable
def store(
    table: BlockTable,
    policy: Policy,
    blocks: Int32s,
    hashes: Int64s,
    group: int,
    position: int,
    request: Request,
) -> None:
    """Cache held blocks that are now full. The first is at `position` in its chain."""
    if len(blocks):
        tables.store(table, blocks, hashes, group, position, request.now)
        policy.on_store(table, blocks, request)


@portable
def release(
    table: BlockTable, policy: Policy, blocks: Int32s, request: Request, scratch: Int32s
) -> None:
    """Let go of a chain, given head first."""
    count = tables.release(table, blocks, request.now, scratch)
    if count:
        policy.on_release(table, scratch[:count], request)
