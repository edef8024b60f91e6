"""A comparison's figures, each as SVG."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from wakman.arrays import Floats
from wakman.display.drawing import (
    DIVERGING,
    PALETTE,
    drawing,
    label_of,
    line_style,
    room_for,
    svg_of,
)
from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.experiments.report.summary import Summary
from wakman.traffic.generating.workload import KINDS

WIDTH = 6.4
_MAX_FEATURES = 8
_LEADS = {
    "lead_on_best": "Points ahead of the leading shadow",
    "lead_on_baseline": "Percent ahead of the baseline run",
    "held_out": "Percent ahead of the rule, held out",
}


def ranking_figure(summary: Summary) -> bytes:
    with drawing(WIDTH, 1.2 + 0.32 * len(summary.ranked)) as figure:
        axes = figure.subplots()
        _draw_gains(axes, summary, summary.ranked)
        axes.set_xlabel(f"Points of hit rate above {label_of(summary.reference)}")
        figure.legend(loc="outside upper right", ncols=2)
        return svg_of(figure)


def headline_figure(panels: Mapping[str, Summary], agents: Sequence[str]) -> bytes:
    with drawing(8, 1.5 + 0.32 * len(agents)) as figure:
        row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (title, summary) in zip(row, panels.items(), strict=True):
            _draw_gains(axes, summary, agents)
            axes.set(title=title, xlabel="Points of hit rate above LRU")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
        return svg_of(figure)


def _draw_gains(axes: Any, summary: Summary, agents: Sequence[str]) -> None:
    grids = [summary.runs(name, "hit_rate") - summary.rates[summary.reference] for name in agents]
    means = [(mean, mean - margin, mean + margin) for mean, margin in map(summary.estimate, grids)]
    draw_estimates(axes, agents, [grid.mean((0, 2)) for grid in grids], means, 0)


def draw_estimates(
    axes: Any,
    agents: Sequence[str],
    by_workload: Sequence[Floats],
    intervals: Sequence[tuple[float, float, float]],
    par: float,
) -> None:
    """Draw a row for each agent, and a line at `par`. An interval is a mean and its two ends."""
    lines, each = np.arange(len(agents)), np.transpose(by_workload)
    axes.axvline(par, color="0.6", linewidth=0.8, zorder=0)
    if len(each) > 1:
        heights = np.broadcast_to(lines, each.shape)
        axes.scatter(each, heights, 22, PALETTE[5], alpha=0.55, lw=0, label="a workload")
    means, *ends = np.transpose(intervals)
    margins = None if np.isnan(ends).all() else np.abs(ends - means)
    label = "mean" if margins is None else "mean, with its 95% interval"
    axes.errorbar(means, lines, xerr=margins, fmt="d", color="k", ms=5, capsize=4, label=label)
    _name_rows(axes, agents)


def regret_map(summary: Summary) -> bytes:
    leads = -np.array([summary.regrets(agent).mean(1) for agent in summary.ranked])
    return heat_map(summary, leads, "Points of hit rate ahead of the best fixed arm")


def heat_map(
    summary: Summary, values: Floats, label: str, par: float = 0, digits: int = 1
) -> bytes:
    """Draw `values`, which are by ranked agent and workload, in colours that part at `par`."""
    contenders = [summary.ranked.index(agent) for agent in summary.contenders]
    reach = max(np.abs(values[contenders] - par).max(), 10 ** (1 - digits))
    columns, rows = values.shape
    slant = 0.65 * room_for(summary.ranked)
    width = max(WIDTH, 2 + 0.42 * columns + room_for(summary.workloads) + slant)
    with drawing(width, 1.9 + 0.25 * rows + slant) as figure:
        axes, limits = figure.subplots(), {"vmin": par - reach, "vmax": par + reach}
        colours = axes.pcolormesh(values.T, cmap=DIVERGING, ec="w", lw=0.5, **limits)
        for (column, row), value in np.ndenumerate(values):
            ink = "w" if abs(value - par) > 0.6 * reach else "k"
            place = (column + 0.5, row + 0.5)
            axes.text(*place, f"{value:z.{digits}f}", ha="center", va="center", size=8, color=ink)
        names = map(label_of, summary.ranked)
        axes.set_xticks(
            np.arange(columns) + 0.5, names, rotation=40, ha="left", rotation_mode="anchor"
        )
        axes.set_yticks(np.arange(rows) + 0.5, map(label_of, summary.workloads))
        axes.invert_yaxis()
        axes.xaxis.tick_top()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.colorbar(
            colours, location="bottom", label=label, fraction=0.6 / (rows + 4), aspect=40
        )
        return svg_of(figure)


def kinds_figure(table: Table) -> bytes:
    agents = table.headers[1:]
    with drawing(WIDTH, 1.1 + 0.28 * len(agents)) as figure:
        panels = figure.subplots(1, len(table.rows), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (kind, *rates) in zip(panels, table.rows, strict=True):
            colour = PALETTE[KINDS.index(kind) if kind in KINDS else -1]  # The timeline's colours.
            axes.bar_label(
                axes.barh(range(len(agents)), rates, color=colour), fmt="%.0f", padding=2, size=8
            )
            axes.set_title(label_of(kind))
            axes.margins(x=0.15)
            _name_rows(axes, agents)
        figure.supxlabel("Hit rate, %", size="medium")
        return svg_of(figure)


def pools_figure(table: Table, shown: Sequence[str]) -> bytes:
    sizes = [row[0] for row in table.rows]
    with drawing(WIDTH, 3.6) as figure:
        axes = figure.subplots()
        for index, agent in enumerate(shown):
            rates = [row[table.headers.index(agent, 1)] for row in table.rows]
            axes.plot(sizes, rates, label=label_of(agent), **line_style(index))
        axes.set(xscale="log", xlabel="Tokens in the pool", ylabel="Hit rate, %")
        axes.set_xticks(sizes, map(EngFormatter(places=1, sep=""), sizes))
        axes.minorticks_off()
        figure.legend(loc="outside right upper")
        return svg_of(figure)


def curves_figure(rows: Sequence[Row]) -> bytes:
    panels: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        panels[next((key for key in _LEADS if row.get(key) is not None), "")].append(row)
    agents = list(dict.fromkeys(row["agent"] for row in rows))
    keys = [key for key in _LEADS if panels[key]]
    with drawing(WIDTH + room_for(agents), 3.4 * max(len(keys), 1)) as figure:
        for place, key in enumerate(keys, 1):
            axes = figure.add_subplot(len(keys), 1, place)
            curves: dict[tuple[str, Any], dict[int, float]] = defaultdict(dict)
            for row in panels[key]:
                curves[row["agent"], row["run"]][row["steps"]] = row[key]
            axes.axhline(0, color="0.6", linewidth=0.8, zorder=0)
            # A step of CMA-ES is a whole run, so held-out curves meet on a share of their training.
            own, lines, is_share = (
                [*dict.fromkeys(name for name, _ in curves)],
                {},
                key == "held_out",
            )
            for (agent, _), curve in curves.items():
                steps = np.array(list(curve)) / (max(*curve, 1) / 100 if is_share else 1)
                style = line_style(own.index(agent))
                lines[label_of(agent)] = axes.plot(steps, list(curve.values()), **style)[0]
            across = "Training, %" if is_share else "Steps of training"
            axes.set(xlabel=across, ylabel=_LEADS[key], xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.legend(lines.values(), lines, loc="upper left", bbox_to_anchor=(1, 1))
        return svg_of(figure)


def drivers_figure(table: Table) -> bytes:
    """Draw a table of features by agents, which has the strongest feature first."""
    rows, agents = table.rows[:_MAX_FEATURES], table.headers[1:]
    with drawing(WIDTH, 1 + len(rows) * (0.16 + 0.1 * len(agents))) as figure:
        axes, height = figure.subplots(), 0.8 / len(agents)
        for index, agent in enumerate(agents):
            places = np.arange(len(rows)) - 0.4 + (index + 0.5) * height
            shares, colour = [row[index + 1] for row in rows], PALETTE[index % len(PALETTE)]
            axes.barh(places, shares, height, color=colour, label=label_of(agent))
        _name_rows(axes, [row[0] for row in rows])
        axes.set(
            xlabel="Choices that change when it is shuffled, %",
            xlim=(0, max(axes.get_xlim()[1], 5)),
        )
        figure.legend(loc="outside right upper")
        return svg_of(figure)


def _name_rows(axes: Any, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), map(label_of, names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(left=False)
