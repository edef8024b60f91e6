import gzip
import json
import re
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from logs import (
    BLOCK,
    ROWS,
    TURNS,
    bailian,
    changed,
    facts,
    lines,
    mutated,
    new_parts,
    save,
    table,
    weka,
)
from support import PACED, hits, tangled_trace

from wakman.errors import WakmanError
from wakman.traffic import read_trace
from wakman.traffic.reading import limits, rows
from wakman.traffic.reading.reader import ReadOptions, read_traffic

EPOCH = 1_760_000_000
FEW = [
    {"timestamp": 0, "input_length": 1100, "output_length": 500, "hash_ids": [1, 2, 3]},
    {"timestamp": 0, "input_length": 600, "output_length": 0, "hash_ids": [1, 4]},
    {"timestamp": 60000, "input_length": 2100, "output_length": 9, "hash_ids": [1, 2, 5, 6, 7]},
]


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: read_trace(save(tmp_path / "log", content), **options)


@pytest.fixture
def told(tmp_path):
    def told(content, **options):
        path = save(tmp_path / "log", content)
        return " ".join(read_traffic(path, ReadOptions(**options)).findings)

    return told


def dated(spell, zone=UTC):
    start = datetime.fromtimestamp(EPOCH, zone)
    return changed(timestamp=lambda ms: spell(start + timedelta(milliseconds=ms)))


def test_times_lengths_and_block_size(read):
    assert facts(read(lines(FEW)))[:4] == (512, [0, 0, 60], [1100, 600, 2100], [500, 0, 9])


@pytest.mark.parametrize(("replies", "blocks"), [("intact", 3), ("rewritten", 2)])
def test_a_reply_is_credited_to_the_prompt_that_extends_it(read, replies, blocks):
    trace = read(lines(FEW), replies=replies)
    assert hits("infinite", trace, 512, PACED).tolist() == [0, 512, blocks * 512]


def test_replies_can_be_rewritten_after_reading(read):
    rewritten = facts(read(lines(ROWS), replies="rewritten"))
    assert facts(read(lines(ROWS)).with_replies_rewritten()) == rewritten
    assert facts(read(lines(ROWS))) != rewritten


