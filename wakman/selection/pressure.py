"""The load on an engine, from its gate's `AdmissionStats`, and the features that describe it."""

import math
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from wakman.admission.stats import AdmissionStats
from wakman.arrays import Float32s, Floats
from wakman.errors import unknown
from wakman.jit import gil_kernel, jitable
from wakman.selection import features
from wakman.selection.features import HALF_LIVES, log_scale, put, ratio

_NOW_SECONDS = 20.0
_WINDOWS = (*HALF_LIVES, "now")
_STATS = len(AdmissionStats._fields)


class LoadFeatures(NamedTuple):
    """docs/environment.md defines each of these."""

    queue_length: float
    queue_size: float
    oldest_wait: float
    wait_time: float
    late_share: float
    held_share: float
    overdue_share: float
    running_count: float
    active_size: float
    returning_size: float
    pause_time: float
    step_time: float
    prefill_share: float
    refill_time: float


LOAD_FEATURES = tuple(f"{name}.{window}.v1" for window in _WINDOWS for name in LoadFeatures._fields)


class Pressure:
    """The load on an engine, as means that fade with time. All are 0 unless it has a gate.

    Each method takes a `window`, which is `now`, `fast` or `slow`, with a half-life of 20, 120 or
    600 seconds. Any other window raises `WakmanError`.
    """

    def __init__(self) -> None:
        self._seen: AdmissionStats | None = None
        self._folded = np.zeros(_STATS)
        self._sums = np.zeros((len(_WINDOWS), _STATS + 1))
        """For each window, the sums of the `AdmissionStats`, and then of the seconds."""
        self._step = np.zeros(_STATS + 1)

    def follow(self, stats: AdmissionStats) -> None:
        """Note the gate's totals. A monitor younger than the gate counts them all as one step."""
        self._seen = stats

    def fold(self, seconds: float) -> None:
        if self._seen:
            seen = np.array(self._seen)
            self._step[:_STATS], self._step[_STATS] = seen - self._folded, seconds
            self._folded = seen
            features.fold(self._step, self._sums, seconds, seconds / _NOW_SECONDS, 1)

    def describe(self, out: Float32s) -> None:
        """Write the values of `LOAD_FEATURES`."""
        _describe_all(self._sums, out)

    def observation(self) -> Float32s:
        """Return the values of `LOAD_FEATURES`."""
        self.describe(out := np.empty(len(LOAD_FEATURES), np.float32))
        return out

    def demand(self, window: str) -> float:
        """Return the blocks of all the running, waiting and returning requests, over the pool's."""
        sums = self._in(window)
        return ratio(sums.demand, sums.arrivals)

    def wait_seconds(self, window: str) -> float:
        """Return the mean time from a request's arrival to its start."""
        sums = self._in(window)
        return ratio(sums.waited_seconds, sums.started)

    def pause_seconds(self, window: str) -> float:
        """Return the mean time from a reply's end to its conversation's next turn."""
        sums = self._in(window)
        return ratio(sums.pause_seconds, sums.returns)

    def refill_seconds(self, window: str) -> float:
        """Return how long the engine would take to compute a whole pool of prompts."""
        sums = self._in(window)
        return sums.prefill_seconds / sums.prefill_pools if sums.prefill_pools else 0.0

    def _in(self, window: str) -> AdmissionStats:
        if window not in _WINDOWS:
            raise unknown("window", window, _WINDOWS)
        return AdmissionStats._make(self._sums[_WINDOWS.index(window), :_STATS].tolist())


@gil_kernel
def _describe_all(sums: Floats, out: Float32s) -> None:
    place = 0
    for row in sums:
        for value in _describe(AdmissionStats(*to_fixed_tuple(row, _STATS)), row[_STATS]):
            place = put(out, place, value)


@jitable
def _describe(sums: AdmissionStats, seconds: float) -> LoadFeatures:
    arrivals, started = sums.arrivals, sums.started
    return LoadFeatures(
        queue_length=math.log1p(ratio(sums.queued, arrivals)) / math.log1p(1000),
        queue_size=log_scale(ratio(sums.queued_pools, arrivals), centre=0.3, decades=2.0),
        oldest_wait=ratio(sums.oldest_share, arrivals),
        wait_time=log_scale(ratio(sums.waited_seconds, started), centre=1.0, decades=3.0),
        late_share=ratio(sums.late, sums.answered),
        held_share=ratio(sums.held, started),
        overdue_share=ratio(sums.overdue, started),
        running_count=math.log1p(ratio(sums.running, arrivals)) / math.log1p(256),
        active_size=log_scale(ratio(sums.demand, arrivals), centre=1.0, decades=1.0),
        returning_size=ratio(sums.returning_pools, arrivals),
        pause_time=log_scale(ratio(sums.pause_seconds, sums.returns), centre=30.0, decades=2.0),
        step_time=log_scale(ratio(sums.decode_seconds, sums.decode_tokens), 0.03, decades=2.0),
        prefill_share=ratio(sums.prefill_seconds, seconds),
        refill_time=log_scale(ratio(sums.prefill_seconds, sums.prefill_pools), 30.0, decades=2.0),
    )
