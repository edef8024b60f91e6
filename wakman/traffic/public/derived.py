"""Derives our traces from the Claude Code conversations.

The published results rest on these files, so every byte counts, down to the spaces in the JSON.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from typing import Any

from wakman.traffic.public.sessions import BLOCK_SIZE, SessionRequest

SessionReader = Callable[[int], list[SessionRequest]]
"""A function that returns the requests of the source file with a given number."""

_MAX_CONTEXT, _MAX_OUTPUT = 131_072, 8192
_START_GAP_SECONDS, _MAX_PAUSE_SECONDS = 30, 60
_KNOWN_TO_FIT = (255, 186)
"""The blocks and reply tokens of a request that the published trace keeps, although its partial
block might take it past the context."""


def session_name(number: int) -> str:
    return f"trace_{number:04}"


def timed_trace(read: SessionReader, numbers: Iterable[int], count: int) -> bytes:
    """Merge the first `count` conversations that fit the context, subagents and all, by time."""
    fitting = islice(filter(_fits, map(read, numbers)), count)
    arrivals = [
        (round((place * _START_GAP_SECONDS + request.seconds) * 1000), place, request)
        for place, session in enumerate(fitting)
        for request in session
    ]
    arrivals.sort(key=lambda arrival: arrival[0])
    known: dict[tuple[int, int], int] = {}
    rows = (
        {
            "timestamp": milliseconds,
            "input_length": len(request.ids) * BLOCK_SIZE,
            "output_length": request.output_tokens,
            "hash_ids": _global_ids(known, place, request),
        }
        for milliseconds, place, request in arrivals
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def turn_trace(read: SessionReader, numbers: Iterable[int]) -> bytes:
    """List each main agent's turns, with their pauses, until a prompt outgrows the context."""
    known: dict[tuple[int, int], int] = {}
    rows = (row for number in numbers for row in _turns(known, number, read(number)))
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()


def _fits(session: list[SessionRequest]) -> bool:
    return bool(session) and all(
        request.prompt_tokens + request.output_tokens <= _MAX_CONTEXT
        or (len(request.ids), request.output_tokens) == _KNOWN_TO_FIT
        for request in session
    )


def _turns(
    known: dict[tuple[int, int], int], number: int, session: list[SessionRequest]
) -> Iterator[dict[str, Any]]:
    main = (request for request in session if request.is_main)
    for turn, request in enumerate(takewhile(lambda r: r.prompt_tokens <= _MAX_CONTEXT, main)):
        row: dict[str, Any] = {"session_id": session_name(number)}
        if turn:
            row["delay"] = round(min(max(request.pause, 0), _MAX_PAUSE_SECONDS) * 1000)
        else:
            row["timestamp"] = (number - 1) * _START_GAP_SECONDS * 1000
        row["input_length"] = request.prompt_tokens
        row["output_length"] = min(max(request.output_tokens, 1), _MAX_OUTPUT)
        row["hash_ids"] = _global_ids(known, number, request)
        yield row


def _global_ids(
    known: dict[tuple[int, int], int], owner: int, request: SessionRequest
) -> list[int]:
    """Number ids as they first appear. Two conversations use the same id for different text."""
    return [known.setdefault((owner, each), len(known)) for each in request.ids]
