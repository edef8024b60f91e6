"""LRU: evict the block that was released longest ago. This is what stock vLLM does."""

from wakman.arrays import Int32s
from wakman.cache import queues
from wakman.cache.table import BlockTable
from wakman.policies.base import Request
from wakman.policies.queued import QueuedPolicy


class Lru(QueuedPolicy):
    def __init__(self, table: BlockTable) -> None:
        super().__init__(table, queue_count=1)

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        queues.push_all(self.evictable, 0, evictable)

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        queues.push_all(self.evictable, 0, blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        queues.pop_into(self.evictable, 0, victims)
