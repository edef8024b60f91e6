"""ARC (Megiddo and Modha, FAST 2003), in the terms of that paper's Figure 4.

    c         the pool's capacity
    T1, T2    the cached blocks that were used once, and those used more often; each in LRU order
    B1, B2    the ghost lists of the contents that T1 and T2 have lost
    p         the target size of T1. A return from B1 raises it, and one from B2 lowers it

vLLM chooses victims before it attaches the incoming hashes. So REPLACE runs before p adapts, and
its rule that breaks a tie by the incoming content is left out.
"""

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache.policy import CompiledPolicy, Request
from wakman.cache.rings import Rings
from wakman.cache.table import BlockTable
from wakman.policies.ghosts import GhostLists

T1, T2 = B1, B2 = 0, 1


class Arc(CompiledPolicy):
    is_reusable = True

    def __init__(self, table: BlockTable) -> None:
        self.evictable = Rings(table.capacity, 2, table.capacity)
        self.home = np.zeros(table.capacity, np.int8)
        """Each block's list, which it leaves while in use, and rejoins at the back on release."""
        self.ghosts = GhostLists(table)
        self.sizes = np.zeros(2, np.int64)
        """|T1| and |T2|, blocks in use included."""
        self.c, self.p = table.capacity, 0.0

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.evictable.push_each(self.home, blocks)

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        self.evictable.remove_each(self.home, blocks)

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Case I: a block that is hit moves to T2."""
        promoted = 0
        for block in blocks:
            promoted += int(self.home[block] == T1)
            self.home[block] = T2
        self.sizes[T1] -= promoted
        self.sizes[T2] += promoted

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Cases II and III: a content from B1 or B2 enters T2. Case IV: a new one enters T1."""
        returned = 0
        for block in blocks:
            self.home[block] = T1
            if self.ghosts.has(table, block):
                b1, b2 = self.ghosts.sizes[B1], self.ghosts.sizes[B2]
                origin = self.ghosts.take(table, block)
                if origin == B1:
                    self.p = min(self.p + max(b2 / b1, 1), self.c)
                elif origin == B2:
                    self.p = max(self.p - max(b1 / b2, 1), 0)
                if origin != NONE:
                    self.home[block] = T2
                    returned += 1
        self.sizes[T1] += len(blocks) - returned
        self.sizes[T2] += returned
        self._trim_ghosts()

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        """REPLACE: T1 gives what it has beyond p, and then T2 gives. Blocks in use cannot go."""
        beyond = max(self.sizes[T1] - int(self.p), 0)
        first = min(beyond, self.evictable.sizes[T1], len(victims))
        second = min(first + self.evictable.sizes[T2], len(victims))
        for source, start, end in ((T1, 0, first), (T2, first, second), (T1, second, len(victims))):
            if end > start:
                self.evictable.pop_into(source, victims[start:end])
                self.ghosts.add(table, source, victims[start:end])
                self.sizes[source] -= end - start

    def on_discard(self, table: BlockTable, blocks: Int32s) -> None:
        for block in blocks:
            self.sizes[self.home[block]] -= 1

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        """Take over a running pool, whose counts of uses tell T1 from T2 and B1 from B2."""
        cached = frequent = 0
        for block in range(self.c):
            uses = table.uses(block)
            self.home[block] = T2 if uses > 1 else T1
            cached += int(uses > 0)
            frequent += int(uses > 1)
        self.sizes[T1], self.sizes[T2] = cached - frequent, frequent
        self.evictable.clear()
        self.evictable.push_each(self.home, evictable)
        self.ghosts.inherit(table, 1, self.c)
        self._trim_ghosts()
        self.p = self.sizes[T1]

    def _trim_ghosts(self) -> None:
        """Keep |T1| + |B1| within c, and all four lists within 2c."""
        self.ghosts.trim(B1, self.c - self.sizes[T1])
        self.ghosts.trim(B2, 2 * self.c - self.sizes[T1] - self.sizes[T2] - self.ghosts.sizes[B1])
