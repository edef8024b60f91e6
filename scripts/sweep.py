"""Turns --multirun, or an experiment that sweeps, into jobs with a folder each."""

import hashlib
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from wakman.conf.schema import PolicyRunSettings, Train
from wakman.conf.words import Typed, words_of
from wakman.display.rows import rows_csv
from wakman.errors import WakmanError
from wakman.experiments.comparison import SHARED_RUNS
from wakman.experiments.report.page import Report
from wakman.experiments.report.publishing import publish
from wakman.experiments.report.study import read_study
from wakman.experiments.runs.folder import (
    CHECKPOINT,
    EPISODES,
    find_selector,
    hint_to_resume,
    make_folder,
    remove_files,
)
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.locks import locked
from wakman.experiments.runs.provenance import outer_key, provenance
from wakman.experiments.runs.record import CONFIG, RECORD, record_in, write_record
from wakman.experiments.runs.revisions import check_revision, is_same_run
from wakman.experiments.runs.tables import read_table
from wakman.experiments.tabulation import OUTPUTS
from wakman.files import write_atomically
from wakman.scripts.hydra_bridge.composition import Composition, compose_request, compose_sweep
from wakman.scripts.hydra_bridge.grammar import MULTIRUN, SWEEPS_OWN, Request, grid_of, point_of
from wakman.scripts.hydra_bridge.plugins import BEST_TRIAL, is_search, run_sweeper
from wakman.scripts.jobs import LOG, Task, last_log_line, run_jobs

_MAX_NAME_LENGTH = 100

Check = Callable[[Invocation[Any]], object]


class SweepJob(NamedTuple):
    """One combination of a sweep's settings."""

    point: Mapping[str, Typed]
    composition: Composition

    @property
    def invocation(self) -> Invocation[PolicyRunSettings]:
        return self.composition.invocation

    @property
    def name(self) -> str:
        """The job's folder is named for the swept keys, so that a wider sweep finds it again."""
        name = ",".join(words_of(self.point)) or "job"
        safe = re.sub(r"[^\w.=,+-]", "_", name, flags=re.ASCII)
        if safe == name and len(name) <= _MAX_NAME_LENGTH:
            return name
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
        return f"{safe[:_MAX_NAME_LENGTH]}-{digest[:8]}"


def run_or_sweep(request: Request, run: Callable[[Invocation[Any]], Path], check: Check) -> Path:
    """Run the verb once, or as a sweep. `check` sees each job of a batch before the first runs."""
    if request.sweep is None and not (composition := compose_request(request)).sweep:
        if any(key.startswith("hydra") for key in request.keys):
            raise WakmanError(f"a sweeper or a launcher needs {MULTIRUN}")
        return run(composition.invocation)
    if request.trace is not None:
        raise WakmanError("a sweep's jobs are other processes, so its trace must be a path")
    keys, config = compose_sweep(request)
    if not (searches := is_search(config)):
        grid_of(keys)
    with ExitStack() as stack:
        sweep = _Sweep(request, check, searches, stack)
        return sweep.finish(run_sweeper(config, keys, sweep.run_points, request.keys))


def objective_of(folder: Path) -> float:
    """Return the measure that ranks a run's report: of its learner, or else its agents' mean."""
    report = Report(read_study(folder))
    learner, service = record_in(folder).get("learner"), report.service
    agents = [learner] if learner else report.summary.agents
    if not service:
        return fmean(report.summary.rates[agent].mean() for agent in agents)
    if service.by_score:
        return fmean(map(service.score, agents))
    return fmean(service.overall(agent, "goodput") for agent in agents)


