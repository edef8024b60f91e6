"""The folder that a run writes to, and its record of how it was run."""

import json
import os
import platform
import shlex
import subprocess
import time
from collections.abc import Sequence
from importlib.metadata import distributions
from itertools import count
from pathlib import Path
from typing import Any

import wakman
from wakman.errors import WakmanError
from wakman.files import write_atomically
from wakman.scripts.invocation import Invocation

FORMAT = "wakman-run"
FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.safetensors"

_RECORD, _CONFIG = "run.json", "config.yaml"
_LIBRARIES = ("numba", "numpy", "stable_baselines3", "torch", "vllm")


class RunFolder:
    """Make one before the work starts, so that a folder that will not do is refused at once."""

    def __init__(self, invocation: Invocation, outputs: Sequence[str]) -> None:
        self._invocation = invocation
        self._origin = provenance(invocation)
        settings = invocation.settings
        try:
            self.path = Path(settings.out) if settings.out else _new_folder(invocation.verb)
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise WakmanError(
                f"cannot make a folder at {error.filename}: {error.strerror}"
            ) from None
        if not os.access(self.path, os.W_OK):
            raise WakmanError(f"cannot write to {self.path}")
        taken = [name for name in (*outputs, _RECORD, _CONFIG) if (self.path / name).exists()]
        if taken and not settings.overwrite:
            raise WakmanError(
                f"{self.path} already holds {taken[0]}; choose another out, or add overwrite=true"
            )

    def write(self, name: str, content: str) -> None:
        write_atomically(self.path / name, content)

    def record(self, **facts: Any) -> None:
        installed = {package.name: package.version for package in distributions()}
        versions = {name: installed[name] for name in _LIBRARIES if name in installed}
        record = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "verb": self._invocation.verb,
            **self._origin,
            "versions": {"python": platform.python_version(), **versions},
            **facts,
        }
        self.write(_CONFIG, self._invocation.as_yaml())
        self.write(_RECORD, json.dumps(record, indent=2) + "\n")


def provenance(invocation: Invocation) -> dict[str, Any]:
    words = [word for word in invocation.arguments if not word.startswith(("out=", "overwrite="))]
    command = shlex.join(["wakman", invocation.verb, *words])
    return {"command": command, "wakman": wakman.__version__, "commit": _commit()}


def find_checkpoint(run: str) -> Path:
    """`run` is a training run's folder, or the checkpoint in it."""
    path = Path(run) / CHECKPOINT if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise WakmanError(f"{run} is no folder from `wakman train`: it has no {CHECKPOINT}")
    return path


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


def _commit() -> str | None:
    """None unless wakman runs from a git checkout."""
    checkout = Path(wakman.__file__).parent.parent
    if not (checkout / ".git").exists():
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(describe, cwd=checkout, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
