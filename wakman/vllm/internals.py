"""The one module that knows vLLM's private names, and where its supported releases differ.

`CONTRACT` lists every name of vLLM's that a feature relies on, and `contract.py` checks it.
`protocols.py` gives the public ones their types. To support a new release, run `wakman doctor` on
it, and mend here what that reports.
"""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from wakman.vllm.protocols import (
    VllmRequest,
    VllmScheduler,
)

TESTED_RELEASES = ("0.35", "0.36")
"""Only messages name these. No feature depends on a release's number."""

EVICTION, ADMISSION, CPU_TIER = "eviction", "admission", "the CPU tier"
DRAIN, BACKLOG = "refusing held requests at shutdown", "hiding held requests from its heuristics"
ROUTES, PLANNER, RENDERER = "the route and the metrics", "the planner", "the renderer"
CALLS = "keep-alives, deadlines and tenants' headers"
TRIALS = "running with no GPU"

_SCHEDULER = "v1.core.sched.scheduler.Scheduler"
_MANAGERS = "v1.core.single_type_kv_cache_manager"
_OFFLOADING = "distributed.kv_transfer.kv_connector.v1.offloading"
_ANTHROPIC = "entrypoints.anthropic"

# By feature, and then by a module or class under `vllm`, these are the names that it must have.
# A method shows the leading parameters that we pass or read, and then any `keyword=`. `a|b` takes
# either name, and an owner that ends in `?` is checked only in a release that has it.
CONTRACT: dict[str, dict[str, str]] = {
    EVICTION: {
        _SCHEDULER: "kv_cache_manager connector policy vllm_config schedule shutdown",
        "v1.core.kv_cache_manager.KVCacheManager": """
            allocate_slots(request,num_new_tokens,num_new_computed_tokens)
            allocate_slots(request,num_new_tokens,num_external_computed_tokens=) free(request)
            pop_blocks_for_free(request) reset_prefix_cache() block_pool coordinator
            remove_skipped_blocks(request_id,processed_computed_tokens)""",
        "v1.core.kv_cache_coordinator.KVCacheCoordinator": """
            single_type_managers retention_interval enable_partial_hash_hits""",
        f"{_MANAGERS}.SingleTypeKVCacheManager": """
            block_size num_cached_block manager_config prefix_cacheable""",
        f"{_MANAGERS}.SlidingWindowManager.Params": "sliding_window",
        f"{_MANAGERS}.ChunkedLocalAttentionManager.Params": "attention_chunk_size",
        f"{_MANAGERS}.MambaManager.Params": "num_prefill_checkpoint_blocks",
        "v1.kv_cache_interface.ManagerConfig": "params",
        "v1.core.block_pool.BlockPool": """
            cache_full_blocks(request,blocks,num_cached_blocks,num_full_blocks,block_size,kv_cache_group_id)
            cache_partial_block(request,block,num_tokens,kv_cache_group_id,block_size)
            _maybe_evict_cached_block(block) deprioritize_blocks(blocks) unpin_blocks
            evict_blocks(block_ids) free_blocks(ordered_blocks) touch(blocks) reset_prefix_cache()
            get_num_free_blocks() blocks free_block_queue hash_block_size num_gpu_blocks""",
        "v1.core.kv_cache_utils.FreeKVCacheBlockQueue": """
            popleft_n(n) remove(block) get_all_free_blocks() num_free_blocks
            insert_before_cached iter_blocks_after""",
        "v1.core.kv_cache_utils.KVCacheBlock": "block_id block_hash block_hash_num_tokens ref_cnt",
        "v1.request.Request": """
            request_id arrival_time block_hashes cache_salt lora_request priority status
            num_computed_tokens num_output_tokens num_prompt_tokens num_tokens is_finished()
            prefix_cache_hit_limit trace_headers""",
        "v1.request.RequestStatus": "FINISHED_ABORTED",
        "v1.engine.core.EngineCore": "scheduler reset_prefix_cache(reset_connector=)",
        "config.VllmConfig": "additional_config diffusion_config kv_transfer_config",
        "config.CacheConfig": "prefix_cache_retention_interval prefix_match_unit",
        "config.SchedulerConfig": "get_scheduler_cls() max_num_batched_tokens max_num_seqs",
        "config.ParallelConfig": "data_parallel_index",
    },
    ADMISSION: {
        _SCHEDULER: """
            add_request(request) _free_request(request) _next_waiting_queue(take_async_kv)
            _handle_blocked_waiting_request(request) async_kv_waiting current_step
            max_num_scheduled_tokens requests running waiting
            update_from_output(scheduler_output,model_runner_output)
            _mamba_block_aligned_split(request,num_new_tokens,num_new_local_computed_tokens,num_external_computed_tokens)
            need_mamba_block_aligned_split num_prefill_lookahead scheduler_config
            grammar_compile_error_reqs max_num_running_reqs""",
        "outputs.RequestError": "code message retryable",
        "config.SchedulerConfig": "enable_chunked_prefill",
        "v1.core.sched.output.SchedulerOutput": """
            num_scheduled_tokens total_num_scheduled_tokens scheduled_spec_decode_tokens
            scheduled_cached_reqs scheduled_new_reqs""",
        "v1.core.sched.output.CachedRequestData": "req_ids num_computed_tokens",
        "v1.core.sched.output.NewRequestData": "req_id num_computed_tokens",
        "v1.core.sched.request_queue.SchedulingPolicy": "PRIORITY",
        "v1.core.sched.request_queue.RequestQueue": """
            peek_request() pop_request() remove_request(request)""",
        "v1.core.kv_cache_manager.KVCacheManager": "prefix_cache_lookup_enabled(request)",
        "v1.request.Request": "has_encoder_inputs kv_transfer_params session_id",
        "v1.request.RequestStatus": "PREEMPTED RUNNING WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR",
    },
    CPU_TIER: {
        f"{_OFFLOADING}_connector.OffloadingConnector": "connector_scheduler",
        f"{_OFFLOADING}.scheduler.OffloadingConnectorScheduler": """
            manager _block_id_to_pending_jobs""",
        "v1.kv_offload.cpu.manager.CPUOffloadingManager": "_policy",
        "v1.kv_offload.cpu.policies.lru.LRUCachePolicy": """
            on_request_access(keys,req_context) insert(key,chunk,req_context) evict(n,protected)
            remove(key) clear() cache_capacity chunks""",
        "v1.kv_offload.cpu.policies.base.ChunkStatus": "ref_cnt retained",
        "v1.kv_offload.base.ReqContext": "req_id get_offload_key_position",
    },
    DRAIN: {
        _SCHEDULER: "finish_requests(request_ids,finished_status)",
        "v1.engine.core.EngineCoreProc": """
            _handle_shutdown() is_running()
            _send_finish_outputs_to_client(req_ids,client_index,finish_reason,error)""",
        "v1.engine.async_llm.AsyncLLM": "errored shutdown",
        "v1.engine.FinishReason": "ERROR",
        "v1.request.Request": "client_index",
        "v1.request.RequestStatus": "FINISHED_ERROR",
        "outputs.RequestError": "code message retryable",
    },
    BACKLOG: {
        _SCHEDULER: "get_request_counts() pp_microbatch_cap scheduler_config",
        "config.SchedulerConfig": """
            long_prefill_token_threshold prefill_schedule_interval
            max_num_queued_reqs max_num_queued_tokens""",
        "v1.core.sched.pp_utils.PPMicrobatchCap": "apply",
        "v1.core.sched.dp_prefill_hold.PrefillHold?": "local_row",
        "v1.engine.async_llm.AsyncLLM": """
            check_admission(n) get_num_queued_tokens() get_num_unfinished_requests()
            admission_stats scheduler_config""",
    },
    CALLS: {
        "v1.engine.async_llm.AsyncLLM": "generate log_requests",
        "v1.engine.core_client.AsyncMPClient": "add_request_async(request)",
        "v1.engine.EngineCoreRequest": "request_id sampling_params trace_headers",
        "sampling_params.SamplingParams": "max_tokens output_kind",
        "sampling_params.RequestOutputKind": "FINAL_ONLY",
    },
    ROUTES: {
        "v1.engine.async_llm.AsyncLLM": "engine_core",
        "v1.engine.core_client.AsyncMPClient": "client_count core_engines _call_utility_async",
        "utils.argparse_utils.FlexibleArgumentParser": "load_config_file(file_path)",
        "envs": "VLLM_USE_RUST_FRONTEND VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS",
        "entrypoints.cli.main": "main",
    },
    PLANNER: {
        "": "AsyncEngineArgs",
        "config": "set_current_vllm_config",
        "distributed.parallel_state": "_WORLD _TP _EP _DCP _PP _DP _PCP",
        "distributed.utils": "get_pp_indices",
        "entrypoints.cli.serve": "make_arg_parser",
        "model_executor.model_loader.utils": "initialize_model",
        "model_executor.models.registry": "_run_in_subprocess",
        "model_executor.models.utils": "extract_layer_index",
        "platforms": "current_platform",
        "platforms.interface": "DeviceCapability",
        "utils.torch_utils": "set_default_torch_dtype",
        "v1.attention.backends.utils": "resolve_kv_cache_layout",
        "v1.core.kv_cache_planning": """
            get_global_kv_cache_groups resolve_mamba_block_size
            plan_kv_cache|get_kv_cache_configs""",
        "v1.core.kv_cache_utils": "resolve_kv_cache_block_sizes",
        "v1.worker.gpu.attn_utils": "get_kv_cache_layer_configs",
        "v1.worker.worker_base": "get_current_attn_backends get_supported_kv_cache_layouts",
        "v1.worker.workspace": "init_workspace_manager",
    },
    RENDERER: {
        "config": "ModelConfig VllmConfig",
        "renderers": "renderer_from_config",
        "renderers.online_renderer.OnlineRenderer": """
            render_chat(request) render_responses(request) use_harmony parser""",
        "entrypoints.openai.chat_completion.protocol": "ChatCompletionRequest",
        "entrypoints.openai.responses.protocol": "ResponsesRequest",
        f"{_ANTHROPIC}.protocol": "AnthropicMessagesRequest",
        f"{_ANTHROPIC}.serving.AnthropicServingMessages": """
            to_chat_completion_request _should_merge_inline_system""",
        f"{_ANTHROPIC}.serving.DisabledThinkingEffortResolver": "resolve_for",
    },
    TRIALS: {
        "": "EngineArgs LLM SamplingParams",
        f"{_OFFLOADING}.common": "OffloadingConnectorMetadata OffloadingWorkerMetadata",
        "platforms": "builtin_platform_plugins",
        "platforms.cpu": "CpuPlatform",
        "platforms.interface": "CpuArchEnum",
        "sampling_params": "RequestOutputKind SamplingParams",
        "v1.attention.backend": "AttentionBackend AttentionImpl AttentionMetadataBuilder",
        "v1.core.sched.output.NewRequestData": "prefill_token_ids",
        "v1.executor.abstract.Executor": "_init_executor get_kv_cache_layer_configs",
        "v1.kv_cache_interface": "AttentionSpec KVCacheLayout MambaSpec",
        "v1.outputs": "KVConnectorOutput ModelRunnerOutput",
        "v1.simple_kv_offload.metadata": "SimpleCPUOffloadMetadata SimpleCPUOffloadWorkerMetadata",
        "v1.worker.cpu_worker": "CPUWorker",
    },
}

