"""The guard: it holds a pool to LRU for a while, when its hit rate stays behind a shadow LRU's."""

import math
from operator import mul

from wakman.arrays import Floats, Records
from wakman.cache.events import ADMIT
from wakman.errors import check_patience
from wakman.jit import gil_kernel
from wakman.names import GUARD_SECONDS
from wakman.selection.forgetting import POOLS, half_lives

_MARGIN = 0.005
_STANDARD_ERRORS = 2
_FIRST_HOLD, _LONGEST_HOLD = 5, 60  # These are in units of the patience.
_PERIODS_A_PATIENCE = 4
_NO_EVIDENCE = (0.0, 0.0, 0.0)  # The sums of leads, of their squares and of prompt tokens.


class Guard:
    """Evidence halves in `patience` seconds, and must stay bad that long. With 0 it never acts.

    With None the patience is the default, and evidence fades with the traffic, as `auto`'s does.
    Minutes are nothing to a quiet server, so a hold then lasts for at least the time in which the
    recent traffic would fill the pool a few times. Only such a longer hold can end early, once the
    pool has filled that often.

    It judges at the end of each period that had requests, however those were handed to it.
    """

    def __init__(self, patience: float | None, pool_tokens: int = 1) -> None:
        check_patience(patience)
        self.patience = GUARD_SECONDS if patience is None else patience
        self._follows_traffic, self._pool_tokens = patience is None, pool_tokens
        self._requests = self._missed = 0
        """The requests and their missed tokens since the last judgement."""
        self._recent_seconds = self._recent_missed = 0.0
        self._extended_until, self._to_miss = -math.inf, 0.0
        """A thin traffic's hold goes on to this time, unless these tokens are missed first."""
        self.trips = 0
        self.reason = ""
        self._held_until, self._due, self._judged = -math.inf, math.inf, 0.0
        self.stand_by()

    def holds(self, now: float) -> bool:
        return now < self._held_until or (now < self._extended_until and self._to_miss > 0)

    def stand_by(self) -> None:
        """Forget the evidence so far."""
        self._lead = self._variance = self._prompt_tokens = 0.0
        self._new = _NO_EVIDENCE
        self._behind_since: float | None = None

    def next_time(self, quiet_until: float) -> float:
        """Return when `judge` is next due, given that no request comes before `quiet_until`."""
        if self.patience and self._new == _NO_EVIDENCE:
            period = max(self.patience / _PERIODS_A_PATIENCE, math.ulp(1.0))
            end = (
                quiet_until - math.fmod(quiet_until, period) + period
                if quiet_until < math.inf
                else 0
            )
            self._due = max(end, math.nextafter(quiet_until, math.inf))
        return self._due

    def note(self, leads: Floats, prompt_tokens: float) -> None:
        """`leads` has each new request's hit tokens, less those that it got in the shadow."""
        (lead, variance, tokens), each = self._new, leads.tolist()
        self._new = lead + sum(each), variance + sum(map(mul, each, each)), tokens + prompt_tokens

    def follow(self, records: Records) -> None:
        """Count the traffic of these events."""
        requests, missed = _count_misses(records)
        self._requests += requests
        self._missed += missed
        self._to_miss -= missed

    def judge(self, now: float) -> bool:
        """Weigh the evidence, if that is due. Return whether a hold begins."""
        if now < self._due or self._new == _NO_EVIDENCE:
            return False
        seconds, missed = now - self._judged, max(self._missed, 0)
        by_traffic = half_lives(self._requests, missed, self._pool_tokens)
        kept = 0.5 ** (by_traffic if self._follows_traffic else seconds / self.patience)
        self._judged, self._requests, self._missed = now, 0, 0
        self._recent_seconds = kept * self._recent_seconds + seconds
        self._recent_missed = kept * self._recent_missed + missed
        (lead, variance, prompt_tokens), self._new = self._new, _NO_EVIDENCE
        self._lead = kept * self._lead + lead
        self._variance = kept**2 * self._variance + variance
        self._prompt_tokens = kept * self._prompt_tokens + prompt_tokens
        hopeful = self._lead + _STANDARD_ERRORS * math.sqrt(self._variance)
        if hopeful >= -_MARGIN * self._prompt_tokens:
            self._behind_since = None
        elif self._behind_since is None:
            self._behind_since = now
        elif now - self._behind_since >= self.patience:
            self._hold(now)
            return True
        return False

    def _hold(self, now: float) -> None:
        patiences = min(_FIRST_HOLD * 2 ** min(self.trips, 8), _LONGEST_HOLD)
        seconds = patiences * self.patience
        self._held_until, length = now + seconds, f"{seconds:.0f} s"
        # A count of requests would not do here, since an overloaded server finishes few of them.
        self._to_miss = patiences / _FIRST_HOLD * POOLS * self._pool_tokens
        to_fill = self._recent_seconds * self._to_miss / max(self._recent_missed, 1)
        self._extended_until = now + to_fill * self._follows_traffic
        if self._extended_until > self._held_until:
            length = f"{to_fill:.0f} s, or less if traffic picks up"
        self.reason = (
            f"the guard holds it for {length}: the hit rate stayed "
            f"{-100 * self._lead / max(self._prompt_tokens, 1):.1f} points behind LRU's"
        )
        self.trips += 1
        self.stand_by()


@gil_kernel
def _count_misses(records: Records) -> tuple[int, int]:
    """Return how many requests these events admit, and the prompt tokens that those miss."""
    requests = missed = 0
    for event in records:
        requests += event["kind"] == ADMIT
        missed += event["prompt_tokens"] * (event["kind"] == ADMIT) - event["hit_tokens"]
    return requests, missed
