"""Starts an unmodified vLLM in this process, with a pool of an exact size, and drives its steps."""

import gc
import json
import logging
import mmap
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wakman.cache.layout import FULL, Layout, PlannedLayout, group_count, groups_in
from wakman.errors import WakmanError, one_line
from wakman.names import CPU_PLATFORM_VARIABLE, STEP_TOKENS
from wakman.vllm.connectors import TIER_POLICY
from wakman.vllm.entry_points import WEIGHTLESS_EXECUTOR
from wakman.vllm.layouts import manager_for
from wakman.vllm.platforms import is_on_cpu, only_our_platform
from wakman.vllm.protocols import VllmRequest

WEIGHTLESS_MODEL = Path(__file__).parent / "weightless_model"
WEIGHTLESS_GROUPS = "_WAKMAN_WEIGHTLESS_GROUPS"
"""The variable in which the weightless executor finds a `Manager` for each group, as JSON."""
WEIGHTLESS_COSTS = "_WAKMAN_WEIGHTLESS_COSTS"
"""The variable in which `serve` gives that executor the costs of a step on the wall clock, as JSON.
In the additional config, either would be lost to any that the user gives."""

NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_DEFAULT_ENVIRONMENT = NO_TELEMETRY | LOOPBACK | {"VLLM_LOGGING_LEVEL": "ERROR"}
_UNLIMITED_REQUESTS = 65_536
_WEIGHTLESS_TOKEN_BYTES = 32

Pace = tuple[float, float]
"""The seconds that a request's prefill takes, and those for each token."""


class Script(NamedTuple):
    """What a request tells the weightless executor."""

    reply: list[int]
    pace: Pace | None


