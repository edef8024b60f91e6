"""Prepares events for shadows: it thins their chains, and ties each release to its admission."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from wakman.arrays import Int64s, Records, offsets_of
from wakman.cache.events import ADMIT, RESUME, Events
from wakman.jit import kernel
from wakman.jit.structs import Struct


class Feed(NamedTuple):
    """A *holding* is a request's blocks, from an admission to the next release.

    Those that are carried over from the feed before are numbered first.
    """

    records: Records
    offsets: Int64s
    hashes: Int64s
    holding: Int64s
    """By event."""
    bases: Int64s
    """Where each holding's blocks go when all are laid end to end, and where the last ends."""
    carried: Int64s
    """Their numbers in the feed before."""
    former_bases: Int64s


class Feeder:
    def __init__(self, stride: int = 1) -> None:
        """Keep every `stride`-th hash of each chain."""
        self._stride = stride
        self._running: dict[int, int] = {}
        """The holding of each request that has one."""
        self._lengths: list[int] = []
        self._bases = np.zeros(1, np.int64)

    def feed(self, events: Events) -> Struct:
        """Of a `Feed`."""
        records, offsets, hashes = events
        counts = (offsets[1:] - offsets[:-1]) // self._stride
        if self._stride > 1:
            offsets = offsets_of(counts)
            hashes = np.empty(offsets[-1], np.int64)
            _thin(events.offsets, events.hashes, self._stride, offsets, hashes)

        carried, former_bases = list(self._running.values()), self._bases
        running = self._running = {request: own for own, request in enumerate(self._running)}
        lengths = self._lengths = [self._lengths[former] for former in carried]
        holdings = []
        columns = records["kind"].tolist(), records["request"].tolist(), counts.tolist()
        for kind, request, count in zip(*columns, strict=True):
            own, takes = running.pop(request, None), kind in (ADMIT, RESUME)
            if own is None or takes:  # A release may be of a request that came before the shadows.
                own = len(lengths)
                lengths.append(count)
            elif count > lengths[own]:
                lengths[own] = count
            if takes:
                running[request] = own
            holdings.append(own)
        self._bases = np.array([0, *accumulate(lengths)], np.int64)
        links = np.array(holdings, np.int64), self._bases, np.array(carried, np.int64), former_bases
        return Struct(Feed(records, offsets, hashes, *links))


@kernel
def _thin(offsets: Int64s, hashes: Int64s, stride: int, places: Int64s, out: Int64s) -> None:
    for chain in range(len(offsets) - 1):
        for index in range(places[chain + 1] - places[chain]):
            out[places[chain] + index] = hashes[offsets[chain] + (index + 1) * stride - 1]
