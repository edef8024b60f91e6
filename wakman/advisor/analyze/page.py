"""The page of an analysis, with its three figures."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from wakman.advisor.analyze.advice import AnalysisText
from wakman.advisor.analyze.findings import Analysis, Survey
from wakman.advisor.analyze.survey_text import SurveyText
from wakman.display.drawing import PALETTE, drawing, line_style, svg_of
from wakman.display.html import render_html
from wakman.display.wording import duration
from wakman.traffic.generating.workload import KINDS

_MIN_RETURN_SECONDS = 0.1
_RETURN_TICKS = (0.1, 1, 10, 60, 600, 3600, 36_000)


def render_analysis(
    advice: SurveyText[Survey],
    findings: Sequence[str],
    facts: Mapping[str, str],
    warnings: Sequence[str] = (),
) -> str:
    found = advice.found
    curve = _curve(found, advice.token_bytes)
    figures = {"curve": curve, "drift": _drift(found), "returns": _returns(found)}
    texts = {"findings": findings, "facts": facts, "warnings": warnings}
    values = {"advice": advice, "has_pool": isinstance(advice, AnalysisText), "figures": figures}
    return render_html("advisor/analyze/analysis.html.jinja", **values, **texts)


def _curve(found: Survey, token_bytes: float | None) -> bytes:
    sizes = [found.outcome("lru", scale).cache_tokens for scale in found.scales]
    lines = {"best fixed": [found.best_fixed(scale) for scale in found.scales]}
    lines = {
        name: lines.get(name, [name] * len(sizes)) for name in ("auto", "lru", *lines, "belady")
    }
    with drawing(6, 3.6) as figure:
        axes = figure.subplots()
        for index, (name, agents) in enumerate(lines.items()):
            if (agents[0], 1.0, found.replies) in found.outcomes:
                rates = list(map(found.rate, agents, found.scales))
                dashes = "-" if name in ("auto", "lru") else "--"
                axes.plot(sizes, rates, dashes, label=name, **line_style(index))
        axes.axhline(found.rate("infinite"), color="0.4", linestyle=":", label="infinite")
        label = "Pool, in tokens" + " and GiB" * bool(token_bytes)
        if isinstance(found, Analysis):
            axes.axvline(found.outcome("lru").cache_tokens, color="0.9", linewidth=6, zorder=0)
            label += " (yours is shaded)"
        axes.set(xscale="log", xlabel=label, ylabel="Hit rate")
        axes.set_xticks(sizes, [_tick(size, token_bytes) for size in sizes])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(bottom=0)
        figure.legend(loc="outside upper center", ncols=5, columnspacing=1)
        return svg_of(figure)


def _tick(tokens: int, token_bytes: float | None) -> str:
    memory = f"\n{tokens * token_bytes / 2**30:,.4g}" if token_bytes else ""
    return EngFormatter(sep="")(float(f"{tokens:.3g}")) + memory


def _drift(found: Survey) -> bytes:
    edges, shares = found.drift()
    with drawing(6, 2.8) as figure:
        axes = figure.subplots()
        layers = np.vstack([shares, shares[-1]]).T
        axes.stackplot(edges / 60, layers, labels=KINDS, colors=PALETTE, step="post")
        axes.set(xlabel="Minutes", ylabel="Share of requests", ylim=(0, 1), xmargin=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside upper center", ncols=3)
        return svg_of(figure)


def _returns(found: Survey) -> bytes | None:
    if np.isnan(found.kinds.return_seconds).all():
        return None
    shares = np.linspace(0, 1, 101)
    with drawing(6, 2.8) as figure:
        axes = figure.subplots()
        axes.set_xscale("log")
        for kind, name in enumerate(KINDS):
            if len(seconds := found.return_seconds(kind)):
                times = np.quantile(seconds.clip(_MIN_RETURN_SECONDS), shares)
                axes.plot(times, shares, label=name, markevery=10, **line_style(kind))
        longest = max(2 * np.nanmax(found.kinds.return_seconds), 1)
        ticks = [tick for tick in _RETURN_TICKS if tick <= longest]
        axes.set_xticks(ticks, list(map(duration, ticks)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="Time since the prefix was last used", ylabel="Returned by then")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside upper center", ncols=3)
        return svg_of(figure)
