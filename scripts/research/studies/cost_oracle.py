"""What weighing blocks by their cost could gain: Belady's rule, with and without the weights."""

import math
from functools import partial

import numpy as np

from wakman.arrays import Int32s
from wakman.cache.policy import Request
from wakman.cache.table import BlockTable
from wakman.display.rows import Row
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.policies.belady import Belady
from wakman.traffic import Trace, Workload, generate, read_trace
from wakman.traffic.costs import REFERENCE
from wakman.traffic.prefill import modelled_prefill

_TRACES = {
    "conversation": "traces/mooncake/conversation.jsonl",
    "agents": "traces/weka/agents.jsonl.gz",
}
JOBS = [
    ("30-30-40", 524_288),
    *(("conversation", tokens) for tokens in (512_000, 1_536_000, 5_120_000, 15_360_000)),
    *(("agents", tokens) for tokens in (512_000, 1_024_000, 2_048_000)),
]
_RANKINGS_A_POOL = 4


class WeightedBelady(Belady):
    """Evicts the block whose next use is furthest away, over what a token of it costs.

    A token at `crossover` costs twice what the first does. A late block needs those before it, so
    the blocks that return together share their mean cost.
    """

    def __init__(self, table: BlockTable, trace: Trace, crossover: float) -> None:
        super().__init__(table, trace)
        self.uses, self.costs = np.zeros((2, table.capacity))
        self.items = np.zeros(table.capacity, np.int32)
        self.slope, self.ranked_at = table.block_size / crossover, 0

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        for block in blocks:
            self.uses[block] = self.upcoming_use(table, block)
        first = 0
        for end in range(1, len(blocks) + 1):
            if end == len(blocks) or self.uses[blocks[end]] != self.uses[blocks[end - 1]] - 1:
                middle = (table.position[blocks[first]] + table.position[blocks[end - 1]] + 1) / 2
                for block in blocks[first:end]:
                    self.costs[block] = 1 + self.slope * middle
                    self.evictable.push(block, self._priority(block), block)
                first = end

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.on_hit(table, blocks, request)
        if self.future - self.ranked_at > table.capacity / _RANKINGS_A_POOL:
            self.ranked_at = self.future
            for index in range(self.evictable.size):
                self.items[index] = self.evictable.items[index]
            for block in self.items[: self.evictable.size]:
                self.evictable.replace(block, block, self._priority(block), block)

    def _priority(self, block: int) -> float:
        if self.uses[block] >= len(self.next_use):  # The block never returns.
            return -self.uses[block]
        return (self.ranked_at - self.uses[block]) / self.costs[block]


def seconds_saved(trace: Trace, tokens: int, crossover: float) -> float:
    engine = SimEngine()
    engine.reset(trace, RunSpec(ReplicaConfig(tokens)))
    engine.switch(partial(WeightedBelady, trace=engine.served, crossover=crossover))
    engine.finish()
    return modelled_prefill(REFERENCE, trace.prompt_tokens, engine.hit_tokens).prefill_seconds_saved


def run(job: tuple[str, int]) -> Row:
    name, tokens = job
    trace = read_trace(_TRACES[name]) if name in _TRACES else generate(Workload(), 0, name)
    crossovers = {"plain": math.inf, "weighted": REFERENCE.per_token / REFERENCE.per_pair}
    saved = {column: seconds_saved(trace, tokens, each) for column, each in crossovers.items()}
    return {"workload": name, "cache_tokens": tokens, **saved}
