"""Holds what some traffic asks of a replica, whether that keeps up, and what admission does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from wakman.advisor.terms import ADMISSION, EVICTION, STOCK

COSTS = "costs"
"""This unknown is the costs' error. The others are a plan's `REPLIES` and `CLOCK`."""

_CLEAR_GAIN, _CLEAR_LOSS, _CLEAR_POINTS = 1.05, 0.97, 0.05
_ENOUGH, _MUCH_LONGER = 0.9, 1.5


class Stretch(NamedTuple):
    """A stretch of a log, with the prefill that its requests need under LRU."""

    seconds: float
    requests: int
    tokens: int
    prefill_seconds: float | None
    """The time of that prefill is known only with costs."""

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Backlog(NamedTuple):
    """A backlog sums up the standing queues: the long stretches in which some request waited."""

    share: float
    """This share of the requests came while a queue stood."""
    mean_wait: float
    longest_seconds: float


class Served(NamedTuple):
    """This is what users got in batched timing, from one way to run the server."""

    turns_a_minute: float
    good_share: float
    """This share of the turns got a first token within the default SLO."""
    hit_rate: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    ttft_max: float

    def beats(self, other: "Served") -> bool:
        """Tell whether these users are clearly better off in some way, and worse off in none."""
        lead = self.good_share - other.good_share
        if self.turns_a_minute < _CLEAR_LOSS * other.turns_a_minute or lead < -_CLEAR_POINTS:
            return False
        is_faster = self.turns_a_minute >= _CLEAR_GAIN * other.turns_a_minute
        return is_faster or lead >= _CLEAR_POINTS or 2 * self.ttft_p50 < other.ttft_p50

    def only_reorders(self, other: "Served") -> bool:
        """Tell whether the slowest turns wait far longer, though no work is saved."""
        saves = self.turns_a_minute >= _CLEAR_GAIN * other.turns_a_minute
        saves |= self.hit_rate - other.hit_rate >= _CLEAR_POINTS
        return not saves and self.ttft_p99 > _MUCH_LONGER * other.ttft_p99


@dataclass(frozen=True)
class LoadCheck:
    """A load check is made on one replica. Of several recordings it takes the busiest."""

    replica: str
    whole: Stretch
    busiest: Stretch
    recomputed: float
    """An infinite pool would have had this share of the tokens that were prefilled."""
    backlog: Backlog | None = None
    is_measured: bool = False
    """This tells whether a recording's own waits decided on the backlog, and no simulation."""
    recomputes_much: bool = False
    """By a live server's rule, an overload of this traffic is a thrashing."""
    depends_on: tuple[str, ...] = ()
    """With these unknowns the other way, the simulation would end the other way."""
    served: Mapping[str, Served] = field(default_factory=dict)
    """The ways to run the server are simulated where there are costs, and a case with a backlog."""
    served_seconds: float | None = None
    """Where a queue grows without end, the ways are compared on this much of the log's start."""

    @property
    def admission_helps(self) -> bool:
        """Admission has a price, so it must beat eviction alone wherever that beats stock."""
        if ADMISSION not in self.served:
            return False
        stock, eviction = self.served[STOCK], self.served[EVICTION]
        if self.served[ADMISSION].only_reorders(stock):
            return False
        return self.served[ADMISSION].beats(eviction if eviction.beats(stock) else stock)

    @property
    def admission_suffices(self) -> bool:
        return self.admission_helps and self.served[ADMISSION].good_share >= _ENOUGH

    @property
    def outruns_costs(self) -> bool:
        """Tell whether the prefill of the log, or of its busiest stretch, outlasts it."""
        return any(
            (each.prefill_seconds or 0) > each.seconds for each in (self.whole, self.busiest)
        )
