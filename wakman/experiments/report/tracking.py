"""Logs a run to Weights & Biases, which is imported only if asked for."""

import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wakman.display.rows import Row, aligned
from wakman.errors import WakmanError, require_extra, unknown
from wakman.experiments.report.scores import profiles, scenario_table
from wakman.experiments.report.service import MEASURES, ServiceSummary
from wakman.experiments.report.speeds import SpeedSummary
from wakman.experiments.report.summary import Summary
from wakman.selection.file import save_selector
from wakman.selection.learned import LearnedSelector

MODES = ("disabled", "offline", "online")
STEPS, CURVES = "steps", ("hit_rate", "gain_on_lru", "lead_on_best", "switches")
UPDATE_CURVES = ("entropy", "kl", "value_loss")
IQM = ("iqm", "iqm_low", "iqm_high")
TIMEOUT_SECONDS = 20
_UPLOAD_SECONDS = 120


@dataclass(frozen=True)
class WandbSettings:
    mode: str = "disabled"
    project: str = "wakman"
    entity: str | None = None
    group: str | None = None
    """The default is the name of the sweep's folder, or of the run's."""

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise unknown("wandb.mode", self.mode, MODES)
        if not re.fullmatch(r"[^/\\#?%:]{1,128}", self.project):
            raise WakmanError("wandb.project needs 1 to 128 characters, and none of / \\ # ? % :")
        if self.mode != "disabled":
            require_extra("wandb", "wandb", f"wandb={self.mode}")


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def is_logged_in() -> bool:
    """Tell whether this machine has a W&B login, with no prompt and no request."""
    wandb = import_wandb()
    from wandb.sdk.lib.wbauth import read_netrc_auth

    variables = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
    return bool(variables or read_netrc_auth(host=wandb.setup().settings.base_url))


class Tracker:
    """Logs to a W&B run, and does nothing without one."""

    def __init__(self, run: Any = None) -> None:
        self._run = run

    def facts(self) -> dict[str, Any]:
        """Return the W&B run's names for our record, so that a report can find it."""
        names = ("entity", "project", "group", "id")
        return {"wandb": {name: getattr(self._run, name) for name in names}} if self._run else {}

    def log_episode(self, episode: Row) -> None:
        if self._run and "speed" in episode:
            curves = {"train/speed": episode["speed"]}
            if "lead_speed" in episode:
                curves["train/lead_on_baseline"] = 100 * math.expm1(episode["lead_speed"])
            self._run.log({STEPS: episode[STEPS], **curves})
        elif self._run:
            scale = 100 / max(episode["prompt_tokens"], 1)
            counts = (
                episode[name] for name in ("hit_tokens", "lead_tokens", "lead_on_best_tokens")
            )
            values = (*(scale * count for count in counts), episode["switches"])
            curves = {f"train/{name}": value for name, value in zip(CURVES, values, strict=True)}
            if "lead_turns" in episode:
                lead = 100 * episode["lead_turns"] / max(episode["baseline_turns"], 1)
                curves["train/lead_on_baseline"] = lead
            self._run.log({STEPS: episode[STEPS], **curves})

    def log_update(self, update: Row) -> None:
        if self._run:
            known = [name for name in UPDATE_CURVES if not math.isnan(update[name])]
            self._run.log({STEPS: update[STEPS], **{f"train/{n}": update[n] for n in known}})

    def log_curve(self, name: str, points: Sequence[tuple[int, float]]) -> None:
        for steps, lead in points if self._run else ():
            self._run.log({STEPS: steps, f"train/{name}": lead})

    def log_results(
        self, rows: Sequence[Row], summary: Summary, service: ServiceSummary | None = None
    ) -> None:
        if self._run:
            rows = aligned(rows)
            data = [list(row.values()) for row in rows]
            self._run.log({"results": import_wandb().Table(columns=list(rows[0]), data=data)})
            if isinstance(service, SpeedSummary):
                self._log_speeds(service)
            for agent in summary.agents:
                self._run.summary[f"hit_rate/{agent}"] = float(summary.rates[agent].mean())
                self._run.summary[f"regret/{agent}"] = float(summary.regrets(agent).mean())
                if service and service.has_scores:
                    self._run.summary[f"score/{agent}"] = service.score(agent)
                    self._run.summary[f"worst_score/{agent}"] = service.worst(agent)
                for measure in MEASURES:
                    if service and not math.isnan(value := service.overall(agent, measure)):
                        self._run.summary[f"{measure}/{agent}"] = value

    def _log_speeds(self, service: SpeedSummary) -> None:
        wandb, (marks, shares) = import_wandb(), profiles(service, service.ranked)
        for agent in service.agents:
            for name, value in zip(IQM, service.iqm(agent, service.rule), strict=True):
                if not math.isnan(value):
                    self._run.summary[f"{name}/{agent}"] = value
        headers, rows, _ = scenario_table(service)
        logged = {"scenarios": wandb.Table(columns=list(headers), data=list(map(list, rows)))}
        if shares:
            lines = [share.tolist() for share in shares.values()]
            title, axis = "Performance profiles", f"score over {service.rule}'s"
            chart = wandb.plot.line_series(marks.tolist(), lines, list(shares), title, axis)
            logged["profiles"] = chart
        self._run.log(logged)

    def log_selector(self, selector: LearnedSelector) -> None:
        if self._run:
            path = Path(self._run.dir).parent / "selector.safetensors"
            save_selector(selector, path)
            artifact = import_wandb().Artifact(f"selector-{self._run.id}", "model")
            # The file is read in place, so an offline run's folder has all that `wandb sync` needs.
            artifact.add_file(str(path), policy="immutable", skip_cache=True)
            self._run.log_artifact(artifact)


@contextmanager
def tracking(
    settings: WandbSettings, folder: Path, verb: str, config: Mapping[str, Any]
) -> Iterator[Tracker]:
    """Start a W&B run, which stays offline if it cannot go online, so that no work is lost."""
    if settings.mode == "disabled":
        yield Tracker()
        return
    wandb = import_wandb()

    def start(mode: str) -> Any:
        timeouts = {"init_timeout": TIMEOUT_SECONDS, "finish_timeout": _UPLOAD_SECONDS}
        return wandb.init(
            mode=mode,
            dir=folder,
            project=settings.project,
            entity=settings.entity,
            group=(settings.group or folder.resolve().name)[:128],
            name=folder.resolve().name[:128],
            job_type=verb,
            config=config,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, x_disable_stats=True, **timeouts),
        )

    run, cause = None, "you are not logged in"
    if settings.mode == "online" and is_logged_in():
        try:
            run = start("online")
        except wandb.Error as error:
            cause = str(error).strip().split("\n")[0].rstrip(".")
    if settings.mode == "online" and run is None:
        print(
            f"W&B is offline, because {cause}. `wandb sync` can send {folder}/wandb later.",
            file=sys.stderr,
        )
    with run or start("offline") as run:
        run.define_metric("train/*", step_metric=STEPS)
        yield Tracker(run)
