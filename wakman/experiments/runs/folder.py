"""Makes the folder that a run writes to, and tells whether the run can resume there."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from wakman.errors import WakmanError, unknown
from wakman.experiments.runs.invocation import Invocation, Output
from wakman.experiments.runs.locks import locked
from wakman.experiments.runs.provenance import commit
from wakman.experiments.runs.record import CONFIG, RECORD, record_in, write_record
from wakman.experiments.runs.revisions import REVISION, check_revision, is_same_run
from wakman.files import write_atomically
from wakman.selection.registry import SHIPPED

CHECKPOINT, EPISODES = "checkpoint.safetensors", "episodes.csv"


class RunFolder:
    """The locked folder that one run writes to, as `run_folder` opens it."""

    def __init__(self, path: Path, invocation: Invocation[Output], outputs: Sequence[str]) -> None:
        self.path, self.invocation = path, invocation
        earlier = {} if invocation.settings.overwrite else record_in(self.path)
        stored, is_unfinished = earlier.get("fingerprint"), not earlier.get("finished", True)
        self.resumes = is_unfinished and is_same_run(invocation, stored, path)
        """Whether the folder holds this same run, unfinished."""
        self.fingerprint = str(stored) if self.resumes else invocation.fingerprint
        """A resumed run keeps its fingerprint, which its checkpoint and its sweep have too."""
        if self.resumes:
            check_revision(path)
        commits = [*earlier.get("earlier_commits", ()), earlier.get("commit", commit())]
        self._earlier_commits = [other for other in dict.fromkeys(commits) if other != commit()]
        taken = [name for name in (*outputs, RECORD, CONFIG) if (self.path / name).exists()]
        if taken and not (invocation.settings.overwrite or self.resumes):
            what = "part of a run with other settings" if is_unfinished else taken[0]
            raise WakmanError(
                f"{self.path} already holds {what}; choose another out, or add overwrite=true"
            )

    def write(self, name: str, content: str | bytes) -> None:
        write_atomically(self.path / name, content)

    def record(self, finished: bool = True, **facts: Any) -> None:
        run = self.invocation
        facts = {
            "fingerprint": self.fingerprint,
            "revision": REVISION,
            "finished": finished,
        } | facts
        if self._earlier_commits:
            facts["earlier_commits"] = self._earlier_commits
        # An earlier release's config stays, since its keys are those of the fingerprint.
        has_todays_keys = self.fingerprint == run.fingerprint
        # A kill between the two must leave a folder that can be resumed.
        if finished and has_todays_keys:
            self.write(CONFIG, run.as_yaml())
        write_record(self.path, run.verb, run.arguments, **facts)
        if not finished and has_todays_keys:
            self.write(CONFIG, run.as_yaml())


@contextmanager
def run_folder(invocation: Invocation[Output], outputs: Sequence[str]) -> Iterator[RunFolder]:
    """Lock the run's folder, and refuse it if it holds any of `outputs` from another run.

    Enter it before the work starts, so that a folder that will not do is refused at once.
    """
    path = make_folder(invocation.settings.out, invocation.verb)
    with locked(path):
        yield RunFolder(path, invocation, outputs)


@contextmanager
def resumable_folder(invocation: Invocation[Output], outputs: Sequence[str]) -> Iterator[RunFolder]:
    """Open a folder in which the same command resumes a run that ends before its `record`."""
    with run_folder(invocation, outputs) as folder, hint_to_resume(folder.path):
        folder.record(finished=False)
        if folder.resumes:
            print(f"Resuming the run in {folder.path}.", file=sys.stderr)
        yield folder


@contextmanager
def hint_to_resume(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"To resume, run it again with out={folder} and no overwrite=true.", file=sys.stderr)
        raise


def remove_files(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def make_folder(out: str | None, verb: str) -> Path:
    try:
        path = Path(out) if out else _new_folder(verb)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WakmanError(f"cannot make a folder at {error.filename}: {error.strerror}") from None
    if not os.access(path, os.W_OK):
        raise WakmanError(f"cannot write to {path}")
    return path


def find_checkpoint(run: str) -> Path:
    """Return the checkpoint's path, given a training run's folder or the checkpoint itself."""
    path = Path(run) / CHECKPOINT if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise WakmanError(f"{run} is no folder from `wakman train`: it has no {CHECKPOINT}")
    return path


def find_selector(name: str) -> Path:
    """Return the file of a training run, of an export, or of a shipped selector with this name."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.safetensors"))}
    if not Path(name).exists() and re.fullmatch(r"[\w-]+", name):
        if name not in shipped:
            raise unknown("init", name, [*shipped, "or the path of a run or a selector file"])
        return shipped[name]
    return find_checkpoint(name)


def _new_folder(verb: str) -> Path:
    stem = f"{verb}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if path.parent.is_dir():
                continue
            raise
        break
    return path
