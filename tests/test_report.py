import csv
import io

import pytest

from wakman.report.page import render_page
from wakman.report.results import Result, results_csv
from wakman.report.summary import Summary


def result(workload, agent, seed, percent):
    return Result(workload, agent, seed, 1024, 100, percent, switches=0, requests=1, rejected=0)


def test_regret_is_taken_from_the_best_arms_mean_on_each_workload():
    percents = {
        "chat": {"lru": [10, 40], "arc": [30, 10], "mine": [20, 22]},
        "agents": {"lru": [50, 50], "arc": [60, 62], "mine": [62, 62]},
    }
    results = [
        result(workload, agent, seed, percent)
        for workload, agents in percents.items()
        for agent, by_seed in agents.items()
        for seed, percent in enumerate(by_seed)
    ]
    summary = Summary(results, ["mine", "lru"], ["lru", "arc"])
    assert summary.regrets.tolist() == [pytest.approx([4, 0]), pytest.approx([-1, 11])]
    assert summary.total_rows()[:3] == [
        ["mean", "41.50", "37.50"],
        ["mean regret", "1.50", "5.50"],
        ["worst regret", "4.00", "11.00"],
    ]


def test_names_stay_text_in_the_page():
    name = r"<script>$\bad{$</script>"
    page = render_page(Summary([result(name, name, 0, 5)], [name], [name]), {"Command": name})
    assert "<script" not in page and page.count("&lt;script&gt;") == 4


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "'quoted"])
def test_names_stay_text_in_the_csv(name):
    (row,) = csv.DictReader(io.StringIO(results_csv([result(name, 'a,"b"', 0, 5)])))
    assert (row["workload"], row["agent"], row["hit_rate"]) == (f"'{name}", 'a,"b"', "0.05")
