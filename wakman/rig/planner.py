"""Has vLLM plan a model's KV cache: python -m wakman.rig.planner ANSWER MODEL [OPTION ...].

vLLM's own code for the model builds it on torch's meta device, with no weights or memory, and
vLLM's planner groups its layers. `ask.py` starts this in a process of its own, on a platform that
poses as a GPU.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import set_current_vllm_config
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.worker import worker_base
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.workspace import init_workspace_manager

from wakman.errors import UnplannedError, WakmanError, one_line
from wakman.models.plan import Manager, Plan
from wakman.rig.absent_gpu import OnMeta
from wakman.rig.serve_options import engine_config, parse_serve_options
from wakman.vllm.connectors import unknown_connector
from wakman.vllm.contract import fault_in
from wakman.vllm.internals import (
    EVICTION,
    PLANNER,
    inspect_models_here,
    plan_pool,
    set_process_groups,
)
from wakman.vllm.layouts import group_of, layout_of
from wakman.vllm.support import find_obstacle

_MEMORY = 2**62  # With this much, the count of blocks gives a block's exact size.


def plan_here(arguments: Sequence[str]) -> Plan:
    """Plan the cache of the model in `arguments[0]`, under the `vllm serve` options after it."""
    if fault := fault_in(PLANNER) or fault_in(EVICTION):
        raise UnplannedError(fault)
    config = _config(arguments)
    with set_current_vllm_config(config):
        _build(config)
        current_platform.update_block_size_for_backend(config)
        stages = _stages(config)
        if size := planning.resolve_mamba_block_size(config, stages):
            config.cache_config.mamba_block_size = size
            stages = _stages(config)
        backends = worker_base.get_current_attn_backends(config)
        layouts = [each.name for each in worker_base.get_supported_kv_cache_layouts(backends)]
        resolve_kv_cache_layout(config, [layouts], [x for stage in stages for x in stage.values()])
        groups = planning.get_global_kv_cache_groups(config, stages)
        pool = plan_pool(config, stages, [_MEMORY] * len(stages), groups)
    block_bytes, manager = _MEMORY // pool.num_blocks, _manager(config, pool)
    obstacle, made = find_obstacle(config, manager), manager.coordinator.single_type_managers
    layout, gpus = None, config.parallel_config.world_size
    try:
        layout, _ = layout_of(manager)  # Groups that do not go together raise here.
        ours = tuple(filter(None, map(group_of, made))) * manager.enable_caching
    except WakmanError:
        ours = ()
    return Plan(
        ours,
        block_bytes,
        gpus,
        manager.coordinator.retention_interval is None,
        *(obstacle or ("", False)),
        tuple(
            Manager(type(each).__name__, each.block_size, asdict(each.manager_config.params))
            for each in made
        ),
        unknown_connector(config, layout),
        bool(config.model_config.use_mla) and pool.kv_tp_replicas == gpus > 1,
        config.model_config.max_model_len,
    )


def _config(arguments: Sequence[str]) -> Any:
    options = parse_serve_options(arguments[1:])
    vars(options).update(
        model=arguments[0],
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        distributed_executor_backend="mp",
        data_parallel_size=1,  # Each of those engines has a pool of its own.
        num_gpu_blocks_override=None,
    )
    if (path := Path(options.model, "config.json")).is_file():
        described = json.loads(path.read_bytes())
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(described.get("model_type"))
        if name and not described.get("architectures"):
            options.hf_overrides = {"architectures": [name], **(options.hf_overrides or {})}
    inspect_models_here()
    return engine_config(options)


def _build(config: Any) -> None:
    """Build the layers of the model and of any drafter, as the first tensor-parallel rank does."""
    size = config.parallel_config.tensor_parallel_size
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    set_process_groups(_group, size, config.parallel_config.decode_context_parallel_size)
    init_workspace_manager(torch.device("meta"))
    try:
        _build_models(config)
    except Exception:
        if config.quant_config is None:
            raise
        # Some formats of weights want a real GPU. Of those only the cache's own format matters.
        cache = config.cache_config
        if getattr(config.quant_config, "kv_cache_scheme", None) and cache.cache_dtype == "auto":
            cache.cache_dtype = "fp8"
        config.quant_config = config.model_config.quantization = None
        config.compilation_config.static_forward_context.clear()
        _build_models(config)


def _build_models(config: Any) -> None:
    layers = config.compilation_config.static_forward_context
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), OnMeta():
        initialize_model(config)
        draft = config.speculative_config and config.speculative_config.draft_model_config
        if draft and draft is not config.model_config:
            own = set(layers)
            prefix = "draft_model" * (config.speculative_config.method == "draft_model")
            initialize_model(config, model_config=draft, prefix=prefix)
            for name in layers.keys() - own:
                layers[name].is_draft_layer = True


def _group(size: int) -> SimpleNamespace:
    world = torch.distributed.group.WORLD
    return SimpleNamespace(
        **dict.fromkeys(("rank", "rank_in_group", "local_rank"), 0),
        **dict.fromkeys(("is_first_rank", "is_last_rank"), True),
        **dict.fromkeys(("device_group", "cpu_group"), world),
        world_size=size,
        ranks=list(range(size)),
        device_communicator=None,
        unique_name="",
    )


def _stages(config: Any) -> list[dict[str, Any]]:
    """Return the layers that keep a cache, for each stage of the pipeline."""
    layers = get_kv_cache_layer_configs(config)
    count = config.parallel_config.pipeline_parallel_size
    if count == 1:
        return [layers]
    total = config.model_config.get_total_num_hidden_layers()
    starts = [get_pp_indices(total, rank, count)[0] for rank in range(count)]
    stages: list[dict[str, Any]] = [{} for _ in starts]
    for name, layer in layers.items():
        index = total if layer.is_draft else extract_layer_index(name)
        stages[sum(start <= index for start in starts) - 1][name] = layer
    return stages


def _manager(config: Any, pool: Any) -> Any:
    """Make the manager that a scheduler would have, with next to no blocks."""
    pool.num_blocks = 2
    if sizes := [group.block_size for group in pool.kv_cache_groups if group.prefix_cacheable]:
        config.cache_config.block_size = min(sizes)
    return KVCacheManager(
        pool,
        config.model_config.max_model_len,
        *kv_cache_utils.resolve_kv_cache_block_sizes(pool, config),
        enable_caching=config.cache_config.enable_prefix_caching,
        dcp_world_size=config.parallel_config.decode_context_parallel_size,
    )


def answer_to(arguments: Sequence[str]) -> dict[str, Any]:
    try:
        return plan_here(arguments).described()
    except WakmanError as error:
        return {"error": str(error), "unplanned": isinstance(error, UnplannedError)}
    except Exception as error:  # A model's code in vLLM may raise anything.
        cause = f"{type(error).__name__}: {one_line(error)}"
        return {"error": f"vLLM could not plan its cache with no GPU: {cause}", "unplanned": True}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(answer_to(sys.argv[2:])))
