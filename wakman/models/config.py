"""Works out a model's KV cache from its `config.json`, for when vLLM cannot be asked.

The base install has neither vLLM nor transformers, so this module repeats vLLM's arithmetic for a
few families. A test holds each family to what vLLM plans.
"""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from wakman.cache.layout import Group
from wakman.errors import WakmanError, unknown
from wakman.models.plan import Plan
from wakman.traffic.reading.sources import open_text

FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"),
    *("gpt_oss", "gemma2", "gemma3_text", "nemotron-nas"),
)
QUANTIZATION = "hf_quant_config.json"
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}

_BLOCK_SIZE = 64
_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_READ_KEYS = {
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size"),
    *("kv_lora_rank", "qk_rope_head_dim", "layer_types", "sliding_window", "text_config"),
    *("sliding_window_pattern", "use_sliding_window", "torch_dtype", "dtype"),
    "max_position_embeddings",
}
_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"),
    *("max_sequence_length", "max_seq_length", "seq_len", "max_model_len"),
)
"""The keys that may state a context. `max_model_len` is from `wakman doctor`'s answer."""
_ORIGINAL = "original_max_position_embeddings"
_MAX_CHARACTERS = 2**24
_MAX_LAYERS = 10_000


def find_config(model: str) -> Path | None:
    """Return the config's path if `model` is a folder or a config, or None if it is a name."""
    path = Path(model)
    try:
        if path.is_dir():
            return path / "config.json"
        return path if path.exists() or path.suffix.lower() == ".json" else None
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from None


def read_config(path: Path) -> dict[str, Any]:
    with open_text(path) as text:
        try:
            config = json.loads(text.read(_MAX_CHARACTERS))
        except (ValueError, RecursionError) as error:
            raise WakmanError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise WakmanError(f"{path}: expected a model's settings, as one JSON object")
    return config


def read_model(path: Path) -> dict[str, Any]:
    """Read a model's config, with the quantization that a file beside it may tell."""
    config = read_config(path)
    if (weights := path.with_name(QUANTIZATION)).is_file():
        config.setdefault("quantization_config", read_config(weights).get("quantization"))
    return config


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the settings of its text layers, which multimodal models nest."""
    return config | inner if isinstance(inner := config.get("text_config"), dict) else config


def context_length(config: dict[str, Any]) -> int:
    """Return the `max_model_len` that vLLM takes by default, or 0 if the config does not tell."""
    config = text_settings(config)
    told = {key: config[key] for key in _CONTEXT_KEYS if type(config.get(key)) is int}
    length = told.get("model_max_length") or min(told.values(), default=0)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and "gemma3" not in str(config.get("model_type")):
        kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
        if kind == "longrope" and type(config.get(_ORIGINAL)) is int:
            length = config[_ORIGINAL]
        elif kind in ("linear", "dynamic") and isinstance(factor, int | float) and 1 < factor < 1e6:
            length *= factor  # For the other kinds, a config has the length that is scaled.
    return int(min(max(length, 0), 2**40))


def work_out(
    config: dict[str, Any], dtype: str | None = None, tensor_parallel: int = 1, stages: int = 1
) -> Plan:
    """Return the plan that vLLM would make, or refuse a model that only vLLM can plan.

    A config with no `model_type` is accepted only if every one of its keys is understood.
    """
    if dtype not in (None, "auto", *_DTYPE_BYTES):
        raise unknown("cache.dtype", dtype, ["auto", *_DTYPE_BYTES])
    config = text_settings(config)
    family = config.get("model_type")
    if family is None and (unread := config.keys() - _READ_KEYS):
        raise WakmanError(f"it has no model_type to tell what its {min(unread)[:40]} means")
    if family is not None and family not in FAMILIES:
        raise _needs_vllm(f"a model of the type {str(family)[:40]}")
    if stages > 1:
        raise _needs_vllm("a pipeline of GPUs")
    if dtype in (None, "auto"):
        dtype = _checkpoint_dtype(config.get("quantization_config"))
    # vLLM serves a model that was saved in 32 bits in 16.
    value_bytes = _DTYPE_BYTES.get(dtype or "", 2)
    groups, layers = _groups(config)
    if family == "nemotron-nas":
        values = _searched_values(config, tensor_parallel)
    else:
        values = layers * _layer_values(config, tensor_parallel)
    plan = Plan(groups, values * value_bytes * _BLOCK_SIZE, tensor_parallel)
    return plan._replace(is_replicated=bool(config.get("kv_lora_rank")) and tensor_parallel > 1)


def _needs_vllm(subject: str) -> WakmanError:
    return WakmanError(
        f"only vLLM can tell the cache of {subject}; run: pip install 'wakman[vllm]'. Or give a "
        "recording as the trace, or as the model what `wakman doctor MODEL --json` prints"
    )


def _checkpoint_dtype(quantization: Any) -> str | None:
    """Return the cache's type, where a quantized checkpoint brings its own."""
    if not isinstance(quantization, dict):
        return None
    said = {key: value for key, value in quantization.items() if "kv_cache" in key and value}
    if not (said or "quantization" in quantization):
        return None
    if said == {"kv_cache_scheme": _FP8} and quantization.get("quant_method") == "modelopt":
        return "fp8"
    raise _needs_vllm("a checkpoint with such a quantized cache, unless cache.dtype is given")


