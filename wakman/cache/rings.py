"""FIFO queues of ids in ring buffers, where an id that leaves early makes a hole.

A ring is read sequentially, whereas a linked list waits on memory for each link. In return a ring's
holes must be closed now and then, which costs amortised O(1) for each id.
"""

import numpy as np

from wakman.arrays import NONE, Int8s, Int32s
from wakman.jit import jitable, subroutine


class Rings:
    """`count` queues of at most `max_size` ids each. Callers check their ids."""

    def __init__(self, ids: int, count: int, max_size: int) -> None:
        self.length = 1 << (max_size * 3 // 2).bit_length()
        self.slots = np.empty(count * self.length, np.int32)
        """The rings, end to end."""
        self.places = np.full(ids, NONE, np.int32)
        """Each id's index in `slots`."""
        # A queue's front and back only ever grow, and wrap when they index a ring.
        self.fronts, self.backs, self.sizes = np.zeros((3, count), np.int64)

    def clear(self) -> None:
        for item in range(len(self.places)):
            self.places[item] = NONE
        for queue in range(len(self.sizes)):
            self.fronts[queue] = self.backs[queue] = self.sizes[queue] = 0

    def push_all(self, queue: int, items: Int32s) -> None:
        back = self.open_back(queue, len(items))
        for item in items:
            back = self.put(queue, back, item)
        self.close_back(queue, back)

    def remove_all(self, queue: int, items: Int32s) -> None:
        """Take ids out of a queue. Like `pop_into`, this leaves their `places` stale."""
        for item in items:
            self.slots[self.places[item]] = NONE
        self.sizes[queue] -= len(items)

    def push_each(self, queues: Int8s, items: Int32s) -> None:
        """Put each id at the back of the queue `queues[id]`."""
        first = 0
        while first < len(items):
            end = _end_of_run(queues, items, first)
            self.push_all(int(queues[items[first]]), items[first:end])
            first = end

    def remove_each(self, queues: Int8s, items: Int32s) -> None:
        first = 0
        while first < len(items):
            end = _end_of_run(queues, items, first)
            self.remove_all(int(queues[items[first]]), items[first:end])
            first = end

    def pop_into(self, queue: int, out: Int32s) -> None:
        """Fill `out` from the front of a queue."""
        front, count = self.fronts[queue], 0
        while count < len(out):
            out[count] = item = self.slots[self.slot_at(queue, front)]
            count += int(item != NONE)
            front += 1
        self.fronts[queue] = front
        self.sizes[queue] -= count

    def open_back(self, queue: int, count: int) -> int:
        """Make room to `put` that many, and return the queue's back. `close_back` must follow."""
        if self.backs[queue] - self.fronts[queue] + count > self.length:
            self._close_holes(queue)
        return self.backs[queue]

    def put(self, queue: int, back: int, item: int) -> int:
        """Add an id at the back, and return the new back."""
        slot = self.slot_at(queue, back)
        self.slots[slot], self.places[item] = item, slot
        return back + 1

    def close_back(self, queue: int, back: int) -> None:
        self.sizes[queue] += back - self.backs[queue]
        self.backs[queue] = back

    def slot_at(self, queue: int, count: int) -> int:
        return queue * self.length + (count & (self.length - 1))

    @subroutine
    def _close_holes(self, queue: int) -> None:
        back = self.fronts[queue]
        for count in range(back, self.backs[queue]):
            item = self.slots[self.slot_at(queue, count)]
            if item != NONE:
                back = self.put(queue, back, item)
        self.backs[queue] = back


@jitable
def _end_of_run(queues: Int8s, items: Int32s, first: int) -> int:
    """Return the end of the ids from `first` on that have the same queue."""
    end, queue = first + 1, queues[items[first]]
    while end < len(items) and queues[items[end]] == queue:
        end += 1
    return end
