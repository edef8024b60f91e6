"""Adds up what the users of a run in batched timing have had so far."""

import math
from typing import NamedTuple

from wakman.arrays import Bools, Int64s, Records
from wakman.engines.base import Engine
from wakman.jit import gil_kernel

STARVED_SECONDS = 360.0
"""The wait after which a request is starved, which is beyond the default `max_hold`."""


class Progress(NamedTuple):
    turns: int = 0
    good_turns: int = 0
    """The replies that have ended, and those of them whose first token met the SLO."""
    late_seconds: float = 0.0
    """All the time that requests have waited for a first token beyond the SLO, and still do."""
    ttft_mean: float = 0.0
    rejected: int = 0
    rejected_tokens: int = 0
    overtakes: int = 0
    """The requests that started ahead of one which had waited for `STARVED_SECONDS`."""
    now: float = 0.0

    def earned(self, reward: str, wait_charge: float) -> float:
        """Return the sum of the rewards `goodput` or `throughput` so far."""
        turns = self.turns if reward == "throughput" else self.good_turns
        return turns - wait_charge * self.late_seconds - self.overtakes * bool(wait_charge)


def progress_of(engine: Engine, now: float, before: Progress, since: float = 0.0) -> Progress:
    """Count the turns that have ended from `since` on, and the waits until `now`.

    Overtakes are added to those of `before`, and count if the starved request still waits.
    """
    load, end, slo_ttft = engine.waiting, float(engine.clients.end), engine.spec.slo.ttft
    now = float(min(now, end))
    assert load
    prompts, since, slo_ttft = engine.trace.prompt_tokens, float(since), float(slo_ttft)
    *sums, oldest = _add_up(load.progress, load.fits, prompts, since, now, end, slo_ttft)
    overtakes, starved = before.overtakes, oldest + STARVED_SECONDS
    if starved < now:
        overtakes += _count_starts(load.progress, oldest, max(before.now, starved), now)
    return Progress._make([*sums, overtakes, now])


@gil_kernel
def _count_starts(progress: Records, sent_after: float, first: float, end: float) -> int:
    count = 0
    for own in progress:
        count += own["sent"] > sent_after and first <= own["admitted"] < end
    return count


@gil_kernel
def _add_up(
    progress: Records,
    fits: Bools,
    prompt_tokens: Int64s,
    since: float,
    now: float,
    end: float,
    slo_ttft: float,
) -> tuple[int, int, float, float, int, int, float]:
    """Return the first fields of a `Progress`, and when the oldest waiting request was sent."""
    turns = good_turns = answered = rejected = rejected_tokens = 0
    late_seconds, ttft_seconds, oldest = 0.0, 0.0, math.inf
    for id_ in range(len(progress)):
        own = progress[id_]
        if own["sent"] == math.inf:
            continue
        if not fits[id_]:
            rejected, rejected_tokens = rejected + 1, rejected_tokens + prompt_tokens[id_]
            continue
        ttft, finished = own["first_token"] - own["sent"], own["finished"]
        late_seconds += max(min(own["first_token"], finished, now) - own["sent"] - slo_ttft, 0.0)
        if min(own["admitted"], finished) == math.inf:
            oldest = min(oldest, own["sent"])
        if ttft < math.inf:
            answered, ttft_seconds = answered + 1, ttft_seconds + ttft
        if since <= finished <= end and finished < math.inf and not own["has_failed"]:
            turns, good_turns = turns + 1, good_turns + (ttft <= slo_ttft)
    ttft_mean = ttft_seconds / max(answered, 1)
    return turns, good_turns, late_seconds, ttft_mean, rejected, rejected_tokens, oldest
