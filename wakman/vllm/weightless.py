"""A vLLM executor with no model. The scheduler, the block pool and all above them are real."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from wakman.cache.timing import Timing

_UNSCRIPTED_TOKEN = 0

# What a worker would answer to each call that vLLM makes of it.
_WORKER_ANSWERS: dict[str, Any] = {
    "determine_available_memory": 2**40,  # Never allocated.
    "get_supported_kv_cache_layouts": ["LBHNC"],
    "get_supported_tasks": ("generate",),
    "initialize_from_config": None,
    "reset_encoder_cache": None,
    "reset_mm_cache": None,
    "set_kv_cache_layout": None,
    "shutdown": None,
    "synchronize_device": None,
    "update_max_model_len": None,
}


@dataclass(slots=True)
class _Reply:
    script: list[int] | None
    uncomputed: int
    """Tokens that must still be scheduled before the next can be sampled."""
    sampled: int
    due_from: float
    """When the reply would have begun, had it always kept the pace."""


class WeightlessExecutor(Executor):
    """Generates a request's `trace_decode_token_ids`: one a step, or all that `pace` makes due."""

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        self._replies: dict[str, _Reply] = {}
        self._output: Any = None
        self.pace(Timing(), lambda: 0.0, 0.0)

    def pace(self, timing: Timing, clock: Callable[[], float], tick_seconds: float) -> None:
        """Follow `timing` by this clock, which moves on by `tick_seconds` after each step."""
        self._timing, self._clock, self._tick_seconds = timing, clock, tick_seconds

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        block_size = self.cache_config.block_size
        layer = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.half)
        return [{"attention": FullAttentionManager.layer_config(layer)}]

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def check_health(self) -> None:
        """There is no worker that could fail."""

    def collective_rpc(self, method: str, *_: Any, non_block: bool = False, **__: Any) -> Any:
        if method not in _WORKER_ANSWERS:
            raise NotImplementedError(f"the weightless executor cannot {method}")
        return _deliver([_WORKER_ANSWERS[method]], non_block)

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        now = self._clock()
        for name in scheduler_output.finished_req_ids:
            self._replies.pop(name, None)
        for request in scheduler_output.scheduled_new_reqs:  # Resumed ones too.
            sampled = len(request.prefill_token_ids) - len(request.prompt_token_ids)
            self._replies[request.req_id] = _Reply(
                request.sampling_params.trace_decode_token_ids,
                len(request.prefill_token_ids) - request.num_computed_tokens,
                sampled,
                now + self._timing.prefill_seconds - sampled * self._timing.seconds_per_token,
            )
        scheduled = scheduler_output.num_scheduled_tokens
        tokens = [
            self._sample(self._replies[name], count, now) for name, count in scheduled.items()
        ]
        self._output = ModelRunnerOutput(req_ids=list(scheduled), sampled_token_ids=tokens)
        # On None, vLLM asks `sample_tokens` for the output. It does not for an empty step.
        return _deliver(None if scheduled else self._output, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return _deliver(self._output, non_block)

    def _sample(self, reply: _Reply, scheduled_tokens: int, now: float) -> list[int]:
        reply.uncomputed -= scheduled_tokens
        if reply.uncomputed > 0:
            return []
        tokens = [_UNSCRIPTED_TOKEN]
        if reply.script:
            due = int((now + self._tick_seconds - reply.due_from) / self._timing.seconds_per_token)
            # The last token comes alone, so that all before it are computed and can be cached.
            end = max(min(due, len(reply.script) - 1), reply.sampled + 1)
            tokens = reply.script[reply.sampled : end]
        reply.sampled += len(tokens)
        reply.uncomputed = len(tokens)
        return tokens


def _deliver(result: Any, as_future: bool) -> Any:
    if not as_future:
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future
