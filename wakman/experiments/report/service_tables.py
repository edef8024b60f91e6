"""The tables of runs in batched timing."""

import math
from typing import Any

from wakman.display.plain_text import printable
from wakman.display.table import Table
from wakman.experiments.report.service import ALL, ServiceSummary
from wakman.experiments.report.tables import CPU_HITS, PREFILL_SAVED

_MAX_PRINTED_WORKLOADS = 8
_HEADER_WIDTH = 8


def ranking(service: ServiceSummary) -> Table:
    return _table("agent", [(agent, _cells(service, agent, ALL)) for agent in service.ranked])


def by_workload(service: ServiceSummary) -> Table:
    rows = [
        (workload, {"agent": agent} | _cells(service, agent, [index]))
        for index, workload in enumerate(service.workloads)
        for agent in service.ranked
    ]
    return _table("workload", rows)


def text(service: ServiceSummary) -> str:
    """Return a table for each workload, or one of goodputs if they are many, and the ranking."""
    workloads, parts = list(enumerate(service.workloads)), {}
    if len(workloads) > _MAX_PRINTED_WORKLOADS:
        goodputs = [
            [workload, *(service.overall(agent, "goodput", [index]) for agent in service.ranked)]
            for index, workload in workloads
        ]
        parts["Goodput"] = Table(["workload", *service.ranked], goodputs).text()
    else:
        for index, workload in workloads:
            rows = [(agent, _cells(service, agent, [index])) for agent in service.ranked]
            parts[f"On {printable(workload)}"] = _table("agent", rows).text(_HEADER_WIDTH)
    if len(workloads) > 1:
        parts[f"Over {len(workloads)} workloads"] = ranking(service).text(_HEADER_WIDTH)
    return "\n\n".join(f"{title}\n{table}" for title, table in parts.items())


def _cells(service: ServiceSummary, agent: str, among: slice | list[int]) -> dict[str, Any]:
    def overall(measure: str) -> float:
        return service.overall(agent, measure, among)

    rival = service.reference
    has_failures = any(service.overall(each, "failed_percent") for each in service.ranked)
    return {
        "goodput": overall("goodput"),
        f"goodput over {rival}": service.lead(agent, rival, "goodput", among),
        "turns a minute": overall("turns_per_minute"),
        f"turns over {rival}": service.lead(agent, rival, "turns_per_minute", among),
        "failed turns, %": overall("failed_percent") if has_failures else math.nan,
        "output tokens a second": overall("output_tokens_per_second"),
        "TTFT p50, s": overall("ttft_p50"),
        "TTFT p99, s": overall("ttft_p99"),
        "ms a token": 1000 * overall("tpot_mean"),
        "fewest turns": overall("fewest_turns"),
        "hit rate": overall("hit_rate"),
        CPU_HITS: float(service.grid(agent, "cpu_hit_rate")[among].mean()),
        # A mean over just the runs that have it would not be on the same traffic for all agents.
        PREFILL_SAVED: float(service.grid(agent, "prefill_seconds_saved")[among].mean()),
    }


def _table(first: str, rows: list[tuple[str, dict[str, Any]]]) -> Table:
    """Make a table of named rows, without the columns that none of them has a value for."""
    headers = [
        header
        for header in rows[0][1]
        if not all(isinstance(row[header], float) and math.isnan(row[header]) for _, row in rows)
    ]
    return Table([first, *headers], [[name, *map(row.get, headers)] for name, row in rows])
