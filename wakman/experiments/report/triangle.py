"""A value for each mix, drawn on the triangle of mixes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from wakman.display.drawing import DIVERGING, drawing, label_of, svg_of
from wakman.traffic.generating.workload import mix_shares

_CORNERS = np.array([[0, 0], [1, 0], [0.5, math.sqrt(3) / 2]])
_LABELS = (("single-turn", 0, -0.14), ("multi-turn", 1, -0.14), ("agentic", 0.5, 0.95))


def triangle_figure(
    mixes: Sequence[str], panels: Mapping[str, Sequence[float]], label: str
) -> bytes:
    """Return an SVG with a triangle for each panel, on one colour scale around 0."""
    x, y = (np.array([mix_shares(mix) for mix in mixes]) @ _CORNERS).T
    reach = max(1, *(np.abs(values).max() for values in panels.values()))
    with drawing(4.6 * len(panels) + 1, 4.4) as figure:
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            axes.fill(*_CORNERS.T, facecolor="none", edgecolor="0.7", zorder=0)
            dots = axes.scatter(
                x, y, 380, values, cmap=DIVERGING, vmin=-reach, vmax=reach, ec="0.6"
            )
            for place in zip(x, y, values, strict=True):
                colour = "white" if abs(place[2]) > 0.6 * reach else "black"
                text = f"{place[2]:+z.0f}"
                axes.text(*place[:2], text, ha="center", va="center", size=8, color=colour)
            for name, across, up in _LABELS:
                axes.text(across, up, name, ha="center")
            axes.set(title=label_of(title), aspect="equal", xlim=(-0.15, 1.15), ylim=(-0.18, 1.04))
            axes.set_axis_off()
        figure.colorbar(dots, ax=row, label=label, shrink=0.7)
        return svg_of(figure)