# The private methods that the hooks wrap.
NEXT_WAITING_QUEUE, FREE_REQUEST = "_next_waiting_queue", "_free_request"
EVICT_CACHED_BLOCK, HANDLE_SHUTDOWN = "_maybe_evict_cached_block", "_handle_shutdown"
SPLIT_CHUNK = "_mamba_block_aligned_split"


def least_chunk(scheduler: Any) -> int:
    """Return the shortest chunk that vLLM never cuts to nothing, which would stall its queue."""
    alignment = getattr(scheduler, "prefill_chunk_alignment", 1)  # It came with 0.36.
    block = scheduler.cache_config.block_size * scheduler.need_mamba_block_aligned_split
    return max(block, 2 * scheduler.num_prefill_lookahead, 2 * alignment)


def check_grammar(scheduler: Any, request: VllmRequest) -> None:
    """Have vLLM look at a waiting request's grammar, and fail the request if that is invalid."""
    scheduler._handle_blocked_waiting_request(request)


def refuse_after_step(scheduler: Any, request: VllmRequest, message: str) -> None:
    """Have vLLM end a waiting request with a retryable error, once it takes in a step's output."""
    from vllm.outputs import RequestError

    error = RequestError(code="overloaded", message=message, retryable=True)
    scheduler.grammar_compile_error_reqs[request.request_id] = error


