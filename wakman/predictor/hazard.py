"""A discrete-time survival model with censoring, trained online, of when a segment returns.

Age is cut into bins. The *hazard* h_k is the chance of a return in bin k, given none before:

    h_k = sigmoid(prior + f_k(x))

where x is the segment's features and f is a network with one hidden layer. A segment that was
watched for w whole bins has the log likelihood

    sum of log(1 - h_k) for k < r, plus log h_r      if it returned in bin r < w
    sum of log(1 - h_k) for k < w                    otherwise: it is censored at w

and one that returned in part has a blend of the two. f starts at 0, and each bin is wider than the
last, so an untrained model ranks as LRU does.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from wakman.arrays import Float32s, aligned_zeros
from wakman.jit import jitable, lanes, subroutine
from wakman.jit.lanes import LANES

BINS = 2 * LANES
EDGES = np.concatenate([[0], 2 ** (np.arange(BINS) / 2)])
"""The edges of the bins of age, in a unit that the caller chooses. Each is √2 times the last."""
TURNOVER_OCTAVES = 7
"""The caller keeps the unit of age about this many octaves below the pool's turnover."""

_HIDDEN = 2 * LANES
_KNOTS = LANES  # An even bin's logit is an output, and an odd one's is the mean of two.
_WIDTH = _HIDDEN + _KNOTS
_WIDTHS = np.diff(EDGES).astype(np.float32)
_ONE, _HALF = np.float32(1), np.float32(0.5)
_MAX_LOGIT = np.float32(14)
# Few segments grow old, so those bins learn slowly. A hopeful prior there would keep dead blocks.
_PRIORS = math.log(0.07) - 0.15 * np.clip(np.arange(_KNOTS) - TURNOVER_OCTAVES, 0, 3)
# Without a bonus for age, a new block's lucky estimate would displace one that has waited.
_AGE_BONUS = ((1 + 4 * np.minimum(EDGES[:-1] / 2**TURNOVER_OCTAVES, 8)) ** 0.1).astype(np.float32)
_EMBEDDING_RATE, _OUTPUT_RATE = 0.08, 0.8
_DECAY = np.float32(0.9997)  # A decay below 1 keeps the model learning, so it follows drift.
_NEGLIGIBLE = 3e-4  # A squared error below this is not worth a step.


@jitable
def bin_of(octaves: float) -> float:
    """Return the bin of an age in octaves. The fraction says how far into the bin the age is."""
    return min(max(1 + 2 * octaves, 0.0), BINS)


