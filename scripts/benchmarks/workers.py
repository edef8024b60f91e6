"""A sweep on two cores against the same on one, from the command's start to its end."""

import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

from wakman.errors import WakmanError
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of

SWEEP = ("workload=paper20", "agents=[lru,arc,return_time]", "seeds=[0],[1],[2],[3]")
_JOBS = 4


def race(rounds: int) -> Race:
    _time(1, "workload.mixes=30-30-40", "workload.seconds=60", "seeds=[0]")
    runners = [partial(_time, workers) for workers in (2, 1)]
    two, one = 60 * _JOBS / in_turn(runners, rounds, warm_up=False)
    return Race(two, one, "jobs a minute", f"wakman compare --multirun {' '.join(SWEEP)}")


def _time(workers: int, *changes: str) -> float:
    command = [sys.executable, "-P", "-m", "wakman.scripts.main", "compare", "--multirun"]
    with TemporaryDirectory() as folder:
        command += [*SWEEP, *changes, f"workers={workers}", "report=false", f"out={folder}"]
        return seconds_of(_run, command)


def _run(command: list[str]) -> None:
    sweep = subprocess.run(command, capture_output=True, text=True, check=False)
    if sweep.returncode:
        raise WakmanError(f"the sweep failed: {sweep.stderr.strip()[-300:]}")
