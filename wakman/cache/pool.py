"""The block pool: a block table, and the eviction policy that governs it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import table as tables
from wakman.cache.groups import Groups
from wakman.cache.hooks import BoundPolicy, Hooks
from wakman.cache.layout import FULL, Layout
from wakman.cache.policy import Policy, Request
from wakman.cache.queues import Queues
from wakman.cache.specs import has_gaps
from wakman.cache.table import GHOST_POOLS, BlockTable
from wakman.cache.tips import Tips
from wakman.errors import InterruptedRunError, PolicyError
from wakman.jit import gil_kernel, subroutine
from wakman.jit.structs import Struct

Result = TypeVar("Result")
PolicyFactory = Callable[[BlockTable], Policy]

_MAX_LISTENERS = 30


class CompiledPool(NamedTuple):
    """A pool as compiled code sees it."""

    table: BlockTable
    groups: Groups
    policy: Hooks
    demoted: Queues
    """The evictable blocks that vLLM wants reused first, whichever policy governs."""
    tips: Tips
    gathered: Int32s
    """Working space, where the layout lets a chain have gaps of NONE."""

    def claim(self, blocks: Int32s, is_hit: bool, request: Request) -> None:
        """Hold cached blocks. `is_hit` is False when a preempted request takes its own back."""
        if len(self.gathered):
            blocks = self.gathered[: self._gather(blocks)]
            self.forget_demotion(blocks)
        count = tables.claim(self.table, blocks, is_hit, request.now)
        if count:
            self.policy.on_claim(self.table.scratch[:count])
        if is_hit and len(blocks):
            self.policy.on_hit(blocks, request)

    @subroutine
    def allocate(self, out: Int32s, now: float) -> None:
        """Fill `out` with newly held blocks: empty ones, demoted ones, and the policy's victims."""
        victims = out[tables.take_empty(self.table, out) :]
        if len(victims) and self.demoted.size(0):
            victims = victims[self._evict_demoted(victims) :]
        if len(victims):
            self.policy.evict(victims, now)
            tables.evict(self.table, victims)

    @subroutine
    def _evict_demoted(self, out: Int32s) -> int:
        victims = out[: min(len(out), self.demoted.size(0))]
        self.demoted.pop_into(0, victims)
        self.policy.on_claim(victims)
        self.policy.on_discard(victims)
        tables.evict(self.table, victims)
        return len(victims)

    def demote(self, block: int) -> None:
        """Have a block evicted before those that the policy would choose, if it is evictable."""
        if block != NONE and not self.table.refs[block] and self.table.content[block] != NONE:
            if self.demoted.queue_of(block) != NONE:
                self.demoted.remove(block)
            self.demoted.push(0, block)

    def forget_demotion(self, blocks: Int32s) -> None:
        for block in blocks[: len(blocks) * (self.demoted.size(0) > 0)]:
            if self.demoted.queue_of(block) != NONE:
                self.demoted.remove(block)

    @subroutine
    def store(
        self, blocks: Int32s, hashes: Int64s, group: int, first: int, request: Request
    ) -> None:
        """Cache held blocks that are now full, from the index `first` of a request's chain."""
        if len(blocks):
            tables.store(self.table, blocks, hashes, group, first, request.now)
            self.policy.on_store(blocks, request)

    @subroutine
    def release(self, blocks: Int32s, request: Request) -> None:
        """Release a chain, which is given head first."""
        if len(self.gathered):
            blocks = self.gathered[: self._gather(blocks)]
        count = tables.release(self.table, blocks, request.now)
        if count:
            self.policy.on_release(self.table.scratch[:count], request)

    def _gather(self, blocks: Int32s) -> int:
        count = 0
        for block in blocks:
            self.gathered[count] = block
            count += block != NONE
        return count


def compiled_pool(table: BlockTable, layout: Layout, policy: Hooks) -> CompiledPool:
    groups = Groups(layout, table.block_size)
    has_states = groups.state != NONE
    demoted = Queues(table.capacity * has_states)
    tips = Tips(groups.total * has_states, table.capacity)
    gathered = np.empty((table.capacity + 1) * any(map(has_gaps, groups.specs)), np.int32)
    return CompiledPool(table, groups, policy, demoted, tips, gathered)