def tier_options(blocks: int, block_size: int) -> dict[str, Any]:
    """Return the options that give a weightless engine a CPU tier, which we can govern."""
    pages = -(-block_size * _WEIGHTLESS_TOKEN_BYTES // mmap.PAGESIZE)  # vLLM rounds a chunk up.
    extra = {"cpu_bytes_to_use": blocks * pages * mmap.PAGESIZE, **TIER_POLICY}
    transfer = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    return {"kv_transfer_config": transfer | {"kv_role": "kv_both"}}


class InProcessVllm:
    """A vLLM engine whose pool has `capacity` usable blocks for each group, on average.

    Without a model, all but the forward pass is real, and the cache has the layout given.
    """

    def __init__(
        self,
        model: str | None,
        capacity: float,
        block_size: int,
        options: Mapping[str, Any],
        layout: Layout = FULL,
    ) -> None:
        on_cpu = prepare_environment(weightless=not model)
        self._weightless = not model
        self.geometry = (capacity, block_size, layout)
        try:
            self.llm = _start(model, capacity, block_size, layout, on_cpu, options)
        except WakmanError:
            raise
        except Exception as error:  # vLLM, pydantic and the hub each raise kinds of their own.
            cause = one_line(error)
            raise WakmanError(f"vLLM could not start {model or 'weightless'}: {cause}") from error
        finally:
            os.environ.pop(WEIGHTLESS_GROUPS, None)
        self._engine = self.llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        self.scheduler = self._core.scheduler
        self.cache_manager = self._core.scheduler.kv_cache_manager
        self.executor = self._core.model_executor
        self.max_tokens: int = self._engine.model_config.max_model_len
        self.by_priority: bool = self.scheduler.policy.name == "PRIORITY"
        self._running: set[str] = set()
        self._submitted = 0

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def submit(
        self, prompt: list[int], reply: list[int], pace: Pace | None = None, **request: Any
    ) -> str:
        """Queue a request that is bound to give this reply. Return its name.

        Weightless, it generates one token a step unless it has a `pace`. `request` goes to vLLM,
        and may give a `priority`, a `session_id` or `trace_headers`.
        """
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        script: dict[str, Any] = {"trace_decode_token_ids": reply}
        if self._weightless:
            script = {"extra_args": {"wakman": Script(reply, pace)}}
        parameters = SamplingParams(
            temperature=0,
            max_tokens=len(reply),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **script,
        )
        name = str(self._submitted)
        self._engine.add_request(
            name, {"type": "token", "prompt_token_ids": prompt}, parameters, **request
        )
        self._running.add(name)
        self._submitted += 1
        return name

    def step(self) -> list[Any]:
        """Return vLLM's outputs for the requests that finished."""
        outputs = self._engine.step()
        self._running.difference_update(output.request_id for output in outputs)
        return outputs

    @staticmethod
    def name_of(request: VllmRequest) -> str:
        """Return the name that `submit` gave one of the scheduler's requests."""
        return request.request_id.partition("-")[0]

    def output_tokens(self, name: str) -> int:
        requests = self.scheduler.requests.values()
        return sum(each.num_output_tokens for each in requests if self.name_of(each) == name)

    def abort(self, names: list[str]) -> None:
        self._engine.abort_request(names)
        self._running.difference_update(names)

    def clear(self) -> None:
        """Abort every request, and empty the pool."""
        self.abort(list(self._running))
        # A step in flight would end at a time on the old clock, and a connector's copies must end.
        while self._core.batch_queue or (
            self.scheduler.connector and self.scheduler.has_requests()
        ):
            if copies := getattr(self.executor, "copies", None):
                copies.hurry()
            self.step()
        if not self.llm.reset_prefix_cache(reset_connector=self.scheduler.connector is not None):
            raise RuntimeError("vLLM still holds blocks after every request was aborted")

    def close(self) -> None:
        self._engine.engine_core.shutdown()
        del self.llm, self._engine, self._core, self.scheduler, self.cache_manager, self.executor
        if not self._weightless:  # A collection is slow, and only weights are worth it.
            gc.collect()


def prepare_environment(weightless: bool) -> bool:
    """Return whether vLLM runs on our CPU platform. It chooses once, when it is first imported."""
    import torch

    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for logger in ("vllm", "torch.utils.cpp_extension"):  # These speak before vLLM sets a level.
        logging.getLogger(logger).setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    if "vllm" not in sys.modules and (weightless or not torch.cuda.is_available()):
        os.environ.setdefault(CPU_PLATFORM_VARIABLE, "1")
        os.environ |= only_our_platform(os.environ)

    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        raise WakmanError(
            f"vLLM found no device; set {CPU_PLATFORM_VARIABLE}=1 before it is imported, "
            "and add wakman_cpu to VLLM_PLUGINS if you set that"
        )
    return is_on_cpu()


def _start(
    model: str | None,
    capacity: float,
    block_size: int,
    layout: Layout,
    on_cpu: bool,
    options: Mapping[str, Any],
) -> Any:
    from vllm import LLM, EngineArgs

    from wakman.cache.size import Shape  # It needs numba, which a server can do without.

    shape = Shape(round(capacity * group_count(layout)), block_size, layout)
    pool_tokens, groups = shape.cache_tokens, groups_in(layout, block_size)
    settings: dict[str, Any] = {
        "model": model or str(WEIGHTLESS_MODEL),
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "enable_trace_replay": bool(model),
        "async_scheduling": False,
        "use_tqdm_on_load": False,
        "block_size": min(group.block_size for group in groups),
        "num_gpu_blocks_override": shape.capacity + 1,  # vLLM reserves one.
    }
    if layout.dense:
        settings["prefix_cache_retention_interval"] = None
    os.environ[WEIGHTLESS_GROUPS] = json.dumps(list(map(manager_for, groups)))
    if on_cpu or not model:
        settings |= {"enforce_eager": True, "dtype": "float32"}
    described = EngineArgs(**settings | dict(options)).create_model_config()
    steps = 2 if options.get("async_scheduling") else 1  # So many are in flight at once.
    longest = shape.longest_request(steps * options.get("max_num_batched_tokens", STEP_TOKENS))
    settings["max_model_len"] = min(described.max_model_len, longest)
    if not model:
        # As in the simulator, the pool alone limits what runs at once.
        settings |= {
            "distributed_executor_backend": WEIGHTLESS_EXECUTOR,
            "max_num_seqs": _UNLIMITED_REQUESTS,
            "max_num_batched_tokens": max(pool_tokens, _UNLIMITED_REQUESTS),
        }
        if isinstance(layout, PlannedLayout):  # There a chunk's length decides what is held.
            settings |= dict.fromkeys(("max_num_seqs", "max_num_batched_tokens"), STEP_TOKENS)
    elif on_cpu:
        from wakman.rig.cpu_platform import cpu_model_settings

        settings |= cpu_model_settings(described, pool_tokens + block_size)
    return LLM(**settings | dict(options))
