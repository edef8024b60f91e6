"""The random lengths, counts and gaps of a workload."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from wakman.arrays import Floats, Int64s
from wakman.errors import WakmanError

_NUMBERS = (int, float, np.number)


@dataclass
class Distribution:
    """A distribution that is lognormal with `sigma`, normal with `std`, or else constant.

    Lists in place of numbers make a mixture, in proportion to `weights`.
    """

    median: Any = 0.0
    sigma: Any = 0.0
    std: Any = 0.0
    weights: Any = 1.0
    low: float = 0.0
    high: float = math.inf

    def __post_init__(self) -> None:
        try:
            parts = self._parts()
            valid = parts.ndim == 2 and np.all((parts >= 0) & (parts < math.inf)) and parts[3].any()
        except (TypeError, ValueError):
            valid = False
        if not valid or not 0 <= self.low <= self.high:
            raise WakmanError(
                f"{self} needs numbers of 0 or more, or equally long lists of them, "
                "with some weight and with low <= high"
            )

    def draw(self, rng: np.random.Generator, count: int) -> Floats:
        # Most draws are of a few values, for which `choice` and `clip` would take most of the time.
        parts, picks, noise = self._parts(), rng.random(count), rng.standard_normal(count)
        if parts.shape[1] > 1:
            ends = parts[3].cumsum()
            parts = parts[:, ends.searchsorted(picks * ends[-1], "right")]
        values = parts[0] * np.exp(parts[1] * noise) + parts[2] * noise
        return np.minimum(np.maximum(values, self.low), self.high)

    def counts(self, rng: np.random.Generator, count: int) -> Int64s:
        """Draw whole numbers of 1 or more, rounding up."""
        return np.maximum(np.ceil(self.draw(rng, count)), 1).astype(np.int64)

    def tokens(self, rng: np.random.Generator, count: int, scale: float) -> Int64s:
        """Draw lengths of 1 or more, each multiplied by `scale`."""
        return np.maximum(np.rint(self.draw(rng, count) * scale), 1).astype(np.int64)

    def typical(self) -> float:
        """Return the median, or for a mixture the weighted mean of its parts' medians."""
        medians, _, _, weights = self._parts()
        return float(np.average(medians, weights=weights))

    def scaled(self, factor: float) -> "Distribution":
        return Distribution(
            np.multiply(self.median, factor).tolist(),
            self.sigma,
            np.multiply(self.std, factor).tolist(),
            self.weights,
            self.low * factor,
            self.high * factor,
        )

    def _parts(self) -> Floats:
        fields = (self.median, self.sigma, self.std, self.weights)
        return _table_of(*[each if isinstance(each, _NUMBERS) else tuple(each) for each in fields])


@lru_cache(1024)  # A coding agent makes a dozen draws for each conversation.
def _table_of(*fields: Any) -> Floats:
    return np.array(np.broadcast_arrays(*np.atleast_1d(*fields)), np.float64)
