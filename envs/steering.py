"""Serves a run step by step under `steered`, as a server's controller does but with no guards."""

import math
from typing import Any

from wakman.admission.policies.steered import Steering
from wakman.admission_config import AdmissionConfig
from wakman.cache.layout import Layout
from wakman.cache.tier import CpuTier
from wakman.engines.base import Engine
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.engines.speed import speed_of
from wakman.envs.episodes import Episode
from wakman.errors import WakmanError
from wakman.selection.control import ARMS, LearnedControl
from wakman.selection.pressure import Pressure
from wakman.traffic.load import Load
from wakman.traffic.timing import Timing


class SteeredRun:
    """The run of an engine that has just been reset, with a gate."""

    def __init__(self, engine: Engine, step_seconds: float) -> None:
        self._engine, self._step_seconds, self._steps = engine, step_seconds, 0
        self.pressure = Pressure()
        engine.switch(ARMS[0])

    def step(self, steering: Steering) -> float:
        """Serve one step, and return the time at which it ends."""
        self._steps += 1
        self._engine.steer(steering)
        self._engine.serve(now := self._steps * self._step_seconds)
        if stats := self._engine.stats():
            self.pressure.follow(stats)
        self.pressure.fold(self._step_seconds)
        return now

    def finish(self, controller: LearnedControl) -> None:
        while not self._engine.done:
            self.step(controller.steering_for(self.pressure))


def log_speed_under(controller: LearnedControl, episode: Episode) -> float:
    engine = SimEngine()
    engine.reset(episode.trace, episode.spec.with_replica(has_gate=True))
    SteeredRun(engine, controller.step_seconds).finish(controller)
    return math.log(speed_of(engine))


def steered_spec(
    timing: Timing | str, layout: Layout, tier: CpuTier | None, load: Load | None, admission: Any
) -> RunSpec:
    """Return the spec that the arguments of a steered environment ask for."""
    timing = Timing(timing) if isinstance(timing, str) else timing
    replica = ReplicaConfig(
        timing=timing, layout=layout, tier=tier, admission=AdmissionConfig(**admission)
    )
    if not timing.batched:
        raise WakmanError("this environment needs timing=batched, in which requests queue")
    return RunSpec(replica, Load() if load is None else load)
