"""Infers each request's type as it is admitted, from hashes and times. No policy sees it.

A request leaves a *mark* on one of its own blocks, about nine tenths of the way through its prompt.
A longer prompt that has that block is its next turn. These are the rules of `traffic/kinds.py`,
but for the first turn of a conversation, which cannot yet be told from a request on its own.
"""

import numpy as np

from wakman.arrays import NONE, Floats, Int64s, Records
from wakman.cache.events import ADMIT, FINISH, Events
from wakman.cache.size import Shape
from wakman.jit import jitable, kernel
from wakman.traffic.kinds import AGENTIC, MULTI, QUICK_SECONDS, QUICK_SHARE, rewritten_blocks

TYPES = ("first-turn", "multi-turn", "agentic")

_MIN_MARKS = 2**14
_TURN = np.dtype(
    [
        ("request", np.int64),
        ("prompt_tokens", np.int64),
        ("ended", np.float64),  # Until its reply ends, this is its admission.
        ("pauses", np.int32),  # Those of its conversation so far.
        ("quick_pauses", np.int32),
    ]
)


class TurnTypes:
    """A table with more places than the pool has blocks. A new mark replaces any in its place."""

    def __init__(self, shape: Shape) -> None:
        slots = 1 << (shape.capacity + _MIN_MARKS).bit_length()
        self._block_size = shape.block_size
        self._marks, self._slots = np.full((2, slots), NONE)
        self._turns = np.full(slots, NONE, _TURN)

    def follow(self, events: Events, hit_tokens: Int64s, waited: Floats) -> Int64s:
        """Return an index into `TYPES` for each admission. `waited` is its time in the queue."""
        types = np.zeros(len(events.records), np.int64)
        state = self._marks, self._turns, self._slots
        _follow(*state, *events, hit_tokens, waited, self._block_size, types)
        return types


@kernel
def _follow(
    marks: Int64s,
    turns: Records,
    slots: Int64s,
    records: Records,
    offsets: Int64s,
    hashes: Int64s,
    hit_tokens: Int64s,
    waited: Floats,
    block_size: int,
    types: Int64s,
) -> None:
    mask = len(marks) - 1
    for index in range(len(records)):
        event = records[index]
        request, chain = event["request"], hashes[offsets[index] : offsets[index + 1]]
        if event["kind"] == FINISH and turns[slots[request & mask] & mask]["request"] == request:
            turns[slots[request & mask]]["ended"] = event["time"]
        if event["kind"] != ADMIT:
            continue
        found, pauses, quick = _deepest_mark(marks, turns, chain, event["prompt_tokens"]), 0, 0
        if found != NONE:
            before = turns[chain[found] & mask]
            is_quick = event["time"] - waited[index] - before["ended"] < QUICK_SECONDS
            pauses, quick = before["pauses"] + 1, before["quick_pauses"] + int(is_quick)
            types[index] = AGENTIC if quick >= QUICK_SHARE * pauses else MULTI
            if pauses == 1:  # It may lie in a shared prompt, and then it misleads just once.
                marks[chain[found] & mask] = NONE
        known = max(hit_tokens[index] // block_size, found + 1)
        position = max(known, len(chain) - 1 - int(rewritten_blocks(len(chain), block_size)))
        position = position if position < len(chain) else found
        if position != NONE:
            slots[request & mask] = slot = chain[position] & mask
            marks[slot], turn = chain[position], turns[slot]
            turn["request"], turn["prompt_tokens"] = request, event["prompt_tokens"]
            turn["ended"], turn["pauses"], turn["quick_pauses"] = event["time"], pauses, quick


@jitable
def _deepest_mark(marks: Int64s, turns: Records, chain: Int64s, prompt_tokens: int) -> int:
    for position in range(len(chain) - 1, -1, -1):
        slot = chain[position] & len(marks) - 1
        if marks[slot] == chain[position] and turns[slot]["prompt_tokens"] < prompt_tokens:
            return position
    return NONE
