"""Turns keywords into the command line's words, and runs a verb on them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString

from wakman.api.runs import Run
from wakman.errors import WakmanError
from wakman.policies import Arm
from wakman.scripts.invocation import GROUPS, PATHS
from wakman.scripts.main import run_verb

Sweep = Mapping[str, Iterable[Any]]

_PLAIN = re.compile(r"(?!(?:null|true|false|inf|nan)$)[a-z][\w./-]*", re.ASCII | re.IGNORECASE)


def compare(*, sweep: Sweep | None = None, **settings: Any) -> Run:
    """Run agents on the same traffic. `sweep` gives some keys several values, for a job each."""
    return Run(_run("compare", settings, sweep))


def train(*, sweep: Sweep | None = None, **settings: Any) -> Run:
    """Train a selector, or one for each job of a `sweep`."""
    return Run(_run("train", settings, sweep))


def analyze(trace: str | PathLike[str], **settings: Any) -> Run:
    """Say what to run on this traffic. The advice is in the record, as `recommended`."""
    return Run(_run("analyze", {"trace": trace, **settings}))


def bench(**settings: Any) -> Run:
    """Time our code against its peers."""
    return Run(_run("bench", settings))


def export(run: str | PathLike[str], **settings: Any) -> Path:
    """Write a training run's selector to a file of its own, and return that."""
    return _run("export", {"run": run, **settings})


def report(runs: str | PathLike[str], **settings: Any) -> Path:
    """Write the report on a run, a sweep or a folder of runs. Return its page."""
    return _run("report", {"runs": runs, **settings}) / "report.html"


def convert(log: str | PathLike[str], **settings: Any) -> Path:
    """Turn a log of chat requests into a trace, and return that file."""
    return _run("convert", {"log": log, **settings})


def check(*files: str | PathLike[str], vllm: bool = True) -> None:
    """Test what these files register, and raise if a check fails."""
    run_verb(
        "check", [*(str(Path(file).absolute()) for file in files), *["--no-vllm"] * (not vllm)]
    )


def _run(verb: str, settings: Mapping[str, Any], sweep: Sweep | None = None) -> Path:
    words = [f"{key}={_word(key, value)}" for key, value in _flattened(settings)]
    for key, values in _flattened(sweep or {}):
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise WakmanError(f"the sweep must give {key} a list of values, not {values!r}")
        words.append(f"{key}={','.join(_word(key, value) for value in values)}")
    written = run_verb(verb, ["--multirun"] * bool(sweep) + words)
    assert written is not None
    return written


def _flattened(settings: Mapping[str, Any], outer: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{outer}{key}.")
        else:
            yield f"{outer}{key}", value


def _word(key: str, value: Any) -> str:
    is_text = isinstance(value, str | PathLike)
    return os.fspath(value) if is_text and key in (*PATHS, *GROUPS) else _literal(value)


def _literal(value: Any) -> str:
    """In Hydra's grammar, where text stays text."""
    if isinstance(value, Arm):
        value = {"policy": value.policy, **value.parameters} if value.parameters else value.policy
    if value is None or isinstance(value, Real | np.bool_):
        return "null" if value is None else str(value).lower()
    if isinstance(value, str | PathLike):
        text = os.fspath(value)
        quoted = QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()
        return text if _PLAIN.fullmatch(text) else quoted
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Iterable):
        return f"[{','.join(map(_literal, value))}]"
    raise WakmanError(f"a setting must be a number, text, a path or a list of those, not {value!r}")
