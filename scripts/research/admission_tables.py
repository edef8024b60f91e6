"""The tables and the figure on admission for `results/README.md`."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wakman.display.drawing import drawing, line_style, svg_of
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
# The other pairs of users and hold are in the run, and the next table has them for `auto`.
_LOADS = ((8, 300), (12, 300), (16, 300), (24, 300), (32, 300), (32, 900))


def _jobs(folder: Path) -> dict[str, ServiceSummary]:
    found = {job: read_study(folder / job).tables for job in record_in(folder)["jobs"]}
    return {
        job: ServiceSummary(batched_rows([*rows["results"], *rows["arms"]]), [])
        for job, rows in found.items()
    }


def _setting(summary: ServiceSummary) -> tuple[int, int]:
    return round(summary.mean("lru", "load_users")), round(summary.mean("lru", "max_hold"))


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
    jobs = sorted(
        (each for each in _jobs(folder).values() if _setting(each) in _LOADS), key=_setting
    )
    totals = {agent: [_gain(each, agent) for each in jobs] for agent in jobs[0].rates}
    caps = [agent for agent in totals if "+cap" in agent]
    best_cap = sorted(caps, key=lambda agent: sum(totals[agent]))[-1:]
    agents = ["lru", "lru+cached_first", "return_time+aimd", *best_cap, "auto"]
    rows = [[*_setting(each), agent, *_cells(each, agent)] for each in jobs for agent in agents]
    yield Table(["users", "max_hold", "agent", *_HEADERS], rows).markdown()
    yield _UNITS
    yield "These are every agent's turns over `lru`'s, by users and `max_hold`:"
    ranked = sorted(totals, key=lambda agent: -sum(totals[agent]))
    loads = ["{} / {}".format(*_setting(each)) for each in jobs]
    rows = [[agent, *totals[agent], float(np.mean(totals[agent]))] for agent in ranked]
    yield Table(["agent", *loads, "mean"], rows).markdown()


def at_the_limits(folder: Path) -> Iterator[str]:
    rows = []
    for job, each in _jobs(folder).items():
        costs = dict(word.split("=") for word in job.split(","))["timing.costs"]
        rivals = [agent for agent in each.agents if re.search(r"\+(cap|aimd|cached_first)", agent)]
        for agent in ("lru", max(rivals, key=partial(_gain, each)), "auto"):
            rows.append([costs, _setting(each)[0], agent, *_cells(each, agent)])
    yield Table(["timing.costs", "users", "agent", *_HEADERS], rows).markdown()
    yield f"{_UNITS} Each setting has the rival with the most turns, and a `max_hold` of 300."


def by_hold(folder: Path) -> Iterator[str]:
    rows = [[*_setting(each), *_cells(each, "auto")] for each in _jobs(folder).values()]
    yield "![Turns against the longest time to first token, as max_hold varies](holds.svg)"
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
        for agent in ("lru", "return_time+aimd", "auto")
    ]
    yield Table(["cache", "agent", *_HEADERS], rows).markdown()
    yield "There are 20 users. Every family has the `reference` costs, and not its own."


def with_a_tier(folder: Path) -> Iterator[str]:
    rows, agents = [], dict.fromkeys(row["agent"] for row in read_table(folder / "results.csv"))
    for each in _jobs(folder).values():
        for agent in agents:
            loaded = each.mean(agent, "cpu_hit_rate")
            rows.append([*_setting(each), agent, f"{loaded:.0f}%", *_cells(each, agent)])
    yield Table(["users", "max_hold", "agent", "loaded", *_HEADERS], rows).markdown()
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


def holds_figure(folder: Path) -> bytes:
    jobs = sorted(_jobs(folder).values(), key=_setting)
    with drawing(7.0, 4.2) as figure:
        axes = figure.subplots()
        for index, users in enumerate(dict.fromkeys(_setting(each)[0] for each in jobs)):
            own = [each for each in jobs if _setting(each)[0] == users]
            points = [_point(each, "auto") for each in own]
            (line,) = axes.plot(
                *zip(*points, strict=True), label=f"{users} users", **line_style(index)
            )
            # One line has labels. Short holds lie on each other, where the queue outlasts them.
            for each, point in zip(own, points, strict=True):
                if index == 1 and _setting(each)[1] >= 150:
                    label = f"{_setting(each)[1]} s"
                    axes.annotate(label, point, (3, -12), textcoords="offset points", fontsize=8)
            axes.plot(*_point(own[0], "lru"), "x", color=line.get_color(), ms=9, mew=2)
        axes.plot([], [], "x", color="0.4", ms=9, mew=2, label="stock")
        axes.set(xlabel="Longest time to first token, modelled s", ylabel="Turns a minute")
        axes.margins(0.07)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.legend(title="auto, as max_hold grows", loc="lower right", ncols=2)
        return svg_of(figure)


def _point(summary: ServiceSummary, agent: str) -> tuple[float, float]:
    return summary.grid(agent, "ttft_max").max(), summary.mean(agent, "turns_per_minute")
