"""A small network that learns, as it runs, how soon blocks of each description return.

For each bin of age it gives the *hazard*: the chance of a return in that bin, given none before.
It starts untrained in every pool, with a hazard that falls with age, so that it ranks as LRU does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wakman.arrays import Bools, Float32s, Floats
from wakman.jit import portable, subroutine

BINS = 32
EDGES = np.concatenate([[0], 2.0 ** np.arange(-4, 0), 2 ** (np.arange(BINS - 4) / 2)])
"""Seconds of age: doubling up to 1, and then growing by √2 up to three hours."""

ROWS = 64
"""A feature is a place from 0 to ROWS - 2, and blends the two rows of weights beside it."""
MISSING = -1.0

_HIDDEN = 32
_KNOTS = 16  # The bins' logits are blended from this many outputs, which keeps a curve smooth.
_WIDTH = _HIDDEN + _KNOTS
# Hopeful about ages that it has yet to see, or it would never keep a block long enough to profit.
_PRIOR_LOGITS = np.log(0.4 * np.diff(EDGES) / (EDGES[1:] + 3))
# Estimates are noisy, and without this a newcomer's lucky one displaces a block that has waited.
_PATIENCE = (1 + np.minimum(EDGES[:-1], 300) / 10) ** 0.1
# The young bins are narrow, so their hazards and errors are small, and they would learn slowly.
_EMPHASIS = np.exp((_PRIOR_LOGITS[-1] - _PRIOR_LOGITS) / 2)
_ROW_RATE, _OUTPUT_RATE = 0.05, 0.3
_ENERGY_KEPT = np.float32(0.9995)  # Below 1, so that learning never stops and drift is followed.


class Hazards(NamedTuple):
    rows: Float32s
    """By feature and place: inputs of the hidden layer, and then direct terms of the outputs."""
    outputs: Float32s
    """By hidden unit."""
    energy: Float32s
    """Each row's decayed sum of squared errors, which slows it. The last is the outputs'."""
    heeded: Bools
    """By feature."""
    # Working space.
    layer: Float32s
    gradient: Float32s
    hazard: Floats
    stretches: Floats


def create(features: int, ignored: Sequence[int] = ()) -> Hazards:
    rows = np.zeros((features * ROWS, _WIDTH), np.float32)
    rows[:, :_HIDDEN] = np.random.default_rng(0).normal(0, 0.03, (len(rows), _HIDDEN))
    return Hazards(
        rows=rows,
        outputs=np.zeros((_HIDDEN, _KNOTS), np.float32),
        energy=np.zeros(len(rows) + 1, np.float32),
        heeded=~np.isin(np.arange(features), ignored),
        layer=np.zeros(_WIDTH, np.float32),
        gradient=np.zeros(_WIDTH, np.float32),
        hazard=np.zeros(BINS),
        stretches=np.zeros((3, BINS)),
    )


@portable
def place_of(age: float) -> float:
    """The bin that an age is in, with how far through it as the fraction."""
    if age < EDGES[1]:
        return max(age, 0) / EDGES[1]
    octaves = math.log2(age)
    return min(5 + (octaves if octaves < 0 else 2 * octaves), BINS - 1)


@subroutine
def appraise(model: Hazards, features: Float32s, out: Float32s) -> None:
    """Such a block's worth at the start of each bin: its best hits a second, over all horizons.

    That is a Gittins index. From the oldest age down, a stretch of bins absorbs those after it for
    as long as they pay better.
    """
    _predict(model, features, BINS)
    hits, seconds, survival = model.stretches[0], model.stretches[1], model.stretches[2]
    depth = 0
    for age_bin in range(BINS - 1, -1, -1):
        hit = model.hazard[age_bin]
        held, left = (1 - hit / 2) * (EDGES[age_bin + 1] - EDGES[age_bin]), 1 - hit
        while depth and hits[depth - 1] * held > hit * seconds[depth - 1]:
            depth -= 1
            hit, held = hit + left * hits[depth], held + left * seconds[depth]
            left *= survival[depth]
        hits[depth], seconds[depth], survival[depth] = hit, held, left
        depth += 1
        out[age_bin] = _PATIENCE[age_bin] * hit / held


@subroutine
def learn(
    model: Hazards, features: Float32s, watched_bins: int, return_bin: int, share: float
) -> None:
    """One step of descent on the log loss, for blocks of which `share` returned in `return_bin`.

    Only bins that were watched to their end count, whether the blocks returned or not.
    """
    bins = min(watched_bins, return_bin + 1) if share >= 1 else watched_bins
    _predict(model, features, bins)
    errors, energy = model.gradient[_HIDDEN:], np.float32(0)
    for knot in range(_KNOTS):
        errors[knot] = 0
    for age_bin in range(bins):
        error = model.hazard[age_bin] * (1 - share if age_bin > return_bin else 1)
        error -= share if age_bin == return_bin else 0
        error *= _EMPHASIS[age_bin]
        knot, upper = _knot(age_bin)
        errors[knot] += error * (1 - upper)
        errors[knot + 1] += error * upper
    for knot in range(_KNOTS):
        energy += errors[knot] * errors[knot]

    rate = _rate(model, len(model.rows), energy, _OUTPUT_RATE)
    for unit in range(_HIDDEN):
        total, weights, step = np.float32(0), model.outputs[unit], rate * model.layer[unit]
        if step > 0:
            for knot in range(_KNOTS):
                total += weights[knot] * errors[knot]
                weights[knot] -= step * errors[knot]
        model.gradient[unit] = total
    for feature in range(len(features)):
        if features[feature] >= 0 and model.heeded[feature]:
            row, upper_share = _row(features, feature)
            _descend(model, row, 1 - upper_share, energy)
            _descend(model, row + 1, upper_share, energy)


@subroutine
def _predict(model: Hazards, features: Float32s, bins: int) -> None:
    layer, knots = model.layer, model.layer[_HIDDEN:]
    for unit in range(_WIDTH):
        layer[unit] = 0
    for feature in range(len(features)):
        if features[feature] >= 0 and model.heeded[feature]:
            row, upper_share = _row(features, feature)
            low, high = model.rows[row], model.rows[row + 1]
            for unit in range(_WIDTH):
                layer[unit] += low[unit] + upper_share * (high[unit] - low[unit])
    for unit in range(_HIDDEN):
        weights, activity = model.outputs[unit], layer[unit]
        if activity > 0:
            for knot in range(_KNOTS):
                knots[knot] += activity * weights[knot]
    for age_bin in range(bins):
        knot, upper = _knot(age_bin)
        logit = _PRIOR_LOGITS[age_bin] + knots[knot] + upper * (knots[knot + 1] - knots[knot])
        model.hazard[age_bin] = 1 / (1 + math.exp(-min(max(logit, -25.0), 25.0)))


@portable
def _row(features: Float32s, feature: int) -> tuple[int, np.float32]:
    below = int(features[feature])
    return feature * ROWS + below, features[feature] - np.float32(below)


@portable
def _knot(age_bin: int) -> tuple[int, float]:
    place = age_bin * (_KNOTS - 1) / BINS
    return int(place), place - int(place)


@portable
def _rate(model: Hazards, row: int, energy: np.float32, base: float) -> np.float32:
    model.energy[row] = _ENERGY_KEPT * model.energy[row] + energy
    return np.float32(base / math.sqrt(model.energy[row] + 1))


@portable
def _descend(model: Hazards, row: int, share: np.float32, energy: np.float32) -> None:
    if share > 0:
        weights, gradient = model.rows[row], model.gradient
        step = _rate(model, row, share * share * energy, _ROW_RATE * float(share))
        for unit in range(_WIDTH):
            weights[unit] -= step * gradient[unit]
