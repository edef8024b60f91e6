"""The guard over admission: it lets all requests go for a while, when holds have been needless."""

import math

from wakman.admission.stats import AdmissionStats

_FIRST_RELEASE, _LONGEST_RELEASE = 5, 60  # These are in units of the patience.


class HoldGuard:
    """A guard that adds up the time in which requests were held though the pool had room to spare.

    The sum halves in `patience` seconds, and trips the guard at half the patience. With a patience
    of 0 the guard never acts.
    """

    def __init__(self, patience: float) -> None:
        self.patience, self.trips, self.reason = patience, 0, ""
        self._needless = self._seen = self._judged = 0.0
        self._until = -math.inf

    def releases(self, now: float) -> bool:
        return now < self._until

    def judge(self, stats: AdmissionStats, now: float, may_act: bool) -> bool:
        """Weigh what has happened since the last time. Return whether a release begins."""
        kept = 0.5 ** ((now - self._judged) / self.patience)
        self._needless = may_act * (kept * self._needless + stats.needless_seconds - self._seen)
        self._seen, self._judged = stats.needless_seconds, now
        if self._needless < self.patience / 2:
            return False
        seconds = self.patience * min(_FIRST_RELEASE * 2 ** min(self.trips, 8), _LONGEST_RELEASE)
        self.reason = (
            f"the guard admits as stock does for {seconds:.0f} s: "
            "requests were held while the pool had room to spare"
        )
        self._until, self._needless = now + seconds, 0.0
        self.trips += 1
        return True
