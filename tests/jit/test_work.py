"""Work is in proportion to the job. Code runs interpreted here, so that its lines are counted."""

import sys
from functools import partial

import numpy as np
import pytest
from interpreted import hooks_of, interpreted
from support import COMPILED, RIVALS, SERIAL, trace_of

from wakman.cache import pool as pools
from wakman.cache import table as tables
from wakman.cache.layout import FULL
from wakman.cache.pool import Pool, compiled_pool
from wakman.policies import Arm, Policy
from wakman.simulator.paced import PacedReplica
from wakman.simulator.parts import ReplicaParts
from wakman.simulator.requests import requests_of
from wakman.simulator.simulation import Simulator, no_tier


class Scanning(Policy):
    """The control: an LRU that looks at every block for each victim."""

    def evict(self, table, victims, now):
        for index in range(len(victims)):
            free = (b for b in range(table.capacity) if not table.refs[b] and b not in victims)
            victims[index] = min(free, key=table.release_number.__getitem__)


def lines_of(function, *arguments):
    lines = [0]

    def count(frame, *_):
        lines[0] += 1
        return count

    sys.settrace(count)
    try:
        with np.errstate(over="ignore"):  # Hashing wraps around.
            function(*arguments)
    finally:
        sys.settrace(None)
    return lines[0]


def last_lines(make_policy, trace, capacity, counted):
    """Serve a trace. Return the pool, and the lines that its last `counted` requests took."""
    table = tables.create(capacity, trace.block_size)
    policy = make_policy(table)
    policy.start(table, np.empty(0, np.int32), 0.0)
    pool = compiled_pool(table, FULL, hooks_of(policy, table))
    replica = PacedReplica(pool, no_tier().compiled, requests_of(trace, SERIAL, 1), 4 * len(trace))

    def serve(ids):
        for id_ in ids:
            replica.submit(id_, trace.arrival[id_])
            while replica.next_time() < np.inf:
                replica.step()

    with np.errstate(over="ignore"):
        serve(range(len(trace) - counted))
    return pool, lines_of(serve, range(len(trace) - counted, len(trace)))


@pytest.mark.parametrize("name", [*COMPILED, "gdsf", "scanning"])
def test_an_eviction_takes_no_more_work_in_a_pool_ten_times_larger(name):
    def lines(capacity):
        names = np.random.default_rng(0).integers(capacity, size=capacity // 3 + 60).tolist()
        trace = trace_of(*([(name, place) for place in range(4)] for name in names))
        make_policy = Scanning if name == "scanning" else partial(interpreted, name)
        pool, count = last_lines(make_policy, trace, capacity, 60)
        assert pool.table.history.evictions[0] > 150
        return count

    # A heap's depth grows with the logarithm of its size.
    limit = 1.6 if name in ("return_time", "gdsf") else 1.25
    small = 300 if name in ("return_time", *RIVALS) else 100  # Enough to fill their samples.
    assert (lines(10 * small) < limit * lines(small)) == (name != "scanning")


def test_copies_of_one_block_take_no_longer_as_they_pile_up():
    def lines(count):
        trace = trace_of(*["ab"] * count, extra_tokens=0)
        pool, found = last_lines(partial(interpreted, "lru"), trace, count - 20, 40)
        assert np.count_nonzero(pool.table.position == 1) > count - 25
        return found

    assert lines(1000) < 1.1 * lines(100)


@pytest.mark.parametrize("name", [*COMPILED, "gdsf"])
def test_an_invalidated_block_takes_no_more_work_in_a_larger_pool(name):
    def lines(capacity):
        trace = trace_of(*([(name, place) for place in range(4)] for name in range(capacity // 4)))
        pool, _ = last_lines(partial(interpreted, name), trace, capacity, 1)
        block = np.flatnonzero(pool.table.content >= 0)[9:10].astype(np.int32)
        return lines_of(pools._discard.py_func, pool, block, block, True)

    assert lines(1000) < 2 * lines(100)


def test_an_invalidated_block_does_not_start_the_policy_again():
    calls = []

    class Noting(Policy):
        def start(self, table, evictable, now):
            calls.append("start")

        def on_claim(self, table, blocks):
            calls.append(("claim", blocks.tolist()))

        def on_discard(self, table, blocks):
            calls.append(("discard", blocks.tolist()))

    pool = Pool(16, 4, Noting)
    Simulator(trace_of("abc"), [ReplicaParts(pool)], SERIAL).advance(np.inf)
    pool.discard(np.array([1, 1, 15], np.int32))
    assert calls == ["start", ("claim", [1]), ("discard", [1])]
    assert pool.table.counts[tables.EVICTABLE] == 2


def test_arc_counts_its_lists_rightly_after_an_invalidation():
    pool = Pool(16, 4, Arm("arc"))
    Simulator(trace_of("abc", "ab", "xy"), [ReplicaParts(pool)], SERIAL).advance(np.inf)
    pool.discard(np.array([1, 2], np.int32))
    assert pool.policy.sizes.tolist() == [2, 1]
