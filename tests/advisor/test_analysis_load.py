"""An analysis finds overload, and says what admission would do about it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from analyses import LLAMA_8B, analyzed
from logs import lines, save
from support import spec_of

from wakman.advisor.analyze import overload
from wakman.advisor.analyze.overload import backlog_of
from wakman.advisor.analyze.overload_findings import Backlog, LoadCheck, Served, Stretch
from wakman.api import Run
from wakman.cache.events import ADMIT, FINISH
from wakman.cache.size import Shape
from wakman.engines.sim_engine import SimEngine
from wakman.scripts.main import main
from wakman.traffic import read_trace
from wakman.traffic.costs import Costs, costs_json
from wakman.traffic.recording.recorder import Recorder, StepLimits, Timeline
from wakman.traffic.timing import Timing

COSTS = Costs(0.001, 0.0, 1e-3, 0.0, 0.0)
"""A prompt of 1,024 tokens takes a second."""
POOL = 16_384
LOG = ["trace=log", f"cache.tokens={POOL}", "replies=rewritten"]
TIMED = [*LOG, "timing.costs=costs.json"]
ADMITTING = "WAKMAN_ARMS=serving vllm serve MODEL --scheduler-cls wakman.vllm.Scheduler"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("costs.json"), costs_json(COSTS))


def write_log(seconds, prefixes=None, **stated):
    """Each prompt has 1,024 tokens. It starts with one of some prefixes at random, or is new."""
    count = len(seconds)
    firsts = np.random.default_rng(0).integers(prefixes, size=count) if prefixes else range(count)
    rows = [
        {"timestamp": round(1000 * at), "input_length": 1024, "output_length": 2}
        | {"hash_ids": [int(first)] * 15 + [-index - 1], **(stated or {"time_unit": "ms"})}
        for index, (at, first) in enumerate(zip(seconds, firsts, strict=True))
    ]
    return save(Path("log"), lines(rows))


def test_several_workers_make_the_same_analysis(capsys):
    write_log(0.5 * np.arange(301), prefixes=40)
    alone = analyzed(capsys, *TIMED)[0], Path("run/analysis.csv").read_text()
    assert main(["analyze", *TIMED, "workers=4", "out=run", "overwrite=true"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert (printed, Path("run/analysis.csv").read_text()) == alone


def test_the_ways_are_compared_until_stocks_queue_is_too_long_unless_exact(capsys, monkeypatch):
    write_log(0.25 * np.arange(401))  # The queue grows by three requests a second.
    monkeypatch.setattr(overload, "_LONGEST_QUEUE", 150)
    printed, _ = analyzed(capsys, *TIMED)
    seconds = int(re.search(r"their replies, in the log's first (\d+) s", printed)[1])
    assert 50 <= seconds <= 54 and f"These figures cover the log's first {seconds} s" in printed
    assert Run("run").record["served"]["stock"]["ttft_max"] == pytest.approx(
        3.1 * seconds, rel=0.03
    )

    printed, _ = analyzed(capsys, *TIMED, "exact=true")
    assert "the log's first" not in printed
    assert Run("run").record["served"]["stock"]["ttft_max"] == pytest.approx(310, rel=0.03)


def test_overload_comes_first_with_the_figures_that_compare_gives(capsys):
    write_log(0.5 * np.arange(301), prefixes=40)
    printed, found = analyzed(capsys, *TIMED)
    missed = 301 * 1024 - found["lru", POOL, "rewritten"]
    needs = f"Overloaded: under LRU this log needs {missed / 1000:.0f} s of prefill in 150 s."
    assert missed > 150_000 and printed.startswith(needs)

    record, page = Run("run").record, Path("run/report.html").read_text()
    words = ["timing=batched", "arms=serving", "agents=[lru,auto]", "report=false", "workers=1"]
    assert main(["compare", *TIMED, *words, "out=compared"]) == 0
    for way, row in zip(("stock", "admission"), Run("compared").table(), strict=True):
        assert record["served"][way]["good_share"] == row["good_turns"] / 301
        assert record["served"][way]["ttft_p99"] == pytest.approx(row["ttft_p99"])
    stock, ours = (record["served"][way]["good_share"] for way in ("stock", "admission"))
    assert ours > 2 * stock and record["overloaded"] and record["serve"] == ADMITTING
    for text in (printed, page):
        assert f"{ours:.0%} of the turns get a first token within 5 s, against {stock:.0%}" in text
        assert text.index("Overloaded") < text.index("with admission") < text.index(ADMITTING)
        assert "slowest hundredth" in text and "that is not enough" in text
        assert "Keep LRU" not in text and "`wakman plan` says how many" in text


def test_where_nothing_returns_admission_is_not_advised(capsys):
    write_log(0.5 * np.arange(101))
    printed, _ = analyzed(capsys, *TIMED)
    assert printed.startswith("Overloaded: under LRU this log needs 103 s of prefill in 50 s. 0% ")
    assert "Admission would not help much" in printed and "`wakman plan` says how many" in printed
    assert Run("run").record["serve"] == "vllm serve MODEL"


@pytest.mark.parametrize("rush", [0, 400])
def test_a_rush_is_found_in_a_log_that_is_light_on_the_whole(rush, capsys):
    write_log(np.concatenate([20.0 * np.arange(100), 5000 + 0.25 * np.arange(rush)]))
    printed, _ = analyzed(capsys, *TIMED)
    assert Run("run").record["overloaded"] is bool(rush)
    if rush:
        assert "needs 512 s of prefill in 5,100 s, and 410 s in its busiest 300 s." in printed
    else:
        assert "One replica keeps up" in printed and not re.search("(?i)overload|admiss", printed)


def test_overload_within_the_error_of_the_costs_is_no_verdict(capsys):
    save(Path("costs.json"), costs_json(COSTS, error={"ttft": 0.5}))
    for gap, words in ((0.8, "At the limit of one replica"), (1.2, "may be near its limit")):
        write_log(gap * np.arange(100))
        assert words in analyzed(capsys, *TIMED)[0] and Run("run").record["overloaded"] is None


def test_costs_that_were_never_measured_leave_a_slight_overload_open(capsys):
    write_log(0.68 * np.arange(301), prefixes=40)
    printed, _ = analyzed(capsys, *TIMED)
    assert printed.startswith("At the limit") and Run("run").record["overloaded"] is None


def test_no_advice_is_given_where_only_a_doubtful_overload_would_change_it(capsys):
    save(Path("costs.json"), costs_json(COSTS, error={"ttft": 1.0}))
    write_log(0.5 * np.arange(301), prefixes=40)
    printed, _ = analyzed(capsys, *TIMED)
    record = Run("run").record
    assert printed.startswith("At the limit") and "What to run is open" in printed
    assert record["overloaded"] is record["serve"] is record["recommended"] is None
    assert not record["admission"] and not re.search("Run |vllm serve", printed)


def test_whether_a_replica_keeps_up_does_not_rest_on_a_guess_at_the_replies(capsys):
    """Each prompt is little but the long replies before it."""
    rows = [
        {"timestamp": 7501 * chat + 30_000 * turn, "time_unit": "ms", "output_length": 2048}
        | {"input_length": 64 * (count := 1 + 33 * turn)}
        | {"hash_ids": list(range(100 * chat, 100 * chat + count))}
        | ({"output_length": 2} if turn == 2 else {})
        for chat in range(120)
        for turn in range(3)
    ]
    save(Path("log"), lines(rows))
    words = ["trace=log", "cache.tokens=1000000", "timing.costs=costs.json", "exact=true"]
    words += ["timing=batched", "timing.max_num_seqs=4"]
    assert "depends on how replies return" in analyzed(capsys, *words)[0]
    assert Run("run").record["overloaded"] is None
    analyzed(capsys, *words, "replies=intact")
    assert Run("run").record["overloaded"] is False


def test_the_bursts_of_a_coarse_clock_are_no_overload(capsys):
    write_log(1.5 * np.arange(400) // 60 * 60, prefixes=40)
    printed, _ = analyzed(capsys, *TIMED)
    assert "coarse clock" in printed and Run("run").record["overloaded"] is None
    write_log(0.3 * np.arange(400) // 60 * 60)
    assert analyzed(capsys, *TIMED)[0].startswith("Overloaded")


def test_the_papers_pool_is_not_the_users(capsys):
    write_log(np.arange(20.0))
    printed, _ = analyzed(capsys, "trace=log", "cache=paper")
    assert "yours" not in printed and Run("run").record["cache_tokens"] is None


def test_with_no_costs_the_rate_is_given_and_no_time(capsys):
    write_log(0.5 * np.arange(301), prefixes=40)
    printed, found = analyzed(capsys, *LOG)
    lru, infinite = (found[agent, POOL, "rewritten"] for agent in ("lru", "infinite"))
    missed = 301 * 1024 - lru
    assert f"{missed / 150:,.0f} tokens a second. {(infinite - lru) / missed:.0%} of" in printed
    assert "give timing.costs" in printed and "gpu=NAME" in printed
    assert "modelled" not in printed and Run("run").record["overloaded"] is None
    assert {row["prefill_seconds"] for row in Run("run").table("analysis")} == {None}
    assert main(["analyze", *LOG, "timing=batched"]) == 2
    assert "give timing.costs" in capsys.readouterr().err

    save(Path("config.json"), json.dumps(LLAMA_8B))
    gpus = ["model=config.json", "cache.tensor_parallel_size=2"]
    printed, _ = analyzed(capsys, *LOG, *gpus, "prefill_rate=500")
    assert printed.startswith("Overloaded")
    assert f"takes {missed / 150 / 500:.2g} GPUs, and a replica has 2." in printed
    assert Run("run").record["serve"] == ADMITTING.replace("L ", "L --tensor-parallel-size 2 ")


def test_a_guessed_clock_is_asked_for_and_overloads_nothing(capsys):
    write_log(0.05 * np.arange(100), block_size=64)
    printed, _ = analyzed(capsys, *TIMED)
    assert "so set time_unit" in printed and "Overloaded" not in printed

    turn = {"t": 0, "in": 1024, "out": 2, "hash_ids": list(range(16))}
    save(Path("log"), lines([{"requests": [turn, turn | {"t": 5}]}] * 40))
    assert "so set start_gap" in analyzed(capsys, *TIMED)[0]
    assert analyzed(capsys, *TIMED, "start_gap=0.1")[0].startswith("Overloaded")


def test_a_recording_shows_its_overload_with_no_costs(capsys):
    engine = SimEngine()
    trace = read_trace(write_log(0.5 * np.arange(200), prefixes=40), replies="rewritten")
    engine.reset(trace, spec_of(POOL, Timing("batched", costs=COSTS)))
    events = engine.advance(np.inf)
    ends = events.select(np.flatnonzero(events.records["kind"] == FINISH))
    starts = events.records[events.records["kind"] == ADMIT][ends.records["request"]]
    waits = engine.waits(ends) - (ends.records["time"] - starts["time"])
    timelines = [
        Timeline(time - max(wait, 0), time, hit_tokens, 0, np.nan, 0, 0, False)
        for (time, hit_tokens), wait in zip(
            starts[["time", "hit_tokens"]].tolist(), waits, strict=True
        )
    ]
    recorder = Recorder(
        Path("rec"), 0, Shape(POOL // 64, 64), 2**20, None, 0.0, StepLimits(256, 8192)
    )
    recorder.write(ends, timelines, shed=0)
    recorder.close("done")

    printed, found = analyzed(capsys, "trace=rec")
    hit = int(engine.hit_tokens.sum())
    again = (found["infinite", POOL, "recorded"] - hit) / (200 * 1024 - hit)
    assert printed.startswith("Overloaded: the server could not keep up.") and again > 0.5
    assert f"{again:.0%} of what it prefilled recomputed" in printed
    assert "Try admission" in printed and ADMITTING in printed and "Keep LRU" not in printed


@pytest.mark.parametrize(
    ("changes", "helps"),
    [
        ({"good_share": 0.8}, True),
        ({"good_share": 0.8, "ttft_p99": 45}, False),
        ({"good_share": 0.8, "ttft_p99": 45, "hit_rate": 0.4}, True),
        ({"good_share": 0.8, "turns_a_minute": 90}, False),
        ({"good_share": 0.52}, False),
    ],
)
def test_admission_must_do_more_than_move_the_wait(changes, helps):
    stock, stretch = Served(100, 0.5, 0.1, 5, 10, 13, 15), Stretch(300, 500, 10**6, 400)
    served = {"stock": stock, "eviction": stock, "admission": stock._replace(**changes)}
    assert LoadCheck("log", stretch, stretch, 0.5, served=served).admission_helps is helps


def test_only_a_queue_that_stands_is_a_backlog():
    sent = np.arange(100.0)
    assert backlog_of(sent, sent + 0.9) is None
    assert backlog_of(sent, sent + 1.5) is None
    assert backlog_of(sent, sent + 4 * (sent >= 60)) == Backlog(0.4, 4.0, 43.0)
    assert backlog_of(sent, sent + 4 * (sent % 30 < 20)) is None
    assert backlog_of(sent, sent + 4 * (sent % 30 < 20), requests=5).longest_seconds == 23


def test_at_half_its_capacity_a_server_has_no_backlog_however_long_its_prefills():
    sent = np.random.default_rng(0).exponential(30, 5000).cumsum()
    work = 15 * np.arange(5000)
    started = work + np.maximum.accumulate(sent - work)
    assert (started - sent).mean() > 5 and backlog_of(sent, started) is None
