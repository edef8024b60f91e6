"""Admission on the 20 mixes, from half of their load to one and a half times it.

An experiment would run each of the seven arms too, and take five times as long.
"""

from itertools import product

from wakman.display.rows import Row
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.traffic import Workload, generate
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing

JOBS = list(product((0.5, 0.75, 1.0, 1.25, 1.5), Workload().mixes, range(5)))
AGENTS = {"lru": "lru", "cached_first": "lru+cached_first", "auto": "auto"}
"""The agents, by the prefix of their columns."""

_MEASURES = ("turns", "good_turns", "output_tokens", "ttft_p99")


def run(job: tuple[float, str, int]) -> Row:
    (scale, mix, seed), timing, engine = job, Timing("batched"), SimEngine()
    workload, load = Load(scale=scale).applied_to(Workload(), timing)
    trace = generate(workload, seed, mix, timing)
    row: Row = {"load_scale": scale, "workload": mix, "seed": seed}
    for prefix, name in AGENTS.items():
        agent = make_agent(name, parse_arms("serving"))
        evaluate(agent, engine, trace, RunSpec(ReplicaConfig(timing=timing), load, seed=seed))
        columns = service_of(engine, load, Slo()).columns
        row |= {f"{prefix}_{measure}": columns[measure] for measure in _MEASURES}
    return row
