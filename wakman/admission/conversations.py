"""Infers conversations from hashes, and adds up those that are expected back.

A reply that ends leaves a *mark* on one of its prompt's own blocks, about nine tenths of the way
through. A longer prompt that has that block is the next turn. A session id, where a client gives
one, finds the conversation when no mark does, and keeps two sessions apart.
"""

import math
from typing import Any

import numpy as np

from wakman.admission.forecasts import Forecasts
from wakman.arrays import HASH_FACTOR, NONE, Int64s
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool
from wakman.cache.table import BlockTable, cached_block
from wakman.jit import jitable, subroutine
from wakman.predictor.segments import MISSING, Lineage, octaves_of, running_mean
from wakman.traffic.kinds import rewritten_blocks

NO_KEY = -(2**63)
"""In place of a block's hash. A trace may number its blocks from 0."""
NO_SESSION = 0
GAUGE_SECONDS = 60.0
"""The horizon of the sum that selectors and the guard see, whichever policy governs."""

_TURNS = 4  # The means are taken over this many.
_USUAL_TURNS = 8
_RECOUNT_SECONDS = 1.0

TURN = np.dtype(
    [
        ("turn", np.int64),
        ("prompt_tokens", np.int64),
        ("known", np.int64),  # The blocks that its conversation, or else the pool, had before it.
        ("reusable", np.int64),  # The blocks that it would hit if nothing had been evicted.
        ("share", np.float64),  # The part of the last turn's own blocks that it has again.
        ("worth", np.float64),  # The same, as it is expected of the next turn.
        ("prefix", np.int64),  # The blocks that the first turn hit, which others share.
        ("prefix_key", np.int64),  # The hash of the last of those.
        ("head_key", np.int64),  # That of the block after it.
        ("last_key", np.int64),  # That of its last block, or NO_KEY.
        ("mark", np.int64),
        ("session", np.int64),
        ("waited", np.float64),  # The last time to first token in its conversation.
        ("gap", np.float64),
        ("mean_gap", np.float64),
        ("mean_output", np.float64),
        ("blocks", np.int64),  # Its own, once its reply has ended.
        ("chance", np.float64),  # Those of its return within each horizon, as last added up.
        ("gauge_chance", np.float64),
        ("is_recent", np.int64),  # Whether it was last added to `recent_blocks`.
    ]
)
"""A request as a part of its conversation. Gaps and outputs are logarithms."""


