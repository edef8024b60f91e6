"""The tables and figures of the scores of runs in batched timing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wakman.display.drawing import drawing, label_of, line_style, room_for, svg_of
from wakman.display.table import Estimate, Table
from wakman.experiments.report.figures import WIDTH, draw_estimates, heat_map
from wakman.experiments.report.service import ServiceSummary
from wakman.experiments.report.speeds import Ratio, SpeedSummary

_PROFILE_SHARE = 0.01  # So many of the runs at either end may lie outside the profiles' axis.


class Score(Estimate):
    """An estimate that a table shows with three decimals and no sign."""

    def __format__(self, style: str) -> str:
        return super().__format__(".3")


def score_table(service: ServiceSummary) -> Table:
    """Return each agent's score, and beside it what that costs in throughput and in the tail."""
    stock, rows = service.reference, []
    for agent in service.by_rank():
        with np.errstate(divide="ignore", invalid="ignore"):  # All of stock's turns may fail.
            turns = service.grid(agent, "turns").mean(1) / service.grid(stock, "turns").mean(1)
        longer = service.grid(agent, "ttft_max") - service.grid(stock, "ttft_max")
        costs = {
            f"median turns over {stock}'s": float(np.median(turns)),
            "their least": turns.min(),
            "goodput": service.overall(agent, "goodput"),
            "TTFT p99, s": service.overall(agent, "ttft_p99"),
            f"longest TTFT less {stock}'s, s": longer.max(),
        }
        rows.append({"agent": agent} | _scores_of(service, agent) | costs)
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def _scores_of(service: ServiceSummary, agent: str) -> dict[str, Any]:
    if not isinstance(service, SpeedSummary):
        score = Score(*service.estimate(service.scored_runs(agent)))
        return {"score": score, "worst score": service.worst(agent)}
    rule = service.rule
    return {
        "score": f"{service.score(agent):.3f}",
        f"over {rule}'s": str(service.ratio(agent, rule)),
        "IQM": str(service.iqm(agent, rule)),
        "on its worst workload": float(np.exp(service.leads(agent, rule).mean((0, 2)).min())),
    }


def scenario_table(service: SpeedSummary, agents: Sequence[str] = ()) -> Table:
    """Return the rule's score on each workload, and the other agents' as multiples of that."""
    rule = service.rule
    others = [agent for agent in agents or service.ranked if agent != rule]
    logs = [service.scores(rule), *(service.leads(agent, rule).mean(0) for agent in others)]
    rows = zip(service.workloads, *np.exp(np.mean(logs, 2)).tolist(), strict=True)
    return Table(["workload", f"{rule}'s score", *others], list(rows))


def scores_figure(service: ServiceSummary, agents: Sequence[str] = ()) -> bytes:
    agents = agents or service.by_rank()
    with drawing(WIDTH + room_for(agents), 1.2 + 0.3 * len(agents)) as figure:
        axes = figure.subplots()
        if isinstance(service, SpeedSummary):
            rule = service.rule
            each = [np.exp(service.leads(agent, rule).mean((0, 2))) for agent in agents]
            means: Sequence[Ratio] = [service.ratio(agent, rule) for agent in agents]
            axes.set_xlabel(f"Score over {label_of(rule)}'s")
        else:
            each = [service.scores(agent).mean(1) for agent in agents]
            found = (service.estimate(service.scored_runs(agent)) for agent in agents)
            means = [Ratio(mean, mean - margin, mean + margin) for mean, margin in found]
            axes.set_xlabel("Goodput over the best fixed arm's")
        draw_estimates(axes, agents, each, means, 1)
        figure.legend(loc="outside upper right", ncols=2)
        return svg_of(figure)


def profiles(service: SpeedSummary, agents: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """Return some ratios to the rule's score, and the share of each agent's runs above each."""
    rule = service.rule
    ratios = {name: np.exp(service.leads(name, rule)).ravel() for name in agents if name != rule}
    pooled = np.concatenate([[0.99, 1.01], *ratios.values()])
    low, high = np.quantile(pooled, [_PROFILE_SHARE, 1 - _PROFILE_SHARE])
    marks = np.linspace(min(low, 0.99), max(high, 1.01), 101)
    return marks, {name: (each[:, None] > marks).mean(0) for name, each in ratios.items()}


def profile_figure(service: SpeedSummary, agents: Sequence[str]) -> bytes:
    marks, shares = profiles(service, agents)
    with drawing(WIDTH + room_for(agents), 3.6) as figure:
        axes = figure.subplots()
        axes.axvline(1, color="0.6", linewidth=0.8, zorder=0)
        for index, (agent, share) in enumerate(shares.items()):
            style: dict[str, Any] = line_style(index) | {"markevery": (2 * index, 10)}
            axes.plot(marks, 100 * share, label=label_of(agent), **style)
        axes.set(xlabel=f"Score over {label_of(service.rule)}'s", ylabel="Runs above that, %")
        figure.legend(loc="outside right upper")
        return svg_of(figure)


def service_map(service: ServiceSummary) -> bytes:
    """Draw each agent's score on each workload, or with no scores its lead in goodput."""
    agents = service.ranked
    if isinstance(service, SpeedSummary):
        ratios = np.exp([service.leads(agent, service.rule).mean((0, 2)) for agent in agents])
        return heat_map(service, ratios, f"Score over {label_of(service.rule)}'s", par=1, digits=2)
    if service.has_scores:
        scores = np.array([service.scores(agent).mean(1) for agent in agents])
        return heat_map(
            service, scores, "Score: goodput over the best fixed arm's", par=1, digits=2
        )
    goodputs = np.array([service.grid(agent, "goodput").mean(1) for agent in agents])
    leads = goodputs - service.grid(service.reference, "goodput").mean(1)
    return heat_map(service, leads, f"Goodput less {label_of(service.reference)}'s, turns a minute")