class _Sweep:
    """The jobs in a sweep's folder. A grid comes in one batch, and a search in many."""

    def __init__(self, request: Request, check: Check, searches: bool, stack: ExitStack) -> None:
        self._request, self._check, self._searches, self._stack = request, check, searches, stack
        self._tasks: dict[str, Task] = {}
        self._failed: list[Task] = []

    def run_points(self, points: Sequence[Mapping[str, Typed]]) -> list[float | None]:
        """Run the unfinished jobs of these points. A grid has no use for objectives, and gets 0."""
        found = [list(self._jobs_at(point)) for point in points]
        new = {job.name: job for jobs in found for job in jobs if job.name not in self._tasks}
        if new:
            self._run(list(new.values()))
        return [self._objective(jobs) if self._searches else 0.0 for jobs in found]

    def finish(self, best_trial: bytes | None) -> Path:
        folder, tasks = self._folder, self._tasks.values()
        _gather(folder, [task for task in tasks if task.is_finished()], self._settings.report)
        if best_trial:
            write_atomically(folder / BEST_TRIAL, best_trial)
            print(f"The best trial is in {folder / BEST_TRIAL}")
        self._record(finished=not self._failed)
        for task in self._failed:
            print(f"{task.folder / LOG}: {last_log_line(task.folder)}", file=sys.stderr)
        if self._failed:
            raise WakmanError(
                f"{len(self._failed)} of {len(tasks)} jobs failed; "
                f"out={folder} and no overwrite=true runs just those again"
            )
        return folder

    def _jobs_at(self, point: Mapping[str, Typed]) -> Iterator[SweepJob]:
        """Yield one job, or several where a swept experiment has a sweep of its own."""
        composition = compose_request(self._request.at(point))
        if not composition.sweep:
            self._check(composition.invocation)
            settings = composition.invocation.settings
            is_unjudged = isinstance(settings, Train) and not (
                settings.judge_seeds and (settings.hold_out or not settings.trace)
            )
            if self._searches and is_unjudged:
                raise WakmanError("a search needs a judged run; give judge_seeds and hold_out")
            yield SweepJob(point, composition)
            return
        for words in product(*grid_of(composition.sweep)):
            yield from self._jobs_at({**point, **point_of(words)})

    def _run(self, jobs: Sequence[SweepJob]) -> None:
        if is_first := not self._tasks:
            self._open(jobs[0])
        folder = self._folder
        if self._settings.overwrite:
            # All old files go now, so that a resumed sweep takes no old job for its own.
            places = [folder] * is_first + [folder / job.name for job in jobs]
            _refuse_to_lose_init(jobs, places)
            for place in filter(Path.is_dir, places):
                remove_files(place, [RECORD, CHECKPOINT, EPISODES, CONFIG, BEST_TRIAL, *OUTPUTS])
        elif is_first:
            self._refuse_another_sweep(jobs)
        tasks = {job.name: _task(job, folder) for job in jobs}
        if left := [task for task in tasks.values() if not task.is_finished()]:
            for task in tasks.values():  # The finished jobs too would be set beside the new ones.
                check_revision(task.folder)
        self._tasks |= tasks
        self._record(finished=False)
        print(f"{len(left)} of {len(jobs)} jobs to run, in {folder}.", file=sys.stderr)
        # Two vLLMs would fight over the GPU, or over the server's cache.
        is_real = any(job.invocation.settings.engine.name != "sim" for job in jobs)
        workers = 1 if is_real else self._settings.workers
        statuses = run_jobs(left, jobs[0].composition, folder, workers)
        self._failed += [task for task, status in zip(left, statuses, strict=True) if status]

    def _open(self, first: SweepJob) -> None:
        """Make and lock the folder. That waits for the first jobs, so bad input leaves none."""
        self._settings, words = first.invocation.settings, first.invocation.arguments
        self._arguments = [word for word in words if word.partition("=")[0] not in first.point]
        if (swept := self._request.sweep) is not None:
            swept_words = (f"{key}={text}" for key, text in swept.items())
            self._arguments = [MULTIRUN, *swept_words, *self._arguments]
        self._folder = make_folder(self._settings.out, self._request.verb)
        self._stack.enter_context(locked(self._folder))
        self._stack.enter_context(hint_to_resume(self._folder))
        # The files that a job names may change between two sweeps, so each starts with none.
        shutil.rmtree(shared := self._folder / SHARED_RUNS, ignore_errors=True)
        shared.mkdir()
        self._stack.callback(shutil.rmtree, shared, ignore_errors=True)

    def _record(self, finished: bool) -> None:
        jobs = {name: task.fingerprint for name, task in self._tasks.items()}
        facts: dict[str, Any] = {"jobs": jobs, "finished": finished}
        if self._searches:  # A run's `command` leaves these out, as they change no job's result.
            facts["sweeper"] = [
                word for word in self._arguments if re.match(r"hydra[./]sweeper", word)
            ]
        write_record(self._folder, self._request.verb, self._arguments, **facts)

    def _refuse_another_sweep(self, jobs: Sequence[SweepJob]) -> None:
        """Refuse a folder with other files than those of this sweep, or of a narrower grid."""
        folder, runs = self._folder, {job.name: job.invocation for job in jobs}
        earlier = record_in(folder)
        if not isinstance(listed := earlier.get("jobs"), dict):
            is_ours = False
        elif self._searches:  # Its later jobs are not known yet.
            command = provenance(self._request.verb, self._arguments)["command"]
            is_ours = earlier.get("command") == command
        else:  # A job that never began has lost nothing, and no config to compare.
            is_ours = listed.keys() <= runs.keys() and all(
                is_same_run(runs[name], fingerprint, folder / name)
                for name, fingerprint in listed.items()
                if earlier["finished"]
            )
        for path in () if is_ours else (folder / name for name in (RECORD, *OUTPUTS)):
            if path.exists():
                raise _of_another_run(path)

    def _objective(self, jobs: Sequence[SweepJob]) -> float | None:
        tasks = [self._tasks[job.name] for job in jobs]
        if not all(task.is_finished() for task in tasks):
            return None
        return fmean(objective_of(task.folder) for task in tasks)


def _of_another_run(path: Path) -> WakmanError:
    return WakmanError(f"{path} is from another run; choose another out, or add overwrite=true")


def _refuse_to_lose_init(jobs: Sequence[SweepJob], places: Sequence[Path]) -> None:
    doomed = {(place / CHECKPOINT).resolve() for place in places}
    for init in filter(None, (getattr(job.invocation.settings, "init", None) for job in jobs)):
        if find_selector(init).resolve() in doomed:
            raise WakmanError(f"overwrite=true would delete init={init}; choose another out")


def _task(job: SweepJob, sweep: Path) -> Task:
    """Return a job's command, or refuse its folder if that holds another run."""
    run, folder = job.invocation, sweep / job.name
    fingerprint = (record_in(folder) or {"fingerprint": run.fingerprint}).get("fingerprint", "")
    if not is_same_run(run, fingerprint, folder):
        raise _of_another_run(folder / RECORD)
    words = [word for word in run.arguments if outer_key(word) not in SWEEPS_OWN or "=" not in word]
    words += [f"out={folder}", "report=false", "workers=1"]
    if run.settings.wandb.group is None:
        words.append(f"wandb.group={sweep.resolve().name}")
    return Task(folder, [run.verb, *words], fingerprint)


def _gather(folder: Path, finished: Sequence[Task], with_page: bool) -> None:
    rows = [
        {"job": task.folder.name} | row
        for task in finished
        for row in read_table(task.folder / "results.csv")
    ]
    if not rows:
        return
    write_atomically(folder / "results.csv", rows_csv(rows))
    try:
        report = Report(read_study(folder))
    except WakmanError as error:
        print(f"There is no report on the whole sweep: {error}.", file=sys.stderr)
    else:
        publish(report, folder, with_page)
