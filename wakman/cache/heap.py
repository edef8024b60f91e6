"""A priority queue of blocks, for policies to build on.

`Heap` is a tournament tree over sorted runs. A release comes tail first, so its priorities mostly
rise. Each rising run is a linked list, and only the runs' heads are in the tree. A call therefore
takes constant time, or time that grows with the logarithm of the number of runs.
"""

import math

import numpy as np

from wakman.arrays import NONE, Int32s, columns
from wakman.errors import PolicyError
from wakman.jit import subroutine

_ABSENT = -2


class Heap:
    """A priority queue of ids. The lowest priority comes first, and among equals the oldest.

    A heap works in a `CompiledPolicy` and in plain Python. `len(heap)` counts its ids.

    Args:
        ids: The heap can hold the ids from 0 to `ids - 1`, each at most once.

    Raises:
        PolicyError: If a call pushes an id that is out of range or present, or a priority of NaN;
            removes an absent id; or takes from an empty heap.
    """

    def __init__(self, ids: int) -> None:
        self._priority, self._sequence, self._before, self._after, self._run = columns(
            ids, np.float64, np.int64, np.int32, np.int32, np.int32
        )
        self._before[:] = _ABSENT
        # Node n has the winner of nodes 2n and 2n + 1, and run r has the leaf `_leaves + r`.
        self._lowest, self._winners = columns(2 << int(ids).bit_length(), np.float64, np.int32)
        self._lowest[1], self._winners[1] = math.inf, NONE
        self._spare_runs = np.zeros(len(self._winners), np.int32)
        self._leaves = self._spares = 1
        self._last, self._pushes, self._size = NONE, 0, 0

    def __len__(self) -> int:
        return self._size

    def contains(self, item: int) -> bool:
        return 0 <= item < len(self._before) and self._before[item] != _ABSENT

    def priority(self, item: int) -> float:
        """Return the priority with which an id was last pushed, also once it has left."""
        return self._priority[item]

    def push(self, item: int, priority: float) -> None:
        """Add an id that is not in the heap."""
        if not 0 <= item < len(self._before) or self._before[item] != _ABSENT:
            raise PolicyError("Heap.push got an id that is out of range, or already in the heap")
        if priority != priority:
            raise PolicyError("Heap.push got a priority of NaN")
        self._priority[item], self._sequence[item], self._after[item] = priority, self._pushes, NONE
        if self._last != NONE and self._priority[self._last] <= self._priority[item]:
            self._before[item], self._after[self._last] = self._last, item
        else:
            if not self._spares:
                self._double()
            self._spares -= 1
            self._lead(self._spare_runs[self._spares], item)
        self._last, self._pushes, self._size = item, self._pushes + 1, self._size + 1

    def remove(self, item: int) -> None:
        if not self.contains(item):
            raise PolicyError("Heap.remove got an id that is not in the heap")
        ahead, following = self._before[item], self._after[item]
        if ahead != NONE:
            self._after[ahead] = following
            if following != NONE:
                self._before[following] = ahead
        elif following != NONE:
            self._lead(self._run[item], following)
        else:
            self._play(self._run[item], math.inf, NONE)
            self._spare_runs[self._spares] = self._run[item]
            self._spares += 1
        if self._last == item:
            self._last = ahead
        self._before[item], self._size = _ABSENT, self._size - 1

    def remove_all(self, items: Int32s) -> None:
        for item in items:
            self.remove(item)

    def front(self) -> int:
        """Return the id with the lowest priority."""
        if not self._size:
            raise PolicyError("the heap is empty")
        return self._winners[1]

    def pop(self) -> int:
        """Remove and return the id with the lowest priority."""
        item = self.front()
        self.remove(item)
        return item

    def _lead(self, run: int, item: int) -> None:
        """Make an id the head of a run."""
        self._before[item], self._run[item] = NONE, run
        self._play(run, self._priority[item], item)

    def _play(self, run: int, priority: float, item: int) -> None:
        """Set a leaf, and play its matches up to the root."""
        node = self._leaves + run
        self._lowest[node], self._winners[node] = priority, item
        while node > 1:
            # A branch on the winner would be mispredicted half of the time, so only ties branch.
            rivals = self._lowest[node ^ 1]
            winner = node ^ int(rivals < priority)
            if rivals == priority:
                winner = node ^ int(self._is_older(self._winners[node ^ 1], self._winners[node]))
            priority, node = min(priority, rivals), node >> 1
            self._lowest[node], self._winners[node] = priority, self._winners[winner]

    def _is_older(self, item: int, other: int) -> bool:
        return item != NONE and (other == NONE or self._sequence[item] < self._sequence[other])

    @subroutine
    def _double(self) -> None:
        """Make the tree the left half of one twice as wide."""
        width = self._leaves
        while width:
            for node in range(width, 2 * width):
                left, right = node + width, node + 2 * width
                self._lowest[left], self._winners[left] = self._lowest[node], self._winners[node]
                self._lowest[right], self._winners[right] = math.inf, NONE
            width >>= 1
        for index in range(self._leaves):
            self._spare_runs[index] = self._leaves + index
        self._spares, self._leaves = self._leaves, 2 * self._leaves
