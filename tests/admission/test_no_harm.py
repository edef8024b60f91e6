"""Traffic on which holding has nothing to gain, or on which the wrong requests could be held."""

from dataclasses import replace

import numpy as np
import pytest
from hold_all import HoldAll
from stepping import served, strangers
from support import trace_of

from wakman.envs import Load, Timing
from wakman.traffic import Workload
from wakman.traffic.costs import REFERENCE
from wakman.traffic.generating.blends import Blend, Stream

BATCHED = Timing("batched")


def first_tokens(agent, trace, tokens, seconds):
    """Return the time to first token of each request, or NaN where it had none."""
    progress = served(agent, trace, BATCHED, tokens, load=Load(seconds=seconds)).waiting.progress
    is_answered = progress["first_token"] <= seconds
    return np.where(is_answered, progress["first_token"], np.nan) - progress["sent"].clip(
        0, seconds
    )


def test_one_shot_jobs_that_fill_the_pool_keep_their_good_turns():
    rng, workers, count = np.random.default_rng(0), 26, 26 * 30
    previous = [place - workers if place >= workers else -1 for place in range(count)]
    arrival = 5.0 * np.minimum(np.arange(count), workers)
    lengths = rng.integers(16_000, 20_000, count), rng.integers(1000, 3000, count)
    trace = strangers(arrival, *lengths, previous, size=256)
    stock, ours = (first_tokens(agent, trace, 2**19, 1800) for agent in ("lru", "auto"))
    assert np.sum(stock <= 5) > 300 and np.sum(ours <= 5) >= np.sum(stock <= 5)


def test_short_chats_start_at_once_beside_agents_that_are_held():
    agents = Stream(Workload("coding-agents", block_size=256), 24)
    chats = Stream(Workload("0-100-0", rate=0.05, block_size=256, length_scale=0.2))
    trace, _ = Blend((agents, chats), 2400).generate(0, REFERENCE)
    stock, ours = (first_tokens(agent, trace, 2**20, 2400) for agent in ("lru", "auto"))
    is_short = trace.prompt_tokens < 4000
    assert np.nanpercentile(stock[is_short], 90) > 30 and np.nanmax(ours[~is_short]) > 100
    assert np.nanpercentile(ours[is_short], 95) < 2


@pytest.fixture
def seen():
    HoldAll.seen.clear()
    return HoldAll.seen


def watch(prompts, seen):
    trace = replace(trace_of(*prompts, gap=3.0), sessions=np.arange(len(prompts)) % 2)
    served("lru+watcher", trace, tokens=10**5)
    return seen[-1]


def test_a_turn_that_drops_a_long_tail_can_reuse_its_history_alone(seen):
    tails = "ABCDEFGHIJKLMNOPQRSTUVWX"
    prompts = ["ab"[turn % 2] * (20 + turn) + tail * 40 for turn, tail in enumerate(tails)]
    waiting, server = watch(prompts, seen)
    assert waiting["reusable_tokens"][0] == waiting["cached_tokens"][0] == 4 * (20 + 21)
    assert 0.3 < server.reuse < 0.5


def test_no_room_is_kept_for_a_session_that_never_hits_its_own_history(seen):
    markers = "ABCDEFGHIJKLMNOPQRSTUVWX"
    waiting, server = watch([mark + "a" * (40 + turn) for turn, mark in enumerate(markers)], seen)
    assert waiting["turn"][0] == 11 and server.returning > 0.5
    assert server.returning_blocks == server.reuse == 0
