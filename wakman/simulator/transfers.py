"""The requests of a replica that wait for a load from the CPU tier, or to start after it."""

import math

import numpy as np

from wakman.arrays import Int64s
from wakman.jit import jitable
from wakman.simulator.requests import Requests
from wakman.simulator.waiting import is_less_urgent

_TOO_MANY = 2**62


class Transfers:
    """The first `count` of `ids` are the requests, in the order in which they may start.

    Each holds the blocks for its load.
    """

    def __init__(self, requests: Requests, most: int, block_size: int) -> None:
        self.requests, self.block_size = requests, block_size
        self.ids, self.count = np.zeros(most, np.int64), 0

    def add(self, id_: int, ends: float) -> None:
        requests, place = self.requests, self.count
        while requests.by_priority and place and is_less_urgent(requests, self.ids[place - 1], id_):
            self.ids[place] = self.ids[place - 1]
            place -= 1
        requests.records[id_]["loaded_at"], self.ids[place] = ends, id_
        self.count += 1

    def remove(self, id_: int) -> None:
        self.count = without(self.ids[: self.count], id_)

    def next_end(self, since: float) -> float:
        """Return when the first of them ends, of those that end at this time or later."""
        soonest = math.inf
        for id_ in self.ids[: self.count]:
            ends = self.requests.records[id_]["loaded_at"]
            soonest = min(soonest, ends) if ends >= since else soonest
        return soonest

    def blocks_to_begin(self, id_: int, hit: int, loaded: int) -> int:
        """Return the free blocks that a new load needs: its own, and those that the others lack.

        No number will do while another loads the same blocks, since it will then hit them.
        """
        blocks, position = (loaded - hit) // self.block_size, hit // self.block_size
        for other in self.ids[: self.count]:
            own = self.requests.blocks_of[other]
            is_there = own["hit"] <= hit < own["tokens"]
            if is_there and self._hash(other, position) == self._hash(id_, position):
                return _TOO_MANY
            blocks += self.blocks_lacking(other)
        return blocks if self.count < len(self.ids) else _TOO_MANY

    def blocks_lacking(self, id_: int) -> int:
        """Return the blocks that a request's prompt needs beyond its load."""
        tokens = self.requests.records[id_]["tokens"] - self.requests.blocks_of[id_]["tokens"]
        return -(-tokens // self.block_size)

    def _hash(self, id_: int, position: int) -> int:
        return self.requests.hashes[self.requests.records[id_]["first_hash"] + position]


@jitable
def without(ids: Int64s, gone: int) -> int:
    """Take an id out of a list, if it is there. Return the new length."""
    kept = 0
    for id_ in ids:
        ids[kept] = id_
        kept += id_ != gone
    return kept
