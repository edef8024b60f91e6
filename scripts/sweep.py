"""Turns --multirun, or an experiment that sweeps, into a job for each combination of settings."""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from wakman.conf.schema import PolicyRunSettings
from wakman.display.rows import to_csv
from wakman.errors import WakmanError
from wakman.experiments.report.page import Report
from wakman.experiments.report.publishing import publish
from wakman.experiments.report.study import read_study
from wakman.experiments.runs.folder import (
    CHECKPOINT,
    EPISODES,
    find_checkpoint,
    hint_to_resume,
    make_folder,
    remove_files,
)
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.locks import locked
from wakman.experiments.runs.provenance import outer_key
from wakman.experiments.runs.record import CONFIG, RECORD, record_in, write_record
from wakman.experiments.runs.revisions import check_revision
from wakman.experiments.runs.tables import read_table
from wakman.experiments.tabulation import OUTPUTS
from wakman.files import write_atomically
from wakman.scripts.hydra_bridge.composition import Composition, compose_verb
from wakman.scripts.hydra_bridge.grammar import MULTIRUN, swept_values
from wakman.scripts.jobs import LOG, Task, last_log_line, run_jobs

_SWEEPS_OWN = ("out", "overwrite", "workers", "report", "hydra", "hydra/launcher")
_MAX_JOBS = 2000
_MAX_NAME_LENGTH = 100


class SweepJob(NamedTuple):
    """A job is one combination of a sweep's settings."""

    name: str
    """The job's folder is named for the swept settings, so that a wider sweep finds it again."""
    composition: Composition

    @property
    def invocation(self) -> Invocation[PolicyRunSettings]:
        return self.composition.invocation


def run_or_sweep(
    verb: str,
    arguments: Sequence[str],
    run: Callable[[Invocation[Any]], Path],
    plan: Callable[[Invocation[Any]], object],
) -> Path:
    """Run the verb once, or as a sweep. `plan` checks every job before the first one starts."""
    words = [word for word in arguments if word not in MULTIRUN]
    is_asked = len(words) < len(arguments)
    if not is_asked and not (composition := compose_verb(verb, words)).swept:
        if any(word.startswith(("hydra/launcher", "hydra.launcher")) for word in words):
            raise WakmanError("a launcher needs --multirun")
        return run(composition.invocation)
    jobs = [job for each in _combinations(words, is_asked) for job in _jobs(verb, *each)]
    for job in jobs:
        plan(job.invocation)
    folder = make_folder(jobs[0].invocation.settings.out, verb)
    with locked(folder), hint_to_resume(folder):
        _sweep(verb, arguments, jobs, folder)
    return folder


def _jobs(verb: str, words: Sequence[str], chosen: Sequence[str]) -> Iterator[SweepJob]:
    composition = compose_verb(verb, words)
    if not composition.swept:
        yield SweepJob(_folder_name(chosen), composition)
        return
    for more, _ in _combinations(composition.swept, split=True):
        yield from _jobs(verb, [*words, *more], [*chosen, *more])


def _combinations(words: Sequence[str], split: bool) -> list[tuple[list[str], list[str]]]:
    """Return the words of each combination, and those of its words that are swept."""
    options = [_choices(word) if split else [word] for word in words]
    found = list(islice(product(*options), _MAX_JOBS + 1))
    if len(found) > _MAX_JOBS:
        raise WakmanError(f"a sweep can have {_MAX_JOBS:,} jobs at most")
    return [(list(each), [word for word in each if word not in words]) for each in found]


def _choices(word: str) -> list[str]:
    key, _, value = word.partition("=")
    if not value or key.startswith("-") or outer_key(key) in _SWEEPS_OWN:
        return [word]
    if (values := swept_values(word, _MAX_JOBS + 1)) is None:
        return [word]
    if not 0 < len(values) == len(set(values)):
        raise WakmanError(f"{word} must sweep one value or more, each once")
    return [f"{key}={value}" for value in values]


def _folder_name(words: Sequence[str]) -> str:
    name = ",".join(word.lstrip("+") for word in words) or "job"
    safe = re.sub(r"[^\w.=,+-]", "_", name, flags=re.ASCII)
    if safe == name and len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return f"{safe[:_MAX_NAME_LENGTH]}-{digest[:8]}"


