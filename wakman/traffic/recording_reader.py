"""Reads a recording back as a trace."""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wakman.arrays import Floats, Int64s
from wakman.cache.layout import Layout, make_layout
from wakman.cache.size import Shape
from wakman.errors import WakmanError
from wakman.traffic.lines import open_unpacked
from wakman.traffic.recording import CHECKSUM, FORMAT, FORMAT_VERSION, HEAD, Head
from wakman.traffic.trace import MOST_SECONDS, MOST_TOKENS, Trace, extend_chains

_HEADER_BYTES = 65_536
_RESET_SALT = 0x1E3779B97F4A7C15


@dataclass(frozen=True)
class Recording:
    trace: Trace
    """In order of admission. Its requests arrive when the server admitted them, and are held for
    as long as they were there. Hashes from before and after a cache reset differ."""
    waited_seconds: Floats
    """By request: from its arrival at the server to its admission."""
    hit_tokens: Int64s
    """By request: what the server found cached."""
    cache_tokens: int
    """For each group."""
    layout: Layout
    header: dict[str, Any]
    shed: int
    """Requests that the server was too busy to record."""
    cut_short: bool
    """Whether the file ends within a request, which is left out."""


def is_recording(path: Path) -> bool:
    with open_unpacked(path) as stream:
        return FORMAT.encode() in stream.read(64)


def read_recording(path: str | Path) -> Recording:
    with open_unpacked(Path(path)) as stream:
        header = _read_header(path, stream)
        block_size, layout = header["block_size"], _layout(path, header)
        requests, cut_short = _read_requests(path, stream, block_size)
    if not requests:
        raise WakmanError(f"{path} holds no requests: the server had finished none")
    requests.sort(key=lambda request: (request[0].admitted, request[0].number))
    columns: Any = Head._make(map(np.array, zip(*(head for head, _ in requests), strict=True)))
    if np.ptp(columns.admitted) > MOST_SECONDS:
        raise WakmanError(f"{path} spans more than a year")
    hashes = np.frombuffer(b"".join(chain for _, chain in requests), "<i8")
    hashes = hashes ^ np.repeat(columns.resets * _RESET_SALT, columns.hashes)
    full_blocks = (columns.prompt_tokens + columns.output_tokens) // block_size
    trace = Trace(
        columns.admitted - columns.admitted[0],
        columns.prompt_tokens,
        columns.output_tokens,
        extend_chains(hashes >> 2, columns.hashes, full_blocks),
        block_size,
        columns.finished - columns.admitted,
    )
    return Recording(
        trace,
        columns.admitted - columns.arrived,
        columns.hit_tokens,
        Shape(header["pool_blocks"], block_size, layout).cache_tokens,
        layout,
        header,
        int(columns.shed.max()),
        cut_short,
    )


def _read_header(path: str | Path, stream: BinaryIO) -> dict[str, Any]:
    try:
        header = json.loads(stream.readline(_HEADER_BYTES))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise WakmanError(f"{path} is no recording, or its first line is damaged")
    for name in ("format_version", "block_size", "pool_blocks"):
        if type(header.get(name)) is not int or not 0 < header[name] < 2**31:
            raise WakmanError(f"{path}: its header needs a {name} above 0")
        if header["format_version"] > FORMAT_VERSION:
            raise WakmanError(
                f"{path} has format version {header['format_version']}, and this wakman reads up "
                f"to {FORMAT_VERSION}; upgrade wakman"
            )
    return header


def _layout(path: str | Path, header: dict[str, Any]) -> Layout:
    try:
        return make_layout(*(header["layout"][name] for name in Layout._fields))
    except (KeyError, TypeError, ValueError):
        raise WakmanError(f"{path}: its header has no layout that makes sense") from None


def _read_requests(
    path: str | Path, stream: BinaryIO, block_size: int
) -> tuple[list[tuple[Head, bytes]], bool]:
    requests: list[tuple[Head, bytes]] = []
    while packed := stream.read(HEAD.size):
        if len(packed) < HEAD.size:
            return requests, True
        head = Head(*HEAD.unpack(packed))
        if _plausible(head, block_size):
            chain, checksum = stream.read(8 * head.hashes), stream.read(CHECKSUM.size)
            if checksum == CHECKSUM.pack(zlib.crc32(packed + chain)):
                requests.append((head, chain))
                continue
            packed = checksum if len(checksum) == CHECKSUM.size else b""
        # A kill ends a file anywhere, and a power cut can leave zeros in place of its end.
        rest = iter(lambda: stream.read(_HEADER_BYTES), b"")
        if any(packed[-1:]) or any(part.strip(b"\0") for part in rest):
            raise WakmanError(f"{path} is damaged at its request {len(requests) + 1}")
        return requests, True
    return requests, False


def _plausible(head: Head, block_size: int) -> bool:
    tokens = head.prompt_tokens + head.output_tokens
    in_order = -math.inf < head.arrived <= head.admitted <= head.finished < math.inf
    sized = head.prompt_tokens > 0 and head.hashes * block_size <= tokens <= MOST_TOKENS
    return in_order and sized
