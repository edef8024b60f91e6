"""The base of the policies that keep their evictable blocks in a few FIFO queues."""

import numpy as np

from wakman.arrays import Int32s
from wakman.cache.policy import CompiledPolicy, Request
from wakman.cache.queues import Queues
from wakman.cache.table import BlockTable


class QueuedPolicy(CompiledPolicy):
    """A policy whose blocks leave their queue while in use, and rejoin at the back on release.

    Rejoining keeps a chain's head behind its tail, which a fixed place in the queue would not.
    """

    def __init__(self, table: BlockTable, queue_count: int = 2) -> None:
        self.evictable = Queues(table.capacity, queue_count)
        self.home = np.zeros(table.capacity, np.int8)
        """Each block's queue, which is remembered while the block is in use."""

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.evictable.push_each(self.home, blocks)

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        self.evictable.remove_all(blocks)

    def move(self, block: int, queue: int) -> None:
        """Give a block that was just popped a new home, at the back of that queue."""
        self.home[block] = queue
        self.evictable.push(queue, block)