def refuse(core: Any, requests: Iterable[VllmRequest], message: str) -> None:
    """End waiting requests with an error that vLLM's front end turns into HTTP 503."""
    from vllm.outputs import RequestError
    from vllm.v1.engine import FinishReason
    from vllm.v1.request import RequestStatus

    by_client = defaultdict(list)
    for request in requests:
        by_client[request.client_index].append(request.request_id)
    error = RequestError(code="shutting_down", message=message, retryable=True)
    for client, names in by_client.items():
        core.scheduler.finish_requests(names, RequestStatus.FINISHED_ERROR)
        core._send_finish_outputs_to_client(names, client, FinishReason.ERROR, error)


def is_background(task: Any) -> bool:
    """Tell whether an asyncio task makes a response whose call has already been answered."""
    return task.get_name().startswith("create_")


def call_engines(client: Any, method: str, *arguments: object) -> list[Awaitable[Any]]:
    """Call a method of each engine behind an `AsyncLLM`. An engine answers between its steps."""
    call, engines = client.engine_core._call_utility_async, client.engine_core.core_engines
    return [call(method, *arguments, engine=engine) for engine in engines]


def tier_policy_of(scheduler: VllmScheduler) -> Any:
    """Return the eviction policy of an `OffloadingConnector`'s CPU tier."""
    return scheduler.connector.connector_scheduler.manager._policy


