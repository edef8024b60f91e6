"""A trace's sessions and priorities: where they come from, where they go, and what they do."""

from dataclasses import replace

import numpy as np
import pytest
from logs import lines, save
from stepping import SECOND_A_STEP, strangers, times
from support import spec_of

from wakman.agents.hold_out import hold_out
from wakman.cache.events import PREEMPT
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Load
from wakman.errors import WakmanError
from wakman.traffic import read_trace
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.reading.replicas import ReplicaTrace, in_sequence

PAIRS = strangers(range(8), [8] * 8, [2] * 8, previous=[-1, 0, -1, 2, -1, 4, -1, 6])
LABELLED = replace(PAIRS, sessions=[7, 7, 0, 0, -1, -1, 2**62, 2**62], priorities=range(8))


def served(trace, tokens=4096, timing=SECOND_A_STEP, **more):
    engine = SimEngine()
    engine.reset(trace, spec_of(tokens, timing, **more))
    return engine, engine.advance(1000).records


def assert_sessions_are_conversations(trace):
    has_one = trace.sessions != -1
    sessions, firsts = trace.sessions[has_one], trace.turns.first_turns()[has_one]
    assert np.array_equal(sessions[:, None] == sessions, firsts[:, None] == firsts)


def test_a_log_gives_the_sessions_that_it_states(tmp_path):
    rows = [
        {"timestamp": at, "input_length": 512, "output_length": 1, "hash_ids": [at]} | more
        for at, more in enumerate([{"session_id": 0}, {}, {"session_id": 5}, {"session_id": 0}])
    ]
    path = save(tmp_path / "log.jsonl", lines(rows))
    assert read_trace(path, block_size=512, time_unit="s", turns="whole").sessions.tolist() == [
        0,
        -1,
        1,
        0,
    ]
    assert read_trace(save(path, lines(rows[1:2])), block_size=512).sessions is None


def test_each_subagent_is_a_session(tmp_path):
    first, second, third = ({"t": t, "in": 64, "out": 1, "hash_ids": [t]} for t in (0, 1, 9))
    requests = [first, {"t": 0, "type": "subagent", "requests": [second]}, third]
    path = save(tmp_path / "log.jsonl", lines([{"block_size": 64, "requests": requests}]))
    assert read_trace(path).sessions.tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["sessions", "priorities"])
@pytest.mark.parametrize(
    ("values", "words"),
    [([1], "one number"), ([0.5] * 8, "integers"), (["a"] * 8, "numbers"), ([2**70] * 8, "64")],
)
def test_a_bad_column_is_named(name, values, words):
    with pytest.raises(WakmanError, match=f"{name}.*{words}"):
        replace(PAIRS, **{name: values})


def test_a_selection_keeps_them():
    part = LABELLED.select(np.arange(8) % 3 == 0)
    assert (part.sessions.tolist(), part.priorities.tolist()) == ([7, 0, 2**62], [0, 3, 6])


def test_each_lap_of_users_has_new_sessions():
    engine, _ = served(LABELLED, load=Load(users=2, seconds=60))
    assert len(engine.trace) > 3 * len(LABELLED)
    assert_sessions_are_conversations(engine.trace)
    assert np.array_equal(engine.trace.priorities, engine.clients.sources)
    assert np.array_equal(engine.trace.sessions == -1, engine.clients.sources // 2 == 2)


def test_joined_traces_share_no_session():
    joined = in_sequence([ReplicaTrace("", each) for each in (LABELLED, PAIRS, LABELLED)])
    assert_sessions_are_conversations(joined)
    assert np.count_nonzero(joined.sessions == -1) == 2 + 8 + 2
    assert joined.priorities.tolist() == [*range(8), *[0] * 8, *range(8)]


def test_a_part_that_is_held_out_repeats_with_new_sessions():
    split = hold_out(LoadedTraffic([ReplicaTrace("", LABELLED)], []), 0.5, 2, Load())
    assert split.training.sessions.tolist() == [7, 7, 0, 0]
    last = split.parts[-1][0].traffic
    assert sorted(last.priorities) == [6, 6, 7, 7] and len(set(last.sessions)) == 2
    assert_sessions_are_conversations(last)


@pytest.mark.parametrize(
    ("priorities", "admitted"),
    [(None, [0, 2, 4, 6]), ([3] * 4, [0, 2, 4, 6]), ([9, 2**62 + 1, 2**62, 2**62], [0, 6, 2, 4])],
)
def test_the_most_urgent_request_starts_first(priorities, admitted):
    trace = replace(strangers([0, 1, 1, 1], [8] * 4, [2] * 4), priorities=priorities)
    engine, _ = served(trace, timing=replace(SECOND_A_STEP, max_num_seqs=1))
    assert times(engine, "admitted") == admitted


@pytest.mark.parametrize(("priorities", "victim"), [(None, 1), ([1, 0], 0)])
def test_the_least_urgent_request_is_preempted(priorities, victim):
    trace = replace(strangers([0, 1], [8, 8], [20, 20]), priorities=priorities)
    _, events = served(trace, tokens=40)
    assert set(events["request"][events["kind"] == PREEMPT]) == {victim}
