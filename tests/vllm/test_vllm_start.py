"""What happens before a server is ready: the platform, the variables, warming, and the image."""

import os
import shlex
import subprocess
import sys

import pytest
import yaml
from dockerfile_parse import DockerfileParser
from kubernetes_validate import validate
from support import ROOT

from wakman.control.live_settings import LiveSettings
from wakman.control.registry import Registry
from wakman.control.settings import given_settings, parse_settings, stray_variables
from wakman.rig.serve_options import parse_serve_options
from wakman.scripts.dispatch import VERBS
from wakman.scripts.main import main
from wakman.vllm import platforms
from wakman.vllm.entry_points import add_routes, cpu_platform
from wakman.vllm.internals import TESTED_RELEASES

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("own_environment")]

DEPLOY = ROOT / "docs" / "deploy"

AFTER_WARMING = """
from contextlib import closing
from plugged import command, crowd, plugged
from wakman.jit.disk_cache import _CheckedCache
from wakman.rig.in_process import InProcessVllm, tier_options
from wakman.scripts.main import main

assert main(["warm"]) == 0
late, load = [], _CheckedCache.load_overload
_CheckedCache.load_overload = lambda self, *more: late.append(self._py_func) or load(self, *more)
with closing(InProcessVllm(None, 40, 16, tier_options(150, 16))) as vllm:
    for arms in ("all", "serving"):
        with plugged(vllm, arms=arms, record="r", predictor="p", mode="observe") as plugin:
            for change in ({"mode": "manage"}, {"selector": "wakman"}, {"policy": "lru"}):
                crowd(vllm, 40, lambda _: None, resets=False)
                command(plugin, **change)
                plugin._clock.now += 700
                plugin.worker.catch_up()
            assert plugin.mode == "managing"
assert not late, late
"""


@pytest.fixture
def other_platform(tmp_path, monkeypatch):
    """Install a plugin that finds a device, as that of another accelerator would."""
    (tmp_path / "other.py").write_text("def find():\n    return 'other.Platform'\n")
    (about := tmp_path / "other-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: other\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[vllm.platform_plugins]\nother = other:find\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def without_ours():
    return {n: v for n, v in os.environ.items() if not n.startswith(("VLLM_", "WAKMAN_"))}


def test_after_warm_a_server_needs_no_other_code_even_beside_another_platform(other_platform):
    paths = {"PYTHONPATH": f"{ROOT / 'tests/helpers'}{os.pathsep}{other_platform}"}
    program = [sys.executable, "-c", AFTER_WARMING]
    subprocess.run(program, env=without_ours() | paths, cwd=other_platform, check=True)


def test_compiled_code_is_read_from_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "own.py").write_text("from wakman.jit import kernel\n@kernel\ndef f(): return 7")
    use = "import own; own.f(); print(len(own.f.stats.cache_hits))"
    # Permissions would not stop root, so the probe by which numba tests a folder fails instead.
    deny = "import tempfile; tempfile.TemporaryFile = lambda **_: open('/', 'w'); "
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "compiled")}
    hits = [
        subprocess.check_output([sys.executable, "-c", code], env=variables, cwd=tmp_path)
        for code in (use, deny + use)
    ]
    assert hits == [b"0\n", b"1\n"]


def test_our_cpu_gives_way_to_another_plugins_device(request, monkeypatch):
    monkeypatch.setenv("WAKMAN_CPU_PLATFORM", "auto")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert platforms.is_on_cpu() and cpu_platform()
    request.getfixturevalue("other_platform")
    assert cpu_platform() is None
    monkeypatch.setenv("VLLM_PLUGINS", "wakman,wakman_cpu")
    assert cpu_platform()


@pytest.mark.parametrize("sign", ["nvidia0", "NVIDIA_VISIBLE_DEVICES"])
def test_a_machine_whose_gpu_is_broken_is_not_served_from_the_cpu(
    sign, tmp_path, monkeypatch, capsys
):
    monkeypatch.delenv("WAKMAN_CPU_PLATFORM", raising=False)
    monkeypatch.setattr(platforms, "_DEVICES", tmp_path)
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all" if sign.isupper() else "void")
    (tmp_path / sign).touch()
    assert main(["serve", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert "no GPU that works" in error and sign in error and "WAKMAN_CPU_PLATFORM=1" in error


def test_vllm_would_hand_our_variables_to_its_engines_under_ray(monkeypatch):
    from vllm.v1.engine.utils import get_env_vars_to_copy

    monkeypatch.setenv("WAKMAN_ARMS", "serving")
    add_routes()
    assert "WAKMAN_ARMS" in get_env_vars_to_copy() and "ray" not in sys.modules


def test_the_manifest_suits_kubernetes_vllm_and_wakman(tmp_path, monkeypatch):
    config_map, deployment, _ = parts = [*yaml.safe_load_all((DEPLOY / "kubernetes.yaml").open())]
    for part in parts:
        validate(part, "1.34", strict=True)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    drain = parse_serve_options(container["args"]).shutdown_timeout
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    grace = deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert drain and pause and pause + drain < grace
    variables = {each["name"]: each.get("value", "a secret") for each in container["env"]}
    monkeypatch.setattr(os, "environ", variables)
    folder, _, name = variables["WAKMAN_SETTINGS_FILE"].rpartition("/")
    assert folder in [mount["mountPath"] for mount in container["volumeMounts"]]
    (tmp_path / name).write_text(config_map["data"][name])
    settings = parse_settings(given_settings({"wakman": {"settings_file": str(tmp_path / name)}}))
    live = LiveSettings(settings, Registry(settings), {})
    live.file.close()
    assert (live["mode"], live.file.problem, stray_variables()) == ("observe", "", [])


def test_the_dockerfile_parses_and_builds_on_the_newest_vllm_that_is_tested():
    with (DEPLOY / "Dockerfile").open("rb") as file:
        image = DockerfileParser(fileobj=file)
        assert image.baseimage.startswith(f"vllm/vllm-openai:v{TESTED_RELEASES[-1]}.")
        assert image.envs["NUMBA_CPU_NAME"] == "x86-64-v3"
        (run,) = [step["value"] for step in image.structure if step["instruction"] == "RUN"]
    assert shlex.split(run)[-2:] == ["wakman", "warm"] and "warm" in VERBS
