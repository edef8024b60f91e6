import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support import EXAMPLE_POLICY, WAKMAN, hits, invocation_of, read_csv

from wakman.scripts.main import main
from wakman.traffic import Workload, generate

QUICK = [
    "workload=small",
    "cache.tokens=2048",
    "agents=[lru]",
    "seeds=[0]",
    "workers=1",
    "report=false",
]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_trace(path, *lengths):
    rows = [
        {"timestamp": 1000 * index, "input_length": 16 * blocks + 1, "output_length": 1}
        | {"hash_ids": list(range(blocks + 1))}
        for index, blocks in enumerate(lengths)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_compare_prints_and_stores_what_the_agents_get(capsys):
    workload = ["workload.mixes=[0-0-100,50-50-0]", "workload.seconds=300", "block_size=128"]
    agents = [
        "agents=[lru,wakman,ppo,infinite]",
        "seeds=[3,4]",
        "cache.tokens=200000",
        "arms=paper",
    ]
    assert main(["compare", *workload, *agents, "timing=serial", "workers=1", "out=run"]) == 0
    rows = read_csv(Path("run/results.csv"))
    assert len(rows) == 2 * 4 * 2
    for row in rows:
        trace = generate(Workload(seconds=300, block_size=128), int(row["seed"]), row["workload"])
        assert int(row["hit_tokens"]) == hits(row["agent"], trace, 200_000).sum()
        assert float(row["hit_rate"]) == int(row["hit_tokens"]) / trace.prompt_tokens.sum()
    assert {row["agent"] for row in read_csv(Path("run/arms.csv"))} == {"lru", "s3fifo_drain"}
    printed, page = capsys.readouterr().out, Path("run/report.html").read_text()
    for words in ("0-0-100", "50-50-0", "mean regret", "worst regret"):
        assert words in printed and words in page
    record = json.loads(Path("run/run.json").read_text())
    assert (record["format"], record["format_version"], record["seeds"]) == (
        "wakman-run",
        1,
        [3, 4],
    )


def test_workers_run_a_users_policy_and_change_no_result():
    arguments = [
        *QUICK,
        f"extensions=[{EXAMPLE_POLICY}]",
        "agents=[fewest_uses,lru]",
        "seeds=[0,1]",
    ]
    subprocess.run([WAKMAN, "compare", *arguments, "workers=2", "out=two"], check=True)
    assert main(["compare", *arguments, "out=one"]) == 0
    assert read_csv(Path("one/results.csv")) == read_csv(Path("two/results.csv"))


def test_a_request_too_large_is_reported(capsys):
    write_trace("my trace, [1]=${x}.jsonl", 4, 100, 4)
    assert main(["compare", "trace=my trace, [1]=${x}.jsonl", *QUICK[2:], "cache.tokens=160"]) == 0
    assert "1 of 3 requests were too large" in capsys.readouterr().out
    (row,) = read_csv(next(Path("runs").glob("*/results.csv")))
    assert [row[name] for name in ("rejected", "prompt_tokens", "hit_tokens")] == [
        "1",
        "1731",
        "64",
    ]


def test_a_run_replaces_another_only_when_asked(capsys):
    assert [main(["compare", *QUICK]) for _ in range(2)] == [0, 0]
    first, _ = sorted(Path("runs").iterdir())
    again = ["compare", *QUICK, "seeds=[9]", f"out={first}"]
    assert main(again) == 2
    assert "overwrite=true" in capsys.readouterr().err
    assert read_csv(first / "results.csv")[0]["seed"] == "0"
    assert main([*again, "overwrite=true"]) == 0
    assert read_csv(first / "results.csv")[0]["seed"] == "9"


def test_a_workload_comes_from_a_mix_a_file_or_a_config_folder():
    Path("mine/workload").mkdir(parents=True)
    Path("mine/workload/busy.yaml").write_text("rate: 9\nmulti:\n  gap: {median: 5}\n")
    for arguments in (
        ["workload=busy", "--config-dir", "mine"],
        ["workload=mine/workload/busy.yaml"],
    ):
        workload = invocation_of("compare", [*arguments, "workload.seconds=7"]).settings.workload
        assert (workload.rate, workload.seconds) == (9, 7)
        assert (workload.multi.gap.median, workload.multi.gap.sigma) == (5, 0.5)
    assert invocation_of("compare", ["workload=70-0-30"]).settings.workload.mixes == ["70-0-30"]
    assert invocation_of("compare", []).settings.workload == Workload()


def test_an_experiment_or_a_set_of_arms_comes_from_a_file_or_a_config_folder():
    for group in ("arms", "experiment"):
        Path("mine", group).mkdir(parents=True)
    Path("mine/arms/pair.yaml").write_text("policies: [lru, {policy: slru, protected_share: 0.5}]")
    Path("mine/experiment/idea.yaml").write_text(
        "# @package _global_\ndefaults: [{override /cache: paper}]\narms: classic\nseeds: [7]"
    )
    for arms, experiment in (
        ("pair", "idea"),
        ("mine/arms/pair.yaml", "mine/experiment/idea.yaml"),
    ):
        folder = ["--config-dir", "mine"]
        settings = invocation_of("compare", [f"experiment={experiment}", *folder]).settings
        assert (len(settings.arms), settings.seeds, settings.cache.dense) == (4, [7], True)
        settings = invocation_of(
            "compare", [f"arms={arms}", f"experiment={experiment}", *folder]
        ).settings
        assert settings.arms == ["lru", {"policy": "slru", "protected_share": 0.5}]


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("train agent=ppo workload=small", "stable_baselines3", "rl"),
        ("compare engine=vllm", "vllm", "vllm"),
        ("serve --weightless", "vllm", "vllm"),
        ("compare wandb=offline", "wandb", "wandb"),
        ("compare -m hydra/launcher=submitit_local", "submitit", "slurm"),
        ("compare -m hydra/sweeper=optuna", "optuna", "optuna"),
        ("convert log=log model=m out=trace", "transformers", "convert"),
        ("analyze trace=log.parquet", "pyarrow", "parquet"),
    ],
)
def test_a_missing_extra_gets_its_install_line(
    command, module, extra, monkeypatch, capsys, own_environment
):
    Path("log").write_text("{}")
    Path("log.parquet").write_text("PAR1")
    monkeypatch.setitem(sys.modules, module, None)
    assert main(command.split()) == 2
    assert capsys.readouterr().err.endswith(f"; run: pip install 'wakman[{extra}]'\n")


