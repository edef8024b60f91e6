"""Fitting costs to a table of benchmarks."""

import numpy as np
import pytest
from calibration_data import TRUE, UNKNOWN, about, assert_recovered, benchmarks, save, table_rows
from support import preset

from wakman import api
from wakman.advisor.calibrate.benchmark_tables import Setting
from wakman.advisor.calibrate.closed_loop import run_benchmarks
from wakman.advisor.calibrate.hold_out import BenchmarkSplit
from wakman.traffic.costs import Costs, load_costs


def test_a_lone_users_benchmark_takes_what_the_formula_says():
    (ttft,), (tpot,) = run_benchmarks([Setting(1000, 100, 1)], UNKNOWN, TRUE)
    assert ttft == pytest.approx(0.004 + 1000 * 2e-4 + 1000**2 / 2 * 2e-8, rel=0.01)
    assert tpot == pytest.approx(0.004 + 0.006 + 1050 * 2e-7, rel=0.01)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron3", "deepseek-v4"])
def test_an_ample_pool_is_ample_in_a_models_layout(name):
    settings = [Setting(128, 128, 1), Setting(32, 32, 64), Setting(1000, 100, 1)]
    planned = run_benchmarks(settings, UNKNOWN._replace(layout=preset(name)), TRUE)
    assert planned.ttft == pytest.approx(run_benchmarks(settings, UNKNOWN, TRUE).ttft, rel=0.05)


def test_a_table_gives_back_the_costs_of_the_chosen_setup_despite_an_outlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [*table_rows(tp=4, costs=TRUE.scaled(0.5)), *table_rows()]
    rows.append(rows[-3] | {"mean_tpot_ms": 5000})
    run = api.calibrate(save(rows, "table.csv"), setup="small-tp2", experts=False)
    assert_recovered(load_costs(run), 0.15)
    assert about(run)["source"] == "table.csv, small-1b-tp2"
    assert about(run)["error"]["tpot_median"] < 0.02 and not about(run)["fitted_cache_tokens"]


def test_a_table_holds_out_every_row_of_a_setting():
    rows = [*benchmarks()[:8]] * 2
    first = BenchmarkSplit(rows, UNKNOWN, 0.5).calibrate(experts=True)
    assert first.fit.costs.experts and len(first.settings) == 8 and len(set(first.settings)) == 4
    changed = [
        row._replace(ttft=9, tpot=1) if row.setting in first.settings else row for row in rows
    ]
    second = BenchmarkSplit(changed, UNKNOWN, 0.5).calibrate(experts=True)
    assert second.fit == first.fit and np.array_equal(second.predicted, first.predicted)


def test_a_table_shows_a_pool_that_ran_out():
    fit = BenchmarkSplit(benchmarks(pool=25_000), UNKNOWN, 0.5).calibrate(experts=False).fit
    assert fit.cache_tokens == pytest.approx(25_000, rel=0.2)


def test_a_table_shows_a_mixture_of_experts():
    costs = Costs(0.001, 0.003, 3e-5, 5e-10, 5e-9, experts=0.03, expert_share=0.08)
    found = BenchmarkSplit(benchmarks(costs), UNKNOWN, 0.5).calibrate().fit.costs
    for tokens in (1, 4, 16, 4096):
        assert found.floor(tokens) == pytest.approx(costs.floor(tokens), rel=0.1)
