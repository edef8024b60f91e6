"""Turns goodput into a reward that a learner can compare from one scenario to the next.

One scenario has ten turns a minute, and another four hundred. So a fixed arm serves each episode
first, in the simulator, and the learner is paid its lead on that baseline, in which the luck of the
arrivals cancels (Mao et al., ICLR 2019). The remaining noise grows with the square root of the
turns, so the lead is divided by that root. No action changes the baseline or the scale, so the best
actions stay the same.
"""

import math
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from wakman.arrays import Float32s
from wakman.engines.sim_engine import SimEngine
from wakman.envs.policy_switch import PolicySwitchEnv
from wakman.envs.progress import Progress, progress_of
from wakman.policies.registry import parse_arm

BASELINE = "return_time+reserve(seconds=30)"

_MIN_SHARE = 0.25  # A floor on the scale, so that a hopeless overload cannot outweigh the rest.
_USUAL_TURNS, _USUAL_STEPS = 30, 60  # With these, the rewards sum to a share of the turns.


class Paired(gymnasium.Wrapper[Float32s, np.int64, Float32s, np.int64]):
    """Pays the lead on the baseline in place of the environment's reward.

    `info` gains `lead_turns`, the lead so far, and `baseline_turns`, the scale spread evenly over
    the steps.
    """

    def __init__(self, env: PolicySwitchEnv) -> None:
        super().__init__(env)
        self._env = env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float32s, dict[str, Any]]:
        observation, info = self._env.reset(seed=seed, options=options)
        self._run_baseline()
        self._steps, self._lead = 0, 0.0
        return observation, info | self._sums()

    def step(self, action: np.int64) -> tuple[Float32s, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        lead = reward - (self._baseline[self._steps] if self._steps < len(self._baseline) else 0.0)
        self._steps, self._lead = self._steps + 1, self._lead + lead
        return observation, lead / self._unit, terminated, truncated, info | self._sums()

    def _sums(self) -> dict[str, float]:
        share = self._steps / len(self._baseline)
        return {"lead_turns": self._lead, "baseline_turns": share * self._scale}

    def _run_baseline(self) -> None:
        env, engine, earned, progress = self._env, SimEngine(), [0.0], Progress()
        env.start(engine)
        engine.switch(parse_arm(BASELINE))
        while True:
            engine.serve(now := len(earned) * env.step_seconds)
            progress = progress_of(engine, now, progress)
            earned.append(progress.earned(env.reward, env.wait_charge))
            if engine.done:
                break
        self._baseline: list[float] = np.diff(earned).tolist()
        turns = progress.earned(env.reward, wait_charge=0.0)
        self._scale = max(turns, _MIN_SHARE * progress.turns, 1.0)
        self._unit = _USUAL_STEPS * math.sqrt(_USUAL_TURNS * self._scale / len(self._baseline))