def test_paths_in_an_experiment_mean_what_they_would_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("o'brien/experiment").mkdir(parents=True)
    Path("o'brien/experiment/mine.yaml").write_text("# @package _global_\nout: ~/x\ntrace: ~/log")
    words = ["--config-dir", "o'brien", "experiment=mine"]
    settings = invocation_of("compare", words).settings
    assert (settings.out, settings.trace) == (f"{tmp_path}/x", f"{tmp_path}/log")
    assert invocation_of("compare", [*words, "workload=small"]).settings.trace is None


def test_help_imports_no_library():
    code = "import sys; from wakman.scripts.main import VERBS, main; main(['--help']);"
    code += "[main([verb, '--help']) for verb in VERBS];"
    code += "assert not {'numpy', 'numba', 'hydra', 'yaml'} & set(sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "wakman serve MODEL [OPTION" in printed


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("compair", "unknown verb 'compair'; choose from: .*compare"),
        ("compare agent=lru", "unknown key 'agent'; choose from: .*agents"),
        ("compare cache.size=1", "unknown key 'cache.size'; choose from: cache.tokens"),
        ("compare cache.tokens.x=1", "no keys within"),
        ("compare agents=[lru,mru]", "unknown agent 'mru'; choose from: lru, .*ppo"),
        ("compare agents=[gone.safetensors]", "no selector file at gone.safetensors"),
        ("compare agents=[]", "agents must list one or more"),
        ("compare agents=[lru", "cannot parse agents="),
        ("compare arms=every", "unknown arms 'every'; choose from: all, classic, paper"),
        ("compare arms=[lru,belady]", "unknown policy 'belady'"),
        ("compare arms=[{policy:arc,size:1}]", "cannot build arc"),
        ("compare arms=[lru,arc] agents=[ppo]", "shipped for arms=paper"),
        ("compare workload=paper21", "unknown workload 'paper21'; choose from: .*paper20"),
        ("compare workload=70-20-30", "adding up to 100"),
        ("compare workload=gone.yaml", "cannot read gone.yaml"),
        ("compare workload=typo.yaml", "unknown key 'workload.rat'; choose from: .*rate"),
        ("compare workload=broken.py.yaml", "must hold keys"),
        ("compare workload.rate=-1", "workload.rate must be above 0"),
        ("compare workload.multi.gap.median=soon", "needs numbers"),
        ("compare timing=fast", "unknown timing 'fast'; choose from: batched, paced, serial"),
        ("compare engine=sglang", "unknown engine 'sglang'; choose from: server, sim, vllm"),
        ("compare engine.model=some/model", "need engine=vllm"),
        ("compare replies=lost", "unknown replies 'lost'; choose from: intact, rewritten"),
        ("compare cache.tokens=3", r"cache.tokens must be from 16 \(one block\)"),
        ("compare cache.tokens=lots", "cache.tokens: .*'lots'"),
        ("compare cache.tokens=99999999999999", "cache.tokens must be from"),
        ("compare block_size=0", "block_size must be above 0"),
        ("compare seeds=[-1]", "seed must be 0 or more"),
        ("compare seeds=[a]", "seeds.*'a'"),
        ("compare trace=gone.jsonl", "cannot read gone.jsonl"),
        ("compare trace=typo.yaml", "line 1: expected one JSON object"),
        ("compare trace=typo.yaml workload=drift", "either trace or workload"),
        ("compare experiment=trace-agents workload.rate=2", "either trace or workload"),
        ("compare extensions=[broken.py]", "broken.py, line 1: NameError"),
        ("compare extensions=[broken.py.yaml]", "must end in .py"),
        ("compare agents=[belady] cache=paper", "belady cannot tell"),
        ("compare trace=~nobody-at-all/log", "cannot read ~nobody-at-all/log"),
        ("compare out=typo.yaml", "cannot make a folder"),
        ("compare lru", "expected KEY=VALUE"),
        ("compare --fast", "unknown option '--fast'"),
        ("train agent=sac", "unknown agent 'sac'; choose from: cma, dqn, linucb, ppo"),
        ("compare experiment=papr", "unknown experiment 'papr'; choose from: .*paper"),
        ("compare parameters.acr.size=1", "unknown name in parameters 'acr'"),
        ("compare parameters.auto.margn=1", "cannot build auto: .*'margn'"),
        ("compare parameters.auto=1", "name a parameter too"),
        ("compare workload.parameters.size=1", "do not suit paper20"),
        ("compare wandb=on", "unknown wandb 'on'; choose from: disabled, offline, online"),
        ("compare hydra/launcher=joblib", "needs --multirun"),
        ("compare -m hydra/launcher=ray", "unknown hydra/launcher 'ray'; choose from: .*joblib"),
        ("compare -m hydra.launcher.n_job=2", "n_job"),
        ("compare -m agents=[lru],[mru]", "unknown agent 'mru'"),
        ("compare -m cache.tokens=interval(1,2)", "cannot sweep"),
        ("compare cache.tokens=16,32", "needs --multirun"),
        ("compare hydra/sweeper=optuna", "needs --multirun"),
        ("train -m hydra/sweeper=optuna seed=0,1 judge_seeds=[]", "needs a judged run"),
        ("compare -m seeds=range(0,9999)", "2,000 jobs at most"),
        ("train -m seed=1,1", "each once"),
        ("train -m agent=ppo,linucb agent.gamma=0.5", "unknown key 'agent.gamma'"),
        ("bench --multirun", "works with compare and train"),
        ("bench cache=paper", "needs cache=full"),
        ("report", "runs=DIR"),
        ("report runs=.", "holds no results"),
        ("check", "name a Python file"),
        ("train agent.speed=1", "unknown key 'agent.speed'; choose from: .*agent.gamma"),
        ("train steps=0", "steps must be above 0"),
        ("train hold_out=1", "hold_out must be a share"),
        ("analyze", "trace=PATH"),
        ("convert", "log=PATH"),
        ("train agent=linucb init=./gone", "no folder from `wakman train`"),
        ("export", "run=DIR"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(command, words, capsys):
    Path("typo.yaml").write_text("rat: 2\n")
    Path("broken.py.yaml").write_text("oops\n")
    Path("broken.py").write_text("oops\n")
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert re.fullmatch(f"wakman: .*{words}.*\n", message), message
    assert not Path("runs").exists()


def test_the_installed_command_fails_with_no_traceback():
    result = subprocess.run([WAKMAN, "compare", "agents=[mru]"], capture_output=True, text=True)
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("words", [["train", "--cfg"], ["compare", *QUICK[:-1], "out=run"]])
def test_a_closed_pipe_is_silent_and_costs_no_file(words):
    reader, writer = os.pipe()
    os.close(reader)
    is_run = "out=run" in words  # Its progress bar meets the closed pipe too.
    errors = writer if is_run else subprocess.PIPE
    result = subprocess.run([WAKMAN, *words], stdout=writer, stderr=errors)
    os.close(writer)
    assert (result.returncode, result.stderr or b"") == (0, b"")
    assert Path("run/report.html").exists() == is_run


@pytest.mark.parametrize(
    "verb",
    [
        *("analyze", "plan", "convert", "fetch", "calibrate"),
        *("compare", "train", "export", "report", "bench"),
    ],
)
def test_every_key_in_the_help_exists(verb, capsys):
    assert main([verb, "--help"]) == 0
    keys = re.findall(r"^([\w.]+)=", capsys.readouterr().out, re.MULTILINE)
    assert main([verb, "--cfg"]) == 0
    config = OmegaConf.create(capsys.readouterr().out)
    keys = [key.removesuffix(".N.K") for key in keys if key not in ("experiment", "KEY")]
    assert keys and all(OmegaConf.select(config, key, default=...) is not ... for key in keys)
