"""A comparison's tables, for a terminal, a page, CSV and Markdown."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.experiments.report.summary import Summary

PREFILL_SAVED = "modelled prefill saved, s"
CPU_HITS = "in the CPU tier"


def ranking(summary: Summary) -> Table:
    headers = ["agent", "hit rate", f"gain on {summary.reference}", "mean regret", "worst regret"]
    rows: list[list[Any]] = []
    extras: dict[str, list[float]] = defaultdict(list)
    for agent in summary.ranked:
        regrets, trained = summary.regrets(agent), summary.by_training_seed(agent)
        rows.append([agent, summary.rates[agent].mean(), summary.gain(agent)])
        rows[-1] += [summary.regret(agent), regrets.mean(1).max()]
        extras[CPU_HITS].append(summary.mean(agent, "cpu_hit_rate"))
        extras["switches"].append(summary.mean(agent, "switches"))
        extras["first token, ms"].append(1000 * summary.mean(agent, "ttft_mean"))
        spread = max(trained) - min(trained) if len(trained) > 1 else math.nan
        extras["range of training seeds"].append(spread)
    for header, values in extras.items():
        if not all(map(math.isnan, values)):
            headers.append(header)
            rows = [[*row, value] for row, value in zip(rows, values, strict=True)]
    if summary.has_prefill:
        headers.insert(2, PREFILL_SAVED)
        for agent, row in zip(summary.ranked, rows, strict=True):
            row.insert(2, summary.mean(agent, "prefill_seconds_saved"))
    return Table(headers, rows)


def hit_rates(summary: Summary) -> Table:
    rows = [
        [workload, *(summary.rates[agent][index].mean() for agent in summary.agents)]
        for index, workload in enumerate(summary.workloads)
    ]
    return Table(["workload", *summary.agents], rows)


def hit_rates_by(column: str, rows: Sequence[Row], agents: Sequence[str], pooled: bool) -> Table:
    """Tabulate hit rates by a column. Rows weigh alike, or by their prompt tokens if `pooled`."""
    sums: dict[Any, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    for row in rows:
        weight = 1 if pooled else 1 / row["prompt_tokens"]
        total = sums[row[column]][row["agent"]]
        total[0] += 100 * weight * row["hit_tokens"]
        total[1] += weight * row["prompt_tokens"]
    cells = [
        [
            key,
            *(
                hits / prompts if prompts else math.nan
                for hits, prompts in map(found.__getitem__, agents)
            ),
        ]
        for key, found in sums.items()
    ]
    return Table([column, *agents], cells)
