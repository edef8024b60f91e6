"""ARC (Megiddo and Modha, FAST 2003).

Blocks are recent (used once) or frequent, each tier in LRU order with a ghost of its own. A return
from a tier's ghost moves the target size of the recent tier in that tier's favour.

vLLM chooses victims before it attaches the incoming hashes. So a return moves the target after its
own victim has gone, and the rule that breaks a tie by the incoming content is left out.
"""

import numpy as np

from wakman.arrays import NONE, Floats, Int32s, Int64s
from wakman.cache import queues
from wakman.cache.table import BlockTable, uses
from wakman.jit import portable
from wakman.policies.base import Request
from wakman.policies.tiered import TieredPolicy, add_ghost, enqueue, inherit_ghosts, take_ghost

RECENT, FREQUENT = 0, 1


class Arc(TieredPolicy):
    cached: Int64s
    """The size of each tier, blocks in use included."""
    target: Floats

    def __init__(self, table: BlockTable) -> None:
        super().__init__(table)
        self.cached = np.zeros(2, np.int64)
        self.target = np.zeros(1)

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        for block in range(table.capacity):
            if table.content[block] != NONE:
                self.tier[block] = FREQUENT if uses(table, block) > 1 else RECENT
                self.cached[self.tier[block]] += 1
        enqueue(self, evictable)
        inherit_ghosts(self.ghosts, table, 1, table.capacity)
        _trim_ghosts(self, table.capacity)
        self.target[0] = self.cached[RECENT]

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.cached[self.tier[block]] -= 1
            self.cached[FREQUENT] += 1
            self.tier[block] = FREQUENT

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            recent, frequent = self.ghosts.sizes[RECENT], self.ghosts.sizes[FREQUENT]
            origin = take_ghost(self.ghosts, table, block)
            if origin == RECENT:
                self.target[0] = min(self.target[0] + max(frequent / recent, 1), table.capacity)
            elif origin == FREQUENT:
                self.target[0] = max(self.target[0] - max(recent / frequent, 1), 0)
            self.tier[block] = RECENT if origin == NONE else FREQUENT
            self.cached[self.tier[block]] += 1
        _trim_ghosts(self, table.capacity)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        for index in range(len(victims)):
            tier = RECENT if self.cached[RECENT] > self.target[0] else FREQUENT
            if self.evictable.sizes[tier] == 0:
                tier = 1 - tier
            victims[index] = queues.pop(self.evictable, tier)
            self.cached[tier] -= 1
            add_ghost(self.ghosts, tier, table.content[victims[index]], 2 * table.capacity)


@portable
def _trim_ghosts(policy: Arc, capacity: int) -> None:
    """Keep the recent tier and its ghost within one pool, and everything within two."""
    cached, ghosts = policy.cached, policy.ghosts.sizes
    while cached[RECENT] + ghosts[RECENT] > capacity:
        queues.pop(policy.ghosts, RECENT)
    while cached[RECENT] + cached[FREQUENT] + ghosts[RECENT] + ghosts[FREQUENT] > 2 * capacity:
        queues.pop(policy.ghosts, FREQUENT)
