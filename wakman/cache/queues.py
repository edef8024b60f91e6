"""A few FIFO queues over one range of ids, with removal from the middle in O(1).

An id is in at most one of the queues at a time.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wakman.arrays import NONE, Int32s, Int64s
from wakman.jit import portable


class Queues(NamedTuple):
    # Each queue is a ring through its own sentinel, which is numbered after the ids.
    before: Int32s
    after: Int32s
    home: NDArray[np.signedinteger]
    """The queue that each id is in, or NONE."""
    sizes: Int64s


def create(ids: int, count: int) -> Queues:
    before, after = np.empty((2, ids + count), np.int32)
    before[ids:] = after[ids:] = np.arange(ids, ids + count)
    home: NDArray[np.signedinteger] = np.full(ids, NONE, "int8" if count < 128 else "int32")
    return Queues(before, after, home, np.zeros(count, np.int64))


@portable
def push(queues: Queues, queue: int, item: int) -> None:
    """Put an id that is in no queue at the back of `queue`."""
    sentinel = len(queues.home) + int(queue)
    last = queues.before[sentinel]
    queues.after[last] = item
    queues.before[item] = last
    queues.after[item] = sentinel
    queues.before[sentinel] = item
    queues.home[item] = queue
    queues.sizes[queue] += 1


@portable
def remove(queues: Queues, item: int) -> None:
    """Take an id out of the queue that it is in."""
    ahead, following = queues.before[item], queues.after[item]
    queues.after[ahead] = following
    queues.before[following] = ahead
    queues.sizes[queues.home[item]] -= 1
    queues.home[item] = NONE


@portable
def front(queues: Queues, queue: int) -> int:
    """The first id of a queue that is not empty."""
    return queues.after[len(queues.home) + queue]


@portable
def pop(queues: Queues, queue: int) -> int:
    """Take the id at the front of a queue that is not empty."""
    item = front(queues, queue)
    remove(queues, item)
    return item


@portable
def abandon(queues: Queues, queue: int) -> None:
    """Empty a queue in O(1). Its ids keep a stale `home` until they are pushed again."""
    sentinel = len(queues.home) + queue
    queues.before[sentinel] = queues.after[sentinel] = sentinel
    queues.sizes[queue] = 0


@portable
def peek(queues: Queues, queue: int, out: Int32s) -> None:
    """Copy the first `len(out)` ids of a queue into `out`."""
    item = len(queues.home) + queue
    for index in range(len(out)):
        item = queues.after[item]
        out[index] = item
