"""wakman inside one vLLM engine: it joins the parts, makes the switches, and gives up safely.

All here runs on the scheduler's thread.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from wakman.cache.events import ADMIT, FINISH
from wakman.cache.size import Shape
from wakman.errors import WakmanError, unknown
from wakman.policies.registry import Arm
from wakman.traffic.recording import Recorder
from wakman.vllm.advisor import Advice, Advisor, Orders
from wakman.vllm.log import describe, logger
from wakman.vllm.repertoire import LRU, Repertoire
from wakman.vllm.samples import Sample, Visit
from wakman.vllm.seam import OrderNeededError, Seam
from wakman.vllm.settings import RECORD_KEY_VARIABLE, Settings
from wakman.vllm.support import Obstacle
from wakman.vllm.tap import Tap
from wakman.vllm.worker import Worker

_RECENT_SWITCHES = 50


class Governor:
    """`mode` is `managing`, `observing`, `stock` (a set-up that we leave alone) or `fallback`."""

    def __init__(self, engine: int = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self.engine, self._clock = engine, clock
        self.mode, self.reason = "stock", ""
        self.tap: Tap | None = None
        self.seam: Seam | None = None
        self.worker: Worker | None = None
        self._arm, self._selector = LRU, ""
        self._heeded: Advice | None = None
        self._switches = self._fallbacks = 0
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_SWITCHES)

    def start(
        self,
        manager: Any,
        settings: Settings,
        repertoire: Repertoire,
        obstacle: Obstacle | None = None,
    ) -> None:
        """vLLM's pool must be empty. This compiles all that may run later."""
        self._repertoire, self._selector = repertoire, settings.selector
        self.reason = obstacle.reason if obstacle else ""
        if obstacle and not obstacle.can_observe:
            return
        self.tap = tap = Tap(manager, self._clock, self._put, self._heed, self.fall_back)
        _rehearse(repertoire, tap.block_size)
        if not (obstacle or settings.observe):
            self.seam = Seam(tap, self.fall_back)
            self.seam.switch(LRU, self._clock(), warm=False)
            for arm in [*repertoire.policies.values(), LRU]:  # Each keeps the memory that it gets.
                self.seam.switch(arm, self._clock())
        orders = Orders(repertoire.selectors[settings.selector], None if self.seam else LRU)
        advisor = Advisor(tap.shape, orders, settings.guard_seconds)
        if self.seam:
            self._arm, self._heeded = advisor.advice.arm, advisor.advice
            self.seam.switch(self._arm, self._clock())
        self.worker = Worker(advisor, self._open_recorder(settings, tap), self._clock)
        self.worker.start()
        self.mode = "managing" if self.seam else "observing"
        logger.info(
            "wakman is %s %d blocks of %d tokens, with %s over %s.",
            *(self.mode, tap.capacity, tap.block_size, settings.selector),
            ", ".join(arm.name for arm in orders.selector.arms),
        )

    def close(self, wait: bool = True) -> None:
        """Leave vLLM as stock."""
        for part in (self.seam, self.tap):
            if part:
                part.detach()
        self.seam = None
        if self.worker:
            self.worker.stop(wait)

    def fall_back(self, error: Exception) -> None:
        if self.mode == "fallback":
            return
        self.reason = describe(error)
        if isinstance(error, OrderNeededError) and self.worker:
            self.mode, self.seam = "observing", None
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
            self._heed()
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
        status = {
            "engine": self.engine,
            "mode": self.mode,
            "reason": self.reason,
            "policy": self._arm.name if self.seam else "stock",
            "switches": self._switches,
            "recent_switches": list(self._recent),
            "fallbacks": self._fallbacks,
        }
        tap, worker = self.tap, self.worker
        if tap is None or worker is None:
            return status
        recorder = worker.recorder
        return status | {
            "selector": self._selector,
            "pinned": bool(self.seam and worker.orders.pinned),
            "policies": list(self._repertoire.policies),
            "selectors": list(self._repertoire.selectors),
            "cache_tokens": tap.shape.cache_tokens,
            "layout": tap.layout._asdict(),
            "block_size": tap.block_size,
            "free_blocks": tap.blocks.get_num_free_blocks(),
            "requests": tap.requests,
            "prompt_tokens": tap.prompt_tokens,
            "hit_tokens": tap.hit_tokens,
            "shed_requests": worker.shed,
            "recording": recorder and recorder.report(),
            **worker.report,
        }

    def _open_recorder(self, settings: Settings, tap: Tap) -> Recorder | None:
        if not settings.record:
            return None
        recorder = Recorder(
            Path(settings.record),
            self.engine,
            tap.shape,
            round(settings.record_mib * 2**20),
            os.environ.get(RECORD_KEY_VARIABLE) or None,
            self._clock(),
        )
        logger.info("wakman is recording to %s.", recorder.path)
        return recorder

    def _put(self, sample: Sample) -> None:
        if self.worker:
            self.worker.put(sample)

    def _heed(self) -> None:
        """Act on whatever the worker has said since the last time."""
        worker = self.worker
        if worker is None:
            return
        if worker.failure:
            self.fall_back(worker.failure)
        advice = worker.advisor.advice
        if advice is not self._heeded and advice.orders is worker.orders:
            self._heeded = advice
            self._switch(advice.arm, advice.reason, advice.warm)

    def _switch(self, arm: Arm, reason: str, warm: bool) -> None:
        if self.seam is None or arm == self._arm:
            return
        self.seam.switch(arm, self._clock(), warm)
        when = datetime.now(UTC).isoformat(timespec="seconds")
        self._recent.append(
            {"time": when, "from": self._arm.name, "to": arm.name, "reason": reason}
        )
        logger.info("wakman switched from %s to %s: %s.", self._arm.name, arm.name, reason)
        self._arm = arm
        self._switches += 1

    def _obey(self, command: Mapping[str, Any], reset: Callable[[], bool]) -> dict[str, Any] | None:
        if self.seam is None or self.worker is None:
            cause = self.reason or "it was started to observe"
            return {"code": 409, "error": f"wakman is not managing this server: {cause}"}
        key = "policy" if "policy" in command else "selector"
        choices = self._repertoire.policies if key == "policy" else self._repertoire.selectors
        name = command[key]
        if name not in choices:
            return {"code": 400, "error": str(unknown(f"{key} on this server", name, choices))}
        if key == "selector":
            logger.info("wakman handed control to %s, as asked.", name)
            self._selector, orders = name, Orders(self._repertoire.selectors[name], None, self._arm)
        else:
            if command.get("reset"):
                if not reset() or self.seam is None:
                    return {"code": 409, "error": "cannot reset the cache while requests run"}
                logger.warning("wakman emptied the prefix cache, as asked.")
                self.seam.forget_all()
                self.seam.switch(self._arm, self._clock())
            orders = self.worker.orders._replace(pinned=self._repertoire.policies[name])
            if name == self._arm.name:
                logger.info("wakman pinned %s, as asked.", name)
            self._switch(self._repertoire.policies[name], "pinned", command.get("warm", True))
        self.worker.orders = orders
        self.worker.hurry()
        return None


def _rehearse(repertoire: Repertoire, block_size: int) -> None:
    """Run every selector for a step on a made-up request, which compiles it and tries it."""
    keys = np.arange(64)
    tokens, visit = len(keys) * block_size, Visit(0, 0, 0, 0, may_hit=True)
    samples = [
        Sample((0, kind, 0, tokens, 1, tokens, 0, 0), keys, visit, resets=1)
        for kind in (ADMIT, FINISH)
    ]
    for name, selector in repertoire.selectors.items():
        try:
            advisor = Advisor(Shape(2 * len(keys), block_size), Orders(selector), patience=1)
            advisor.digest(samples, selector.step_seconds)
            advisor.report()
        except Exception as error:
            raise WakmanError(f"{name} failed in a trial run: {describe(error)}") from None
