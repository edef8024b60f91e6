"""The tables of `results/README.md`, from the runs beside it. A missing run's table is left out."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from wakman.arrays import Floats
from wakman.report.intervals import half_width
from wakman.report.paper import PAPER_HIT_RATES, PaperRow
from wakman.report.triangle import triangle_figure
from wakman.scripts.experiments import KNOWN, POOL_TOKENS, TRACE_POOLS, trace_run

_OPENING = """# Results

`make results` writes this page from the runs beside it. [docs/results.md](../docs/results.md) has
the method, and what the figures mean. Hit rates are in percent and gains in points. ± is a paired
95% t interval over the seeds."""


class Run:
    """Hit rates in percent: `rates[agent]` is by workload, then seed."""

    def __init__(self, folder: Path) -> None:
        self.record = json.loads((folder / "run.json").read_text())
        cells: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        for name in ("results.csv", "arms.csv"):
            for row in csv.DictReader((folder / name).read_text().splitlines()):
                cells[row["agent"]][row["workload"]][row["seed"]] = 100 * float(row["hit_rate"])
        self.workloads = list(cells["lru"])
        self.rates = {
            agent: np.array([list(seeds.values()) for seeds in rows.values()])
            for agent, rows in cells.items()
        }

    def behind(self, agent: str, others: Sequence[str]) -> Floats:
        """By workload and seed: how far it is behind the one of `others` that is best there."""
        rates = np.array([self.rates[other] for other in others])
        return rates[rates.mean(2).argmax(0), np.arange(len(self.workloads))] - self.rates[agent]

    def gain(self, agent: str) -> str:
        return _interval(self.rates[agent] - self.rates["lru"])


def render(folder: Path) -> dict[str, str | bytes]:
    runs = {
        path.parent.relative_to(folder).as_posix(): Run(path.parent)
        for path in folder.rglob("run.json")
    }
    files: dict[str, str | bytes] = {"README.md": "\n\n".join([_OPENING, *_parts(runs)]) + "\n"}
    if run := runs.get("paper"):
        ours = (run.rates["s3fifo_drain"] - run.rates["lru"]).mean(1)
        theirs = [PAPER_HIT_RATES[mix] for mix in run.workloads]
        panels = {"Ours": ours, "The paper": np.array([r.s3fifo_drain - r.lru for r in theirs])}
        files["triangle.svg"] = triangle_figure(run.workloads, panels, "S3FIFO - LRU, in points")
    return files


def _parts(runs: dict[str, Run]) -> Iterator[str]:
    for name, title in (
        ("deployment", "Deployment: the 20 mixes"),
        ("policy-intact", "return_time with replies that return intact"),
        ("deployment-intact", "Deployment: replies that return intact"),
        ("drift-all", "Deployment: drift"),
        ("selection-paper", "Selection: the paper's arms"),
        ("selection-classic", "Selection: the classic arms"),
        ("drift-classic", "Selection: drift"),
        ("features", "return_time without each group of features"),
    ):
        if run := runs.get(name):
            yield from _section(title, run, _ranking(run))
    if all(f"pools/{tokens}" in runs for tokens in POOL_TOKENS):
        yield from _section("Pool sizes", runs[f"pools/{POOL_TOKENS[0]}"], _pools(runs))
    names = [trace_run(path, size, "later") for path in TRACE_POOLS for size in TRACE_POOLS[path]]
    if all(name in runs for name in names):
        yield from _section("Public traces", runs[names[0]], _traces(runs))
    if run := runs.get("paper"):
        yield from _section("The paper's table", run, _beside_the_paper(run))
        yield "![S3FIFO's lead on LRU over the mixes, ours and the paper's](triangle.svg)"
    if run := runs.get("ablations"):
        lru, s3fifo = run.rates["lru"], run.rates["s3fifo_drain"]
        rows = [
            [name, lru[index].mean(), s3fifo[index].mean(), _interval((s3fifo - lru)[[index]])]
            for index, name in enumerate(run.workloads)
        ]
        headers = ["workload", "lru", "s3fifo_drain", "difference"]
        yield from _section("The paper's ablations", run, _table(rows, headers))


def _section(title: str, run: Run, table: str) -> Iterator[str]:
    yield from (f"## {title}", f"```\n{run.record['command']}\n```", table)


def _ranking(run: Run) -> str:
    has_baseline = set(KNOWN) <= set(run.rates)
    marks, mark = (KNOWN, "baseline") if has_baseline else (run.record["arms"], "best arm")
    rows = []
    for agent, rates in sorted(run.rates.items(), key=lambda item: -item[1].mean()):
        behind = run.behind(agent, marks)
        rows.append([agent, rates.mean(), run.gain(agent), _interval(behind), behind.mean(1).max()])
    return _table(rows, ["agent", "hit rate", "gain on LRU", f"behind the {mark}", "at worst"])


def _pools(runs: dict[str, Run]) -> str:
    agents, rows = ["s3fifo_drain", "arc", "return_time"], []
    for tokens in POOL_TOKENS:
        run = runs[f"pools/{tokens}"]
        rows.append([f"{tokens:,}", run.rates["lru"].mean(), *map(run.gain, agents)])
    return _table(rows, ["cache.tokens", "lru", *(f"gain of {agent}" for agent in agents)])


def _traces(runs: dict[str, Run]) -> str:
    agents, rows = ["return_time", "auto", "ppo", "belady"], []
    for path, sizes in TRACE_POOLS.items():
        for tokens in sizes:
            for part, label in (("whole", "whole"), ("later", "second half")):
                found = runs[trace_run(path, tokens, part)].rates
                rates = {agent: float(values.mean()) for agent, values in found.items()}
                best = max(KNOWN, key=rates.__getitem__)
                work = [Path(path).name.split(".")[0], f"{tokens:,}", label]
                baseline = f"{rates[best]:.2f} ({best})"
                rows.append([*work, rates["lru"], baseline, *(rates[agent] for agent in agents)])
    return _table(rows, ["trace", "cache.tokens", "part", "lru", "baseline", *agents])


def _beside_the_paper(run: Run) -> str:
    ours = np.array([run.rates[agent].mean(1) for agent in PaperRow._fields]).T
    theirs = np.array([PAPER_HIT_RATES[mix] for mix in run.workloads])
    cells = np.stack([ours, theirs], axis=2).reshape(len(ours), -1)
    rows = [[mix, *row] for mix, row in zip(run.workloads, cells.tolist(), strict=True)]
    errors = np.abs(ours - theirs).mean(0)
    rows += [["mean", *cells.mean(0)], ["mean error", *(x for e in errors for x in (e, None))]]
    headers = ["mix", *(name for agent in PaperRow._fields for name in (agent, "paper"))]
    agree = np.sum((ours[:, 1] > ours[:, 0]) == (theirs[:, 1] > theirs[:, 0]))
    return (
        f"{_table(rows, headers)}\n\nThe better of the two policies is the paper's on {agree} of "
        f"{len(ours)} mixes. `wakman` gains {run.gain('wakman')} on LRU."
    )


def _interval(differences: Floats) -> str:
    by_seed = differences.mean(0)
    return f"{by_seed.mean():+z.2f} ± {half_width(by_seed):.2f}"


def _table(rows: Sequence[Sequence[Any]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, "github", floatfmt="z.2f")
