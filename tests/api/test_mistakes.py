"""Mistakes in using the public names end in an error or in the right result."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
from support import POLICIES, SERIAL, SHORT, spec_of, tangled_trace, trace_of

from wakman import WakmanError, api
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Layout, PolicySwitchEnv, Timing
from wakman.policies import Arm
from wakman.selection import Events, Heuristic
from wakman.traffic import Trace


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("prompt_tokens", 10**6, "hashes"),
        ("output_tokens", -5, "0 or more"),
        ("arrival", np.nan, "finite"),
        ("arrival", 1e6, "in order"),
    ],
)
def test_a_trace_that_was_broken_in_place_is_refused(field, value, words):
    trace = tangled_trace(0)
    env = PolicySwitchEnv(trace, cache_tokens=768)
    getattr(trace, field)[5] = value
    for run in (env.reset, *(lambda a=a: api.replay(trace, a, 768) for a in ("auto", "infinite"))):
        with pytest.raises(WakmanError, match=words):
            run()


def test_a_sound_edit_in_place_counts_from_the_next_run():
    trace, env = tangled_trace(0), PolicySwitchEnv(tangled_trace(0), cache_tokens=768)
    expected = api.replay(replace(trace, arrival=trace.arrival / 9), "lru", 768)
    assert expected.sum() != api.replay(trace, "lru", 768).sum()
    trace.arrival[:] /= 9
    trace.offsets[:] = 10**9
    assert np.array_equal(api.replay(trace, "lru", 768), expected)

    env.reset()
    env.traffic.prompt_tokens[:], env.traffic.arrival[:] = 10**6, np.nan
    while not env.step(0)[3]:
        pass
    assert np.array_equal(env.engine.hit_tokens, api.replay(tangled_trace(0), "lru", 768))


@pytest.mark.parametrize(
    "hashes",
    [
        [0.25, 0.75],
        [2.0**60, 2.0**60 + 1],
        [2**63 + 1, -1],
        [np.nan, 1],
        ["a", "b"],
        [2**70, 1],
        [[1], [2]],
    ],
)
def test_hashes_that_are_not_exact_integers_are_refused(hashes):
    with pytest.raises(WakmanError, match="hashes"):
        Trace([0, 1], [5, 5], [1, 1], hashes, 4)


@pytest.mark.parametrize(
    "hashes", [[7.0, 8.0, 7.0], np.array([2**64 - 1, 2**64 - 2, 2**64 - 1], np.uint64)]
)
def test_exact_hashes_of_other_types_are_told_apart(hashes):
    assert api.replay(Trace([0, 1, 2], [5] * 3, [1] * 3, hashes, 4)).tolist() == [0, 0, 4]


def test_lengths_that_would_overflow_are_refused():
    with pytest.raises(WakmanError, match="at most"):
        Trace([0] * 4, [2**62] * 4, [0] * 4, [], 1)


@pytest.mark.parametrize("hashes", [[1, 2, 2, 1], [1, 2, 3, 2], [1, 1, 2, 3]])
def test_belady_refuses_hashes_that_are_not_chained(hashes):
    with pytest.raises(WakmanError, match="chained"):
        api.replay(Trace([0, 1], [9, 9], [1, 1], hashes, 4), "belady", 12)


@pytest.mark.parametrize("name", POLICIES)
def test_a_count_of_uses_stops_short_of_overflow(name):
    def hits_from(uses):
        engine = SimEngine()
        engine.reset(trace_of(*["ab"] * 9, *"cdefghijkl", "ab"), spec_of(24, SERIAL))
        engine.advance(1)
        table = engine.pool.table
        table.history.uses[table.content[table.content >= 0]] = uses
        engine.switch(Arm(name))
        engine.finish()
        assert table.history.uses.min() >= 0
        return engine.hit_tokens.tolist()

    assert hits_from(2**31 - 3) == hits_from(2**29)


def test_no_setting_escapes_its_check():
    with pytest.raises(FrozenInstanceError):
        Timing().seconds_per_token = np.nan
    for layout in (Layout(0.5), Layout(1, 1, 2.5), Layout(1, "2"), Layout(1, np.nan)):
        with pytest.raises(WakmanError, match="whole number"):
            api.replay(trace_of("ab"), layout=layout)


def test_events_that_disagree_with_themselves_raise():
    engine = SimEngine()
    engine.reset(trace_of("abc"), spec_of(400, SERIAL))
    records, offsets, hashes = engine.advance(np.inf)
    with pytest.raises(IndexError):
        Heuristic().observe(Events(records, offsets * 1000, hashes))


def test_an_environment_must_be_reset_before_it_steps():
    with pytest.raises(WakmanError, match="reset first"):
        PolicySwitchEnv(SHORT).step(0)


def test_the_options_of_a_reset_hold_for_that_episode_alone():
    env = PolicySwitchEnv(SHORT, cache_tokens=4096)
    info = env.reset(options={"traffic": trace_of("ab", "ab"), "cache_tokens": 64})[1]
    assert info["cache_tokens"] == 64 and env.step(0)[4]["hit_tokens"] == 8
    assert env.reset(options={})[1]["cache_tokens"] == 4096
    for options, words in (({"mix": 1}, "unknown option"), ({"cache_tokens": "a"}, "cache_tokens")):
        with pytest.raises(WakmanError, match=words):
            env.reset(options=options)
