"""Scores any Python callable on the serving benchmark."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from wakman.arrays import Float32s
from wakman.envs import ENVS
from wakman.envs.base import SPEED
from wakman.errors import WakmanError, require_positive, unknown, whole_number
from wakman.experiments.report.intervals import half_width
from wakman.traffic import Workload
from wakman.traffic.serving import scenarios_in

_SWITCHING = {"arms": "serving", "timing": "batched", "reward": SPEED, "step_seconds": 60.0}


class Score(NamedTuple):
    """A policy's score, with the columns of a comparison's `scores.csv`."""

    score: float
    """The geometric mean of its speeds, in which 1 is an idle server's."""
    low: float
    high: float
    """The ends of the 95% interval over the seeds. With one seed they are the score itself."""
    worst: float
    """The score on its worst scenario."""
    speeds: dict[str, list[float]]
    """For each scenario, the speed with each seed."""


def score(
    policy: Callable[[Float32s], Any],
    env: str = "ServingControl-v0",
    *,
    workload: str = "serving",
    scenarios: Iterable[str] | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    **arguments: Any,
) -> Score:
    """Run a policy on the serving benchmark, with the episodes that `compare` has for these seeds.

    Args:
        policy: A function from an observation to an action. If it has a method `reset`, that is
            called before each episode.
        env: The id of the environment that it acts in. `PolicySwitch-v0` has the serving arms, and
            steps of a minute.
        workload: `serving`, `serving-traces` or `serving-random`.
        scenarios: The names of some of the workload's scenarios. The default is all of them.
        seeds: The seeds of the traffic.
        **arguments: Further arguments for the environment.

    Returns:
        The score.

    Raises:
        WakmanError: If a name is unknown, or the policy returns no action of the environment's.
    """
    if (name := env.removeprefix("wakman.envs:")) not in ENVS:
        raise unknown("env", env, ENVS)
    if "reward" in arguments:
        raise WakmanError("a score is the reward speed, so leave out reward")
    if not callable(policy):
        raise WakmanError(f"a policy must be a function of an observation, not {policy!r:.200}")
    seeds = list(dict.fromkeys(whole_number("a seed", seed) for seed in seeds))
    for seed in seeds:
        require_positive("a seed", seed, or_zero=True)
    traffic, names = Workload(workload), [scenarios] if isinstance(scenarios, str) else scenarios
    listed = scenarios_in(traffic, None if names is None else list(names))
    if not (listed and seeds):
        raise WakmanError("a score needs one scenario and one seed, or more")
    arguments = (_SWITCHING if name == "PolicySwitch-v0" else {}) | arguments
    speeds: dict[str, list[float]] = {}
    with closing(ENVS[name](traffic, **arguments)) as made:
        for scenario in tqdm(listed, unit="scenario", disable=None, leave=False):
            speeds[scenario.name] = [_play(policy, made, scenario.name, seed) for seed in seeds]
    logs = np.log(list(speeds.values()))
    mean, margin = logs.mean(), half_width(logs.mean(0)) if len(seeds) > 1 else 0.0
    ends = (mean, mean - margin, mean + margin, logs.mean(1).min())
    return Score._make([*map(math.exp, ends), speeds])


def _play(policy: Callable[[Float32s], Any], env: Any, scenario: str, seed: int) -> float:
    getattr(policy, "reset", lambda: None)()
    observation, is_over = env.reset(seed=seed, options={"scenario": scenario})[0], False
    while not is_over:
        observation, _, _, is_over, info = env.step(policy(observation))
    return float(info[SPEED])
