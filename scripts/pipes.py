"""Lets a command finish its work after the reader of its output has gone, as `head` does."""

import sys
from io import BufferedWriter, FileIO, TextIOWrapper
from typing import Any, TextIO


def outlast_readers() -> None:
    """Make the process's stdout and stderr drop what they can no longer deliver."""
    if sys.stdout and sys.stdout is sys.__stdout__:
        sys.stdout = _forgiving(sys.stdout)
    if sys.stderr and sys.stderr is sys.__stderr__:
        sys.stderr = _forgiving(sys.stderr)


class _ForgivingFile(FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except ConnectionError:
            return len(data)


def _forgiving(stream: Any) -> TextIO:
    stream.flush()
    file = BufferedWriter(_ForgivingFile(stream.fileno(), "w", closefd=False))
    by_line = stream.line_buffering or stream.write_through
    return TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=by_line)
