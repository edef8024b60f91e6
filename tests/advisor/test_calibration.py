"""`wakman calibrate` recovers known costs from a log, and stays honest."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from calibration_data import BLOCK, TRUE, about, assert_recovered, errors_of, log_rows, save, served
from support import invocation_of, read_csv

from wakman import api
from wakman.advisor.calibrate import hold_out
from wakman.advisor.calibrate.replay import Deployment
from wakman.advisor.costs import require_costs
from wakman.cache.size import Shape
from wakman.inputs.traffic import chosen_trace
from wakman.scripts.main import main
from wakman.traffic.costs import load_costs
from wakman.traffic.recording.recorder import Recorder, StepLimits, Timeline


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_log_gives_back_the_costs_that_made_it(capsys):
    rows = log_rows()
    run = api.calibrate(save(rows), out="it's a $run, [1]", timing="batched")
    assert_recovered(load_costs(run))
    assert {"per_token", "per_pair", "per_context"} <= set(about(run)["identified"])
    longest = max(row["input_toks"] + row["output_toks"] for row in rows[:60])
    assert load_costs(run).fitted_context == longest

    table = read_csv(run.path / "calibration.csv")
    assert list(table[0]) == ["measure", "measured", "predicted"]
    held = rows[60:]
    ttft = np.mean([row["first_token_ts"] - row["queued_ts"] for row in held])
    tpot = np.mean(
        [(r["last_token_ts"] - r["first_token_ts"]) / (r["output_toks"] - 1) for r in held]
    )
    measured = {row["measure"]: float(row["measured"]) for row in table[:2]}
    assert measured == pytest.approx({"ttft_mean": ttft, "tpot_mean": tpot})
    assert max(abs(errors_of(run)[name]) for name in measured) < 0.03

    printed = capsys.readouterr().out
    assert f"mean TTFT was {1000 * ttft:,.1f} ms" in printed and "poor" not in printed
    _, *words = shlex.split(printed.splitlines()[-1])
    assert main([*words, "--cfg"]) == 0


def test_what_is_held_out_never_touches_the_fit(capsys):
    rows = log_rows(count=40, gap=1.0)
    assert max(row["last_token_ts"] for row in rows[:30]) > rows[30]["queued_ts"]
    first = api.calibrate(save(rows), hold_out=0.25)
    for row in rows[30:]:
        row["first_token_ts"] += 100
        row["last_token_ts"] += 200
    second = api.calibrate(save(rows), hold_out=0.25)
    assert load_costs(first) == load_costs(second)
    for before, after in zip(first.table("calibration"), second.table("calibration"), strict=True):
        assert before["predicted"] == after["predicted"] and before["measured"] < after["measured"]
    assert "poor fit" in capsys.readouterr().out


def test_short_contexts_leave_attention_assumed_and_sensible():
    costs = TRUE._replace(per_pair=4e-9, per_context=3e-8)
    run = api.calibrate(save(log_rows(longest=200, gap=0.5, costs=costs)))
    assert {"per_pair", "per_context"} <= set(about(run)["assumed"])
    assert {"step + weights", "per_token"} <= set(about(run)["identified"])
    assert 1 / 3 < load_costs(run).per_pair / costs.per_pair < 3
    assert 1 / 3 < load_costs(run).per_context / costs.per_context < 3


def test_prompts_that_hit_are_not_taken_for_quick_prefills():
    assert_recovered(load_costs(api.calibrate(save(log_rows(shared=0.7), "log.csv"))), 0.15)


def test_a_long_log_is_fitted_on_its_start_and_judged_on_its_end(monkeypatch):
    monkeypatch.setattr(hold_out, "MAX_REQUESTS", 20)
    lengths, serve = [], Deployment.serve
    monkeypatch.setattr(Deployment, "serve", lambda *a: lengths.append(len(a[1])) or serve(*a))
    facts = about(api.calibrate(save(log_rows())))
    assert max(lengths[:-1]) <= 40 and lengths[-1] == 120
    assert "first 20 of 120" in facts["fitted_on"] and "last 60" in facts["held_out"]


@pytest.mark.parametrize("words", [[], ["timing=batched", "cache=full"]])
def test_a_recording_tells_its_limits_and_its_pool(words):
    engine, ends, _ = served(count=60, gap=0.8, shared=0.5, pool=16_384, seqs=3)
    progress = engine.waiting.progress[ends.records["request"]]
    timelines = [
        Timeline(sent, admitted, 0, 0, first_token, 0, 0, False)
        for sent, admitted, first_token in progress[["sent", "admitted", "first_token"]].tolist()
    ]
    shape, limits = Shape(16_384 // BLOCK, BLOCK), StepLimits(3, 8192)
    recorder = Recorder(Path("traffic.rec"), 0, shape, 2**24, None, 0.0, limits)
    recorder.write(ends, timelines, shed=0)
    recorder.close("done")
    assert main(["calibrate", f"log={recorder.path}", "out=run", *words]) == 0
    run = api.Run("run")
    assert run.record["use"].endswith("timing.max_num_seqs=3 cache.tokens=16384")
    held = np.sort(progress, order="sent")[30:]
    measured = run.table("calibration")[0]["measured"]
    assert measured == pytest.approx(np.mean(held["first_token"] - held["sent"]))
    assert abs(errors_of(run)["ttft_mean"]) < 0.08 and abs(errors_of(run)["tpot_mean"]) < 0.08
    if not words:  # `plan` fits the same costs by itself.
        invocation = invocation_of("plan", [f"trace={recorder.path}"])
        settled = require_costs(*chosen_trace(invocation))
        assert (settled.origin, settled.costs) == ("recording", load_costs(run))
        assert settled.costs.per_token == pytest.approx(TRUE.per_token, rel=0.1)
