import gzip
import json

import pytest
from support import PACED, hits

from wakman.errors import WakmanError
from wakman.traffic import read_mooncake

ROWS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 500, "hash_ids": [1, 2, 3]},
    {"timestamp": 0, "input_length": 600, "output_length": 0, "hash_ids": [1, 4]},
    {"timestamp": 60000, "input_length": 2100, "output_length": 9, "hash_ids": [1, 2, 5, 6, 7]},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, content, **options):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_mooncake(path, **options)


def facts(trace):
    arrays = (trace.arrival, trace.prompt_tokens, trace.output_tokens, trace.hashes)
    return trace.block_size, *(array.tolist() for array in arrays)


def test_times_lengths_and_block_size(tmp_path):
    trace = read(tmp_path, lines(ROWS))
    assert facts(trace)[:4] == (512, [0, 0, 60], [1100, 600, 2100], [500, 0, 9])


@pytest.mark.parametrize(("replies", "blocks"), [("intact", 3), ("rewritten", 2)])
def test_a_reply_is_credited_to_the_prompt_that_extends_it(tmp_path, replies, blocks):
    trace = read(tmp_path, lines(ROWS), replies=replies)
    assert hits("infinite", trace, 512, PACED).tolist() == [0, 512, blocks * 512]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(lines(ROWS).encode()),
        lines(ROWS).encode("utf-8-sig"),
        lines(ROWS).encode("utf-16"),
        lines(ROWS).replace("\n", "\r\n\r\n"),
        lines(ROWS).upper().strip(),
        lines([ROWS[2], *ROWS[:2]]),
        lines({**row, "timestamp": str(row["timestamp"] + 1.7e12), "extra": 1} for row in ROWS),
        lines({**row, "hash_ids": [f"id{i}" for i in row["hash_ids"]]} for row in ROWS),
        lines({**row, "hash_ids": [2**64 - i for i in row["hash_ids"]]} for row in ROWS),
    ],
    ids=["gzip", "bom", "utf16", "crlf", "upper", "unsorted", "epoch", "text ids", "64-bit ids"],
)
def test_other_spellings_read_alike(tmp_path, content):
    assert facts(read(tmp_path, content)) == facts(read(tmp_path, lines(ROWS)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no requests"),
        (lines(ROWS) + '{"timestamp": 6', "line 4: expected one JSON object"),
        (lines([*ROWS, {"timestamp": 0}]), "line 4: no input_length, output_length, hash_ids"),
        (lines([*ROWS, {**ROWS[0], "hash_ids": [1]}]), "line 4: 1 hash_ids do not make 1100"),
        (lines([{**ROWS[0], "input_length": -3}]), "line 1: input_length must be"),
        (lines([{**ROWS[0], "timestamp": None}]), "line 1: timestamp must be a number"),
        (lines([{**ROWS[0], "hash_ids": [[1]]}]), "line 1: hash_ids must be"),
        (lines([*ROWS, {**ROWS[0], "timestamp": 1e15}]), "line 4: .* more than a year"),
        (lines([{**ROWS[0], "input_length": 9, "hash_ids": [1]}]), "fit alike; set block_size"),
        (gzip.compress(lines(ROWS).encode())[:-9], "damaged gzip"),
        (b"\x80\x81\xff", "not text"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(WakmanError, match=f"trace.jsonl.*{cause}"):
        read(tmp_path, content)


def test_ids_saved_with_a_point_are_read_unless_digits_were_lost(tmp_path):
    path = tmp_path / "trace.jsonl"
    line = '{"timestamp": 0, "input_length": 33, "output_length": 1, "hash_ids": [%s, 2, 3]}\n'
    path.write_text(line % "1" + line % "1.0")
    assert read_mooncake(path, 16).hashes.tolist() == [0, 1, 0, 1]
    path.write_text(line % "1e19")
    with pytest.raises(WakmanError, match="line 1: hash_ids"):
        read_mooncake(path, 16)
