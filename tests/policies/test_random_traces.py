"""Seeded random traces under every policy: overloaded pools, tiny replies and random switches.

All compiled code checks its bounds, so a stray index fails these too.
"""

import os
from functools import partial

import numpy as np
import pytest
from support import POLICIES, spec_of, with_random_turns

from wakman.arrays import NONE
from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME
from wakman.cache.integrity import check_integrity
from wakman.cache.pool import CompiledPool, Pool
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Layout, Timing
from wakman.errors import WakmanError
from wakman.jit import kernel
from wakman.policies import Arm
from wakman.policies.belady import Belady
from wakman.selection.feed import Feeder
from wakman.selection.shadow import Shadows
from wakman.traffic import Trace

TRACES = int(os.environ.get("WAKMAN_RANDOM_TRACES", 1000))
ARMS = {name: Arm(name) for name in POLICIES}


def random_case(seed, may_batch=True):
    """Return a trace, whether its hashes are chained, and the rest of an engine's arguments."""
    rng = np.random.default_rng(seed)
    count, size = rng.integers(2, 40), int(rng.choice([1, 2, 2, 3, 16]))
    prompts = rng.integers(1, 6 * size + 2, count)
    outputs = rng.integers(0, 5 * size, count) * (rng.random(count) < 0.6)
    outputs[rng.random(count) < 0.3] = 1
    arrival = np.cumsum(
        rng.exponential(rng.choice([0.005, 0.05, 1]), count) * rng.integers(2, size=count)
    )
    is_chained, numbers, hashes = rng.random() < 0.85, {}, []
    for blocks in (prompts + outputs) // size:
        path = (rng.random(blocks) < 0.25).tolist()
        prefixes = (
            numbers.setdefault(tuple(path[: end + 1]), len(numbers)) for end in range(blocks)
        )
        hashes += prefixes if is_chained else rng.integers(6, size=blocks).tolist()
    layout = Layout()
    if rng.random() < 0.4:
        layout = Layout(
            *rng.integers(1, 3, 2).tolist(), int(rng.integers(2, 4 * size)), seed % 2 == 0
        )
    timing = Timing("paced", rng.choice([0, 0.2]), rng.choice([0.001, 0.05]))
    trace = Trace(arrival, prompts, outputs, np.array(hashes, np.int64), size)
    tokens = size * int(rng.integers(3, 20))
    timing = Timing("serial") if rng.random() < 0.1 else timing
    if may_batch and rng.random() < 0.4:
        seqs = int(rng.integers(1, 9))
        limits = {"max_num_seqs": seqs, "max_num_batched_tokens": seqs + rng.integers(8 * size)}
        timing, trace = Timing("batched", **limits), with_random_turns(trace, seed, pause=0.02)
    return trace, is_chained, (tokens, timing, layout)


def check_events(records, engine):
    """Each request is admitted once, never gets ahead of its reply, and ends with all of it."""
    trace = engine.served
    assert np.all(np.diff(records["time"]) >= 0)
    by_request = records[np.argsort(records["request"], kind="stable")]
    number, kind = by_request["request"], by_request["kind"]
    is_first, is_last = np.diff(number, prepend=-1) > 0, np.diff(number, append=len(trace)) > 0
    assert is_first.sum() == len(engine.trace) - engine.clients.rejected
    assert np.array_equal(kind == ADMIT, is_first) and np.array_equal(kind == FINISH, is_last)
    assert np.array_equal(kind[1:] == RESUME, kind[:-1] == PREEMPT)
    left = trace.output_tokens[engine._ids[number]] - by_request["generated_tokens"]
    assert np.all(left[is_last] == 0) and np.all(left[~is_last] > 0)
    assert np.all(np.diff(by_request["computed_tokens"])[~is_first[1:]] >= 0)
    assert np.all(by_request["hit_tokens"] < by_request["prompt_tokens"])


def check_all_is_free(pool):
    """The policy can hand out the whole pool, each block once."""
    check_integrity(pool.table)
    assert not pool.table.refs.any()
    blocks = np.empty(pool.table.capacity, np.int32)
    kernel(CompiledPool.allocate)(pool.struct, blocks, 0.0)
    assert np.array_equal(np.sort(blocks), np.arange(len(blocks)))
    assert np.all(pool.table.content == NONE)


@pytest.mark.parametrize("name", [*POLICIES, "belady"])
def test_a_policy_serves_random_traces_without_a_fault(name):
    engine, preemptions, refused = SimEngine(), 0, 0
    for seed in range(TRACES):
        trace, is_chained, (tokens, timing, layout) = random_case(seed, name != "belady")
        engine.reset(trace, spec_of(tokens, timing, Layout() if name == "belady" else layout))
        try:
            engine.switch(ARMS.get(name) or partial(Belady, trace=engine.served))
        except WakmanError:
            assert name == "belady" and not is_chained
            refused += 1
            continue
        records = engine.advance(np.inf).records
        check_events(records, engine)
        check_all_is_free(engine.pool)
        preemptions += np.count_nonzero(records["kind"] == PREEMPT)
    assert preemptions > TRACES and (refused > 0) == (name == "belady")


def test_random_switches_and_invalidations_keep_the_pool_and_its_shadow_whole():
    engine, arms = SimEngine(), list(ARMS.values())
    for seed in range(TRACES):
        rng, (trace, _, setting) = np.random.default_rng(seed), random_case(seed)
        engine.reset(trace, spec_of(*setting))
        stride, blocks = rng.integers(1, 3), rng.integers(1, 12) * engine.pool.compiled.groups.total
        shadow = Pool(
            int(blocks), int(stride * trace.block_size), rng.choice(arms), layout=setting[2]
        )
        shadows, feeder, steps = Shadows(shadow), Feeder(int(stride)), []
        for until in [*np.sort(rng.uniform(0, trace.arrival[-1] + 1, 3)), np.inf]:
            engine.switch(rng.choice(arms), warm=rng.random() < 0.7)
            for pool in (engine.pool, shadow):
                pool.discard(
                    rng.integers(pool.table.capacity, size=rng.integers(4), dtype=np.int32)
                )
            steps.append(engine.advance(until))
            shadows.follow(feeder.feed(steps[-1]))
            check_integrity(engine.pool.table)
        check_events(np.concatenate([events.records for events in steps]), engine)
        for pool in (engine.pool, shadow):
            check_all_is_free(pool)


@pytest.mark.parametrize(
    "field",
    ["refs", "content", "next_copy", "empty_blocks", "counts", "block", "buckets", "unused"],
)
def test_the_integrity_check_sees_each_kind_of_damage(field):
    engine = SimEngine()
    engine.reset(Trace([0, 1], [9, 9], [1, 1], [1, 2, 1, 3], 4), spec_of(40, Timing("serial")))
    engine.finish()
    table = engine.pool.table
    check_integrity(table)
    array = getattr(table, field, None)
    array = getattr(table.history, field) if array is None else array
    array[int(np.argmax(array != NONE))] += 1
    with pytest.raises(WakmanError, match="corrupt"):
        check_integrity(table)
