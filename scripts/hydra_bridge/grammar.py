"""Reads a command line, and the values and sweeps that it writes in Hydra's override grammar."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from wakman.conf.words import PATHS, Typed, quoted
from wakman.errors import WakmanError, unknown
from wakman.experiments.runs.provenance import outer_key
from wakman.files import expand_home
from wakman.traffic.trace import Trace

MULTIRUN = "--multirun"
HYDRAS_OUT = ("hydra.run.dir", "hydra.sweep.dir")
SWEEPS_OWN = ("out", "overwrite", "workers", "report", "hydra")
"""The outer keys that hold for a whole sweep. They cannot be swept, and no job gets them."""

_MAX_JOBS = 2000
_ARM = re.compile(r"\w+(\([^()]*\))?(\+\w+(\([^()]*\))?)?")


@dataclass(frozen=True)
class Request:
    """What a command line or a Python call asks of a verb, before the defaults are filled in."""

    verb: str
    keys: Mapping[str, Any]
    """Each dotted key or group, with a plain value or with the `Typed` text of one."""
    sweep: Mapping[str, str] | None = None
    """The text of each swept key, or None if no sweep was asked for."""
    config_dir: str | None = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    """The nested fields of objects such as a `Load`. One counts as given if it changes a value."""
    trace: Trace | None = None

    def at(self, point: Mapping[str, Typed]) -> "Request":
        """Return the request of the job that has these values of the swept keys."""
        return replace(self, keys={**self.keys, **point}, sweep=None)


def read_command(verb: str, arguments: Sequence[str]) -> Request:
    keys, config_dir, is_sweep = {}, None, False
    words = iter(arguments)
    for word in words:
        key, equals, value = word.partition("=")
        if key in ("--config-dir", "-cd"):
            config_dir = value if equals else next(words, "")
            if not (folder := Path(expand_home(config_dir))).is_dir():
                raise WakmanError(f"--config-dir: there is no folder at {folder.resolve()}")
        elif word in (MULTIRUN, "-m"):
            is_sweep = True
        elif key.startswith("-"):
            raise unknown("option", key, ["--help", "--cfg", "--config-dir", MULTIRUN])
        elif not equals or not value:
            raise WakmanError(f"expected KEY=VALUE, not {word!r}")
        else:
            keys["out" if key in HYDRAS_OUT else key.lstrip("+")] = Typed(value)
    if not is_sweep:
        return Request(verb, keys, config_dir=config_dir)
    sweep = {key: keys.pop(key) for key, text in list(keys.items()) if _sweeps(key, text)}
    return Request(verb, keys, sweep, config_dir)


def parsed(key: str, text: str) -> Any:
    """Return the plain value that a key's text stands for."""
    if (override := _override(f"{key}={_with_quoted_arms(key, text)}")).is_sweep_override():
        raise WakmanError(f"{key}={text} has several values, and a sweep needs {MULTIRUN}")
    return override.value()


def sweep_words(sweep: Mapping[str, str]) -> list[str]:
    """Return the swept keys as a sweeper takes them."""
    return [
        f"{key}={','.join(map(quoted, _paths(text)))}"
        if key in PATHS
        else f"{key}={_with_quoted_arms(key, text)}"
        for key, text in sweep.items()
    ]


def point_of(words: Sequence[str]) -> dict[str, Typed]:
    """Return the value of each swept key, from the words that a sweeper has chosen for a job."""
    pairs = (word.split("=", 1) for word in words)
    return {key: Typed(parsed(key, text) if key in PATHS else text) for key, text in pairs}


def grid_of(sweep: Mapping[str, str]) -> list[list[str]]:
    """Return the words for each value of each key, or refuse what makes no grid of jobs."""
    grid = []
    for key, word in zip(sweep, sweep_words(sweep), strict=True):
        try:
            override = _override(word)
            each = override.sweep_string_iterator() if override.is_sweep_override() else None
            values = [sweep[key]] if each is None else list(islice(each, _MAX_JOBS + 1))
        except (HydraException, AssertionError, TypeError):
            raise WakmanError(
                f"cannot sweep {word}; write a,b or range(0,3), or add hydra/sweeper=optuna"
            ) from None
        if not 0 < len(values) == len(set(values)):
            raise WakmanError(f"{word} must sweep one value or more, each once")
        grid.append([f"{key}={value}" for value in values])
    if prod(map(len, grid)) > _MAX_JOBS:
        raise WakmanError(f"a sweep can have {_MAX_JOBS:,} jobs at most")
    return grid


def _sweeps(key: str, text: str) -> bool:
    if outer_key(key) in SWEEPS_OWN:
        return False
    if key in PATHS:
        return len(_paths(text)) > 1
    try:
        return _override(*sweep_words({key: text})).is_sweep_override()
    except HydraException:
        raise WakmanError(f"cannot sweep {key}={text}; write a,b or range(0,3)") from None


def _paths(text: str) -> list[str]:
    # pathlib would raise for a list that is too long to be a name.
    return [text] if os.path.exists(text) else text.split(",")  # noqa: PTH110


def _override(word: str) -> Override:
    return OverridesParser.create().parse_overrides([word])[0]


def _with_quoted_arms(key: str, text: str) -> str:
    """Quote each arm that has parameters, which the grammar would take for a function's call."""
    if key not in ("agents", "arms") or "'" in text or '"' in text:
        return text
    is_listed = text.startswith("[")
    return _ARM.sub(
        lambda m: f"'{m[0]}'" if "(" in m[0] and (is_listed or "+" in m[0]) else m[0], text
    )
