"""Imports run one way, and each name and file has one job."""

import ast
from graphlib import TopologicalSorter

import pytest
from support import ROOT

from wakman.scripts.dispatch import VERBS

LAYERS = (
    *("", "jit", "cache", "traffic", "models", "predictor", "admission", "policies"),
    *("simulator", "selection"),
    *("control", "vllm", "rig", "display", "engines", "envs", "experiments", "agents"),
    *("conf", "inputs", "advisor", "verbs", "scripts", "api"),
)
"""A folder may import those before it. The first stands for the files at the top of `wakman/`."""


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    name = ".".join(parts if parts[0] == "wakman" else ("wakman", *parts))
    return name.removesuffix(".__init__")


TREES = {
    module_of(path): ast.parse(path.read_bytes())
    for folder in ("wakman", "envs", "agents", "conf", "scripts")
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(module):
    """Yield every module that it imports, inside functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in inner)


def layer_of(module):
    folder = [*module.split("."), ""][1]
    is_file = (ROOT / "wakman" / f"{folder}.py").exists()
    return LAYERS.index("" if is_file else folder)


def test_no_import_runs_upward():
    upward = [
        (module, other)
        for module in TREES
        for other in imports_of(module)
        if other in TREES and layer_of(other) > layer_of(module)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports_of(module)) & TREES.keys() for module in TREES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


@pytest.mark.parametrize(
    ("libraries", "owners"),
    [
        ({"hydra", "omegaconf"}, ("wakman.scripts.hydra_bridge",)),
        ({"vllm"}, ("wakman.vllm", "wakman.rig", "wakman.scripts")),
    ],
)
def test_a_large_library_stays_behind_its_own_folders(libraries, owners):
    users = [m for m in TREES if libraries & {name.partition(".")[0] for name in imports_of(m)}]
    assert users and [module for module in users if not module.startswith(owners)] == []


def test_a_verbs_file_holds_just_that_verb():
    verbs = set(VERBS.values())
    assert verbs <= TREES.keys()
    assert [module for module in TREES if verbs.intersection(imports_of(module))] == []
