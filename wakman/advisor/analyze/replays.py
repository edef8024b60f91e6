"""Replays a trace's replicas under many agents and pool sizes, each case once."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from wakman.advisor.analyze.findings import Case, CaseResult, Learned
from wakman.cache.events import ADMIT
from wakman.cache.layout import Layout
from wakman.cache.size import tokens_to_serve
from wakman.engines.base import ample_tokens
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.predictor.file import predictor_bytes
from wakman.predictor.predictor import Predictor
from wakman.predictor.scores import summarize
from wakman.selection.auto import Auto
from wakman.traffic import Trace
from wakman.traffic.costs import load_costs
from wakman.traffic.prefill import modelled_prefill
from wakman.traffic.timing import Timing

_MIN_SHARED_BLOCKS = 100_000  # Less work than this is done before workers have started.


class ReplayInput(NamedTuple):
    trace: Trace
    cache_tokens: int
    step_seconds: float
    """`auto` chooses once in this many seconds."""


class Replays:
    def __init__(
        self, pools: Sequence[ReplayInput], timing: Timing, layout: Layout, workers: int
    ) -> None:
        self._pools, self._timing, self._layout = pools, timing, layout
        blocks = sum(len(pool.trace.hashes) for pool in pools)
        self._workers = workers if blocks >= _MIN_SHARED_BLOCKS else 1
        self.outcomes: dict[Case, CaseResult] = {}

    def run(self, cases: Iterable[Case]) -> None:
        new = [case for case in dict.fromkeys(cases) if case not in self.outcomes]
        new.sort(key=lambda case: case.agent != "auto")  # The slowest cases start first.
        # Without max_nbytes, large traces would arrive read-only and be compiled for anew.
        parallel = Parallel(self._workers, return_as="generator", max_nbytes=None, batch_size=1)
        outcomes = parallel(
            delayed(_replay)(self._pools, case, self._timing, self._layout) for case in new
        )
        bar = tqdm(outcomes, total=len(new), unit="run", leave=False, disable=None)
        self.outcomes.update(zip(new, list(bar), strict=True))

    def hit_tokens(self, case: Case) -> int:
        """Return a case's hit tokens. A new case is run, and its result is not kept."""
        outcome = self.outcomes.get(case) or _replay(self._pools, case, self._timing, self._layout)
        return outcome.hit_tokens

    def is_ample(self, scale: float) -> bool:
        """Tell whether pools that many times as large hold every block."""
        return all(
            scale * pool.cache_tokens >= ample_tokens(pool.trace, self._layout)
            for pool in self._pools
        )

    def median_wait(self) -> float:
        """Return the median of the seconds that a request waits for blocks, paced and under LRU."""
        waits = []
        for trace, tokens, _ in () if self._timing.batched else self._pools:
            engine, tokens = SimEngine(), min(tokens, ample_tokens(trace, self._layout))
            engine.reset(trace, RunSpec(ReplicaConfig(tokens, self._timing, self._layout)))
            records = engine.advance(math.inf).records
            waits += (records["time"][records["kind"] == ADMIT] - engine.served.arrival).tolist()
        return float(np.median(waits or 0))


def _replay(pools: Sequence[ReplayInput], case: Case, timing: Timing, layout: Layout) -> CaseResult:
    engine = SimEngine()
    hits, cache_tokens, switches, rejected = [], 0, 0, 0
    scores, busiest = [], (-1, b"")
    for trace, tokens, step_seconds in pools:
        agent = (
            Auto(step_seconds=step_seconds) if case.agent == "auto" else make_agent(case.agent, ())
        )
        if case.replies == "rewritten":
            trace = trace.with_replies_rewritten()
        size = trace.block_size
        least = tokens_to_serve(max(size, 2), size, layout, timing.max_num_batched_tokens)
        tokens = max(round(case.scale * tokens), min(least, tokens))
        replica = ReplicaConfig(min(tokens, ample_tokens(trace, layout)), timing, layout)
        switches += evaluate(agent, engine, trace, RunSpec(replica))
        hits.append(engine.hit_tokens)
        for predictor in engine.pool.listeners if case[:2] == ("return_time", 1) else ():
            assert isinstance(predictor, Predictor)
            scores.append(predictor.scores.sums)
            busiest = max(busiest, (len(trace), predictor_bytes(predictor)))
        cache_tokens, rejected = cache_tokens + tokens, rejected + engine.clients.rejected
    by_request = np.concatenate(hits)
    kept = by_request if case.scale == 1 else by_request[:0].copy()
    prompts = np.concatenate([pool.trace.prompt_tokens for pool in pools])
    prefill = modelled_prefill(load_costs(timing.costs), prompts, by_request)
    learned = Learned(summarize(np.sum(scores, axis=0)), busiest[1]) if scores else None
    hit_tokens = int(by_request.sum())
    return CaseResult(cache_tokens, hit_tokens, switches, rejected, kept, prefill, learned)
