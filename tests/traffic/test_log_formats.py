"""Other tools' logs, logs with a doubtful clock or bad rows, and files that cannot be used."""

import gzip
import io
import json
import re
import tarfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import BLOCK, ROWS, TURNS, changed, dynamo, facts, lines, mutated, save, table, weka
from support import PACED, hits, read_csv

from wakman.errors import WakmanError
from wakman.scripts.main import main
from wakman.traffic import read_trace
from wakman.traffic.reading import limits
from wakman.traffic.reading.reader import ReadOptions, read_traffic


@pytest.fixture
def load(tmp_path):
    """Gives the trace, and all that the user is told."""

    def load(content, **options):
        traffic = read_traffic(save(tmp_path / "log", content), ReadOptions(**options))
        return traffic.replicas[0].trace, "\n".join(traffic.findings)

    return load


@pytest.fixture
def clean(load):
    return facts(load(lines(ROWS))[0])


def renamed(rows, **names):
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]


def without(name, rows=ROWS):
    return [{key: value for key, value in row.items() if key != name} for row in rows]


def parquet(rows, columns=None, **options):
    whole, file = pa.Table.from_pylist(rows), io.BytesIO()
    own = dict(zip(whole.column_names, whole.columns, strict=True))
    pq.write_table(pa.table(own | (columns or {})), file, **options)
    return file.getvalue()


def vidur(rows, block_size=BLOCK):
    header = "arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size\n"
    return header + "".join(f'{t},{p},{o},"{ids}",{block_size}\n' for t, p, o, ids in rows)


def column(name, kind, change=lambda value: value):
    return {name: pa.array([change(row[name]) for row in ROWS], kind)}


