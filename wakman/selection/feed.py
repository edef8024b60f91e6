"""Prepares events for shadows, by sampling their chains and tying each release to its admission."""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import HASH_FACTOR, NONE, Int64s, Records
from wakman.cache.events import EVENT, FINISH, PREEMPT, Events
from wakman.jit import gil_kernel, jitable
from wakman.jit.structs import Struct

NUMBER, EVENTS, OWNERS, CARRIED = range(4)


class Feed(NamedTuple):
    """A batch of events. An *owner* of blocks is a request, from an admission to its release.

    Owners that are carried over from the previous feed are numbered first. The arrays have room to
    spare. `counts` has the feed's own number, and then how much of the arrays is in use.
    """

    counts: Int64s
    records: Records
    offsets: Int64s
    hashes: Int64s
    owner: Int64s
    """Each event's owner. The arrays that follow are indexed by owner."""
    request: Int64s
    """The owner's request, or NONE once it has released its blocks."""
    bases: Int64s
    """Where the owner's blocks start when all are laid end to end, and then where the last ends."""
    former: Int64s
    """The owner's number in the previous feed, if it was carried over."""
    by_request: Int64s
    """A hash table of the owners."""


class Feeder:
    def __init__(self, stride: int = 1) -> None:
        """Keep every `stride`-th hash of each chain."""
        self._stride, self._running = stride, 0
        self._feed, self._spare = _new_feed(1, 0), _new_feed(1, 0)

    def feed(self, events: Events) -> Struct:
        """Return the `Struct` of a `Feed`, which is valid until the next call."""
        rows, hashes = self._running + len(events.records), len(events.hashes) // self._stride
        if rows > len(self._spare.source.records) or hashes > len(self._spare.source.hashes):
            self._spare = _new_feed(rows * 3 // 2, hashes * 3 // 2)
        running = _fill(self._spare, self._feed, *events, self._stride)
        self._running, self._feed, self._spare = running, self._spare, self._feed
        return self._feed


def _new_feed(rows: int, hashes: int) -> Any:
    """Return a `Struct`, which compiled code takes for a `Feed`."""
    offsets, owner, request, bases, former = np.zeros((5, rows + 1), np.int64)
    feed = Feed(
        counts=np.zeros(4, np.int64),
        records=np.empty(rows, EVENT),
        offsets=offsets,
        hashes=np.empty(hashes, np.int64),
        owner=owner,
        request=request,
        bases=bases,
        former=former,
        by_request=np.empty(2 << rows.bit_length(), np.int64),
    )
    return Struct(feed)


@gil_kernel
def _fill(
    feed: Feed, earlier: Feed, records: Records, offsets: Int64s, hashes: Int64s, stride: int
) -> int:
    """Write the events into a feed. Return how many requests hold blocks at its end."""
    for slot in range(len(feed.by_request)):
        feed.by_request[slot] = NONE
    lengths, count = feed.bases[1:], 0
    for former in range(earlier.counts[OWNERS]):
        if earlier.request[former] != NONE:
            feed.by_request[_slot(feed, earlier.request[former])] = count
            feed.request[count], feed.former[count] = earlier.request[former], former
            lengths[count] = earlier.bases[former + 1] - earlier.bases[former]
            count += 1
    feed.counts[NUMBER] = earlier.counts[NUMBER] + 1
    feed.counts[EVENTS], feed.counts[CARRIED] = len(records), count

    for index in range(len(records)):
        event, length = records[index], (offsets[index + 1] - offsets[index]) // stride
        feed.records[index] = event
        feed.offsets[index + 1] = feed.offsets[index] + length
        thin(hashes[offsets[index] :], stride, feed.hashes[feed.offsets[index] :][:length])
        slot = _slot(feed, event["request"])
        own = feed.by_request[slot]
        if own == NONE:  # A release has no owner if its request began before the shadows did.
            own, count = count, count + 1
            feed.by_request[slot], lengths[own] = own, 0
        releases = event["kind"] == FINISH or event["kind"] == PREEMPT
        feed.request[own] = NONE if releases else event["request"]
        feed.owner[index], lengths[own] = own, max(lengths[own], length + 1)

    feed.counts[OWNERS], running = count, 0
    for own in range(count):
        feed.bases[own + 1] += feed.bases[own]
        running += feed.request[own] != NONE
    return running


@jitable
def _slot(feed: Feed, request: int) -> int:
    mask = len(feed.by_request) - 1
    slot = request * HASH_FACTOR & mask
    while feed.by_request[slot] != NONE and feed.request[feed.by_request[slot]] != request:
        slot = (slot + 1) & mask
    return slot


@jitable
def thin(chain: Int64s, stride: int, out: Int64s) -> None:
    """Fill `out` with every `stride`-th hash of a chain.

    Each hash is rotated, so that those that a trace numbered in order stay consecutive.
    """
    bits = 0
    while stride >> bits + 1:
        bits += 1
    for place in range(len(out)):
        kept = chain[(place + 1) * stride - 1]
        out[place] = (kept >> bits & ~(-1 << 63 - bits << 1)) | kept << 63 - bits << 1
