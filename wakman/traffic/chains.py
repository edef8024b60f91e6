"""Builds a trace from a log that has prompt hashes only."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import uint64

from wakman.arrays import NONE, Floats, Int64s, offsets_of
from wakman.errors import WakmanError
from wakman.jit import kernel, portable
from wakman.runs import copy_runs
from wakman.traffic import limits
from wakman.traffic.fields import parse_id
from wakman.traffic.rekey import Words
from wakman.traffic.trace import Trace, check_replies

_FIRST_REPLY_HASH = 2**61  # Those of prompts are below it.
_EXTENDED = -2


class LoggedRequest(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    ids: Sequence[int | str]
    """One for each full block of the prompt. Any beyond those are ignored."""


class Prompts(NamedTuple):
    """Logged requests as columns. Each has an id for every full block, from its start in `ids`."""

    prompt_tokens: Int64s
    output_tokens: Int64s
    starts: Int64s
    ids: Int64s

    def take(self, rows: Int64s) -> "Prompts":
        lengths = self.prompt_tokens[rows], self.output_tokens[rows]
        return Prompts(*lengths, self.starts[rows], self.ids)


def build_trace(requests: Iterable[LoggedRequest], block_size: int, replies: str) -> Trace:
    """Sort by time, keeping the order of ties."""
    ordered = sorted(requests, key=lambda request: request.seconds)
    if any(len(request.ids) < request.prompt_tokens // block_size for request in ordered):
        raise WakmanError("a request needs an id for each full block of its prompt")
    prompts = Prompts(
        np.array([request.prompt_tokens for request in ordered], np.int64),
        np.array([request.output_tokens for request in ordered], np.int64),
        offsets_of(np.array([len(request.ids) for request in ordered]))[:-1],
        np.array([parse_id(id_) for request in ordered for id_ in request.ids], np.int64),
    )
    arrival = np.array([request.seconds - ordered[0].seconds for request in ordered])
    return chain_prompts(arrival, prompts, block_size, replies)


def chain_prompts(arrival: Floats, prompts: Prompts, block_size: int, replies: str) -> Trace:
    """Give every distinct prefix a hash, whether the ids were chained or not.

    A log does not say whether a reply came back as generated. With `intact`, a reply is credited to
    the first prompt that goes on from its request's last block, if that is long enough to hold it.
    """
    check_replies(replies)
    totals = prompts.prompt_tokens + prompts.output_tokens
    offsets = offsets_of(totals // block_size)
    check_blocks(int(offsets[-1]))
    hashes = np.arange(_FIRST_REPLY_HASH, _FIRST_REPLY_HASH + offsets[-1], dtype=np.int64)
    counts = prompts.prompt_tokens // block_size
    _chain(prompts.ids.view(uint64), prompts.starts, counts, offsets, hashes.view(uint64))
    trace = Trace(arrival, prompts.prompt_tokens, prompts.output_tokens, hashes, block_size)
    if replies == "intact":
        earlier, later = continuations(trace)
        holds_it = prompts.prompt_tokens[later] >= totals[earlier]
        earlier, later = earlier[holds_it], later[holds_it]
        counts = totals[earlier] // block_size
        copy_runs(trace.hashes, offsets[later], counts, trace.hashes, offsets[earlier])
    return trace


def check_blocks(count: int) -> None:
    if count > limits.MOST_BLOCKS:
        raise WakmanError(f"the trace is over the limit of {limits.MOST_BLOCKS:,} blocks")


def continuations(trace: Trace) -> tuple[Int64s, Int64s]:
    """Pairs of requests, of which the later is the first to go on from the earlier's last block."""
    slots = 1 << (2 * len(trace)).bit_length()
    ends, enders, later = np.full(slots, NONE), np.full(slots, NONE), np.full(len(trace), NONE)
    counts = trace.prompt_tokens // trace.block_size
    _find_continuations(trace.hashes, trace.offsets, counts, ends, enders, later)
    earlier = np.flatnonzero(later != NONE)
    return earlier, later[earlier]


@kernel
def _chain(ids: Words, starts: Int64s, counts: Int64s, offsets: Int64s, out: Words) -> None:
    for request in range(len(counts)):
        prefix = uint64(0)
        for position in range(counts[request]):
            prefix = _scramble(prefix ^ _scramble(ids[starts[request] + position]))
            out[offsets[request] + position] = prefix >> uint64(3)


@portable
def _scramble(word: uint64) -> uint64:
    """A step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    word += uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> uint64(27))) * uint64(0x94D049BB133111EB)
    return word ^ (word >> uint64(31))


@kernel
def _find_continuations(
    hashes: Int64s, offsets: Int64s, counts: Int64s, ends: Int64s, enders: Int64s, later: Int64s
) -> None:
    """`ends` is a hash table of the prompts' last blocks, and `enders` has their last requests."""
    for request in range(len(counts)):
        if counts[request]:
            last = hashes[offsets[request] + counts[request] - 1]
            ends[_slot(ends, last)] = last
    for request in range(len(counts)):
        for position in range(counts[request]):
            slot = _slot(ends, hashes[offsets[request] + position])
            if ends[slot] == NONE or enders[slot] == _EXTENDED:
                continue
            if position == counts[request] - 1:
                enders[slot] = request
                continue
            if enders[slot] != NONE:
                later[enders[slot]] = request
            enders[slot] = _EXTENDED


@portable
def _slot(keys: Int64s, key: int) -> int:
    slot = key & (len(keys) - 1)
    while keys[slot] != NONE and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot
