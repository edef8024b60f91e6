"""Searches for a server on which `auto` with admission does worse than stock vLLM.

Run it as `python -m wakman.scripts.research.studies.harm FIRST COUNT [AGENT]` for other seeds than
those reported, or for another agent.
"""

import sys
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from tabulate import tabulate

from wakman.cache.tier import CpuTier
from wakman.display.rows import Row
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import Agent, evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.traffic.serving.random_servers import RandomServer, draw_server

JOBS = range(300)
"""The seeds that are reported. Seeds from 10,000 on were used in tuning."""
LEAST_WORK, LEAST_GOOD_TURNS = 0.98, 0.97
"""No harm means at least these shares of stock's, and a `tail` of 1 at most."""

_REPEATS = 5


class Outcome(NamedTuple):
    turns_a_second: float
    good_turns: float
    p99_by_kind: dict[str, float]


def run_on(server: RandomServer, agent: Agent) -> SimEngine:
    tier = CpuTier(server.cpu_tokens) if server.cpu_tokens else None
    replica = ReplicaConfig(server.cache_tokens, server.timing, server.layout, tier)
    evaluate(agent, engine := SimEngine(), server.trace, RunSpec(replica, server.load))
    return engine


def serve(server: RandomServer, agent: Agent) -> Outcome:
    engine = run_on(server, agent)
    columns = service_of(engine, server.load, engine.spec.slo).columns
    assert engine.waiting
    progress, end = engine.waiting.progress, columns["seconds"]
    sent = progress["sent"] <= end
    ttfts = np.minimum(progress["first_token"][sent], end) - progress["sent"][sent]
    kinds = server.kinds[sent]
    p99s = {str(kind): float(np.percentile(ttfts[kinds == kind], 99)) for kind in np.unique(kinds)}
    return Outcome(columns["turns"] / end, columns["good_turns"], p99s)


def compared(ours: Outcome, stock: Outcome) -> Row:
    """Return our shares of stock's figures. `tail` is the worst kind's p99, over its allowance."""
    tails = [
        ours.p99_by_kind[kind] / max(3 * p99, p99 + 10) for kind, p99 in stock.p99_by_kind.items()
    ]
    return {
        "stock_good_turns": stock.good_turns,
        "work": ours.turns_a_second / stock.turns_a_second,
        "good_turns": max(ours.good_turns, 1) / max(stock.good_turns, 1),
        "tail": max(tails),
    }


def is_harmed(row: Row) -> bool:
    return row["work"] < LEAST_WORK or row["good_turns"] < LEAST_GOOD_TURNS or row["tail"] > 1


def race(server: RandomServer, agent: str = "auto") -> tuple[Outcome, Outcome]:
    ours, stock = (
        serve(server, make_agent(name, parse_arms("serving"))) for name in (agent, "lru")
    )
    return ours, stock


def mean_of(outcomes: Sequence[Outcome]) -> Outcome:
    turns, good_turns, p99s = zip(*outcomes, strict=True)
    kinds = set.intersection(*map(set, p99s))
    by_kind = {kind: fmean(each[kind] for each in p99s) for kind in kinds}
    return Outcome(fmean(turns), fmean(good_turns), by_kind)


def run(seed: int, agent: str = "auto") -> Row:
    """Compare on one server. If that shows harm, the figures are means over more of its traffic."""
    races = [race(server := draw_server(seed), agent)]
    if is_harmed(compared(*races[0])):
        races += [race(draw_server(seed, repeat), agent) for repeat in range(1, _REPEATS)]
    ours, stock = map(mean_of, zip(*races, strict=True))
    sizes = {"cache_tokens": server.cache_tokens, "cpu_tokens": server.cpu_tokens}
    return {
        "seed": seed,
        **server.description,
        **sizes,
        "runs": len(races),
        **compared(ours, stock),
    }


def main(first: str, count: str, agent: str = "auto") -> None:
    seeds = range(int(first), int(first) + int(count))
    rows = Parallel(-1)(delayed(run)(seed, agent) for seed in seeds)
    print(tabulate(filter(is_harmed, rows), "keys", floatfmt=".3f") or "No server is harmed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
