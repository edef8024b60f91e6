"""Small made-up configs: one for each family that the arithmetic knows, and its hard cases."""

SIZES = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES |= {"hidden_size": 512, "head_dim": 64}

_WINDOW, _FULL = "sliding_attention", "full_attention"
_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_FEED = {"no_op": False, "ffn_mult": 1.0}


def config(model_type, **more):
    return SIZES | {"model_type": model_type} | more


def with_layers(model_type, kinds):
    return config(model_type, layer_types=kinds, num_hidden_layers=len(kinds), sliding_window=128)


FAMILY_CONFIGS = {
    **{name: config(name) for name in ("llama", "qwen2", "qwen3", "qwen3_moe")},
    "mistral": config("mistral", sliding_window=4096),
    "mixtral": config("mixtral", sliding_window=None),
    "deepseek_v3": config("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64),
    "gpt_oss": with_layers("gpt_oss", [_WINDOW, _FULL] * 2),
    "gemma2": config("gemma2", sliding_window=128),
    "gemma3_text": config(
        "gemma3_text", num_hidden_layers=13, sliding_window=128, sliding_window_pattern=6
    ),
    "12 and 13": with_layers("gemma3_text", [_FULL, _WINDOW] * 12 + [_FULL]),
    "fp8 cache": config(
        "llama",
        quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"}
        | {"kv_cache_scheme": _FP8},
    ),
    "nemotron-nas": config(
        "nemotron-nas",
        architectures=["DeciLMForCausalLM"],
        num_key_value_heads=None,
        block_configs=[
            {"attention": {"n_heads_in_group": share, "no_op": not share}, "ffn": _FEED}
            for share in (8, None, 8, None)
        ],
        **{"vocab_size": 128, "max_position_embeddings": 4096, "pad_token_id": 0},
        **{"tie_word_embeddings": False},
        **{"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 1e4},
    ),
}

OTHER_CONFIGS = {
    "sparse indexer": config(
        "deepseek_v32", kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128, index_topk=2048
    ),
    "states": config(
        "nemotron_h",
        layers_block_type=["mamba", "moe", "mamba", "attention"],
        mamba_num_heads=8,
        ssm_state_size=16,
    ),
    "global heads": with_layers("gemma4_text", [_WINDOW] * 5 + [_FULL])
    | {"num_key_value_heads": 4, "global_head_dim": 128, "num_global_key_value_heads": 1}
    | {"attention_k_eq_v": True},
    "shared layers": with_layers("gemma3n_text", ([_WINDOW] * 4 + [_FULL]) * 7)
    | {"num_kv_shared_layers": 15},
}
