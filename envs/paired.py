"""The paired reward, which a learner can compare from one scenario to the next.

A baseline serves each episode first, in the simulator, and the learner is paid its lead on that
run, in which the luck of the arrivals cancels (Mao et al., ICLR 2019). No action changes the
baseline, so the best actions stay the same.
"""

import math
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from wakman.arrays import Float32s
from wakman.engines.sim_engine import SimEngine
from wakman.engines.speed import Speeds, Standing
from wakman.envs.base import SPEED, ServingEnv
from wakman.envs.policy_switch import SERVICE_REWARDS, PolicySwitchEnv
from wakman.envs.progress import Progress, progress_of
from wakman.envs.steering import SteeredRun
from wakman.errors import WakmanError
from wakman.policies.registry import parse_arm
from wakman.selection.control import the_rule

BASELINE = "return_time+reserve(seconds=30)"

_MIN_SHARE = 0.25  # A floor on the scale, so that a hopeless overload cannot outweigh the rest.
_USUAL_TURNS, _USUAL_STEPS = 30, 60  # With these, the rewards sum to a share of the turns.


class Paired(gymnasium.Wrapper[Float32s, Any, Float32s, Any]):
    """Pays the lead on a baseline's run of the same episode, in place of the usual reward.

    With the reward `speed`, the baseline is the rule, and the rewards sum to the logarithm of the
    episode's score over the rule's. `info["lead_speed"]` has that sum so far.

    With `goodput` or `throughput`, the baseline is a fixed arm, and the lead is divided by the root
    of its turns, as the noise grows with that. `info` gains `lead_turns`, the lead so far, and
    `baseline_turns`, the scale spread evenly over the steps.

    Args:
        env: Any of the three environments, with one of those rewards.

    Raises:
        WakmanError: If the environment is of another kind, or has another reward.
    """

    def __init__(self, env: gymnasium.Env[Float32s, Any]) -> None:
        super().__init__(env)
        inner = env.unwrapped
        if not (isinstance(inner, ServingEnv) and inner.reward in SERVICE_REWARDS):
            rewards = ", ".join(SERVICE_REWARDS)
            raise WakmanError(
                f"Paired needs an environment of ours with one of the rewards {rewards}"
            )
        if inner.run_spec.fleet.replicas > 1 and inner.reward == SPEED:
            raise WakmanError("Paired has no baseline of speed for a fleet")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float32s, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        inner: Any = self.unwrapped
        self._lead = _SpeedLead(inner) if inner.reward == SPEED else _TurnsLead(inner)
        return observation, info | self._lead.sums()

    def step(self, action: Any) -> tuple[Float32s, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # A wrapper's time limit also truncates, and then the traffic has not ended.
        lead = self._lead.gain(float(reward), truncated and self.get_wrapper_attr("engine").done)
        return observation, lead, terminated, truncated, info | self._lead.sums()


class _SpeedLead:
    """The lead that the episode would end with, if from now on it went as the baseline's did.

    Early speeds rest on few turns and swing widely, while this lead has one scale throughout.
    """

    def __init__(self, env: ServingEnv[Any]) -> None:
        env.start(engine := SimEngine())
        self._env, self._baseline, self._lead = env, Speeds(engine), 0.0
        run, self._seen = SteeredRun(engine, (rule := the_rule()).step_seconds), {}
        while not engine.done:  # Looking back would also show the requests that were on their way.
            now = run.step(rule.steering_for(run.pressure))
            self._seen[now] = self._baseline.standing(now)
        self._whole = self._baseline.standing()

    def gain(self, reward: float, is_over: bool) -> float:
        now, speeds = math.inf if is_over else self._env.now, self._env.speeds
        so_far = self._seen.get(now) or self._baseline.standing(now)
        sums = zip(speeds.standing(now), self._whole, so_far, strict=True)
        # A failure takes back its turn's pause, so the rest of a run can earn less than nothing.
        ending = Standing(*(np.maximum(own - theirs + whole, 1.0) for own, whole, theirs in sums))
        before, self._lead = self._lead, speeds.log_speed(ending) - speeds.log_speed(self._whole)
        return self._lead - before

    def sums(self) -> dict[str, float]:
        return {"lead_speed": self._lead}


class _TurnsLead:
    def __init__(self, env: PolicySwitchEnv) -> None:
        engine, earned, progress = SimEngine(), [0.0], Progress()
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
        self._steps, self._lead = 0, 0.0

    def gain(self, reward: float, is_over: bool) -> float:
        lead = reward - (self._baseline[self._steps] if self._steps < len(self._baseline) else 0.0)
        self._steps, self._lead = self._steps + 1, self._lead + lead
        return lead / self._unit

    def sums(self) -> dict[str, float]:
        share = self._steps / len(self._baseline)
        return {"lead_turns": self._lead, "baseline_turns": share * self._scale}
