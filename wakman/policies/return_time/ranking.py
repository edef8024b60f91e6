"""The order of eviction: runs of evictable blocks, by priority and then by age."""

import numpy as np

from wakman.arrays import Int32s
from wakman.cache.indexed_heap import IndexedHeap
from wakman.cache.queues import Queues


class Ranking:
    """The runs in order of eviction. Those from `fixed` on are lent out, and return when empty."""

    def __init__(self, capacity: int, fixed: int, lent: int) -> None:
        self.blocks = Queues(capacity, fixed + lent)
        """Each run's blocks, tail first."""
        self.order = IndexedHeap(fixed + lent)
        self.spares = np.zeros(lent, np.int32)
        self.fixed, self.unused, self.spare_count = fixed, fixed, 0

    def borrow(self) -> int:
        if self.spare_count:
            self.spare_count -= 1
            return self.spares[self.spare_count]
        self.unused += 1
        return self.unused - 1

    def add(self, run: int, blocks: Int32s) -> None:
        """Add blocks to a run. A new run is last in the order until it is ranked."""
        if self.blocks.size(run) == 0:
            self.order.push(run, np.inf, 2**62)
        self.blocks.push_all(run, blocks)

    def move(self, run: int, other: int) -> None:
        """Give a run's blocks to another, which then comes first."""
        if self.blocks.size(run):
            if self.blocks.size(other) == 0:
                self.order.push(other, 0.0, 0)
            while self.blocks.size(run):
                self.blocks.push(other, self.blocks.pop(run))
            self.order.remove(run)

    def remove(self, blocks: Int32s) -> None:
        first = 0
        for end in range(1, len(blocks) + 1):
            run = self.blocks.queue_of(blocks[first])
            if end == len(blocks) or self.blocks.queue_of(blocks[end]) != run:
                self.blocks.remove_all(blocks[first:end])
                self._drop_if_empty(run)
                first = end

    def pop_into(self, run: int, victims: Int32s) -> int:
        """Take as many of a run's blocks as there is room for, and return their number."""
        count = min(self.blocks.size(run), len(victims))
        self.blocks.pop_into(run, victims[:count])
        self._drop_if_empty(run)
        return count

    def clear(self) -> None:
        self.blocks.clear()
        self.order.size, self.unused, self.spare_count = 0, self.fixed, 0

    def _drop_if_empty(self, run: int) -> None:
        if self.blocks.size(run) == 0:
            self.order.remove(run)
            if run >= self.fixed:
                self.spares[self.spare_count] = run
                self.spare_count += 1
