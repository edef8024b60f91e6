"""Reads Mooncake JSON Lines: `timestamp` in ms, `input_length`, `output_length` and `hash_ids`."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from wakman.errors import WakmanError, require_positive
from wakman.traffic.chains import LoggedRequest, build_trace
from wakman.traffic.lines import numbered_lines
from wakman.traffic.trace import MOST_SECONDS, MOST_TOKENS, Trace

_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_BLOCK_SIZES = [2**power for power in range(17)]


def read_mooncake(
    path: str | Path, block_size: int | None = None, replies: str = "intact"
) -> Trace:
    """Without `block_size`, take the power of two that the lengths and the ids agree on."""
    if block_size is not None:
        require_positive("block_size", block_size)
    requests = {}
    for number, line in numbered_lines(Path(path)):
        try:
            requests[number] = _parse(line)
        except WakmanError as error:
            raise WakmanError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise WakmanError(f"{path} holds no requests")

    first, last = (pick(requests, key=lambda line: requests[line].seconds) for pick in (min, max))
    if requests[last].seconds - requests[first].seconds > MOST_SECONDS:
        raise WakmanError(
            f"{path}, line {last}: its timestamp is more than a year after that of line {first}; "
            "timestamps must be in milliseconds"
        )

    block_size = block_size or _infer_block_size(path, list(requests.values()))
    for number, request in requests.items():
        if not _fits(request, block_size):
            raise WakmanError(
                f"{path}, line {number}: {len(request.ids)} hash_ids do not make "
                f"{request.prompt_tokens} tokens in blocks of {block_size}; "
                "mend the line, or set block_size"
            )
    return build_trace(requests.values(), block_size, replies)


def _parse(line: str) -> LoggedRequest:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise WakmanError(f"expected one JSON object a line, with {', '.join(_FIELDS)}")
    row = {name.strip().lower(): value for name, value in row.items()}
    if missing := [name for name in _FIELDS if name not in row]:
        raise WakmanError(f"no {', '.join(missing)}; a request needs {', '.join(_FIELDS)}")
    ids = row["hash_ids"]
    if isinstance(ids, list) and float in map(type, ids):
        ids = [int(id_) if _is_exact_integer(id_) else id_ for id_ in ids]
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise WakmanError("hash_ids must be a list of integers or strings")
    return LoggedRequest(
        _number(row, "timestamp") / 1000,
        _length(row, "input_length", least=1),
        _length(row, "output_length", least=0),
        list(map(str, ids)),
    )


def _is_exact_integer(value: Any) -> bool:
    """A larger float has lost digits, so that different ids could read as one."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _number(row: dict[str, Any], name: str) -> float:
    try:
        value = math.nan if isinstance(row[name], bool) else float(row[name])
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise WakmanError(f"{name} must be a number, not {json.dumps(row[name])[:40]}")
    return value


def _length(row: dict[str, Any], name: str, least: int) -> int:
    value = _number(row, name)
    if not value.is_integer() or not least <= value <= MOST_TOKENS:
        raise WakmanError(
            f"{name} must be a whole number from {least} to {MOST_TOKENS:,}, not {value:g}"
        )
    return int(value)


def _fits(request: LoggedRequest, block_size: int) -> bool:
    """A partial last block may have an id or not."""
    return abs(len(request.ids) * block_size - request.prompt_tokens) < block_size


def _infer_block_size(path: str | Path, requests: list[LoggedRequest]) -> int:
    # A vote, so that one broken line is named as such and does not hide the size.
    votes = Counter(size for request in requests for size in _BLOCK_SIZES if _fits(request, size))
    most = max(votes.values(), default=0)
    sizes = sorted(size for size, count in votes.items() if count == most)
    if 2 * most < len(requests):
        raise WakmanError(f"{path}: no power of two fits the hash_ids as a block; set block_size")
    if len(sizes) > 1:  # Mooncake's own rule decides: a partial block has an id.
        sizes = [
            size
            for size in sizes
            if all(len(request.ids) * size >= request.prompt_tokens for request in requests)
        ] or sizes
    if len(sizes) > 1:
        raise WakmanError(
            f"{path}: blocks of {sizes[0]} and of {sizes[1]} tokens fit alike; set block_size"
        )
    return sizes[0]
