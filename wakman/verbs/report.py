"""The verb `report`, which writes the page, figures and tables for stored runs."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from wakman.conf.schema import Reporting
from wakman.errors import WakmanError
from wakman.experiments.report.page import Report
from wakman.experiments.report.publishing import publish
from wakman.experiments.report.study import Study, read_study
from wakman.experiments.report.wandb_report import WandbReport
from wakman.experiments.runs.folder import make_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.locks import locked
from wakman.experiments.runs.record import RECORD, record_in
from wakman.files import write_atomically

_WANDB_FILE = "wandb-report.json"
_SIGNATURE = b'<meta name="generator" content="wakman">'


def run(invocation: Invocation[Reporting]) -> Path:
    settings = invocation.settings
    if settings.runs is None:
        raise WakmanError("name the folder of a run or a sweep, as runs=DIR")
    study = read_study(Path(settings.runs))
    report, out = Report(study), make_folder(settings.out or settings.runs, "report")
    is_in_place = out.samefile(settings.runs)
    # A running sweep holds its lock, and replaces a report on its first jobs when it ends.
    with nullcontext() if is_in_place and "jobs" in record_in(out) else locked(out):
        taken = sorted(name for name in report.possible_files() if (out / name).exists())
        if taken and not (settings.overwrite or (is_in_place and _is_ours(out))):
            raise WakmanError(
                f"{out} already holds {taken[0]}; choose another out, or add overwrite=true"
            )
        publish(report, out)
        if settings.wandb.mode != "disabled":
            _share(invocation, study, report, out)
    return out


def _is_ours(folder: Path) -> bool:
    """Tell whether a run or an earlier report wrote here. If not, the files may be a user's."""
    page = folder / "report.html"
    return (folder / RECORD).exists() or (page.is_file() and _SIGNATURE in page.read_bytes())


def _share(invocation: Invocation[Reporting], study: Study, report: Report, out: Path) -> None:
    wandb = invocation.settings.wandb
    logged = [run["wandb"] for run in study.records if "wandb" in run]
    for key in ("project", "entity"):
        if logged and logged[0][key] and f"wandb.{key}" not in invocation.given:
            wandb = replace(wandb, **{key: logged[0][key]})
    groups = [wandb.group] if wandb.group else sorted({run["group"] for run in logged})
    agents = dict.fromkeys(row["name"] for row in study.tables["results"])
    shared = WandbReport(wandb, report, groups, list(agents))
    write_atomically(out / _WANDB_FILE, shared.specification())
    if wandb.mode == "online":
        print(f"The W&B report is {shared.save()}")
    else:
        print(f"The W&B report is valid, and is in {out / _WANDB_FILE}; wandb=online saves it")
