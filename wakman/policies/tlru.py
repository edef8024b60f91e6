"""Tail-optimised LRU (Zhang, Li, Moallemi and Peng, NeurIPS 2025; arXiv 2510.15152).

    L    the tokens of a conversation so far
    Q    the tokens that its next turn is expected to add
    xi   the most uncached tokens with which a turn still meets its latency target

A conversation needs only its first L + Q - xi tokens cached. The blocks beyond those go first, and
then the others; each kind in LRU order. The paper's conversations share no block. Here a block is
needed once any request has needed it.
"""

from wakman.arrays import Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.errors import require_positive
from wakman.policies.queued import QueuedPolicy

SPARE, NEEDED = 0, 1


class TailOptimizedLru(QueuedPolicy):
    def __init__(self, table: BlockTable, threshold: float = 500, next_prompt: float = 200) -> None:
        require_positive("tlru's threshold", threshold, or_zero=True)
        require_positive("tlru's next_prompt", next_prompt, or_zero=True)
        super().__init__(table)
        self.xi, self.q = float(threshold), float(next_prompt)

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        """Mark every block as needed, since the table does not have the conversations' lengths."""
        for block in range(table.capacity):
            self.home[block] = NEEDED
        self.evictable.push_all(NEEDED, evictable)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.home[block] = SPARE

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        budget = request.prompt_tokens + request.generated_tokens + self.q - self.xi
        for block in blocks:
            if table.position[block] * table.block_size < budget:
                self.home[block] = NEEDED
        self.evictable.push_each(self.home, blocks)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        spare = min(self.evictable.size(SPARE), len(victims))
        self.evictable.pop_into(SPARE, victims[:spare])
        self.evictable.pop_into(NEEDED, victims[spare:])
