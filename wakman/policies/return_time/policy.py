"""Evict the blocks with the lowest hit density: expected hits for the time that they are held.

The ranking is that of LHD (Beckmann, Chen and Cidon, NSDI 2018). LHD keeps a histogram of ages for
each class of object. Here `wakman.predictor` forecasts the ages from content-free features, because
agent steps return in seconds, chats in minutes and popular prompts all day.

Blocks are ranked in *runs*. A run is one of the predictor's segments in every full group, or a
stretch of sliding windows (windows.py), or all the blocks of which nothing is known. Runs that
promise little are evicted first, in LRU's order (caution.py). Each release reranks a few runs.
"""

import math
from os import PathLike

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache import history
from wakman.cache.layout import group_count
from wakman.cache.policy import CompiledPolicy, ListeningPolicy, Request
from wakman.cache.table import BlockTable
from wakman.files import expand_home
from wakman.jit import subroutine
from wakman.policies.return_time.caution import Caution
from wakman.policies.return_time.ranking import Ranking
from wakman.policies.return_time.windows import Windows, hash_of, twin_of
from wakman.predictor.file import load_predictor
from wakman.predictor.predictor import Predictor
from wakman.predictor.segments import GENERATED

# A curve changes with the logarithm of age, so a segment is reranked at these lags in segments.
_LAGS = np.geomspace(10, 3000, 6).astype(np.int64)
_RERANKED = 4  # Runs reranked at each release, and as many more for each unit of doubt.
_CHECKS = 2
_STRIDE = 40_507  # A large prime scatters the runs that are scored again.


