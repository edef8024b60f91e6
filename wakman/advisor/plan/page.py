"""The page of a plan, with its figure: turns and waits by load, or capacity by the pool's size."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from wakman.advisor.plan.pools import PoolsText
from wakman.advisor.plan.terms import Terms
from wakman.advisor.plan.text import PlanText
from wakman.advisor.terms import NAMES
from wakman.display.drawing import drawing, line_style, svg_of
from wakman.display.html import render_html
from wakman.display.wording import duration

_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")


def render_plan(
    plan: PlanText | PoolsText, findings: Sequence[str], facts: Mapping[str, str]
) -> str:
    if isinstance(plan, PlanText):
        svg, caption = _loads(plan), "Turns and waits against the load, for each way"
    else:
        svg, caption = _pools(plan), "What a replica carries against its pool, for each way"
    texts = {"caption": caption, "findings": findings, "facts": facts}
    return render_html("advisor/plan/plan.html.jinja", plan=plan, svg=svg, **texts)


def _loads(plan: PlanText) -> bytes:
    found, terms, replicas = plan.found, plan.terms, plan.found.today.replicas
    with drawing(6, 7) as figure:
        turns, good, waits = figure.subplots(3, sharex=True)
        good.sharey(turns)
        for index, (way, sizing) in enumerate(found.ways.items()):
            tried = {
                t.load: t for t in (*sizing.trials, *found.curves[way]) if t.replicas == replicas
            }
            trials, style = [tried[load] for load in sorted(tried)], line_style(index)
            loads = [_of_a_replica(terms, trial.load, replicas) for trial in trials]
            turns.plot(loads, [trial.turns_a_minute / replicas for trial in trials], **style)
            good.plot(loads, [trial.goodput / replicas for trial in trials], **style)
            waits.plot(loads, [trial.ttft for trial in trials], label=NAMES[way], **style)
        waits.axhline(terms.slo_ttft, color="0.4", linestyle=":", label="the SLO")
        for axes in (turns, good, waits):
            today = _of_a_replica(terms, terms.load, replicas)
            axes.axvline(today, color="0.85", linewidth=6, zorder=0, label="today")
        turns.set(ylabel="Turns a minute", ylim=(0, None))
        good.set_ylabel(f"Those within {duration(terms.slo_ttft)}")
        waits.set(xscale="log", yscale="log", xlabel=_load_label(terms))
        waits.set_ylabel(f"First token, p{terms.percentile}, s")
        low, high = waits.get_xlim()
        waits.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else "all"))
        _plain_numbers(waits.xaxis, waits.yaxis)
        figure.legend(*waits.get_legend_handles_labels(), loc="outside upper center", ncols=3)
        return svg_of(figure)


def _pools(plan: PoolsText) -> bytes:
    with drawing(6, 3.8) as figure:
        axes = figure.subplots()
        for index, (way, curve) in enumerate(plan.curves().items()):
            loads = [
                _of_a_replica(plan.terms, each.load, each.most.replicas if each.most else 1)
                for each in curve.values()
            ]
            axes.plot(list(curve), loads, label=NAMES[way], clip_on=False, **line_style(index))
        axes.set(xscale="log", xlabel="A replica's pool, in tokens", ylim=(0, None))
        axes.set_ylabel(_load_label(plan.terms))
        axes.set_xticks(list(curve))
        _plain_numbers(axes.xaxis)
        figure.legend(loc="outside upper center", ncols=3)
        return svg_of(figure)


def _of_a_replica(terms: Terms, load: float, replicas: int) -> float:
    return load / replicas / (1 if terms.by_users else terms.load / 100)


def _load_label(terms: Terms) -> str:
    return "Users of a replica" if terms.by_users else "A replica's load, in % of today's"


def _plain_numbers(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_formatter(NullFormatter())
