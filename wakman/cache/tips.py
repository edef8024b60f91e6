"""Finds the state that a conversation has left behind, as vLLM's `MambaManager` does.

A request's *tip* is the last state that it cached. When a turn continues from an earlier tip, that
tip stays as a fallback for an edited turn, and the fallback before it is superseded. A tip from
which a second request continues is a fork, and is followed no further.
"""

import numpy as np

from wakman.arrays import HASH_FACTOR, NONE
from wakman.cache.table import BlockTable, cached_block
from wakman.jit import subroutine

_UNUSED, _ROOT, _FOLLOWER, _FALLBACK = range(4)
_TIP = np.dtype([("role", np.int64), ("hash", np.int64), ("earlier", np.int64)])


class Tips:
    """A hash table for each of `groups`, with linear probing, in a pool of `capacity` blocks."""

    def __init__(self, groups: int, capacity: int) -> None:
        self.limit, self.counts = capacity + 1, np.zeros(groups, np.int64)
        self.slots = np.zeros((groups, 2 << (self.limit + 1).bit_length()), _TIP)

    def clear(self) -> None:
        self.slots["role"] = self.counts[:] = _UNUSED

    def forget(self, group: int, block_hash: int) -> int:
        """Remove a state's entry, and return the role that it had."""
        slot = self._slot(group, block_hash)
        role = self.slots[group, slot]["role"]
        if role != _UNUSED:
            self._remove(group, slot)
        return role

    @subroutine
    def follow(self, table: BlockTable, group: int, tip: int, has_hit: bool, hit: int) -> int:
        """Note a request that hit `hit` and ended at `tip`. Return a superseded block, or NONE."""
        before, stale = self.slots[group, self._slot(group, hit)], NONE
        role, earlier = before["role"] if has_hit else _UNUSED, before["earlier"]
        if role == _FALLBACK:
            self.forget(group, hit)
        is_follower = role != _UNUSED and role != _FALLBACK
        if is_follower:
            before["role"] = _FALLBACK
        entry = self.slots[group, self._slot(group, tip)]
        self.counts[group] += entry["role"] == _UNUSED
        entry["role"] = _FOLLOWER if is_follower else _ROOT
        entry["hash"], entry["earlier"] = tip, hit
        if role == _FOLLOWER and self.forget(group, earlier) > _ROOT:
            stale = cached_block(table, earlier, group)
        if self.counts[group] > self.limit:
            self._keep_cached(table, group)
        return stale

    def _keep_cached(self, table: BlockTable, group: int) -> None:
        for slot in range(self.slots.shape[1]):
            entry = self.slots[group, slot]
            while entry["role"] != _UNUSED and cached_block(table, entry["hash"], group) == NONE:
                self._remove(group, slot)

    def _home(self, block_hash: int) -> int:
        return block_hash * HASH_FACTOR >> 32 & self.slots.shape[1] - 1

    def _slot(self, group: int, block_hash: int) -> int:
        slots, slot = self.slots[group], self._home(block_hash)
        while slots[slot]["role"] != _UNUSED and slots[slot]["hash"] != block_hash:
            slot = slot + 1 & len(slots) - 1
        return slot

    @subroutine
    def _remove(self, group: int, hole: int) -> None:
        """Move up the entries that a probe would no longer reach."""
        slots, mask = self.slots[group], self.slots.shape[1] - 1
        slot = hole + 1 & mask
        while slots[slot]["role"] != _UNUSED:
            if slot - self._home(slots[slot]["hash"]) & mask >= slot - hole & mask:
                slots[hole], hole = slots[slot], slot
            slot = slot + 1 & mask
        slots[hole]["role"] = _UNUSED
        self.counts[group] -= 1
