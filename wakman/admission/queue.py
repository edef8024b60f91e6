"""The requests that have yet to start, by priority and then by rank, with an estimate of each hit.

A lookup takes time in proportion to its prompt. So a request keeps just a few of its hashes, as
*probes*, and its hit is taken to end at the deepest one that is cached. One lies where the hit
ended at its arrival, so the estimate is exact until the pool changes that. A probe that is in the
CPU tier counts too.
"""

import numpy as np

from wakman.admission.policy import WAITING
from wakman.arrays import NONE, Int64s
from wakman.cache.pool import CompiledPool
from wakman.cache.table import BlockTable, cached_block
from wakman.jit import subroutine

_PROBES = 16
_REFRESHED = 64  # With more in the queue, they take turns.

TICKET = np.dtype(
    [
        ("number", np.int64),  # Its place in the order of arrival.
        ("rank", np.float64),  # Its place in the queue, which a retry or a tenant may have earlier.
        ("bound", np.float64),  # The seconds that `max_hold=auto` gives it.
        ("stretch", np.float64),  # The seconds that other tenants have added to those.
        ("latest", np.float64),  # It is due by then, whatever its bound.
        ("sent", np.float64),  # When this attempt came.
        ("deadline", np.float64),  # When its client hangs up without the whole reply, or infinity.
        ("refuse_at", np.float64),  # It is refused if it is still held then.
        ("retry_after", np.float64),  # The seconds that its refusal has named, or 0.
        ("pause", np.int64),  # The serial of the pause that began when it went unanswered, or 0.
        ("tenant", np.int64),
        ("cost", np.float64),  # The engine's seconds that it is expected to take.
        ("is_held", np.bool_),  # Whether it has been held back or passed.
        ("has_yielded", np.bool_),  # Whether another tenant's request has passed it.
        ("has_replied", np.bool_),  # Whether it has had a first token.
        ("is_shed", np.bool_),  # Whether it is to be refused for the queue's limit.
    ],
    align=True,
)
"""What the gate knows of a request, and a policy does not see."""


