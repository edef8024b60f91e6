"""Segmented LRU (Karedla, Love and Wherry, 1994).

New blocks are on probation, and a hit makes one protected. When the protected segment is over its
share, its oldest block goes back on probation as the newest. Victims come from probation.
"""

from wakman.arrays import Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.errors import require_share
from wakman.policies.queued import QueuedPolicy

PROBATION, PROTECTED = 0, 1


class Slru(QueuedPolicy):
    def __init__(self, table: BlockTable, protected_share: float = 0.8) -> None:
        require_share("slru's protected_share", protected_share)
        super().__init__(table)
        self.protected_share = float(protected_share)
        """The protected share of the free blocks, since no segment can count on those in use."""

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        for block in range(table.capacity):
            self.home[block] = PROTECTED if table.uses(block) > 1 else PROBATION
        self._enqueue(table, evictable)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.home[block] = PROBATION

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.home[block] = PROTECTED

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self._enqueue(table, blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        for index in range(len(victims)):
            segment = PROBATION if self.evictable.size(PROBATION) else PROTECTED
            victims[index] = self.evictable.pop(segment)

    def _enqueue(self, table: BlockTable, blocks: Int32s) -> None:
        self.evictable.push_each(self.home, blocks)
        while self.evictable.size(PROTECTED) > self.protected_share * table.free_count():
            self.move(self.evictable.pop(PROTECTED), PROBATION)
