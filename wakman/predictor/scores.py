"""The log loss and calibration of the forecasts, each judged when its horizon has passed."""

import math
from typing import Any

import numpy as np

from wakman.arrays import columns
from wakman.jit import subroutine
from wakman.predictor.segments import Segments, seconds_of

_CLASSES = 10
_JUDGED_A_RELEASE = 16
_LEAST_CHANCE = 1e-6
_SEGMENTS, _FORECAST, _RETURNED, _LOSS = range(4)


class Scores:
    """Scores forecasts of the chance that a segment's block returns within the horizon."""

    def __init__(self, slots: int) -> None:
        self.chances, self.horizons = columns(slots, np.float32, np.int32)
        """Each slot's forecast, and its horizon in octaves."""
        self.sums = np.zeros((_CLASSES, 4))
        """The sums for each tenth of the range of chances."""
        self.judged = np.zeros(1, np.int64)
        """One number: the last serial that was judged."""

    def note(self, slot: int, chance: float, horizon: int) -> None:
        self.chances[slot] = min(max(chance, _LEAST_CHANCE), 1 - _LEAST_CHANCE)
        self.horizons[slot] = horizon

    @subroutine
    def judge(self, segments: Segments, now: float) -> None:
        """Judge in order of release, so that early returns count no sooner than the rest."""
        first = max(self.judged[0], segments.newest[0] - len(segments.records)) + 1
        for serial in range(first, min(first + _JUDGED_A_RELEASE, segments.newest[0] + 1)):
            slot = segments.place_of(serial)
            segment, horizon = segments.records[slot], self.horizons[slot]
            if now - segment["released"] < seconds_of(horizon):
                return
            is_in_time = segment["return_octaves"] <= horizon * segment["returned"]
            share, chance = is_in_time * segment["returned"] / segment["blocks"], self.chances[slot]
            sums, self.judged[0] = self.sums[int(chance * _CLASSES)], serial
            sums[_SEGMENTS] += 1
            sums[_FORECAST] += chance
            sums[_RETURNED] += share
            if share > 0:
                sums[_LOSS] -= share * math.log(chance)
            if share < 1:
                sums[_LOSS] -= (1 - share) * math.log(1 - chance)


def summarize(sums: Any) -> dict[str, Any]:
    """Return the log loss in nats, beside that of the best constant forecast, and the calibration.

    `sums` are those of one `Scores`, or of several added up.
    """
    count, _, returned, loss = sums.sum(axis=0).tolist()
    if not count:
        return {"segments": 0}
    shares = (returned / count, 1 - returned / count)
    return {
        "segments": round(count),
        "log_loss": loss / count,
        "constant_log_loss": sum(share * math.log(1 / share) for share in shares if share > 0),
        "calibration_error": float(abs(sums[:, _FORECAST] - sums[:, _RETURNED]).sum() / count),
        "calibration": [
            {"segments": round(each), "forecast": forecast / each, "returned": back / each}
            for each, forecast, back, _ in sums.tolist()
            if each
        ],
    }
