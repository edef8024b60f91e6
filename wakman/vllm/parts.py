"""The parts that the plugin keeps in an engine, and how the worker among them is put together."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from wakman.admission_config import admission_of
from wakman.cache.pool import Pool
from wakman.control.controller import OperatorCommand
from wakman.control.live import LiveControl
from wakman.control.log import logger
from wakman.control.predictor_keeper import PredictorKeeper
from wakman.control.prefill_account import PrefillAccount
from wakman.control.settings import Settings
from wakman.control.trials import try_selectors
from wakman.control.worker import Worker
from wakman.selection.monitor import EngineModel
from wakman.traffic.costs import REFERENCE, Costs
from wakman.traffic.recording.recorder import Recorder, StepLimits
from wakman.traffic.timing import Timing
from wakman.vllm.management import Management
from wakman.vllm.request_hooks import RequestHooks


class Parts(NamedTuple):
    requests: RequestHooks
    """The hooks that watch requests, and change nothing."""
    management: Management
    """The hooks that change what vLLM does, which are attached only while wakman manages."""
    worker: Worker
    """The thread that runs the shadows and the selector."""

    def close(self, wait: bool) -> None:
        self.requests.detach()
        self.worker.stop(wait)  # While we wait, it can save the live pool's predictor.
        self.management.detach()


def build_worker(
    settings: Settings,
    management: Management,
    command: OperatorCommand,
    recorder: Callable[[], Recorder | None],
    limits: StepLimits,
) -> Worker:
    """Try every selector, hand the pool to the first choice, and return a worker yet to start.

    `recorder` is called last, so that a start which fails leaves no file.
    """
    requests, prefill = management.requests, PrefillAccount(settings.costs)
    if prefill.problem:
        logger.warning("wakman models no seconds of prefill, because %s.", prefill.problem)
    model = EngineModel(_timing_of(prefill.costs or REFERENCE, limits), admission_of(settings))
    try_selectors(management.registry, requests.block_size, model)
    control = LiveControl(
        requests.shape,
        command,
        settings.guard_seconds,
        settings.max_tenants,
        prefill,
        management.stats,
        model,
        management.tier_shape,
        management.waits,
    )
    if management.pool_hooks:
        management.hand_over(control.controller.decision.arm)
        management.steer(control.controller.decision.steering)

    def pools() -> list[Pool]:
        live = [management.pool_hooks.pool] if management.pool_hooks else []
        return [*live, *control.controller.monitor.shadows.pools]

    keeper = PredictorKeeper(settings.predictor, pools)
    keeper.load()
    return Worker(control, recorder(), requests.clock, keeper, management.way_to_admit)


def open_recorder(
    settings: Settings, engine: int, management: Management, secret: str, limits: StepLimits
) -> Recorder | None:
    if not settings.record:
        return None
    requests = management.requests
    recorder = Recorder(
        Path(settings.record),
        engine,
        requests.shape,
        round(settings.record_mib * 2**20),
        secret,
        requests.clock(),
        limits,
        math.ceil(settings.record_total_mib * 2**20) if settings.record_total_mib else None,
        management.scheduling_policy,
    )
    logger.info("wakman is recording to %s.", recorder.path)
    return recorder


def _timing_of(costs: Costs, limits: StepLimits) -> Timing:
    tokens = limits.max_num_batched_tokens or Timing.max_num_batched_tokens
    seqs = min(limits.max_num_seqs or Timing.max_num_seqs, tokens)
    return Timing("batched", costs=costs, max_num_seqs=seqs, max_num_batched_tokens=tokens)
