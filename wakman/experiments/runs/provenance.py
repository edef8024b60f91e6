"""Says what made a run: its command, its code and its libraries."""

import platform
import re
import shlex
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import wakman
from wakman.experiments.runs.fingerprint import NEUTRAL_KEYS

_LIBRARIES = ("gymnasium", "hydra-core", "numba", "numpy", "stable_baselines3", "torch", "vllm")


def outer_key(word: str) -> str:
    """Return the first part of a word's key, such as `cache` for `cache.tokens=1`."""
    return re.split(r"[=./]", word.lstrip("+"))[0]


def provenance(verb: str, arguments: Sequence[str]) -> dict[str, Any]:
    words = [word for word in arguments if outer_key(word) not in NEUTRAL_KEYS or "=" not in word]
    command = shlex.join(["wakman", verb, *words])
    return {"command": command, "wakman": wakman.__version__, "commit": commit()}


@cache
def commit() -> str | None:
    """Return the checkout's commit, or None outside one. New results do not make it dirty."""
    checkout = Path(wakman.__file__).parent.parent
    if not (checkout / ".git").exists():
        return None

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=checkout, text=True).strip()

    try:
        status = ("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        return git("rev-parse", "HEAD") + ("-dirty" if git(*status, "--", ".", ":!results") else "")
    except (OSError, subprocess.CalledProcessError):
        return None


@cache
def library_versions() -> dict[str, str]:
    installed = {package.name: package.version for package in distributions()}
    versions = {name: installed[name] for name in _LIBRARIES if name in installed}
    return {"python": platform.python_version(), **versions}
