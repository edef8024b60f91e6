"""Names, makes and deletes the files of an engine's recordings."""

import fcntl
import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from wakman.errors import WakmanError
from wakman.traffic.recording.schema import FORMAT, PART

_PART_START = re.compile(rf'{{"format": "{FORMAT}", "format_version": \d+, "{PART}": '.encode())


def check_destination(path: Path) -> None:
    if os.access(path, os.F_OK) and not path.is_file():
        raise WakmanError(f"cannot record to {path}: name a file, not a folder or a device")
    folder = next(folder for folder in path.absolute().parents if os.access(folder, os.F_OK))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise WakmanError(f"cannot record to {path}: {folder} is no folder that we can write to")


class Destination:
    """An engine's files: `NAME.rec`, `NAME.2.rec` and so on, or for engine 1 `NAME.engine1.rec`."""

    def __init__(self, path: Path, engine: int) -> None:
        check_destination(path)
        self._path, self._stem = path, f"{path.stem}.engine{engine}" if engine else path.stem

    def create(self, first: int = 1) -> tuple[Path, int]:
        """Create the first unused file from this number on, readable by its owner alone."""
        for number in count(first):
            mark = f".{number}" * (number > 1)
            name = self._path.with_name(f"{self._stem}{mark}{self._path.suffix}")
            try:
                name.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    return name, os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            except OSError as error:
                raise WakmanError(f"cannot record to {name}: {error.strerror}") from None
        raise AssertionError

    def create_part(self, others_bytes: int) -> tuple[Path, int]:
        """Create the next part, after deleting the oldest until the rest fit `others_bytes`."""
        files = self._numbered()
        sizes = {file: size for _, file in files if (size := _size_if_ended_part(file))}
        excess = sum(sizes.values()) - others_bytes
        for file, size in sizes.items():
            if excess > 0:
                excess -= size
                file.unlink(missing_ok=True)
        name, descriptor = self.create(files[-1][0] + 1 if files else 1)
        _lock(descriptor, fcntl.LOCK_EX)
        return name, descriptor

    def end_part(self, descriptor: int) -> None:
        _lock(descriptor, fcntl.LOCK_UN)

    def _numbered(self) -> list[tuple[int, Path]]:
        pattern = rf"{re.escape(self._stem)}(?:\.([0-9]+))?{re.escape(self._path.suffix)}"
        found = ((re.fullmatch(pattern, file.name), file) for file in self._path.parent.glob("*"))
        return sorted((int(match[1] or 1), file) for match, file in found if match)


def _lock(descriptor: int, operation: int) -> bool:
    """Lock or unlock a part, so that another server which rotates here cannot delete it."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:  # Some file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def _size_if_ended_part(file: Path) -> int:
    """Return the size of a finished part, and 0 for any other file, which must not be deleted."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                if _PART_START.match(stream.read(100)) and _lock(stream.fileno(), fcntl.LOCK_SH):
                    return file.stat().st_size
    return 0
