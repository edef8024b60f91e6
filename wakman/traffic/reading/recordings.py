"""Reads a recording back as a trace."""

import json
import math
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wakman.arrays import Bools, Floats, Int64s, offsets_of
from wakman.cache.layout import Layout, make_layout
from wakman.cache.ragged import copy_runs
from wakman.cache.size import Shape, replayed_block_size
from wakman.errors import WakmanError
from wakman.traffic.reading import limits
from wakman.traffic.reading.fields import shown
from wakman.traffic.reading.sources import open_unpacked
from wakman.traffic.recording.recorder import StepLimits
from wakman.traffic.recording.schema import (
    CHECKSUM,
    FORMAT,
    FORMAT_VERSION,
    GROUPS,
    HASHES,
    PART,
    TYPES,
    RequestSchema,
    schema_of,
)
from wakman.traffic.recording.tenants import NO_TENANT, tenant_name
from wakman.traffic.trace import Trace
from wakman.versions import check_version

_HEADER_BYTES = 65_536
_RESET_SALT = 0x1E3779B97F4A7C15


@dataclass(frozen=True)
class Recording:
    trace: Trace
    """The trace's requests arrive when the server admitted them, and are held for as long as
    they were there. Hashes from before and after a cache reset differ."""
    waited_seconds: Floats
    """Each request waited this long between its arrival at the server and its admission."""
    hit_tokens: Int64s
    """The server found this much of each request cached."""
    cache_tokens: int
    """Each cache group has a pool of this size."""
    layout: Layout
    header: dict[str, Any]
    shed: int
    """The server was too busy to record this many requests."""
    cut_short: bool
    """Whether the file ends within a request, which is left out."""
    first_admitted: float
    """The trace's time 0 is this many seconds after the header's `started`."""
    first_token_seconds: Floats
    """Each request's first token came this long after its arrival at the server, or NaN."""
    preemptions: Int64s
    """Like the next three fields, the preemptions are 0 in a recording that does not tell them."""
    priorities: Int64s
    aborted: Bools
    tenants: Int64s
    step_limits: StepLimits


def is_recording(path: Path) -> bool:
    with open_unpacked(path) as stream:
        return FORMAT.encode() in stream.read(64)


def files_by_recording(files: Sequence[Path]) -> list[dict[int, Path]]:
    """Return each recording's files, by part and in order. One that did not rotate has part 0."""
    found: dict[object, dict[int, Path]] = {}
    for file in files:
        with open_unpacked(file) as stream:
            header = _read_header(file, stream)
        part = header.pop(PART, 0)
        parts = found.setdefault(json.dumps(header) if part else file, {})
        if parts.setdefault(part, file) != file:
            raise WakmanError(f"{parts[part]} and {file} are the same part of one recording")
    return [dict(sorted(parts.items())) for parts in found.values()]


