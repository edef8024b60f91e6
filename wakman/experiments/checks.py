"""The invariants that `wakman check` tests on a policy, selector, feature or workload.

A check is a function that raises if its invariant is broken. `wakman check` prints the function's
docstring under the extension's name, so each states its invariant as a clause.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from wakman.admission import Admission
from wakman.admission_config import AdmissionConfig
from wakman.arrays import Floats, Int64s
from wakman.cache.integrity import check_integrity
from wakman.cache.layout import FULL, Layout
from wakman.engines.base import Engine
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.policies.registry import Arm, parse_arms
from wakman.selection.features import ADDED_FEATURES
from wakman.traffic.generating.generator import generate
from wakman.traffic.generating.workload import Workload
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_WORKLOAD = Workload(seconds=600, rate=0.5, length_scale=0.1, replies="intact")
_POOL_TOKENS = 12_288
_SERIAL = Timing("serial")
_CROWDED = Timing(seconds_per_token=0.5)  # Slow enough that requests wait, and are preempted.
_OVERLOADED = Timing("batched", costs={"step": 0.3, "per_token": 0.003})
_ARMS = "classic"


def keeps_the_books(name: str) -> None:
    """under random switches, preemption and sliding windows, every block is accounted for"""
    arms = [Arm(name), Arm(name), Arm("lru")]
    for seed, layout in enumerate((FULL, FULL, Layout(1, 2, 64, dense=True))):
        rng, engine, now = np.random.default_rng(seed), SimEngine(), 0.0
        engine.reset(_trace(seed), RunSpec(ReplicaConfig(_POOL_TOKENS, _CROWDED, layout)))
        while not engine.done:
            engine.switch(arms[rng.integers(len(arms))], warm=rng.random() < 0.8)
            now += rng.exponential(20)
            engine.advance(now)
            check_integrity(engine.pool.table)
        engine.advance(math.inf)
        _require(engine.pool.table.free_count() == engine.pool.table.capacity, "blocks were lost")


def takes_the_tail_first(name: str) -> None:
    """a long chain under pressure keeps its head"""
    size, chain, other, capacity = 16, np.arange(60), np.arange(100, 130), 64
    lengths, hashes = np.array([len(chain), len(other), len(chain)]), np.r_[chain, other, chain]
    trace = Trace(np.array([0.0, 1, 2]), lengths * size + 1, np.ones(3, np.int64), hashes, size)
    kept, hits = capacity - len(other) - 1, _hits(name, trace, SimEngine(), capacity * size)[-1]
    _require(hits == kept * size, f"{kept} of its blocks stayed, and {hits // size} could be hit")


def repeats(name: str) -> None:
    """a second run gives the same hits"""
    agent, engine, found = make_agent(name, parse_arms(_ARMS)), SimEngine(), []
    for seed in (0, 1, 0):
        evaluate(agent, engine, _trace(seed), RunSpec(ReplicaConfig(_POOL_TOKENS)))
        found.append(engine.hit_tokens)
    _require_equal(found[0], found[-1])


def ignores_content(name: str) -> None:
    """renaming the hashes changes no hit"""
    traces = _trace(2), _renamed(_trace(2))
    _require_equal(*(_hits(name, trace, SimEngine()) for trace in traces))


def equals_vllm(name: str, vllm: Engine) -> None:
    """in the real vLLM, each request gets the hits that it gets in the simulator"""
    _require_equal(*(_hits(name, _trace(3), engine) for engine in (SimEngine(), vllm)))


def serves_everyone(name: str) -> None:
    """under overload every request is served, the same way whatever its hashes are named"""
    starts = [_admissions(name, trace, SimEngine()) for trace in (_trace(4), _renamed(_trace(4)))]
    _require(np.isfinite(starts[0]).all(), "some requests never started")
    _require_equal(*starts)


def admits_as_in_vllm(name: str, vllm: Engine) -> None:
    """in the real vLLM, each request starts when it does in the simulator"""
    _require_equal(*(_admissions(name, _trace(5), engine) for engine in (SimEngine(), vllm)))


def adds_up(name: str) -> None:
    """its part and whole are finite sums, however the events are split"""
    engine = SimEngine()
    engine.reset(_trace(0), RunSpec(ReplicaConfig(_POOL_TOKENS, _CROWDED)))
    records = engine.advance(math.inf).records
    (feature,) = (function for (own, _), function in ADDED_FEATURES.items() if own == name)
    whole: Floats = np.array(feature(records.copy(), _POOL_TOKENS), float)
    _require(whole.shape == (2,) and np.isfinite(whole).all(), "it must return two finite numbers")
    parts = [feature(part.copy(), _POOL_TOKENS) for part in np.split(records, [0, 1, 7, 100])]
    _require(np.allclose(np.sum(parts, 0), whole), f"{np.sum(parts, 0)} in parts, {whole} at once")


def follows_its_seed(name: str) -> None:
    """the same seed gives the same trace"""
    first, _, again = (generate(Workload(name), seed) for seed in (0, 1, 0))
    fields = ("arrival", "prompt_tokens", "output_tokens", "hashes")
    differing = [f for f in fields if not np.array_equal(getattr(first, f), getattr(again, f))]
    _require(not differing, f"two traces differ in {' and '.join(differing)}")


def chains_its_hashes(name: str) -> None:
    """an equal hash means an equal prefix"""
    trace = generate(Workload(name), 0)
    numbers = np.unique(trace.hashes, return_inverse=True)[1]
    before = np.roll(numbers, 1)
    before[trace.offsets[:-1][np.diff(trace.offsets) > 0]] = -1
    parents = np.empty_like(numbers)
    parents[numbers] = before
    _require(np.array_equal(parents[numbers], before), "a hash follows two different prefixes")


CHECKS: dict[str, list[Callable[[str], None]]] = {
    "policy": [keeps_the_books, takes_the_tail_first, repeats, ignores_content],
    "admission policy": [serves_everyone],
    "selector": [repeats, ignores_content],
    "feature": [adds_up],
    "workload": [follows_its_seed, chains_its_hashes],
}
VLLM_CHECKS = {
    "policy": equals_vllm,
    "selector": equals_vllm,
    "admission policy": admits_as_in_vllm,
}


def _trace(seed: int) -> Trace:
    return generate(_WORKLOAD, seed, "30-30-40")


def _renamed(trace: Trace) -> Trace:
    distinct, numbers = np.unique(trace.hashes, return_inverse=True)
    names = np.random.default_rng(0).integers(2**61, size=len(distinct))
    return replace(trace, hashes=names[numbers])


def _admissions(name: str, trace: Trace, engine: Engine) -> Floats:
    replica = ReplicaConfig(_POOL_TOKENS, _OVERLOADED, admission=AdmissionConfig(max_hold=60))
    evaluate(Arm("lru", {}, Admission(name)), engine, trace, RunSpec(replica))
    assert engine.waiting
    return engine.waiting.progress["admitted"][engine.waiting.fits]


def _hits(name: str, trace: Trace, engine: Engine, cache_tokens: int = _POOL_TOKENS) -> Int64s:
    agent = make_agent(name, parse_arms(_ARMS))
    evaluate(agent, engine, trace, RunSpec(ReplicaConfig(cache_tokens, _SERIAL)))
    return engine.hit_tokens


def _require_equal(first: Int64s | Floats, second: Int64s | Floats) -> None:
    differing = np.flatnonzero(first != second)
    _require(not len(differing), f"{len(differing)} of {len(first)} requests differ")


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise WakmanError(otherwise)
