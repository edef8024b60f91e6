"""A model's cache from its config: by arithmetic, from `doctor`'s JSON, and the pool's keys."""

import json
from pathlib import Path

import pytest
from logs import ROWS, lines, save
from model_configs import FAMILY_CONFIGS, SIZES
from support import ROOT, invocation_of, read_csv

from wakman.cache.layout import FULL, Group, Layout
from wakman.cache.size import shape_of
from wakman.inputs.traffic import chosen_traffic
from wakman.models.config import work_out
from wakman.models.plan import Plan
from wakman.rig import ask
from wakman.scripts.main import main

STATE = Group("state", 832, checkpoints=True)
HYBRID = Plan((STATE, STATE, STATE, Group("full", 832)), 2**25, gpus=2)
WINDOWS = FAMILY_CONFIGS["gpt_oss"]


@pytest.fixture(autouse=True)
def without_vllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ask, "can_ask_vllm", lambda: False)
    save(Path("log"), lines(ROWS))
    Path("quantized").mkdir()
    for name, config in {
        "hybrid": HYBRID.described(),
        "stock": HYBRID._replace(reason="a hit may end within a block").described(),
        "unknown": Plan((), 1, reason="it has a strange group").described(),
        "newer": HYBRID.described() | {"format_version": 2},
        "cut": {"format": "wakman-doctor", "format_version": 1},
        "windows": WINDOWS,
        "plain": SIZES,
        "latent": FAMILY_CONFIGS["deepseek_v3"],
        "mamba": SIZES | {"model_type": "nemotron_h"},
        "nameless": SIZES | {"layers_block_type": ["mamba"]},
        "linear": SIZES | {"layer_types": ["linear_attention"]},
        "odd": SIZES | {"num_key_value_heads": 3},
        "quantized/config": FAMILY_CONFIGS["llama"],
        "quantized/hf_quant_config": {"quantization": {"kv_cache_quant_algo": "FP8"}},
        "fp4": FAMILY_CONFIGS["llama"] | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}},
    }.items():
        save(Path(f"{name}.json"), json.dumps(config))


def pool_of(*words):
    invocation, _ = chosen_traffic(invocation_of("compare", words))
    cache = invocation.settings.cache
    assert invocation.values["cache"]["tokens"] == cache.tokens
    return cache.tokens, cache.layout()


@pytest.mark.parametrize(
    ("config", "options", "token_bytes", "layout"),
    [
        (SIZES, {}, 2048, FULL),
        ({"text_config": SIZES | {"head_dim": 32}}, {"dtype": "fp8"}, 512, FULL),
        (SIZES, {"tensor_parallel": 8}, 8192, FULL),  # Each GPU has a copy of a head.
        (FAMILY_CONFIGS["fp8 cache"], {}, 1024, FULL),
        (FAMILY_CONFIGS["nemotron-nas"], {}, 512, FULL),
        (FAMILY_CONFIGS["12 and 13"], {}, 26 * 512, Layout(1, 1, 128)),
    ],
)
def test_a_config_gives_the_bytes_of_a_token(config, options, token_bytes, layout):
    plan = work_out(config, **options)
    assert (plan.token_bytes, Layout(*plan.layout)) == (token_bytes, layout)


@pytest.mark.parametrize(
    "size",
    ["cache.blocks=641", "cache.gib_per_gpu=20.04", "cache.gib=40.08", "cache.tokens=133328"],
)
def test_each_way_to_give_a_size_makes_the_same_pool(size):
    tokens, layout = pool_of("model=hybrid.json", size)
    assert layout == HYBRID.layout and shape_of(tokens, 832, layout).capacity == 641


@pytest.mark.parametrize(("model", "token_bytes"), [("plain", 2048), ("latent", 4 * 576 * 2)])
def test_a_tier_keeps_one_copy_of_what_two_gpus_hold(model, token_bytes):
    words = [f"model={model}.json", "cache.tensor_parallel_size=2", "cache.cpu_gib=9"]
    invocation, _ = chosen_traffic(invocation_of("compare", words))
    assert invocation.settings.cache.cpu_tokens == 9 * 2**30 // token_bytes


def test_blocks_are_the_traffics_without_a_model():
    assert pool_of("cache.blocks=100", "block_size=512") == (51_200, FULL)


