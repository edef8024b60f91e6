"""The router, which picks a replica for each request.

`cache_aware` has the rule and the defaults of vllm-router. It remembers which prompts it has sent
where, and knows nothing of what a replica has evicted. A prompt that mostly repeats an earlier one
goes to the least busy of the replicas that have seen most of it. Any other goes to the least busy
of all, and so does every prompt while the fleet is out of balance.

Of replicas that are equally busy, it takes the one that has gone longest without a request.
vllm-router 0.1.17 always takes the same one, and so leaves idle pools unused.
`cache_aware_fixed_ties` does as that release does.
"""

import numpy as np

from wakman.arrays import HASH_FACTOR, NONE, Int64s
from wakman.jit import kernel, subroutine
from wakman.traffic.fleet import ROUTERS, Fleet
from wakman.traffic.trace import Trace

ROUND_ROBIN, STICKY, CACHE_AWARE, STICKY_LEAST_LOADED, FIXED_TIES = range(len(ROUTERS))

_MATCH = 0.3  # The share of a prompt that must have been seen.
_MORE_REQUESTS, _TIMES_AS_MANY = 64, 1.5  # Beyond both, the busiest replica is out of balance.


class Router:
    """A router for one trace, which needs its `turns` if there are several replicas."""

    def __init__(self, trace: Trace, fleet: Fleet) -> None:
        replicas = int(fleet.replicas)
        self.kind = ROUTERS.index(fleet.router) if replicas > 1 else ROUND_ROBIN
        self.offsets, self.prompt_tokens = trace.offsets, trace.prompt_tokens
        self.hashes, self.block_size = trace.hashes, trace.block_size
        self.unfinished, self.turn = np.zeros(replicas, np.int64), 0
        self.replica_of = np.zeros(len(trace), np.int64)
        """Where each request was last sent."""
        self.last_turn = np.zeros(replicas, np.int64)
        """When each replica was last chosen, for a router that spreads its ties."""
        self.first_turns, slots = np.zeros(0, np.int64), 1
        if self.kind == STICKY:  # A hash of a session's id spreads them no better than this.
            assert trace.turns is not None
            homes = np.random.default_rng(0).integers(replicas, size=len(trace))
            self.replica_of = homes[trace.turns.first_turns()]
        elif self.kind == STICKY_LEAST_LOADED:
            assert trace.turns is not None
            self.first_turns, self.replica_of[:] = trace.turns.first_turns(), NONE
        elif self.kind != ROUND_ROBIN:
            assert trace.turns is not None
            blocks = trace.prompt_tokens // trace.block_size
            distinct = _new_blocks(trace.hashes, trace.offsets, blocks, trace.turns.previous)
            slots = 1 << (distinct * 3 // 2).bit_length()
        self.keys, self.is_used = np.zeros(slots, np.int64), np.zeros(slots, np.bool_)
        self.seen_by = np.zeros((slots, -(-replicas // 64)), np.int64)
        """A hash table of blocks has a bit here for each replica that was sent one."""

    def route(self, id_: int) -> int:
        if self.kind == ROUND_ROBIN:
            self.replica_of[id_] = self._next_in_turn()
        elif self.kind == STICKY_LEAST_LOADED:
            # No client says that its session is over, so the fewest sessions are the next in turn.
            first = self.first_turns[id_]
            if self.replica_of[first] == NONE:
                self.replica_of[first] = self._next_in_turn()
            self.replica_of[id_] = self.replica_of[first]
        elif self.kind != STICKY:
            self.replica_of[id_] = self._follow_prefix(id_)
            if self.kind == CACHE_AWARE:
                self.turn += 1
                self.last_turn[self.replica_of[id_]] = self.turn
        self.unfinished[self.replica_of[id_]] += 1
        return self.replica_of[id_]

    def finish(self, id_: int) -> None:
        self.unfinished[self.replica_of[id_]] -= 1

    def _next_in_turn(self) -> int:
        self.turn += 1
        return (self.turn - 1) % len(self.unfinished)

    @subroutine
    def _follow_prefix(self, id_: int) -> int:
        tokens = self.prompt_tokens[id_]
        hashes = self.hashes[self.offsets[id_] :][: tokens // self.block_size]
        matched = len(hashes)
        while matched and not self.is_used[self._slot(hashes[matched - 1])]:
            matched -= 1
        chosen = self._least_busy(NONE)
        if matched * self.block_size > _MATCH * tokens and self._is_balanced(chosen):
            chosen = self._least_busy(self._slot(hashes[matched - 1]))
        for position in range(len(hashes) - 1, -1, -1):
            slot = self._slot(hashes[position])
            if self._has_seen(chosen, slot):
                break
            self.keys[slot], self.is_used[slot] = hashes[position], True
            self.seen_by[slot, chosen // 64] |= np.int64(1) << chosen % 64
        return chosen

    def _is_balanced(self, least_busy: int) -> bool:
        fewest = most = self.unfinished[least_busy]
        for count in self.unfinished:
            most = max(most, count)
        return most - fewest <= _MORE_REQUESTS or most <= _TIMES_AS_MANY * fewest

    def _least_busy(self, slot: int) -> int:
        """Choose among the replicas that have seen this block, or with NONE among all."""
        best = NONE
        for replica in range(len(self.unfinished)):
            is_better = best == NONE or self._is_idler(replica, best)
            if is_better and (slot == NONE or self._has_seen(replica, slot)):
                best = replica
        return best

    def _is_idler(self, replica: int, other: int) -> bool:
        if self.unfinished[replica] == self.unfinished[other]:
            return self.last_turn[replica] < self.last_turn[other]
        return self.unfinished[replica] < self.unfinished[other]

    def _has_seen(self, replica: int, slot: int) -> bool:
        return self.seen_by[slot, replica // 64] >> replica % 64 & 1 == 1

    def _slot(self, key: int) -> int:
        """Return a key's slot, or the free one that it would get. Consecutive keys stay so."""
        scattered, mask = ((key >> 16) + 1) * HASH_FACTOR, len(self.keys) - 1
        slot = (scattered >> 32) + key & mask
        while self.is_used[slot] and self.keys[slot] != key:
            slot = slot + (scattered >> 8 | 1) & mask
        return slot


@kernel
def _new_blocks(hashes: Int64s, offsets: Int64s, blocks: Int64s, previous: Int64s) -> int:
    """Count the prompts' blocks, less those that a turn shares with the one before it."""
    count = 0
    for id_ in range(len(blocks)):
        before = previous[id_]
        shared = 0 if before == NONE else min(blocks[id_], blocks[before])
        while shared and hashes[offsets[id_] + shared - 1] != hashes[offsets[before] + shared - 1]:
            shared -= 1
        count += blocks[id_] - shared
    return count
