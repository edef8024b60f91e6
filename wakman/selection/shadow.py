"""Shadows: simulated pools that follow the live events, each under a policy of its own.

Hashes are chained, so every k-th one names a block k times as large, and a shadow of such blocks
costs a k-th of the work. A shadow holds a prompt's blocks for as long as the live request does.
It adds the reply's blocks when the request lets go, and it never delays or preempts a request.
"""

from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s, Records, offsets_of
from wakman.cache import history, pool
from wakman.cache import table as tables
from wakman.cache.events import ADMIT, RESUME, Events
from wakman.cache.pool import PolicyFactory, Pool
from wakman.cache.table import GHOST_POOLS, BlockTable
from wakman.jit import kernel
from wakman.policies.base import Policy, Request

_GROUP = 0

SIGHTING = np.dtype(
    [
        ("hit_tokens", np.int64),
        ("known_tokens", np.int64),  # The leading run that is cached or a ghost.
        ("uses", np.int64),  # Of the last block of that run, before this request.
        ("idle_seconds", np.float64),  # Since that block was last used.
    ]
)
"""What a shadow knew of a prompt at its first admission. All 0 for other events."""


class Feed(NamedTuple):
    """Thinned events, with each release tied to its admission."""

    records: Records
    offsets: Int64s
    hashes: Int64s
    admission: Int64s
    """For a release: the event of this feed that took the blocks, or NONE for an earlier feed."""
    closing: Int64s
    """The releases whose admission was in an earlier feed."""
    opening: Int64s
    """The admissions whose release is still to come."""


def make_feed(events: Events, stride: int) -> Feed:
    """Keep every `stride`-th hash of each chain."""
    offsets, hashes = events.offsets, events.hashes
    if stride > 1:
        offsets = offsets_of(np.diff(events.offsets) // stride)
        hashes = np.empty(offsets[-1], np.int64)
        _thin(events.offsets, events.hashes, stride, offsets, hashes)

    running: dict[int, int] = {}
    admission, closing = [], []
    kinds, requests = events.records["kind"].tolist(), events.records["request"].tolist()
    for index, (kind, request) in enumerate(zip(kinds, requests, strict=True)):
        admission.append(running.pop(request, NONE))
        if kind in (ADMIT, RESUME):
            running[request] = index
        elif admission[index] == NONE:
            closing.append(index)
    links = (np.array(part, np.int64) for part in (admission, closing, list(running.values())))
    return Feed(events.records, offsets, hashes, *links)


class Shadow:
    def __init__(
        self, capacity: int, block_size: int, policy: PolicyFactory, ghost_pools: int = GHOST_POOLS
    ) -> None:
        self.pool = Pool(capacity, block_size, policy, ghost_pools)
        self._held: dict[int, Int32s] = {}

    def follow(self, feed: Feed) -> Records:
        """Apply the events, and return a `SIGHTING` for each."""
        blocks = np.empty(len(feed.hashes), np.int32)
        counts = np.zeros(len(feed.records), np.int64)
        sightings = np.zeros(len(feed.records), SIGHTING)
        requests, starts = feed.records["request"], feed.offsets
        for index in feed.closing.tolist():
            held = self._held.pop(requests[index], blocks[:0])
            counts[index] = len(held)
            blocks[starts[index] : starts[index] + len(held)] = held
        self.pool.run(_follow, feed, blocks, counts, sightings, self.pool.scratch)
        for index in feed.opening.tolist():
            held = blocks[starts[index] : starts[index] + counts[index]]
            self._held[requests[index]] = held.copy()
        return sightings


def _follow(
    table: BlockTable,
    policy: Policy,
    feed: Feed,
    all_blocks: Int32s,
    counts: Int64s,
    sightings: Records,
    scratch: Int32s,
) -> None:
    """`all_blocks` runs beside `feed.hashes`. The first `counts[i]` of event i's are held."""
    for index in range(len(feed.records)):
        event, start, end = feed.records[index], feed.offsets[index], feed.offsets[index + 1]
        chain, blocks = feed.hashes[start:end], all_blocks[start:end]
        request = Request(
            event["request"], event["time"], event["prompt_tokens"], event["generated_tokens"]
        )
        is_new = event["kind"] == ADMIT
        takes = is_new or event["kind"] == RESUME
        if takes:
            reach = chain[: (event["computed_tokens"] - 1) // table.block_size]
            counts[index] = tables.find_prefix(table, reach, _GROUP, blocks)[0]
            if is_new:
                _sight(table, reach, counts[index], request.now, sightings[index : index + 1])
            pool.claim(table, policy, blocks[: counts[index]], is_new, request, scratch)
        elif feed.admission[index] != NONE:
            counts[index] = counts[feed.admission[index]]
            for place in range(counts[index]):
                blocks[place] = all_blocks[feed.offsets[feed.admission[index]] + place]

        first = counts[index]
        counts[index] = min(len(blocks), first + tables.free_count(table))
        fresh = blocks[first : counts[index]]
        pool.allocate(table, policy, fresh, request.now)
        pool.store(table, policy, fresh, chain[first:], _GROUP, first, request)
        if not takes:
            pool.release(table, policy, blocks[: counts[index]], request, scratch)


@kernel
def _sight(table: BlockTable, chain: Int64s, hits: int, now: float, out: Records) -> None:
    sighting = out[0]
    sighting["hit_tokens"] = hits * table.block_size
    for position in range(max(hits - 1, 0), len(chain)):
        content = history.find(table.history, history.key_of(chain[position], _GROUP))
        if content == NONE:
            break
        sighting["known_tokens"] = (position + 1) * table.block_size
        sighting["uses"] = table.history.uses[content]
        sighting["idle_seconds"] = now - table.history.used_at[content]


@kernel
def _thin(offsets: Int64s, hashes: Int64s, stride: int, places: Int64s, out: Int64s) -> None:
    for chain in range(len(offsets) - 1):
        for index in range(places[chain + 1] - places[chain]):
            out[places[chain] + index] = hashes[offsets[chain] + (index + 1) * stride - 1]
