"""`results/` against the commands and the page that go with it."""

import json

import pytest
from support import ROOT, read_csv

from wakman.scripts.hydra_bridge.composition import compose_request
from wakman.scripts.hydra_bridge.grammar import Request
from wakman.scripts.main import main
from wakman.scripts.research.results import EXPERIMENTS
from wakman.scripts.research.results_page import render

RESULTS = ROOT / "results"


def test_the_page_is_what_the_runs_give():
    assert render(RESULTS)["README.md"] == (RESULTS / "README.md").read_text()


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_composes_and_made_its_folder(name):
    invocation, swept, _ = compose_request(Request("compare", {"experiment": name}))
    record = json.loads((RESULTS / name / "run.json").read_text())
    assert record["finished"] and record["command"] == f"wakman compare experiment={name}"
    assert ("jobs" in record) == bool(swept)
    rows = read_csv(RESULTS / name / "results.csv")
    assert {row["agent"] for row in rows} == set(invocation.settings.agents)


@pytest.mark.parametrize("agent", ["lru", "arc", "return_time", "auto"])
def test_a_stored_row_comes_out_again(agent, tmp_path):
    settings = [
        "workload=30-30-40",
        f"agents=[{agent}]",
        "seeds=[3]",
        "workers=1",
        "report=false",
    ]
    assert main(["compare", *settings, f"out={tmp_path}"]) == 0
    row = read_csv(tmp_path / "results.csv")[0]
    stored = read_csv(RESULTS / "deployment" / "results.csv")
    # A later release may have added columns since the results were stored.
    assert {column: row[column] for column in stored[0]} in stored


def test_warm_up_leaves_the_first_requests_out(tmp_path):
    settings = ["workload=small", "agents=[lru]", "arms=[lru]", "seeds=[0]", "report=false"]
    for share in (0, 0.5):
        assert main(["compare", *settings, f"warm_up={share}", f"out={tmp_path / str(share)}"]) == 0
    whole, later = (read_csv(tmp_path / share / "results.csv")[0] for share in ("0", "0.5"))
    assert 0.4 < int(later["prompt_tokens"]) / int(whole["prompt_tokens"]) < 0.8
    assert 0 < int(later["hit_tokens"]) < int(whole["hit_tokens"])
