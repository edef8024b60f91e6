"""The contract with vLLM: it holds, it is whole, and each feature depends on its own part."""

import ast
import json
from contextlib import closing
from pkgutil import resolve_name

import pytest
from plugged import BLOCK, command, logged, plugged, prompt, serve
from support import ROOT

from wakman.errors import WakmanError
from wakman.rig.in_process import InProcessVllm, prepare_environment
from wakman.scripts.main import main
from wakman.vllm import internals, protocols
from wakman.vllm.contract import differences
from wakman.vllm.internals import ADMISSION, CONTRACT, CPU_TIER, EVICTION

pytestmark = pytest.mark.vllm

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
    for folder in ("wakman/vllm", "wakman/rig", "envs")
    for path in (ROOT / folder).glob("*.py")
}
NAMES = {
    f"vllm.{owner}".rstrip(".?") + f".{name}"
    for owners in CONTRACT.values()
    for owner, entries in owners.items()
    for entry in entries.split()
    for name in entry.partition("(")[0].split("|")
}


@pytest.fixture(autouse=True)
def loaded():
    prepare_environment(weightless=True)


@pytest.mark.no_engine
@pytest.mark.parametrize("feature", CONTRACT)
def test_this_vllm_has_every_name_that_we_rely_on(feature):
    assert differences(feature) == []


@pytest.mark.no_engine
def test_the_contract_has_all_that_we_import_from_vllm():
    imported = {
        f"{node.module}.{alias.name}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    unlisted = {
        name for name in imported if not any(f"{each}.".startswith(f"{name}.") for each in NAMES)
    }
    # That module needs CUDA's libraries, or the stand-ins of the planner's own process.
    assert unlisted == {"vllm.platforms.cuda.CudaPlatformBase"}


@pytest.mark.no_engine
def test_the_contract_has_every_member_of_a_protocol():
    members = {
        name
        for kind in vars(protocols).values()
        if getattr(kind, "__module__", "") == protocols.__name__
        for name in (*vars(kind), *kind.__annotations__)
        if not name.startswith("_")
    }
    assert len(members) > 30 and members <= {name.rpartition(".")[2] for name in NAMES}


@pytest.mark.no_engine
def test_one_module_alone_uses_vllms_private_names_and_lists_each():
    def private_names(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                yield node.attr
            elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
                yield str(node.value)

    others = {"_asdict", "_fields", "_make", "_replace"}  # Python's, then torch's, then ours.
    others |= {"_C", "_cpu", "_stable_libtorch", "_", "_Front", "_total"}
    found = {
        path: {name for name in private_names(tree) if name[0] == "_" and name[:2] != "__"} - others
        for path, tree in TREES.items()
        if "vllm" in path or "rig" in path
    }
    ours = found.pop("wakman/vllm/internals.py")
    assert ours and ours <= {name.rpartition(".")[2] for name in NAMES}
    stray = {name for names in found.values() for name in names if not name.startswith("_WAKMAN")}
    assert stray == set()


@pytest.mark.no_engine
@pytest.mark.parametrize(
    ("owner", "entry", "difference"),
    [
        ("v1.core.block_pool.BlockPool", "free_list", "has no BlockPool.free_list"),
        ("v1.core.block_pool.BlockPool", "touch(group)", "has BlockPool.touch(blocks), which"),
        ("v1.core.block_pool.BlockPool", "touch(blocks,why=)", "has BlockPool.touch(blocks), "),
        ("v1.core.block_pool", "a|b", "has no vllm.v1.core.block_pool.a or b"),
        ("v1.core.pool.BlockPool", "touch", "cannot import vllm.v1.core.pool.BlockPool"),
        ("v1.core.block_pool.BlockPool?", "free_list", "has no BlockPool.free_list"),
    ],
)
def test_what_differs_is_named(owner, entry, difference, monkeypatch):
    monkeypatch.setitem(CONTRACT, EVICTION, {owner: entry, "v1.core.gone.Part?": "method"})
    (found,) = differences(EVICTION)
    assert found.startswith(difference)


@pytest.mark.no_engine
def test_doctor_names_what_differs_and_fails_only_where_the_server_would(
    monkeypatch, capsys, own_environment
):
    monkeypatch.delattr(resolve_name(SCHEDULER), internals.NEXT_WAITING_QUEUE)
    assert main(["doctor", "--weightless", "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["differences"] == {ADMISSION: ["has no Scheduler._next_waiting_queue"]}
    assert verdict["mode"] == "managing" and "_next_waiting" in verdict["findings"]["internals"]
    assert main(["doctor", "--weightless", "--arms", "serving"]) == 2
    assert "_next_waiting_queue; wakman needs that for admission" in capsys.readouterr().err


def test_a_release_of_any_number_has_the_features_whose_names_it_has(monkeypatch):
    transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"cpu_bytes_to_use": 2**20}
    options = {"scheduler_cls": "wakman.vllm.Scheduler", "kv_transfer_config": transfer}
    options["additional_config"] = {"wakman": {"arms": "serving"}}
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with logged() as lines, closing(InProcessVllm(None, 32, BLOCK, options)) as vllm:
        status = command(vllm.scheduler.wakman)
        assert status["admission"] and vllm.scheduler.wakman.tier
    assert len(lines) == 1 and lines[0].endswith("and this is 0.99.0.")

    monkeypatch.setitem(CONTRACT[CPU_TIER], "v1.kv_offload.base.ReqContext", "renamed")
    with logged() as lines, closing(InProcessVllm(None, 32, BLOCK, options)) as vllm:
        plugin = vllm.scheduler.wakman
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        assert (plugin.mode, plugin.tier) == ("managing", None)
        assert any("has no ReqContext.renamed" in line for line in lines)
        plugin.close()
        monkeypatch.setitem(CONTRACT[ADMISSION], "v1.request.Request", "renamed")
        with pytest.raises(WakmanError, match=r"no Request\.renamed; wakman needs that for admis"):
            plugged(vllm, arms="serving").__enter__()
