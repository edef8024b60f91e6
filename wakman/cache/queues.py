"""FIFO queues of blocks, for policies to build on."""

import numpy as np

from wakman.arrays import NONE, Int8s, Int32s, columns
from wakman.errors import PolicyError

_SENTINEL = -2


class Queues:
    """FIFO queues of ids, as doubly linked lists. An id is in at most one of the queues.

    The queues work in a `CompiledPolicy` and in plain Python. Each call takes constant time for
    each id, removal from the middle included. `push` adds at the back, and `pop` takes the front.

    Args:
        ids: The queues can hold the ids from 0 to `ids - 1`.
        count: The number of queues, which are numbered from 0.

    Raises:
        PolicyError: If a call pushes an id that is out of range or already queued, removes an id
            that is in no queue, or takes more ids than a queue has.
    """

    def __init__(self, ids: int, count: int = 1) -> None:
        # Each queue is a ring through its own sentinel, which is numbered after the ids.
        self._before, self._after, self._home = columns(ids + count, np.int32, np.int32, np.int32)
        self._before[ids:] = self._after[ids:] = np.arange(ids, ids + count)
        self._home[:ids], self._home[ids:] = NONE, _SENTINEL
        self._ids = ids
        self._sizes = np.zeros(count, np.int64)

    def size(self, queue: int) -> int:
        return self._sizes[queue]

    def queue_of(self, item: int) -> int:
        """Return the queue that an id is in, or -1."""
        return max(self._home[item], NONE)

    def front(self, queue: int) -> int:
        return self._after[self._sentinel(queue, 1)]

    def back(self, queue: int) -> int:
        return self._before[self._sentinel(queue, 1)]

    def push(self, queue: int, item: int) -> None:
        sentinel = self._sentinel(queue, 0)
        self._close(queue, self._append(queue, self._before[sentinel], item), sentinel, 1)

    def push_front(self, queue: int, item: int) -> None:
        sentinel = self._sentinel(queue, 0)
        following = self._after[sentinel]
        self._close(queue, self._append(queue, sentinel, item), following, 1)

    def push_all(self, queue: int, items: Int32s) -> None:
        """Add the ids at the back of a queue, in their order."""
        sentinel = self._sentinel(queue, 0)
        last = self._before[sentinel]
        for item in items:
            last = self._append(queue, last, item)
        self._close(queue, last, sentinel, len(items))

    def push_each(self, queues: Int8s, items: Int32s) -> None:
        """Put each id at the back of the queue `queues[id]`."""
        index = 0
        while index < len(items):
            first, queue = index, int(queues[items[index]])
            sentinel = self._sentinel(queue, 0)
            last = self._before[sentinel]
            while index < len(items) and queues[items[index]] == queue:
                last = self._append(queue, last, items[index])
                index += 1
            self._close(queue, last, sentinel, index - first)

    def remove(self, item: int) -> None:
        """Take an id out of whichever queue has it."""
        queue = self._leave(item)
        self._close(queue, self._before[item], self._after[item], -1)

    def remove_all(self, items: Int32s) -> None:
        # A hit's blocks lie back to front in their queue, so each run of them is unlinked at once.
        index = 0
        while index < len(items):
            first, item = index, items[index]
            queue, following = self._leave(item), self._after[item]
            item, index = self._before[item], index + 1
            while index < len(items) and item == items[index]:
                self._leave(item)
                item, index = self._before[item], index + 1
            self._close(queue, item, following, first - index)

    def pop(self, queue: int) -> int:
        item = self.front(queue)
        self.remove(item)
        return item

    def pop_into(self, queue: int, out: Int32s) -> None:
        """Fill `out` from the front of a queue."""
        sentinel = self._sentinel(queue, len(out))
        item = self._after[sentinel]
        for index in range(len(out)):
            out[index], self._home[item] = item, NONE
            item = self._after[item]
        self._close(queue, sentinel, item, -len(out))

    def clear(self) -> None:
        """Empty every queue, in time that grows with `ids` and `count`."""
        for item in range(self._ids):
            self._home[item] = NONE
        for queue in range(len(self._sizes)):
            sentinel = self._ids + queue
            self._close(queue, sentinel, sentinel, -self._sizes[queue])

    def _sentinel(self, queue: int, needed: int) -> int:
        if not 0 <= queue < len(self._sizes) or self._sizes[queue] < needed:
            raise PolicyError("there is no such queue, or it has too few ids")
        return self._ids + int(queue)

    def _append(self, queue: int, last: int, item: int) -> int:
        if not 0 <= item < len(self._home) or self._home[item] != NONE:
            raise PolicyError("a queue got an id that is out of range, or already in a queue")
        self._after[last], self._before[item], self._home[item] = item, last, queue
        return item

    def _leave(self, item: int) -> int:
        if not 0 <= item < len(self._home) or self._home[item] < 0:
            raise PolicyError("an id that is in no queue cannot be removed")
        queue, self._home[item] = self._home[item], NONE
        return queue

    def _close(self, queue: int, ahead: int, following: int, added: int) -> None:
        self._after[ahead], self._before[following] = following, ahead
        self._sizes[queue] += added
