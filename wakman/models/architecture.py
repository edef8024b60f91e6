"""Counts a model's weights and attention from its `config.json`, for an estimate of its costs."""

from pathlib import Path
from typing import Any, NamedTuple

from wakman.errors import WakmanError
from wakman.models.config import first_size, read_model, size_in, text_settings

_UNCOUNTED = (
    *("index_topk", "hybrid_override_pattern", "layers_block_type", "block_configs"),
    *("linear_attn_config", "routed_expert_hidden_size", "mamba_d_state", "enable_moe_block"),
)
"""The keys that show sparse attention, or layers whose weights we cannot count."""


class Architecture(NamedTuple):
    """The sizes that a step's time depends on."""

    layers: int
    hidden: int
    attention_width: int
    """The number of heads times the head size, summed over the layers with full attention."""
    kv_heads: int
    head_values: int
    """The values that a token caches for one KV head, summed over the same layers."""
    dense_weights: int
    """The weights that every token uses, with the output layer and without the embeddings."""
    expert_weights: int
    expert_share: float
    dense_bits: int
    expert_bits: int

    @property
    def dense_bytes(self) -> float:
        return self.dense_weights * self.dense_bits / 8

    @property
    def expert_bytes(self) -> float:
        return self.expert_weights * self.expert_bits / 8


def read_architecture(path: Path) -> Architecture:
    return architecture_of(read_model(path), path.absolute().parent.name)


def architecture_of(config: dict[str, Any], name: str = "") -> Architecture:
    """Count a model's weights. A checkpoint with FP8 in its `name` is taken to be in FP8."""
    config = text_settings(config)
    if keys := [key for key in _UNCOUNTED if config.get(key)]:
        raise WakmanError(f"wakman cannot count the work of a model with {keys[0]}")
    layers, hidden, heads = (
        size_in(config, key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    kinds = config.get("layer_types")
    full = kinds.count("full_attention") if isinstance(kinds, list) else layers
    if config.get("kv_lora_rank"):
        latent, rope, plain, value = (
            size_in(config, key)
            for key in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        query = first_size(config, "q_lora_rank")
        queries = heads * (plain + rope)
        attention = query * (hidden + queries) if query else hidden * queries
        attention += hidden * (latent + rope + heads * value) + latent * heads * (plain + value)
        head, kv_heads, values = (plain + rope + value) // 2, 1, latent + rope
    else:
        head = first_size(config, "head_dim") or hidden // heads
        kv_heads, values = first_size(config, "num_key_value_heads") or heads, 2 * head
        attention = 2 * hidden * head * (heads + kv_heads)

    experts = first_size(config, "num_local_experts", "num_experts", "n_routed_experts")
    width = first_size(config, "moe_intermediate_size") or size_in(config, "intermediate_size")
    mixed = max(layers - first_size(config, "first_k_dense_replace"), 0) if experts > 1 else 0
    mixed //= first_size(config, "interleave_moe_layer_step", "decoder_sparse_step") or 1
    shared = first_size(config, "shared_expert_intermediate_size")
    shared += width * first_size(config, "n_shared_experts", "num_shared_experts")
    plain_width = first_size(config, "intermediate_size_mlp", "intermediate_size")
    dense = layers * attention + 3 * hidden * ((layers - mixed) * plain_width + mixed * shared)
    share = min(size_in(config, "num_experts_per_tok") / experts, 1.0) if mixed else 0.0
    bits = _weight_bits(config.get("quantization_config"), name)
    return Architecture(
        *(layers, hidden, full * heads * head, kv_heads, full * values),
        dense + hidden * size_in(config, "vocab_size"),
        *(3 * hidden * width * experts * mixed, share),
        *(16 if mixed and bits < 8 else bits, bits),  # Mixtures keep only their experts in 4 bits.
    )


def _weight_bits(quantization: Any, name: str) -> int:
    if not isinstance(quantization, dict):
        return 8 if "fp8" in name.lower() else 16
    said = str({key: value for key, value in quantization.items() if "kv_cache" not in key}).lower()
    for bits in (4, 8):
        if any(mark in said for mark in (f"fp{bits}", f"bits': {bits}", f"{bits}bit': true")):
            return bits
    raise WakmanError("its quantization_config does not tell how many bits a weight has")
