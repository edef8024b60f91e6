"""Writes a verb's single output file whole, and never over another's unless asked to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wakman.errors import WakmanError


def already_exists(path: Path) -> WakmanError:
    return WakmanError(f"{path} exists; choose another out, or add overwrite=true")


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch path to write to, which becomes `path` if the block ends with no error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            partial = Path(folder, path.name)
            yield partial
            if not overwrite:
                _claim(path)
            partial.replace(path)
    except OSError as error:
        raise WakmanError(f"cannot write {path}: {error.strerror}") from None


def _claim(path: Path) -> None:
    """Create the file exclusively, so that of two commands that race for it just one goes on."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise already_exists(path) from None
