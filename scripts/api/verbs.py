"""Offers each verb as a function that takes its keys as keywords."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from wakman.api.runs import Run
from wakman.scripts.dispatch import run_verb, run_with_keywords

Sweep = Mapping[str, Iterable[Any]]


def compare(*, sweep: Sweep | None = None, **settings: Any) -> Run:
    """Run agents on the same traffic. `sweep` gives some keys several values, for a job each."""
    return Run(run_with_keywords("compare", settings, sweep))


def train(*, sweep: Sweep | None = None, **settings: Any) -> Run:
    """Train a selector, or one for each job of a `sweep`."""
    return Run(run_with_keywords("train", settings, sweep))


def analyze(trace: str | PathLike[str], **settings: Any) -> Run:
    """Say what to run on this traffic. The advice is in the record, as `recommended`."""
    return Run(run_with_keywords("analyze", {"trace": trace, **settings}))


def plan(trace: str | PathLike[str], **settings: Any) -> Run:
    """Plan for an SLO. The record has the `answer`, each `capacity` and the `replicas_needed`."""
    return Run(run_with_keywords("plan", {"trace": trace, **settings}))


def calibrate(log: str | PathLike[str], **settings: Any) -> Run:
    """Fit the costs of a step. The run serves as `timing.costs`, and its record has the `error`."""
    return Run(run_with_keywords("calibrate", {"log": log, **settings}))


def bench(**settings: Any) -> Run:
    """Time our code against its peers."""
    return Run(run_with_keywords("bench", settings))


def export(run: str | PathLike[str], **settings: Any) -> Path:
    """Write a training run's selector to a file of its own, and return that."""
    return run_with_keywords("export", {"run": run, **settings})


def report(runs: str | PathLike[str], **settings: Any) -> Path:
    """Write the report on a run, a sweep or a folder of runs. Return its page."""
    return run_with_keywords("report", {"runs": runs, **settings}) / "report.html"


def convert(log: str | PathLike[str], **settings: Any) -> Path:
    """Turn a log of chat requests into a trace, and return that file."""
    return run_with_keywords("convert", {"log": log, **settings})


def fetch(**settings: Any) -> Path:
    """Download the public traces, derive our files from them, and return their folder."""
    return run_with_keywords("fetch", settings)


def check(*files: str | PathLike[str], vllm: bool = True) -> None:
    """Test what these files register, and raise if a check fails."""
    run_verb(
        "check", [*(str(Path(file).absolute()) for file in files), *["--no-vllm"] * (not vllm)]
    )
