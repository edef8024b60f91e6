"""Modelled seconds of prefill: in the tables, the reports, an analysis and a server."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from logs import lines, save
from support import ROOT, read_csv

from wakman.cache.events import ADMIT, FINISH
from wakman.cache.size import Shape
from wakman.control.controller import OperatorCommand
from wakman.control.live import LiveControl
from wakman.control.prefill_account import PrefillAccount
from wakman.control.samples import Sample, Visit
from wakman.control.settings import Settings, given_settings, parse_settings
from wakman.rig.in_process import WEIGHTLESS_COSTS
from wakman.scripts.inputs.vllm_command import read_arguments
from wakman.scripts.main import main
from wakman.selection import Auto
from wakman.traffic.costs import REFERENCE, costs_json
from wakman.traffic.prefill import modelled_prefill
from wakman.vllm.metrics import render

ROUND = REFERENCE._replace(per_token=1e-3, per_pair=1e-7)
COLUMNS = ["prefill_seconds", "prefill_seconds_saved"]
HEADER = "modelled prefill saved, s"
TRACE = ["trace=log", "block_size=1000", "time_unit=s", "replies=rewritten", "workers=1"]
COMPARE = ["compare", *TRACE, "agents=[lru,arc]", "arms=[lru,arc]"]
BATCHED = ["timing=batched", "timing.costs=round.json"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_log(tmp_path, monkeypatch):
    """The second prompt, of 30,000 tokens, hits the 10,000 of the first."""
    monkeypatch.chdir(tmp_path)
    save(Path("round.json"), costs_json(ROUND))
    save_log(range(10), range(30))


def save_log(*prompts):
    rows = [
        {"timestamp": 100 * place, "input_length": 1000 * len(ids), "output_length": 1}
        | {"hash_ids": list(ids)}
        for place, ids in enumerate(prompts)
    ]
    save(Path("log"), lines(rows))


def seconds_in(row):
    return [float(row[column]) for column in COLUMNS]


def test_late_tokens_cost_more():
    def prefill(prompts, hits):
        return modelled_prefill(ROUND, np.array(prompts), np.array(hits))

    assert prefill([20_000], [10_000]) == pytest.approx((10 + 15, 10 + 5))
    assert prefill([10_000, 10_000], [0, 10_000]) == pytest.approx((15, 15))
    assert prefill([10**8] * 2000, [0] * 2000) == pytest.approx((2e8 + 1e12, 0))


@pytest.mark.parametrize(
    ("words", "costs", "spent", "saved"),
    [
        (["timing=paced"], "reference", 0.875 + 2.2, 0.875),
        (["timing=serial", "warm_up=0.5"], "reference", 1.6 + 0.6, 0.8 + 0.075),
        (BATCHED, "round.json", 15 + 60, 15),
    ],
    ids=["paced", "serial", "batched"],
)
def test_a_comparison_stores_and_shows_the_seconds(words, costs, spent, saved, capsys):
    assert main([*COMPARE, *words, "out=run"]) == 0
    row = read_csv(Path("run/results.csv"))[0]
    assert list(row)[-6 if "turns" in row else -2 :][:2] == COLUMNS
    assert seconds_in(row) == pytest.approx([spent, saved])
    printed, page = capsys.readouterr().out, Path("run/report.html").read_text()
    rate = 100 * float(row["hit_rate"])
    assert re.search(rf"{rate:.2f} +{saved:.2f}", printed) and "modelled" in printed
    assert f"<td>{rate:.2f}</td><td>{saved:.2f}</td>" in page and HEADER in page
    assert all(f"modelled, with the costs {costs}." in text for text in (printed, page))


@pytest.mark.parametrize(
    ("words", "costs", "spent", "saved"),
    [(["timing.costs=reference"], "reference", 3.075, 0.875), (BATCHED, "round.json", 75, 15)],
    ids=["paced", "batched"],
)
def test_an_analysis_stores_and_shows_the_seconds(words, costs, spent, saved, capsys):
    assert main(["analyze", *TRACE, "cache.tokens=524288", *words, "out=run"]) == 0
    assert seconds_in(read_csv(Path("run/analysis.csv"))[-1]) == pytest.approx([spent, saved])
    printed = " ".join(capsys.readouterr().out.split())
    sentence = f"Of {spent + saved:g} s of modelled prefill, LRU saves {saved} s and auto {saved} s"
    for text in (printed, Path("run/report.html").read_text()):
        assert f"{sentence}, with the costs {costs}." in text and HEADER in text
    assert f"lru 25.0% {saved} " in printed


def test_an_older_run_is_reported_with_no_word_of_the_seconds(capsys):
    shutil.copytree(ROOT / "tests" / "samples" / "runs-v1" / "compare", "old")
    assert main(["report", "runs=old"]) == 0
    assert "modelled" not in capsys.readouterr().out + Path("old/report.html").read_text()


def test_a_server_sets_its_seconds_against_those_of_lru():
    live = LiveControl(
        Shape(100, 1000), OperatorCommand(Auto(["lru"])), 0, 0, PrefillAccount("round.json")
    )
    # LRU hits 10,000 tokens of the second prompt. The third skips the cache, and is not compared.
    for number, (blocks, hits) in enumerate([(10, 0), (30, 20_000), (30, 0)]):
        tokens, visit = 1000 * blocks, Visit(number, number, number, hits, may_hit=number < 2)
        samples = [
            Sample((number, kind, number, tokens, 0, tokens, told, 0), np.arange(blocks), visit, 0)
            for kind, told in [(ADMIT, hits), (FINISH, 0)]
        ]
        live.digest(samples, number)
    status = json.loads(json.dumps(live.report()))
    assert status["modelled"]["costs"] == "round.json"
    text = render([{"engine": 0, **status}]).decode()
    found = re.findall(r'^wakman_modelled_(\w+){engine="0"} (.*)', text, re.M)
    assert {name: float(value) for name, value in found} == pytest.approx(
        {
            "prefill_seconds_total": 15 + 35,
            "prefill_seconds_saved_total": 40,
            "lru_prefill_seconds_saved_total": 15,
            "prefill_seconds_saved_over_lru": 25,
        }
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("h1000", "or the path of a costs.json"),
        ("log", "log is no costs file"),
        (".", "costs.json is no file"),
        ("pipe", "pipe is no file"),
        ("x" * 300, "x" * 100),
    ],
    ids=["unknown", "another file", "an empty folder", "a pipe", "too long"],
)
def test_no_other_costs_stand_in_for_those_that_cannot_be_read(source, cause):
    os.mkfifo("pipe")
    account = PrefillAccount(source)
    account.count(np.array([20_000]), np.array([10_000]), np.array([0]))
    assert account.problem.startswith("WAKMAN_COSTS cannot be used: ") and cause in account.problem
    assert account.report() is None


def test_a_server_that_was_given_no_costs_reports_no_seconds():
    live = LiveControl(
        Shape(100, 1000), OperatorCommand(Auto(["lru"])), 0, 0, PrefillAccount(Settings.costs)
    )
    assert not re.search(
        r"^wakman_modelled", render([{"engine": 0, **live.report()}]).decode(), re.M
    )


@pytest.mark.usefixtures("own_environment")
def test_only_the_option_of_a_weightless_server_slows_its_steps():
    def costs_and_pace(*words):
        read_arguments(words)
        return parse_settings(given_settings({})).costs, WEIGHTLESS_COSTS in os.environ

    os.environ["WAKMAN_COSTS"] = "h1000"
    assert costs_and_pace("--weightless") == ("h1000", False)
    assert costs_and_pace("model", "--costs", "h2000") == ("h2000", False)
    assert costs_and_pace("--weightless", "--costs", "round.json") == ("round.json", True)
