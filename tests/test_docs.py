"""Runs the commands and examples in the README and the manual, on less traffic."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch
from urllib.request import Request, urlopen

import pytest
from calibration_data import log_rows, save
from served import API_KEY, WEIGHTLESS_OPTIONS, served
from small_model import NAME, small_model
from support import ROOT

from wakman.rig.ask import plan_served
from wakman.rig.in_process import NO_TELEMETRY, WEIGHTLESS_MODEL
from wakman.scripts.main import main
from wakman.scripts.verbs import doctor
from wakman.traffic import serving_suite

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROGRAMS = ("wakman", "make", "vllm", "curl", "export", "echo", "kill")

VERBS_WITH_VLLM = ("check", "convert", "doctor", "serve", "warm")
SPLIT_PAGES = ("README", "costs", "simulation", "traces")
"""On these pages no other command depends on those that need vLLM, so the two sets run apart."""

LESS_TRAFFIC = ["workload.seconds=30", "workload.length_scale=0.02"]
OWN_TRAFFIC = ("workload", "trace=", "experiment=")
SHORTER = {
    "compare": ["seeds=[0]"],
    "train": ["steps=2", "judge_seeds=[0]"],
    "bench": ["repeats=1"],
}
STAND_INS = {
    "trace=FILE": "trace=conversation.jsonl",
    "hydra/launcher=submitit_slurm": "hydra/launcher=submitit_local",
    "hydra.launcher.partition=cpu": "hydra.launcher.nodes=1",
    "seed=range(0,10)": "seed=range(0,1)",
    "seed=0,1,2": "seed=0",
    "load.users=8,16,24": "load.users=8",
    "parameters.fewest_uses.most_uses=2,4,8": "parameters.fewest_uses.most_uses=2",
    "agent=linucb,ppo": "agent=linucb",
    "cases=[overload,aisimulate,duration]": "cases=[duration]",  # test_bench.py runs them all.
    "400": "8",
    "80": "2",
    "2": "1",  # The small model's nine heads cannot be split between two GPUs.
}


def planned_once(model, options, plans={}):  # noqa: B006
    """vLLM takes long to plan a model, and several commands ask it the same."""
    if (key := (model, *options)) not in plans:
        plans[key] = plan_served(model, options)
    return plans[key]


def blocks_of(page):
    """Each one's language and text."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", PAGES[page].read_text(), re.M | re.S)
    return [(language, re.sub(f"(?m)^{indent}", "", text)) for indent, language, text in found]


