"""The page of a plan, with its figure of the cliff."""

from collections.abc import Mapping, Sequence

from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from wakman.report.drawing import drawing, line_style, svg_of
from wakman.report.html import render_html
from wakman.report.plan_text import NAMES, PlanText


def render_plan(plan: PlanText, findings: Sequence[str], facts: Mapping[str, str]) -> str:
    texts = {"findings": findings, "facts": facts}
    return render_html("plan.html.jinja", plan=plan, cliff=_cliff(plan), **texts)


def _cliff(plan: PlanText) -> bytes:
    found, today = plan.found, plan.found.today
    unit = today.replicas * (1 if found.by_users else today.load / 100)
    plain = FuncFormatter(lambda value, _: f"{value:,.10g}")
    with drawing(6, 3.8) as figure:
        axes = figure.subplots()
        for index, (way, sizing) in enumerate(found.ways.items()):
            trials = {*sizing.trials, *[today] * (index == 0)}
            points = sorted((t.load / unit, t.ttft) for t in trials if t.replicas == today.replicas)
            axes.plot(*zip(*points, strict=True), label=NAMES[way], **line_style(index))
        axes.axhline(plan.slo_ttft, color="0.4", linestyle=":", label="the SLO")
        axes.axvline(today.load / unit, color="0.85", linewidth=6, zorder=0, label="today")
        axes.set(xscale="log", yscale="log")
        axes.set_xlabel(
            "Users of a replica" if found.by_users else "A replica's load, in % of today's"
        )
        axes.set_ylabel(f"Seconds to the first token, p{plan.percentile}")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else "all"))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(plain)
            axis.set_minor_formatter(NullFormatter())
        figure.legend(loc="outside upper center", ncols=3)
        return svg_of(figure)
