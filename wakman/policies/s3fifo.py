"""S3FIFO (Yang et al., SOSP 2023), with libCacheSim's defaults.

New content enters a small queue that gets a tenth of the pool. At its front, a block that was hit
twice moves to the main queue, and any other is evicted into a ghost. Content found in the ghost
enters the main queue directly. The main queue is a clock with a counter of up to 3 hits.
"""

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.errors import require_share
from wakman.policies.ghosts import GhostLists
from wakman.policies.queued import QueuedPolicy

SMALL, MAIN = 0, 1
MAX_COUNT = 3
_HITS_TO_PROMOTE = 2


class SmallAndMain(QueuedPolicy):
    """The state, the admission rule and the main queue's clock, which both S3FIFOs have."""

    is_reusable = True

    def __init__(self, table: BlockTable) -> None:
        super().__init__(table)
        self.ghosts = GhostLists(table)
        self.counter = np.zeros(table.capacity, np.int8)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.home[block] = MAIN if self.ghosts.take(table, block) == SMALL else SMALL
            self.counter[block] = 0

    def _pop_main(self) -> int:
        """Pass over blocks whose counter is positive, lowering it, and take the first other one."""
        block = self.evictable.pop(MAIN)
        while self.counter[block] > 0:
            self.counter[block] -= 1
            self.evictable.push(MAIN, block)
            block = self.evictable.pop(MAIN)
        return block

    def _remember(self, table: BlockTable, victim: Int32s, ghost_size: int) -> None:
        self.ghosts.add(table, SMALL, victim)
        self.ghosts.trim(SMALL, ghost_size)


class S3Fifo(SmallAndMain):
    def __init__(self, table: BlockTable, small_share: float = 0.1) -> None:
        super().__init__(table)
        require_share("s3fifo's small_share", small_share)
        self.small_size = max(1, int(table.capacity * small_share))
        self.ghost_size = table.capacity - self.small_size

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        for block in range(table.capacity):
            hits = max(table.uses(block) - 1, 0)
            promoted = hits >= _HITS_TO_PROMOTE
            self.home[block] = MAIN if promoted else SMALL
            self.counter[block] = min(hits - _HITS_TO_PROMOTE, MAX_COUNT) if promoted else hits
        self.evictable.clear()
        self.evictable.push_each(self.home, evictable)
        self.ghosts.inherit(table, _HITS_TO_PROMOTE, self.ghost_size)

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.counter[block] = min(self.counter[block] + 1, MAX_COUNT)

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        # Until the pool is full, a chain that the small queue has no room for goes to the main one.
        if table.history.evictions[0] == 0 and self.evictable.size(SMALL) >= self.small_size:
            for block in blocks:
                self.home[block] = MAIN
        self.evictable.push_each(self.home, blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        for index in range(len(victims)):
            victims[index] = self._pop_small()
            if victims[index] == NONE:
                victims[index] = self._pop_main()
            else:
                self._remember(table, victims[index : index + 1], self.ghost_size)

    def _pop_small(self) -> int:
        """Return the small queue's victim, or NONE if it is the main queue's turn."""
        if self.evictable.size(SMALL) >= self.small_size or self.evictable.size(MAIN) == 0:
            while self.evictable.size(SMALL):
                block = self.evictable.pop(SMALL)
                if self.counter[block] < _HITS_TO_PROMOTE:
                    return block
                self.counter[block] = 0
                self.move(block, MAIN)
        return NONE