class WaitingQueue:
    """The waiting requests. Each is known by its *slot*, a number that its engine chooses."""

    def __init__(self, slots: int, tier: BlockTable) -> None:
        self.tier = tier
        self.records, self.count, self.cursor = np.zeros(slots, WAITING), 0, 0
        self.entries, self.tickets = np.zeros(slots, WAITING), np.zeros(slots, TICKET)
        """These are by slot, and `records` by place."""
        self.probe_blocks = np.zeros((slots, _PROBES + 1), np.int32)
        self.probe_keys = np.zeros((slots, _PROBES + 1), np.int64)
        self.depths = np.zeros(slots, np.int8)
        """The deepest probe that was cached. The first stands for no hit at all."""
        self.arrivals = 0

    @subroutine
    def describe(self, slot: int, hashes: Int64s, hits: int) -> None:
        """Take the probes of a new request. `hashes` are those that it could hit."""
        self.arrivals += 1
        self.tickets[slot]["number"] = self.tickets[slot]["rank"] = self.arrivals
        self.depths[slot] = depth = (hits * _PROBES + len(hashes) - 1) // max(len(hashes), 1)
        for probe in range(1, _PROBES + 1):
            blocks = hits if probe == depth else len(hashes) * probe // _PROBES
            self.probe_blocks[slot, probe] = blocks
            self.probe_keys[slot, probe] = hashes[blocks - 1] if blocks else 0

    @subroutine
    def enter(self, slot: int) -> None:
        place, entry = self.count, self.entries[slot]
        while place and self._goes_after(place - 1, entry["priority"], self.tickets[slot]["rank"]):
            self.records[place] = self.records[place - 1]
            place -= 1
        self.records[place] = entry
        self.count += 1

    @subroutine
    def leave(self, slot: int) -> None:
        place = self.place_of(slot)
        self.entries[slot] = self.records[place]
        self.count -= 1
        for later in range(place, self.count):
            self.records[later] = self.records[later + 1]

    def move(self, slot: int, place: int) -> None:
        """Move a request ahead to a place among those of its priority."""
        if self.records[place]["slot"] != slot:
            rank = self.tickets[self.records[place]["slot"]]["rank"]
            before = self.tickets[self.records[place - 1]["slot"]]["rank"] if place else rank
            self.leave(slot)
            self.tickets[slot]["rank"] = (before + rank) / 2 if before < rank else rank - 1
            self.enter(slot)

    def first_come(self, count: int) -> int:
        """Return the place of the one among these few that came first, as stock would start it."""
        first, least = 0, self.arrivals
        for place in range(count):
            number = self.tickets[self.records[place]["slot"]]["number"]
            if number <= least:
                first, least = place, number
        return first

    def most_urgent(self) -> int:
        """Return how many requests have the first one's priority."""
        count = self.count
        while count and self.records[count - 1]["priority"] != self.records[0]["priority"]:
            count -= 1
        return count

    def first_due(self, count: int, now: float) -> int:
        """Return the place of the first of these few that is overdue, or else of the next due."""
        first = 0
        for place in range(count):
            if self.records[place]["due"] <= now:
                return place
            if self.records[place]["due"] < self.records[first]["due"]:
                first = place
        return first

    def place_of(self, slot: int) -> int:
        place = 0
        while self.records[place]["slot"] != slot:
            place += 1
        return place

    def refresh_some(self, pool: CompiledPool) -> None:
        for _ in range(min(self.count, _REFRESHED)):
            self.cursor = (self.cursor + 1) % self.count
            self.refresh(pool, self.cursor)

    @subroutine
    def refresh(self, pool: CompiledPool, place: int) -> bool:
        """Bring a request's `cached_tokens` up to date. Return whether they changed."""
        record = self.records[place]
        slot = record["slot"]
        before = depth = int(self.depths[slot])
        while depth < _PROBES and self._is_cached(pool, slot, depth + 1):
            depth += 1
        while not self._is_cached(pool, slot, depth):
            depth -= 1
        self.depths[slot] = depth
        record["cached_tokens"] = self.probe_blocks[slot, depth] * pool.table.block_size
        on_gpu = depth
        while not self._is_on_gpu(pool, slot, on_gpu):
            on_gpu -= 1
        record["gpu_tokens"] = self.probe_blocks[slot, on_gpu] * pool.table.block_size
        return depth != before

    def _is_cached(self, pool: CompiledPool, slot: int, probe: int) -> bool:
        if self._is_on_gpu(pool, slot, probe):
            return True
        return cached_block(self.tier, self.probe_keys[slot, probe], 0) != NONE

    def _is_on_gpu(self, pool: CompiledPool, slot: int, probe: int) -> bool:
        is_empty = not self.probe_blocks[slot, probe]
        return is_empty or pool.groups.ends_hit(pool.table, self.probe_keys[slot, probe])

    def _goes_after(self, place: int, priority: int, rank: float) -> bool:
        record = self.records[place]
        if record["priority"] != priority:
            return record["priority"] > priority
        return self.tickets[record["slot"]]["rank"] > rank


class PriorityCounts:
    """How many of an engine's requests, waiting or started, have each priority."""

    def __init__(self, slots: int) -> None:
        self.priorities, self.counts = np.zeros(slots, np.int64), np.zeros(slots, np.int64)
        self.distinct = 0

    def add(self, priority: int) -> None:
        place = self._place_of(priority)
        self.priorities[place] = priority
        self.counts[place] += 1
        self.distinct = max(self.distinct, place + 1)

    def remove(self, priority: int) -> None:
        place = self._place_of(priority)
        self.counts[place] -= 1
        if not self.counts[place]:
            self.distinct = last = self.distinct - 1
            self.priorities[place], self.counts[place] = self.priorities[last], self.counts[last]
            self.counts[last] = 0

    def is_least_urgent(self, priority: int) -> bool:
        place = 0
        while place < self.distinct and self.priorities[place] <= priority:
            place += 1
        return place == self.distinct

    def _place_of(self, priority: int) -> int:
        place = 0
        while place < self.distinct and self.priorities[place] != priority:
            place += 1
        return place
