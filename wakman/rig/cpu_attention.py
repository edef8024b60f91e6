"""Causal attention over vLLM's paged KV cache, in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout

from wakman.errors import WakmanError


class PlainAttention(AttentionImpl):
    """A layer's cache is indexed by block, head and token, and holds the key, then the value."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        if any(extra is not None for extra in (alibi_slopes, sliding_window, logits_soft_cap)):
            raise WakmanError("without a GPU, only models with plain full attention can run")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        real = slot_mapping >= 0  # Negative slots are padding.
        block_size = kv_cache.shape[2]
        blocks, places = slot_mapping[real] // block_size, slot_mapping[real] % block_size
        kv_cache[blocks, :, places, : self.head_size] = key[: len(real)][real]
        kv_cache[blocks, :, places, self.head_size :] = value[: len(real)][real]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        """Reads every key and value back from the cache, so a wrong block changes the answer."""
        for rows, blocks, length in attn_metadata or ():  # There is none while vLLM warms up.
            stored = kv_cache[blocks].permute(1, 0, 2, 3).flatten(1, 2)[None, :, :length]
            output[rows] = torch.nn.functional.scaled_dot_product_attention(
                query[rows].permute(1, 0, 2)[None],
                stored[..., : self.head_size],
                stored[..., self.head_size :],
                attn_mask=causal_lower_right(rows.stop - rows.start, length),
                scale=self.scale,
                enable_gqa=True,
            )[0].permute(1, 0, 2)
        return output


class _MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:  # Abstract in vLLM.
        super().__init__(*arguments, **keywords)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> list[tuple[slice, Tensor, int]]:
        """Return each request's rows of the batch, its blocks, and its length in tokens."""
        batch, block_size = common_attn_metadata, self.vllm_config.cache_config.block_size
        starts = batch.query_start_loc.tolist()
        return [
            (
                slice(starts[index], starts[index + 1]),
                batch.block_table_tensor[index, : (length + block_size - 1) // block_size].long(),
                length,
            )
            for index, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist())
        ]


class PlainBackend(AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PlainAttention

    @staticmethod
    def get_builder_cls() -> type:
        return _MetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)
