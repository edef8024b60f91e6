"""Sets the gauge `wakman_demand`, summed over fleets of any size, against the replicas needed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from statistics import fmean

from wakman.admission.readings import Demand
from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.engines.sim_engine import SimEngine
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.scripts.research.sessions import FITTED, Contender, Setting, spec_of, trace_at
from wakman.traffic.fleet import Fleet

SEEDS, FLEETS = range(3), (1, 2, 4, 8, 16)
JOBS = [Setting(users, costs) for costs in ("reference", FITTED) for users in (8, 16, 24, 48, 96)]


@cache
def serve(setting: Setting, replicas: int, seed: int) -> tuple[float, float]:
    """Return the gauge's mean sum over the replicas, and the p90 of the time to first token."""
    spec = replace(spec_of(setting, Contender("auto"), seed), fleet=Fleet(replicas))
    engine, sums = SimEngine(), []
    gauges = [Demand(spec.replica.timing.max_num_seqs) for _ in range(replicas)]

    def read(now: float, *_: object) -> None:
        pairs = zip(gauges, engine.replicas, strict=True)
        total = sum(gauge.read(parts.gate, now) for gauge, parts in pairs if parts.gate)
        sums.extend([total] * (now >= spec.load.warm_up_seconds))

    evaluate(make_agent("auto", parse_arms("serving")), engine, trace_at(setting.trace), spec, read)
    return fmean(sums), service_of(engine, spec.load, spec.slo).columns["ttft_p90"]


def run(setting: Setting) -> Row:
    def mean(replicas: int, place: int) -> float:
        return fmean(serve(setting, replicas, seed)[place] for seed in SEEDS)

    needed = next(replicas for replicas in count(1) if mean(replicas, 1) <= 5)
    gauges = {f"gauge_{replicas}": mean(replicas, 0) for replicas in FLEETS}
    return {"costs": setting.costs, "users": setting.users, "needed": needed, **gauges}


def tables(rows: Sequence[Row]) -> Iterator[str]:
    table = [
        [row["costs"], row["users"], row["needed"], *(f"{row[f'gauge_{n}']:.1f}" for n in FLEETS)]
        for row in rows
    ]
    headers = ["timing.costs", "users", "replicas needed", *(f"gauge on {n}" for n in FLEETS)]
    yield Table(headers, table).markdown()
    yield (
        "The replicas needed are the fewest with which nine turns in ten get a first token within "
        "5 s, under `auto` behind `cache_aware`. A gauge is the sum of `wakman_demand` over a "
        "fleet of that many replicas. Both are means of three seeds."
    )
