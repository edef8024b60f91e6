"""The plugin: wakman inside one vLLM engine. It joins the parts, and makes the switches.

After a fault it leaves vLLM as stock. All here runs on the scheduler's thread.
"""

import math
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from wakman.admission_config import admission_of
from wakman.cache.layout import groups_in
from wakman.cache.pool import Pool
from wakman.cache.tier import Tier
from wakman.control.controller import Decision, OperatorCommand
from wakman.control.live import LiveControl
from wakman.control.live_settings import LIVE_KEYS, LiveSettings
from wakman.control.log import describe, logger, wall_time
from wakman.control.predictor_keeper import PredictorKeeper
from wakman.control.prefill_account import PrefillAccount
from wakman.control.registry import Registry
from wakman.control.samples import Sample
from wakman.control.settings import MANAGE, OBSERVE, OFF, RECORD_KEY_VARIABLE, Settings
from wakman.control.trials import try_admission, try_selectors
from wakman.control.worker import Worker
from wakman.errors import WakmanError
from wakman.policies.registry import LRU, Arm, names_admission
from wakman.selection.monitor import EngineModel
from wakman.traffic.costs import REFERENCE, Costs
from wakman.traffic.recording.recorder import Recorder, StepLimits
from wakman.traffic.recording.tenants import TenantKeyer
from wakman.traffic.timing import Timing
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.connectors import doubt_about, tier_blocks, unknown_connector
from wakman.vllm.internals import tier_policy_of
from wakman.vllm.management import Management
from wakman.vllm.patches import Patches
from wakman.vllm.pool_hooks import OrderNeededError, PoolHooks
from wakman.vllm.request_hooks import RequestHooks
from wakman.vllm.status import STATES, admission_status, base_status
from wakman.vllm.support import Obstacle

_RECENT_SWITCHES = 50


