"""Builds a trace from a log that has ids for its blocks."""

from typing import NamedTuple

import numpy as np

from wakman.arrays import HASH_FACTOR, NONE, Floats, Int64s, Records, offsets_of
from wakman.cache.ragged import copy_runs
from wakman.errors import WakmanError
from wakman.jit import jitable, kernel
from wakman.traffic.reading import limits
from wakman.traffic.trace import Trace, check_replies

_EXTENDED = -2
_BRANCH = np.dtype([("parent", np.int64), ("id", np.int64)])
"""A branch of new blocks is known by the block before it, and by its first block's id."""


class Prompts(NamedTuple):
    """Logged requests as columns. A request has an id in `ids` for each of its full blocks."""

    prompt_tokens: Int64s
    output_tokens: Int64s
    starts: Int64s
    ids: Int64s

    def take(self, rows: Int64s) -> "Prompts":
        lengths = self.prompt_tokens[rows], self.output_tokens[rows]
        return Prompts(*lengths, self.starts[rows], self.ids)


def chain_prompts(arrival: Floats, prompts: Prompts, block_size: int, replies: str) -> Trace:
    """Give every distinct prefix a hash, whether the ids were chained or not.

    A log does not say whether a reply came back as generated. With `intact`, a reply is credited to
    the first prompt that goes on from its request's last block, if that is long enough to hold it.
    Hashes count up as they first appear, in a prompt or a reply, so none depends on a later row.
    """
    check_replies(replies)
    totals = prompts.prompt_tokens + prompts.output_tokens
    offsets = offsets_of(totals // block_size)
    check_blocks(int(offsets[-1]))
    hashes = np.arange(offsets[-1], dtype=np.int64)
    counts = prompts.prompt_tokens // block_size
    forks = np.full(1 << (2 * len(counts)).bit_length(), NONE)
    _link_prefixes(
        prompts.ids, prompts.starts, counts, offsets, forks, np.empty(len(counts), _BRANCH), hashes
    )
    trace = Trace(arrival, prompts.prompt_tokens, prompts.output_tokens, hashes, block_size)
    if replies == "intact":
        earlier, later = continuations(trace)
        holds_it = prompts.prompt_tokens[later] >= totals[earlier]
        earlier, later = earlier[holds_it], later[holds_it]
        counts = totals[earlier] // block_size
        copy_runs(trace.hashes, offsets[later], counts, trace.hashes, offsets[earlier])
    _number_as_they_appear(trace.hashes)
    return trace


def chain_with_replies(arrival: Floats, prompts: Prompts, block_size: int) -> Trace:
    """Give every distinct prefix a hash, where the ids go on through the replies."""
    inputs, outputs = prompts.prompt_tokens, prompts.output_tokens
    whole = prompts._replace(prompt_tokens=inputs + outputs, output_tokens=np.zeros_like(outputs))
    hashes = chain_prompts(arrival, whole, block_size, "rewritten").hashes
    return Trace(arrival, inputs, outputs, hashes, block_size)


def check_blocks(count: int) -> None:
    if count > limits.MAX_BLOCKS:
        raise WakmanError(f"the trace is over the limit of {limits.MAX_BLOCKS:,} blocks")


def continuations(trace: Trace) -> tuple[Int64s, Int64s]:
    """Pair each request with the first later one that goes on from its last block, if any does."""
    slots = 1 << (2 * len(trace)).bit_length()
    ends, enders, later = np.full(slots, NONE), np.full(slots, NONE), np.full(len(trace), NONE)
    counts = trace.prompt_tokens // trace.block_size
    _find_continuations(trace.hashes, trace.offsets, counts, ends, enders, later)
    earlier = np.flatnonzero(later != NONE)
    return earlier, later[earlier]


@kernel
def _link_prefixes(
    ids: Int64s,
    starts: Int64s,
    counts: Int64s,
    offsets: Int64s,
    forks: Int64s,
    branches: Records,
    out: Int64s,
) -> None:
    """Give each block of a prompt the place in `out` at which a prompt first had its prefix.

    The prompts make a tree, in which each request owns the branch of blocks that it was the first
    to have. `forks` is a hash table of the owners, by where their branches begin.
    """
    for request in range(len(counts)):
        owner, parent = NONE, NONE
        for position in range(counts[request]):
            id_ = ids[starts[request] + position]
            if owner == NONE or position >= counts[owner] or ids[starts[owner] + position] != id_:
                slot = _home(forks, parent * HASH_FACTOR + id_)
                while forks[slot] != NONE and (
                    branches[forks[slot]]["parent"] != parent or branches[forks[slot]]["id"] != id_
                ):
                    slot = (slot + 1) & (len(forks) - 1)
                if forks[slot] == NONE:
                    forks[slot] = request
                    branches[request]["parent"], branches[request]["id"] = parent, id_
                owner = forks[slot]
            parent = offsets[owner] + position
            out[offsets[request] + position] = parent


@kernel
def _number_as_they_appear(blocks: Int64s) -> None:
    """Turn places into hashes that count up from 0, since a pool finds consecutive keys faster.

    Each block holds the place of the first block with its content. That place is ahead only for a
    reply that was credited to a later prompt, and no block before that reply has the same content.
    """
    unused = 0
    for place in range(len(blocks)):
        first = blocks[place]
        if first < place:
            blocks[place] = blocks[first]
        else:
            blocks[first] = place  # A later prompt will find the reply here.
            blocks[place] = unused
            unused += 1


@jitable
def _home(table: Int64s, key: int) -> int:
    """Return the slot of a hash table at which the search for a key begins."""
    return ((key ^ key >> 32) * HASH_FACTOR >> 32) & (len(table) - 1)


@kernel
def _find_continuations(
    hashes: Int64s, offsets: Int64s, counts: Int64s, ends: Int64s, enders: Int64s, later: Int64s
) -> None:
    """Fill `later` with each request's continuation.

    `ends` is a hash table of the prompts' last blocks, and `enders` has their latest requests.
    """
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


@jitable
def _slot(keys: Int64s, key: int) -> int:
    slot = _home(keys, key)
    while keys[slot] != NONE and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot
