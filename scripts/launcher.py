"""Hands a sweep's jobs to a Hydra launcher, and shows their progress.

Each job is a process of its own, so that no crash takes another with it.
"""

import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from hydra import compose, initialize_config_module
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from joblib import cpu_count
from omegaconf import open_dict
from tqdm import tqdm

from wakman.errors import WakmanError, one_line
from wakman.report.plain_text import printable
from wakman.scripts.invocation import Invocation, quoted_for_hydra
from wakman.scripts.run_folder import locked, record_in

LOG = "log.txt"

_QUIET = ("hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null")
_TAIL_BYTES = 2000
_BAR = "{percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


class Task(NamedTuple):
    folder: Path
    arguments: list[str]
    fingerprint: str

    def is_finished(self) -> bool:
        record = record_in(self.folder)
        return record.get("fingerprint") == self.fingerprint and record["finished"]


def launch(
    tasks: Sequence[Task], invocation: Invocation, folder: Path, workers: int | None
) -> list[int]:
    """Return each job's exit status. The launcher is the one that `invocation` chose."""
    if not tasks:
        return []
    scratch = quoted_for_hydra(str(folder / ".launcher"))
    with initialize_config_module("wakman.conf", version_base="1.3"):
        overrides = [*_QUIET, f"hydra.sweep.dir={scratch}"]
        config = compose(None, overrides, return_hydra_config=True)
        with open_dict(config):
            config.hydra.launcher = invocation.launcher
        if config.hydra.launcher.get("n_jobs") == -1:
            config.hydra.launcher.n_jobs = min(workers or cpu_count(), len(tasks))
        if "batch_size" in config.hydra.launcher:
            config.hydra.launcher.batch_size = 1
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(GlobalHydra.instance().config_loader(), Callbacks()),
            task_function=partial(_run_task, list(tasks)),
            config=config,
        )
        ended = Event()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_show_progress, tasks, ended)
            try:
                returns = launcher.launch([[f"+task={index}"] for index in range(len(tasks))], 0)
                return [job.return_value for job in returns]
            except Exception as error:  # joblib and submitit each raise kinds of their own.
                cause = one_line(error)
                raise WakmanError(
                    f"the launcher failed; finished jobs are kept: {cause}"
                ) from error
            finally:
                ended.set()


def last_words(folder: Path) -> str:
    return printable("".join(_tail(folder).strip().splitlines()[-1:]))


def _run_task(tasks: Sequence[Task], config: Any) -> int:
    task = tasks[config.task]
    task.folder.mkdir(exist_ok=True)
    with locked(task.folder, wait=True):  # A job of a sweep that was killed may still be running.
        if task.is_finished():
            return 0
    with (task.folder / LOG).open("a") as log:
        command = [sys.executable, "-P", "-m", "wakman.scripts.main", *task.arguments]
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if status < 0:
            log.write(f"\nkilled by signal {-status}\n")
    return status


def _show_progress(tasks: Sequence[Task], ended: Event) -> None:
    """A running job counts for as far as the bar in its log has come."""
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
