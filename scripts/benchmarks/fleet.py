"""A simulated fleet against one replica, each of them under the same load for as many requests."""

from functools import partial

import numpy as np

from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.names import DEFAULT_ARMS
from wakman.policies.registry import parse_arms
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of
from wakman.traffic import Trace, Workload, generate
from wakman.traffic.fleet import Fleet
from wakman.traffic.timing import Timing

REPLICAS, SECONDS = 64, 1200

_TIMING = Timing("batched")
_RATE = 0.6 * Workload.rate  # A replica keeps up with this.


def race(agent: str, rounds: int) -> Race:
    """The times include the building of the replicas, and all that the router does."""
    sizes = (REPLICAS, 1)
    workloads = (Workload(rate=_RATE * n, seconds=SECONDS * REPLICAS // n) for n in sizes)
    traces = [generate(workload, 0, "30-30-40", _TIMING) for workload in workloads]
    runners = [partial(_time, agent, *pair) for pair in zip(traces, sizes, strict=True)]
    fleet, alone = np.array([[len(trace)] for trace in traces]) / in_turn(runners, rounds)
    note = f"{agent} on {REPLICAS} replicas behind {Fleet.router}, for {len(traces[0]):,} requests"
    return Race(fleet, alone, "requests a second", note)


def _time(agent: str, trace: Trace, replicas: int) -> float:
    spec = RunSpec(ReplicaConfig(timing=_TIMING), fleet=Fleet(replicas))
    chosen = make_agent(agent, parse_arms(DEFAULT_ARMS))
    return seconds_of(partial(evaluate, chosen, SimEngine(), trace, spec))
