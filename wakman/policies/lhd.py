"""LHD (Beckmann, Chen and Cidon, NSDI 2018): evict the block with the least hit density.

Age counts the blocks that requests have used since a block's release, in coarse bins. For each
class there are histograms of the ages at which blocks were hit, and evicted. At age a:

    hit density = the hits at ages from a on / the remaining lifetimes of all that reached a

A block's class is the order of magnitude of its age at its last hit, and new blocks have their own.
A few *explorers* are kept until the last bin, so that late hits can be learned.
"""

import math

import numpy as np

from wakman.arrays import Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.errors import require_share
from wakman.jit import subroutine
from wakman.policies.scored import ScoredPolicy

NEW = 0

_BINS_A_POOL, _BINS = 32, 1024
_CLASSES = _BINS.bit_length() + 1
_BINS_A_PERIOD = 16  # The densities are recomputed after this many bins.
_EXPLORED_RELEASES = 1 / 32


class Lhd(ScoredPolicy):
    def __init__(
        self, table: BlockTable, decay: float = 0.98, explorer_share: float = 0.003
    ) -> None:
        require_share("lhd's decay", decay)
        require_share("lhd's explorer_share", explorer_share)
        super().__init__(table)
        self.decay, self.explorer_budget = float(decay), float(explorer_share * table.capacity)
        self.hits, self.evictions = np.zeros((2, _CLASSES, _BINS))
        self.density = np.zeros((_CLASSES, _BINS))
        """With no evidence all blocks tie, and the oldest goes."""
        self.class_of = np.zeros(table.capacity, np.int8)
        self.released = np.zeros(table.capacity, np.int64)
        self.is_explorer = np.zeros(table.capacity, np.bool_)
        self.bin_width = max(table.capacity // _BINS_A_POOL, 1)
        self.clock = self.next_period = 0

    def score(self, table: BlockTable, block: int, now: float) -> float:
        age = self._age(block)
        if age == _BINS - 1:
            return -1.0
        return math.inf if self.is_explorer[block] else self.density[self.class_of[block], age]

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        self.evictable.remove_all(blocks)
        for block in blocks:
            self._remove_if_tail(block)
            age = self._age(block)
            self.hits[self.class_of[block], age] += 1
            self.class_of[block] = 1 + int(math.log2(age + 1))
            self._stop_exploring(block)

    def note_use(self, table: BlockTable, blocks: Int32s, request: Request, is_hit: bool) -> None:
        self.clock += len(blocks)
        if not is_hit:
            for block in blocks:
                self.class_of[block] = NEW
        if self.clock >= self.next_period:
            self.next_period = self.clock + _BINS_A_PERIOD * self.bin_width
            self._reconfigure()

    def note_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        explores = len(blocks) <= self.explorer_budget and self.random() < _EXPLORED_RELEASES
        self.explorer_budget -= explores * len(blocks)
        for block in blocks:
            self.released[block], self.is_explorer[block] = self.clock, explores

    def note_eviction(self, table: BlockTable, block: int) -> None:
        self.evictions[self.class_of[block], self._age(block)] += 1
        self._stop_exploring(block)

    def _age(self, block: int) -> int:
        return min((self.clock - self.released[block]) // self.bin_width, _BINS - 1)

    def _stop_exploring(self, block: int) -> None:
        self.explorer_budget += self.is_explorer[block]
        self.is_explorer[block] = False

    @subroutine
    def _reconfigure(self) -> None:
        for class_ in range(_CLASSES):
            hits = events = lifetimes = 0.0
            for age in range(_BINS - 1, -1, -1):
                hits += self.hits[class_, age]
                events += self.hits[class_, age] + self.evictions[class_, age]
                lifetimes += events
                self.density[class_, age] = hits / lifetimes if lifetimes else 0.0
                self.hits[class_, age] *= self.decay
                self.evictions[class_, age] *= self.decay
