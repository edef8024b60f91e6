"""How far `return_time` trusts its forecasts, by what they have lately won or lost against LRU."""

import math

from wakman.predictor.predictor import Predictor

_FLOOR = 0.06  # The floor in hits a turnover, with neither a deficit nor a credit.
_COLD_RELEASES = 30  # After this many, a cold start adds one hit a turnover to the floor.
# A deficit counts requests of the usual size that LRU would have hit and we did not.
_NOISE_DEFICIT, _MAX_DEFICIT, _MAX_CREDIT = 1.5, 14.0, 6.0
_OCTAVES_A_CREDIT = 0.4
_FADING_TURNOVERS = 2
_LEADS = 50  # The usual size is a mean over this many.


class Caution:
    """The `floor` of hit density, below which segments are evicted first and in LRU's order.

    A high floor therefore gives LRU itself. The floor is high at a cold start, doubles with each
    request that is lost against LRU, and sinks with those that are won.
    """

    def __init__(self) -> None:
        self.floor = math.inf
        self.deficit = self.variance = self.updated = 0.0
        self.lead = self.leads = 0

    def doubt(self) -> float:
        """Return how much of the deficit chance does not explain."""
        return max(self.deficit - _NOISE_DEFICIT, 0.0)

    def start(self, predictor: Predictor, now: float) -> None:
        """Start a new count, since what other policies won or lost in the meantime is not ours."""
        self.lead = predictor.lru.lead()
        self.update(predictor, now)

    def note_returns(self, predictor: Predictor) -> None:
        lead = predictor.lru.lead() - self.lead
        if lead:
            self.lead, self.leads = self.lead + lead, min(self.leads + 1, _LEADS)
            self.variance += (lead * lead - self.variance) / self.leads
            deficit = self.deficit - lead / math.sqrt(self.variance)
            self.deficit = min(max(deficit, -_MAX_CREDIT), _MAX_DEFICIT)

    def update(self, predictor: Predictor, now: float) -> None:
        turnover = predictor.turnover.seconds()
        self.deficit /= 1 + max(now - self.updated, 0) / (_FADING_TURNOVERS * turnover)
        octaves = self.doubt() + _OCTAVES_A_CREDIT * min(self.deficit, 0)
        cold = (_COLD_RELEASES / (predictor.releases() + 1)) ** 2
        self.floor, self.updated = (_FLOOR * 2.0**octaves + cold) / turnover, now
