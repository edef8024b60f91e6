"""What `train` holds out of a trace, and what it then advises."""

import json

import numpy as np
import pytest
from support import PACED, hits, read_csv

from wakman.agents.hold_out import hold_out
from wakman.display.table import Estimate
from wakman.experiments.report.summary import Summary
from wakman.scripts.main import main
from wakman.traffic import read_trace
from wakman.traffic.load import Load
from wakman.traffic.reading.reader import read_traffic

TRAIN = ["train", "agent=linucb", "steps=4", "report=false", "workers=1"]
POOL = "cache.tokens=4096"


def write_chats(path, turns):
    """Write chats that start 2 s apart and overlap. A reply's length is its chat's number."""
    rows = [
        {"timestamp": 2000 * chat + 30_000 * turn, "output_length": chat}
        | {"input_length": 16 * (4 + 8 * turn) + 1, "session_id": str(chat)}
        | {"hash_ids": list(range(100 * chat, 100 * chat + 4 + 8 * turn))}
        for chat, count in enumerate(turns, 1)
        for turn in range(count)
    ]
    rows.sort(key=lambda row: row["timestamp"])
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def log(tmp_path):
    return write_chats(tmp_path / "log.jsonl", [3] * 40)


def test_whole_conversations_are_held_out_in_parts_that_keep_the_load(log):
    training, parts = hold_out(read_traffic(log), 0.25, 5, Load())
    assert sorted(training.output_tokens) == np.repeat(range(1, 31), 3).tolist()
    for number, ((_, trace, *_),) in enumerate(parts):
        assert set(trace.output_tokens) == {31 + 2 * number, 32 + 2 * number}
        firsts = np.unique(trace.turns.first_turns())
        # Like all that is held out, each has ten chats that start over about 18 s.
        assert (len(trace), len(firsts)) == (30, 10)
        assert trace.arrival[firsts].max() == pytest.approx(16.4)
        assert len(set(trace.hashes[trace.offsets[firsts]])) == 10
    assert len(parts) == 5


def test_users_get_fewer_parts_where_one_would_have_no_conversation(tmp_path):
    traffic = read_traffic(write_chats(tmp_path / "log.jsonl", [3] * 4 + [3, 1, 1, 3]))
    assert len(hold_out(traffic, 0.4, 5, Load()).parts) == 4
    assert len(hold_out(traffic, 0.4, 5, Load(users=2)).parts) == 2


def test_the_stretches_of_a_paced_trace_count_each_later_request_once(log):
    training, parts = hold_out(read_traffic(log), 0.25, 5)
    assert len(training) == 90
    assert [(each.first_counted, len(each.traffic)) for (each,) in parts] == [
        (first, first + 6) for first in range(90, 120, 6)
    ]


def test_the_stretches_add_up_to_the_hits_of_the_held_out_requests(log):
    out = log.with_name("run")
    assert main([*TRAIN, "arms=paper", f"trace={log}", "cache.tokens=9000", f"out={out}"]) == 0
    found = [int(r["hit_tokens"]) for r in read_csv(out / "results.csv") if r["agent"] == "lru"]
    assert len(found) == 5
    assert sum(found) == hits("lru", read_trace(log), 9000, PACED)[84:].sum() > 0


def test_one_conversation_cannot_be_held_out(tmp_path, capsys):
    log = write_chats(tmp_path / "log.jsonl", [9])
    assert main([*TRAIN, "arms=serving", f"trace={log}", f"out={tmp_path / 'run'}"]) == 2
    assert "has too few conversations" in capsys.readouterr().err


def test_a_selector_that_only_ties_with_auto_on_other_conversations_is_not_advised(log, capsys):
    out = log.with_name("run")
    assert main([*TRAIN, "arms=serving", f"trace={log}", "hold_out=0.25", f"out={out}"]) == 0
    rows = [row for row in read_csv(out / "results.csv") if row["agent"] == "linucb"]
    # Each part is 15 turns of each of two chats, whose numbers are their replies' lengths.
    assert [int(row["output_tokens"]) for row in rows] == [15 * n for n in range(63, 80, 4)]
    told = capsys.readouterr().out
    assert "By score on traffic that it did not train on" in told
    assert "Keep auto" in told and "wakman export" not in told


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ([POOL], "Trained. Next: wakman export"),
        ([POOL, "timing=batched", "timing.costs=reference"], "Trained. Next: wakman export"),
        ([POOL, "judge_seeds=[0]"], "A single run is no evidence"),
        ([POOL, "judge_seeds=[]"], "not judged. Keep auto"),
        ([POOL, "hold_out=0"], "not judged. Keep auto"),
        ([], "with the default cache.tokens, and says nothing"),
        (["cache=paper"], "with the default cache.tokens, and says nothing"),
        ([POOL, "timing=batched"], "with the default timing.costs, and says nothing"),
    ],
)
def test_an_export_is_advised_only_on_a_clear_lead(words, ending, tmp_path, monkeypatch, capsys):
    log = write_chats(tmp_path / "log.jsonl", [1 + chat % 7 for chat in range(40)])
    measured = Summary.estimate

    def improved(summary, *runs):
        lead = measured(summary, *runs)
        return Estimate(lead.mean + 100, lead.margin)

    monkeypatch.setattr(Summary, "estimate", improved)  # Four steps of training teach nothing.
    assert main([*TRAIN, "arms=paper", f"trace={log}", *words, f"out={log.with_name('run')}"]) == 0
    told = capsys.readouterr().out
    assert ending in told and ("wakman export" in told) == ("export" in ending)


def test_a_guessed_clock_is_among_what_training_assumed(tmp_path):
    turns = [{"t": 5 * n, "in": 256, "out": 2, "hash_ids": [0, 1, 2, 3]} for n in range(2)]
    (log := tmp_path / "log").write_text((json.dumps({"requests": turns}) + "\n") * 10)
    assert main([*TRAIN, "arms=paper", f"trace={log}", POOL, f"out={tmp_path / 'run'}"]) == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["assumed"] == ["start_gap"]
