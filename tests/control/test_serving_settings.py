"""What can be checked of serving with no engine."""

import subprocess
import sys

import pytest
from support import ROOT

from wakman.control.registry import Registry
from wakman.control.settings import Settings, given_settings, parse_settings, variable_of
from wakman.rig.in_process import prepare_environment
from wakman.rig.serve_options import parse_serve_options
from wakman.scripts.inputs.vllm_command import load_vllm, read_arguments
from wakman.scripts.main import main
from wakman.vllm.entry_points import add_routes

pytestmark = pytest.mark.usefixtures("own_environment")


@pytest.mark.parametrize(
    "arms", ["lru,arc", "[lru, arc]", '["lru", {"policy": "arc"}]', ["lru", "arc"]]
)
def test_arms_can_be_written_as_people_would(arms):
    settings = parse_settings(given_settings({"wakman": {"arms": arms, "max_hold": "7"}}))
    assert list(Registry(settings).policies) == ["lru", "arc"] and settings.max_hold == 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve"], "name a model"),
        (["serve", "m", "--selector", "nothing"], "choose from: auto"),
        (["serve", "m", "--selector", "no/such.file"], "no selector file"),
        (["serve", "m", "--arms", "lru,fifo"], "unknown policy 'fifo'"),
        (["serve", "m", "--record-mib", "lots"], "record_mib must be a number"),
        (["serve", "m", "--observe", "--mode", "manage"], "not allowed with argument --observe"),
        (["serve", "m", "--record", "false"], "record must be a path"),
        (["serve", "m", "--on-error", "shrug"], "refuse, stock"),
        (["serve", "m", "--weightless"], "takes a model's folder or config"),
        (["serve", "m", "--costs", "reference", "--time-scale", "2"], "needs --weightless"),
        (["serve", "--weightless", "--costs", "h1000"], "unknown costs 'h1000'"),
        (["doctor", "--weightless", "--costs", str(ROOT / "LICENSE")], "is no costs file"),
        (["serve", "--weightless", "--costs="], "--costs needs a name"),
        (["serve", "--weightless", "--time-scale", "2"], "--time-scale needs --costs"),
        *(
            (["doctor", "--weightless", "--costs", "reference", "--time-scale", scale], cause)
            for scale, cause in (("0", "above 0"), ("nan", "above 0"), ("1e-320", "every step"))
        ),
        (["doctor", "--record"], "expected one argument"),
        (["compare", "engine=server"], "engine.url"),
        (["compare", "engine=server", "engine.url=localhost:8000"], "must look like"),
        (["compare", "engine=server", "engine.url=http://127.0.0.1:1"], "WAKMAN_ADMIN_TOKEN"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, capsys, monkeypatch):
    monkeypatch.delenv("WAKMAN_ADMIN_TOKEN", raising=False)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("value", ["1", "false"])
@pytest.mark.parametrize("verb", ["serve", "doctor"])
def test_the_old_variable_for_observing_is_refused(verb, value, capsys, monkeypatch):
    monkeypatch.setenv("WAKMAN_OBSERVE", value)
    assert main([verb, "m", "--on-error", "stock"]) == 2
    assert "set WAKMAN_MODE=observe" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "added"),
    [
        (["serve", "m"], False),
        (["bench", "--scheduler-cls", "wakman.vllm.Scheduler"], False),
        (["serve", "m", "--scheduler-cls=wakman.vllm.Scheduler"], True),
    ],
)
def test_the_routes_are_added_once_and_only_with_our_scheduler(words, added):
    sys.argv += words
    add_routes()
    add_routes()
    assert sys.argv[1 + len(words) :] == ["--middleware", "wakman.vllm.Routes"] * added


@pytest.mark.parametrize(
    ("config", "added"),
    [
        ("scheduler_cls: wakman.vllm.Scheduler", True),
        ("scheduler-cls: wakman.vllm.Scheduler\nmiddleware: wakman.vllm.Routes", False),
        ("scheduler-cls: wakman.vllm.Scheduler\ngrpc-port: 9000", False),
        ("port: 8000", False),
        ("port: [", False),
    ],
)
@pytest.mark.vllm
@pytest.mark.no_engine
def test_a_config_file_counts_as_the_command_line_does(config, added, tmp_path):
    prepare_environment(weightless=True)
    (tmp_path / "c.yaml").write_text(config)
    sys.argv += ["serve", "m", "--config", str(tmp_path / "c.yaml")]
    add_routes()
    assert sys.argv[5:] == ["--middleware", "wakman.vllm.Routes"] * added


@pytest.mark.vllm
@pytest.mark.no_engine
def test_serve_keeps_the_scheduler_and_the_options_of_a_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("scheduler-cls: mine.Scheduler\nblock-size: 32")
    load_vllm(read_arguments(["--weightless", "--config", str(tmp_path / "c.yaml")]))
    options = parse_serve_options(sys.argv[2:])
    assert (options.block_size, options.scheduler_cls) == (32, "wakman.vllm.Scheduler")
    assert given_settings({})["scheduler_cls"] == "mine.Scheduler"


def test_every_setting_is_documented():
    manual = (ROOT / "docs" / "serving.md").read_text()
    assert [name for name in vars(Settings()) if variable_of(name) not in manual] == []


def test_the_serving_path_imports_no_research_library():
    code = (
        "import sys, wakman.vllm.entry_points; assert 'numpy' not in sys.modules;"
        "from wakman.vllm import Routes, Scheduler; import wakman.scripts.verbs.serve;"
        "assert not {'gymnasium', 'stable_baselines3', 'hydra', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
