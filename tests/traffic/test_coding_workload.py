from dataclasses import replace

import numpy as np
import pytest
from support import PACED, SERIAL, hit_rate, invocation_of

from wakman.errors import WakmanError
from wakman.traffic import Workload, generate, read_trace
from wakman.traffic.generating.generator import generate_with_kinds
from wakman.traffic.kinds import AGENTIC
from wakman.traffic.timing import Timing

BATCHED = Timing("batched")
HOUR = Workload("coding-agents", seconds=3600)


def changed(**fields):
    return replace(HOUR, coding=replace(HOUR.coding, **fields))


def chains(trace):
    return np.split(trace.hashes, trace.offsets[1:-1])


def figures(trace):
    previous, pause, _ = trace.turns
    later = previous != -1
    growth = (trace.prompt_tokens - trace.prompt_tokens[previous])[later]
    columns = (trace.prompt_tokens, growth[growth > 0], trace.output_tokens, pause[later])
    turns = len(trace) / np.count_nonzero(~later)
    return [turns, *(measure(column) for column in columns for measure in (np.mean, np.median))]


def test_main_agents_resemble_the_public_conversations(public_traces):
    workload = replace(changed(fork_share=0), rate=8, block_size=4096)
    real = read_trace(public_traces / "weka" / "sessions-tuning.jsonl.gz")
    assert figures(generate(workload, 0, timing=BATCHED)) == pytest.approx(figures(real), rel=0.15)


@pytest.mark.parametrize("replies", ["intact", "rewritten"])
def test_an_equal_hash_means_an_equal_prefix(replies):
    workload = replace(changed(fork_share=0.05, max_context=70_000), replies=replies)
    trace, parents = generate(workload, 0), {}
    for chain in chains(trace):
        for parent, block in zip([None, *chain.tolist()], chain.tolist(), strict=False):
            assert parents.setdefault(block, parent) == parent
    assert len(parents) < 0.2 * len(trace.hashes)
    assert sum(parent is None for parent in parents.values()) == 2


@pytest.mark.parametrize("scale", [1, 0.02])
def test_a_full_context_restarts_from_the_system_prompt(scale):
    workload = changed(fork_share=0, rewrite_share=0, quit_share=0)
    trace = generate(replace(workload, rate=1, length_scale=scale, replies="intact"), 0)
    totals, blocks = trace.prompt_tokens + trace.output_tokens, chains(trace)
    assert 127_000 * scale < totals.max() <= 128_000 * scale
    system, compactions = int(15_000 * scale) // 256, 0
    for request in np.flatnonzero(trace.turns.previous != -1):
        before = trace.turns.previous[request]
        shared = len(np.intersect1d(blocks[before], blocks[request]))
        if shared < len(blocks[before]):
            compactions += 1
            assert shared == system and totals[before] > 64_000 * scale
    assert 5 < compactions < 0.02 * len(trace)


def test_a_user_may_quit_in_place_of_a_compaction():
    trace = generate(replace(changed(fork_share=0, quit_share=1), rate=1), 0)
    previous = trace.turns.previous
    assert np.all((trace.prompt_tokens > trace.prompt_tokens[previous])[previous != -1])


def test_a_rewritten_history_misses_after_the_system_prompt():
    trace = generate(changed(fork_share=0, rewrite_share=1), 0)
    uses = np.unique(trace.hashes, return_counts=True)[1]
    assert np.count_nonzero(uses > 1) == 15_000 // 256


def test_a_turn_waits_for_all_the_subagents_that_the_one_before_started():
    trace, kinds = generate_with_kinds(changed(fork_share=0.1), 0, timing=BATCHED)
    previous, pause, awaited_by = trace.turns
    ended = trace.arrival + 0.2 + 0.02 * trace.output_tokens
    ready, later, joins = ended[previous], previous != -1, np.flatnonzero(awaited_by != -1)
    np.maximum.at(ready, awaited_by[joins], ended[joins])
    np.testing.assert_allclose((ready + pause)[later], trace.arrival[later])
    is_main = trace.hashes[trace.offsets[:-1]] == trace.hashes[0]
    forks = np.flatnonzero(~is_main & is_main[previous])
    assert sorted(previous[forks]) == sorted(previous[awaited_by[joins]])
    assert np.bincount(awaited_by[joins]).max() > 1 and set(kinds) == {AGENTIC}


def test_a_seed_fixes_the_requests_and_only_users_who_wait_outlast_the_workload():
    cut, whole = generate(HOUR, 2), generate(replace(HOUR, block_size=1000), 2, timing=BATCHED)
    assert np.array_equal(cut.prompt_tokens, whole.prompt_tokens[: len(cut)])
    assert cut.arrival[-1] < 3600 < whole.arrival[len(cut)] and whole.block_size == 1000
    assert whole.arrival[whole.turns.previous == -1].max() < 3600
    assert generate(HOUR, 3).arrival[0] != cut.arrival[0]


@pytest.mark.parametrize("timing", [PACED, SERIAL], ids=["paced", "serial"])
def test_the_default_pool_is_under_pressure_and_not_overrun(timing):
    trace = generate(replace(HOUR, seconds=7200), 0, timing=timing)
    assert 0.3 < hit_rate("lru", trace, 524_288, timing) < hit_rate("lru", trace, 2**23, timing)


def test_a_label_does_not_change_the_traffic():
    assert list(HOUR.scenarios()) == ["coding-agents"]
    assert np.array_equal(generate(replace(HOUR, name="mine"), 0).hashes, generate(HOUR, 0).hashes)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("workload.coding.max_context=64000", "need workload=coding-agents"),
        ("workload=coding-agents workload.coding.max_context=15000", "room for a turn"),
        ("workload=coding-agents workload.coding.fork_share=2", "fork_share must be between"),
        ("workload=coding-agents workload.coding.main.system_prompt=-1", "system_prompt must be"),
        ("workload=coding-agents workload.jitter=0.1", "jitter applies to mixes"),
    ],
)
def test_settings_that_make_no_sense_are_refused(words, cause):
    with pytest.raises(WakmanError, match=cause):
        invocation_of("compare", words.split())


def test_no_conversation_and_a_mix_are_refused():
    with pytest.raises(WakmanError, match="made no request"):
        generate(replace(HOUR, seconds=0.001), 0)
    with pytest.raises(WakmanError, match="has no mix"):
        generate(HOUR, 0, "0-0-100")
