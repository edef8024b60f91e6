"""Belady's rule (MIN): evict the block whose next use is furthest away.

The rule reads the future, so it serves as a bound and never as an arm. It is optimal for
independent blocks. With chains and blocks in use, it is close to the optimum but not proved so.
"""

import numpy as np

from wakman.arrays import NONE, Bools, Int32s, Int64s
from wakman.cache.indexed_heap import IndexedHeap
from wakman.cache.policy import CompiledPolicy, Request
from wakman.cache.table import BlockTable
from wakman.errors import WakmanError
from wakman.jit import kernel
from wakman.traffic.trace import Trace


class Belady(CompiledPolicy):
    """Belady's rule. A use is numbered by its index in `trace.hashes`, so later means larger."""

    def __init__(self, table: BlockTable, trace: Trace) -> None:
        """`trace` holds just the requests that the pool will serve, from an empty start."""
        self.offsets, self.next_use = trace.offsets, _next_uses(trace)
        self.last_use = np.zeros(table.capacity, np.int64)
        """Each block's latest use."""
        self.future = 0
        """Where the uses of requests that are still to be admitted begin."""
        self.evictable = IndexedHeap(table.capacity)

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.future = max(self.future, self.offsets[request.number + 1])
        for block in blocks:
            self.last_use[block] = self.offsets[request.number] + table.position[block]

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.on_hit(table, blocks, request)

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.evictable.push(block, -float(self.upcoming_use(table, block)), block)

    def upcoming_use(self, table: BlockTable, block: int) -> int:
        """Return a block's next use, or a number beyond the trace's end if it has none."""
        use = self.next_use[self.last_use[block]]
        while use != NONE and use < self.future:
            use = self.next_use[use]
        # A second copy is never hit while the first is cached.
        if use == NONE or table.history.block[table.content[block]] != block:
            use = len(self.next_use) + self.last_use[block]
        return use

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        for block in blocks:
            self.evictable.remove(block)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        for index in range(len(victims)):
            victims[index] = self.evictable.items[0]
            self.evictable.remove(victims[index])


def _next_uses(trace: Trace) -> Int64s:
    """Return, for each of `trace.hashes`, the next place where a prompt could hit it, or NONE."""
    counts = np.diff(trace.offsets)
    positions = np.arange(len(trace.hashes)) - np.repeat(trace.offsets[:-1], counts)
    can_hit = positions < np.repeat((trace.prompt_tokens - 1) // trace.block_size, counts)
    next_use, order = np.empty(len(positions), np.int64), np.argsort(trace.hashes, kind="stable")
    if not _link(trace.hashes, order, positions, can_hit, next_use):
        raise WakmanError(
            "belady needs chained hashes, and in this trace one hash follows two different prefixes"
        )
    return next_use


@kernel
def _link(hashes: Int64s, order: Int64s, positions: Int64s, can_hit: Bools, out: Int64s) -> bool:
    """Write each use's next one into `out`. Return False if the hashes are not chained."""
    upcoming = later = NONE
    for use in order[::-1]:
        if later == NONE or hashes[later] != hashes[use]:
            upcoming = NONE
        elif positions[later] != positions[use] or (
            positions[use] and hashes[later - 1] != hashes[use - 1]
        ):
            return False
        out[use], later = upcoming, use
        if can_hit[use]:
            upcoming = use
    return True