class Plugin:
    """Its `mode` is `managing`, `observing`, `off`, `stock` (a set-up left alone) or `fallback`."""

    def __init__(self, engine: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self.engine, self._clock = engine, clock
        self.mode, self.reason = "stock", ""
        """A `reason` keeps it from managing."""
        self.request_hooks: RequestHooks | None = None
        self.worker: Worker | None = None
        self._management: Management | None = None
        self._settings: LiveSettings | None = None
        self._applied: Decision | None = None
        self._switches = self._fallbacks = 0
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_SWITCHES)
        self._patches = Patches()

    @property
    def pool_hooks(self) -> PoolHooks | None:
        return self._management.pool_hooks if self._management else None

    @property
    def admission_hooks(self) -> AdmissionHooks | None:
        return self._management.admission_hooks if self._management else None

    @property
    def tier(self) -> Tier | None:
        """Our model of the CPU tier, where we manage that."""
        return self._management.tier if self._management else None

    def start(
        self,
        manager: Any,
        settings: Settings,
        registry: Registry,
        obstacle: Obstacle | None = None,
        step_limits: StepLimits | None = None,
        scheduler: Any = None,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        """Attach to vLLM, whose pool must be empty, and compile all that may run later.

        Only admission, the features of the load, a CPU tier and a settings file need the
        `scheduler`. `sources` tell where the settings came from.
        """
        self._registry, self.reason = registry, obstacle.reason if obstacle else ""
        self._settings = live = LiveSettings(settings, registry, sources or {})
        if obstacle and not obstacle.can_observe:
            return
        secret = os.environ.get(RECORD_KEY_VARIABLE) or secrets.token_hex()
        key_tenant = TenantKeyer(secret) if settings.max_tenants else None
        self.request_hooks = hooks = RequestHooks(
            manager, self._clock, self._put, self._apply_decision, self.fall_back, key_tenant
        )
        prefill, limits = PrefillAccount(settings.costs), step_limits or StepLimits()
        if prefill.problem:
            logger.warning("wakman models no seconds of prefill, because %s.", prefill.problem)
        model = EngineModel(_timing_of(prefill.costs or REFERENCE, limits), admission_of(settings))
        try_selectors(registry, hooks.block_size, model)
        self._connector = (
            unknown_connector(scheduler.vllm_config, hooks.layout) if scheduler else ""
        )
        if self._connector:
            logger.warning("wakman %s.", doubt_about(self._connector))
        cpu_blocks = None if self._connector else tier_blocks(scheduler) if scheduler else 0
        if cpu_blocks and hasattr(tier_policy := tier_policy_of(scheduler), "hooks"):
            hooks.tier_policy = tier_policy
        management = Management(scheduler, hooks, registry, admission_of(settings), self.fall_back)
        self._management = management
        self._set_mode(mode := self._first_mode(management, live["mode"]))
        control = LiveControl(
            hooks.shape,
            self._operator_command(),
            settings.guard_seconds,
            settings.max_tenants,
            prefill,
            management.stats,
            model,
            cpu_blocks,
        )
        if self.pool_hooks:
            self._applied = control.controller.decision
            management.hand_over(self._applied.arm)
        recorder = self._open_recorder(settings, hooks, secret, limits)
        self._keeper = PredictorKeeper(settings.predictor, partial(self._pools, control))
        self._keeper.load()
        self.worker = Worker(control, recorder, self._clock, self._keeper, self._way_to_admit)
        self.worker.start()
        if live.file:
            self._stock_schedule = self._patches.wrap(scheduler, "schedule", self._schedule)
        logger.info(
            "wakman is %s %d blocks of %d tokens, with %s over %s.",
            *(self.mode + ", beside" * (mode == OFF), hooks.capacity, hooks.block_size),
            *(live["selector"], ", ".join(arm.name for arm in self.worker.command.selector.arms)),
        )

    def close(self, wait: bool = True) -> None:
        """Leave vLLM as stock."""
        self._patches.undo()
        if self._settings and self._settings.file:
            self._settings.file.close()
        if self.request_hooks:
            self.request_hooks.detach()
        if self.worker:
            self.worker.stop(wait)  # While we wait, it can save the live pool's predictor.
        if self._management:
            self._management.detach()

    def fall_back(self, error: Exception) -> None:
        if self.mode == "fallback":
            return
        self.reason = describe(error)
        if isinstance(error, OrderNeededError) and self.worker and self._management:
            self._management.detach()
            self.mode = "observing"
            self.worker.command = self.worker.command._replace(pinned=LRU)
            logger.warning("wakman leaves eviction stock, because %s.", self.reason)
            return
        self.mode = "fallback"
        self._fallbacks += 1
        self.close(wait=False)
        logger.error("wakman fell back to stock LRU until the next start: %s.", self.reason)

    def control(
        self, command: Mapping[str, Any], reset: Callable[[], bool], hurry: bool = True
    ) -> dict[str, Any]:
        """Obey a PUT's body, if any. Return the status, or an `error` with its HTTP `code`.

        With `hurry`, the shadows catch up in the background, for a reader who may soon ask again.
        """
        try:
            if command and self._settings and self._settings.file:
                self._settings.file.read()  # An edit of a moment ago is the earlier change.
            self._follow_file()
            self._apply_decision()
            if self.worker and hurry:
                self.worker.hurry()
            if command and (refusal := self._obey(command, reset)):
                return refusal
        except Exception as error:
            self.fall_back(error)
            if command:
                return {"code": 409, "error": f"wakman fell back to stock LRU: {self.reason}"}
        return self.status()

    def status(self) -> dict[str, Any]:
        status = base_status(self.engine, self.mode, self.reason) | {
            "switches": self._switches,
            "recent_switches": list(self._recent),
            "fallbacks": self._fallbacks,
            **(self._settings.report() if self._settings else {}),
        }
        hooks, worker, management = self.request_hooks, self.worker, self._management
        if not (hooks and worker and management and self._settings):
            return status
        recorder = worker.recorder
        return status | {
            "policy": management.arm.name if self.pool_hooks else "stock",
            "selector": self._settings["selector"],
            "pinned": bool(self.pool_hooks and worker.command.pinned),
            "policies": list(self._registry.policies),
            "selectors": list(self._registry.selectors),
            "cache_tokens": hooks.shape.cache_tokens,
            "layout": hooks.layout._asdict(),
            "groups": [group._asdict() for group in groups_in(hooks.layout, hooks.block_size)],
            "block_size": hooks.block_size,
            "free_blocks": hooks.blocks.get_num_free_blocks(),
            **hooks.counts._asdict(),
            "shed_requests": worker.shed,
            "recording": recorder and recorder.report(),
            "admission": self.admission_hooks
            and admission_status(self.admission_hooks.gate, self._clock()),
            **worker.report,
            **({"counted": hooks.counts._asdict()} if self.mode == "fallback" else {}),
        }

    def _first_mode(self, management: Management, wanted: str) -> str:
        """It attaches in any mode, so that no later change waits for the compiler."""
        if not self.reason:
            try:
                for arm in self._registry.policies.values():
                    try_admission(arm)
                management.attach()
            except Exception as error:
                if wanted == MANAGE:
                    raise
                self.reason = describe(error)
        if self.reason and self._registry.has_gate:
            logger.warning("wakman leaves admission stock, since it does not manage the pool.")
        return self._possible(wanted)

    def _way_to_admit(self) -> str:
        """Tell an operator how to turn admission on, unless it is on. The worker calls this."""
        if self.reason:
            return f"But wakman cannot manage this server, because {self.reason}"
        if self._connector:
            return f"But wakman holds no request behind {self._connector}"
        if not names_admission(self._registry.policies.values()):
            return "To turn it on, restart with WAKMAN_ARMS=serving"
        if not (self._management and self._management.admission_hooks):
            return "To turn it on, set the mode to manage"
        if self._management.arm.admission:
            return ""
        return "The arm that governs has no admission policy: check the pin and the hold guard"

    def _possible(self, mode: str) -> str:
        return OBSERVE if mode == MANAGE and self.reason else mode

    def _set_mode(self, mode: str) -> None:
        assert self._management and self.request_hooks
        if mode != MANAGE:
            self._management.detach()
        else:
            if not self.pool_hooks:
                self._management.attach()
                self._keeper.share()
            self._management.announce()
        if self.worker and self.mode == STATES[OFF]:
            self.worker.note_gap()
        self.mode, self.request_hooks.takes_samples = STATES[mode], mode != OFF

    def _operator_command(self) -> OperatorCommand:
        assert self._settings and self._management
        selector, policy = self._settings["selector"], self._settings["policy"]
        pinned = self._registry.policies.get(policy) if self.pool_hooks else LRU
        governing = self._management.arm if self.worker else None
        return OperatorCommand(self._registry.selectors[selector], pinned, governing)

    def _schedule(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            self._follow_file()
        except Exception as error:
            self.fall_back(error)
        return self._stock_schedule(*arguments, **keywords)

    def _follow_file(self) -> None:
        if self._settings and self._settings.follow_file() and self._can_change:
            logger.info("wakman follows an edit of its settings file.")
            self._follow_settings()

    @property
    def _can_change(self) -> bool:
        return self.mode in STATES.values()

    def _follow_settings(self, warm: bool = True) -> None:
        """This runs between the scheduler's steps."""
        assert self._settings and self.worker
        if STATES[mode := self._possible(self._settings["mode"])] != self.mode:
            self._set_mode(mode)
            logger.info("wakman is now %s.", self.mode)
        if (command := self._operator_command()).pinned:
            self._switch(command.pinned, "pinned", warm)
        self.worker.command = command
        self.worker.hurry()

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
            math.ceil(settings.record_total_mib * 2**20) if settings.record_total_mib else None,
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
        if decision is not self._applied and decision.command is worker.command:
            self._applied = decision
            self._switch(decision.arm, decision.reason, decision.warm)

    def _switch(self, arm: Arm, reason: str, warm: bool) -> None:
        management = self._management
        if not (management and management.pool_hooks) or arm == management.arm:
            return
        before = management.arm.name
        management.hand_over(arm, warm)
        self._recent.append({"time": wall_time(), "from": before, "to": arm.name, "reason": reason})
        logger.info("wakman switched from %s to %s: %s.", before, arm.name, reason)
        self._switches += 1

    def _obey(self, command: Mapping[str, Any], reset: Callable[[], bool]) -> dict[str, Any] | None:
        key = next(key for key in LIVE_KEYS if key in command)
        settings, management = self._settings, self._management
        if not (
            settings and management and self._can_change and (self.pool_hooks or key == "mode")
        ):
            return self._refusal()
        try:
            value = settings.checked(key, command[key])
        except WakmanError as error:
            return {"code": 400, "error": str(error)}
        if key == "mode" and self._possible(value) != value:
            return self._refusal()
        if command.get("reset"):
            if not reset() or self.pool_hooks is None:
                return {"code": 409, "error": "cannot reset the cache while requests run"}
            logger.warning("wakman emptied the prefix cache, as asked.")
            self.pool_hooks.start_anew()
            self.pool_hooks.switch(management.arm.eviction, self._clock())
        if key == "selector":
            logger.info("wakman handed control to %s, as asked.", value)
        elif key == "policy" and value == management.arm.name:
            logger.info("wakman pinned %s, as asked.", value)
        settings.change(key, value, "route")
        self._follow_settings(command.get("warm", True))
        return None

    def _refusal(self) -> dict[str, Any]:
        cause = self.reason or f"its mode is {OBSERVE if self.mode == 'observing' else OFF}"
        return {"code": 409, "error": f"wakman is not managing this server: {cause}"}


def _timing_of(costs: Costs, limits: StepLimits) -> Timing:
    tokens = limits.max_num_batched_tokens or Timing.max_num_batched_tokens
    seqs = min(limits.max_num_seqs or Timing.max_num_seqs, tokens)
    return Timing("batched", costs=costs, max_num_seqs=seqs, max_num_batched_tokens=tokens)
