"""`auto` against stock vLLM on real conversations, with timeouts, with tenants, and in a fleet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from wakman.admission_config import AdmissionConfig
from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.engines.sim_engine import SimEngine
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import patience_of, service_of, tenants_served
from wakman.policies.registry import parse_arms
from wakman.scripts.research.sessions import REPORTED, Contender, Setting, spec_of, trace_at
from wakman.traffic.fleet import ROUTERS, Fleet

SEEDS = range(5)
_MORE_SEEDS = range(5, 45)  # Two users see few conversations, so their turns vary much by seed.
_STOCK, _OURS, _RIVAL = "lru", "auto", "lru+cap(limit=6.93,seconds=88.1)"


class Job(NamedTuple):
    case: str
    users: int
    agent: str
    load: dict[str, Any] | None = None
    fleet: Fleet = Fleet()
    first_weight: float | None = None
    seeds: range = SEEDS


_TIMEOUTS = {
    "stream, 60 s": ({"timeout": 60, "stream": True}, (24, 48)),
    "whole reply, 120 s": ({"timeout": 120, "stream": False}, (12, 16, 24, 48)),
    "whole reply, 120 s, no retry": ({"timeout": 120, "stream": False, "retries": 0}, (16, 24)),
    "whole reply, 600 s": ({"timeout": 600, "stream": False}, (24, 48, 96)),
    "first token, 60 s": ({"timeout": 60}, (24,)),
    "no timeout": ({}, (2, 24, 48)),
}
_TENANTS = {"2 and 46": (2, 46), "24 and 24": (24, 24)}

JOBS = [
    *(
        Job(case, users, agent, load)
        for case, (load, loads) in _TIMEOUTS.items()
        for users in loads
        for agent in (_STOCK, _RIVAL, _OURS)
    ),
    *(
        Job(case, 48, agent, {"tenants": tenants})
        for case, tenants in _TENANTS.items()
        for agent in (_STOCK, _OURS)
    ),
    Job("24 and 24, the first of weight 3", 48, _OURS, {"tenants": (24, 24)}, first_weight=3),
    Job("alone, on more seeds", 2, _OURS, seeds=_MORE_SEEDS),
    Job("2 and 46, on more seeds", 48, _OURS, {"tenants": (2, 46)}, seeds=_MORE_SEEDS),
    *(
        Job(router, 96, agent, fleet=Fleet(4, router))
        for router in ROUTERS
        for agent in (_STOCK, _RIVAL, _OURS)
    ),
]


def serve(job: Job, seed: int, trace: str = REPORTED) -> Row:
    spec = spec_of(Setting(job.users), Contender(job.agent), seed)
    spec = replace(spec, load=replace(spec.load, **job.load or {}), fleet=job.fleet)
    if job.first_weight:
        spec = spec.with_replica(admission=AdmissionConfig(tenant_weights={"0": job.first_weight}))
    evaluate(
        make_agent(job.agent, parse_arms("serving")), engine := SimEngine(), trace_at(trace), spec
    )
    counted, columns = service_of(engine, spec.load, spec.slo)
    first = next((own for *_, own in tenants_served(engine, counted, spec.slo)), {})
    row = {name: columns[name] for name in ("requests", "turns", "good_turns", "ttft_p99")}
    assert engine.waiting
    row["refusals"] = int(engine.waiting.progress["refusals"][counted].sum())
    return row | patience_of(engine, counted) | {"first_turns": first.get("turns", 0)}


def run(job: Job) -> Row:
    rows = [serve(job, seed) for seed in job.seeds]
    means = {name: fmean(row[name] for row in rows) for name in rows[0]}
    for name in ("turns", "first_turns"):
        means |= {f"{end.__name__}_{name}": end(row[name] for row in rows) for end in (min, max)}
    return {"case": job.case, "users": job.users, "agent": job.agent, **means}


def tables(rows: Sequence[Row]) -> Iterator[str]:
    found = {(row["case"], row["users"], row["agent"]): row for row in rows}

    def ranged(row: Row, name: str) -> str:
        return f"{row[name]:,.0f} ({row[f'min_{name}']:,} to {row[f'max_{name}']:,})"

    def cells(row: Row) -> list[Any]:
        stock = found[row["case"], row["users"], _STOCK]["turns"]
        gain = f"{row['turns'] / stock:.2f}" if row["turns"] < 100 * stock else "over 100"
        gain = "" if row["agent"] == _STOCK else gain
        agent = row["agent"].partition("(")[0]
        return [
            row["case"],
            row["users"],
            agent,
            ranged(row, "turns"),
            gain,
            round(row["good_turns"]),
            round(row["ttft_p99"]),
        ]

    headers = ["users", "agent", "turns", "over stock's", "good turns", "TTFT p99"]
    table = [
        [
            *cells(row),
            100 * row["failed_turns"] / row["requests"],
            round(row["timeouts"]),
            round(row["refusals"]),
        ]
        for row in rows
        if row["case"] in _TIMEOUTS and row["users"] > 2
    ]
    yield Table(
        ["the timeout covers", *headers, "failed, %", "timeouts", "refusals"], table
    ).markdown()
    yield (
        "Clients retry twice unless a row says otherwise. The rival `cap` runs under wakman's "
        "gate, with the same bounds, keep-alives and refusals. Each figure is a mean of five "
        "seeds. The TTFT of a turn that fails is the time until its client gave up."
    )
    alone, total = (found["no timeout", users, _OURS]["turns"] for users in (2, 48))
    table = [
        [
            row["case"],
            row["agent"],
            ranged(row, "first_turns"),
            ranged(row, "turns"),
            row["turns"] / total,
            round(row["ttft_p99"]),
        ]
        for row in rows
        if row["first_turns"] and "seeds" not in row["case"]
    ]
    tenants = ["users of each tenant", "agent", "the first one's turns", "all turns"]
    yield Table([*tenants, "over auto's with no tenants", "TTFT p99"], table).markdown()
    small = found["2 and 46", 48, _OURS]["first_turns"]
    more_alone = found["alone, on more seeds", 2, _OURS]["turns"]
    more_small = found["2 and 46, on more seeds", 48, _OURS]["first_turns"]
    yield (
        f"Two users alone get {alone:,.0f} turns, so beside 46 they keep {small / alone:.0%}. Over "
        f"{len(_MORE_SEEDS)} further seeds they get {more_alone:,.0f} alone, and keep "
        f"{more_small / more_alone:.0%}."
    )
    table = [cells(row) for row in rows if row["case"] in ROUTERS]
    yield Table(["four replicas behind", *headers], table).markdown()
