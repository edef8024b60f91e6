"""Shadows: simulated pools that follow the live events, each under a policy of its own.

Hashes are chained, so every k-th one names a block k times as large, and a shadow of such blocks
costs a k-th of the work. A shadow holds a prompt's blocks for as long as the live request does.
It adds the reply's blocks when the request lets go, and it never delays or preempts a request.
"""

from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s, Records, offsets_of
from wakman.cache import history, holding
from wakman.cache import table as tables
from wakman.cache.events import ADMIT, RESUME, Events
from wakman.cache.layout import group_count, passed_blocks
from wakman.cache.pool import Pool
from wakman.cache.table import BlockTable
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
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._held: dict[int, tuple[Int32s, int]] = {}

    def follow(self, feed: Feed) -> Records:
        """Apply the events, and return a `SIGHTING` for each."""
        held = np.empty((group_count(self.pool.table.layout), len(feed.hashes)), np.int32)
        counts, passed = np.zeros((2, len(feed.records)), np.int64)
        sightings = np.zeros(len(feed.records), SIGHTING)
        requests, starts = feed.records["request"], feed.offsets
        for index in feed.closing.tolist():
            blocks, passed[index] = self._held.pop(requests[index], (held[:, :0], 0))
            counts[index] = blocks.shape[1]
            held[:, starts[index] : starts[index] + counts[index]] = blocks
        self.pool.run(_follow, feed, held, counts, passed, sightings, self.pool.scratch)
        for index in feed.opening.tolist():
            blocks = held[:, starts[index] : starts[index] + counts[index]]
            self._held[requests[index]] = blocks.copy(), passed[index]
        return sightings


def _follow(
    table: BlockTable,
    policy: Policy,
    feed: Feed,
    held: Int32s,
    counts: Int64s,
    passed: Int64s,
    sightings: Records,
    scratch: Int32s,
) -> None:
    """Each row of `held` runs beside `feed.hashes`. Event i holds its first `counts[i]` blocks."""
    layout, size = table.layout, table.block_size
    for index in range(len(feed.records)):
        event, base = feed.records[index], feed.offsets[index]
        chain = feed.hashes[base : feed.offsets[index + 1]]
        request = Request(
            event["request"], event["time"], event["prompt_tokens"], event["generated_tokens"]
        )
        is_new, junction = event["kind"] == ADMIT, 0
        takes = is_new or event["kind"] == RESUME
        if takes:
            prompt = chain[: (event["computed_tokens"] - 1) // size]
            hits, reach, passed[index] = holding.find(table, prompt, held, base)
            counts[index], junction = hits, reach if reach > hits else 0
            if is_new:
                _sight(table, prompt, hits, request.now, sightings[index : index + 1])
            holding.claim(table, policy, held, base, passed[index], hits, is_new, request, scratch)
        elif feed.admission[index] != NONE:
            earlier = feed.admission[index]
            counts[index], passed[index] = counts[earlier], passed[earlier]
            for group in range(len(held)):
                for place in range(counts[index]):
                    held[group, base + place] = held[group, feed.offsets[earlier] + place]

        first = counts[index]
        counts[index] = end = min(len(chain), first + tables.free_count(table) // len(held))
        holding.allocate(table, policy, held, base + first, base + end, request.now)
        holding.store(table, policy, held, base, chain, (first, end), junction, request)
        # First what has left the window, and then, if the request is done, the rest.
        stop = min(passed_blocks(layout, event["computed_tokens"], size), end)
        for is_done in range(0 if layout.window_groups else 1, 1 if takes else 2):
            stop = end if is_done else max(stop, passed[index])
            start, passed[index] = passed[index], stop
            holding.release(table, policy, held, base, start, stop, is_done == 0, request, scratch)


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
