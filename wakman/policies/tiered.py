"""What S3FIFO and ARC share: blocks in two tiers, and queues of the contents evicted from them."""

import numpy as np

from wakman.arrays import NONE, Int8s, Int32s
from wakman.cache import queues
from wakman.cache.queues import Queues
from wakman.cache.table import BlockTable
from wakman.jit import portable
from wakman.policies.base import Request
from wakman.policies.queued import QueuedPolicy


class TieredPolicy(QueuedPolicy):
    tier: Int8s
    ghosts: Queues

    def __init__(self, table: BlockTable) -> None:
        super().__init__(table)
        self.tier = np.zeros(table.capacity, np.int8)
        self.ghosts = queues.create(len(table.history.key), 2)

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        enqueue(self, blocks)


@portable
def enqueue(policy: TieredPolicy, blocks: Int32s) -> None:
    for block in blocks:
        queues.push(policy.evictable, policy.tier[block], block)


@portable
def add_ghost(ghosts: Queues, queue: int, content: int, limit: int) -> None:
    if ghosts.home[content] == NONE:  # A second copy may have been evicted before.
        queues.push(ghosts, queue, content)
        if ghosts.sizes[queue] > limit:
            queues.pop(ghosts, queue)


@portable
def take_ghost(ghosts: Queues, table: BlockTable, block: int) -> int:
    """Strike off the content just stored in `block`. Return the queue that it was in, or NONE."""
    content = table.content[block]
    queue = ghosts.home[content]
    if queue != NONE:
        queues.remove(ghosts, content)
    # On a first use the id was queued for another content, which the table has since forgotten.
    return queue if table.history.uses[content] > 1 else NONE


@portable
def inherit_ghosts(ghosts: Queues, table: BlockTable, most_uses: int, limit: int) -> None:
    """Queue the last pool's worth of evictions: in queue 0 up to `most_uses` uses, else in 1."""
    history = table.history
    newest = history.evictions[0]
    for eviction in range(newest - min(newest, table.capacity, len(history.ghosts)), newest):
        content = history.ghosts[eviction % len(history.ghosts)]
        if content != NONE:
            add_ghost(ghosts, 1 if history.uses[content] > most_uses else 0, content, limit)
