"""What a release has offered stays: its names, keys, flags and routes, and its files."""

import dataclasses
import inspect
import re
import shutil
from functools import reduce
from importlib import import_module

import pytest
from support import COMPILED, ROOT, invocation_of, read_csv

from wakman import api
from wakman.cache.events import EVENT
from wakman.cache.pool import Pool
from wakman.control import settings
from wakman.envs import PolicySwitchEnv
from wakman.experiments.evaluation import Bound
from wakman.names import ARM_SETS
from wakman.policies import Arm
from wakman.policies.registry import POLICIES
from wakman.scripts import dispatch
from wakman.selection import Auto, Monitor, load_selector
from wakman.selection.registry import SELECTORS
from wakman.traffic import Workload
from wakman.vllm import metrics, routes

SAMPLES = ROOT / "tests" / "samples"
MANUAL = (ROOT / "docs" / "python.md").read_text()
MODULES = ["wakman", *re.findall(r"^\| `(wakman\.\w+)` \|", MANUAL, re.M)]
MADE_BY_US = dict(re.findall(r"^\| `([A-Z]\w+)` \| (.*)", MANUAL, re.M))
FIELDS_ONLY = ("Costs", "CpuTier", "Fleet", "Load", "Timing", "Trace", "Turns", "Workload")


def parameters_of(name, function):
    """A line for each, so that one can be added at the end without a change to any other line."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f"at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        yield f"{name}({each.name}): {where}{', optional' * (each.default is not each.empty)}"


def python_names():
    for module in map(import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if short in MADE_BY_US:
                yield from (f"{name}.{each}" for each in re.findall(r"`(\S+)`", MADE_BY_US[short]))
            elif module.__name__ == "wakman.vllm" or short == "WakmanError" or not callable(value):
                yield name
            else:
                yield from parameters_of(name, value)
                if inspect.isclass(value):
                    yield from members_of(name, value, short in FIELDS_ONLY)
    yield from (f"wakman.api.Run.{name}" for name in vars(api.Run(SAMPLES / "runs-v1" / "bench")))


def members_of(name, kind, fields_only):
    yield from (f"{name}.{field}" for field in inspect.get_annotations(kind))
    for member, method in vars(kind).items():
        if member.startswith("_") or (fields_only and member != "offsets"):
            continue
        if inspect.isfunction(method):
            yield from parameters_of(f"{name}.{member}", method)
        else:
            yield f"{name}.{member}"


def keys_of(values, outer=""):
    for key, value in values.items():
        is_group = isinstance(value, dict) and value
        yield from keys_of(value, f"{outer}{key}.") if is_group else [f"{outer}{key}"]


def command_line():
    for verb in dispatch.VERBS:
        flags = re.findall(r"^(--[\w-]+)", dispatch.help_of(verb), re.M)
        yield from (f"wakman {verb} {flag}".strip() for flag in ["", *flags])
    learners = [["agent=" + name] for name in ("linucb", "thompson", "ppo", "dqn")]
    for verb in set(dispatch.VERBS) - set(dispatch.PLAIN_VERBS):
        for words in learners if verb == "train" else [[]]:
            for key in keys_of(invocation_of(verb, words).values):
                yield f"key {key}" if key.startswith("workload.") else f"wakman {verb} {key}="
    for path in ROOT.glob("conf/*/*.yaml"):
        yield from [f"choice {path.parent.name}={path.stem}"] * (not path.stem.startswith("_"))


def the_rest():
    for name in COMPILED:
        yield from parameters_of(f"policy {name}", POLICIES[name])
    yield from (
        f"agent {name}" for name in (*SELECTORS, "oracle", *(bound.value for bound in Bound))
    )
    yield from (f"arms {name}: {' '.join(policies)}" for name, policies in ARM_SETS.items())
    yield from (f"event {name}" for name in EVENT.names)
    env = PolicySwitchEnv()
    yield from (f"info {name}" for name in env.reset(seed=0)[1])
    yield from (f"feature {name}" for name in env.feature_names)
    env = PolicySwitchEnv(Workload(seconds=30), "serving", timing="batched")
    yield from (f"info {name}" for name in env.reset(seed=0)[1])
    yield from (f"feature {name}" for name in env.feature_names)
    fields = dataclasses.fields(settings.Settings)
    yield from (f"variable {settings.variable_of(field.name)}" for field in fields)
    yield from (
        f"variable {settings.ADMIN_TOKEN_VARIABLE}",
        f"variable {settings.RECORD_KEY_VARIABLE}",
    )
    yield f"route {routes.PATH} with {routes.TOKEN_HEADER}"
    yield from re.findall(r"^# TYPE (.*)", metrics.render([]).decode(), re.M)


def surface():
    return {*python_names(), *command_line(), *the_rest()}


def test_every_promised_name_is_still_there():
    promised = set((SAMPLES / "surface.txt").read_text().splitlines())
    assert sorted(promised - surface()) == []


def test_every_public_name_is_promised_and_documented():
    promised = set((SAMPLES / "surface.txt").read_text().splitlines())
    assert sorted({*python_names(), *command_line()} - promised) == []
    names = [name for module in MODULES for name in import_module(module).__all__]
    assert [name for name in names if f"`{name}`" not in MANUAL] == []


def test_the_objects_that_we_make_have_their_public_members():
    made = {
        "BlockTable": Pool(4, 16, Arm("lru")).table,
        "Monitor": Monitor(Auto().arms, 4096, 16),
        "LearnedSelector": load_selector(SAMPLES / "selector-v1.safetensors"),
    }
    assert set(made) == set(MADE_BY_US)
    for name, members in MADE_BY_US.items():
        for member in re.findall(r"`(\S+)`", members):
            reduce(getattr, member.split("."), made[name])


@pytest.mark.parametrize("folder", ["sweep", "sweep/seed=0", "compare", "analyze", "bench"])
def test_a_run_folder_of_version_1_opens_whole(folder):
    run = api.Run(SAMPLES / "runs-v1" / folder)
    assert run.record["format_version"] == 1 and run.tables
    for name in run.tables:
        stored = read_csv(run.path / f"{name}.csv")
        read = [
            {key: "" if cell is None else str(cell) for key, cell in row.items()}
            for row in run.table(name)
        ]
        assert read == stored


def test_runs_of_version_1_can_be_reported_exported_and_trained_on(tmp_path):
    runs = shutil.copytree(SAMPLES / "runs-v1", tmp_path / "runs")
    for folder in ("sweep", "compare"):
        assert "linucb" in api.report(runs / folder).read_text()
    trained = runs / "sweep" / "seed=0"
    assert load_selector(api.export(trained)).provenance["steps"] == 40
    settings = {"workload": "small", "arms": "paper", "steps": 10, "judge_seeds": []}
    continued = api.train(agent="linucb", init=trained, out=tmp_path / "more", **settings)
    assert load_selector(api.export(continued)).provenance["continues"]["steps"] == 40