class Pool:
    """Owns a pool and switches its policy. `capacity` counts the blocks of all groups together."""

    def __init__(
        self,
        capacity: int,
        block_size: int,
        policy: PolicyFactory,
        ghost_pools: int = GHOST_POOLS,
        layout: Layout = FULL,
    ) -> None:
        self.table = tables.create(capacity, block_size, ghost_pools, layout)
        hooks = Hooks(np.zeros((_MAX_LISTENERS + 2, 3), np.int64), np.array([NONE]))
        self.compiled = compiled_pool(self.table, layout, hooks)
        self.struct: Any = Struct(self.compiled)
        self._view = tables.view_of(self.table)
        self._kept: dict[PolicyFactory, BoundPolicy] = {}
        self._bound: BoundPolicy
        self._factory: PolicyFactory
        self._is_half_changed = False
        self.switch(policy, now=0.0)

    @property
    def policy(self) -> Policy:
        return self._bound.policy

    @property
    def listeners(self) -> list[Policy]:
        return [each.listener.policy for each in self._kept.values() if each.listener]

    def switch(self, policy: PolicyFactory, now: float, warm: bool = True) -> None:
        """Hand the pool to another policy. No block moves, and none is dropped."""
        if not warm:
            self.run(_forget, self.struct)
        # Compiled code has the old policies' addresses, so they must live until the new one is
        # built.
        kept = dict(self._kept) if warm else {}
        bound = kept.get(policy) or BoundPolicy(policy(self._view), self._view)
        if bound.is_kept:
            kept[policy] = bound
        called = [bound, *(each.listener for each in kept.values() if each.listener)]
        if len(called) > 1 + _MAX_LISTENERS:
            raise PolicyError(f"a pool can have {_MAX_LISTENERS} policies with a listener")
        rows = [*(each.target for each in called), (0, 0, 0)]
        self.compiled.policy.targets[: len(rows)] = rows
        self._bound, self._kept, self._factory = bound, kept, policy
        self.run(_start, self.struct, tables.evictable_blocks(self.table), float(now))

    def drop_spares(self) -> None:
        """Free the memory of the policies that do not govern, and would start anew in any case."""
        self._kept = {
            factory: bound
            for factory, bound in self._kept.items()
            if bound is self._bound or bound.policy.resumes or bound.listener
        }

    def discard(self, blocks: Int32s) -> None:
        """Drop contents that no policy chose, in time that grows with their number alone."""
        cached = np.unique(blocks[self.table.content[blocks] != NONE])
        self.run(_discard, self.struct, cached, cached[self.table.refs[cached] == 0], True)

    def clear(self, now: float) -> None:
        """Drop every content, and start the policy again."""
        blocks = np.arange(self.table.capacity, dtype=np.int32)
        self.run(_discard, self.struct, blocks, blocks, False)
        self.compiled.tips.clear()
        self.switch(self._factory, now)

    def run(self, kernel: Callable[..., Result], *arguments: Any) -> Result:
        """Call a kernel that changes the pool. A failed call leaves it unfit for any other."""
        if self._is_half_changed:
            raise InterruptedRunError
        self._is_half_changed = True
        try:
            result = kernel(*arguments)
        except Exception as error:
            if hook := self.compiled.policy.running_hook():  # Compiled code leaves no traceback.
                error.add_note(f"raised in {type(self.policy).__name__}.{hook}")
            raise
        self._is_half_changed = False
        return result


@gil_kernel
def _start(pool: CompiledPool, evictable: Int32s, now: float) -> None:
    pool.policy.start(evictable, now)


@gil_kernel
def _forget(pool: CompiledPool) -> None:
    tables.forget(pool.table)


@gil_kernel
def _discard(pool: CompiledPool, blocks: Int32s, evictable: Int32s, tells_policy: bool) -> None:
    if tells_policy and len(evictable):
        pool.policy.on_claim(evictable)
    if tells_policy and len(blocks):
        pool.policy.on_discard(blocks)
    pool.forget_demotion(blocks)
    tables.discard(pool.table, blocks)