def test_blocks_are_the_groups_own_in_either_order():
    groups = ["{kind:full,block_size:256}", "{kind:window,block_size:256,window_tokens:1024}"]
    for listed in (groups, groups[::-1]):
        assert pool_of(f"cache.groups=[{','.join(listed)}]", "cache.blocks=100")[0] == 12_800


def test_a_typed_size_goes_before_a_presets():
    assert pool_of("cache=paper", "cache.blocks=600")[0] == 1600


def test_a_recording_keeps_its_layout_beside_a_model(capsys):
    assert pool_of(f"trace={ROOT}/tests/samples/recording-v1.rec", "model=windows.json")[1] == FULL
    assert "the model has another layout than this pool" in capsys.readouterr().err


def test_a_curve_stops_at_the_least_pool_that_serves_a_request():
    assert main(["analyze", "trace=log", "cache=qwen3.5", "cache.blocks=60", "out=out"]) == 0


def test_a_layout_can_be_made_dense():
    assert HYBRID.layout._replace(dense=True) == HYBRID._replace(dense=True).layout


def test_counts_of_groups_go_before_a_models():
    assert pool_of("model=windows.json", "cache.window_groups=3")[1] == Layout(1, 3, 1024)


def test_tokens_from_vllms_log_get_a_warning_where_they_mean_something_else(capsys):
    pool_of("model=windows.json", "cache.tokens=1048576")
    assert "is 2.0 GiB. The tokens in vLLM's log mean something else" in capsys.readouterr().err


def test_a_run_keeps_its_models_layout_and_repeats_from_its_own_config():
    words = ["agents=[return_time]", "arms=[lru]", "seeds=[0]", "report=false", "workers=1"]
    words += ["workload=30-30-40", "workload.seconds=600", "model=hybrid.json"]
    assert main(["compare", *words, "cache.gib=20", "out=first"]) == 0
    assert main(["compare", "experiment=first/config.yaml", "out=second"]) == 0
    first, second = (read_csv(Path(name, "results.csv")) for name in ("first", "second"))
    assert first == second and all(int(row["hit_tokens"]) % 832 == 0 for row in first)
    assert int(first[0]["hit_tokens"]) > 0


def test_a_model_that_is_left_stock_is_analysed_under_lru(capsys):
    assert main(["analyze", "trace=log", "model=stock.json", "cache.blocks=50", "out=out"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "leaves this model stock, because a hit may end within a block. LRU hits" in printed
    assert "--scheduler-cls" not in printed and " saves " not in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model=mamba.json", "of the type nemotron_h; run: pip install 'wakman[vllm]'"),
        ("model=nameless.json", "no model_type to tell what its layers_block_type means"),
        ("model=linear.json", "layers of linear_attention"),
        ("model=fp4.json", "quantized cache"),
        ("model=windows.json cache.pipeline_parallel_size=2", "a pipeline of GPUs"),
        ("model=windows.json cache.tensor_parallel_size=3", "cannot be shared among 3 GPUs"),
        ("model=odd.json cache.tensor_parallel_size=2", "3 KV heads cannot be shared"),
        ("model=quantized", "quantized cache"),
        ("model=hybrid.json cache.full_groups=1", "cannot describe this model's groups"),
        ("model=unknown.json", "cannot simulate this model, because it has a strange group"),
        ("model=newer.json", "upgrade wakman"),
        ("model=cut.json", "no whole answer"),
        ("model=hybrid.json cache.dtype=fp8", "has settled the cache's dtype"),
        ("model=hybrid.json cache.blocks=3", "cache.tokens must be from 832"),
        ("model=org/name", "is no folder or file"),
        ("cache.gib_per_gpu=4", "need model=PATH"),
        ("cache.blocks=4 cache.gib=4", "either cache.gib or cache.blocks"),
        ("cache.blocks=0", "cache.blocks must be above 0"),
        ("cache=gemma4 cache.window_groups=2", "leave out cache.window_groups"),
        ("cache.groups=[1]", "cache.groups must be a list"),
        ("cache.groups=[{kind:ssm,block_size:4}]", "unknown kind of cache group 'ssm'"),
        ("cache.groups=[{kind:full,block_size:4},{kind:full,block_size:6}]", "do not divide"),
        ("cache.groups=[{kind:full,block_size:4},{kind:state,block_size:8}]", "cannot mix"),
    ],
)
def test_what_cannot_be_known_is_never_guessed(words, cause, capsys):
    assert main(["compare", *words.split()]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()
