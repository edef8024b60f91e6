"""LRU: evict the block that was released longest ago. This is what stock vLLM does."""

from wakman.arrays import Int32s
from wakman.cache.table import BlockTable, oldest
from wakman.policies.compiled import CompiledPolicy


class Lru(CompiledPolicy):
    """The table already keeps the order of release, so there is no state."""

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        oldest(table, victims)
