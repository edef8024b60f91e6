"""A vLLM executor with no model. The scheduler, the block pool and all above them are real."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

from wakman.cache.layout import Group
from wakman.errors import WakmanError
from wakman.models.plan import Manager
from wakman.rig.copies import Copies
from wakman.rig.in_process import WEIGHTLESS_COSTS, WEIGHTLESS_GROUPS, Script
from wakman.vllm.layouts import manager_for

if TYPE_CHECKING:
    from wakman.rig.step_timer import StepTimer

_UNSCRIPTED_TOKEN = 0
_OFFLOADERS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_LAYER = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.half}

# What a worker would answer to each call that vLLM makes of it.
_WORKER_ANSWERS: dict[str, Any] = {
    "determine_available_memory": 2**40,  # Never allocated.
    "get_kv_connector_handshake_metadata": None,
    "get_supported_kv_cache_layouts": ["LBHNC"],
    "get_supported_tasks": ("generate",),
    "initialize_from_config": None,
    "notify_kv_cache_ready": None,
    "reset_encoder_cache": None,
    "reset_mm_cache": None,
    "set_kv_cache_layout": None,
    "shutdown": None,
    "supports_draft_weight_updates": False,
    "synchronize_device": None,
    "update_max_model_len": None,
}


@dataclass(slots=True)
class _ScriptedReply:
    script: list[int] | None
    pace: tuple[float, float] | None
    prompt_tokens: int
    uncomputed: int = 0
    """Tokens that must still be scheduled before the next can be sampled."""
    sampled: int = 0
    due_from: float = 0.0
    """When the reply would have begun, had it always kept the pace."""

    def begin(self, sampled: int, computed_tokens: int, now: float) -> None:
        prefill_seconds, seconds_per_token = self.pace or (0, 0)
        self.sampled, self.uncomputed = sampled, self.prompt_tokens + sampled - computed_tokens
        self.due_from = now + prefill_seconds - sampled * seconds_per_token


class WeightlessExecutor(Executor):
    """Generates a scripted reply: a token a step, or all that its pace makes due.

    With a `timer`, a step's output comes when a GPU would have it, and steps queue as on a GPU.
    """

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        self._replies: dict[str, _ScriptedReply] = {}
        self._output: Any = None
        self.was_idle = False
        """Whether the last step computed nothing."""
        self.keep_time(lambda: 0.0, 0.0)
        self.timer, self.copies = _wall_clock_timer(), None
        transfer = self.vllm_config.kv_transfer_config
        if transfer and transfer.kv_connector in _OFFLOADERS:
            self.copies = Copies([each.block_size for each in self._managers()])

    def keep_time(self, clock: Callable[[], float], tick_seconds: float) -> None:
        """Pace replies by this clock, which moves on by `tick_seconds` after each step."""
        self._clock, self._tick_seconds = clock, tick_seconds

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        """Give vLLM a layer for each group, all with one page size, so that it plans those."""
        found, layers = self._managers(), []
        largest = max(each.block_size for each in found)
        page = {
            "page_size_padded": specs.AttentionSpec(block_size=largest, **_LAYER).page_size_bytes
        }
        for name, size, params in found:
            spec: Any = specs.AttentionSpec(block_size=size, **_LAYER, **page)
            if name == "MambaManager":
                spec = specs.MambaSpec(
                    block_size=size, shapes=((1,),), dtypes=(torch.half,), **page
                )
            layers.append(_manager_class(name).layer_config(spec, **params))
        return [{f"layers.{index}.attention": layer for index, layer in enumerate(layers)}]

    def _managers(self) -> list[Manager]:
        if given := os.environ.get(WEIGHTLESS_GROUPS):
            return list(map(Manager._make, json.loads(given)))
        return [manager_for(Group("full", self.cache_config.block_size))]

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def check_health(self) -> None:
        """Do nothing, since there is no worker that could fail."""

    def collective_rpc(self, method: str, *_: Any, non_block: bool = False, **__: Any) -> Any:
        if method not in _WORKER_ANSWERS:
            raise NotImplementedError(f"the weightless executor cannot {method}")
        return _deliver([_WORKER_ANSWERS[method]], non_block)

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        now = self._clock()
        for name in scheduler_output.finished_req_ids:
            self._replies.pop(name, None)
        for request in scheduler_output.scheduled_new_reqs:
            script = (request.sampling_params.extra_args or {}).get("wakman")
            if not isinstance(script, Script):  # A request over HTTP has no script.
                script = Script([], None)
            reply = _ScriptedReply(*script, len(request.prompt_token_ids))
            # A request that resumes comes as a new one, with its reply so far.
            sampled = len(request.prefill_token_ids) - reply.prompt_tokens
            reply.begin(sampled, request.num_computed_tokens, now)
            self._replies[request.req_id] = reply
        scheduled = scheduler_output.num_scheduled_tokens
        tokens = [
            self._sample(self._replies[name], count, now) for name, count in scheduled.items()
        ]
        fields: dict[str, Any] = {"req_ids": list(scheduled), "sampled_token_ids": tokens}
        timer, self.was_idle = self.timer, not scheduled
        start = timer.free_time() if timer else now
        self._wait = timer.start(scheduler_output) if timer and scheduled else _no_wait
        if self.copies:
            end, per_token = (timer.free_time(), timer.costs.per_loaded) if timer else (now, 0.0)
            metadata = scheduler_output.kv_connector_metadata
            fields["kv_connector_output"] = self.copies.step(metadata, start, end, per_token)
        self._output = ModelRunnerOutput(**fields)
        # After None, vLLM calls `sample_tokens` for the output, except in an empty step.
        return _deliver(None if scheduled else self._output, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return _deliver(self._output, non_block, self._wait)

    def _sample(self, reply: _ScriptedReply, scheduled_tokens: int, now: float) -> list[int]:
        reply.uncomputed -= scheduled_tokens
        if reply.uncomputed > 0:
            return []
        tokens = [_UNSCRIPTED_TOKEN]
        if reply.script:
            end = reply.sampled + 1
            if reply.pace:
                due = int((now + self._tick_seconds - reply.due_from) / max(reply.pace[1], 1e-9))
                # The last token comes alone, so that all before it are computed and can be cached.
                end = max(min(due, len(reply.script) - 1), end)
            tokens = reply.script[reply.sampled : end]
        reply.sampled += len(tokens)
        reply.uncomputed = len(tokens)
        return tokens


def _manager_class(name: str) -> Any:
    """Return vLLM's cache manager of this name, and no other object, as a file may give it."""
    found = getattr(managers, name, None)
    if not (isinstance(found, type) and issubclass(found, managers.SingleTypeKVCacheManager)):
        raise WakmanError(f"this vLLM has no cache manager {name!r}")
    return found


def _wall_clock_timer() -> "StepTimer | None":
    if not (terms := os.environ.get(WEIGHTLESS_COSTS)):
        return None
    # Imported late, so that a server which may serve stock can start without numba.
    from wakman.rig.step_timer import StepTimer
    from wakman.traffic.costs import Costs

    return StepTimer(Costs(**json.loads(terms)))


class _DelayedFuture(Future[Any]):
    """A future whose result is known at once, but is handed over only after `wait`."""

    def __init__(self, result: Any, wait: Callable[[], None]) -> None:
        super().__init__()
        self.set_result(result)
        self._wait = wait

    def result(self, timeout: float | None = None) -> Any:
        self._wait()
        return super().result(timeout)


def _no_wait() -> None:
    """Return at once, for a result that is due now."""


def _deliver(result: Any, as_future: bool, wait: Callable[[], None] = _no_wait) -> Any:
    later = _DelayedFuture(result, wait)
    return later if as_future else later.result()
