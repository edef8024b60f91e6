"""The tables and the figure on admission for `results/README.md`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wakman.admission_config import AUTO
from wakman.display.table import Table
from wakman.experiments.report.service import ServiceSummary, batched_rows
from wakman.experiments.report.study import read_study
from wakman.experiments.runs.record import record_in
from wakman.experiments.runs.tables import read_table

_HEADERS = (
    *("turns", "over lru's", "by seed", "good turns", "output tokens a second", "fewest turns"),
    *("TTFT p50", "TTFT p99", "longest TTFT"),
)
_UNITS = (
    "Each figure is a mean over five seeds, but the longest TTFT is that of any. Turns are those "
    "of 100 minutes, and times are modelled, in seconds."
)


def _jobs(folder: Path) -> dict[str, ServiceSummary]:
    found = {job: read_study(folder / job).tables for job in record_in(folder)["jobs"]}
    return {
        job: ServiceSummary(batched_rows([*rows["results"], *rows["arms"]]), [])
        for job, rows in found.items()
    }


def _agents(folder: Path) -> list[str]:
    return list(dict.fromkeys(row["agent"] for row in read_table(folder / "results.csv")))


def _setting(summary: ServiceSummary) -> tuple[int, int | str]:
    max_hold = summary.mean("lru", "max_hold")
    return round(summary.mean("lru", "load_users")), AUTO if np.isnan(max_hold) else round(max_hold)


def _gain(summary: ServiceSummary, agent: str) -> float:
    return summary.mean(agent, "turns") / summary.mean("lru", "turns")


def _cells(summary: ServiceSummary, agent: str) -> list[Any]:
    def mean(column: str) -> float:
        return summary.mean(agent, column)

    ratios = summary.grid(agent, "turns") / summary.grid("lru", "turns")
    return [
        *(round(mean("turns")), _gain(summary, agent), f"{ratios.min():.2f} to {ratios.max():.2f}"),
        *(round(mean("good_turns")), round(mean("output_tokens_per_second"))),
        *(f"{mean(column):,.1f}" for column in ("fewest_turns", "ttft_p50", "ttft_p99")),
        round(summary.grid(agent, "ttft_max").max()),
    ]


def by_users(folder: Path) -> Iterator[str]:
    rows = [
        [_setting(each)[0], agent, *_cells(each, agent)]
        for each in _jobs(folder).values()
        for agent in _agents(folder)
    ]
    yield Table(["users", "agent", *_HEADERS], rows).markdown()
    yield f"{_UNITS} Every agent has the bound of `max_hold=auto`, and its default parameters."


def by_hold(folder: Path) -> Iterator[str]:
    rows = [[*_setting(each), *_cells(each, "auto")] for each in _jobs(folder).values()]
    yield Table(["users", "max_hold", *_HEADERS], rows).markdown()
    yield "These are for `auto`."


def by_costs(folder: Path) -> Iterator[str]:
    rows = [
        [
            job.replace("timing.costs.", "").replace(",", ", "),
            round(each.mean("lru", "turns")),
            *_cells(each, "auto"),
        ]
        for job, each in _jobs(folder).items()
    ]
    yield Table(["costs", "lru's turns", *_HEADERS], rows).markdown()
    yield "These are for `auto`, with 24 users. The middle row has the `reference` costs."


def by_family(folder: Path) -> Iterator[str]:
    rows = [
        [job.removeprefix("cache="), agent, *_cells(each, agent)]
        for job, each in _jobs(folder).items()
        for agent in ("lru", "lru+aimd", "auto")
    ]
    yield Table(["cache", "agent", *_HEADERS], rows).markdown()
    yield "There are 20 users. Every family has the `reference` costs, and not its own."


def with_a_tier(folder: Path) -> Iterator[str]:
    rows, agents = [], _agents(folder)
    for each in _jobs(folder).values():
        for agent in agents:
            loaded = each.mean(agent, "cpu_hit_rate")
            rows.append([_setting(each)[0], agent, f"{loaded:.0f}%", *_cells(each, agent)])
    yield Table(["users", "agent", "loaded", *_HEADERS], rows).markdown()
    yield f"{_UNITS} The share of the prompt tokens that was loaded from the tier stands first."


def with_timeouts(folder: Path) -> Iterator[str]:
    rows, seen = [], set[int]()
    for each in _jobs(folder).values():
        users, max_hold = _setting(each)
        for agent in ["lru"] * (users not in seen) + ["auto"]:
            gave_up = [round(each.mean(agent, column)) for column in ("timeouts", "failed_turns")]
            rows.append([users, agent, "" if agent == "lru" else max_hold, *gave_up])
            rows[-1] += _cells(each, agent)
        seen.add(users)
    yield Table(
        ["users", "agent", "max_hold", "timeouts", "failed turns", *_HEADERS], rows
    ).markdown()
