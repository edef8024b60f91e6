"""What stock vLLM would have cached: LRU shadows of the pool and a CPU tier, with every hash.

A shadow that thins its hashes rounds hits down, which would flatter the live pool.
"""

import numpy as np

from wakman.arrays import Int64s
from wakman.cache.events import PROGRESS, Events
from wakman.cache.pool import Pool
from wakman.cache.size import Shape
from wakman.policies.lru import Lru
from wakman.selection.feed import Feeder
from wakman.selection.shadow import Shadows
from wakman.selection.tier_shadow import TierShadow


class StockShadow:
    def __init__(self, shape: Shape, cpu_blocks: int) -> None:
        self.tier = TierShadow(shape._replace(capacity=cpu_blocks)) if cpu_blocks else None
        pool = Pool(shape.capacity, shape.block_size, Lru, 0, shape.layout)
        self.shadows = Shadows(pool, tiers=[self.tier.tier] if self.tier else [])
        self._feeder = Feeder()

    def follow(self, events: Events, progress: Events) -> tuple[Int64s, Int64s]:
        """Return the tokens that each event hits, and those that it loads.

        `progress` has the same events, and a server's `PROGRESS` among them.
        """
        hits = self.shadows.follow(self._feeder.feed(progress))["hit_tokens"][0]
        hits = hits[progress.records["kind"] != PROGRESS]
        return hits, self.tier.follow(events, hits) if self.tier else np.zeros_like(hits)
