"""Throughput and the time to first token against load."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter

from wakman.display.drawing import drawing, label_of, line_style, svg_of
from wakman.display.plain_text import printable
from wakman.display.rows import Row
from wakman.experiments.report.figures import WIDTH
from wakman.experiments.report.service import ServiceSummary, load_of

_MEASURES = {
    "turns_per_minute": "Turns a minute",
    "goodput": "Goodput, turns a minute",
    "ttft_p50": "TTFT p50, s",
    "ttft_p99": "TTFT p99, s",
}
_AXES = {"load.users": "Users", "load.scale": "Load, times the traffic's own"}
_MAX_TICKS, _MAX_TITLE_LENGTH = 7, 70


class Panel(NamedTuple):
    """One traffic at several loads."""

    title: str
    key: str
    workloads: dict[float, list[int]]
    """For each load, the indices of its workloads in the summary."""


def load_panels(service: ServiceSummary, room: int) -> list[Panel]:
    """Return a panel for each traffic with several loads.

    If there is no `room` for all, traffics with the same settings and loads are averaged.
    """
    panels = _grouped(service, lambda row: row["traffic"])
    if not panels:  # The loads may have come in files, or each with a duration of its own.
        found = _grouped(service, lambda row: row["mix"])
        return [each for each in found if all(len(at) == 1 for at in each.workloads.values())]
    if len(panels) <= room:
        return panels
    alike: dict[tuple[Any, ...], list[Panel]] = defaultdict(list)
    for panel in panels:
        row = service.settings[next(iter(panel.workloads.values()))[0]]
        alike[row["traffic"].removeprefix(row["mix"]), panel.key, *panel.workloads].append(panel)
    return [
        Panel(
            f"Mean of {len(same)} workloads{settings}" if len(same) > 1 else same[0].title,
            key,
            {load: [at for each in same for at in each.workloads[load]] for load in loads},
        )
        for (settings, key, *loads), same in alike.items()
    ]


def load_figure(service: ServiceSummary, panels: Sequence[Panel], agents: Sequence[str]) -> bytes:
    with drawing(WIDTH, 0.6 + 4.4 * len(panels)) as figure:
        legend: dict[str, Any] = {}
        parts = figure.subfigures(len(panels), squeeze=False)[:, 0]
        for part, panel in zip(parts, panels, strict=True):
            title = printable(panel.title)
            is_long = len(title) > _MAX_TITLE_LENGTH
            part.suptitle(f"{title[:25]}…{title[26 - _MAX_TITLE_LENGTH :]}" if is_long else title)
            grid = part.subplots(2, 2, sharex=True)
            grid[0, 1].sharey(grid[0, 0])
            grid[1, 1].sharey(grid[1, 0])
            for axes, measure in zip(grid.flat, _MEASURES, strict=True):
                legend |= _draw(axes, service, panel, measure, agents)
            for axes in grid[1]:
                axes.set_xlabel(_AXES[panel.key])
            grid[0, 0].set_ylim(bottom=0)
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3)
        return svg_of(figure)


def _draw(
    axes: Any, service: ServiceSummary, panel: Panel, measure: str, agents: Sequence[str]
) -> dict[str, Any]:
    """Draw one measure, and return what the legend needs."""
    loads, places = np.array(list(panel.workloads)), list(panel.workloads.values())
    lines, marks = {}, {}
    for index, agent in enumerate(agents):
        values = np.array([service.overall(agent, measure, among) for among in places])
        (lines[label_of(agent)],) = axes.plot(loads, values, clip_on=False, **line_style(index))
        is_over = np.array([service.overall(agent, "overloaded", among) > 0 for among in places])
        if is_over.any():
            ring = {"marker": "o", "ms": 10, "mfc": "none", "color": "0.45", "ls": "none"}
            (marks["overloaded"],) = axes.plot(
                loads[is_over], values[is_over], clip_on=False, **ring
            )
    if measure.startswith("ttft"):
        slos = {service.settings[at]["slo_ttft"] for among in places for at in among}
        for slo in slos:
            marks["the SLO"] = axes.axhline(slo, color="0.5", ls=":", lw=1, zorder=0)
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=8))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    if len(loads) <= _MAX_TICKS:
        axes.set_xticks(loads, [f"{load:,g}" for load in loads])
    axes.set_ylabel(_MEASURES[measure])
    axes.margins(0.07)
    return lines | marks


def _grouped(service: ServiceSummary, name_of: Callable[[Row], str]) -> list[Panel]:
    groups: dict[tuple[str, str], dict[float, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, row in enumerate(service.settings):
        key, load = load_of(row)
        groups[name_of(row), key][load].append(index)
    return [
        Panel(name, key, dict(sorted(loads.items())))
        for (name, key), loads in groups.items()
        if len(loads) > 1
    ]
