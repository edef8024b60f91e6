"""Reads the lines of a text file, however it was packed and encoded."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from wakman.errors import WakmanError


@contextmanager
def open_unpacked(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise WakmanError(f"{path} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from error


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield every line that is not blank, with its number from 1."""
    try:
        with open_unpacked(path) as stream:
            wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig") as text:
                for number, line in enumerate(text, 1):
                    if line.strip():
                        yield number, line
    except UnicodeError as error:
        raise WakmanError(f"{path} is not text in UTF-8 or UTF-16") from error
