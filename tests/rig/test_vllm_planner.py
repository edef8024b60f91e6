"""vLLM's own plan of a model's cache, with no GPU."""

import json
import os
import sys

import pytest
from model_configs import FAMILY_CONFIGS, OTHER_CONFIGS
from planned import answers_to
from support import invocation_of, preset

from wakman.cache.layout import Group
from wakman.inputs.traffic import chosen_traffic
from wakman.models.config import FAMILIES, context_length, work_out
from wakman.models.plan import plan_from
from wakman.scripts.main import main

pytestmark = pytest.mark.vllm

SOURCES = {
    "qwen3.5": ["Qwen3.5-27B"],
    "nemotron3": ["NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"],
    "kimi-k3": ["Kimi-K3", "-tp", "8"],
    "gemma4": ["gemma-4-26B-A4B"],
    "gpt-oss": ["gpt-oss-120b"],
    "deepseek-v4": ["DeepSeek-V4-Flash"],
    "llama4": ["Llama-4-Scout-17B-16E-Instruct"],
}
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
VARIANTS = {
    "many gpus": ["llama", "-tp", "8"],
    "latent copies": ["deepseek_v3", "-tp", "2"],
    "sparse shards": ["sparse indexer", "-tp", "8"],
    "pipeline": ["llama", "-pp", "2"],
    "partial hits": ["states", "--prefix-match-unit", "16"],
    "no caching": ["states", "--no-enable-prefix-caching"],
    "odd gpus": ["llama", "-tp", "3"],
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("models"), {}
    for name, config in (OTHER_CONFIGS | FAMILY_CONFIGS).items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        commands[name] = [folder / name]
    commands |= {name: [folder / model, *rest] for name, (model, *rest) in VARIANTS.items()}
    return answers_to(commands, folder)


def planned(answer):
    assert "error" not in answer
    return plan_from(answer)


def cache_in(answer):
    """The part of vLLM's plan that `work_out` gives too."""
    return planned(answer)._replace(managers=(), max_model_len=0)


@pytest.mark.no_engine
@pytest.mark.parametrize("name", FAMILY_CONFIGS)
def test_the_arithmetic_equals_vllms_plan(answers, name):
    assert set(FAMILIES) <= set(FAMILY_CONFIGS)
    assert work_out(FAMILY_CONFIGS[name]) == cache_in(answers[name])
    assert context_length(FAMILY_CONFIGS[name]) in (0, planned(answers[name]).max_model_len)


@pytest.mark.no_engine
def test_gpus_share_or_copy_a_cache_as_vllm_has_it(answers):
    ours = work_out(FAMILY_CONFIGS["llama"], tensor_parallel=8)
    assert ours == cache_in(answers["many gpus"])
    latent = work_out(FAMILY_CONFIGS["deepseek_v3"], tensor_parallel=2)
    assert latent == cache_in(answers["latent copies"])
    assert planned(answers["sparse shards"]).cpu_token_bytes == 5136
    whole, halved = planned(answers["llama"]), planned(answers["pipeline"])
    assert (2 * halved.block_bytes, halved.token_bytes) == (whole.block_bytes, whole.token_bytes)
    assert "would refuse to start" in answers["odd gpus"]["error"]


@pytest.mark.no_engine
def test_it_plans_what_no_arithmetic_of_ours_knows(answers):
    assert planned(answers["sparse indexer"]).token_bytes == 5136
    assert planned(answers["shared layers"]).token_bytes == (35 - 15) * 512
    assert [group.kind for group in planned(answers["states"]).groups] == ["state", "state", "full"]
    windows = [Group("window", 64, 128)] * 5
    assert planned(answers["global heads"]).groups == (*windows, Group("full", 128))
    assert not any(planned(answers[name]).reason for name in OTHER_CONFIGS)


@pytest.mark.no_engine
def test_options_that_leave_a_model_stock_show_in_its_plan(answers):
    assert "--prefix-match-unit" in planned(answers["partial hits"]).reason
    assert planned(answers["partial hits"]).layout == planned(answers["states"]).layout
    assert planned(answers["no caching"]).reason == "prefix caching is off"


def test_doctor_the_weightless_server_and_compare_give_one_answer(
    tmp_path, capsys, own_environment
):
    from wakman.rig.serve_options import parse_serve_options

    config, marker = tmp_path / "config.json", tmp_path / "ran"
    own_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config.write_text(json.dumps(OTHER_CONFIGS["states"] | own_code), encoding="utf-16")
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    words = ["--port", "8001", str(tmp_path), "--trust-remote-code", "--json", "--require-managed"]
    assert main(["doctor", *words]) == 0
    (saved := tmp_path / "doctor.json").write_text(capsys.readouterr().out)
    verdict = json.loads(saved.read_text())
    assert (verdict["mode"], verdict["reason"], marker.exists()) == ("managing", "", False)

    assert main(["doctor", str(saved), "-tp", "8"]) == 2
    for option in ("--prefix-cache-retention-interval=256", "--prefix-match-unit=16"):
        assert main(["doctor", "--weightless", str(saved), option, "--require-managed"]) == 1
    assert main(["doctor", "--weightless", str(saved), "--observe", "--require-managed"]) == 1
    assert "2 state in blocks of 128 tokens, 1 full" in capsys.readouterr().out
    options = vars(parse_serve_options(sys.argv[2:]))
    names = ("model", "block_size", "num_gpu_blocks_override", "max_num_batched_tokens", "dtype")
    names += ("scheduler_cls", "distributed_executor_backend", "enforce_eager", "max_model_len")
    from vllm import LLM  # Only now has vLLM a platform.

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine = LLM(**{name: options[name] for name in names}).llm_engine.engine_core
    try:
        status = engine.engine_core.scheduler.wakman.status()
    finally:
        engine.shutdown()
    assert (status["mode"], status["groups"]) == ("observing", verdict["groups"])

    invocation, _ = chosen_traffic(invocation_of("compare", [f"model={saved}", "workload=small"]))
    assert invocation.values["cache"]["groups"] == verdict["groups"]


@pytest.mark.no_engine
def test_public_models_are_managed_and_the_presets_are_their_plans(public_models, tmp_path):
    folders = sorted(path.parent for path in public_models.glob("*/config.json"))
    commands = {folder.name: [folder] for folder in folders}
    others = {"kimi-k3": SOURCES["kimi-k3"], "copied heads": ["Qwen3-235B-A22B", "-tp", "8"]}
    others["sparse shards"] = ["DeepSeek-V3.2", "-tp", "8"]
    others["drafter"] = ["Qwen3.5-27B", *MTP]
    commands |= {name: [public_models / model, *rest] for name, (model, *rest) in others.items()}
    found = answers_to(commands, tmp_path)
    assert "code of its own" in found.pop("Llama-3_3-Nemotron-Super-49B-v1")["error"]
    assert [name for name, answer in found.items() if planned(answer).reason] == []
    assert planned(found["copied heads"]).token_bytes == 385_024
    assert planned(found["drafter"]).token_bytes > planned(found["Qwen3.5-27B"]).token_bytes
    for name, (model, *_) in SOURCES.items():
        assert preset(name) == planned(found.get(name) or found[model]).layout, name
