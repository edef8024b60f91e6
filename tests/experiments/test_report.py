import csv
import io
import json
import shutil

import numpy as np
import pytest
from support import read_csv

from wakman.display.rows import rows_csv
from wakman.errors import WakmanError
from wakman.experiments.report import tables
from wakman.experiments.report.page import Report
from wakman.experiments.report.study import read_study
from wakman.experiments.report.summary import Summary
from wakman.experiments.report.verdict import verdict_on
from wakman.experiments.runs.tables import Result, read_table
from wakman.scripts.main import main

SMALL = ["cache.tokens=2048", "workers=1"]
SECTIONS = ["ranking", "workloads", "triangle", "timeline", "kinds", "pools", "curves", "drivers"]


def result(workload, agent, seed, percent):
    prompt_tokens = 100 * (seed + 1)
    return Result(workload, agent, seed, 1024, prompt_tokens, percent * (seed + 1), 0, 1, 0)


def summary_of(percents, agents, arms):
    rows = [
        result(workload, agent, seed, percent).row()
        for workload, by_agent in percents.items()
        for agent, by_seed in by_agent.items()
        for seed, percent in enumerate(by_seed)
    ]
    return Summary(*([row for row in rows if row["agent"] in names] for names in (agents, arms)))


def test_regret_is_taken_from_the_best_arms_mean_on_each_workload():
    percents = {
        "chat": {"lru": [10, 40], "arc": [30, 10], "mine": [20, 22]},
        "agents": {"lru": [50, 50], "arc": [60, 62], "mine": [62, 62]},
    }
    summary = summary_of(percents, ["mine", "lru"], ["lru", "arc"])
    assert summary.regrets("mine").mean(1) == pytest.approx([4, -1])
    assert [row[:2] + row[4:5] for row in tables.ranking(summary).cells()] == [
        ["mine", "41.50", "4.00"],
        ["lru", "37.50", "11.00"],
    ]
    assert summary.answer().startswith(
        "Over 2 workloads, no agent is clearly best. The first, mine, has a hit rate of 41.5%: "
        "it is not clearly apart from lru"
    )


def test_a_winner_must_be_clear_of_every_rival_and_not_just_of_the_second():
    steady = {"mine": [30, 31, 32], "arc": [29, 30, 31], "lru": [10, 11, 12]}
    assert summary_of({"chat": steady}, list(steady), ["lru"]).answer() == (
        "On chat, mine has the highest hit rate, 31.0%: "
        "it is 20.00 ± 0.00 points above lru and 1.00 ± 0.00 points above arc."
    )
    answer = summary_of(
        {"chat": steady | {"wild": [10, 27, 44]}}, [*steady, "wild"], ["lru"]
    ).answer()
    assert "no agent is clearly best" in answer and "not clearly apart from wild (+4.00 ±" in answer


def trained(gains_by_training_seed, auto=(40, 50, 45)):
    """Return a summary in which each training seed of `ppo` has these gains on `auto`."""
    rows = [result("chat", "auto", seed, percent).row() for seed, percent in enumerate(auto)]
    rows += [
        result("chat", "ppo", seed, auto[seed] + gain).row() | {"trained": number}
        for number, gains in enumerate(gains_by_training_seed)
        for seed, gain in enumerate(gains)
    ]
    return Summary(rows, rows[: len(auto)])


def test_a_learners_interval_includes_its_training_seeds():
    # The gains vary by 1 over the traffic and by 2 over training. t is 4.303 for three trials.
    summary = trained([[0, 1, 2], [2, 3, 4], [4, 5, 6]])
    assert summary.gain("ppo") == pytest.approx((3, 4.303 * np.sqrt((1 + 4) / 3)), abs=1e-3)
    assert summary.regret("ppo") == pytest.approx((-3, summary.gain("ppo").margin))
    assert summary.gain("ppo", "ppo") == (0, 0)
    assert trained([[2, 3, 4]]).gain("ppo") == pytest.approx((3, 4.303 / np.sqrt(3)), abs=1e-3)


