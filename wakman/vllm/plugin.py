"""The plugin: wakman inside one vLLM engine. It joins the parts, and makes the switches.

After a fault it leaves vLLM as stock. All here runs on the scheduler's thread.
"""

import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from wakman.admission.tallies import Tallies
from wakman.cache.layout import Layout, groups_in
from wakman.cache.pool import Pool
from wakman.cache.tier import Tier
from wakman.control.controller import Decision, Orders
from wakman.control.live import LiveControl
from wakman.control.log import describe, logger
from wakman.control.predictor_keeper import PredictorKeeper
from wakman.control.prefill_account import PrefillAccount
from wakman.control.registry import Registry
from wakman.control.samples import Sample
from wakman.control.settings import RECORD_KEY_VARIABLE, Settings
from wakman.control.trials import try_admission, try_selectors
from wakman.control.worker import Worker
from wakman.errors import unknown
from wakman.policies.registry import LRU, Arm, evictions_of, names_admission
from wakman.selection.monitor import EngineModel
from wakman.traffic.costs import Costs
from wakman.traffic.recording.recorder import Recorder, StepLimits
from wakman.traffic.recording.tenants import TenantKeyer
from wakman.traffic.timing import Timing
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.connectors import (
    copies_of,
    doubt_about,
    keeps_lru,
    tier_blocks,
    tier_policy_of,
    unknown_connector,
)
from wakman.vllm.pool_hooks import OrderNeededError, PoolHooks
from wakman.vllm.request_hooks import RequestHooks
from wakman.vllm.status import admission_status, base_status
from wakman.vllm.support import Obstacle
from wakman.vllm.tier_hooks import TierHooks

_RECENT_SWITCHES = 50


