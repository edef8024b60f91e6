"""Fits the costs to one part of some measurements, and predicts the other.

The fit is never handed a latency of the part held out. It may simulate that part's arrivals and
lengths, since those requests were a load on the earlier ones that were still running.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from wakman.advisor.calibrate.benchmark_tables import Benchmark, Setting
from wakman.advisor.calibrate.closed_loop import (
    least_tokens,
    longest_request,
    most_tokens,
    run_benchmarks,
)
from wakman.advisor.calibrate.fitting import Fit, Problem, fit_costs
from wakman.advisor.calibrate.replay import Deployment, Latencies
from wakman.advisor.calibrate.request_logs import MeasuredRequests
from wakman.errors import WakmanError
from wakman.traffic.costs import REFERENCE, Costs

MIN_REQUESTS, MIN_HELD_REQUESTS, MIN_SETTINGS = 10, 5, 4
MAX_REQUESTS, MAX_BLOCKS, MAX_SETTINGS = 1000, 500_000, 40
"""A fit takes hundreds of simulations, so it takes no more of its part than this."""
_ENOUGH_REQUESTS = 100


class Calibration(NamedTuple):
    fit: Fit
    fitted_on: str
    held_out: str
    measured: Latencies
    """These and the predictions are of the part held out."""
    predicted: Latencies
    settings: Sequence[Setting] = ()
    """A table has one for each of those."""


class RequestSplit:
    """It holds out the last requests to arrive."""

    def __init__(self, requests: MeasuredRequests, deployment: Deployment, hold_out: float) -> None:
        self.deployment, (self._trace, latencies) = deployment, requests
        self._split = round(len(self._trace) * (1 - hold_out))
        affordable = max(int(np.searchsorted(self._trace.offsets, MAX_BLOCKS)), _ENOUGH_REQUESTS)
        self._known = latencies.of(slice(min(self._split, MAX_REQUESTS, affordable)))
        self._held = latencies.of(slice(self._split, None))
        known, held = (np.count_nonzero(part.tpot > 0) for part in (self._known, self._held))
        if known < MIN_REQUESTS or held < MIN_HELD_REQUESTS:
            raise WakmanError(
                f"the log is too thin: it has {known:,} streamed replies of two tokens or more to "
                f"fit and {held:,} to hold out, and needs {MIN_REQUESTS} and {MIN_HELD_REQUESTS}; "
                "give more requests, or change hold_out"
            )
        totals = self._trace.prompt_tokens + self._trace.output_tokens
        longest = self._trace.select(np.arange(len(totals)) == totals.argmax())
        deployment.serve(longest, REFERENCE)  # This refuses a pool that is too small.

    def calibrate(self, experts: bool | None = None) -> Calibration:
        trace, known, count = self._trace, self._known, len(self._known.ttft)
        prompts, outputs = trace.prompt_tokens[:count], trace.output_tokens[:count]
        last_end = np.nanmax(trace.arrival[:count] + known.ttft + known.tpot * (outputs - 1))
        overlapping = np.searchsorted(trace.arrival, last_end).clip(count, count + MAX_REQUESTS)
        load = trace.select(np.arange(len(trace)) < overlapping)

        def predict(costs: Costs, _: int | None) -> Latencies:
            return self.deployment.serve(load, costs).of(slice(count))

        fit = fit_costs(Problem(known, predict, prompts, int((prompts + outputs).max())), experts)
        return Calibration(
            fit,
            f"the first {count:,} of {len(trace):,} requests",
            f"the last {len(trace) - self._split:,} requests",
            self._held,
            self.deployment.serve(trace, fit.costs).of(slice(self._split, None)),
        )


class BenchmarkSplit:
    """It holds out whole settings, evenly in order of size. An unknown pool is fitted too."""

    def __init__(
        self, benchmarks: Sequence[Benchmark], deployment: Deployment, hold_out: float
    ) -> None:
        self.deployment, self._benchmarks = deployment, sorted(benchmarks)
        self._settings = sorted({each.setting for each in benchmarks})
        self._held = _evenly(self._settings, hold_out)
        known = sorted(set(self._settings) - self._held)
        if len(known) < MIN_SETTINGS or not self._held:
            raise WakmanError(
                f"the table is too thin: it has {len(known)} settings to fit and {len(self._held)} "
                f"to hold out, and needs {MIN_SETTINGS} and 1; give more, or change hold_out"
            )
        self._known = _evenly(known, MAX_SETTINGS / len(known))
        longest = max(self._settings, key=longest_request)
        run_benchmarks([longest], deployment, REFERENCE)  # This refuses a pool that is too small.

    def calibrate(self, experts: bool | None = None) -> Calibration:
        rows, known = self._part(self._known)
        least = max(least_tokens(setting, self.deployment) for setting in self._settings)
        most = max(most_tokens(setting, self.deployment) for setting in rows)
        pools = (least, most) if self.deployment.cache_tokens is None and least < most else None
        prompts, longest = np.array([row.isl for row in rows]), max(r.isl + r.osl for r in rows)
        fit = fit_costs(
            Problem(known, partial(self._predict, rows), prompts, longest, pools), experts
        )
        rows, held = self._part(self._held)
        return Calibration(
            fit,
            f"{len(self._known)} of {len(self._settings)} settings",
            f"the other {len(self._held)}",
            held,
            self._predict(rows, fit.costs, fit.cache_tokens),
            rows,
        )

    def _part(self, settings: set[Setting]) -> tuple[list[Setting], Latencies]:
        rows, ttft, tpot = zip(*(b for b in self._benchmarks if b.setting in settings), strict=True)
        return list(rows), Latencies(np.array(ttft), np.array(tpot))

    def _predict(self, rows: list[Setting], costs: Costs, pool: int | None) -> Latencies:
        sized = self.deployment._replace(cache_tokens=pool or self.deployment.cache_tokens)
        return run_benchmarks(rows, sized, costs)


def _evenly(settings: list[Setting], share: float) -> set[Setting]:
    return {
        setting
        for place, setting in enumerate(settings)
        if math.floor((place + 1) * share) > math.floor(place * share)
    }
