"""The requests of a replica that wait for a load from the CPU tier, or to start after it."""

import math

import numpy as np

from wakman.arrays import Int64s
from wakman.cache.groups import Groups
from wakman.cache.policy import Request
from wakman.jit import jitable, subroutine
from wakman.simulator.requests import Requests
from wakman.simulator.waiting import is_less_urgent

_TOO_MANY = 2**62


class Transfers:
    """The first `count` of `ids` are the requests, in the order in which they may start.

    Each holds the blocks for its load.
    """

    def __init__(self, requests: Requests, most: int, step_tokens: int) -> None:
        self.requests, self.step_tokens = requests, step_tokens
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

    @subroutine
    def blocks_to_begin(self, groups: Groups, id_: int, hit: int, loaded: int) -> int:
        """Return the free blocks that a new load needs: its own, and those that it or others lack.

        No number will do while another loads the same blocks, since it will then hit them.
        """
        lacking, position = 0, hit // groups.unit
        for other in self.ids[: self.count]:
            own = self.requests.blocks_of[other]
            is_there = own["hit"] <= hit < own["tokens"]
            if is_there and self._hash(other, position) == self._hash(id_, position):
                return _TOO_MANY
            lacking += self.blocks_lacking(groups, other, own["tokens"])
        lacking = max(lacking, self.blocks_lacking(groups, id_, loaded))
        has_place = self.count < len(self.ids)
        return groups.blocks_to_load(hit, loaded) + lacking if has_place else _TOO_MANY

    @subroutine
    def blocks_lacking(self, groups: Groups, id_: int, loaded: int) -> int:
        """Return the blocks that a request needs to start, once it has loaded these tokens."""
        record, most = self.requests.records[id_], self.step_tokens
        tokens, prompt = record["tokens"], record["prompt_tokens"]
        request = Request(record["number"], 0.0, prompt, tokens - prompt)
        covered = -(-loaded // groups.grain) * groups.grain
        return max(
            groups.blocks_to_admit(covered, tokens, most, request),
            groups.blocks_to_grow(loaded, min(loaded + most, tokens), request),
        )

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
