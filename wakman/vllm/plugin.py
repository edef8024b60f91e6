"""The plugin, which is wakman inside one vLLM engine. It moves between the states of `State`.

After a fault the plugin leaves vLLM as stock. All here runs on the scheduler's thread.
"""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from wakman.admission_config import admission_of
from wakman.cache.tier_handle import Tier
from wakman.control.controller import Decision, OperatorCommand
from wakman.control.live_settings import LIVE_KEYS, LiveSettings
from wakman.control.log import describe, logger
from wakman.control.registry import Registry
from wakman.control.samples import Sample
from wakman.control.settings import MANAGE, OBSERVE, OFF, RECORD_KEY_VARIABLE, Settings
from wakman.control.trials import try_admission
from wakman.control.worker import Worker
from wakman.errors import WakmanError
from wakman.policies.registry import LRU, Arm
from wakman.traffic.recording.recorder import StepLimits
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.management import Management
from wakman.vllm.parts import Parts, build_worker, open_recorder
from wakman.vllm.patches import Patches
from wakman.vllm.pool_hooks import OrderNeededError, PoolHooks
from wakman.vllm.protocols import CacheManager, VllmScheduler
from wakman.vllm.report import report_on
from wakman.vllm.request_hooks import RequestHooks
from wakman.vllm.state import STATES, State
from wakman.vllm.status import Status, base_status, not_managing
from wakman.vllm.support import Obstacle
from wakman.vllm.tenancy import Tenancy


