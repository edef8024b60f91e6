"""Segments: runs of blocks that one request released together, and that look alike.

Segments lie in a ring, and outlive their blocks so that late returns are seen. Only the first cache
group is cut into segments, since the others hold the same chains.
"""

import math
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache.layout import group_count
from wakman.cache.policy import Request
from wakman.cache.specs import FULL_KIND
from wakman.cache.table import BlockTable
from wakman.jit import jitable, subroutine

GENERATED, PRIVATE, SHARED, KINDS = range(4)
"""A block is shared once it has more uses than its conversation's turns explain."""
MISSING = -1.0

_USES_A_TURN = 2  # Uses rise by one a turn toward the head. A larger step is a shared prefix.
_SPARE_SEGMENTS = 16_384
_REQUESTS = 8192
_MIN_COVERAGE = 0.9  # A request that takes up less of a segment shares it, and is no next turn.
_SHARED_GAPS, _TURNS = 32, 4  # The running means span this many samples.
_TICKS_A_SECOND = 2.0**20

_SEGMENT = np.dtype(
    [
        ("released", np.float64),
        ("kind", np.int32),
        ("blocks", np.int32),
        ("end", np.int32),  # The position after its last block.
        ("uses", np.int32),
        ("turn", np.int32),
        ("returned", np.int32),  # The number of its blocks that have returned.
        ("return_octaves", np.float64),  # The sum over those blocks, of `octaves_of` their age.
        ("shared_gap", np.float32),
        ("mean_gap", np.float32),
        ("mean_output", np.float32),
    ],
    align=True,
)
_CONTEXT = np.dtype(
    [
        ("number", np.int64),
        ("admitted", np.float64),
        ("known", np.int64),  # The leading blocks that were cached or ghosts.
        ("parent", np.int64),  # The serial of the segment that the last of those was in.
        ("last_uses", np.int64),  # The uses of that block.
        ("fork", np.int64),  # The position of the first block from which uses fall by small steps.
        ("fork_uses", np.int64),
    ]
)


class Lineage(NamedTuple):
    """Where a request stands in its conversation. Gaps and outputs are logarithms."""

    turn: int
    gap: float
    mean_gap: float
    mean_output: float
    known: int
    fork: int
    """How many leading blocks it has in common with other conversations."""