@pytest.mark.parametrize(
    ("gains", "is_better", "words"),
    [
        ([[2, 3, 4]], True, "ppo is 3.00 ± 2.48 points above auto. That is a clear gain"),
        ([[1, 3, 5]], False, "not clearly apart from auto (+3.00 ± 4.97). Keep auto"),
        ([[-2, -3, -4]], False, "3.00 ± 2.48 points below auto. Keep auto"),
        ([[0, 0, 0]], False, "Keep auto"),
        ([[1, 1, 1], [5, 5, 5]], False, "Keep auto"),
        ([[9]], False, "9.00 points above auto. A single run is no evidence"),
    ],
)
def test_a_learner_is_better_only_where_its_lead_on_auto_is_clear(gains, is_better, words):
    verdict = verdict_on(trained(gains), "ppo", "auto")
    assert verdict.is_better == is_better and words in verdict.text


def test_the_intervals_cover_a_known_difference_at_their_stated_rate():
    rng, covered, margins = np.random.default_rng(0), 0, []
    for _ in range(1000):
        # A seed moves both agents by far more than their difference, as traffic does.
        lru = 40 + rng.normal(0, 5, (3, 5))
        mine = lru + 2 + rng.normal(0, 0.5, 5) + rng.normal(0, 0.5, (3, 5))
        percents = {index: {"lru": lru[index], "mine": mine[index]} for index in range(3)}
        gain = summary_of(percents, ["mine"], ["lru"]).gain("mine")
        covered += abs(gain.mean - 2) <= gain.margin
        margins.append(gain.margin)
    assert 930 <= covered <= 970 and np.mean(margins) < 1


def test_with_one_seed_there_is_no_interval_and_a_bound_never_wins():
    percents = {"chat": {"lru": [10], "arc": [13], "belady": [30]}}
    summary = summary_of(percents, ["lru", "arc", "belady"], ["lru"])
    assert summary.answer() == (
        "On chat, a single run cannot show which agent is best. "
        "In it, arc has a hit rate of 13.0%: it is 3.00 points above lru."
    )
    assert "there is no interval" in " ".join(summary.notes())
    assert "±" not in tables.ranking(summary).text()