class Plugin:
    """Its `mode` is `managing`, `observing`, `stock` (a set-up left alone) or `fallback`."""

    def __init__(self, engine: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self.engine, self._clock = engine, clock
        self.mode, self.reason = "stock", ""
        self.request_hooks: RequestHooks | None = None
        self.pool_hooks: PoolHooks | None = None
        self.admission_hooks: AdmissionHooks | None = None
        self.tier_hooks: TierHooks | None = None
        self.worker: Worker | None = None
        self._arm, self._selector = LRU, ""
        self._applied: Decision | None = None
        self._switches = self._fallbacks = 0
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_SWITCHES)

    @property
    def tier(self) -> Tier | None:
        """Our model of the CPU tier, where we manage that."""
        return self.tier_hooks.tier if self.tier_hooks else None

    def start(
        self,
        manager: Any,
        settings: Settings,
        registry: Registry,
        obstacle: Obstacle | None = None,
        step_limits: StepLimits | None = None,
        scheduler: Any = None,
    ) -> None:
        """Attach to vLLM, whose pool must be empty, and compile all that may run later.

        Only admission, the features of the load and a CPU tier need the `scheduler`.
        """
        self._registry, self._selector = registry, settings.selector
        self.reason = obstacle.reason if obstacle else ""
        if obstacle and not obstacle.can_observe:
            return
        secret = os.environ.get(RECORD_KEY_VARIABLE) or secrets.token_hex()
        key_tenant = TenantKeyer(secret) if settings.max_tenants else None
        self.request_hooks = hooks = RequestHooks(
            manager, self._clock, self._put, self._apply_decision, self.fall_back, key_tenant
        )
        prefill, limits = PrefillAccount(settings.costs), step_limits or StepLimits()
        if prefill.problem:
            logger.warning("wakman models prefill with `reference`, because %s.", prefill.problem)
        model = EngineModel(_timing_of(prefill.costs, limits), settings.max_hold)
        try_selectors(registry, hooks.block_size, model)
        cpu_blocks = _cpu_blocks(scheduler, hooks.layout)
        if cpu_blocks and hasattr(tier_policy := tier_policy_of(scheduler), "hooks"):
            hooks.tier_policy = tier_policy
        if not (obstacle or settings.observe):
            copying = copies_of(scheduler) if cpu_blocks else ()
            self.pool_hooks = PoolHooks(hooks, self.fall_back, copying=copying)
            if hooks.tier_policy:
                pinned = LRU if keeps_lru(scheduler.vllm_config) else None
                self.tier_hooks = TierHooks(scheduler, hooks, pinned, self.fall_back)
                how = "keeps LRU, as asked" if pinned else "evicts as the pool does"
                logger.info("wakman follows a CPU tier of %d blocks, which %s.", cpu_blocks, how)
            self._evict_by(LRU, warm=False)
            for arm in [*evictions_of(registry.policies.values()), LRU]:  # Each keeps its memory.
                self._evict_by(arm)
        orders = Orders(registry.selectors[settings.selector], None if self.pool_hooks else LRU)
        if registry.has_gate:
            self._attach_admission(scheduler, settings.max_hold)
        control = LiveControl(
            hooks.shape,
            orders,
            settings.guard_seconds,
            settings.max_tenants,
            prefill,
            self._tallies,
            model,
            cpu_blocks,
        )
        if self.pool_hooks:
            self._applied = control.controller.decision
            self._hand_over(self._applied.arm)
        recorder = self._open_recorder(settings, hooks, secret, limits)
        keeper = PredictorKeeper(settings.predictor, partial(self._pools, control))
        keeper.load()
        self.worker = Worker(control, recorder, self._clock, keeper)
        self.worker.start()
        self.mode = "managing" if self.pool_hooks else "observing"
        logger.info(
            "wakman is %s %d blocks of %d tokens, with %s over %s.",
            *(self.mode, hooks.capacity, hooks.block_size, settings.selector),
            ", ".join(arm.name for arm in orders.selector.arms),
        )

    def close(self, wait: bool = True) -> None:
        """Leave vLLM as stock."""
        for part in (self.admission_hooks, self.tier_hooks, self.pool_hooks, self.request_hooks):
            if part:
                part.detach()
        if self.worker:
            self.worker.stop(wait)  # While we wait, it can save the live pool's predictor.
        self.pool_hooks = self.admission_hooks = self.tier_hooks = None

    def fall_back(self, error: Exception) -> None:
        if self.mode == "fallback":
            return
        self.reason = describe(error)
        if isinstance(error, OrderNeededError) and self.worker:
            for part in (self.admission_hooks, self.tier_hooks):
                if part:
                    part.detach()
            self.mode, self.pool_hooks = "observing", None
            self.admission_hooks = self.tier_hooks = None
            self.worker.orders = self.worker.orders._replace(pinned=LRU)
            logger.warning("wakman leaves eviction stock, because %s.", self.reason)
            return
        self.mode = "fallback"
        self._fallbacks += 1
        self.close(wait=False)
        logger.error("wakman fell back to stock LRU until the next start: %s.", self.reason)

    def control(self, command: Mapping[str, Any], reset: Callable[[], bool]) -> dict[str, Any]:
        """Obey a PUT's body, if any. Return the status, or an `error` with its HTTP `code`."""
        try:
            self._apply_decision()
            if self.worker:
                self.worker.hurry()  # Someone is watching, and may soon ask again.
            if command and (refusal := self._obey(command, reset)):
                return refusal
        except Exception as error:
            self.fall_back(error)
            if command:
                return {"code": 409, "error": f"wakman fell back to stock LRU: {self.reason}"}
        return self.status()

    def status(self) -> dict[str, Any]:
        status = base_status(self.engine, self.mode, self.reason) | {
            "policy": self._arm.name if self.pool_hooks else "stock",
            "switches": self._switches,
            "recent_switches": list(self._recent),
            "fallbacks": self._fallbacks,
        }
        hooks, worker = self.request_hooks, self.worker
        if hooks is None or worker is None:
            return status
        recorder = worker.recorder
        return status | {
            "selector": self._selector,
            "pinned": bool(self.pool_hooks and worker.orders.pinned),
            "policies": list(self._registry.policies),
            "selectors": list(self._registry.selectors),
            "cache_tokens": hooks.shape.cache_tokens,
            "layout": hooks.layout._asdict(),
            "groups": [group._asdict() for group in groups_in(hooks.layout, hooks.block_size)],
            "block_size": hooks.block_size,
            "free_blocks": hooks.blocks.get_num_free_blocks(),
            "requests": hooks.requests,
            "prompt_tokens": hooks.prompt_tokens,
            "hit_tokens": hooks.hit_tokens,
            "shed_requests": worker.shed,
            "recording": recorder and recorder.report(),
            "admission": self.admission_hooks
            and admission_status(self.admission_hooks.gate, self._clock()),
            **worker.report,
        }

    def _attach_admission(self, scheduler: Any, max_hold: float) -> None:
        if not (self.request_hooks and self.pool_hooks):
            logger.warning("wakman leaves admission stock, since it does not manage the pool.")
            return
        for arm in self._registry.policies.values():
            try_admission(arm)
        parts = scheduler, self.request_hooks, self.pool_hooks
        self.admission_hooks = hooks = AdmissionHooks(*parts, max_hold, self.fall_back, self.tier)
        for arm in [*self._registry.policies.values(), LRU]:  # Each is compiled now.
            hooks.gate.switch(arm.admission)
        if not names_admission(self._registry.policies.values()):
            logger.info("wakman follows the queue for the selector, and reorders no request.")
        elif hooks.may_hold:
            logger.info("wakman may reorder requests, and hold one for up to %g s.", max_hold)
        else:
            logger.warning("wakman may reorder requests, but holds none behind this KV connector.")

    def _tallies(self) -> Tallies | None:
        """The worker's thread calls this. The gate holds the GIL while it changes them."""
        hooks = self.admission_hooks
        return hooks.gate.tallies() if hooks else None

    def _hand_over(self, arm: Arm, warm: bool = True) -> None:
        if arm.eviction != self._arm.eviction or not warm:
            self._evict_by(arm.eviction, warm)
        if self.admission_hooks:
            self.admission_hooks.gate.switch(arm.admission)
        self._arm = arm

    def _evict_by(self, policy: Arm, warm: bool = True) -> None:
        assert self.pool_hooks is not None
        self.pool_hooks.switch(policy, self._clock(), warm)
        if self.tier:
            self.tier.switch(policy, self._clock(), warm)

    def _pools(self, control: LiveControl) -> list[Pool]:
        hooks = self.pool_hooks
        return [*([hooks.pool] if hooks else []), *control.controller.monitor.shadows.pools]

    def _open_recorder(
        self, settings: Settings, hooks: RequestHooks, secret: str, step_limits: StepLimits
    ) -> Recorder | None:
        if not settings.record:
            return None
        recorder = Recorder(
            Path(settings.record),
            self.engine,
            hooks.shape,
            round(settings.record_mib * 2**20),
            secret,
            self._clock(),
            step_limits,
        )
        logger.info("wakman is recording to %s.", recorder.path)
        return recorder

    def _put(self, sample: Sample) -> None:
        if self.worker:
            self.worker.put(sample)

    def _apply_decision(self) -> None:
        """Act on whatever the worker has said since the last time."""
        worker = self.worker
        if worker is None:
            return
        if worker.failure:
            self.fall_back(worker.failure)
        decision = worker.decision
        if decision is not self._applied and decision.orders is worker.orders:
            self._applied = decision
            self._switch(decision.arm, decision.reason, decision.warm)

    def _switch(self, arm: Arm, reason: str, warm: bool) -> None:
        if self.pool_hooks is None or arm == self._arm:
            return
        before = self._arm.name
        self._hand_over(arm, warm)
        when = datetime.now(UTC).isoformat(timespec="seconds")
        self._recent.append({"time": when, "from": before, "to": arm.name, "reason": reason})
        logger.info("wakman switched from %s to %s: %s.", before, arm.name, reason)
        self._switches += 1

    def _obey(self, command: Mapping[str, Any], reset: Callable[[], bool]) -> dict[str, Any] | None:
        if self.pool_hooks is None or self.worker is None:
            cause = self.reason or "it was started to observe"
            return {"code": 409, "error": f"wakman is not managing this server: {cause}"}
        key = "policy" if "policy" in command else "selector"
        choices = self._registry.policies if key == "policy" else self._registry.selectors
        name = command[key]
        if name not in choices:
            return {"code": 400, "error": str(unknown(f"{key} on this server", name, choices))}
        if key == "selector":
            logger.info("wakman handed control to %s, as asked.", name)
            self._selector, orders = name, Orders(self._registry.selectors[name], None, self._arm)
        else:
            if command.get("reset"):
                if not reset() or self.pool_hooks is None:
                    return {"code": 409, "error": "cannot reset the cache while requests run"}
                logger.warning("wakman emptied the prefix cache, as asked.")
                self.pool_hooks.forget_all()
                self.pool_hooks.switch(self._arm.eviction, self._clock())
            orders = self.worker.orders._replace(pinned=self._registry.policies[name])
            if name == self._arm.name:
                logger.info("wakman pinned %s, as asked.", name)
            self._switch(self._registry.policies[name], "pinned", command.get("warm", True))
        self.worker.orders = orders
        self.worker.hurry()
        return None


def _cpu_blocks(scheduler: Any, layout: Layout) -> int | None:
    if scheduler and (connector := unknown_connector(scheduler.vllm_config, layout)):
        logger.warning("wakman %s.", doubt_about(connector))
        return None
    return tier_blocks(scheduler) if scheduler else 0


def _timing_of(costs: Costs, limits: StepLimits) -> Timing:
    tokens = limits.max_num_batched_tokens or Timing.max_num_batched_tokens
    seqs = min(limits.max_num_seqs or Timing.max_num_seqs, tokens)
    return Timing("batched", costs=costs, max_num_seqs=seqs, max_num_batched_tokens=tokens)
