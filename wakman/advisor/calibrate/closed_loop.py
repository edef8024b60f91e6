"""Simulates a benchmark: each of its users sends a new prompt as soon as a reply ends."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.stats import qmc

from wakman.advisor.calibrate.benchmark_tables import Setting
from wakman.advisor.calibrate.replay import Deployment, Latencies, new_prompts
from wakman.arrays import NONE
from wakman.cache.size import tokens_to_serve
from wakman.traffic.costs import Costs
from wakman.traffic.trace import Trace
from wakman.traffic.turns import turns_of

ROUNDS = 10
"""Each user sends this many requests. The first all come at once, which weighs on the mean TTFT."""
LENGTH_SPREAD = 0.1
"""Lengths lie within this share of the setting's, so that the users fall out of step."""
_BLOCKS_PER_REQUEST = 16  # Smaller blocks would be slower to simulate, and change little.


def longest_request(setting: Setting) -> int:
    return round(setting.isl * (1 + LENGTH_SPREAD)) + round(setting.osl * (1 + LENGTH_SPREAD))


def least_tokens(setting: Setting, deployment: Deployment) -> int:
    """Return a pool in which each of the benchmark's requests fits."""
    return 2 * _tokens_of_each(setting, deployment)


def most_tokens(setting: Setting, deployment: Deployment) -> int:
    """Return a pool that the benchmark could never fill."""
    running = min(setting.concurrency, deployment.timing.max_num_seqs)
    return running * _tokens_of_each(setting, deployment)


def _tokens_of_each(setting: Setting, deployment: Deployment) -> int:
    step_tokens = deployment.timing.max_num_batched_tokens
    return tokens_to_serve(
        longest_request(setting), _block_size(setting), deployment.layout, step_tokens
    )


def _block_size(setting: Setting) -> int:
    return max(longest_request(setting) // _BLOCKS_PER_REQUEST, 1)


def run_benchmarks(settings: Sequence[Setting], deployment: Deployment, costs: Costs) -> Latencies:
    """Return the mean latencies at each setting. One that is repeated is simulated once."""
    means = {setting: _run(setting, deployment, costs) for setting in set(settings)}
    return Latencies(*np.array([means[setting] for setting in settings]).T)


def _run(setting: Setting, deployment: Deployment, costs: Costs) -> tuple[float, float]:
    pool = deployment.cache_tokens
    if pool is None or pool >= most_tokens(setting, deployment):
        deployment, block_size = deployment._replace(cache_tokens=None), None
    else:
        block_size = _block_size(setting)
    ttft, tpot = deployment.serve(_requests(setting, block_size), costs)
    return float(ttft.mean()), float(np.nanmean(tpot))


@lru_cache(maxsize=256)
def _requests(setting: Setting, block_size: int | None) -> Trace:
    count = ROUNDS * setting.concurrency
    # These points fill the range evenly, so that even a few have the right mean.
    factors = 1 + LENGTH_SPREAD * (2 * qmc.LatinHypercube(2, seed=0).random(count) - 1)
    prompts, outputs = (factors * [setting.isl, setting.osl]).round().astype(np.int64).T
    previous = (np.arange(count) - setting.concurrency).clip(NONE)
    trace = new_prompts(np.zeros(count), prompts, outputs, block_size)
    return replace(trace, turns=turns_of(previous, np.zeros(count)))
