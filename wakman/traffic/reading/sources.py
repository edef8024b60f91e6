"""Finds the files of a trace and opens them, however they were packed and encoded."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from wakman.errors import WakmanError
from wakman.traffic.reading import limits

_NO_TRAFFIC = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e|notice)(\.\w+)?|.*\.md|thumbs\.db|desktop\.ini", re.IGNORECASE
)
_OTHER_KINDS = {
    rb"PK\x03\x04": "a zip file or a workbook",
    rb"\x28\xb5\x2f\xfd": "packed with zstd",
    rb"\xfd7zXZ": "packed with xz",
    rb"BZh9": "packed with bzip2",
    rb"PAR1": "a Parquet file",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive",
}
_START_BYTES = 512


def find_files(path: Path, findings: list[str]) -> list[Path]:
    """Return the file itself, or the files in a folder and below it, in natural order."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's own raises where it may not look.)
        return [path]
    files, others = [], []
    for folder, folders, names in os.walk(path, onerror=_refuse):
        for name in [*folders, *names]:
            entry = Path(folder, name)
            if _NO_TRAFFIC.fullmatch(name) or (name in folders and entry.is_symlink()):
                others.append(name)
            elif name not in folders:
                files.append(entry)
        folders[:] = [name for name in folders if not _NO_TRAFFIC.fullmatch(name)]
    if others:
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        findings.append(f"Not read, as no traffic: {', '.join(sorted(others)[:5])}{more}")
    if not files:
        raise WakmanError(f"{path} is a folder with no file to read")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda run: run[0].zfill(20), str(file)))


@contextmanager
def open_unpacked(path: Path) -> Iterator[Any]:
    """Open the file's bytes, unpacked if it is gzipped."""
    try:
        if path.exists() and not path.is_file():  # A pipe could not be read a second time.
            raise WakmanError(f"cannot read {path}: it is no plain file")
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            _check_size(path, path.stat().st_size)
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(io.BufferedReader(_Unpacked(path, stream), 2**16))
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise WakmanError(f"{path} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open the file as text in UTF-8, UTF-16 or UTF-32, which may be gzipped.

    Bytes that are not UTF-8, as in a Windows code page, become distinct surrogates.
    """
    try:
        with open_unpacked(path) as stream:
            start = stream.peek(_START_BYTES)[:_START_BYTES]
            for magic, kind in _OTHER_KINDS.items():
                if re.match(magic, start):
                    raise WakmanError(f"{path} is {kind}; save it as JSON Lines or CSV")
            with io.TextIOWrapper(stream, json.detect_encoding(start), "surrogateescape") as text:
                yield text
    except UnicodeError as error:
        raise WakmanError(f"{path} is not text in UTF-8 or UTF-16, or is cut short") from error


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path, packed: BinaryIO) -> None:
        self._path, self._packed, self._bytes = path, packed, 0
        self._stream = gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._bytes += count
        check_unpacked(self._path, self._bytes, self._packed.tell(), "unpack it first")
        return count


def check_unpacked(path: Path, size: int, packed_size: int, advice: str) -> None:
    """Refuse a file that has unpacked to more bytes than the limits allow."""
    _check_size(path, size)
    if size > max(limits.FREELY_UNPACKED_BYTES, limits.MAX_EXPANSION * packed_size):
        raise WakmanError(
            f"{path} unpacks to over {limits.MAX_EXPANSION} times its size, which is the limit; "
            f"if it is sound, {advice}"
        )


def _check_size(path: Path, size: int) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise WakmanError(f"{path} is over the limit of {limits.MAX_FILE_BYTES >> 30} GiB")


def _refuse(error: OSError) -> None:
    raise WakmanError(f"cannot read {error.filename}: {error.strerror}")
