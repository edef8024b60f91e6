"""Keeps two commands from writing to one place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wakman.errors import WakmanError

_LOCK = ".lock"


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold the folder's lock. Check what the folder holds only once you have it."""
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise WakmanError(f"another wakman is still writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()
