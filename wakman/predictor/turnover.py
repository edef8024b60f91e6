"""The scale of time: how long the traffic takes to fill the pool once with new blocks."""

import math

import numpy as np

from wakman.cache.table import EMPTY, BlockTable

_SHORTEST = 2.0**-10
_MEMORY = 2.0  # In pools.
_SECONDS, _POOLS = range(2)


class Turnover:
    """The turnover, as a mean over the last few pools. LRU keeps a block for about this long."""

    def __init__(self) -> None:
        self.sums = np.zeros(2)
        """Fading sums of seconds, and of the pools that were filled in them."""
        self.last = np.full(2, np.nan)
        """The time of the last `follow`, and the blocks that had been filled by then."""

    def seconds(self) -> float:
        pools = self.sums[_POOLS]
        return max(self.sums[_SECONDS] / pools, _SHORTEST) if pools else _SHORTEST

    def follow(self, table: BlockTable, now: float) -> None:
        filled = table.history.evictions[0] + table.capacity - table.counts[EMPTY]
        if math.isnan(self.last[0]):
            self.last[0], self.last[1] = now, filled
        pools = max(filled - self.last[1], 0) / table.capacity
        # A night with no traffic says nothing of the next day's pace.
        seconds = min(max(now - self.last[0], 0), self.seconds())
        kept = 1 / (1 + pools / _MEMORY)
        self.sums[_SECONDS] = kept * self.sums[_SECONDS] + seconds
        self.sums[_POOLS] = kept * self.sums[_POOLS] + pools
        self.last[0], self.last[1] = now, max(filled, self.last[1])