def _sweep(verb: str, arguments: Sequence[str], jobs: Sequence[SweepJob], folder: Path) -> None:
    fingerprints = {job.name: job.invocation.fingerprint for job in jobs}

    def record(finished: bool) -> None:
        write_record(folder, verb, arguments, jobs=fingerprints, finished=finished)

    first, tasks = jobs[0].invocation, [_task(job, folder) for job in jobs]
    if first.settings.overwrite:
        # All old files go now, so that a resumed sweep takes no old job for its own.
        places = [folder, *(task.folder for task in tasks if task.folder.is_dir())]
        _refuse_to_lose_init(jobs, places)
        for place in places:
            remove_files(place, [RECORD, CHECKPOINT, EPISODES, CONFIG, *OUTPUTS])
    else:
        _refuse_other_runs(folder, fingerprints)
    if left := [task for task in tasks if not task.is_finished()]:
        for task in tasks:  # The finished jobs too would be set beside the new ones.
            check_revision(task.folder)
    record(finished=False)
    print(f"{len(left)} of {len(jobs)} jobs to run, in {folder}.", file=sys.stderr)
    # Two vLLMs would fight over the GPU, or over the server's cache.
    is_real = any(job.invocation.settings.engine.name != "sim" for job in jobs)
    workers = 1 if is_real else first.settings.workers
    statuses = run_jobs(left, jobs[0].composition, folder, workers)
    failed = [task for task, status in zip(left, statuses, strict=True) if status]
    _gather(folder, [task for task in tasks if task.is_finished()], first.settings.report)
    record(finished=not failed)
    for task in failed:
        print(f"{task.folder / LOG}: {last_log_line(task.folder)}", file=sys.stderr)
    if failed:
        raise WakmanError(
            f"{len(failed)} of {len(jobs)} jobs failed; "
            f"out={folder} and no overwrite=true runs just those again"
        )


def _refuse_to_lose_init(jobs: Sequence[SweepJob], places: Sequence[Path]) -> None:
    doomed = {(place / CHECKPOINT).resolve() for place in places}
    for init in filter(None, (getattr(job.invocation.settings, "init", None) for job in jobs)):
        if find_checkpoint(init).resolve() in doomed:
            raise WakmanError(f"overwrite=true would delete init={init}; choose another out")


def _refuse_other_runs(folder: Path, jobs: dict[str, str]) -> None:
    """Refuse a folder with any run but these `jobs`, which map names to fingerprints."""
    earlier, others = record_in(folder), []
    if not (isinstance(earlier.get("jobs"), dict) and earlier["jobs"].items() <= jobs.items()):
        others += [folder / name for name in (RECORD, *OUTPUTS)]
    for name, fingerprint in jobs.items():
        if record_in(folder / name).get("fingerprint") != fingerprint:
            others.append(folder / name / RECORD)
    for path in filter(Path.exists, others):
        raise WakmanError(f"{path} is from another run; choose another out, or add overwrite=true")


def _task(job: SweepJob, sweep: Path) -> Task:
    run = job.invocation
    words = [word for word in run.arguments if outer_key(word) not in _SWEEPS_OWN]
    words += [f"out={sweep / job.name}", "report=false", "workers=1"]
    if run.settings.wandb.group is None:
        words.append(f"wandb.group={sweep.resolve().name}")
    return Task(sweep / job.name, [run.verb, *words], run.fingerprint)


def _gather(folder: Path, finished: Sequence[Task], with_page: bool) -> None:
    rows = [
        {"job": task.folder.name} | row
        for task in finished
        for row in read_table(task.folder / "results.csv")
    ]
    if not rows:
        return
    blank = dict.fromkeys(column for row in rows for column in row)  # Timings differ in these.
    write_atomically(folder / "results.csv", to_csv(list(blank), (blank | row for row in rows)))
    try:
        report = Report(read_study(folder))
    except WakmanError as error:
        print(f"There is no report on the whole sweep: {error}.", file=sys.stderr)
    else:
        publish(report, folder, with_page)