class ReturnTime(ListeningPolicy, CompiledPolicy):
    """The policy. `predictor` is a file to start from, and `without` hides a group of features."""

    listener: Predictor

    def __init__(
        self, table: BlockTable, without: str = "", predictor: str | PathLike[str] = ""
    ) -> None:
        self.listener, self.caution = Predictor(table, without), Caution()
        if predictor:
            load_predictor(self.listener, expand_home(str(predictor)))
        self.unknown = slots = len(self.listener.curves)
        """The run of the blocks whose segments are forgotten. The runs of windows come after it."""
        lent = table.capacity if table.layout.window_groups else 0
        self.ranking = Ranking(table.capacity, slots + 1, lent)
        self.windows = Windows(table, slots + 1 + lent)
        self.serials = np.zeros(slots, np.int64)
        """The segment that each run was made of."""
        self.is_useless = np.zeros(slots, np.bool_)
        """Whether no hit can end in a run, for want of a window or of another group's blocks."""
        self.has_groups = group_count(table.layout) > 1
        self.cursor = self.rescored = self.last_serial = 0

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        self.ranking.clear()
        self.caution.start(self.listener, now)
        self.last_serial = self.listener.segments.newest[0]
        self._add(table, evictable, Request(NONE, now, 0, 0))

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        runs = self.ranking.order.size
        self.caution.update(self.listener, request.now)
        self._add(table, blocks, request)
        if table.group[blocks[0]] == 0:
            self._refresh_forecasts(table, request.now)
        if self.ranking.order.size > runs:
            self._rerank(table, request.now)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.caution.note_returns(self.listener)

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        self.ranking.remove(blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        order, taken = self.ranking.order, 0
        while taken < len(victims):
            for _ in range(_CHECKS):  # The first run's density may have risen since its ranking.
                run = order.items[0]
                self._rank(table, run, now)
                if order.items[0] == run:
                    break
            run = self._last_of_release(order.items[0])
            tail = self.ranking.blocks.front(run)
            taken += self.ranking.pop_into(run, victims[taken:])
            if self.has_groups and table.group[tail] == 0:
                self._rank_windows(table, tail, now)
            if self.has_groups and run < self.unknown and self.ranking.blocks.size(run):
                self.is_useless[run] = True
                self._rank(table, run, now)

    @subroutine
    def _add(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        first = 0
        while first < len(blocks):
            rest = blocks[first:]
            if table.group[rest[0]] < table.layout.full_groups:
                run, count = self._segment_at(table, rest)
            else:
                lineage = self.listener.segments.lineage_of(request)
                run, count = self.windows.run_at(table, self.ranking, rest, request, lineage)
            self.ranking.add(run, rest[:count])
            self._rank(table, run, request.now)
            if self.has_groups and table.group[rest[0]] == 0:
                self._rank_windows(table, rest[0], request.now)
            first += count

    @subroutine
    def _rank_windows(self, table: BlockTable, anchor: int, now: float) -> None:
        """Rank the windows that end with a block, now that its own worth has changed."""
        for group in range(table.layout.full_groups, len(table.specs)):
            twin = twin_of(table, anchor, group) if table.specs[group]["lead"] == group else NONE
            if twin != NONE and self.ranking.blocks.queue_of(twin) != NONE:
                self._rank(table, self.ranking.blocks.queue_of(twin), now)

    def _segment_at(self, table: BlockTable, blocks: Int32s) -> tuple[int, int]:
        """Return the run that the first of these blocks belongs to, and how many in a row do."""
        serial, count = self._serial_of(table, blocks[0]), 1
        while (
            count < len(blocks)
            and table.group[blocks[count]] == table.group[blocks[0]]
            and self._serial_of(table, blocks[count]) == serial
        ):
            count += 1
        slot = self.listener.segments.slot_of(serial)
        if slot == NONE:
            return self.unknown, count
        if self.serials[slot] != serial:
            self.serials[slot] = serial
            self.ranking.move(slot, self.unknown)
            # Unless the windows are dense, none of a reply's is cached.
            is_reply = self.listener.segments.records[slot]["kind"] == GENERATED
            self.is_useless[slot] = is_reply and not table.hits_replies
        return slot, count

    def _serial_of(self, table: BlockTable, block: int) -> int:
        content = table.content[block]
        if table.group[block]:
            content = history.find(table.history, hash_of(table, block))
        return 0 if content == NONE else self.listener.segments.serial_of(content)

    def _refresh_forecasts(self, table: BlockTable, now: float) -> None:
        """Train harder while behind LRU, and rescore one older segment with the current model."""
        if self.caution.doubt() >= 1:
            self.listener.train(int(self.caution.doubt()), now)
        self.rescored = (self.rescored + _STRIDE) % self.ranking.order.size
        run = self.ranking.order.items[self.rescored]
        if run < self.unknown:
            self.listener.score(run)
            self._rank(table, run, now)

    @subroutine
    def _rerank(self, table: BlockTable, now: float) -> None:
        order, segments = self.ranking.order, self.listener.segments
        while self.last_serial < segments.newest[0]:
            self.last_serial += 1
            for lag in _LAGS:
                slot = segments.place_of(self.last_serial - lag)
                if self.ranking.blocks.size(slot):
                    self._rank(table, slot, now)
        for _ in range(min(int(_RERANKED * (1 + self.caution.doubt())), order.size)):
            self.cursor += 1
            if self.cursor >= order.size:
                self.cursor %= order.size
            self._rank(table, order.items[self.cursor], now)

    @subroutine
    def _rank(self, table: BlockTable, run: int, now: float) -> None:
        front = self.ranking.blocks.front(run)
        density, released = 0.0, table.release_number[front]
        if run < self.unknown:
            density = self._segment_density(run, now)
        elif run > self.unknown:
            anchor = twin_of(table, front, 0)
            if anchor != NONE:
                density = self._window_density(table, run, anchor, now)
                if self.windows.is_needed(table, run, anchor):
                    released = max(released, table.release_number[anchor] + 1)
        priority = density if density > self.caution.floor else 0.0
        self.ranking.order.replace(run, run, priority, released)

    def _segment_density(self, slot: int, now: float) -> float:
        if self.is_useless[slot]:
            return 0.0
        blocks = self.listener.segments.records[slot]["blocks"]
        return self.listener.hit_density(slot, now) * self.windows.chain_share(blocks)

    @subroutine
    def _window_density(self, table: BlockTable, run: int, anchor: int, now: float) -> float:
        share = self.windows.share(table, self.ranking, run, anchor)
        slot = self.ranking.blocks.queue_of(anchor)
        if slot == NONE and not table.refs[anchor]:  # The anchor is being evicted.
            return 0.0
        if slot == NONE:  # The chain is in use, and has no forecast yet.
            return math.inf if share > 1 else share / self.listener.turnover.seconds()
        return share * self._segment_density(slot, now) if slot < self.unknown else 0.0

    def _last_of_release(self, run: int) -> int:
        """Return the last run of the same release, since a chain must be evicted tail first."""
        segments = self.listener.segments
        while run < self.unknown:
            following = segments.place_of(run + 1)
            segment, child = segments.records[run], segments.records[following]
            if not (
                self.ranking.blocks.size(following)
                and child["released"] == segment["released"]
                and child["end"] - child["blocks"] == segment["end"]
            ):
                break
            run = following
        return run
