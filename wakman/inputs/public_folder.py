"""Fills a folder with the public traces, and keeps what is already there."""

import gzip
import os
import zlib
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from wakman.errors import WakmanError
from wakman.experiments.runs.new_file import new_file
from wakman.inputs.download import download
from wakman.traffic.public.catalog import PublicFile, session_source
from wakman.traffic.public.derived import session_name
from wakman.traffic.public.sessions import SessionRequest, parse_json, parse_session

SOURCES = "weka/source"
"""The conversations are kept here, so that a second run goes on where the first stopped."""


class PublicFolder:
    """Every path comes from the catalog, and none from what was downloaded."""

    def __init__(
        self, path: Path, host: str, overwrite: bool, on_download: Callable[[int], object]
    ) -> None:
        self._path, self._host, self._overwrite = path, host.rstrip("/"), overwrite
        self._on_download = on_download
        self._downloaded: set[int] = set()

    def provide(self, file: PublicFile) -> bool:
        """Make the file if need be, and tell whether it has the published content."""
        path = self._path / file.name
        if os.access(path, os.F_OK):
            is_right = _matches(path, file)
            if is_right or not self._overwrite:
                return is_right
        if isinstance(file.source, str):
            content = self._copy(file.source)
        else:
            content = gzip.compress(file.source(self._session), 6, mtime=0)
        _write(path, content)
        return _matches(path, file)

    def _copy(self, source: str) -> bytes:
        url, content = self._download(source)
        if source.endswith(".json"):
            parse_session(content, url)
        elif source.endswith(".jsonl"):
            for number, line in enumerate(content.splitlines() or [b""], 1):
                parse_json(line, f"line {number} of {url}")
        return content

    def _session(self, number: int) -> list[SessionRequest]:
        name = f"{session_name(number)}.json"
        path = self._path / SOURCES / name
        if number in self._downloaded or (os.access(path, os.F_OK) and not self._overwrite):
            try:
                return parse_session(_read(path), str(path))
            except WakmanError as error:
                raise WakmanError(f"{error}; delete it to fetch it again") from None
        url, content = self._download(session_source(number))
        session = parse_session(content, url)
        _write(path, content)
        self._downloaded.add(number)
        return session

    def _download(self, source: str) -> tuple[str, bytes]:
        url = f"{self._host}/{source}"
        content = download(url)
        self._on_download(len(content))
        return url, content


def _matches(path: Path, file: PublicFile) -> bool:
    content = _read(path)
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error):
        return False
    return file.sha256 in (None, sha256(content).hexdigest())


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from None


def _write(path: Path, content: bytes) -> None:
    with new_file(path, overwrite=True) as partial:
        partial.write_bytes(content)
