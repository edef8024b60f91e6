"""Reads one of the Claude Code conversations that kv-cache-tester publishes."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from wakman.errors import WakmanError, one_line

BLOCK_SIZE = 512
_SOURCE_BLOCK_SIZE = 64
_MERGED = BLOCK_SIZE // _SOURCE_BLOCK_SIZE
_LARGEST = 2**53


class SessionRequest(NamedTuple):
    seconds: float
    """The time since the start of the conversation, for subagents too."""
    pause: float
    prompt_tokens: int
    output_tokens: int
    ids: list[int]
    """One id for each whole block of `BLOCK_SIZE` tokens, local to the conversation."""
    is_main: bool


def parse_session(content: bytes, origin: str) -> list[SessionRequest]:
    """Return the requests in the file's order. `origin` names the file in an error."""
    session = parse_json(content, origin)
    try:
        if session["block_size"] != _SOURCE_BLOCK_SIZE:
            raise ValueError(f"its block_size is not {_SOURCE_BLOCK_SIZE}")
        return list(_requests(session["requests"], 0.0, is_main=True))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise WakmanError(f"{origin} is not a conversation: {cause}") from None


def parse_json(content: bytes, origin: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise WakmanError(f"{origin} is not JSON: {one_line(error)}") from None


def _requests(entries: Any, start: float, is_main: bool) -> Iterator[SessionRequest]:
    for entry in entries:
        seconds = start + _number(entry["t"], "t")
        if entry.get("type") == "subagent":
            yield from _requests(entry["requests"], seconds, is_main=False)
            continue
        pause = _number(entry.get("think_time") or 0, "think_time")
        prompt, output = (_count(entry[name], name) for name in ("in", "out"))
        # Ids are chained, so the last of eight stands for all eight.
        ids = [_count(each, "an id") for each in entry["hash_ids"][_MERGED - 1 :: _MERGED]]
        yield SessionRequest(seconds, pause, prompt, output, ids, is_main)


def _number(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not abs(value) < _LARGEST:
        raise ValueError(f"{name} is {value!r}, and must be a number")
    return value


def _count(value: Any, name: str) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{name} is {value!r}, and must be a whole number of 0 or more")
    return value
