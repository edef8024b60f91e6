"""The scores of runs in batched timing: goodput as a share of each workload's best fixed arm's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wakman.display.drawing import drawing, label_of, svg_of
from wakman.display.table import Estimate, Table
from wakman.experiments.report.figures import draw_estimates, heat_map
from wakman.experiments.report.service import ServiceSummary

DEFINITION = (
    "A score is goodput over that of the fixed arm whose mean is best on the same workload. "
    "The worst is that of a workload's mean, and turns are over the same workload's under {}."
)


class Score(Estimate):
    """An estimate that a table shows with three decimals and no sign."""

    def __format__(self, style: str) -> str:
        return super().__format__(".3")


def score_table(service: ServiceSummary) -> Table:
    rival, rows = service.reference, list[list[Any]]()
    for agent in _best_first(service):
        score = Score(*service.estimate(service.scored_runs(agent)))
        with np.errstate(divide="ignore", invalid="ignore"):  # All of the rival's turns may fail.
            turns = service.grid(agent, "turns").mean(1) / service.grid(rival, "turns").mean(1)
        longer = service.grid(agent, "ttft_max") - service.grid(rival, "ttft_max")
        rows.append([agent, score, service.scores(agent).mean(1).min()])
        rows[-1] += [turns.mean(), turns.min(), service.overall(agent, "ttft_p99"), longer.max()]
    headers = ["agent", "score", "worst score", f"turns over {rival}'s", "their least"]
    return Table([*headers, "TTFT p99, s", f"longest TTFT less {rival}'s, s"], rows)


def scores_figure(service: ServiceSummary, agents: Sequence[str] = ()) -> bytes:
    agents = agents or _best_first(service)
    with drawing(7.0, 1.2 + 0.3 * len(agents)) as figure:
        axes = figure.subplots()
        draw_estimates(axes, service, {agent: service.scored_runs(agent) for agent in agents}, 1)
        axes.set_xlabel("Goodput over the best fixed arm's")
        figure.legend(loc="outside upper right", ncols=2)
        return svg_of(figure)


def service_map(service: ServiceSummary) -> bytes:
    """Draw each agent's score on each workload, or with no scores its lead in goodput."""
    if service.has_scores:
        scores = np.array([service.scores(agent).mean(1) for agent in service.ranked])
        return heat_map(
            service, scores, "Score: goodput over the best fixed arm's", par=1, digits=2
        )
    goodputs = np.array([service.grid(agent, "goodput").mean(1) for agent in service.ranked])
    leads = goodputs - service.grid(service.reference, "goodput").mean(1)
    return heat_map(service, leads, f"Goodput less {label_of(service.reference)}'s, turns a minute")


def _best_first(service: ServiceSummary) -> list[str]:
    everyone = dict.fromkeys([*service.agents, *service.arms])
    return sorted(everyone, key=lambda agent: -service.scores(agent).mean())