def _layer_values(config: dict[str, Any], gpus: int, kv_heads: int | None = None) -> int:
    """Return the numbers that a token takes in one layer on one GPU, which has at least a head."""
    heads = size_in(config, "num_attention_heads")
    if heads % gpus:
        raise WakmanError(f"its {heads} attention heads cannot be shared among {gpus} GPUs")
    if config.get("kv_lora_rank"):  # Latent attention keeps one vector for all heads.
        return size_in(config, "kv_lora_rank") + size_in(config, "qk_rope_head_dim")
    if kv_heads is None:
        kv_heads = first_size(config, "num_key_value_heads") or heads
    if max(kv_heads, gpus) % min(kv_heads, gpus):
        raise WakmanError(f"its {kv_heads} KV heads cannot be shared among {gpus} GPUs")
    if config.get("head_dim") or str(config.get("model_type")).startswith(("gemma", "gpt_oss")):
        return 2 * max(kv_heads // gpus, 1) * size_in(config, "head_dim")
    return 2 * max(kv_heads // gpus, 1) * math.ceil(size_in(config, "hidden_size") / heads)


def _searched_values(config: dict[str, Any], gpus: int) -> int:
    """Add up the layers of a model whose architecture was searched for. Some have no attention."""
    try:
        layers = [block["attention"] for block in config["block_configs"]]
        shares = [size_in(each, "n_heads_in_group") for each in layers if not each["no_op"]]
    except (KeyError, TypeError):
        raise WakmanError("its block_configs must describe the attention of each layer") from None
    heads = size_in(config, "num_attention_heads")
    return sum(_layer_values(config, gpus, heads // share) for share in shares)


def _groups(config: dict[str, Any]) -> tuple[tuple[Group, ...], int]:
    """Return the groups, and the layers in each.

    vLLM makes them as large as the rarer kind of layer, unless the other is nearly as rare.
    """
    count = size_in(config, "num_hidden_layers", limit=_MAX_LAYERS)
    family = config.get("model_type")
    if isinstance(config.get("layer_types"), list):
        kinds = Counter(map(str, config["layer_types"]))
    elif family == "gemma2" or isinstance(config.get("sliding_window_pattern"), int):
        full = count // (2 if family == "gemma2" else size_in(config, "sliding_window_pattern"))
        kinds = +Counter({_SLIDING: count - full, _FULL: full})
    elif family in ("gemma3_text", "gpt_oss") or config.get("use_sliding_window"):
        raise _needs_vllm("a model that does not list its layer_types")
    else:
        slides = config.get("sliding_window") and family in (None, "mistral", "mixtral")
        kinds = Counter(
            {_SLIDING if slides and "use_sliding_window" not in config else _FULL: count}
        )
    if others := kinds.keys() - {_FULL, _SLIDING}:
        raise _needs_vllm(f"a model with layers of {min(others)[:40]}")
    if not kinds:
        raise WakmanError("its layer_types are empty")
    fewest, most = min(kinds.values()), max(kinds.values())
    size, groups = most if most < 1.5 * fewest else fewest, list[Group]()
    for kind, layers in kinds.items():
        group = Group("full", _BLOCK_SIZE)
        if kind == _SLIDING:
            group = Group("window", _BLOCK_SIZE, size_in(config, "sliding_window"))
        groups += [group] * math.ceil(layers / size)
    return tuple(groups), size


def size_in(config: dict[str, Any], name: str, limit: int = 2**24) -> int:
    value = config.get(name)
    if type(value) is not int or not 0 < value <= limit:
        raise WakmanError(f"{name} must be a whole number from 1 to {limit:,}")
    return value


def first_size(config: dict[str, Any], *names: str) -> int:
    """Return the first of these sizes that the config has, or 0."""
    return next((size_in(config, name) for name in names if config.get(name)), 0)