def commands_of(page):
    scripts = [text.replace("\\\n", "") for language, text in blocks_of(page) if not language]
    lines = [line for text in scripts if text.startswith(PROGRAMS) for line in text.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def needs_vllm(words):
    is_served = words[0] in ("vllm", "curl", "export") or "&" in words
    return is_served or {"engine=vllm", "engine=server"} & set(words) or words[1] in VERBS_WITH_VLLM


def runs():
    """Yield each page's commands, less the slow ones that another page runs already."""
    pages = {page: commands_of(page) for page in sorted(PAGES)}
    for page in ("architecture", "serving"):
        pages[page] = [words for words in pages[page] if words not in pages["README"]]
    monitoring = pages.pop("monitoring")
    pages["simulation"] += [words for words in monitoring if words not in pages["simulation"]]
    for page in SPLIT_PAGES:
        pages[f"{page}.vllm"] = [words for words in pages[page] if needs_vllm(words)]
        pages[page] = [words for words in pages[page] if not needs_vllm(words)]
    for name, commands in pages.items():
        marks = [pytest.mark.vllm] if any(map(needs_vllm, commands)) else []
        if commands:
            yield pytest.param(name.removesuffix(".vllm"), commands, id=name, marks=marks)


def name_of_file(text):
    """A block that begins with a comment such as `# idea.yaml` is a file that commands name."""
    found = re.match(r"# (\w+\.(?:py|yaml))\n", text)
    return found and found[1]


def example_of(page):
    texts = [text for language, text in blocks_of(page) if language == "python"]
    return "".join(text for text in texts if not name_of_file(text))


def lay_out_what_the_pages_name(page):
    rows = [
        {
            "timestamp": 1000 * n,
            "input_length": 1100,
            "output_length": 4,
            "hash_ids": [0, n % 7 + 1],
        }
        for n in range(40)
    ]
    Path("conversation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    turns = [row | {"session_id": str(n % 7), "delay": 30_000} for n, row in enumerate(rows)]
    Path("sessions.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, turns)).encode()))
    Path("logs").mkdir()
    shutil.copy("conversation.jsonl", "logs")
    table = [
        "timestamp,input_length,output_length,hash_ids",
        '0,1100,4,"[0,1]"',
        '9000,1100,4,"[0,2]"',
    ]
    Path("log.csv.gz").write_bytes(gzip.compress("\n".join(table).encode()))
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
    shape |= {"intermediate_size": 14336, "vocab_size": 128256}
    Path("config.json").write_text(json.dumps(shape | {"model_type": "llama"}))
    Path("docs").symlink_to(ROOT / "docs")
    if page == "costs":
        save(log_rows(count=40, gap=1.0), "latencies.csv")
    if page == "planning":
        shutil.copy(ROOT / "tests" / "samples" / "recording-v1.rec", "traffic.rec")
    for language, text in blocks_of(page):
        if name := name_of_file(text):
            Path(name).write_text(text)
        if language == "json" and "messages" in text:
            Path("requests.jsonl").write_text(text)


class Shell:
    def __init__(self, stack, monkeypatch, capsys):
        self.stack, self.monkeypatch, self.capsys, self.server = stack, monkeypatch, capsys, None

    def run(self, words):
        words = [os.path.expandvars(STAND_INS.get(word, word)) for word in words]
        words = [re.sub(f"^MODEL$|{NAME}", lambda _: small_model(), word) for word in words]
        if self.server:
            words = [word.replace("http://127.0.0.1:8000", self.server.url) for word in words]
        getattr(self, words[0])(*words[1:])

    def export(self, assignment):
        self.monkeypatch.setenv(*assignment.split("="))

    def echo(self, text, _, path):
        Path(path).write_text(text)

    def kill(self, _):
        self.stack.close()

    def make(self, *words):
        """Those of the recipe's lines that call wakman. The others install, lint and test."""
        command = ["make", "--dry-run", "--no-print-directory", "-C", ROOT, "ARGS=", *words]
        for line in subprocess.check_output(command, text=True).splitlines():
            if line.startswith(".venv/bin/wakman "):
                self.wakman(*shlex.split(line)[1:])

    def wakman(self, verb, *words):
        if "&" in words:
            token = {"WAKMAN_ADMIN_TOKEN": os.environ["WAKMAN_ADMIN_TOKEN"]}
            self.server = self.stack.enter_context(served("wakman", words[:-1], Path(), **token))
            self.monkeypatch.setenv("VLLM_API_KEY", API_KEY)
        elif verb in ("serve", "doctor"):  # The doctor reads what `serve` does, and loads no model.
            self.monkeypatch.setattr(doctor, "plan_served", planned_once)
            with patch.dict(os.environ), patch.object(sys, "argv", ["wakman"]):
                assert main(["doctor", *words]) == 0
            expected = "and observed" if "--settings-file" in words else "managed by wakman"
            assert expected in self.capsys.readouterr().out
        elif verb == "warm":  # test_vllm_start.py runs it, in a process of its own.
            assert not words
        elif verb == "fetch":  # No test may reach a real host, so this only checks the keys.
            assert main([verb, *words, "--cfg"]) == 0
        else:
            assert main([verb, *self.shortened(verb, words)]) == 0

    @staticmethod
    def shortened(verb, words):
        is_generated = verb in SHORTER and not any(word.startswith("trace=") for word in words)
        some_cases = ["cases=[lru]"] * (verb == "bench")  # Unless the command names its own.
        if "experiment=admission" in words:
            words = [*words, "load.users=4", "load.seconds=1800"]
        if {"agent=scorer", "init=learned"} & set(words):
            few = ["steps=4", "agent.population=4", "agent.episodes=1", "judge_seeds=[]"]
            return [*words, *few, "workers=1"]
        if {"workload=serving", "arms=serving"} & set(words):  # Those scenarios have no keys.
            one_each = ["agent.envs=1", "judge_seeds=[]"] * (verb == "train")
            return [*words, *SHORTER[verb], *one_each, "workers=1"]
        if verb == "plan":
            return [*words, "tiers=[2]", "workers=1"]
        if verb in ("compare", "train") and "--multirun" not in words:
            words = [*words, "workers=1"]  # Starting more would take longer than the work.
        if verb == "compare" and not any(word.startswith(OWN_TRAFFIC) for word in words):
            words = [*words, "workload.mixes=[70-0-30,30-30-40,0-70-30]"]
        return [*some_cases, *words, *SHORTER.get(verb, []), *LESS_TRAFFIC * is_generated]

    def vllm(self, verb, model, *flags):
        if verb == "bench":
            command = [Path(sys.executable).with_name("vllm"), verb, model, *flags]
            command += [
                "--base-url",
                self.server.url,
                "--header",
                f"Authorization=Bearer {API_KEY}",
            ]
            said = subprocess.check_output(command, env=os.environ | NO_TELEMETRY, text=True)
            assert re.search(r"Successful requests: +8 ", said)
            return
        options = [WEIGHTLESS_MODEL, *WEIGHTLESS_OPTIONS, *flags]
        with served("vllm", options, Path(), WAKMAN_CPU_PLATFORM="1") as server:
            server.complete([1] * 40)
            assert verb == "serve" and server.metrics()["wakman_mode"]["0", "managing"] == 1

    def curl(self, *words):
        """Send the request that curl would, so that the tests need no curl."""
        parser = ArgumentParser("curl")
        parser.add_argument("url")
        parser.add_argument("-H", dest="headers", action="append", default=[])
        parser.add_argument("-X", dest="method")
        parser.add_argument("-d", dest="body", type=str.encode)
        parser.add_argument("-N", dest="streams", action="store_true")
        asked = parser.parse_args(words)
        headers = dict(header.split(": ", 1) for header in asked.headers)
        headers["Authorization"] = f"Bearer {API_KEY}"  # The tests' server also wants an API key.
        with urlopen(Request(asked.url, asked.body, headers, method=asked.method)) as reply:
            if asked.streams:
                assert reply.read().endswith(b"data: [DONE]\n\n")
                return
            status = json.load(reply)
        body = json.loads(asked.body or "{}")
        assert status["pinned"] == ("policy" in body)
        assert all(status["settings"][key]["value"] == value for key, value in body.items())


@pytest.mark.parametrize(("page", "commands"), list(runs()))
def test_each_command_runs(page, commands, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wakman.traffic.serving.serving_suite", lambda: serving_suite()[:1])
    lay_out_what_the_pages_name(page)
    with ExitStack() as stack:
        shell = Shell(stack, monkeypatch, capsys)
        for words in commands:
            shell.run(words)


@pytest.mark.parametrize("page", list(filter(example_of, PAGES)))
def test_each_example_runs(page, tmp_path):
    code = example_of(page)
    assert not re.search(r"\bfetch\b", code), "no test may reach a real host"
    subprocess.run([sys.executable, "-c", code.replace("10_000", "10")], cwd=tmp_path, check=True)


def test_the_examples_import_public_names_alone():
    texts = [path.read_text() for path in (*PAGES.values(), *ROOT.glob("docs/examples/*.py"))]
    imports = re.findall(r"^from (wakman[\w.]*) import (.*)", "".join(texts), re.M)
    assert imports
    for module, names in imports:
        assert set(names.split(", ")) <= {*import_module(module).__all__, "api"}


@pytest.mark.parametrize(
    "page",
    [*PAGES.values(), ROOT / "CHANGELOG.md", ROOT / "results" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
