"""Runs the controller on a server's samples, whose times count from the first of them."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from wakman.admission.policies.steered import Steering
from wakman.admission.stats import AdmissionStats
from wakman.arrays import Floats, Int64s
from wakman.cache.events import PROGRESS, Events
from wakman.cache.pool import PolicyFactory
from wakman.cache.size import Shape
from wakman.cache.tier import NO_TIER, TierShape
from wakman.control.breakdown import Breakdown
from wakman.control.controller import Controller, OperatorCommand
from wakman.control.overload import Overload
from wakman.control.prefill_account import PrefillAccount
from wakman.control.samples import Notes, Sample, Visit, to_events
from wakman.names import MAX_TENANTS
from wakman.selection.monitor import EngineModel
from wakman.selection.pressure import LOAD_FEATURES

ReadStats = Callable[[], AdmissionStats | None]

_SECONDS_TO_RECOVER = 120  # After samples are shed, the shadows lack their blocks for a while.


class LiveControl:
    def __init__(
        self,
        shape: Shape,
        command: OperatorCommand,
        guard_seconds: float | None,
        max_tenants: int = MAX_TENANTS,
        prefill: PrefillAccount | None = None,
        stats: ReadStats = lambda: None,
        model: EngineModel | None = None,
        tier: TierShape | None = NO_TIER,
        waits: Callable[[], Floats] = lambda: np.zeros(0),
    ) -> None:
        self._stats, self._waits, self._overload = stats, waits, Overload()
        self._breakdown = Breakdown(shape, max_tenants)
        self.controller = Controller(
            shape, command, guard_seconds, self._breakdown, model=model, tier=tier
        )
        assert self.controller.savings is not None
        self._savings = self.controller.savings
        self._prefill = self._savings.prefill = prefill or PrefillAccount()
        self._origin: float | None = None
        self._resets, self._unsure_until = (0, 0), -math.inf

    @property
    def next_choice(self) -> float:
        """When the selector next chooses, by the samples' clock."""
        return math.inf if self._origin is None else self._origin + self.controller.step_end

    def digest(self, samples: Sequence[Sample], now: float, shedding: bool = False) -> None:
        """Take in the samples, and every step that has ended by `now`."""
        if self._origin is None:
            if not samples:
                return
            self._origin = samples[0].record[0]
        origin = self._origin
        self._overload.follow(samples, now - origin)
        if shedding:
            self._unsure_until = now - origin + _SECONDS_TO_RECOVER
            self.controller.guard.stand_by()
        for resets, group in groupby(samples, key=attrgetter("resets", "tier_resets")):
            if resets[0] != self._resets[0]:
                self.controller.clear_shadows()
            if resets[1] != self._resets[1]:
                self.controller.clear_tier_shadows()
            self._resets = resets
            if moves := [each for each in group if each.is_event or each.record[1] == PROGRESS]:
                batch = _Batch(moves, origin, self._unsure_until, self._stats)
                self._run(batch, math.nextafter(batch.times[-1], math.inf))
        if now - origin > self.controller.now:
            self._run(_Batch([], origin, self._unsure_until, self._stats), now - origin)

    def report(self) -> dict[str, Any]:
        controller = self.controller
        monitor, guard, savings = controller.monitor, controller.guard, self._savings
        names = (*monitor.feature_names, *(LOAD_FEATURES if self._stats() else ()))
        values = [round(value, 4) for value in monitor.values(names).tolist()]
        state = "paused" if controller.now < self._unsure_until else "watching"
        if guard.holds(controller.now) or not guard.patience:
            state = "holding" if guard.patience else "off"
        hold_guard = controller.hold_guard
        hold_state = "releasing" if hold_guard.releases(controller.now) else "watching"
        return {
            **savings.report(),
            **self._breakdown.report(),
            "modelled": self._prefill.report(),
            "features": dict(zip(names, values, strict=True)),
            "guard": {"state": state, "trips": guard.trips},
            "hold_guard": {
                "state": hold_state if guard.patience and self._stats() else "off",
                "trips": hold_guard.trips,
            },
            "load": self._overload.report(monitor.totals(), self._waits()),
        }

    def _run(self, batch: "_Batch", until: float) -> None:
        while self.controller.run_step(batch, until):
            self.controller.choose()


class _Batch:
    """Some samples, as a `Source`."""

    done = False

    def __init__(
        self, samples: Sequence[Sample], origin: float, unsure_until: float, stats: ReadStats
    ) -> None:
        self.stats = stats
        self.times = [sample.record[0] - origin for sample in samples]
        self._samples, self._unsure_until = samples, unsure_until
        self._first = self._end = 0

    @property
    def next_time(self) -> float:
        return self.times[self._end] if self._end < len(self.times) else math.inf

    def advance(self, until: float) -> Events:
        self._first, self._end = self._end, bisect_left(self.times, until, self._end)
        samples = self._samples[self._first : self._end]
        self._all = to_events(samples)
        self._all.records["time"] = self.times[self._first : self._end]
        places = np.flatnonzero([sample.is_event for sample in samples])
        return self._all if len(places) == len(samples) else self._all.select(places)

    def notes(self) -> Notes | None:
        if not (samples := self._samples[self._first : self._end]):
            return None
        progress = self._all._replace(records=self._all.records.copy())
        for index, sample in enumerate(samples):
            if sample.cached_tokens is not None:
                progress.records["computed_tokens"][index] = sample.cached_tokens
        visits = self._visits()
        is_sure = self.times[self._end - 1] >= self._unsure_until
        return Notes(
            np.array([is_sure and visit.may_hit for visit in visits], bool),
            self.waits(progress),
            np.array([visit.tenant for visit in visits], np.int64),
            progress,
        )

    def waits(self, events: Events) -> Floats:
        return np.array([visit.admitted - visit.arrived for visit in self._visits()], np.float64)

    def loads(self, events: Events) -> Int64s:
        return np.array([visit.cpu_hit_tokens for visit in self._visits()], np.int64)

    def _visits(self) -> list[Visit]:
        return [each.visit for each in self._samples[self._first : self._end] if each.is_event]

    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        """Do nothing: the scheduler's thread reads the decision, and makes the switch itself."""

    def steer(self, steering: Steering | None) -> None:
        """Do nothing, as for `switch`."""
