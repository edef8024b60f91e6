"""A comparison as one HTML file that needs no network."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from wakman.report.summary import Summary

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("wakman.report", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
STYLE: Any = {
    "text.parse_math": False,  # Names are the user's, and may hold a dollar sign.
    "svg.hashsalt": "wakman",  # The same figure gives the same bytes.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
}
_LONGEST_LABEL = 28


def render_page(summary: Summary, settings: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template("report.html.jinja").render(
        summary=summary,
        settings=settings,
        best=[np.flatnonzero(rates == rates.max()).tolist() for rates in summary.hit_rates],
        figure=base64.b64encode(regret_figure(summary)).decode(),
    )


def regret_figure(summary: Summary) -> bytes:
    """An SVG with a line for each agent: a dot for each workload, and a bar at their mean."""
    order = np.argsort(summary.regrets.mean(0), kind="stable")
    regrets, lines = summary.regrets[:, order], np.arange(len(order))
    names = [summary.agents[index] for index in order]
    labels = [
        name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}" for name in names
    ]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 1.1 + 0.4 * len(order)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(0, color="0.6", linewidth=0.8, zorder=0)
        heights = np.broadcast_to(lines, regrets.shape)
        axes.scatter(regrets, heights, color="#0072b2", alpha=0.4, lw=0, label="a workload")
        axes.scatter(regrets.mean(0), lines, color="#d55e00", marker="|", s=300, lw=3, label="mean")
        axes.set_yticks(lines, labels)
        axes.set_ylim(len(order) - 0.5, -0.5)
        axes.tick_params(left=False)
        axes.set_xlabel("Regret in points of hit rate (lower is better)")
        figure.legend(loc="outside upper right", ncols=2, frameon=False, markerscale=0.7)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