class Conversations:
    """The last `pauses` of the conversations in a pool of `capacity` blocks and its CPU `tier`."""

    def __init__(self, pauses: int, capacity: int, tier: BlockTable) -> None:
        self.forecasts, self.tier = Forecasts(pauses), tier
        self.last_turns = np.zeros(pauses, TURN)
        """By the row of each pause, the turn before it."""
        self.marks, self.sessions = np.zeros((2, 4 * pauses), np.int64)
        """Hash tables of serials."""
        self.pausing, self.pausing_count = np.zeros(2 * pauses, np.int64), 0
        """The serials of the pauses whose blocks may still be cached."""
        self.stamps, self.stamp = np.zeros(capacity, np.int64), 0
        """By block: the last count to include the shared prefix that it ends."""
        self.returning = self.returning_blocks = self.seconds = 0.0
        self.gauge_blocks, self.recent_blocks, self.counted_at = 0.0, 0, -math.inf
        self.usual_share = 1.0
        """The mean `share` of second turns, which stands in until a conversation has its own."""

    @subroutine
    def arrive(self, turn: Any, hashes: Int64s, hits: int, table: BlockTable, now: float) -> float:
        """Fill in a turn that has its prompt's length and session. `hits` are cached blocks.

        Return the seconds of the pause that it ends, or 0.
        """
        (serial, found), block_size = self._find(turn, hashes), table.block_size
        pause = self.forecasts.end(serial, now) if serial else 0.0
        turn["turn"], turn["known"], turn["prefix"], turn["waited"] = 0, hits, hits, 0.0
        turn["gap"] = turn["mean_gap"] = turn["mean_output"] = MISSING
        turn["reusable"], turn["share"], turn["worth"] = hits, self.usual_share, self.usual_share
        if serial:
            before = self.last_turns[self.forecasts.row_of(serial)]
            self._add(before, -1)
            turn["turn"], turn["mean_output"] = before["turn"] + 1, before["mean_output"]
            turn["gap"], turn["waited"] = octaves_of(pause), before["waited"]
            turns = min(turn["turn"], _TURNS)
            turn["mean_gap"] = running_mean(before["mean_gap"], turn["gap"], turns)
            if found != NONE:
                turn["known"] = before["prompt_tokens"] // block_size
            turn["prefix"] = min(before["prefix"], hits if found == NONE else found)
            self._note_reuse(turn, before, hashes, hits, found != NONE, table)
        last, prefix = len(hashes) - 1, turn["prefix"]
        marked = max(hits, found + 1, last - int(rewritten_blocks(len(hashes), block_size)))
        marked = marked if marked <= last else found
        turn["mark"] = hashes[marked] if marked != NONE else NO_KEY
        turn["prefix_key"] = hashes[prefix - 1] if prefix else NO_KEY
        turn["head_key"] = hashes[prefix] if prefix <= last else NO_KEY
        return pause

    def _note_reuse(
        self, turn: Any, before: Any, hashes: Int64s, hits: int, is_marked: bool, table: BlockTable
    ) -> None:
        """Work out how much of the turn `before` it a turn has again."""
        prefix, blocks = before["prefix"], before["prompt_tokens"] // table.block_size
        share = 1.0
        if not is_marked:
            share = min(max(hits - prefix, 0) / max(blocks - prefix, 1), 1.0)
            has_head = prefix < len(hashes) and hashes[prefix] == before["head_key"]
            if has_head and not self._is_cached(table, before["mark"]):  # Eviction cut the hit.
                share = max(share, before["share"])
        reusable = int(prefix + share * (blocks - prefix)) if share else hits
        turn["reusable"] = min(max(reusable, hits), len(hashes))
        # One rewritten history, as after a compaction, says little of the next turn.
        turn["share"], turn["worth"] = share, max(share, before["share"])
        if turn["turn"] == 1:
            self.usual_share += (share - self.usual_share) / _USUAL_TURNS

    def _is_cached(self, table: BlockTable, key: int) -> bool:
        return cached_block(table, key, 0) != NONE or cached_block(self.tier, key, 0) != NONE

    @subroutine
    def finish(self, turn: Any, pool: CompiledPool, generated_tokens: int, now: float) -> int:
        """A turn has ended. Return the serial of the pause that follows."""
        size, output = pool.table.block_size, math.log2(generated_tokens + 1)
        turn["mean_output"] = running_mean(
            turn["mean_output"], output, min(turn["turn"] + 1, _TURNS)
        )
        lineage = Lineage(
            turn["turn"], turn["gap"], turn["mean_gap"], turn["mean_output"], turn["known"], 0
        )
        request = Request(0, now, turn["prompt_tokens"], generated_tokens)
        serial = self.forecasts.begin(request, lineage, size)
        turn["blocks"] = own_blocks(pool, turn["prompt_tokens"] + generated_tokens, turn["prefix"])
        self.last_turns[self.forecasts.row_of(serial)] = turn
        if turn["mark"] != NO_KEY:  # That has the place of the hash 0, which a trace may use.
            self._file(self.marks, turn["mark"], serial)
        self._file(self.sessions, turn["session"], serial)
        if self.pausing_count == len(self.pausing):
            self._recount(pool, now)
        self._count(serial, now)
        return serial

    def resume(self, serial: int, now: float) -> None:
        """The turn before a pause has come again, as a retry."""
        if self.forecasts.is_awaited(serial):
            self.forecasts.end(serial, now)
            self._add(self.last_turns[self.forecasts.row_of(serial)], -1)

    def look_ahead(self, pool: CompiledPool, seconds: float, now: float) -> None:
        """Bring the sums up to date, with `returning` for a return within these seconds."""
        if seconds != self.seconds or now >= self.counted_at + _RECOUNT_SECONDS:
            self.seconds = seconds
            self._recount(pool, now)

    @subroutine
    def _recount(self, pool: CompiledPool, now: float) -> None:
        table, earlier = pool.table, self.pausing[: self.pausing_count]
        self.returning = self.returning_blocks = self.gauge_blocks = 0.0
        self.counted_at, self.stamp = now, self.stamp + 1
        self.pausing_count = self.recent_blocks = 0
        counted_key = NO_KEY  # Most conversations share a prefix with the one before them.
        for serial in earlier:
            if not self.forecasts.is_awaited(serial):
                continue
            turn = self.last_turns[self.forecasts.row_of(serial)]
            if not self._is_cached(table, turn["head_key"]):
                turn["chance"] = turn["gauge_chance"] = turn["is_recent"] = 0
                continue
            self._count(serial, now)
            if not turn["prefix"] or turn["prefix_key"] == counted_key:
                continue
            counted_key = turn["prefix_key"]
            last = cached_block(table, counted_key, 0)
            if last != NONE and not table.refs[last] and self.stamps[last] != self.stamp:
                self.stamps[last], shared = self.stamp, turn["prefix"] * pool.groups.full_lanes
                self.returning_blocks += turn["chance"] * shared
                self.gauge_blocks += turn["gauge_chance"] * shared

    def _count(self, serial: int, now: float) -> None:
        turn = self.last_turns[self.forecasts.row_of(serial)]
        chances = self.forecasts.chances(serial, now, self.seconds, GAUGE_SECONDS)
        turn["chance"], turn["gauge_chance"] = chances
        turn["is_recent"] = now - self.forecasts.began[self.forecasts.row_of(serial)] < self.seconds
        self._add(turn, 1)
        self.pausing[self.pausing_count] = serial
        self.pausing_count += 1

    def _add(self, turn: Any, sign: int) -> None:
        self.returning += sign * turn["chance"]
        self.returning_blocks += sign * turn["chance"] * turn["worth"] * turn["blocks"]
        self.recent_blocks += sign * turn["is_recent"] * turn["blocks"]
        self.gauge_blocks += sign * turn["gauge_chance"] * turn["blocks"]

    def _file(self, table: Int64s, key: int, serial: int) -> None:
        """A key has two places, and takes the older one's."""
        place = place_of(key, len(table))
        table[place ^ int(table[place ^ 1] < table[place])] = serial

    def _find(self, turn: Any, hashes: Int64s) -> tuple[int, int]:
        """Return the serial of the pause that a turn ends, or 0, and the position of its mark."""
        session = turn["session"]
        for position in range(len(hashes) - 1, -1, -1):
            serial = self._latest(self.marks, hashes[position], False)
            before = self.last_turns[self.forecasts.row_of(serial)]
            is_other = before["session"] != session and before["session"] != 0 and session != 0
            if serial and before["prompt_tokens"] < turn["prompt_tokens"] and not is_other:
                return serial, position
        return self._latest(self.sessions, session, True) if session else 0, NONE

    def _latest(self, table: Int64s, key: int, is_session: bool) -> int:
        """Return the serial of the last pause that has this key and has yet to end, or 0."""
        place, latest = place_of(key, len(table)) & ~1, 0
        for serial in table[place : place + 2]:
            if serial > latest and self.forecasts.is_awaited(serial):
                before = self.last_turns[self.forecasts.row_of(serial)]
                if key == (before["session"] if is_session else before["mark"]):
                    latest = serial
        return latest


@jitable
def place_of(key: int, places: int) -> int:
    """Scatter a key over a table, whose size is a power of two."""
    return key * HASH_FACTOR >> 32 & places - 1


@jitable
def own_blocks(pool: CompiledPool, tokens: int, prefix: int) -> int:
    """Return the blocks, in all groups, of a chain that shares this many with others."""
    return pool.groups.most_blocks(0, tokens, 0) - prefix * pool.groups.full_lanes