class Segments:
    """The ring of segments. A *slot* is a place in the ring, and a *serial* counts all segments."""

    def __init__(self, table: BlockTable) -> None:
        slots = table.capacity // group_count(table.layout) + _SPARE_SEGMENTS
        self.records = np.zeros(1 << slots.bit_length() - 1, _SEGMENT)
        self.latest = np.zeros(len(table.history.key), np.int64)
        """The serial of each content's last segment, doubled, plus 1 once it has returned."""
        self.contexts = np.zeros(_REQUESTS, _CONTEXT)
        """What each running request found at admission, by its number."""
        self.contexts["number"] = NONE
        self.newest = np.zeros(1, np.int64)
        """One number: the last serial. The first is 1."""

    def place_of(self, serial: int) -> int:
        return serial & len(self.records) - 1

    def slot_of(self, serial: int) -> int:
        """Return a segment's slot, or NONE if the segment is forgotten."""
        is_kept = serial > max(self.newest[0] - len(self.records), 0)
        return self.place_of(serial) if is_kept else NONE

    def serial_of(self, content: int) -> int:
        return self.latest[content] >> 1

    def is_awaited(self, content: int) -> bool:
        return self.latest[content] & 1 == 0 and self.slot_of(self.serial_of(content)) != NONE

    def awaited(self, table: BlockTable, content: int) -> int:
        """Return the serial of the segment that a content has yet to return from, or 0."""
        is_new = table.history.uses[content] == 1  # A new content reuses another's id.
        return self.serial_of(content) if self.is_awaited(content) and not is_new else 0

    @subroutine
    def note_returns(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Credit the segments that last held these blocks, which a request just hit or stored."""
        context = self.contexts[request.number % _REQUESTS]
        if context["number"] != request.number:
            context["number"], context["admitted"] = request.number, request.now
            context["known"] = context["parent"] = context["last_uses"] = context["fork"] = 0
            if table.specs[0]["kind"] != FULL_KIND and table.uses(blocks[0]) > 1:
                context["known"] = table.position[blocks[0]]  # The hit needs no earlier block.
        serial, slot, octaves = 0, NONE, 0.0
        for block in blocks:
            content = table.content[block]
            if table.history.uses[content] == 1:  # A new content reuses another's id.
                self.latest[content] = 0
                continue
            latest = self.latest[content]
            if latest >> 1 != serial:
                serial, slot = latest >> 1, self.slot_of(latest >> 1)
                if slot != NONE:
                    octaves = octaves_of(request.now - self.records[slot]["released"])
            if table.position[block] == context["known"]:
                context["parent"], count = serial, table.history.uses[content]
                if not 0 <= context["last_uses"] - count <= _USES_A_TURN:
                    context["fork"], context["fork_uses"] = context["known"], count
                context["last_uses"] = count
                context["known"] += 1
            if slot != NONE and latest & 1 == 0:
                self.latest[content] = latest + 1
                self.records[slot]["returned"] += 1
                self.records[slot]["return_octaves"] += octaves

    @subroutine
    def lineage_of(self, request: Request) -> Lineage:
        context = self.contexts[request.number % _REQUESTS]
        output = math.log2(request.generated_tokens + 1)
        if context["number"] != request.number or request.number == NONE:
            return Lineage(0, MISSING, MISSING, output, 0, 0)
        known, slot = context["known"], self.slot_of(context["parent"])
        if slot == NONE:  # The parent is forgotten, so the use counts must tell the turn.
            turn = context["fork_uses"] - 1 if context["last_uses"] == 2 else 0
            fork = context["fork"] if turn else known
            return Lineage(turn, MISSING, MISSING, output, known, fork)
        parent = self.records[slot]
        left = 0 if parent["kind"] == GENERATED else parent["end"] - known
        if parent["kind"] == SHARED or left > max(1, (1 - _MIN_COVERAGE) * parent["blocks"]):
            return Lineage(0, MISSING, MISSING, output, known, known)
        turn, gap = parent["turn"] + 1, octaves_of(context["admitted"] - parent["released"])
        mean_gap = running_mean(parent["mean_gap"], gap, min(turn, _TURNS))
        mean_output = running_mean(parent["mean_output"], output, min(turn + 1, _TURNS))
        return Lineage(turn, gap, mean_gap, mean_output, known, context["fork"])

    @subroutine
    def add(
        self, kind: int, table: BlockTable, blocks: Int32s, now: float, lineage: Lineage
    ) -> int:
        """Make a segment of these blocks, given tail first, and return its slot."""
        tail, shared_gap = table.content[blocks[0]], MISSING
        uses, earlier = table.history.uses[tail], self.slot_of(self.serial_of(tail))
        if kind == SHARED and earlier != NONE and uses > self.records[earlier]["uses"]:
            before = self.records[earlier]
            since = uses - before["uses"]  # Requests that overlap release a block just once.
            gap = (now - before["released"]) / since
            over = max(min(uses - 1, _SHARED_GAPS) / since, 1)
            shared_gap = running_mean(before["shared_gap"], gap, over)
        self.newest[0] = serial = self.newest[0] + 1
        slot = self.place_of(serial)
        segment = self.records[slot]
        segment["kind"], segment["released"] = kind, now
        segment["blocks"], segment["end"] = len(blocks), table.position[blocks[0]] + 1
        segment["uses"], segment["turn"], segment["shared_gap"] = uses, lineage.turn, shared_gap
        segment["mean_gap"], segment["mean_output"] = lineage.mean_gap, lineage.mean_output
        segment["returned"], segment["return_octaves"] = 0, 0
        for block in blocks:
            self.latest[table.content[block]] = 2 * serial
        return slot


@jitable
def octaves_of(seconds: float) -> float:
    """Return how often a tick, of about a microsecond, must double to last that long."""
    return math.log2(max(seconds * _TICKS_A_SECOND, 1.0))


@jitable
def seconds_of(octaves: int) -> float:
    return (1 << int(octaves)) / _TICKS_A_SECOND


@jitable
def kind_of(table: BlockTable, block: int, turn: int, prompt_tokens: int) -> int:
    if table.uses(block) > turn + 1:
        return SHARED
    return GENERATED if (table.position[block] + 1) * table.block_size > prompt_tokens else PRIVATE


@jitable
def running_mean(mean: float, value: float, count: float) -> float:
    return value if mean < 0 else mean + (value - mean) / count
