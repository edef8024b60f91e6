"""Writes files whole or not at all."""

import os
from pathlib import Path

from wakman.errors import WakmanError


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WakmanError(f"cannot write {path}: {error.strerror}") from error


def expand_home(path: str | Path) -> str:
    """Expand `~` as a shell does: an unknown `~name` stays as it is, where pathlib would raise."""
    return os.path.expanduser(path)  # noqa: PTH111