def test_traffic_that_an_agent_missed_is_left_out_and_named():
    percents = {"chat": {"lru": [1, 2], "arc": [3]}, "agents": {"lru": [5, 6]}}
    summary = summary_of(percents, ["lru", "arc"], ["lru"])
    assert (summary.workloads, summary.seeds) == (["chat"], [0])
    assert "agents, seed 1" in summary.notes()[-1]
    with pytest.raises(WakmanError, match="report on these runs apart"):
        summary_of({"chat": {"lru": [1]}, "agents": {"arc": [1]}}, ["lru", "arc"], ["lru"])


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "'quoted"])
def test_names_stay_text_in_the_csv_and_are_read_back(name, tmp_path):
    text = rows_csv([result(name, 'a,"b"', 0, 5).row()])
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["workload"], row["agent"], row["hit_rate"]) == (f"'{name}", 'a,"b"', "0.05")
    (tmp_path / "file").write_text(text)
    assert read_table(tmp_path / "file") == [result(name, 'a,"b"', 0, 5).row()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    traffic = ["workload=small", "workload.mixes=[100-0-0,0-100-0,30-30-40]", "seeds=[0,1]"]
    agents = ["arms=classic", "agents=[lru,arc,auto,ppo]"]
    assert main(["compare", *traffic, *agents, *SMALL, f"out={folder}"]) == 0
    return folder


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_opens_offline_with_the_answer_and_every_figure(run, open_page, width):
    page = open_page(run / "report.html", width)
    assert page.locator("body").inner_text().startswith("Over 3 workloads, ")
    assert page.locator("h2[id]").evaluate_all("all => all.map(each => each.id)") == SECTIONS
    assert page.locator("img").count() == len(SECTIONS)
    assert {path.stem for path in (run / "figures").iterdir()} == set(SECTIONS)


def test_the_details_add_up_to_the_results(run):
    def hits(table):
        rows = [row for row in read_csv(run / f"{table}.csv") if row["seed"] == "0"]
        return sum(int(row["hit_tokens"]) for row in rows if row["agent"] == "ppo")

    assert hits("kinds") == hits("timeline") == hits("results") > 0
    kinds = {(row["workload"], row["kind"]) for row in read_csv(run / "kinds.csv")}
    assert {kind for workload, kind in kinds if workload == "0-100-0"} == {"multi-turn"}
    rates = [
        float(row["hit_rate"]) for row in read_csv(run / "results.csv") if row["agent"] == "arc"
    ]
    (row,) = (row for row in read_csv(run / "tables" / "ranking.csv") if row["agent"] == "arc")
    assert float(row["hit rate"]) == pytest.approx(100 * np.mean(rates), abs=1e-4)
    assert f"{float(row['gain on lru ±']):.2f}" in (run / "tables" / "ranking.md").read_text()


def test_runs_of_one_command_are_kept_apart(run, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(run, tmp_path / name)
    workloads = Report(read_study(tmp_path)).summary.workloads
    assert len(workloads) == 6 and workloads[-1] == "30-30-40 run=second"


def test_a_learner_that_was_trained_here_is_not_the_shipped_one(run, tmp_path):
    shutil.copytree(run, tmp_path / "shipped")
    path = shutil.copytree(run, tmp_path / "trained") / "run.json"
    record = json.loads(path.read_text())
    command = record["command"] + " workers=1"
    path.write_text(json.dumps(record | {"learner": "ppo", "seed": 0, "command": command}))
    report = Report(read_study(tmp_path))
    assert {"ppo", "ppo (trained here)"} <= set(report.summary.agents)


def test_a_report_on_a_plain_folder_spares_the_users_files(run, tmp_path, capsys):
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "report.html").write_text("mine")
    assert main(["report", f"runs={tmp_path}"]) == 2
    assert "already holds report.html" in capsys.readouterr().err
    shutil.copy(run / "report.html", tmp_path)
    assert main(["report", f"runs={tmp_path}"]) == 0


def test_a_workloads_name_stays_text(tmp_path, open_page):
    names = [r"<script>alert(1)</script>|$\bad{$", "=1+1"]
    for index, name in enumerate(names):
        workload = {"name": name, "mixes": [], "seconds": 120, "length_scale": 0.02}
        (tmp_path / f"{index}.yaml").write_text(json.dumps(workload))
        settings = [
            f"workload={tmp_path / f'{index}.yaml'}",
            "agents=[lru]",
            "arms=[lru]",
            "seeds=[0]",
        ]
        assert (
            main(["compare", *settings, *SMALL, "report=false", f"out={tmp_path}/all/{index}"]) == 0
        )
    assert main(["report", f"runs={tmp_path / 'all'}", f"out={tmp_path / 'out'}"]) == 0
    page = open_page(tmp_path / "out" / "report.html", 360)
    assert page.locator("details tbody th").all_text_contents()[:2] == names
    assert "there is no interval" in page.locator("body").inner_text()
    stored = [row["workload"] for row in read_csv(tmp_path / "out" / "tables" / "workloads.csv")]
    assert stored == [names[0], "'=1+1"]
    assert r"\<script\>alert(1)\</script\>\|" in (tmp_path / "out/tables/workloads.md").read_text()


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("run.json", '"format_version": 1', '"format_version": 2', "upgrade wakman"),
        ("run.json", "{", "", "is damaged"),
        ("run.json", '"finished": true', '"finished": false', "1 did not finish"),
        ("results.csv", "hit_tokens", "hits", "no column named hit_tokens"),
        ("results.csv", ",2048,", ",lots,", "line 2: cache_tokens must be a number"),
        ("arms.csv", ",2048,", ",", "line 2: its cells do not match"),
    ],
)
def test_a_damaged_run_is_refused_with_its_cause(run, name, old, new, cause, tmp_path, capsys):
    path = shutil.copytree(run, tmp_path / "copy") / name
    path.write_text(path.read_text().replace(old, new, 1))
    assert main(["report", f"runs={path.parent}"]) == 2
    assert cause in capsys.readouterr().err