SPELLINGS = {
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "wrapped array": json.dumps({"requests": ROWS}),
    "no partial id": lines(
        row | {"hash_ids": row["hash_ids"][: row["input_length"] // BLOCK]} for row in ROWS
    ),
    "bailian": lines(bailian()),
    "bailian as a table": table(bailian()),
    "bailian in ms": lines(r | {"timestamp": round(1000 * r["timestamp"])} for r in bailian()),
    "weka": json.dumps(weka()),
    "whole turns": lines(row | {"session_id": session} for row, session, _ in TURNS),
    "new parts": lines(new_parts()),
    "csv": table(ROWS),
    "tabs": table(ROWS, "\t"),
    "semicolons": table(changed(timestamp=lambda ms: str(ms / 1000).replace(".", ",")), ";"),
    "bars": table(ROWS, "|", lambda ids: " ".join(map(str, ids))),
    "unquoted ids": table(ROWS).replace('"', ""),
    "printed strings": table(ROWS, spell=lambda ids: str([f"h{i}" for i in ids])),
    "title": "Traffic of 3 May, by timestamp\n\n" + table(ROWS),
    "title above json": "# An export\nTraffic\n" + lines(ROWS) + "// The end",
    "names": table(ROWS).replace("timestamp,input_length", "Time (ms), InputTokens"),
    "empty cells": table(ROWS).replace("\n", ",,\n,,,,,\n"),
    "joined tables": table(ROWS[:9]) + "\ufeff" + table(ROWS[9:]),
    "thousands": table(changed(timestamp=lambda ms: f"{ms:,}")),
    "gzip": gzip.compress(lines(ROWS).encode()),
    "bom": lines(ROWS).encode("utf-8-sig"),
    "utf-16": gzip.compress(table(ROWS, "\t").encode("utf-16")),
    "utf-16 unmarked": lines(ROWS).encode("utf-16-be"),
    "code page": table([row | {"user": "Zoë"} for row in ROWS]).encode("cp1252"),
    "json in a code page": lines(row | {"user": "Zoe"} for row in ROWS)
    .replace("Zoe", "Zoë")
    .encode("cp1252"),
    "json as python writes it": lines(
        row | {"ttft": float("nan"), "cut": "\ud83d"} for row in ROWS
    ),
    "crlf": lines(ROWS).replace("\n", "\r\n\r\n"),
    "upper": lines(ROWS).upper().strip(),
    "extra": lines({"time": "noon", "more": {"hash_ids": 1}} | row for row in ROWS),
    "extra ids": lines(row | {"chat_id": 1, "session_id": n % 7} for n, row in enumerate(ROWS)),
    "fenced": f"```csv\n{table(ROWS)}# A comment\n```",
    "unsorted": lines(ROWS[::-1]),
    "strings": lines(changed(timestamp=str, input_length=str, output_length=lambda n: f"{n}.0")),
    "text ids": lines(changed(hash_ids=lambda ids: [f"{i:04x}" for i in ids])),
    "64-bit ids": lines(changed(hash_ids=lambda ids: [2**64 - i for i in ids])),
    "128-bit ids": lines(changed(hash_ids=lambda ids: [i << 64 for i in ids])),
    "mixed ids": lines(
        row | {"hash_ids": list(map((str, float, int)[index % 3], row["hash_ids"]))}
        for index, row in enumerate(ROWS)
    ),
    "seconds": lines(changed(timestamp=lambda ms: ms / 1000)),
    "epoch s": lines(changed(timestamp=lambda ms: EPOCH + ms / 1000)),
    "ms since a boot": lines(changed(timestamp=lambda ms: 20 * 86_400_000 + ms)),
    "epoch ms": lines(changed(timestamp=lambda ms: 1000 * EPOCH + ms)),
    "epoch ns": lines(changed(timestamp=lambda ms: (1000 * EPOCH + ms) * 10**6)),
    "iso": lines(dated(datetime.isoformat, timezone(timedelta(hours=-7)))),
    "iso with z": table(dated(lambda time: time.isoformat().replace("+00:00", "Z"))),
    "iso with no zone": table(dated(lambda time: f"{time:%Y-%m-%d %H:%M:%S.%f}0")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_format_and_spelling_gives_the_same_trace(read, name):
    assert facts(read(SPELLINGS[name])) == facts(read(lines(ROWS)))


@pytest.mark.parametrize("name", ["array", "indented array", "weka", "title above json"])
def test_json_is_read_alike_wherever_its_pieces_end(read, monkeypatch, name):
    expected = facts(read(lines(ROWS)))
    for size in range(20, 40):
        monkeypatch.setattr(rows, "_CHUNK", size)
        assert facts(read(SPELLINGS[name])) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("csv", "format=mooncake .* block_size=16 .* chained=true .* time_unit=ms"),
        ("bailian", "format=bailian .* chained=false .* turns=whole .* time_unit=s"),
        ("new parts", "turns=new"),
        ("title", "above line 3 are taken as a title"),
    ],
)
def test_what_was_inferred_is_told(told, name, words):
    assert re.search(words, told(SPELLINGS[name]))


def test_whole_seconds_are_told_from_milliseconds_by_the_replies(read, told):
    seconds = lines(changed(timestamp=lambda ms: ms // 1000))
    assert read(seconds).arrival[-1] == ROWS[-1]["timestamp"] // 1000
    assert "time_unit=s (since turns would otherwise come before their replies)" in told(seconds)
    assert read(seconds, time_unit="ms").arrival[-1] < 1


def test_each_inference_can_be_overridden(read, told):
    assert read(lines([FEW[1]]), block_size=400).block_size == 400
    assert "format=bailian (as given)" in told(lines(ROWS), format="bailian")
    assert "chained=false (as given" in told(lines(ROWS), chained=False)
    with pytest.raises(WakmanError, match=r"line 1: .* not chained"):
        read(lines(bailian()), chained=True)
    lengths = read(lines(new_parts()), turns="whole").prompt_tokens
    assert lengths.tolist() == [row["input_length"] for row in new_parts()]


def test_turns_that_could_be_whole_or_new_get_a_message(read):
    first = FEW[1] | {"session_id": "a"}
    content = lines([first, first | {"timestamp": 900, "input_length": 700, "hash_ids": [8, 9]}])
    with pytest.raises(WakmanError, match=r"line 2: cannot tell .* turns=whole or turns=new"):
        read(content)
    assert read(content, turns="new").prompt_tokens.tolist() == [600, 1300]


def test_a_delay_counts_from_the_end_of_the_reply(read):
    later = {"session_id": 1, "delay": 2000, "input_length": 9, "output_length": 1, "hash_ids": [8]}
    trace = read(lines([FEW[0] | {"session_id": 1}, later, FEW[2]]))
    assert trace.arrival.tolist() == [0, 0.2 + 500 * 0.02 + 2, 60]
    assert trace.prompt_tokens.tolist() == [1100, 1609, 2100]


def test_equal_timestamps_keep_the_files_order(read):
    trace = read(lines(changed(timestamp=lambda ms: ms // 10**5 * 10**5)))
    assert trace.prompt_tokens.tolist() == [row["input_length"] for row in ROWS]


def test_a_folder_is_one_log(tmp_path, read):
    for index, name in enumerate(["9.jsonl", "10.jsonl", "later/1.jsonl"]):
        save(tmp_path / "parts" / name, lines(FEW[index : index + 1]))
    save(tmp_path / "parts" / "README.md", "Three parts")
    traffic = read_traffic(tmp_path / "parts")
    assert facts(traffic.replicas[0].trace) == facts(read(lines(FEW)))
    assert "Not read, as no traffic: README.md" in traffic.findings
    save(tmp_path / "parts" / "notes.txt", "Ask Kim")
    with pytest.raises(WakmanError, match=r"notes\.txt, line 1"):
        read_traffic(tmp_path / "parts")


@pytest.mark.parametrize("scope", ["local", "global"])
def test_weka_conversations_start_apart_and_keep_their_ids_to_themselves(tmp_path, scope):
    for name in "ab":
        save(tmp_path / f"{name}.json", json.dumps(weka() | {"hash_id_scope": scope}))
    trace = read_trace(tmp_path, start_gap=1000)
    first, second = hits("infinite", trace, BLOCK).reshape(2, -1)
    assert trace.arrival[len(ROWS)] == 1000
    assert (first.tolist() == second.tolist()) == (scope == "local")


def test_the_public_weka_conversations(public_traces):
    trace = read_trace(public_traces / "weka" / "sessions")
    assert (len(trace), trace.prompt_tokens.sum(), trace.block_size) == (530, 29_960_436, 64)


def test_labels_follow_their_requests(tmp_path):
    labelled = [row | {"Tenant": row["input_length"]} for row in ROWS[::-1]]
    traffic = read_traffic(save(tmp_path / "log", lines(labelled)))
    names, codes = traffic.labels["tenant"]
    assert [int(names[code]) for code in codes] == traffic.replicas[0].trace.prompt_tokens.tolist()


def with_last(**changes):
    return lines([*FEW, FEW[0] | changes])


BROKEN = [
    ("", "holds no requests"),
    (lines(FEW) + '{"timestamp": 6', "line 4: .* cut short"),
    (lines(FEW).replace("[1, 4]}", "[1, 4]"), "line 2: expected one JSON object"),
    (lines(FEW)[20:], "line 1: expected one JSON object"),
    (lines(FEW) + "Killed\n", "line 4: expected one JSON object"),
    (json.dumps(FEW)[:-1], "line 1: the array is never closed"),
    (json.dumps([*FEW, FEW[0] | {"output_length": ""}]), "line 1, request 4: output_length"),
    (json.dumps([*FEW, FEW[0] | {"hash_ids": [1]}]), "line 1, request 4: 1 hash_ids"),
    (lines([*FEW, {"timestamp": 0}]), "line 4: no input_length, output_length, hash_ids"),
    (with_last(hash_ids=[1]), "line 4: 1 hash_ids do not make 1100 tokens in blocks of 512"),
    (with_last(input_length=-3), "line 4: input_length must be"),
    (with_last(output_length="1.000"), "line 4: .* thousands or a fraction"),
    (with_last(timestamp=float("nan")), "line 4: timestamp must be a number"),
    (with_last(timestamp="01/02/2026 10:00"), "line 4: .* ISO 8601"),
    (with_last(timestamp="2026-01-02T10:00Z"), "line 4: the time is a date here, and a number"),
    (with_last(timestamp=1e15), "line 4: .* more than a year"),
    (with_last(TIMESTAMP=7), "line 4: timestamp is given twice"),
    (lines(FEW).replace("{", '{"hash_ids": [], '), "line 1: hash_ids is given twice"),
    (with_last(hash_ids=[[1], 2, 3]), "line 4: hash_ids must be"),
    (with_last(hash_ids=[1e19, 2, 3]), "line 4: .* lost digits"),
    (with_last(hash_ids="[1 2 ... 9]"), "line 4: hash_ids is cut short"),
    (lines([FEW[0] | {"input_length": 9, "hash_ids": [1]}]), "fit alike; set block_size"),
    (table(FEW) + '7,600,1,"[1, 4]\n' + "8,9,1,1\n", "line 5: this is no row of a table"),
    (table(FEW) + "#REF!,600,1,[1 4]\n", "line 5: timestamp must be a number"),
    (table(FEW) + "6.500,1.100,1,[1 2 3]\n", "line 5: timestamp .* thousands or a fraction"),
    (table([row | {"timestamp": 46085.4} for row in FEW]), "line 2: .* count of days"),
    (lines(FEW) + "# " + lines(FEW), "line 4: expected one JSON object"),
    (table(FEW) + "7,600\n", "line 5: no output_length, hash_ids"),
    (table(FEW).replace("1100", "1,100"), "line 2: it has 5 cells"),
    (table(FEW).partition("\n")[2], "line 1: expected .* a table with a header"),
    (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,44\n",
        "line 2: no hash_ids, .*wakman serve MODEL --observe --record",
    ),
    (lines(row | {"hash_ids": []} for row in FEW), "line 1: no hash_ids"),
    ('{"timestamp": 0, "messages": []}', "line 1: .*wakman convert"),
    (lines(FEW) + json.dumps(weka()), "line 4: format is weka here, and mooncake before"),
    (gzip.compress(lines(FEW).encode())[:-9], "damaged gzip"),
    (b"PK\x03\x04", "a zip file"),
    (b"\x80\x81\xff", "not text"),
    (with_last(more=json.loads("[" * 64 + "]" * 64)), "line 4: .* limit of 64 levels"),
    ('{"a":' + "[" * 100_000 + "}", "line 1: .* limit of 64 levels"),
    (with_last(output_length=10**9), "line 4: output_length must be .* to 100,000,000"),
    (lines([FEW[1] | {"input_length": 2, "output_length": 10**8}] * 6), "limit of .* blocks"),
    (gzip.compress(b"{") + gzip.compress(b" " * 2**20) * 1000, "unpacks to over 250 times"),
]


@pytest.mark.parametrize(("content", "cause"), BROKEN, ids=[cause for _, cause in BROKEN])
def test_a_broken_file_is_refused_with_its_place_and_cause(read, content, cause):
    with pytest.raises(WakmanError, match=f"log.*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("limit", "value", "content", "cause"),
    [
        ("MAX_ROW_CHARACTERS", 2**20, '{"hash_ids": [' + "1," * 2**23, "line 1: .* 1 MiB"),
        ("MAX_ROW_CHARACTERS", 2**20, table(FEW) + "1," * 2**23, "line 5: .* 1 MiB"),
        ("MAX_BRACKETS", 1000, '{"a": [' + "[]," * 2**23, "line 1: .* objects and lists"),
        ("MAX_IDS", 4, lines(FEW), "line 3: it has more hash_ids than the limit"),
        ("MAX_REQUESTS", 2, lines(FEW), "line 3: .* limit of 2 requests"),
        ("MAX_FILE_BYTES", 999, gzip.compress(lines(FEW * 9).encode()), "over the limit"),
    ],
    ids=["an object", "a line", "lists", "ids", "requests", "unpacked size"],
)
def test_input_beyond_a_limit_is_refused_in_little_memory(
    tmp_path, monkeypatch, limit, value, content, cause
):
    path = save(tmp_path / "log", content)
    monkeypatch.setattr(limits, limit, value)
    tracemalloc.start()
    try:
        with pytest.raises(WakmanError, match=cause):
            read_trace(path)
        assert tracemalloc.get_traced_memory()[1] < 12 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error", "ignore::UserWarning")
def test_no_damage_gives_a_traceback(tmp_path):
    parts = new_parts()[:12]
    delayed = {
        "session_id": "s0",
        "delay": 5,
        "input_length": 3,
        "output_length": 1,
        "hash_ids": [4],
    }
    samples = [lines(FEW), json.dumps(FEW), table(FEW), table(dated(str)[:4], ";")]
    samples += [lines(bailian()[:9]), json.dumps(weka(ROWS[:12])), lines([*parts, delayed])]
    rng, refused = np.random.default_rng(0), 0
    for attempt in range(1000):
        path = save(tmp_path / "log", mutated(samples[attempt % len(samples)].encode(), rng))
        try:
            assert len(read_trace(path))
        except WakmanError as error:
            assert str(path) in str(error)
            refused += 1
    assert 500 < refused < 1000


@pytest.mark.parametrize("replies", ["intact", "rewritten"])
def test_no_hash_depends_on_a_later_request(read, replies):
    options = {"block_size": BLOCK, "time_unit": "ms", "replies": replies}
    whole = read(lines(ROWS), **options)
    in_order = sorted(ROWS, key=lambda row: row["timestamp"])
    for count in range(1, len(ROWS), 7):
        part = read(lines(in_order[:count]), **options)
        assert part.hashes.tolist() == whole.hashes[: len(part.hashes)].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_a_logs_hashes_count_up_as_they_first_appear(seed):
    firsts = list(dict.fromkeys(tangled_trace(seed).hashes.tolist()))
    assert firsts == list(range(len(firsts)))
