"""The published policies for prefix caches, each on traffic that shows its idea."""

import numpy as np
import pytest
from interpreted import interpreted
from support import PACED, SERIAL, build_trace, hits, switch_at_random, trace_of

from wakman.engines.settings import make_engine
from wakman.policies import Arm, Policy
from wakman.traffic import Workload, generate

CHATS = generate(Workload(seconds=600, length_scale=0.05), 0, "30-30-40")


def test_tlru_trims_every_conversation_before_it_evicts_the_oldest():
    trace = trace_of("abcdef", "ghijkl", "wxyz", "abcdef")
    assert hits("lru", trace, 13 * 4)[-1] == 2 * 4
    assert hits(Arm("tlru", {"threshold": 12, "next_prompt": 2}), trace, 13 * 4)[-1] == 4 * 4


def test_tlru_keeps_a_shared_prefix_that_a_short_request_could_spare():
    trace = trace_of("abcdef", "ab", "ghijkl", "wxyz", "abcdef")
    assert hits(Arm("tlru", {"threshold": 12, "next_prompt": 2}), trace, 13 * 4)[-1] == 4 * 4


def test_tlru_with_nothing_to_spare_is_lru():
    found = hits(Arm("tlru", {"threshold": 100, "next_prompt": 100}), CHATS, 8192, PACED)
    assert found.tolist() == hits("lru", CHATS, 8192, PACED).tolist()


@pytest.mark.parametrize(("crossover", "kept"), [(1e9, 6), (1, 8)])
def test_cost_idle_lets_a_cheap_chain_go_before_a_dear_one_that_is_a_little_older(crossover, kept):
    trace = trace_of("abcdefgh", "ij", "xy", "abcdefgh")
    assert hits(Arm("cost_idle", {"crossover": crossover}), trace, 11 * 4)[-1] == 4 * kept


def test_lhd_learns_to_keep_part_of_a_loop_that_lru_loses_whole():
    trace = trace_of(*[[(name, 0), (name, 1)] for name in range(130)] * 40)
    agents = ("lru", Arm("lhd", {"explorer_share": 0.05}))
    lru, lhd = (hits(agent, trace, 200 * 4)[-1300:].sum() / (1300 * 8) for agent in agents)
    assert lru == 0 and lhd > 0.4


def test_workload_aware_keeps_later_turns_where_first_turns_seldom_return():
    requests = [(at / 2, 17, 1, [(at, place) for place in range(4)]) for at in range(4000)]
    for start in range(0, 2000, 20):
        for turn in range(8):
            chain = [(-1 - start, place) for place in range(4 + turn)]
            requests.append((start + 0.1 + turn * (30 if turn > 1 else 1), 17 + 4 * turn, 1, chain))
    requests = [(*rest, list(map(str, chain))) for *rest, chain in sorted(requests)]
    trace = build_trace(requests, 4, "rewritten")
    lru, aware = (hits(name, trace, 200 * 4).sum() for name in ("lru", "workload_aware"))
    assert aware > 3 * lru > 0


@pytest.mark.parametrize("name", ["lhd", "workload_aware", "cost_idle"])
def test_a_scored_policy_evicts_no_block_from_which_a_cached_one_goes_on(name):
    follows = {}
    for first, end in zip(CHATS.offsets, CHATS.offsets[1:], strict=False):
        chain = CHATS.hashes[first:end].tolist()
        follows |= zip(chain[1:], chain, strict=False)

    class Watched(Policy):
        def __init__(self, table):
            self.inner = interpreted(name, table)
            for hook in ("start", "on_release", "on_claim", "on_hit", "on_store"):
                setattr(self, hook, getattr(self.inner, hook))

        def evict(self, table, victims, now):
            self.inner.evict(table, victims, now)
            kept = np.setdiff1d(np.flatnonzero(table.content >= 0), victims)
            cached = set(table.history.key[table.content[kept]].tolist())
            orphans.extend(key for key in cached if follows.get(key, key) not in cached)

    orphans, engine = [], make_engine()
    list(switch_at_random(engine, CHATS, 4096, SERIAL, 0, [Watched], step_seconds=1000))
    assert engine.pool.table.history.evictions[0] > 1000 and orphans == []
