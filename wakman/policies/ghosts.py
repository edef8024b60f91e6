"""Two FIFO queues of the contents that a policy has evicted.

Each is a ring in which a content that returns leaves a hole. Ghosts are seldom in the processor's
cache, and a ring is read in order, where a linked list would wait for each link.
"""

from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import queues
from wakman.cache.queues import Queues
from wakman.cache.table import BlockTable
from wakman.jit import portable, subroutine


class Ghosts(NamedTuple):
    """A queue may hold two pools' worth at most."""

    rings: Int32s
    """The two lie end to end."""
    length: int
    """Of each ring, a power of two."""
    place: Int32s
    """By content: where in `rings` it is, or NONE."""
    fronts: Int64s
    backs: Int64s
    """These two count on as they go round."""
    sizes: Int64s


def create(table: BlockTable) -> Ghosts:
    length = 1 << (3 * table.capacity).bit_length()
    # One large array gets large pages, and a switch waits for each page that it touches.
    rings, place = np.split(np.empty(2 * length + len(table.history.key), np.int32), [2 * length])
    place[:] = NONE
    return Ghosts(rings, length, place, *np.zeros((3, 2), np.int64))


@portable
def add(ghosts: Ghosts, queue: int, content: int, limit: int) -> None:
    if ghosts.place[content] == NONE:  # A second copy may have been evicted before.
        _put(ghosts, queue, _room_for(ghosts, queue, 1), content)
        ghosts.backs[queue] += 1
        ghosts.sizes[queue] += 1
        trim(ghosts, queue, limit)


@portable
def add_evicted(ghosts: Ghosts, table: BlockTable, blocks: Queues, queue: int, out: Int32s) -> None:
    """Take the first `len(out)` blocks of a queue, and add their contents to its ghosts.

    In one loop the wait for each block's successor passes in other work.
    """
    block, back = queues.front(blocks, queue), _room_for(ghosts, queue, len(out))
    for index in range(len(out)):
        out[index], content = block, table.content[block]
        if ghosts.place[content] == NONE:
            _put(ghosts, queue, back, content)
            back += 1
        block = blocks.after[block]
    queues.cut_before(blocks, queue, block, len(out))
    ghosts.sizes[queue] += back - ghosts.backs[queue]
    ghosts.backs[queue] = back


@portable
def take(ghosts: Ghosts, table: BlockTable, block: int) -> int:
    """Strike off the content just stored in `block`. Return the queue that it was in, or NONE."""
    content = table.content[block]
    place = ghosts.place[content]
    if place == NONE:
        return NONE
    queue = int(place >= ghosts.length)
    ghosts.rings[place] = ghosts.place[content] = NONE
    ghosts.sizes[queue] -= 1
    # On a first use the id was queued for another content, which the table has since forgotten.
    return queue if table.history.uses[content] > 1 else NONE


@portable
def trim(ghosts: Ghosts, queue: int, size: int) -> None:
    """Drop a queue's oldest until it has `size` at most."""
    front, left = ghosts.fronts[queue], ghosts.sizes[queue]
    while left > size:
        content = ghosts.rings[_place(ghosts, queue, front)]
        front += 1
        if content != NONE:
            ghosts.place[content] = NONE
            left -= 1
    ghosts.fronts[queue], ghosts.sizes[queue] = front, left


@portable
def inherit(ghosts: Ghosts, table: BlockTable, most_uses: int, limit: int) -> None:
    """Start with the last pool's worth of evictions: in queue 0 up to `most_uses` uses, else 1."""
    history, is_frequent = table.history, table.scratch
    count = min(history.evictions[0], table.capacity, len(history.ghosts))
    first = (history.evictions[0] - count) % len(history.ghosts)
    for index in range(count):  # Alone in a loop, so that many can be fetched at once.
        content = history.ghosts[_wrapped(first + index, len(history.ghosts))]
        is_frequent[index] = history.uses[max(content, 0)] > most_uses
    for index in range(count):
        content, queue = (
            history.ghosts[_wrapped(first + index, len(history.ghosts))],
            is_frequent[index],
        )
        if content != NONE:
            _put(ghosts, queue, ghosts.backs[queue], content)
            ghosts.backs[queue] += 1
    for queue in range(2):
        ghosts.sizes[queue] = ghosts.backs[queue]
        trim(ghosts, queue, limit)


@portable
def _wrapped(slot: int, length: int) -> int:
    return slot if slot < length else slot - length


@portable
def _place(ghosts: Ghosts, queue: int, count: int) -> int:
    return queue * ghosts.length + (count & (ghosts.length - 1))


@portable
def _put(ghosts: Ghosts, queue: int, count: int, content: int) -> None:
    place = _place(ghosts, queue, count)
    ghosts.rings[place], ghosts.place[content] = content, place


@portable
def _room_for(ghosts: Ghosts, queue: int, count: int) -> int:
    """Return the queue's back."""
    if ghosts.backs[queue] - ghosts.fronts[queue] + count > ghosts.length:
        _close_holes(ghosts, queue)
    return ghosts.backs[queue]


@subroutine
def _close_holes(ghosts: Ghosts, queue: int) -> None:
    back = ghosts.fronts[queue]
    for count in range(back, ghosts.backs[queue]):
        content = ghosts.rings[_place(ghosts, queue, count)]
        if content != NONE:
            _put(ghosts, queue, back, content)
            back += 1
    ghosts.backs[queue] = back