class HazardModel:
    """The network, and its optimiser: AdaGrad with one decayed accumulator for each row.

    A feature is a fractional index into `embeddings`, and interpolates the two rows beside it. A
    negative feature is missing.
    """

    def __init__(self, rows: int) -> None:
        self.embeddings = aligned_zeros((rows, _WIDTH), np.float32)
        """A row has the inputs of the hidden layer, and then direct terms of the outputs."""
        self.embeddings[:, :_HIDDEN] = _first_weights(rows)
        self.outputs = aligned_zeros((_HIDDEN, _KNOTS), np.float32)
        self.outputs_by_knot = aligned_zeros((_KNOTS, _HIDDEN), np.float32)
        """The same weights transposed, so that both passes read whole rows."""
        self.squared_gradients = np.zeros(rows + 1, np.float32)
        """The accumulator of each row of `embeddings`, and then that of `outputs`."""
        self.priors = _PRIORS.astype(np.float32)
        self.leading_ones = np.repeat([_ONE, np.float32(0)], LANES)
        # The rest is working space.
        self.layer = aligned_zeros((_HIDDEN,), np.float32)
        self.errors = aligned_zeros((_KNOTS,), np.float32)
        self.hazard = aligned_zeros((2, LANES), np.float32)
        """The hazards of the even bins, and then those of the odd ones."""
        self.hits, self.held, self.survival = np.zeros((3, BINS), np.float32)

    @subroutine
    def score(self, features: Float32s, out: Float32s) -> None:
        """Write the hit density at the start of each bin: the most, over all horizons, of

            the chance of a hit within the horizon / the time for which the block would be held

        That is a Gittins index. From the oldest age down, a stretch of bins absorbs those after it
        for as long as they pay better.
        """
        self._predict(features)
        hits, helds, survival, depth = self.hits, self.held, self.survival, 0
        for age_bin in range(BINS - 1, -1, -1):
            hit = self.hazard[age_bin & 1, age_bin >> 1]
            held, left = (_ONE - _HALF * hit) * _WIDTHS[age_bin], _ONE - hit
            while depth and hits[depth - 1] * held > hit * helds[depth - 1]:
                depth -= 1
                hit, held = hit + left * hits[depth], held + left * helds[depth]
                left *= survival[depth]
            hits[depth], helds[depth], survival[depth] = hit, held, left
            depth += 1
            out[age_bin] = _AGE_BONUS[age_bin] * hit / held

    def survive(self, features: Float32s, out: Float32s) -> None:
        """Write the chance of no return before the start of each bin, and before the last's end."""
        self._predict(features)
        out[0] = _ONE
        for age_bin in range(BINS):
            out[age_bin + 1] = out[age_bin] * (_ONE - self.hazard[age_bin & 1, age_bin >> 1])

    def chance_within(self, octaves: int) -> float:
        """Return the chance that the segment scored last returns by an age of `octaves`."""
        left = _ONE
        for age_bin in range(2 * octaves + 1):
            left *= _ONE - self.hazard[age_bin & 1, age_bin >> 1]
        return 1.0 - float(left)

    @subroutine
    def train_step(
        self, features: Float32s, watched_bins: int, return_bin: int, share: float
    ) -> None:
        """Descend the log loss of one segment, of which `share` returned in `return_bin`."""
        self._predict(features)
        even = self._errors(0, watched_bins, return_bin, np.float32(share))
        odd = _HALF * self._errors(1, watched_bins, return_bin, np.float32(share))
        errors = even + odd + lanes.preceding(odd)
        squared = lanes.total(errors * errors)
        lanes.store(self.errors, 0, errors)

        if squared < _NEGLIGIBLE:
            return
        rate = self._rate(len(self.embeddings), squared, _OUTPUT_RATE)
        for unit in range(_HIDDEN):
            _subtract(self.outputs, unit * _KNOTS, rate * self.layer[unit] * errors)
        lower, higher = self._backpropagate(0, rate), self._backpropagate(LANES, rate)
        for feature in features:
            if feature >= 0:
                row, upper_share = _row(feature)
                self._update_row(row, _ONE - upper_share, squared, (lower, higher, errors))
                if upper_share > 0:
                    self._update_row(row + 1, upper_share, squared, (lower, higher, errors))

    @subroutine
    def shift(self, octaves: int) -> None:
        """Follow a unit of age that grows by this many octaves. New bins copy the nearest."""
        for index in range(_KNOTS):
            knot = index if octaves > 0 else _KNOTS - 1 - index
            source = min(max(knot + octaves, 0), _KNOTS - 1)
            for row in self.embeddings:
                row[_HIDDEN + knot] = row[_HIDDEN + source]
            for unit in range(_HIDDEN):
                weight = self.outputs[unit, source]
                self.outputs[unit, knot] = self.outputs_by_knot[knot, unit] = weight

    @subroutine
    def _predict(self, features: Float32s) -> None:
        """Write the hazards, and leave the activations in `layer`."""
        lower = higher = others = lanes.zeros()
        logits = lanes.load(self.priors, 0)
        for feature in features:
            if feature >= 0:
                row, upper_share = _row(feature)
                lower += self._blend(row * _WIDTH, upper_share)
                higher += self._blend(row * _WIDTH + LANES, upper_share)
                logits += self._blend(row * _WIDTH + _HIDDEN, upper_share)
        lanes.store(self.layer, 0, lanes.where_positive(lower, lower))
        lanes.store(self.layer, LANES, lanes.where_positive(higher, higher))
        for unit in range(0, _HIDDEN, 2):  # Two independent sums shorten the dependency chain.
            logits += self.layer[unit] * lanes.load(self.outputs, unit * _KNOTS)
            others += self.layer[unit + 1] * lanes.load(self.outputs, (unit + 1) * _KNOTS)
        logits = lanes.clip(logits + others, _MAX_LOGIT)
        lanes.store(self.hazard, 0, _sigmoid(logits))
        lanes.store(self.hazard, LANES, _sigmoid(_HALF * (logits + lanes.following(logits))))

    def _blend(self, place: int, upper_share: np.float32) -> Any:
        low = lanes.load(self.embeddings, place)
        return low + upper_share * (lanes.load(self.embeddings, place + _WIDTH) - low)

    def _errors(self, parity: int, watched_bins: int, return_bin: int, share: np.float32) -> Any:
        """Return the gradient of the loss by the logits of the even bins, or of the odd ones."""
        before, until = self._below(return_bin, parity), self._below(return_bin + 1, parity)
        at_risk = _ONE - share * (_ONE - until)
        errors = at_risk * lanes.load(self.hazard, parity * LANES) - share * (until - before)
        return errors * self._below(watched_bins, parity)

    def _below(self, age_bin: int, parity: int) -> Any:
        return lanes.load(self.leading_ones, LANES - min(age_bin + 1 - parity >> 1, LANES))

    def _backpropagate(self, first: int, rate: np.float32) -> Any:
        """Return the gradient of some hidden units' inputs, and descend on their outputs."""
        total, steps = lanes.zeros(), rate * lanes.load(self.layer, first)
        for knot in range(_KNOTS):
            place = knot * _HIDDEN + first
            total += self.errors[knot] * lanes.load(self.outputs_by_knot, place)
            _subtract(self.outputs_by_knot, place, self.errors[knot] * steps)
        return lanes.where_positive(steps, total)

    def _update_row(self, row: int, share: np.float32, squared: np.float32, gradient: Any) -> None:
        step = self._rate(row, share * share * squared, _EMBEDDING_RATE * float(share))
        _subtract(self.embeddings, row * _WIDTH, step * gradient[0])
        _subtract(self.embeddings, row * _WIDTH + LANES, step * gradient[1])
        _subtract(self.embeddings, row * _WIDTH + _HIDDEN, step * gradient[2])

    def _rate(self, row: int, squared: np.float32, base: float) -> np.float32:
        self.squared_gradients[row] = _DECAY * self.squared_gradients[row] + squared
        return np.float32(base / lanes.sqrt(self.squared_gradients[row] + 1))


@cache
def _first_weights(rows: int) -> Float32s:
    return np.random.default_rng(0).normal(0, 0.03, (rows, _HIDDEN)).astype(np.float32)


@jitable
def _sigmoid(logits: Any) -> Any:
    """Return the sigmoid, with exp(x) taken as (1 + x / 64) ** 64, which needs no call."""
    odds_against = _ONE - np.float32(1 / 64) * logits
    for _ in range(6):
        odds_against = odds_against * odds_against
    return _ONE / (_ONE + odds_against)


@jitable
def _row(feature: np.float32) -> tuple[int, np.float32]:
    return int(feature), feature - np.float32(int(feature))


@jitable
def _subtract(weights: Float32s, place: int, change: Any) -> None:
    lanes.store(weights, place, lanes.load(weights, place) - change)
