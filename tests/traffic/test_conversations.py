"""Traffic of every source tells which replies each request waits for."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
from logs import ROWS, TURNS, bailian, lines, new_parts, save, table
from support import SHORT

from wakman.errors import WakmanError
from wakman.traffic import Trace, generate, read_trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.generating.distribution import Distribution
from wakman.traffic.generating.generator import generate_with_kinds
from wakman.traffic.reading.reader import read_traffic
from wakman.traffic.reading.replicas import ReplicaTrace, in_sequence, merge
from wakman.traffic.timing import Timing


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: read_trace(save(tmp_path / "log", content), **options)


def links(trace):
    return [column.tolist() for column in trace.turns]


def turn(**fields):
    """Its reply takes 1.2 s at the default pace."""
    lengths = {"input_length": 16, "output_length": 50, "hash_ids": [1], "block_size": 16}
    return {"session_id": "a", **lengths, **fields}


def ask(t, **fields):
    return {"t": t, "in": 16, "out": 50, "hash_ids": [1], "api_time": 1} | fields


def subagent(t, *requests, **fields):
    return {"t": t, "type": "subagent", "requests": list(requests), **fields}


def weka(*conversations):
    return lines({"block_size": 16, "requests": requests} for requests in conversations)


SESSIONS = [row | {"session_id": session} for row, session, _ in TURNS]
LOGS = {
    "session_id": lines(SESSIONS),
    "backwards": lines(SESSIONS[::-1]),
    "table": table(SESSIONS),
    "parent_chat_id": lines(bailian()),
    "new parts": lines(new_parts()),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_logs_ids_link_its_turns(read, name):
    previous, pauses, awaited_by = links(read(LOGS[name]))
    assert previous == [ROWS.index(parent) if parent else -1 for _, _, parent in TURNS]
    expected = [
        (row["timestamp"] - parent["timestamp"]) / 1000 - 0.2 - 0.02 * parent["output_length"]
        for row, _, parent in TURNS
        if parent
    ]
    assert [pause for pause in pauses if pause] == pytest.approx(expected)
    assert set(awaited_by) == {-1}


def test_a_log_with_no_ids_leaves_its_turns_to_inference(read):
    assert read(lines(ROWS)).turns is None
    assert read(lines(row | {"chat_id": n, "delay": 5} for n, row in enumerate(ROWS))).turns is None


@pytest.mark.parametrize(
    ("first", "second", "pause"),
    [
        ({}, {"delay": 1234}, 1.234),
        ({}, {"timestamp": 9000, "delay": 1234}, 1.234),
        ({}, {"timestamp": 9000, "delay": -5}, 0),
        ({}, {"timestamp": 9000, "delay": "soon"}, 7.8),
        ({}, {"timestamp": 1000}, 0),
        ({"API time": "4"}, {"timestamp": 9000}, 5),
        ({"duration_ms": 4000}, {"timestamp": 9000}, 5),
        ({"api_time": [], "API_TIME": 0, "duration_ms": -1}, {"timestamp": 9000}, 7.8),
    ],
)
def test_a_pause_is_the_delay_or_what_the_reply_left_of_the_gap(read, first, second, pause):
    trace = read(lines([turn(timestamp=0, **({"delay": 70} | first)), turn(**second)]))
    assert links(trace)[:2] == [[-1, 0], [0, pause]]


def test_a_duration_that_is_no_number_is_told(tmp_path):
    rows = [turn(timestamp=9000 * n, api_time=took) for n, took in enumerate(["", "n/a", 2, []])]
    told = read_traffic(save(tmp_path / "log", lines(rows))).findings[-1]
    assert "is ignored in 2 of the requests" in told and told.endswith("line 2")


def test_a_delayed_turn_that_falls_after_a_timed_one_follows_it(read):
    trace = read(lines([turn(timestamp=0), turn(delay=60_000), turn(timestamp=5000)]))
    assert links(trace)[:2] == [[-1, 0, 1], [0, 3.8, 60]]


def test_the_public_sessions_keep_their_order_and_their_delays(public_traces):
    path, sessions = public_traces / "weka" / "sessions.jsonl.gz", {}
    for row in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        pair = row["input_length"], row.get("delay", 0) / 1000
        sessions.setdefault(row["session_id"], []).append(pair)
    trace, found = read_trace(path), {}
    pairs = zip(trace.prompt_tokens, trace.turns.pause, strict=True)
    for first, pair in zip(trace.turns.first_turns(), pairs, strict=True):
        found.setdefault(first, []).append(pair)
    assert list(found.values()) == list(sessions.values())


@pytest.mark.parametrize("clock", ["relative", "absolute"])
def test_subagents_fork_and_join_under_either_clock(tmp_path, clock):
    outer, inner, behind = (100, 105, 101) if clock == "absolute" else (0, 0, 0)
    nested = subagent(outer + 5, ask(inner), ask(inner + 4))
    waited_for = subagent(100, ask(outer), nested, ask(outer + 12))
    background = subagent(101, ask(behind), ask(behind + 200))
    path = save(tmp_path / "log", weka([ask(0), waited_for, background, ask(107), ask(120)]))
    traffic = read_traffic(path)
    trace = traffic.replicas[0].trace
    assert trace.arrival.tolist() == [0, 100, 101, 105, 107, 109, 112, 120, 301]
    assert links(trace) == [
        [-1, 0, 0, 1, 0, 3, 1, 4, 2],
        [0, 99, 100, 4, 106, 3, 2, 7, 199],
        [-1, -1, -1, -1, -1, 6, 7, -1, -1],
    ]
    assert f"subagent_clock={clock} (from" in traffic.findings[1]


def test_a_subagents_duration_tells_its_clock_and_its_end(read):
    def arrivals(**fields):
        return read(weka([ask(0), subagent(5, ask(20), ask(30), **fields)])).arrival.tolist()

    assert arrivals() == arrivals(duration_ms=31_000) == [0, 25, 35]
    assert arrivals(duration_ms=26_000) == [0, 20, 30]
    for fields, join in (({}, -1), ({"duration_ms": 8000}, 2)):
        slow = subagent(10, ask(0, out=5000, api_time=None), **fields)
        assert links(read(weka([ask(0), slow, ask(20)])))[2] == [-1, join, -1]


def test_a_conversation_that_leaves_its_clock_open_takes_the_logs(tmp_path, read):
    unclear, relative, absolute = (
        [ask(0), subagent(*pair)] for pair in ((5, ask(20)), (50, ask(0)), (600, ask(600)))
    )
    path = save(tmp_path / "mixed", weka(unclear, absolute, absolute, relative))
    assert read_trace(path, start_gap=0).arrival[4:].tolist() == [20, 50, 600, 600]
    assert "but relative in 1 of 4" in read_traffic(path).findings[1]
    assert read(weka(unclear, relative), start_gap=0).arrival[2:].tolist() == [25, 50]


def test_the_clock_can_be_given(read):
    content = weka([ask(0), subagent(600, ask(600))])
    assert read(content, subagent_clock="relative").arrival.tolist() == [0, 1200]
    assert read(weka([ask(0), subagent(9, ask(1))]), subagent_clock="absolute").arrival[1] == 1
    with pytest.raises(WakmanError, match="unknown subagent_clock"):
        read(content, subagent_clock="wall")
    with pytest.raises(WakmanError, match="subagent_clock applies to WEKA"):
        read(lines(ROWS), subagent_clock="absolute")


@pytest.mark.parametrize("seed", range(5))
def test_any_nesting_gives_one_conversation_whose_waits_add_up(read, seed):
    rng = np.random.default_rng(seed)

    def entries(depth):
        return [
            subagent(t, *entries(depth + 1))
            if depth < 3 and rng.random() < 0.4
            else ask(t, api_time=int(rng.integers(3)))
            for t in rng.integers(0, 30, rng.integers(0, 6)).tolist()
        ]

    trace = read(weka(*([*entries(0), ask(15)] for _ in range(40))), time_unit="s")
    previous, pause, awaited_by = trace.turns
    later, joins = previous != -1, awaited_by != -1
    assert np.count_nonzero(~later) == 40 and joins.sum() > 5
    assert np.all((trace.arrival[previous] + pause <= trace.arrival)[later])
    assert np.all((trace.arrival + pause[awaited_by] <= trace.arrival[awaited_by])[joins])


def test_the_public_subagents_keep_the_relative_clock(public_traces):
    folder = public_traces / "weka" / "sessions"
    trace = read_trace(folder)
    assert np.array_equal(trace.arrival, read_trace(folder, subagent_clock="relative").arrival)
    assert np.count_nonzero(trace.turns.previous == -1) == 24 and np.any(trace.turns.awaited_by > 0)


def test_inference_finds_the_generators_conversations():
    trace = generate(SHORT, 0, "30-30-40")
    told, inferred = trace.turns, with_turns(replace(trace, turns=None)).turns
    same = told.previous == inferred.previous
    assert with_turns(trace) is trace and same.mean() > 0.97 and np.mean(told.previous >= 0) > 0.4
    np.testing.assert_allclose(inferred.pause[same], told.pause[same], atol=1e-6)


@pytest.mark.parametrize("count", [0, 3])
def test_inference_needs_no_full_block(count):
    trace = Trace(np.arange(count), np.arange(count) + 1, np.zeros(count), [], 16)
    assert links(with_turns(trace)) == [[-1] * count, [0] * count, [-1] * count]


def test_a_recording_gives_true_pauses_and_no_wait_for_an_unfinished_reply():
    hashes = [1, 1, 2, 1, 2, 3]
    trace = Trace([0, 20, 25], [4, 8, 12], [1] * 3, hashes, 4, [7, 9, 1], None, [0, 3, 0])
    assert links(with_turns(trace))[:2] == [[-1, 0, -1], [0, 10, 0]]


def test_merged_replicas_keep_their_turns_and_waits():
    def replica(started, waits):
        trace = Trace([0, 20], [4, 8], [1, 1], [1, 1, 2], 4, [7, 1], None, waits)
        return ReplicaTrace("pod", trace, started=started)

    first, second = replica(0, [1, 2]), replica(5, [3, 4])
    merged = merge([first, second])[0]
    assert merged.waited_seconds.tolist() == [1, 3, 2, 4] and merged.turns is None
    first = first._replace(trace=with_turns(first.trace))
    assert links(merge([first, second])[0]) == [[-1, -1, 0, 1], [0, 0, 11, 9], [-1] * 4]
    assert links(in_sequence([first, second])) == [[-1, 0, -1, 2], [0, 11, 0, 9], [-1] * 4]


def test_a_generated_pause_is_the_gap_before_its_turn():
    timing = Timing(prefill_seconds=3, seconds_per_token=0.1)
    trace = generate(SHORT, 1, "30-30-40", timing)
    previous, pause, _ = trace.turns
    later, ended = previous != -1, trace.arrival + 3 + 0.1 * trace.output_tokens
    np.testing.assert_allclose((ended[previous] + pause)[later], trace.arrival[later])
    assert later.any() and not pause[~later].any()


def test_users_who_wait_get_whole_conversations():
    workload = replace(SHORT, multi=replace(SHORT.multi, turns=Distribution(6)))
    cut = generate(workload, 0, "50-50-0")
    whole, kinds = generate_with_kinds(workload, 0, "50-50-0", Timing("batched"))
    firsts = whole.turns.first_turns()
    assert np.array_equal(np.bincount(firsts)[firsts], np.where(kinds, 6, 1))
    assert whole.arrival[firsts].max() < workload.seconds < whole.arrival[len(cut)]
    assert np.array_equal(whole.hashes[: len(cut.hashes)], cut.hashes)
