"""Writes a server's traffic to a recording, which docs/formats.md describes."""

import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wakman.cache.events import Events
from wakman.cache.layout import PlannedLayout, fields_of
from wakman.cache.size import Shape
from wakman.errors import WakmanError
from wakman.files import expand_home
from wakman.traffic.recording.destination import Destination
from wakman.traffic.recording.rekey import Rekeyer
from wakman.traffic.recording.schema import (
    CHECKSUM,
    FIELDS,
    FORMAT,
    FORMAT_VERSION,
    GROUPS,
    PART,
    RequestSchema,
)
from wakman.traffic.recording.tenants import NO_TENANT

_SCHEMA = RequestSchema(FIELDS)
_HEAD = _SCHEMA.head()
_PARTS = 8  # A rotating recording has at least this many, so that a rotation deletes little.
_MAX_COUNT = 2**32 - 1
_MAX_PRIORITY = 2**63 - 1  # A client may send any integer.


class StepLimits(NamedTuple):
    """The limits of a scheduler's step, or None where they are not known."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class Timeline(NamedTuple):
    """The facts of a request that its last event does not have."""

    arrived: float
    admitted: float
    hit_tokens: int
    resets: int
    first_token: float
    """The time of the first token, or NaN if the request never sampled one."""
    preemptions: int
    priority: int
    aborted: bool
    tenant: int = NO_TENANT


class Recorder:
    """Writes a new recording, and stops for good at `max_bytes` or when a write fails.

    With `total_bytes` the recorder rotates instead, and deletes the oldest parts to make room.
    """

    def __init__(
        self,
        path: Path,
        engine: int,
        shape: Shape,
        max_bytes: int,
        secret: str | None,
        now: float,
        step_limits: StepLimits,
        total_bytes: int | None = None,
        scheduling_policy: str | None = None,
    ) -> None:
        self._rekey, self._origin, self._total_bytes = Rekeyer(secret), now, total_bytes
        self._max_bytes = min(max_bytes, total_bytes // _PARTS) if total_bytes else max_bytes
        self._rekey(np.zeros(1, np.int64))  # Compile the kernel before any request waits for it.
        self._destination = Destination(Path(expand_home(path)), engine)
        self.stopped = ""
        """The reason why the recorder stopped, or empty while it runs."""
        self._bytes = self._requests = self._parts = 0
        self._header = {
            "started": datetime.now(UTC).isoformat(),
            "engine": engine,
            "block_size": shape.block_size,
            "pool_blocks": shape.capacity,
            "layout": fields_of(shape.layout),
            # An older reader would take the groups for plain windows.
            **({"needs": [GROUPS]} if isinstance(shape.layout, PlannedLayout) else {}),
            "key_id": self._rekey.key_id,
            **{name: limit for name, limit in step_limits._asdict().items() if limit},
            **({"scheduling_policy": scheduling_policy} if scheduling_policy else {}),
            **_SCHEMA.described(),
        }
        self._begin()

    def write(self, ends: Events, timelines: Sequence[Timeline], shed: int) -> None:
        """Add finished requests. `shed` counts those left out so far."""
        hashes = self._rekey(ends.hashes).astype("<i8", copy=False)
        fields = ends.records[["request", "time", "prompt_tokens", "generated_tokens"]].tolist()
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
            self._add(entry + CHECKSUM.pack(zlib.crc32(entry)))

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

    def _begin(self, needed: int = 0) -> None:
        """Start a file, with room for an entry of this size."""
        self._parts += 1
        part = {PART: self._parts} if self._total_bytes else {}
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, **part, **self._header}
        line = json.dumps(header).encode() + b"\n"
        if not self._total_bytes:
            self.path, self._file = self._destination.create()
        elif (others := self._total_bytes - max(self._max_bytes, len(line) + needed)) < 0:
            raise WakmanError(f"a total of {self._total_bytes:,} bytes is too small to record in")
        else:
            self.path, self._file = self._destination.create_part(others)
        self._bytes = 0
        self._append(line)

    def _add(self, entry: bytes) -> None:
        if not self.stopped and self._bytes + len(entry) > self._max_bytes:
            if self._total_bytes:
                self._destination.end_part(full := self._file)
                self._begin(len(entry))
                os.close(full)
            else:
                self.close(f"it reached its limit of {self._max_bytes / 2**20:g} MiB")
        self._requests += self._append(entry)

    def _append(self, data: bytes) -> bool:
        try:
            while data and not self.stopped:
                written = os.write(self._file, data)
                self._bytes += written
                data = data[written:]
        except OSError as error:
            self.close(str(error.strerror))
        return not self.stopped
