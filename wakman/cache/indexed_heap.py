"""A binary min-heap over a range of ids, with removal from the middle."""

import numpy as np

from wakman.arrays import columns


class IndexedHeap:
    """A min-heap that breaks equal priorities by the lower `tie`. Callers must check their ids."""

    def __init__(self, ids: int) -> None:
        # An array with no rows has other strides, and numba would compile everything again for it.
        self.priorities, self.ties, self.items = columns(ids + 1, np.float64, np.int64, np.int32)
        self.places = np.empty(ids, np.int32)
        """Each id's index in `items`."""
        self.size = 0

    def push(self, item: int, priority: float, tie: int) -> None:
        self.size += 1
        self._settle(self.size - 1, item, priority, tie)

    def replace(self, old: int, item: int, priority: float, tie: int) -> None:
        """Take one id out and put one in, which may be the same."""
        self._settle(self.places[old], item, priority, tie)

    def remove(self, item: int) -> None:
        self.size = last = self.size - 1
        if self.places[item] != last:
            self.replace(item, self.items[last], self.priorities[last], self.ties[last])

    def _precedes(self, place: int, priority: float, tie: int) -> bool:
        other = self.priorities[place]
        return (other < priority) | ((other == priority) & (self.ties[place] < tie))

    def _put(self, place: int, item: int, priority: float, tie: int) -> None:
        self.items[place], self.priorities[place], self.ties[place] = item, priority, tie
        self.places[item] = place

    def _move(self, source: int, place: int) -> None:
        self._put(place, self.items[source], self.priorities[source], self.ties[source])

    def _settle(self, hole: int, item: int, priority: float, tie: int) -> None:
        """Move the hole up or down until the item belongs there, and put it in."""
        size = self.size
        while hole > 0 and not self._precedes((hole - 1) >> 1, priority, tie):
            self._move((hole - 1) >> 1, hole)
            hole = (hole - 1) >> 1
        while 2 * hole + 1 < size:
            child = 2 * hole + 1
            if child + 1 < size:
                child += int(self._precedes(child + 1, self.priorities[child], self.ties[child]))
            if not self._precedes(child, priority, tie):
                break
            self._move(child, hole)
            hole = child
        self._put(hole, item, priority, tie)
