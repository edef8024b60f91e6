import numpy as np
import pytest
from interpreted import interpreted
from support import (
    COMPILED,
    PACED,
    POLICIES,
    SERIAL,
    hits,
    spec_of,
    switch_at_random,
    tangled_trace,
    trace_of,
)

from wakman.arrays import NONE
from wakman.cache import table as tables
from wakman.cache.events import PREEMPT
from wakman.cache.layout import Layout
from wakman.cache.policy import ListeningPolicy
from wakman.cache.pool import CompiledPool, Pool
from wakman.engines.settings import make_engine
from wakman.errors import PolicyError, WakmanError
from wakman.jit import kernel
from wakman.policies import Arm, Policy, Request, register_policy
from wakman.policies.registry import listens, parse_arms

POOL_TOKENS = 48 * 16


class Audited(Policy):
    """Runs a policy as plain Python, and keeps its own account of what may be evicted."""

    def __init__(self, table, name):
        self.inner, self.evictable = interpreted(name, table), set()
        self.resumes = self.inner.resumes or getattr(self.inner, "is_reusable", False)
        self.on_hit, self.on_store = self.inner.on_hit, self.inner.on_store

    def start(self, table, evictable, now):
        self.evictable = set(evictable.tolist())
        self.inner.start(table, evictable, now)

    def on_release(self, table, blocks, request):
        assert self.evictable.isdisjoint(blocks.tolist())
        self.evictable.update(blocks.tolist())
        self.inner.on_release(table, blocks, request)

    def on_claim(self, table, blocks):
        assert self.evictable.issuperset(blocks.tolist())
        self.evictable.difference_update(blocks.tolist())
        self.inner.on_claim(table, blocks)

    def evict(self, table, victims, now):
        assert table.counts[tables.EMPTY] == 0, "an empty block was passed over"
        self.inner.evict(table, victims, now)
        assert len(set(victims.tolist())) == len(victims), "a block came twice"
        assert not table.refs[victims].any(), "a block in use was evicted"
        assert self.evictable.issuperset(victims.tolist())
        self.evictable.difference_update(victims.tolist())


class AuditedListening(Audited, ListeningPolicy):
    def __init__(self, table, name):
        super().__init__(table, name)
        self.listener = Policy(table)
        for hook in ("on_release", "on_hit", "on_store"):
            setattr(self.listener, hook, getattr(self.inner.listener, hook))


def audited(name):
    return lambda table: (AuditedListening if listens(Arm(name)) else Audited)(table, name)


def assert_no_block_is_lost(engine):
    """Once every request is over, the policy can hand out the whole pool, each block once."""
    engine.advance(np.inf)
    table = engine.pool.table
    assert not table.refs.any()
    blocks = np.empty(table.capacity, np.int32)
    kernel(CompiledPool.allocate)(engine.pool.struct, blocks, 0.0)
    assert sorted(blocks.tolist()) == list(range(table.capacity))
    assert np.all(table.content == NONE)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("names", [*([name] for name in POLICIES), POLICIES], ids="+".join)
def test_no_policy_evicts_a_block_in_use_loses_one_or_returns_one_twice(names, seed):
    engine, arms = make_engine(), [audited(name) for name in names]
    steps = switch_at_random(engine, tangled_trace(seed), POOL_TOKENS, PACED, seed, arms, 9.0)
    kinds = np.concatenate([events.records["kind"] for events in steps])
    assert PREEMPT in kinds and engine.pool.table.history.evictions[0] > 500
    assert_no_block_is_lost(engine)


@pytest.mark.parametrize("timing", [SERIAL, PACED], ids=lambda timing: timing.name)
@pytest.mark.parametrize(
    "names", [*([name] for name in [*COMPILED, "gdsf"]), COMPILED], ids="+".join
)
def test_compiled_and_interpreted_runs_are_equal(names, timing):
    def run(arms):
        steps = switch_at_random(
            make_engine(), tangled_trace(7), POOL_TOKENS, timing, 7, arms, 40.0
        )
        return np.concatenate([events.records for events in steps]).tolist()

    assert run(parse_arms(names)) == run([audited(name) for name in names])


def test_the_policies_differ_and_the_bounds_hold():
    trace = tangled_trace(0, count=1500)
    totals = {name: hits(name, trace, POOL_TOKENS).sum() for name in POLICIES}
    assert len(set(totals.values())) == len(POLICIES)
    belady, infinite = (hits(name, trace, POOL_TOKENS).sum() for name in ("belady", "infinite"))
    assert max(totals.values()) < belady < infinite


@pytest.mark.parametrize("name", [*POLICIES, "belady"])
def test_a_chain_loses_its_tail_before_its_head(name):
    trace = trace_of("abcdef", "xyz", "abcdef")
    assert hits(name, trace, 8 * 4).tolist() == [0, 0, 4 * 4]


@pytest.mark.parametrize("name", ["s3fifo", "s3fifo_drain", "arc"])
def test_a_switch_starts_warm_unless_asked_not_to(name):
    trace = trace_of(*["abcd"] * 4, "ef", "gh", "ij", "kl", "mn", "op", "abcd")

    def last_hit(warm):
        engine = make_engine()
        engine.reset(trace, spec_of(10 * 4, SERIAL))
        engine.advance(5.5)
        engine.switch(Arm(name), warm)
        engine.advance(np.inf)
        return engine.hit_tokens[-1]

    assert last_hit(warm=True) > 0 == last_hit(warm=False)


def test_the_same_hash_in_another_group_is_another_content():
    pool, chain = Pool(4, 16, Arm("lru"), layout=Layout(2)), np.array([5, 6])
    blocks = np.empty(2, np.int32)
    kernel(CompiledPool.allocate)(pool.struct, blocks, 0.0)
    kernel(CompiledPool.store)(pool.struct, blocks, chain, 1, 0, Request(0, 0.0, 32, 0))
    found = [tables.cached_block(pool.table, 6, group) for group in (0, 1)]
    assert found == [NONE, blocks[1]]


@pytest.mark.parametrize("victim", [None, 0, -5, 10**6], ids=["too few", "twice", "low", "high"])
def test_a_policy_that_breaks_its_contract_is_stopped(victim):
    class Broken(Policy):
        def evict(self, table, victims, now):
            victims[-1] = np.flatnonzero(table.refs == 0)[0]
            if victim is not None:
                victims[:] = victim

    engine = make_engine()
    engine.reset(trace_of("abcd", "wxyz"), spec_of(5 * 4, SERIAL))
    engine.switch(Broken)
    with pytest.raises(PolicyError, match="distinct free blocks"):
        engine.advance(np.inf)


def test_arms_take_parameters():
    arms = parse_arms(["s3fifo", {"policy": "s3fifo", "small_share": 0.5}])
    assert [arm.name for arm in arms] == ["s3fifo", "s3fifo(small_share=0.5)"]
    first, second = (hits(arm, tangled_trace(0), POOL_TOKENS).sum() for arm in arms)
    assert first != second


@pytest.mark.parametrize("name", ["lru", "wakman", "belady", "a/b"])
def test_a_taken_or_malformed_name_cannot_be_registered(name):
    with pytest.raises(WakmanError, match=name):
        register_policy(name)(Policy)
