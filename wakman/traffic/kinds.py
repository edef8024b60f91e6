"""Classifies each request as single-turn, multi-turn or agentic, for reports and not for policies.

Unless a log states its conversations, they are inferred. A request continues the last request that
used its deepest known block, if it is longer, repeats nearly all of that prompt, and few other
prompts branch there. A request on its own is single-turn. A conversation is agentic if many of its
pauses are too short for a person, and otherwise multi-turn.
"""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Floats, Int64s
from wakman.jit import jitable, kernel
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns, turns_of

SINGLE, MULTI, AGENTIC = range(3)

QUICK_SECONDS, QUICK_SHARE = 15.0, 0.3
_MAX_BRANCHES, _MAX_ENDINGS = 3, 16  # Beyond these, a block belongs to a shared prompt.
_REWRITTEN_TOKENS, _REWRITTEN_SHARE = 64, 0.1  # A template may change a prompt's end.


class Kinds(NamedTuple):
    """The classification of a trace, with an item for each request."""

    kinds: Int64s
    """The request's kind, as an index into `KINDS`."""
    return_seconds: Floats
    """The time since the request's deepest known block was last in a prompt, or NaN with none."""


def kinds_of(trace: Trace, timing: Timing | None = None) -> Kinds:
    """Classify each request by the conversations that its log states, or else by inferred ones."""
    inferred = infer_kinds(trace, timing)
    return inferred if trace.turns is None else inferred._replace(kinds=_classified(trace.turns))


def infer_kinds(trace: Trace, timing: Timing | None = None) -> Kinds:
    """Classify each request. `timing` tells how much of a gap between turns the reply took."""
    before, continues = find_predecessors(trace)
    gaps = trace.arrival - trace.arrival[before]
    prefill_seconds, seconds_per_token = (timing or Timing()).pace(trace)
    pauses = gaps - prefill_seconds - (seconds_per_token * trace.output_tokens)[before]
    turns = turns_of(np.where(continues, before, NONE), pauses)
    return Kinds(_classified(turns), np.where(before != NONE, gaps, np.nan))


def _classified(turns: Turns) -> Int64s:
    firsts, is_later = turns.first_turns(), turns.previous != NONE

    def in_conversation(counted: Bools) -> Int64s:
        return np.bincount(firsts[counted], minlength=len(firsts))[firsts]

    later_turns = in_conversation(is_later)
    quick_turns = in_conversation(is_later & (turns.pause < QUICK_SECONDS))
    is_quick = quick_turns >= QUICK_SHARE * later_turns
    return np.where(later_turns == 0, SINGLE, np.where(is_quick, AGENTIC, MULTI))


def find_predecessors(trace: Trace) -> tuple[Int64s, Bools]:
    """Return each request's last user of its deepest known block, and whether it continues that."""
    requests, counts = np.arange(len(trace)), trace.prompt_tokens // trace.block_size
    offsets, hashes = trace.chains(requests, counts)
    distinct, blocks = np.unique(hashes, return_inverse=True)
    users, branches = np.full(len(distinct), NONE), np.zeros(len(distinct), np.int64)
    depths, before = np.zeros_like(requests), np.full(len(trace), NONE)
    _find_last_users(blocks, offsets, users, branches, depths, before)
    endings = np.bincount(blocks[offsets[1:][counts > 0] - 1], minlength=len(distinct))

    known = before != NONE
    deepest, shared = blocks[(offsets[:-1] + depths - 1)[known]], np.zeros_like(known)
    shared[known] = (branches[deepest] > _MAX_BRANCHES) | (endings[deepest] > _MAX_ENDINGS)
    slack = rewritten_blocks(counts[before], trace.block_size)
    continues = known & ~shared & (counts[before] - depths <= np.minimum(slack, depths))
    continues &= trace.prompt_tokens > trace.prompt_tokens[before]
    return before, continues


@jitable
def rewritten_blocks(blocks: Any, block_size: int) -> Any:
    """Return how many of a prompt's last blocks its next turn may leave out."""
    return np.maximum(_REWRITTEN_SHARE * blocks, _REWRITTEN_TOKENS // block_size)


@kernel
def _find_last_users(
    blocks: Int64s, offsets: Int64s, users: Int64s, branches: Int64s, depths: Int64s, before: Int64s
) -> None:
    for request in range(len(depths)):
        chain = blocks[offsets[request] : offsets[request + 1]]
        for position in range(len(chain)):
            if users[chain[position]] != NONE:
                depths[request], before[request] = position + 1, users[chain[position]]
            elif position:
                branches[chain[position - 1]] += 1
            users[chain[position]] = request
