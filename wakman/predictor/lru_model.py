"""What LRU would have kept, worked out from the segments alone."""

import numpy as np

from wakman.arrays import Int32s
from wakman.cache.table import EVICTABLE, BlockTable
from wakman.jit import subroutine
from wakman.predictor.segments import GENERATED, Segments

_OLDEST, _BLOCKS, _LEAD = range(3)


class LruModel:
    """An estimate of LRU: the newest segments that fit the free blocks stay, each of them whole.

    The estimate is far cheaper than a shadow, and near enough to tell a loss from a gain.
    """

    def __init__(self, slots: int) -> None:
        self.blocks = np.zeros(slots, np.int32)
        """The blocks of all groups that LRU holds for the segment in each slot."""
        self.renewals = np.zeros(slots, np.int64)
        """The later serial, if any, with which each slot's blocks count since they were renewed."""
        self.counts = np.array([1, 0, 0], np.int64)
        """The oldest serial that LRU holds, the sum of `blocks`, and the lead."""

    def lead(self) -> int:
        """Return how many more returning blocks were still cached than LRU would have had."""
        return self.counts[_LEAD]

    def add(self, segments: Segments, serial: int, count: int) -> None:
        if serial >= self.counts[_OLDEST]:
            self.blocks[segments.place_of(serial)] += count
            self.counts[_BLOCKS] += count

    @subroutine
    def renew(self, table: BlockTable, segments: Segments, blocks: Int32s) -> None:
        """Make blocks of group 0 the most recent, as a CPU tier does when their request ends."""
        newest, serial, former = segments.newest[0], 0, 0
        for block in blocks:
            if segments.is_awaited(table.content[block]):
                if segments.serial_of(table.content[block]) != serial:
                    serial = segments.serial_of(table.content[block])
                    former = self._counted_with(segments, serial)
                if former >= self.counts[_OLDEST]:
                    self.renewals[segments.place_of(serial)] = newest
                    self.add(segments, former, -table.layout.full_groups)
                    self.add(segments, newest, table.layout.full_groups)

    def _counted_with(self, segments: Segments, serial: int) -> int:
        return max(serial, self.renewals[segments.place_of(serial)])

    def add_windows(self, table: BlockTable, segments: Segments, blocks: Int32s) -> None:
        """Charge windows to the newest segment, since LRU would evict them along with it."""
        for block in blocks:
            segments.latest[table.content[block]] = 2 * segments.newest[0]
        self.add(segments, segments.newest[0], len(blocks))

    def take_windows(self, table: BlockTable, segments: Segments, blocks: Int32s) -> None:
        for block in blocks:
            serial = segments.awaited(table, table.content[block])
            if serial:
                segments.latest[table.content[block]] += 1
                self.add(segments, serial, -1)

    @subroutine
    def take(self, table: BlockTable, segments: Segments, blocks: Int32s, is_hit: bool) -> None:
        """Note that blocks of group 0 were hit or stored. Call this before `note_returns`."""
        first, layout = 0, table.layout
        while first < len(blocks) and table.uses(blocks[first]) > 1:
            serial, end, cached = segments.awaited(table, table.content[blocks[first]]), first, 0
            while (
                end < len(blocks) and segments.awaited(table, table.content[blocks[end]]) == serial
            ):
                cached += is_hit or table.next_copy[blocks[end]] != blocks[end]
                end += 1
            if serial:
                place = self._counted_with(segments, serial)
                self.add(segments, place, (first - end) * layout.full_groups)
                kind = segments.records[segments.place_of(serial)]["kind"]
                if kind != GENERATED or table.hits_replies:
                    self.counts[_LEAD] += cached - (end - first) * (place >= self.counts[_OLDEST])
            first = end

    def evict(self, table: BlockTable, segments: Segments) -> None:
        """Drop what does not fit, and any segment whose slot is about to be used again."""
        room = table.counts[EVICTABLE]  # LRU would have as many, also after a reset.
        forgotten = segments.newest[0] + 1 - len(segments.records)
        while self.counts[_OLDEST] <= segments.newest[0]:
            oldest = self.counts[_OLDEST]
            held = self.blocks[segments.place_of(oldest)]
            if self.counts[_BLOCKS] - held // 2 <= room and oldest > forgotten:
                break
            self.add(segments, oldest, -held)
            self.counts[_OLDEST] += 1
