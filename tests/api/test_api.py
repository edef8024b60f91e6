"""`wakman.api`. The manual's examples of it run in test_docs.py."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, read_csv, tangled_trace

from wakman import WakmanError, api
from wakman.policies import Arm
from wakman.scripts.main import main
from wakman.selection import Auto
from wakman.traffic import Workload, generate, read_trace

SAMPLES = ROOT / "tests" / "samples"
SMALL = {"workload": "small", "seeds": [0], "workers": 1, "report": False}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_keywords_give_what_the_command_line_does():
    arms = [Arm("lru"), Arm("slru", {"protected_share": 0.5})]
    run = api.compare(
        agents=("lru", "auto"),
        arms=arms,
        cache={"tokens": np.int64(2048)},
        parameters={"auto": {"margin": 1e-5}},
        **SMALL,
    )
    words = "agents=[lru,auto] arms=[lru,{policy:slru,protected_share:0.5}] cache.tokens=2048"
    words += " parameters.auto.margin=0.00001 workload=small seeds=[0] workers=1 report=false"
    assert main(["compare", *words.split(), "out=typed"]) == 0
    assert run.path.parent == Path("runs")
    assert run.record["fingerprint"] == api.Run("typed").record["fingerprint"]
    assert run.table() == api.Run("typed").table() and len(run.table("arms")) == 2


@pytest.mark.parametrize("name", ["a b,c=[d]", "it's ${oc.env:HOME}", "back\\slash", "ünï"])
def test_a_path_stays_text(name):
    selector = Path(shutil.copy(SAMPLES / "selector-v1.safetensors", f"{name}.safetensors"))
    run = api.compare(agents=[selector], arms=["lru"], out=Path(name), **SMALL)
    assert [row["agent"] for row in read_csv(Path(name, "results.csv"))] == [str(selector)]
    assert run.path == Path(name)


def test_a_sweep_has_a_job_for_each_value():
    run = api.compare(
        agents=["lru"], arms=["lru"], sweep={"cache": {"tokens": [2048, 4096]}}, **SMALL
    )
    assert [row["cache_tokens"] for row in run.table()] == [2048, 4096]
    assert api.report(run).name == "report.html"


def test_an_analysis_has_its_advice_and_its_cases():
    run = api.analyze(SAMPLES / "recording-v1.rec", workers=1)
    assert run.record["recommended"] in {row["agent"] for row in run.table("analysis")}
    assert {row["replies"] for row in run.table("analysis")} == {"recorded"}


def test_replay_gives_the_hits_of_a_comparison():
    workload = {"workload": "70-0-30", "workload.seconds": 300}
    run = api.compare(agents=["arc", "auto"], cache={"tokens": 65536}, **SMALL | workload)
    trace = generate(Workload(seconds=300), 0, "70-0-30")
    hits = [api.replay(trace, agent, 65536).sum() for agent in (Arm("arc"), Auto())]
    assert hits == [row["hit_tokens"] for row in run.table()]


def test_a_policy_that_a_script_registers_can_be_compared_with_many_workers():
    code = (ROOT / "docs" / "examples" / "fewest_uses.py").read_text()
    code += "from wakman import api\n"
    code += "api.compare(workload='small', agents=['fewest_uses'], arms=['lru'], seeds=[0],"
    code += " workers=2, report=False, out='run')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert api.Run("run").table()[0]["hit_tokens"] > 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: api.compare(agent="lru"), "unknown key 'agent'"),
        (lambda: api.compare(agents=[object()]), "must be a number, text"),
        (lambda: api.train(sweep={"seed": 3}), "a list of values"),
        (lambda: api.Run("gone"), "cannot read gone/run.json"),
        (lambda: api.Run(SAMPLES / "runs-v1" / "bench").table(), "choose from: bench"),
        (lambda: api.replay("trace.jsonl"), "must be a Trace"),
        (lambda: api.replay(tangled_trace(0), "mru"), "unknown agent 'mru'"),
        (lambda: api.replay(tangled_trace(0), cache_tokens="768"), "must be a whole number"),
        (lambda: api.replay(tangled_trace(0), layout="full"), "must be a Layout"),
        (lambda: api.compare(agents=[Arm("slru", {"protected_share": 0.5})]), "agents"),
        (lambda: read_trace("log", blocksize=4), "unknown option 'blocksize'"),
        (lambda: api.check("gone.py", vllm=False), "no Python file"),
        (lambda: api.convert("log.jsonl"), "model=NAME"),
    ],
)
def test_bad_input_raises_with_its_cause(call, words):
    with pytest.raises(WakmanError, match=words):
        call()
    assert not Path("runs").exists()
