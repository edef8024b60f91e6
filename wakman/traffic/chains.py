"""Builds a trace from a log that has prompt hashes only."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, offsets_of
from wakman.traffic.trace import Trace, check_replies, extend_chains


class LoggedRequest(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    ids: Sequence[Hashable]
    """One for each full block of the prompt. Any beyond those are ignored."""


def build_trace(requests: Iterable[LoggedRequest], block_size: int, replies: str) -> Trace:
    """Sort by time, keeping the order of ties, and give every distinct prefix a number.

    A log does not say whether a reply came back as generated. With `intact`, a reply is credited to
    the first prompt that goes on from its request's last block, if that is long enough to hold it.
    """
    check_replies(replies)
    ordered = sorted(requests, key=lambda request: request.seconds)
    numbers: dict[tuple[int, Hashable], int] = {}
    extended = {NONE}
    ended_by: dict[int, int] = {}
    continuations = []
    prompts: list[int] = []
    for index, request in enumerate(ordered):
        prefix = NONE
        for block_id in request.ids[: request.prompt_tokens // block_size]:
            if prefix not in extended:
                extended.add(prefix)
                if prefix in ended_by:
                    continuations.append((ended_by.pop(prefix), index))
            prefix = numbers.setdefault((prefix, block_id), len(numbers))
            prompts.append(prefix)
        ended_by[prefix] = index

    arrival = np.array([request.seconds - ordered[0].seconds for request in ordered])
    prompt_tokens = np.array([request.prompt_tokens for request in ordered], np.int64)
    output_tokens = np.array([request.output_tokens for request in ordered], np.int64)
    totals = prompt_tokens + output_tokens
    counts = totals // block_size
    hashes = extend_chains(np.array(prompts, np.int64), prompt_tokens // block_size, counts)
    offsets = offsets_of(counts)
    for earlier, later in continuations if replies == "intact" else ():
        if prompt_tokens[later] >= totals[earlier]:
            returned = hashes[offsets[later] : offsets[later] + counts[earlier]]
            hashes[offsets[earlier] : offsets[earlier + 1]] = returned
    return Trace(arrival, prompt_tokens, output_tokens, hashes, block_size)
