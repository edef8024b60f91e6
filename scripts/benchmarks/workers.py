"""A sweep on two cores against the same on one, from the command's start to its end."""

import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

from wakman.errors import WakmanError
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of

SWEEP = ("workload=paper20", "agents=[lru,arc,return_time]")
SEEDS = 4
"""Each is a job."""


def race(rounds: int) -> Race:
    _time(1, "workload.seconds=60", "seeds=[0]")  # So that nothing is left to compile.
    seeds = "seeds=" + ",".join(f"[{seed}]" for seed in range(SEEDS))
    runners = [partial(_time, workers, seeds) for workers in (2, 1)]
    two, one = 60 * SEEDS / in_turn(runners, rounds, warm_up=False)
    return Race(two, one, "jobs a minute", f"wakman compare --multirun {' '.join(SWEEP)} {seeds}")


def _time(workers: int, *more: str) -> float:
    command = [sys.executable, "-P", "-m", "wakman.scripts.main", "compare", "--multirun"]
    with TemporaryDirectory() as folder:
        command += [*SWEEP, *more, f"workers={workers}", "report=false", f"out={folder}"]
        return seconds_of(_run, command)


def _run(command: list[str]) -> None:
    sweep = subprocess.run(command, capture_output=True, text=True, check=False)
    if sweep.returncode:
        raise WakmanError(f"the sweep failed: {sweep.stderr.strip()[-300:]}")