class Plugin:
    """wakman's part of one engine. In every `mode` but `stock` it has its `Parts`."""

    def __init__(self, engine: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self.engine, self._clock = engine, clock
        self.mode, self.reason = State.STOCK, ""
        """A `reason` keeps the plugin from managing."""
        self._parts: Parts | None = None
        self._settings: LiveSettings | None = None
        self._applied: Decision | None = None
        self._patches = Patches()

    @property
    def request_hooks(self) -> RequestHooks | None:
        return self._parts.requests if self._parts else None

    @property
    def worker(self) -> Worker | None:
        return self._parts.worker if self._parts else None

    @property
    def pool_hooks(self) -> PoolHooks | None:
        return self._parts.management.pool_hooks if self._parts else None

    @property
    def admission_hooks(self) -> AdmissionHooks | None:
        return self._parts.management.admission_hooks if self._parts else None

    @property
    def tier(self) -> Tier | None:
        """Our model of the CPU tier, where we manage that."""
        return self._parts.management.tier if self._parts else None

    def start(
        self,
        manager: CacheManager,
        settings: Settings,
        registry: Registry,
        obstacle: Obstacle | None = None,
        step_limits: StepLimits | None = None,
        scheduler: VllmScheduler | None = None,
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
        tenancy = None
        if settings.max_tenants:
            tenancy = Tenancy(secret, settings.tenant, settings.tenant_weights)
        limits, admission = step_limits or StepLimits(), admission_of(settings)
        self._limits = limits
        with ExitStack() as on_failure:
            requests = RequestHooks(
                manager, self._clock, self._put, self._apply_decision, self.fall_back, tenancy
            )
            on_failure.callback(requests.detach)
            management = Management(
                scheduler, requests, registry, admission, self.fall_back, lambda: self.reason
            )
            on_failure.callback(management.detach)
            state = self._first_state(management, live)
            recorder = partial(open_recorder, settings, self.engine, management, secret, limits)
            command = self._command(live, state, management, None)
            worker = build_worker(settings, management, command, recorder, limits)
            on_failure.pop_all()
        self._parts = Parts(requests, management, worker)
        self._applied = worker.decision
        self._enter(self._parts, state)
        worker.start()
        if live.file:
            self._stock_schedule = self._patches.wrap(scheduler, "schedule", self._schedule)
        logger.info(
            "wakman is %s %d blocks of %d tokens, with %s over %s.",
            *(state + ", beside" * (state is State.OFF), requests.capacity, requests.block_size),
            *(live["selector"], ", ".join(arm.name for arm in command.selector.arms)),
        )

    def close(self, wait: bool = True) -> None:
        """Leave vLLM as stock."""
        self._patches.undo()
        if self._settings and self._settings.file:
            self._settings.file.close()
        if self._parts:
            self._parts.close(wait)

    def fall_back(self, error: Exception) -> None:
        if self.mode is State.FALLBACK:
            return
        self.reason = describe(error)
        if isinstance(error, OrderNeededError) and (parts := self._parts):
            self._enter(parts, State.OBSERVING)
            parts.worker.command = parts.worker.command._replace(pinned=LRU)
            logger.warning("wakman leaves eviction stock, because %s.", self.reason)
            return
        self.mode = State.FALLBACK
        self.close(wait=False)
        logger.error("wakman fell back to stock LRU until the next start: %s.", self.reason)

    def control(
        self, command: Mapping[str, Any], reset: Callable[[], bool], hurry: bool = True
    ) -> Status:
        """Obey a PUT's body, if any. Return the status, or an `error` with its HTTP `code`.

        With `hurry`, the shadows catch up in the background, for a reader who may soon ask again.
        """
        try:
            if command and self._settings and self._settings.file:
                self._settings.file.read()  # An edit of a moment ago is the earlier change.
            self._follow_file()
            self._apply_decision()
            if self._parts and hurry:
                self._parts.worker.hurry()
            if command and (refusal := self._obey(command, reset)):
                return refusal
        except Exception as error:
            self.fall_back(error)
            if command:
                return {"code": 409, "error": f"wakman fell back to stock LRU: {self.reason}"}
        return self.status()

    def status(self) -> Status:
        status = base_status(self.engine, self.mode, self.reason)
        if self._settings:
            status |= self._settings.report()
            if self._parts:
                status |= report_on(self._parts, self.mode, self._settings["selector"])
                status["step_limits"] = self._limits._asdict()
        return status

    # The changes of state, which come between the scheduler's steps.

    def _first_state(self, management: Management, live: LiveSettings) -> State:
        """Attach once in any mode, so that no later change waits for the compiler."""
        wanted = live["mode"]
        if not self.reason:
            try:
                for arm in self._registry.policies.values():
                    try_admission(arm)
                management.attach()
                management.prepare_admission()
            except Exception as error:
                if wanted == MANAGE:
                    raise
                self.reason = describe(error)
        if self.reason and self._registry.has_gate:
            logger.warning("wakman leaves admission stock, since it does not manage the pool.")
        if (state := self._possible(wanted)) is not State.MANAGING:
            management.detach()
        management.set_admission(live["admission"], live.admission_config())
        return state

    def _possible(self, mode: str) -> State:
        """Return the state that comes nearest to a mode which is asked for."""
        return State.OBSERVING if mode == MANAGE and self.reason else STATES[mode]

    def _enter(self, parts: Parts, state: State) -> None:
        """Go to one of the states that an operator can ask for."""
        if state is State.MANAGING:
            if not parts.management.pool_hooks:
                parts.management.attach()
                parts.worker.keeper.share()
            parts.management.announce()
        else:
            parts.management.detach()
        if self.mode is State.OFF:
            parts.worker.note_gap()
        self.mode, parts.requests.takes_samples = state, state is not State.OFF

    def _follow_settings(self, parts: Parts, live: LiveSettings, warm: bool = True) -> None:
        if (state := self._possible(live["mode"])) is not self.mode:
            self._enter(parts, state)
            logger.info("wakman is now %s.", state)
        management = parts.management
        management.set_admission(live["admission"], live.admission_config())
        if (command := self._command(live, state, management, management.arm)).pinned:
            management.switch(command.pinned, "pinned", warm)
        parts.worker.command = command
        parts.worker.hurry()

    def _command(
        self, live: LiveSettings, state: State, management: Management, governing: Arm | None
    ) -> OperatorCommand:
        registry, admits = self._registry, management.admits
        pinned = registry.policies.get(live["policy"]) if state is State.MANAGING else LRU
        rule = registry.rule if admits and not registry.admits else None
        selector = registry.selectors[live["selector"]]
        return OperatorCommand(selector, pinned, governing, admits, rule)

    # Where changes come from: the settings file, the route and the worker.

    def _schedule(self, *arguments: object, **keywords: object) -> object:
        try:
            self._follow_file()
        except Exception as error:
            self.fall_back(error)
        return self._stock_schedule(*arguments, **keywords)

    def _follow_file(self) -> None:
        parts, live = self._parts, self._settings
        if live and live.follow_file() and parts and self.mode is not State.FALLBACK:
            logger.info("wakman follows an edit of its settings file.")
            self._follow_settings(parts, live)

    def _obey(self, command: Mapping[str, Any], reset: Callable[[], bool]) -> Status | None:
        keys = [key for key in LIVE_KEYS if key in command]
        key, parts, live = keys[0], self._parts, self._settings
        allowed = [State.MANAGING] if key in ("selector", "policy") else STATES.values()
        if not (parts and live and self.mode in allowed):
            return self._refusal()
        try:
            values = {name: live.checked(name, command[name]) for name in keys}
        except WakmanError as error:
            return {"code": 400, "error": str(error)}
        value, obstacle = values[key], parts.management.admission_obstacle or self.reason
        if values.get("admission") and obstacle:
            return {"code": 409, "error": f"wakman cannot admit here, because {obstacle}"}
        if key == "mode" and self._possible(value) is not STATES[value]:
            return self._refusal()
        if command.get("reset") and not (reset() and parts.management.start_anew()):
            return {"code": 409, "error": "cannot reset the cache while requests run"}
        if key == "selector":
            logger.info("wakman handed control to %s, as asked.", value)
        elif key == "policy" and value == parts.management.arm.name:
            logger.info("wakman pinned %s, as asked.", value)
        for name, value in values.items():
            live.change(name, value, "route")
        self._follow_settings(parts, live, command.get("warm", True))
        return None

    def _refusal(self) -> Status:
        mode = OBSERVE if self.mode is State.OBSERVING else OFF
        return not_managing(self.reason or f"its mode is {mode}")

    def _put(self, sample: Sample) -> None:
        if self._parts:
            self._parts.worker.put(sample)

    def _apply_decision(self) -> None:
        """Act on whatever the worker has said since the last time."""
        if self._parts is None:
            return
        _, management, worker = self._parts
        if worker.failure:
            self.fall_back(worker.failure)
        decision = worker.decision
        if decision is not self._applied and decision.command is worker.command:
            self._applied = decision
            management.switch(decision.arm, decision.reason, decision.warm)
            management.steer(decision.steering)