def copies_of(scheduler: VllmScheduler) -> Mapping[int, object]:
    """Return a live view of the ids of the GPU's blocks that are on their way to a CPU tier."""
    return scheduler.connector.connector_scheduler._block_id_to_pending_jobs


def plan_pool(config: Any, stages: list[Any], memory: list[int], groups: list[Any]) -> Any:
    """Return the `KVCacheConfig` that vLLM would give its scheduler."""
    from vllm.v1.core import kv_cache_planning, kv_cache_utils

    if hasattr(kv_cache_planning, "plan_kv_cache"):
        return kv_cache_planning.plan_kv_cache(config, stages, memory, groups)[0]
    pools = kv_cache_planning.get_kv_cache_configs(config, stages, memory, groups)
    return kv_cache_utils.generate_scheduler_kv_cache_config(pools)


def set_process_groups(group_of: Callable[[int], Any], tensor: int, decode_context: int) -> None:
    """Give vLLM a stand-in for each of its process groups, which `group_of` makes from a size."""
    from vllm.distributed import parallel_state

    sizes = dict.fromkeys(("_WORLD", "_TP", "_EP"), tensor) | {"_DCP": decode_context}
    for name, size in (sizes | dict.fromkeys(("_PP", "_DP", "_PCP"), 1)).items():
        setattr(parallel_state, name, group_of(size))


def inspect_models_here() -> None:
    """Keep vLLM from inspecting a model's class in another process, which takes as long again."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def online_renderer(config: Any, renderer: Any) -> Any:
    """Return vLLM's renderer of requests, with the model's own chat template."""
    from vllm.renderers.online_renderer import OnlineRenderer

    template = {"chat_template": None, "chat_template_content_format": "auto"}
    if "chat_template" not in inspect.signature(OnlineRenderer).parameters:
        template = {}
    return OnlineRenderer(config, renderer, request_logger=None, enable_auto_tools=True, **template)


def merges_inline_system(renderer: Any) -> bool:
    """Tell whether vLLM moves an Anthropic request's later system messages into its first."""
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    return AnthropicServingMessages._should_merge_inline_system(renderer)
