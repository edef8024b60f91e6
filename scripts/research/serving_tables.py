"""The tables and the figure on the serving benchmark for `results/README.md`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from wakman.display.rows import Row
from wakman.experiments.report.scores import scenario_table, score_table, scores_figure
from wakman.experiments.report.service import batched_rows
from wakman.experiments.report.speeds import SpeedSummary
from wakman.experiments.report.study import read_study

_SHOWN = ("learned", "cma", "ppo-control", "auto", "ppo", "linucb", "wakman", "lru")
_OTHER_SEED = re.compile(r"results/selectors/(.+?)(?:-serving)?(?:-(\d+))?\.safetensors")


@cache
def _summary(folder: Path) -> SpeedSummary:
    """Summarise a run. A learner's further training seeds count as that learner."""

    def merged(row: Row) -> Row:
        file = _OTHER_SEED.fullmatch(row["agent"])
        return row | {"agent": file[1], "trained": file[2]} if file else row

    tables = read_study(folder).tables
    results = batched_rows(list(map(merged, tables["results"])))
    return SpeedSummary(results, batched_rows(tables["arms"]), by_score=True)


def tables(folder: Path) -> Iterator[str]:
    summary = _summary(folder)
    yield score_table(summary).markdown()
    by_seed = np.exp(summary.leads("learned", "tuned").mean((1, 2)))
    yield (
        f"{summary.definition()} Times are modelled. `learned` is the mean of {len(by_seed)} "
        f"training seeds, which score {', '.join(f'{ratio:.3f}' for ratio in by_seed)} times "
        "`tuned`; the first is shipped. A learner's intervals include its training seeds."
    )
    yield "By scenario, the other agents' scores are multiples of `tuned`'s."
    yield scenario_table(summary, _SHOWN).markdown()


def figure(folder: Path) -> bytes:
    summary = _summary(folder)
    agents = ["tuned", "return_time+aimd", max(summary.arms, key=summary.score), *_SHOWN]
    return scores_figure(summary, sorted(agents, key=summary.score, reverse=True))


def starvation(folder: Path) -> Iterator[str]:
    table = score_table(_summary(folder))
    rows = [row for row in table.rows if row[0] == "auto" or "starve" in row[0]]
    yield table._replace(rows=rows).markdown()
    yield (
        "`starve` holds a request until it is overdue if its prompt has over `size` tokens, if it "
        "has over `work` tokens to compute, or once it has waited `late` seconds."
    )
