"""Runs a sweep's jobs, and shows their progress.

Each job is a process of its own, so that no crash takes another with it.
"""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import NamedTuple

from tqdm import tqdm

from wakman.display.plain_text import printable
from wakman.experiments.comparison import SHARED_RUNS, SHARED_RUNS_VARIABLE
from wakman.experiments.runs.locks import locked
from wakman.experiments.runs.record import record_in
from wakman.scripts.hydra_bridge.composition import Composition
from wakman.scripts.hydra_bridge.plugins import launch

LOG = "log.txt"

_TAIL_BYTES = 2000
_BAR = "{percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


class Task(NamedTuple):
    """A job's command, in a form that a launcher can send to another machine."""

    folder: Path
    arguments: list[str]
    fingerprint: str

    def is_finished(self) -> bool:
        record = record_in(self.folder)
        return record.get("fingerprint") == self.fingerprint and record["finished"]


def run_jobs(
    tasks: Sequence[Task], composition: Composition, folder: Path, workers: int | None
) -> list[int]:
    """Run the tasks on the launcher that `composition` chose, and return their exit statuses."""
    if not tasks:
        return []
    ended = Event()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_show_progress, tasks, ended)
        try:
            return launch(_run_task, tasks, composition.hydra, folder / ".launcher", workers)
        finally:
            ended.set()


def last_log_line(folder: Path) -> str:
    return printable("".join(_tail(folder).strip().splitlines()[-1:]))


def _run_task(task: Task) -> int:
    task.folder.mkdir(exist_ok=True)
    with locked(task.folder, wait=True):  # A job of a sweep that was killed may still be running.
        if task.is_finished():
            return 0
    with (task.folder / LOG).open("a") as log:
        command = [sys.executable, "-P", "-m", "wakman.scripts.main", *task.arguments]
        env = os.environ | {SHARED_RUNS_VARIABLE: str(task.folder.parent / SHARED_RUNS)}
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        if status < 0:
            log.write(f"\nkilled by signal {-status}\n")
    return status


def _show_progress(tasks: Sequence[Task], ended: Event) -> None:
    """Draw one bar for all jobs. A running job counts for as far as its own bar has come."""
    shares = [0.0] * len(tasks)
    with tqdm(total=len(tasks), bar_format=_BAR, smoothing=0, leave=False) as bar:
        while not ended.wait(1):
            for index, task in enumerate(tasks):
                if shares[index] < 1:
                    percents = re.findall(r"(\d+)%\|", _tail(task.folder))
                    share = min(int(percents[-1]), 99) / 100 if percents else 0
                    shares[index] = 1 if task.is_finished() else max(share, shares[index])
            if sum(shares) > bar.n:
                bar.set_postfix_str(f"{shares.count(1)} of {len(tasks)} jobs", refresh=False)
                bar.update(sum(shares) - bar.n)


def _tail(folder: Path) -> str:
    with suppress(OSError), (folder / LOG).open("rb") as log:
        log.seek(max(log.seek(0, 2) - _TAIL_BYTES, 0))
        return log.read().decode(errors="replace")
    return ""
