"""What made a run: its command, its code and its inputs."""

import hashlib
import json
import platform
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import wakman
from wakman.report.study import FORMAT, FORMAT_VERSION, NEUTRAL_KEYS

_LIBRARIES = ("gymnasium", "hydra-core", "numba", "numpy", "stable_baselines3", "torch", "vllm")
_INPUT_KEYS = ("trace", "init", "agents", "extensions")


def outer_key(word: str) -> str:
    """`cache` for `cache.tokens=1`."""
    return word.lstrip("+").split("=")[0].split(".")[0]


def provenance(verb: str, arguments: Sequence[str]) -> dict[str, Any]:
    words = [word for word in arguments if outer_key(word) not in NEUTRAL_KEYS]
    command = shlex.join(["wakman", verb, *words])
    return {"command": command, "wakman": wakman.__version__, "commit": commit()}


def record_text(verb: str, arguments: Sequence[str], **facts: Any) -> str:
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "verb": verb}
    record |= {**provenance(verb, arguments), "versions": _versions(), **facts}
    return json.dumps(record, indent=2) + "\n"


def fingerprint(config: Mapping[str, Any]) -> str:
    """Equal for two runs that have the same settings, and the same bytes in the files they name."""
    settings = {key: value for key, value in config.items() if key not in NEUTRAL_KEYS}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for path in _inputs(config):
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:  # Whatever reads it will say why it cannot.
            continue
    return digest.hexdigest()[:32]


@cache
def commit() -> str | None:
    """None unless wakman runs from a git checkout. New results do not count as a change to it."""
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


def _inputs(config: Mapping[str, Any]) -> Iterator[Path]:
    for key in _INPUT_KEYS:
        names = config.get(key) or []
        for path in map(Path, [names] if isinstance(names, str) else names):
            pattern = {"trace": "**/*", "init": "checkpoint.*"}.get(key)
            inner = sorted(path.glob(pattern)) if pattern and path.is_dir() else []
            yield from (file for file in [path, *inner] if file.is_file())


@cache
def _versions() -> dict[str, str]:
    installed = {package.name: package.version for package in distributions()}
    versions = {name: installed[name] for name in _LIBRARIES if name in installed}
    return {"python": platform.python_version(), **versions}