def read_recording(
    path: str | Path, allow_empty: bool = False, later_parts: Sequence[Path] = ()
) -> Recording:
    packed_heads, chains = bytearray(), array("q")
    for file in (Path(path), *later_parts):
        with open_unpacked(file) as stream:
            header = _read_header(file, stream)
            block_size, layout = header["block_size"], _layout(file, header)
            schema, step_limits = _schema(file, header), _step_limits(file, header)
            cut_short = _read_requests(file, stream, schema, block_size, packed_heads, chains)
    heads = np.frombuffer(packed_heads, [(n, f"<{TYPES[t]}") for n, t in schema.fields.items()])
    if not (len(heads) or allow_empty):
        raise WakmanError(f"{path} holds no requests: the server had finished none")
    order = np.lexsort((heads["number"], heads["admitted"]))
    starts, heads = offsets_of(heads["blocks"])[order], heads[order]
    first_admitted = float(heads["admitted"][0]) if len(heads) else 0.0
    if np.any(heads["finished"] > first_admitted + limits.MAX_SECONDS):
        raise WakmanError(f"{path} spans more than a year")
    offsets = offsets_of((heads["prompt_tokens"] + heads["output_tokens"]) // block_size)
    # A block that was never computed gets a hash of its own, which no other recording has either.
    own = zlib.crc32(packed_heads) << 28
    hashes = np.arange(own, own + offsets[-1], dtype=np.int64)
    copy_runs(np.asarray(chains), starts, heads["blocks"].astype(np.int64), hashes, offsets)
    hashes &= 2**62 - 1  # It leaves room above for longer replies.

    def optional(name: str, default: float) -> np.ndarray:
        return heads[name] if name in schema.fields else np.full(len(heads), default)

    waited, priorities = heads["admitted"] - heads["arrived"], optional("priority", 0)
    tenants = optional("tenant", NO_TENANT).astype(np.int64)
    trace = Trace(
        heads["admitted"] - first_admitted,
        heads["prompt_tokens"],
        heads["output_tokens"],
        hashes,
        block_size,
        heads["finished"] - heads["admitted"],
        waited_seconds=waited,
        # Clients may send priorities to a server that ignores them.
        priorities=priorities if header.get("scheduling_policy") == "priority" else None,
        tenants=tenants if tenants.any() else None,
        tenant_names={each: tenant_name(each) for each in np.unique(tenants).tolist()},
    )
    return Recording(
        trace,
        waited,
        heads["hit_tokens"].astype(np.int64),
        Shape(header["pool_blocks"], block_size, layout).cache_tokens,
        layout,
        header,
        int(heads["shed"].max(initial=0)),
        cut_short,
        first_admitted,
        optional("first_token", np.nan) - heads["arrived"],
        optional("preemptions", 0).astype(np.int64),
        priorities.astype(np.int64),
        optional("aborted", 0).astype(bool),
        tenants,
        step_limits,
    )


def _read_header(path: str | Path, stream: BinaryIO) -> dict[str, Any]:
    try:
        header = json.loads(stream.readline(_HEADER_BYTES))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise WakmanError(f"{path} is no recording, or its first line is damaged")
    check_version(header.get("format_version"), FORMAT_VERSION, path)
    for name in ("block_size", "pool_blocks"):
        if not _is_size(header.get(name)):
            raise WakmanError(f"{path}: its header needs a {name} above 0")
    if not _is_size(header.get(PART, 1)):
        raise WakmanError(f"{path}: its header needs a {PART} above 0, or none")
    return header


def _layout(path: str | Path, header: dict[str, Any]) -> Layout:
    try:
        given = header["layout"]
        layout = make_layout(
            **{name: given[name] for name in Layout._fields}, groups=given.get(GROUPS)
        )
        if replayed_block_size(layout, header["block_size"]) != header["block_size"]:
            raise ValueError
        return layout
    except (KeyError, TypeError, ValueError, OverflowError):
        raise WakmanError(f"{path}: its header has no layout that makes sense") from None


def _schema(path: str | Path, header: dict[str, Any]) -> RequestSchema:
    if (needs := header.get("needs")) and needs != [GROUPS]:
        raise WakmanError(f"{path} needs a reader that knows {shown(needs)}; upgrade wakman")
    schema = schema_of(header)
    if schema is None:
        raise WakmanError(f"{path}: its header has no fields and arrays that make sense")
    return schema


def _step_limits(path: str | Path, header: dict[str, Any]) -> StepLimits:
    for name in StepLimits._fields:
        if name in header and not _is_size(header[name]):
            raise WakmanError(f"{path}: its header needs a {name} above 0, or none")
    return StepLimits(*map(header.get, StepLimits._fields))


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


def _read_requests(
    path: Path,
    stream: BinaryIO,
    schema: RequestSchema,
    block_size: int,
    heads: bytearray,
    chains: "array[int]",
) -> bool:
    """Add the requests' heads and their hashes to those. Return whether the file is cut short."""
    earlier_bytes, blocks = len(heads), len(chains)
    packing, place = schema.head(), schema.arrays.index(HASHES)
    arrays = [(each.length, np.dtype(each.type).itemsize) for each in schema.arrays]
    while packed := stream.read(packing.size):
        if len(packed) < packing.size:
            return True
        head = dict(zip(schema.fields, packing.unpack(packed), strict=True))
        number = (len(heads) - earlier_bytes) // packing.size + 1
        tokens = head["prompt_tokens"] + head["output_tokens"]
        if _plausible(head, block_size) and all(head[n] <= limits.MAX_IDS for n, _ in arrays):
            contents = [stream.read(head[length] * size) for length, size in arrays]
            chain, checksum = contents[place], stream.read(CHECKSUM.size)
            if checksum == CHECKSUM.pack(zlib.crc32(b"".join([packed, *contents]))):
                blocks += tokens // block_size
                if blocks > limits.MAX_BLOCKS or len(heads) >= limits.MAX_REQUESTS * packing.size:
                    raise WakmanError(f"{path} is over the limits of a trace at request {number}")
                if head["resets"]:
                    salt = np.uint64(head["resets"] * _RESET_SALT % 2**64)
                    chain = (np.frombuffer(chain, "<u8") ^ salt).tobytes()
                heads += packed
                chains.frombytes(chain)
                continue
            packed = checksum if len(checksum) == CHECKSUM.size else b""
        # A kill ends a file anywhere, and a power cut can leave zeros in place of its end.
        rest = iter(lambda: stream.read(_HEADER_BYTES), b"")
        if any(packed[-1:]) or any(part.strip(b"\0") for part in rest):
            raise WakmanError(f"{path} is damaged at its request {number}")
        return True
    return False


def _plausible(head: dict[str, Any], block_size: int) -> bool:
    tokens = head["prompt_tokens"] + head["output_tokens"]
    in_order = -math.inf < head["arrived"] <= head["admitted"] <= head["finished"] < math.inf
    sized = head["prompt_tokens"] > 0 and head["blocks"] * block_size <= tokens <= limits.MAX_TOKENS
    return bool(in_order and sized)
