"""Evict the block that the fewest requests have used; among those, the one released first."""

from collections import OrderedDict

import numpy as np

from wakman.policies import BlockTable, Policy, Request, register_policy


@register_policy("fewest_uses")
class FewestUses(Policy):
    def __init__(self, table: BlockTable, most_uses: int = 4) -> None:
        self.queues: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(most_uses)]

    def on_release(self, table: BlockTable, blocks: np.ndarray, request: Request) -> None:
        uses = table.history.uses[table.content[blocks]].clip(max=len(self.queues))
        for block, count in zip(blocks.tolist(), uses.tolist(), strict=True):
            self.queues[count - 1][block] = None

    def on_claim(self, table: BlockTable, blocks: np.ndarray) -> None:
        for block in blocks.tolist():
            for queue in self.queues:
                queue.pop(block, None)

    def evict(self, table: BlockTable, victims: np.ndarray, now: float) -> None:
        for index in range(len(victims)):
            victims[index], _ = next(filter(None, self.queues)).popitem(last=False)
