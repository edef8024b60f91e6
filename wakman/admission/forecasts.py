"""When a conversation that pauses will send its next turn.

The forecasts use the predictor's model and features, on a clock of their own. The pool's predictor
sees a return when the request starts, so it would learn our holds. Here a pause ends at arrival.
"""

import math

import numpy as np

from wakman.cache.policy import Request
from wakman.jit import jitable, subroutine
from wakman.predictor import features
from wakman.predictor.hazard import BINS, HazardModel, bin_of
from wakman.predictor.segments import KINDS, MISSING, Lineage, octaves_of

_UNIT = octaves_of(1 / 16)  # The bins of age then reach to 48 minutes.
_FIRST_STEPS, _LAST_STEPS, _HALFWAY = 32, 6, 300  # Of training, for each pause.
_LEARNS_FROM = 2000
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, so no random numbers are needed.


class Forecasts:
    """A ring of the last `pauses`, a power of two. A pause's *serial* counts from 1."""

    def __init__(self, pauses: int) -> None:
        self.model, self.is_shown = HazardModel(features.ROWS // KINDS), features.shown("")
        self.began, self.lasted = np.zeros((2, pauses))
        self.features = np.zeros((pauses, features.FEATURES), np.float32)
        self.survival = np.zeros((pauses, BINS + 1), np.float32)
        self.newest, self.draw = 0, 0.0

    def row_of(self, serial: int) -> int:
        return serial & len(self.began) - 1

    def is_awaited(self, serial: int) -> bool:
        is_kept = serial > max(self.newest - len(self.began), 0)
        return is_kept and self.lasted[self.row_of(serial)] == math.inf

    @subroutine
    def begin(self, request: Request, lineage: Lineage, block_size: int) -> int:
        """A reply has ended. Return the serial of the pause that follows."""
        self._train(request.now)
        self.newest += 1
        row = self.row_of(self.newest)
        self.began[row], self.lasted[row] = request.now, math.inf
        described = self.features[row]
        for feature in range(len(described)):
            described[feature] = MISSING
        tokens = request.prompt_tokens + request.generated_tokens
        features.measure_turn(tokens, block_size, request, lineage, described)
        features.place(0, self.is_shown, described)
        self.model.survive(described, self.survival[row])
        return self.newest

    def end(self, serial: int, now: float) -> float:
        """The next turn has come. Return how long the pause lasted."""
        row = self.row_of(serial)
        self.lasted[row] = now - self.began[row]
        return self.lasted[row]

    def chances(self, serial: int, now: float, near: float, far: float) -> tuple[float, float]:
        """Return the chances that a pause which has lasted until now ends within two horizons."""
        row = self.row_of(serial)
        age = now - self.began[row]
        lasting = max(self._survival(row, age), 1e-30)
        ends = self._survival(row, age + near), self._survival(row, age + far)
        return 1 - ends[0] / lasting, 1 - ends[1] / lasting

    def _survival(self, row: int, age: float) -> float:
        place, survival = _bin(age), self.survival[row]
        low = min(int(place), BINS - 1)
        return survival[low] + (place - low) * (survival[low + 1] - survival[low])

    @subroutine
    def _train(self, now: float) -> None:
        steps = _LAST_STEPS + (_FIRST_STEPS - _LAST_STEPS) * _HALFWAY // (_HALFWAY + self.newest)
        span = min(self.newest, _LEARNS_FROM, len(self.began))
        for _ in range(min(steps, span)):
            self.draw = (self.draw + _GOLDEN) % 1
            row = self.row_of(self.newest - int(span * self.draw**2))
            watched_bins, lasted = int(_bin(now - self.began[row])), self.lasted[row]
            if watched_bins:
                share = 1.0 if lasted < math.inf else 0.0
                self.model.train_step(self.features[row], watched_bins, int(_bin(lasted)), share)


@jitable
def _bin(seconds: float) -> float:
    return bin_of(octaves_of(seconds) - _UNIT)
