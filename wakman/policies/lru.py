"""LRU, which stock vLLM uses: evict the block that was released longest ago."""

from wakman.arrays import Int32s
from wakman.cache.policy import CompiledPolicy, Request
from wakman.cache.rings import Rings
from wakman.cache.table import BlockTable


class Lru(CompiledPolicy):
    is_reusable = True

    def __init__(self, table: BlockTable) -> None:
        self.evictable = Rings(table.capacity, 1, table.capacity)

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        self.evictable.clear()
        self.evictable.push_all(0, evictable)

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.evictable.push_all(0, blocks)

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        self.evictable.remove_all(0, blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        self.evictable.pop_into(0, victims)
