"""The tables and the figure on the serving benchmark for `results/README.md`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.experiments.report.scores import DEFINITION, Score, score_table, scores_figure
from wakman.experiments.report.service import ServiceSummary, batched_rows
from wakman.experiments.report.study import read_study

_BY_SCENARIO = ("lru", "return_time+aimd", "wakman", "threshold", "auto", "linucb", "ppo", "oracle")
_DRAWN = ("wakman", "wakman_tuned", "dither", "threshold", "auto", "linucb", "ppo", "oracle")


@cache
def _tables(folder: Path) -> dict[str, list[Row]]:
    return read_study(folder).tables


def _summary(folder: Path, shipped_only: bool = False) -> ServiceSummary:
    """Summarise a run. PPO's further training seeds count as `ppo`, which averages them."""

    def merged(row: Row) -> Row:
        seed = re.search(r"ppo-serving-(\d+)", row["agent"])
        return row | {"agent": "ppo", "trained": int(seed[1])} if seed else row

    tables = _tables(folder)
    results = [
        row for row in map(merged, tables["results"]) if not (shipped_only and row["trained"])
    ]
    return ServiceSummary(batched_rows(results), batched_rows(tables["arms"]), by_score=True)


def on_the_suite(folder: Path) -> Iterator[str]:
    summary = _summary(folder)
    drifts = [at for at, name in enumerate(summary.workloads) if name.startswith("drift")]
    table = score_table(summary)
    rows = [
        [
            *row,
            Score(*summary.estimate(summary.scored_runs(row[0])[:, drifts])),
            f"{summary.advantage('ppo', row[0]):+.3}",
        ]
        for row in table.rows
    ]
    yield Table([*table.headers, "score under drift", "ppo's lead"], rows).markdown()
    yield f"{DEFINITION.format('lru')} Times are modelled. {_seeds_of_ppo(folder)}"
    yield "These are the scores by scenario. Its best arm's goodput is in turns a minute."
    rows = [
        [name, *_best_arm(summary, at), *(summary.scores(a)[at].mean() for a in _BY_SCENARIO)]
        for at, name in enumerate(summary.workloads)
    ]
    headers = ["scenario", "best arm", "goodput", "of its turns", *_BY_SCENARIO]
    yield Table(headers, rows).markdown()


def on_the_trace(folder: Path) -> Iterator[str]:
    summary, shipped = _summary(folder), _summary(folder, shipped_only=True)
    yield score_table(summary).markdown()
    yield f"The four loads are the workloads here. {_seeds_of_ppo(folder)}"
    rows = []
    for at, setting in enumerate(shipped.settings):
        for agent in ("lru", "return_time+aimd", "auto", "ppo"):
            turns, stock = (shipped.grid(name, "turns")[at] for name in (agent, "lru"))
            spread = f"{(turns / stock).min():.2f} to {(turns / stock).max():.2f}"
            row = [setting["load_users"], agent, round(turns.mean()), turns.mean() / stock.mean()]
            times = [shipped.overall(agent, name, [at]) for name in ("ttft_p50", "ttft_p99")]
            rows.append([*row, spread, shipped.scores(agent)[at].mean(), *times])
    headers = ["users", "agent", "turns", "over lru's", "by seed", "score", "TTFT p50", "TTFT p99"]
    yield Table(headers, rows).markdown()
    yield "Here `ppo` is the shipped file. Turns are those of 100 minutes, and times in seconds."


def figure(folder: Path) -> bytes:
    summary = _summary(folder)
    best_arm = max(summary.arms, key=lambda arm: summary.scores(arm).mean())
    agents = ["lru", "return_time+aimd", best_arm, *_DRAWN]
    return scores_figure(summary, sorted(agents, key=lambda a: -summary.scores(a).mean()))


def _best_arm(summary: ServiceSummary, at: int) -> list[Any]:
    arm = max(summary.arms, key=lambda arm: summary.overall(arm, "goodput", [at]))
    good, turns = (summary.overall(arm, name, [at]) for name in ("goodput", "turns_per_minute"))
    return [arm.removeprefix("return_time+"), f"{good:.1f}", f"{good / turns:.0%}"]


def _seeds_of_ppo(folder: Path) -> str:
    scores = _summary(folder).scored_runs("ppo").mean(2)
    shown = ", ".join(f"{each.mean():.3f} ({each.min():.2f} at worst)" for each in scores)
    return (
        f"`ppo` is the mean of training seeds 0 (shipped), 1 and 2, which score {shown}. "
        "Its intervals include that variation."
    )
