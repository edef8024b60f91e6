"""The class for vLLM's --scheduler-cls. It loads numba late, so that it can serve without it."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from wakman.control.log import logger
from wakman.control.settings import given_settings, parse_settings, sources_of, stray_variables
from wakman.errors import WakmanError, one_line
from wakman.vllm.connectors import our_tier_policy
from wakman.vllm.contract import allows, fault_in, require, warn_if_untested
from wakman.vllm.entry_points import ENGINE_METHOD, SCHEDULER
from wakman.vllm.internals import DRAIN, EVICTION
from wakman.vllm.protocols import VllmScheduler
from wakman.vllm.shutdown import refuse_held_at_shutdown
from wakman.vllm.state import State
from wakman.vllm.status import Status, base_status, not_managing
from wakman.vllm.support import find_obstacle


class Scheduler:
    """Builds the scheduler that vLLM would have had, and attaches wakman to it as `.wakman`.

    A subclass of vLLM's own would lose async scheduling, and displace what some models need.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        config = keywords["vllm_config"] if "vllm_config" in keywords else arguments[0]
        given = given_settings(config.additional_config)
        for stray in stray_variables():
            logger.warning("%s.", stray)
        with our_tier_policy(config):
            scheduler = _stock_class(config, given.get("scheduler_cls"))(*arguments, **keywords)
        engine = config.parallel_config.data_parallel_index
        try:
            plugin = _start(engine, scheduler, config, given)
        except Exception as error:
            # No request has come yet, so the message can hold no block's hash.
            cause = str(error)
            if not isinstance(error, WakmanError):
                cause = f"{type(error).__name__}: {one_line(error)}"
            if given.get("on_error") != "stock":
                raise WakmanError(
                    f"wakman cannot start: {cause}. WAKMAN_ON_ERROR=stock serves without it"
                ) from None
            logger.error("wakman fell back to stock LRU until the next start: %s.", cause)
            plugin = _Unstarted(engine, cause)

        stock_shutdown = scheduler.shutdown

        def shutdown(*arguments: object, **keywords: object) -> object:
            plugin.close()
            return stock_shutdown(*arguments, **keywords)

        scheduler.wakman, scheduler.shutdown = plugin, shutdown
        return scheduler


class _Unstarted:
    """Answers for a plugin that could not start."""

    tier = admission_hooks = None

    def __init__(self, engine: int, reason: str) -> None:
        self._status = base_status(engine, State.FALLBACK, reason)

    def control(
        self, command: Mapping[str, Any], reset: Callable[[], bool], hurry: bool = True
    ) -> Status:
        return not_managing(self._status["reason"]) if command else self._status

    def close(self) -> None:
        """There is nothing to undo."""


def _start(engine: int, scheduler: VllmScheduler, config: Any, given: Mapping[str, Any]) -> Any:
    from vllm.v1.engine.core import EngineCore

    # vLLM looks up a call from the API server by its name on this class.
    setattr(EngineCore, ENGINE_METHOD, _control)
    from wakman.control.registry import Registry
    from wakman.traffic.recording.recorder import StepLimits
    from wakman.vllm.plugin import Plugin

    settings = parse_settings(given)
    registry = Registry(settings)
    require(EVICTION)
    warn_if_untested()
    if allows(DRAIN) if registry.has_gate else not fault_in(DRAIN):
        refuse_held_at_shutdown()
    obstacle = find_obstacle(config, scheduler.kv_cache_manager)
    if obstacle:
        logger.warning("wakman leaves eviction stock, because %s.", obstacle.reason)
    limits = StepLimits._make(getattr(config.scheduler_config, n) for n in StepLimits._fields)
    plugin = Plugin(engine)
    try:
        more = obstacle, limits, scheduler, sources_of(config.additional_config)
        plugin.start(scheduler.kv_cache_manager, settings, registry, *more)
    except Exception:
        plugin.close()
        raise
    return plugin


def _control(core: Any, command: dict[str, Any], hurry: bool = True) -> Status:
    """Answer the route, on the scheduler's thread, between steps."""
    plugin = core.scheduler.wakman

    def reset() -> bool:
        """Asked for both at once, vLLM would empty the tier even where it cannot empty the pool."""
        if not core.reset_prefix_cache():
            return False
        return not plugin.tier or core.reset_prefix_cache(reset_connector=True)

    return plugin.control(command, reset, hurry)


def _stock_class(config: Any, users_class: str | None) -> Any:
    scheduler_config = copy.copy(config.scheduler_config)
    scheduler_config.scheduler_cls = None if users_class == SCHEDULER else users_class
    if not users_class and config.diffusion_config is not None:
        kind = "DiffusionAsync" if scheduler_config.async_scheduling else "Diffusion"
        scheduler_config.scheduler_cls = f"vllm.v1.core.sched.diffusion_scheduler.{kind}Scheduler"
    return scheduler_config.get_scheduler_cls()
