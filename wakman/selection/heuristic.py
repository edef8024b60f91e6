"""The selection rule of the WAKMan paper, which replays each window of traffic under every arm."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from wakman.admission.stats import LATE_SECONDS
from wakman.arrays import Floats
from wakman.cache.events import ADMIT, FINISH, Events
from wakman.cache.layout import group_count
from wakman.cache.pool import Pool
from wakman.errors import require_positive
from wakman.policies.registry import ArmSpec, names_admission, parse_arms
from wakman.selection.base import Selector
from wakman.selection.feed import Feeder
from wakman.selection.monitor import Monitor
from wakman.selection.shadow import Shadows
from wakman.selection.window_replay import MAX_HASHES, Window, good_shares

# `python -m wakman.scripts.research.tune_heuristic` finds these windows and margins.
TUNED = {"window_seconds": 300.0, "margin": 0.01}
TUNED_FOR_SERVING = {"window_seconds": 300.0, "margin": 0.05}


class Heuristic(Selector):
    """The WAKMan paper's selector, with the paper's defaults.

    The selector starts on the first arm. At the end of each window it replays the window's prompts
    one at a time through an empty pool for each arm, as large as the window's mean number of free
    blocks. If another arm's hit rate leads by `margin`, it switches, and a new eviction policy
    starts cold.

    Such a replay has no queue. So where the arms name admission policies, the window is served in
    batched timing instead, and arms are compared by the share of requests that meet the SLO.

    Args:
        arms: The name of a set of arms, or a list of arms or their names.
        window_seconds: The length of a window, which is also the time between two choices.
        margin: The lead that a switch needs, as a share of prompt tokens or of requests.
        slo_ttft: The SLO on the time to first token, in seconds.

    Raises:
        WakmanError: If an arm is unknown or repeated, or a number is out of range.
    """

    reads_features = False
    warm = False

    def __init__(
        self,
        arms: str | Sequence[ArmSpec] = "paper",
        window_seconds: float = 900.0,
        margin: float = 0.01,
        slo_ttft: float = LATE_SECONDS,
    ) -> None:
        require_positive("window_seconds", window_seconds)
        require_positive("margin", margin, or_zero=True)
        require_positive("slo_ttft", slo_ttft)
        self.arms = parse_arms(arms)
        self.step_seconds = window_seconds
        self.margin, self.slo_ttft = margin, slo_ttft
        self.reads_waits = names_admission(self.arms)
        self.start()

    def start(self) -> None:
        self._prompts: deque[Events] = deque()
        self._hashes, self._window = 0, Window()

    def observe(self, events: Events) -> None:
        if self.reads_waits:
            return
        prompts = events.select(np.flatnonzero(events.records["kind"] == ADMIT))
        if len(prompts.records):
            self._prompts.append(prompts)
            self._hashes += len(prompts.hashes)
        while self._hashes > MAX_HASHES and len(self._prompts) > 1:
            self._hashes -= len(self._prompts.popleft().hashes)

    def observe_waits(self, events: Events, waits: Floats) -> None:
        self._window.follow(events, waits)

    def choose(self, monitor: Monitor) -> int:
        current = monitor.arm or 0
        scores, whole = self._good_shares(monitor) if self.reads_waits else self._hits(monitor)
        best, lead = int(scores.argmax()), (scores.max() - scores[current]) / whole
        if lead <= 0 or lead < self.margin:
            self.reason = "no other arm led in the last window"
            return current
        self.reason = f"it led {self.arms[current].name} by {100 * lead:.1f} points in the window"
        # An eviction policy that stays has nothing to start afresh.
        self.warm = self.arms[best].eviction == self.arms[current].eviction
        return best

    def _good_shares(self, monitor: Monitor) -> tuple[Floats, float]:
        if (trace := self._window.take(monitor.block_size)) is None:
            return np.zeros(len(self.arms)), 1
        return good_shares(trace, self.arms, monitor, self.slo_ttft), 1

    def _hits(self, monitor: Monitor) -> tuple[Floats, float]:
        """Return each arm's hit tokens in the window, and its prompt tokens."""
        window, hits = self._prompts, np.zeros(len(self.arms))
        self.start()
        if not window:
            return hits, 1
        records = np.concatenate([prompts.records for prompts in window])
        capacity, layout = monitor.capacity * group_count(monitor.layout), monitor.layout
        free_blocks = max(round(capacity - records["busy_blocks"].mean()), 1)
        pools = (Pool(free_blocks, monitor.block_size, arm, layout=layout) for arm in self.arms)
        shadows, feeder = Shadows(*pools), Feeder()
        for prompts in window:
            in_turn = prompts.select(np.arange(len(prompts.records)).repeat(2))
            in_turn.records["kind"][1::2] = FINISH
            hits += shadows.follow(feeder.feed(in_turn))["hit_tokens"].sum(axis=1)
        return hits, records["prompt_tokens"].sum()
