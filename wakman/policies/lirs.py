"""LIRS (Jiang and Zhang, SIGMETRICS 2002).

Most of the pool holds blocks with a low distance between their last two uses (LIR). The rest (HIR)
wait in a short queue, from which victims come. A content becomes LIR if it returns while its last
use is more recent than that of the oldest LIR block, which then joins the queue. Stamps in order of
release stand in for the paper's stack.
"""

import numpy as np

from wakman.arrays import Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.errors import require_share
from wakman.policies.queued import QueuedPolicy

HIR, LIR = 0, 1


class Lirs(QueuedPolicy):
    def __init__(self, table: BlockTable, hir_share: float = 0.01) -> None:
        require_share("lirs's hir_share", hir_share)
        super().__init__(table)
        self.stamp = np.zeros(len(table.history.key), np.int64)
        """Each content's stamp, so that a ghost has one too."""
        self.clock, self.hir_share = 0, float(hir_share)

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        for block in range(table.capacity):
            self.home[block] = LIR if table.uses(block) > 1 else HIR
        self._enqueue(table, evictable)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.home[block] = HIR
            if table.uses(block) == 1:  # The id's stamp was another content's.
                self.stamp[table.content[block]] = 0
        self.on_hit(table, blocks, request)

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        oldest = 0
        if self.evictable.size(LIR):
            oldest = self.stamp[table.content[self.evictable.front(LIR)]]
        for block in blocks:
            if self.stamp[table.content[block]] > oldest:
                self.home[block] = LIR

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        if table.history.evictions[0] == 0:  # The pool is still filling.
            for block in blocks:
                self.home[block] = LIR
        self._enqueue(table, blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        for index in range(len(victims)):
            victims[index] = self.evictable.pop(HIR if self.evictable.size(HIR) else LIR)

    def _enqueue(self, table: BlockTable, blocks: Int32s) -> None:
        for block in blocks:
            self.clock += 1
            self.stamp[table.content[block]] = self.clock
        self.evictable.push_each(self.home, blocks)
        while self.evictable.size(LIR) > (1 - self.hir_share) * table.free_count():
            self.move(self.evictable.pop(LIR), HIR)