TOOL_EVENT = {"schema": "dynamo.request.trace.v1", "event_type": "tool_end", "tool": {}}
SIGNED_DYNAMO = json.loads(re.sub(r"18446744073709(\d+)", r"\1", json.dumps(dynamo())))
SAME = {
    "dynamo": lines(dynamo()),
    "dynamo's file sink": gzip.compress(
        lines({"timestamp": 7, "event": each} for each in [TOOL_EVENT, *dynamo()]).encode()
    ),
    "dynamo in capitals": lines(dynamo()).upper(),
    "dynamo in a wrapped array": json.dumps({"requests": dynamo()}, indent=1),
    "dynamo's names": lines(renamed(ROWS, timestamp="created_time", input_length="input_tokens")),
    "vidur's columns with the prompts' ids": vidur(
        (row["timestamp"] / 1000, *list(row.values())[1:]) for row in ROWS
    ),
    "one of vidur's names": lines(renamed(ROWS, input_length="num_prefill_tokens")),
    "parquet with an unread map": parquet(
        ROWS, {"request": pa.array([[("a", 1)]] * len(ROWS), pa.map_(pa.string(), pa.int8()))}
    ),
    "parquet": parquet(ROWS, row_group_size=20),
    "parquet of dynamo": parquet(SIGNED_DYNAMO),
    "parquet with dates": parquet(ROWS, column("timestamp", pa.timestamp("ms", "+05:30"))),
    "parquet with nanoseconds": parquet(
        ROWS, column("timestamp", pa.timestamp("ns"), lambda ms: ms * 10**6 + 1)
    ),
    "parquet with unsigned ids": parquet(
        ROWS, column("hash_ids", pa.list_(pa.uint64()), lambda ids: [2**64 - i for i in ids])
    ),
    "parquet with decimal ids": parquet(
        ROWS, column("hash_ids", None, lambda ids: [Decimal(2**64 - i) for i in ids])
    ),
    "parquet with digests": parquet(
        ROWS, column("hash_ids", None, lambda ids: [b"\xff%d" % i for i in ids])
    ),
    "parquet with spelled ids": parquet(
        ROWS,
        column("hash_ids", pa.large_string(), str),
        use_dictionary=False,
        column_encoding={"hash_ids": "DELTA_BYTE_ARRAY"},
    ),
    "parquet with a huge unread column": parquet(
        ROWS, {"text": ["a" * 2**18] * len(ROWS)}, compression="zstd"
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_another_tools_log_gives_the_same_trace(load, clean, name):
    trace, told = load(SAME[name])
    assert facts(trace) == clean and "Warning" not in told


def test_dynamos_sessions_durations_and_other_events(load):
    trace, told = load(lines([TOOL_EVENT, *dynamo(), TOOL_EVENT]))
    assert "format=dynamo" in told and "no request_end: 2 events" in told
    pauses = [
        (row["timestamp"] - parent["timestamp"] - 30 * parent["output_length"]) / 1000
        for row, _, parent in TURNS
        if parent
    ]
    assert trace.turns.pause[trace.turns.previous != -1] == pytest.approx(pauses)


def test_a_delay_in_ms_keeps_its_unit_beside_times_in_seconds(load):
    turn = {"session_id": 1, "input_length": 40, "output_length": 40, "hash_ids": [1, 2, 3]}
    rows = [turn | each for each in ({"timestamp_s": 0}, {"delay_ms": 2500}, {"delay": 2})]
    assert load(lines(rows))[0].arrival.tolist() == [0, 3.5, 6.5]


def test_vidurs_ids_that_fit_the_prompt_alone_tell_nothing_of_replies(load):
    told = load(vidur([(0, 35, 5, [1, 2, 3]), (20, 66, 12, [1, 2, 4, 5, 6])]))[1]
    assert "format=vidur" in told and "cover the replies" not in told


def test_weka_conversations_are_read_from_parquet(load):
    entries = weka()["requests"]
    entries[0] = {"requests": None} | entries[0]
    assert facts(load(parquet([weka() | {"requests": entries}]))[0]) == facts(
        load(json.dumps(weka()))[0]
    )


@pytest.mark.parametrize(("reply", "guessed", "told"), [([3, 4], 64, 64), ([8, 9], 64, 32)])
def test_vidurs_ids_tell_whether_a_reply_returns(load, reply, guessed, told):
    content = vidur([(0, 35, 33, [1, 2, *reply]), (20, 70, 12, [1, 2, 3, 4, 5])])
    trace, findings = load(content)
    assert "format=vidur" in findings and trace.arrival.tolist() == [0, 20]
    assert hits("infinite", trace, BLOCK, PACED).tolist() == [0, told]
    assert hits("infinite", load(content, replies="intact")[0], BLOCK, PACED)[1] == guessed
    assert facts(load(content.replace("block_size", "other"))[0]) == facts(trace)


def questions(times):
    """No prompt goes on from another, so no reply bounds the unit."""
    return lines(
        {"timestamp": time, "input_length": 900, "output_length": 50, "hash_ids": [1, 10 + n]}
        for n, time in enumerate(times)
    )


@pytest.mark.parametrize(
    ("step", "count", "span", "spans"),
    [
        (250.25, 41, 10.01, "read as ms, .* 10,010 s as s, 10 s as ms"),
        (250.25, 5, 1001, "read as s, .* 1,001 s as s, 1 s as ms"),
        (2.5, 41, 100, "read as s, .* 100 s as s, 0.1 s as ms"),
        (3, 5, 0.012, "read as ms, .* 12 s as s, 0.012 s as ms"),
        (250, 41, 10, None),
        (0.125, 41, 5, None),
        (2e7 + 0.5, 3, 40_000.001, None),
    ],
)
def test_a_time_unit_that_stays_open_is_warned_of_with_its_spans(load, step, count, span, spans):
    content = questions(step * n for n in range(count))
    trace, told = load(content)
    assert trace.arrival[-1] == span
    assert re.search(f"Warning: .*{spans}", told) if spans else "Warning" not in told
    assert "Warning" not in load(content, time_unit="ms")[1]


def test_replies_settle_the_unit_of_times_with_fractions(load):
    trace, told = load(lines(changed(timestamp=lambda ms: ms + 0.25)))
    assert trace.arrival[-1] == ROWS[-1]["timestamp"] / 1000 and "Warning" not in told
    assert "unit is not certain" in load(lines(changed(timestamp=lambda ms: ms / 200)))[1]


NO_CLOCK = {
    "no field": lines(without("timestamp")),
    "no column": table(without("timestamp")),
    "empty cells": table(changed(timestamp=lambda ms: "")),
    "nulls": parquet(changed(timestamp=lambda ms: None)),
    "zeros": lines(changed(timestamp=lambda ms: 0)),
    "one date": lines(changed(timestamp=lambda ms: "2026-03-01")),
}


@pytest.mark.parametrize("name", NO_CLOCK)
def test_a_log_with_no_clock_is_served_one_request_at_a_time(load, clean, name):
    trace, told = load(NO_CLOCK[name])
    assert facts(trace)[2:] == clean[2:] and "Warning: the log has no clock" in told
    assert np.all(np.diff(trace.arrival) > 0.2 + 0.02 * trace.output_tokens[:-1])


def test_made_up_times_keep_delays_and_the_limit_and_yield_to_a_given_unit(load, monkeypatch):
    turn = {"input_length": 40, "output_length": 65, "hash_ids": [1, 2, 3]}
    sessions = [turn | {"session_id": name, "delay": 9000} for name in "aab"]
    assert load(lines(sessions))[0].arrival.tolist() == [0, 2, 10.5]
    assert not load(NO_CLOCK["zeros"], time_unit="ms")[0].arrival.any()
    monkeypatch.setattr(limits, "MAX_SECONDS", 10)
    assert 0 < load(NO_CLOCK["zeros"])[0].arrival[-1] < 10


def test_analyze_blames_no_pool_and_counts_no_day_without_a_clock(tmp_path, capsys):
    ids = [4 * (n // 5 % 6 if n % 5 == 0 else 100 + n) for n in range(400)]
    row = {"timestamp": 0, "input_length": 65, "output_length": 200}
    rows = [row | {"hash_ids": list(range(first, first + 4))} for first in ids]
    path = save(tmp_path / "log", lines([*rows, row | {"input_length": 0, "hash_ids": []}]))
    keys = ["cache.tokens=2048", "prefill_rate=99", "skip_bad_rows=true", "replies=intact"]
    assert main(["analyze", f"trace={path}", *keys, "workers=1", f"out={tmp_path / 'run'}"]) == 0
    printed, told = (" ".join(text.split()) for text in capsys.readouterr())
    assert "no clock" in told and "left out 1 of 401 rows" in told
    assert "in this log" in printed and not re.search("keep up|a day", printed)
    assert read_csv(tmp_path / "run" / "analysis.csv")[0]["prompt_tokens"] == str(400 * 65)


def tar_of(text):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        entry = tarfile.TarInfo("log.jsonl")
        entry.size = len(text)
        archive.addfile(entry, io.BytesIO(text.encode()))
    return file.getvalue()


def first_record(**changes):
    return lines([dynamo()[0] | changes])


UNUSABLE = [
    (
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n1,m,0,0,0,API log\n",
        "line 2: no hash_ids, .*BurstGPT",
    ),
    ("arrived_at,num_prefill_tokens,num_decode_tokens\n0.5,70,8\n", "line 2: no hash_ids"),
    ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "not yet pulled"),
    ("/annex/objects/SHA256E-s9--ab.jsonl\n", "git-annex pointer"),
    ("\n<!DOCTYPE html>\n<html>\n", "a web page"),
    (tar_of(lines(ROWS)), "a tar archive"),
    (b"ARROW1\0\0", "an Arrow file"),
    ("when;size;out\n1;2;3\n", 'table of "when", "size", "out": no input_length, hash_ids'),
    ("id,prompt\n1,Hello\n", "line 1: .*wakman convert"),
    (parquet([{"prompt": "Hello"}]), "row 1: .*wakman convert"),
    (parquet(without("hash_ids")), "row 1: no hash_ids"),
    (parquet(ROWS)[:-9], "a Parquet file that cannot be read"),
    (gzip.compress(parquet(ROWS)), "gzipped Parquet file"),
    (parquet(ROWS, column("timestamp", pa.duration("ms"))), "timestamp has the type duration"),
    (lines([TOOL_EVENT]), "Dynamo's with no request_end"),
    (first_record(schema="dynamo.request.trace.v9"), "line 1: its schema is .*v9"),
    (first_record(request={"output_tokens": 1}), "no request.replay.input_length, request.replay"),
    (vidur([(0, 35, 99, [1, 2, 3, 4, 5])]), "line 2: 5 hash_ids do not make 134 tokens of prompt"),
]


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(("content", "cause"), UNUSABLE, ids=[cause for _, cause in UNUSABLE])
def test_a_file_that_cannot_be_used_is_named_for_what_it_is(load, content, cause, skip):
    with pytest.raises(WakmanError, match=f"log.*{cause}"):
        load(content, skip_bad_rows=skip)


def among(line, write=lines, rows=ROWS):
    """The rows, with this as their sixth line."""
    written = write(rows).splitlines(keepends=True)
    return "".join([*written[:5], line if isinstance(line, str) else lines([line]), *written[5:]])


EMPTY = ROWS[5] | {"input_length": 0, "hash_ids": []}
BAD_ROWS = {
    "zero length": (among(EMPTY), "line 6: input_length must be"),
    "too few ids": (among(ROWS[5] | {"hash_ids": [7]}), "line 6: 1 hash_ids do not make"),
    "no time": (among(without("timestamp")[5]), "line 6: no timestamp, though"),
    "a date, and no reply": (
        among(ROWS[5] | {"timestamp": "2026-01-01", "output_length": -1}),
        "line 6: output_length",
    ),
    "an error's record": (among({"error": 503}, rows=dynamo()), "line 6: no input_length"),
    "a cut line": (among(lines(ROWS)[:70] + "\n"), "line 6: expected one JSON object"),
    "a line cut at a bracket": (among('{"hash_ids": [\n'), "line 6: expected one JSON object"),
    "a cut end": (lines(ROWS) + '{"timestamp": 1', f"line {len(ROWS) + 1}: .* cut short"),
    "a cut start": (lines(ROWS[:1])[20:] + lines(ROWS), "line 1: "),
    "a stray line": (among("[INFO] flushed\n"), "line 6: expected one JSON object"),
    "extra cells": (among("1,2,3,4,[5]\n", table), "line 6: it has 5 cells"),
    "parquet": (parquet([*ROWS[:5], EMPTY, *ROWS[5:]]), "row 6: input_length"),
    "weka": (
        json.dumps(weka() | {"requests": [*weka()["requests"], {"t": 1, "in": 0}]}),
        f"line 1, request {len(ROWS) + 1}: no output_length",
    ),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_stops_the_reading_or_is_left_out_and_counted(load, clean, name):
    content, cause = BAD_ROWS[name]
    with pytest.raises(WakmanError, match=cause):
        load(content)
    trace, told = load(content, skip_bad_rows=True)
    assert facts(trace) == clean
    assert re.search(f"left out 1 of {len(ROWS) + 1} rows, first at .*{cause}", told)


def test_python_gets_the_count_of_each_fault_as_a_warning(tmp_path):
    path = save(tmp_path / "log", lines([*ROWS, EMPTY, EMPTY | {"input_length": -4}, {"a": 1}]))
    with pytest.raises(WakmanError, match="skip_bad_rows=true leaves such rows out"):
        read_trace(path)
    with pytest.warns(UserWarning) as caught:
        assert len(read_trace(path, skip_bad_rows=True)) == len(ROWS)
    assert [str(each.message)[:10] for each in caught] == ["left out 2", "left out 1"]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (lines(ROWS), {"block_size": 20}, "set block_size$"),
        (among(ROWS[5] | {"timestamp": "2026-01-01"}), {}, "line 6: the time is a date"),
        (json.dumps(weka(), indent=1)[:-40], {}, "line 1: expected one JSON object"),
        (json.dumps(ROWS).replace("}, {", "},\n{").replace("]}", "]", 1), {}, "line 1: expected"),
    ],
    ids=["a wrong size", "two clocks", "a cut conversation", "a broken array"],
)
def test_a_fault_of_the_whole_file_is_never_skipped(load, content, options, cause):
    with pytest.raises(WakmanError, match=cause):
        load(content, skip_bad_rows=True, **options)


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def one_list(values):
    return {"hash_ids": pa.ListArray.from_arrays([0, len(values)], values)}


def deep():
    value = 1
    for _ in range(limits.MAX_NESTING):
        value = {"a": value}
    return {"user": [value]}


LONG = "x" * 2**18
BOMBS = {
    "ids": (ROWS[:1], lambda: one_list(np.zeros(5 * 10**6, np.int8)), "over 250 times"),
    "a text in each row": (ROWS * 9, lambda: {"user": repeated(LONG, 9 * len(ROWS))}, "250 times"),
    "a text as each id": (ROWS[:1], lambda: one_list(repeated(LONG, 600)), "row 1: .* 128 MiB"),
    "depth": (ROWS[:1], deep, "user is nested beyond the limit"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_parquet_bomb_is_refused_in_little_memory(load, name, pools=[]):  # noqa: B006
    rows, columns, cause = BOMBS[name]
    content = parquet(rows, columns(), compression="zstd", store_schema=False)
    usual = pa.default_memory_pool()
    pools.append(pa.proxy_memory_pool(usual))  # It must outlive all that it has allocated.
    pa.set_memory_pool(pools[-1])
    try:
        with pytest.raises(WakmanError, match=cause):
            load(content)
    finally:
        pa.set_memory_pool(usual)
    assert pools[-1].max_memory() < 20 * 2**20


def test_parquet_keeps_to_the_other_limits(load, monkeypatch):
    encoding = {"hash_ids.list.element": "DELTA_BYTE_ARRAY"}
    texts = changed(hash_ids=lambda ids: list(map(str, ids)))
    with pytest.raises(WakmanError, match="whose size cannot be checked"):
        load(parquet(texts, use_dictionary=False, column_encoding=encoding))
    for limit, cause in (("MAX_IDS", "row 1: .* more hash_ids"), ("MAX_REQUESTS", "log is over")):
        monkeypatch.setattr(limits, limit, 2)
        with pytest.raises(WakmanError, match=cause):
            load(parquet(ROWS))


def flipped(content, rng):
    content = bytearray(content)
    for place in rng.integers(4, len(content), rng.integers(1, 4)):
        content[place] = rng.integers(256)
    return bytes(content)


@pytest.mark.filterwarnings("error")
def test_no_damage_gives_a_traceback_or_loses_a_row_unseen(tmp_path):
    texts = [lines(dynamo(TURNS[:6])), vidur([(n, 35, 33, [1, 2, 3, n]) for n in range(6)])]
    texts += [lines(without("timestamp", ROWS[:6])), table(ROWS[:6])]
    tables = [parquet(rows[:6], compression="none") for rows in (ROWS, SIGNED_DYNAMO)]
    samples = [(text.encode(), mutated) for text in texts] + [(each, flipped) for each in tables]
    rng, refused = np.random.default_rng(0), 0
    for attempt in range(360):
        content, damage = samples[attempt % len(samples)]
        path = save(tmp_path / "log", damage(content, rng))
        try:
            traffic = read_traffic(path, ReadOptions(skip_bad_rows=rng.random() < 0.5))
        except WakmanError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert damage is mutated or len(traffic.replicas[0].trace) == 6 or traffic.findings[2:]
    assert 90 < refused < 300
