"""Writes a server's traffic to a recording, which docs/formats.md describes."""

import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wakman.cache.events import Events
from wakman.cache.layout import PlannedLayout, fields_of
from wakman.cache.size import Shape
from wakman.errors import WakmanError
from wakman.files import expand_home
from wakman.traffic.recording.rekey import Rekeyer
from wakman.traffic.recording.schema import (
    CHECKSUM,
    FIELDS,
    FORMAT,
    FORMAT_VERSION,
    GROUPS,
    RequestSchema,
)
from wakman.traffic.recording.tenants import NO_TENANT

_SCHEMA = RequestSchema(FIELDS)
_HEAD = _SCHEMA.head()
_MAX_COUNT = 2**32 - 1
_MAX_PRIORITY = 2**63 - 1  # A client may send any integer.


class StepLimits(NamedTuple):
    """These are the limits of a scheduler's step, or None where they are not known."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class Timeline(NamedTuple):
    """A timeline holds the facts of a request that its last event does not tell."""

    arrived: float
    admitted: float
    hit_tokens: int
    resets: int
    first_token: float
    """This is NaN if it never sampled one."""
    preemptions: int
    priority: int
    aborted: bool
    tenant: int = NO_TENANT


class Recorder:
    """A recorder writes a new file, and stops for good at `max_bytes` or when a write fails."""

    def __init__(
        self,
        path: Path,
        engine: int,
        shape: Shape,
        max_bytes: int,
        secret: str | None,
        now: float,
        step_limits: StepLimits,
    ) -> None:
        self._rekey, self._origin, self._max_bytes = Rekeyer(secret), now, max_bytes
        self._rekey(np.zeros(1, np.int64))  # This compiles the kernel now.
        self.path, self._file = _create(Path(expand_home(path)), engine)
        self.stopped = ""
        """This is the reason for which the recorder stopped, or empty."""
        self._bytes = self._requests = 0
        header = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "started": datetime.now(UTC).isoformat(),
            "engine": engine,
            "block_size": shape.block_size,
            "pool_blocks": shape.capacity,
            "layout": fields_of(shape.layout),
            # An older reader would take the groups for plain windows.
            **({"needs": [GROUPS]} if isinstance(shape.layout, PlannedLayout) else {}),
            "key_id": self._rekey.key_id,
            **{name: limit for name, limit in step_limits._asdict().items() if limit},
            **_SCHEMA.described(),
        }
        self._append(json.dumps(header).encode() + b"\n")

    def write(self, ends: Events, timelines: Sequence[Timeline], shed: int) -> None:
        """Add finished requests. `shed` counts those left out so far."""
        hashes = self._rekey(ends.hashes).astype("<i8", copy=False)
        fields = ends.records[["request", "time", "prompt_tokens", "generated_tokens"]].tolist()
        entries, room = [], self._max_bytes - self._bytes
        for index, timeline in enumerate(timelines):
            number, finished, prompt_tokens, output_tokens = fields[index]
            chain = hashes[ends.offsets[index] : ends.offsets[index + 1]]
            head = _HEAD.pack(
                number,
                *(time - self._origin for time in (timeline.arrived, timeline.admitted, finished)),
                *(prompt_tokens, output_tokens, timeline.hit_tokens),
                *(timeline.resets, min(shed, _MAX_COUNT), len(chain)),
                timeline.first_token - self._origin,
                timeline.preemptions,
                max(-_MAX_PRIORITY, min(timeline.priority, _MAX_PRIORITY)),
                timeline.aborted,
                timeline.tenant,
            )
            entry = head + chain.tobytes()
            room -= len(entry) + CHECKSUM.size
            if room < 0:
                break
            entries.append(entry + CHECKSUM.pack(zlib.crc32(entry)))
        if self._append(b"".join(entries)):
            self._requests += len(entries)
        if room < 0:
            self.close(f"it reached its limit of {self._max_bytes / 2**20:g} MiB")

    def close(self, reason: str) -> None:
        if not self.stopped:
            self.stopped = reason
            with suppress(OSError):
                os.close(self._file)

    def report(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "requests": self._requests,
            "bytes": self._bytes,
            "stopped": self.stopped,
        }

    def _append(self, data: bytes) -> bool:
        try:
            while data and not self.stopped:
                written = os.write(self._file, data)
                self._bytes += written
                data = data[written:]
        except OSError as error:
            self.close(str(error.strerror))
        return not self.stopped


def check_destination(path: Path) -> None:
    if os.access(path, os.F_OK) and not path.is_file():
        raise WakmanError(f"cannot record to {path}: name a file, not a folder or a device")
    folder = next(folder for folder in path.absolute().parents if os.access(folder, os.F_OK))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise WakmanError(f"cannot record to {path}: {folder} is no folder that we can write to")


def _create(path: Path, engine: int) -> tuple[Path, int]:
    check_destination(path)
    stem = f"{path.stem}.engine{engine}" if engine else path.stem
    for start in count(1):
        name = path.with_name(f"{stem}{f'.{start}' if start > 1 else ''}{path.suffix}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                return name, os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise WakmanError(f"cannot record to {name}: {error.strerror}") from None
    raise AssertionError
