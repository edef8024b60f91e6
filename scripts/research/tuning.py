"""Runs agents on the traffic that the learners train on, which no reported result uses."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import compress
from statistics import fmean

import numpy as np
from joblib import cpu_count
from tqdm import tqdm

from wakman.arrays import Floats
from wakman.conf.schema import Train
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.envs import Timing
from wakman.experiments.comparison import Comparison
from wakman.experiments.evaluation import Agent
from wakman.policies.registry import parse_arms
from wakman.scripts.hydra_bridge.composition import compose_request
from wakman.scripts.hydra_bridge.grammar import Request
from wakman.traffic import draw_scenario
from wakman.traffic.scenario import Scenario

POOL_FACTORS = (0.5, 1, 2)
_FIRST_SEED, _SEEDS_A_POOL = 10_000, 24


def mean_hit_rates(agents: Mapping[str, Agent]) -> dict[str, float]:
    """Return each agent's mean hit rate in percent, over all the pools and seeds."""
    settings: Train = compose_request(Request("train", {})).invocation.settings
    rates = defaultdict(list)
    for index, factor in enumerate(POOL_FACTORS):
        first = _FIRST_SEED + index * _SEEDS_A_POOL
        comparison = Comparison(
            [Scenario("random", settings.workload)],
            range(first, first + _SEEDS_A_POOL),
            agents,
            settings.run_spec().with_replica(cache_tokens=round(settings.cache.tokens * factor)),
        )
        jobs = comparison.jobs()
        for result, *_ in tqdm(comparison.run(jobs, cpu_count()), total=len(jobs), leave=False):
            rates[result["agent"]].append(100 * result["hit_rate"])
    return {name: fmean(values) for name, values in rates.items()}


class ServingTuning:
    """Scores agents on draws of `serving-random`, less those where no arm meets the SLO."""

    def __init__(self, draws: int) -> None:
        self.arms = parse_arms("serving")
        self.scenarios = [draw_scenario(_FIRST_SEED + number) for number in range(draws)]
        good, turns = self._run({arm.name: arm for arm in self.arms})
        is_kept = (good >= turns / 2).any(0)
        self.scenarios = list(compress(self.scenarios, is_kept))
        self._best = good.max(0)[is_kept]
        self.arm_scores: Floats = good[:, is_kept] / self._best
        """Each arm's score on each scenario."""

    def mean_scores(self, agents: Mapping[str, Agent]) -> dict[str, float]:
        scores = self._run(agents)[0] / self._best
        return dict(zip(agents, scores.mean(1).tolist(), strict=True))

    def _run(self, agents: Mapping[str, Agent]) -> Floats:
        """Return the good turns and all the turns, by agent and scenario."""
        spec = RunSpec(ReplicaConfig(timing=Timing("batched")))
        comparison = Comparison(self.scenarios, [_FIRST_SEED], agents, spec)
        jobs = comparison.jobs()
        outcomes = tqdm(comparison.run(jobs, cpu_count()), total=len(jobs), leave=False)
        turns = [(result["good_turns"], result["turns"]) for result, *_ in outcomes]
        return np.reshape(turns, (len(self.scenarios), len(agents), 2)).T
