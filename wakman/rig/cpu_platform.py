"""A vLLM platform for machines with no GPU. The official wheel has kernels for CUDA alone."""

from typing import Any

import psutil
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from wakman.errors import WakmanError
from wakman.vllm.entry_points import CPU_WORKER, WEIGHTLESS_EXECUTOR

_FLOAT32_BYTES = 4
_PREFILL_CHUNK_TOKENS = 2048


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """Return `OTHER`, or vLLM would look for Triton or for an architecture's kernels."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, since this platform has no compiled kernels."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Keep async scheduling for a weightless engine, which must schedule as on a GPU."""
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        overlaps, executor = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor  # We need no process to pin threads in.
        if executor == WEIGHTLESS_EXECUTOR:
            scheduler.async_scheduling = overlaps

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "wakman.rig.cpu_attention.PlainBackend"


def cpu_model_settings(model_config: Any, pool_tokens: int) -> dict[str, Any]:
    """Keywords for `vllm.LLM` that run a real model in plain torch."""
    heads = model_config.get_total_num_hidden_layers() * model_config.get_total_num_kv_heads()
    token_bytes = 2 * heads * model_config.get_head_size() * _FLOAT32_BYTES
    room = psutil.virtual_memory().available // 2  # The rest is for weights and activations.
    if pool_tokens * token_bytes > room:
        raise WakmanError(
            f"this model's KV cache would take {pool_tokens * token_bytes / 2**30:.1f} GiB; "
            f"keep the pool below {room // token_bytes:,} tokens, with cache.tokens"
        )
    return {
        "worker_cls": CPU_WORKER,
        "compilation_config": {"custom_ops": ["none"]},
        "kv_cache_memory_bytes": pool_tokens * token_bytes,
        "max_num_batched_tokens": _PREFILL_CHUNK_TOKENS,
        "max_num_seqs": 64,
    }
