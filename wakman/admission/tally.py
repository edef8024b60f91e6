"""Keeps a gate's `AdmissionStats`, and its histogram of holds. No decision rests on these."""

import math
from typing import Any

import numpy as np

from wakman.admission.stats import ADMISSION_STATS, LATE_SECONDS
from wakman.admission_config import HOLD_BUCKETS
from wakman.jit import subroutine


class Tally:
    def __init__(self) -> None:
        self.sums = np.zeros(1, ADMISSION_STATS)
        self.hold_counts = np.zeros(len(HOLD_BUCKETS) + 1, np.int64)
        self.needless_since = np.full(1, math.inf)
        """Infinite unless all are held with room to spare."""

    @subroutine
    def note_start(self, request: Any, is_held: bool, pools: float, now: float) -> None:
        """A request starts, and computes this share of the pool's tokens."""
        sums, waited = self.sums[0], now - request["arrived"]
        sums["prefill_pools"] += pools
        sums["started"] += 1
        sums["waited_seconds"] += waited
        if is_held:
            sums["held"] += 1
            sums["held_seconds"] += waited
            sums["overdue"] += now >= request["due"]
            bucket = 0
            for seconds in HOLD_BUCKETS:
                bucket += waited > seconds
            self.hold_counts[bucket] += 1

    def note_first_token(self, waited: float) -> None:
        self.sums[0]["answered"] += 1
        self.sums[0]["late"] += waited > LATE_SECONDS

    def note_reply(self, tokens: int, seconds: float) -> None:
        if tokens > 1:
            self.sums[0]["decode_seconds"] += seconds
            self.sums[0]["decode_tokens"] += tokens - 1

    def note_end(self, ticket: Any, has_started: bool) -> None:
        if not ticket["retry_after"]:
            self.sums[0]["abandoned"] += ticket["is_held"] and not has_started
        elif ticket["is_shed"]:
            self.sums[0]["shed"] += 1
        else:
            self.sums[0]["refused"] += 1

    def note_holding(self, is_needless: bool, now: float) -> None:
        self.sums[0]["needless_seconds"] += max(now - self.needless_since[0], 0.0)
        self.needless_since[0] = now if is_needless else math.inf
