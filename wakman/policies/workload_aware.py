"""The workload-aware policy of Wang et al. (ATC 2025; arXiv 2506.02634).

Requests fall into categories by type and turn. For each category the policy fits the share p of
released blocks that return, and an exponential distribution F of the time that they take. A block
that has been idle for t scores its chance of a return within the next `life` seconds:

    p * (F(t + life) - F(t))

The paper's clients name their types. Here a conversation's pauses so far decide whether it is
agentic, by the rule of `traffic/kinds.py`.
"""

import math

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.errors import require_positive
from wakman.policies.scored import REQUESTS, ScoredPolicy
from wakman.traffic.kinds import QUICK_SECONDS, QUICK_SHARE

_TURNS = 8  # Later turns count as the last of these.
_CATEGORIES = 2 * _TURNS
_CONTINUED_SHARE = 0.9  # A request that repeats less of a prompt shares it, and is no next turn.

_LAST_USE = np.dtype(
    [
        ("released", np.float64),
        ("category", np.int32),  # NONE once the content has returned.
        ("prompt_blocks", np.int32),
        ("turn", np.int32),
        ("quick_pauses", np.int32),
    ]
)
_CONVERSATION = np.dtype([("number", np.int64), ("turn", np.int32), ("quick_pauses", np.int32)])


class WorkloadAware(ScoredPolicy):
    quick_seconds, quick_share = QUICK_SECONDS, QUICK_SHARE

    def __init__(self, table: BlockTable, life: float = 5, memory: float = 1) -> None:
        """A category's evidence fades as it releases `memory` pools' worth of blocks."""
        require_positive("workload_aware's life", life)
        require_positive("workload_aware's memory", memory)
        super().__init__(table)
        self.life, self.memory_blocks = float(life), float(memory * table.capacity)
        self.last_uses = np.zeros(len(table.history.key), _LAST_USE)
        """Indexed by content, so that a ghost's return counts too."""
        self.last_uses["category"] = NONE
        self.conversations = np.zeros(REQUESTS, _CONVERSATION)
        self.category = np.zeros(table.capacity, np.int8)
        # Until there is evidence, one block of each category has returned, after `life`.
        self.releases, self.returns = np.ones((2, _CATEGORIES))
        self.seconds = np.full(_CATEGORIES, float(life))

    def score(self, table: BlockTable, block: int, now: float) -> float:
        """Return the log of the chance, since the chances of long idle blocks would underflow."""
        category, idle = self.category[block], now - table.history.used_at[table.content[block]]
        rate = self.returns[category] / self.seconds[category]
        share = min(self.returns[category] / self.releases[category], 1)
        return math.log(share * -math.expm1(-rate * self.life)) - rate * idle

    def note_use(self, table: BlockTable, blocks: Int32s, request: Request, is_hit: bool) -> None:
        own = self.conversations[request.number % REQUESTS]
        if own["number"] != request.number:
            own["number"], own["turn"], own["quick_pauses"] = request.number, 0, 0
        for block in blocks:
            last = self.last_uses[table.content[block]]
            if table.uses(block) > 1 and last["category"] != NONE:
                pause = max(request.now - last["released"], 0)
                self.returns[last["category"]] += 1
                self.seconds[last["category"]] += pause
                if table.position[block] + 1 >= _CONTINUED_SHARE * last["prompt_blocks"]:
                    own["turn"] = last["turn"] + 1
                    own["quick_pauses"] = last["quick_pauses"] + (pause < self.quick_seconds)
            last["category"] = NONE

    def note_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        own, turn, quick_pauses = self.conversations[request.number % REQUESTS], 0, 0
        if own["number"] == request.number:
            turn, quick_pauses = own["turn"], own["quick_pauses"]
        is_agentic = turn > 0 and quick_pauses >= self.quick_share * turn
        category = _TURNS * is_agentic + min(turn, _TURNS - 1)
        for block in blocks:
            self.category[block], last = category, self.last_uses[table.content[block]]
            last["released"], last["category"] = (
                table.history.used_at[table.content[block]],
                category,
            )
            last["prompt_blocks"] = max(request.prompt_tokens // table.block_size, 1)
            last["turn"], last["quick_pauses"] = turn, quick_pauses
        kept = math.exp(-len(blocks) / self.memory_blocks)
        self.releases[category] = kept * self.releases[category] + len(blocks)
        self.returns[category] = kept * self.returns[category] + (1 - kept)
        self.seconds[category] = kept * self.seconds[category] + (1 - kept) * self.life
