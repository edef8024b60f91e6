"""`wakman.api`. The manual's examples of it run in test_docs.py."""

import inspect
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, invocation_of, read_csv, tangled_trace

from wakman import WakmanError, api
from wakman.admission_config import AdmissionConfig
from wakman.api.requests import request_of
from wakman.envs import Costs, CpuTier, Fleet, Group, Layout, Load, Slo, Timing, plan_layout
from wakman.policies import Arm
from wakman.scripts.hydra_bridge.composition import compose_request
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


def composed(verb, **keywords):
    """Return the settings, once the run's own command has given the same."""
    invocation = compose_request(request_of(verb, keywords)).invocation
    again = invocation_of(verb, shlex.split(shlex.join(invocation.arguments)))
    assert (again.settings, again.fingerprint) == (invocation.settings, invocation.fingerprint)
    return invocation.settings


def test_our_own_objects_arrive_whole_even_over_an_experiment():
    costs = Costs(0.01, 0.02, 1e-5, 1e-9, 1e-8)
    objects = {"workload": Workload("drift", seconds=60, mixes=["0-0-100"]), "load": Load(users=3)}
    objects |= {"slo": Slo(2), "fleet": Fleet(2, "sticky")}
    settings = composed(
        "compare",
        experiment="trace-tier",
        timing=Timing("batched", costs=costs, max_num_seqs=4),
        tier=CpuTier(4096, Arm("slru", {"protected_share": 0.5})),
        agents=[Arm("slru", {"protected_share": 0.5})],
        **objects,
    )
    assert {name: getattr(settings, name) for name in objects} == objects
    assert settings.timing == Timing("batched", costs=costs._asdict(), max_num_seqs=4)
    assert settings.agents == [settings.cache.tier().policy.name] == ["slru(protected_share=0.5)"]


@pytest.mark.parametrize(
    "layout", [Layout(1, 2, 64), plan_layout([Group("state", 16), Group("full", 16)])]
)
def test_a_layout_stands_for_keys_of_the_cache(layout):
    cache = composed("compare", layout=layout, cache={"tokens": 64}).cache
    assert (cache.layout(), cache.tokens) == (layout, 64)


def test_a_group_is_chosen_by_its_name_or_its_object_and_changed_by_a_dotted_key():
    settings = composed("train", workload=Workload("serving"), **{"agent.epochs": 2})
    assert settings.timing.batched and (settings.agent.epochs, settings.steps) == (2, 98_304)
    cache = composed("compare", cache="paper", **{"cache.tokens": 100_000}).cache
    assert (cache.dense, cache.tokens) == (True, 100_000)


def test_a_trace_is_compared_as_it_is_and_told_from_another():
    trace, keywords = tangled_trace(0), {"agents": ["lru"], "arms": ["lru"], "report": False}
    runs = [
        api.compare(trace=each, cache={"tokens": 768}, workers=1, **keywords)
        for each in (trace, replace(trace, arrival=trace.arrival * 2))
    ]
    assert runs[0].table()[0]["hit_tokens"] == api.replay(trace, "lru", 768).sum()
    assert runs[0].record["fingerprint"] != runs[1].record["fingerprint"]


@pytest.mark.parametrize("verb", [api.compare, api.train, api.plan])
def test_a_verbs_signature_has_each_setting_of_the_gate_with_its_default(verb):
    parameters = inspect.signature(verb).parameters
    assert all(parameters[each.name].default == each.default for each in fields(AdmissionConfig))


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
        (lambda: api.compare(load=Slo()), "load must be a Load"),
        (lambda: api.compare(workload=Workload("agnets")), "unknown workload"),
        (lambda: api.compare(trace=tangled_trace(0), block_size=4), "not to a Trace"),
        (lambda: api.compare(trace=tangled_trace(0), sweep={"warm_up": [0]}), "must be a path"),
        (lambda: read_trace("log", blocksize=4), "unknown option 'blocksize'"),
        (lambda: api.check("gone.py", vllm=False), "no Python file"),
        (lambda: api.convert("log.jsonl"), "model=NAME"),
    ],
)
def test_bad_input_raises_with_its_cause(call, words):
    with pytest.raises(WakmanError, match=words):
        call()
    assert not Path("runs").exists()
