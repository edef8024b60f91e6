"""Traffic, hit rate and chosen policy over the time of one trace."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from wakman.arrays import Floats, Int64s
from wakman.display.drawing import PALETTE, drawing, label_of, line_style, room_for
from wakman.display.rows import KIND_COLUMNS, Row
from wakman.traffic.generating.workload import KINDS

SIZE = (6.4, 7.6)
_BINS = 60
_SMOOTHED_BINS = 5


def timeline_rows(
    arrival: Floats,
    prompt_tokens: Int64s,
    kinds: Int64s | None,
    hit_tokens: Int64s,
    policies: Sequence[tuple[float, str]],
    until: float | None = None,
    max_bins: int = _BINS,
) -> list[Row]:
    """Sum the requests in equal bins of time. `policies` has (start, name) pairs, in order."""
    until = until or float(arrival.max(initial=1, where=arrival < np.inf))
    edges = np.linspace(0, until, min(max(max_bins, 1), _BINS) + 1)
    columns = {"prompt_tokens": prompt_tokens, "hit_tokens": hit_tokens}
    for index, name in enumerate(KIND_COLUMNS):
        columns[name] = prompt_tokens * (False if kinds is None else kinds == index)
    sums = {name: np.histogram(arrival, edges, weights=columns[name])[0] for name in columns}
    starts, names = zip(*policies, strict=True)
    governing = np.searchsorted(starts, (edges[:-1] + edges[1:]) / 2, "right") - 1
    return [
        {"seconds": round(end, 3), "policy": names[governing[index]]}
        | {name: int(values[index]) for name, values in sums.items()}
        for index, end in enumerate(edges[1:].tolist())
    ]


def timeline_picture(rows: Sequence[Row]) -> NDArray[np.uint8]:
    """Draw the timeline as an RGB image, of height by width by 3."""
    with drawing(*SIZE) as figure:
        draw_timeline(figure, {"episode": rows})
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]


def draw_timeline(figure: Figure, timelines: Mapping[str, Sequence[Row]]) -> None:
    """Draw the agents' timelines, which must each be one run of the same trace.

    Users who wait send their last turn at another time under each agent, so each has its own bins.
    """
    first = next(iter(timelines.values()))
    edges = _edges(first)
    heights = [2, 3, 0.6 + 0.3 * len(timelines)]
    traffic, rates, chosen = figure.subplots(3, sharex=True, height_ratios=heights)

    parts = dict(zip(KINDS, (_column(first, name) for name in KIND_COLUMNS), strict=True))
    parts = {kind: tokens for kind, tokens in parts.items() if tokens.any()}
    bottom = np.zeros(len(first))
    for kind, tokens in (parts or {"all": _column(first, "prompt_tokens")}).items():
        top = bottom + tokens / np.diff(edges) / 60_000
        colour = PALETTE[KINDS.index(kind)] if parts else "0.6"
        traffic.stairs(top, edges, baseline=bottom, fill=True, color=colour, label=kind)
        bottom = top
    traffic.set_ylabel("Thousand prompt\ntokens a second")

    for index, (agent, rows) in enumerate(timelines.items()):
        hits, prompts = (_smoothed(rows, name) for name in ("hit_tokens", "prompt_tokens"))
        percent = 100 * hits / np.where(prompts, prompts, np.nan)
        style = line_style(index) | {"markevery": (2 * index, 10)}
        edges = _edges(rows)
        rates.plot((edges[:-1] + edges[1:]) / 2, percent, label=label_of(agent), **style)
    rates.set_ylabel("Hit rate, %")

    _draw_policies(chosen, timelines)
    chosen.set(xlabel="Minutes", xlim=(0, max(_edges(rows)[-1] for rows in timelines.values())))
    for axes in (traffic, rates, chosen):  # Beside the panels, long names would squeeze them.
        is_long = room_for(axes.get_legend_handles_labels()[1]) > 0.5
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3 - is_long, fontsize=8)


def _draw_policies(axes: Any, timelines: Mapping[str, Sequence[Row]]) -> None:
    """Draw each agent's governing policy, which is told by its height as well as its colour."""
    policies = list(dict.fromkeys(row["policy"] for rows in timelines.values() for row in rows))
    height = 0.8 / len(policies)
    # A policy that is also an agent has its line's colour, and the others take those that are left.
    colours = {name: at for at, name in enumerate(timelines) if name in policies}
    left = cycle(at for at in reversed(range(len(PALETTE))) if at not in colours.values())
    colours |= {name: next(left) for name in policies if name not in colours}
    for line, rows in enumerate(timelines.values()):
        axes.axhspan(line - 0.4, line + 0.4, color="0.94", lw=0)
        for index, policy in enumerate(policies):
            governs = np.array([row["policy"] == policy for row in rows])
            bounds = _edges(rows)[np.flatnonzero(np.diff(governs, prepend=False, append=False))]
            spans = [(start, end - start) for start, end in bounds.reshape(-1, 2)]
            style = {
                "color": PALETTE[colours[policy]],
                "label": None if line else label_of(policy),
            }
            axes.broken_barh(spans, (line - 0.4 + index * height, height), lw=0, **style)
    axes.set_yticks(range(len(timelines)), map(label_of, timelines))
    axes.set_ylim(len(timelines) - 0.5, -0.5)
    axes.tick_params(left=False)


def _edges(rows: Sequence[Row]) -> Floats:
    """Return the edges of the bins, in minutes."""
    return np.append(0, _column(rows, "seconds")) / 60


def _column(rows: Sequence[Row], name: str) -> Floats:
    return np.array([row.get(name) or 0 for row in rows], float)


def _smoothed(rows: Sequence[Row], name: str) -> Floats:
    sums = np.convolve(_column(rows, name), np.ones(_SMOOTHED_BINS))
    return sums[_SMOOTHED_BINS // 2 :][: len(rows)].astype(float)
