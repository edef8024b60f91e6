"""The WAKMan heuristic.

Start on the first arm. At the end of each window, replay its prompts one at a time through an
empty pool for each arm, as large as the window's mean number of free blocks. Switch, cold, if
another arm's hit rate leads the current one's by the margin.
"""

from collections.abc import Sequence

import numpy as np

from wakman.cache.events import ADMIT, Events
from wakman.cache.pool import Pool
from wakman.cache.simulator import Simulator
from wakman.cache.size import pool_blocks
from wakman.cache.timing import Timing
from wakman.errors import require_positive
from wakman.policies.registry import ArmSpec, parse_arms
from wakman.selection.base import Selector
from wakman.traffic.trace import Trace

# The best pair that `python -m wakman.scripts.tune_heuristic` finds.
TUNED_WINDOW_SECONDS = 300.0
TUNED_MARGIN = 0.01


class Heuristic(Selector):
    """The defaults are the paper's."""

    warm = False

    def __init__(
        self,
        arms: str | Sequence[ArmSpec] = "paper",
        window_seconds: float = 900.0,
        margin: float = 0.01,
    ) -> None:
        require_positive("window_seconds", window_seconds)
        require_positive("margin", margin, or_zero=True)
        self.arms = parse_arms(arms)
        self.step_seconds = window_seconds
        self.margin = margin

    def start(self, cache_tokens: int, block_size: int) -> int:
        self._capacity, self._block_size = pool_blocks(cache_tokens, block_size), block_size
        self._arm = 0
        return self._arm

    def choose(self, events: Events, now: float) -> int:
        admitted = events.records["kind"] == ADMIT
        if not admitted.any():
            return self._arm
        records, counts = events.records[admitted], np.diff(events.offsets)
        prompts = Trace(
            records["time"],
            records["prompt_tokens"],
            np.zeros(len(records), np.int64),
            events.hashes[np.repeat(admitted, counts)],
            self._block_size,
        )
        free_blocks = max(round(self._capacity - records["busy_blocks"].mean()), 1)
        served, _ = prompts.fitting(free_blocks * self._block_size, serial=True)
        hits = [
            Simulator(served, Pool(free_blocks, self._block_size, arm), Timing("serial"))
            .advance(np.inf)["hit_tokens"]
            .sum()
            for arm in self.arms
        ]
        lead = (max(hits) - hits[self._arm]) / prompts.prompt_tokens.sum()
        if lead > 0 and lead >= self.margin:
            self._arm = int(np.argmax(hits))
        return self._arm
