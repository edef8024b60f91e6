"""A comparison as a W&B report, which is built and validated offline. Only saving needs W&B."""

from collections.abc import Sequence
from typing import Any

from wakman.errors import WakmanError, one_line, require_extra
from wakman.experiments.report import service_tables, tables
from wakman.experiments.report.page import Report
from wakman.experiments.report.scores import scenario_table, score_table
from wakman.experiments.report.speeds import SpeedSummary
from wakman.experiments.report.tracking import (
    CURVES,
    STEPS,
    TIMEOUT_SECONDS,
    UPDATE_CURVES,
    WandbSettings,
    import_wandb,
    is_logged_in,
)

_MEASURES: tuple[str, ...] = ("hit_rate", "regret")
_SERVICE_MEASURES = ("goodput", "turns_per_minute", "ttft_p50", "ttft_p99")


class WandbReport:
    def __init__(
        self,
        settings: WandbSettings,
        report: Report,
        groups: Sequence[str],
        agents: Sequence[str],
    ) -> None:
        """Build charts of the W&B runs in `groups`, which logged under the names in `agents`."""
        require_extra("wandb_workspaces", "wandb", "a W&B report")
        import_wandb()
        import wandb_workspaces.reports.v2 as parts

        summary, service, measures, lead = report.summary, report.service, _MEASURES, []
        if service:
            measures = (*_SERVICE_MEASURES, *measures)
            lead = [
                *map(parts.P, [*report.overload, *report.warnings]),
                parts.H1("Ranking by goodput"),
                parts.MarkdownBlock(service_tables.ranking(service).markdown()),
                parts.P(" ".join(report.notes)),
            ]
        if service and service.by_score:
            measures = ("score", "worst_score", *measures)
            lead[:0] = parts.H1("Scores"), parts.MarkdownBlock(score_table(service).markdown())
        profiles = []
        if isinstance(service, SpeedSummary) and service.by_score:
            measures = ("iqm", *measures)
            by_scenario = parts.MarkdownBlock(scenario_table(service).markdown())
            lead[2:2] = parts.H1("Scores by scenario"), by_scenario
            fields = {name: name for name in ("step", "lineKey", "lineVal")}
            texts = {"title": "Performance profiles"}
            profiles = [parts.CustomChart.from_table("profiles_table", fields, texts)]
            profiles[0].chart_name = "wandb/lineseries/v0"
        curves = [
            parts.LinePlot(title=name, x=STEPS, y=[f"train/{name}"], groupby="agent.name")
            for name in ("held_out", "curve", *CURVES, *UPDATE_CURVES)
        ]
        bars = [
            parts.BarPlot(title=measure, metrics=[f"{measure}/{agent}" for agent in agents])
            for measure in measures
        ]
        # A run set with a project of its own would look it up on the server, so it takes the
        # report's.
        runs = parts.Runset(filters=f"Group in {list(groups)!r}")
        panels = [*bars, *profiles, *curves]
        charts = [parts.H1("Runs"), parts.PanelGrid(runsets=[runs], panels=panels)]
        self._report: Any = parts.Report(
            project=settings.project,
            entity=settings.entity or "",
            title="Prefix-cache hit rates",
            description=(service or summary).answer(),
            blocks=[
                *lead,
                parts.H1("Ranking by hit rate" if service else "Ranking"),
                parts.MarkdownBlock(tables.ranking(summary).markdown()),
                parts.P(" ".join(summary.notes())),
                *(charts if groups else []),
                parts.H1("Hit rate by workload"),
                parts.MarkdownBlock(tables.hit_rates(summary).markdown()),
            ],
        )

    def specification(self) -> str:
        """Return the JSON that W&B would be sent, as its own schema validates it."""
        return self._report._to_model().spec.model_dump_json(by_alias=True, exclude_none=True)

    def save(self) -> str:
        """Save the report on the server, and return its address."""
        if not is_logged_in():
            raise WakmanError("the W&B report was not saved: run `wandb login` first")
        try:
            default_entity = import_wandb().Api(timeout=TIMEOUT_SECONDS).default_entity
            self._report.entity = self._report.entity or default_entity
            return self._report.save().url
        except Exception as error:  # W&B and its HTTP libraries each raise kinds of their own.
            raise WakmanError(f"the W&B report was not saved: {one_line(error)}") from error
