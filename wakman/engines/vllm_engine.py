"""The real vLLM engine, in this process, with our policies choosing its victims."""

import math
import time
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from wakman.arrays import NONE, Int64s, Records
from wakman.cache.events import ADMIT, Events
from wakman.cache.layout import PlannedLayout, group_count, is_alike
from wakman.cache.pool import PolicyFactory
from wakman.control.samples import Sample, Visit, to_events
from wakman.control.settings import HEADER
from wakman.engines.base import WALL_CLOCK_COSTS, Engine
from wakman.errors import WakmanError, require_extra
from wakman.rig.in_process import InProcessVllm, tier_options
from wakman.rig.step_timer import StepTimer
from wakman.simulator.load import WaitingLoad
from wakman.simulator.parts import ReplicaParts
from wakman.traffic.converting.tokens import TokenScript
from wakman.traffic.costs import Costs, load_costs
from wakman.traffic.timing import STEP_LIMITS
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.internals import copies_of
from wakman.vllm.labels import Labels
from wakman.vllm.layouts import layout_of
from wakman.vllm.pool_hooks import PoolHooks
from wakman.vllm.protocols import VllmRequest
from wakman.vllm.request_hooks import RequestHooks
from wakman.vllm.support import layout_obstacle
from wakman.vllm.tenancy import Tenancy
from wakman.vllm.tier_hooks import TierHooks


class VllmEngine(Engine):
    """An engine in which vLLM generates scripted replies, so that they can return in later prompts.

    Serial timing runs on trace time. Paced and weightless, each step of vLLM takes `tick_seconds`.
    Batched and weightless, it takes the time that the costs give. With a model, it takes its wall
    time multiplied by `time_scale`. Idle time is skipped.

    In batched timing, vLLM schedules by priority if the trace's priorities differ, unless `options`
    name a `scheduling_policy`.
    """

    makes_tiers = True

    def __init__(
        self, model: str | None, time_scale: float, tick_seconds: float, options: Mapping[str, Any]
    ) -> None:
        require_extra("vllm", "vllm", "engine=vllm")
        self._model, self._options = model, options
        self._time_scale, self._tick_seconds = time_scale, tick_seconds
        self._vllm: InProcessVllm | None = None
        self._pool_hooks: PoolHooks | None = None
        self._admission_hooks: AdmissionHooks | None = None
        self._tier_hooks: TierHooks | None = None
        self._limits: dict[str, Any] = {}
        self._now, self._by_priority = 0.0, False
        self.scripting_seconds = 0.0
        """CPU time spent on making up tokens."""

    @property
    def vllm(self) -> InProcessVllm:
        assert self._vllm is not None, "reset the engine first"
        return self._vllm

    @property
    def pool_hooks(self) -> PoolHooks:
        assert self._pool_hooks is not None, "reset the engine first"
        return self._pool_hooks

    def clock(self) -> float:
        return self._now

    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        now = max(self.clients.reached, self._now) if self.waiting else self.clients.reached
        self.pool_hooks.release_copied()
        self._parts.switch(policy, now, warm)

    @property
    def cpu_hit_tokens(self) -> Int64s:
        return self._loaded.clip(0)

    def close(self) -> None:
        self.detach()
        if self._vllm is not None:
            self._vllm.close()
            self._vllm = None

    def detach(self) -> None:
        """Leave vLLM as stock until the next reset. It still serves, but tells of no events."""
        if self._admission_hooks is not None:
            self._admission_hooks.detach()
            self._admission_hooks = None
        if self._tier_hooks is not None:
            self._tier_hooks.detach()
            self._tier_hooks = None
        if self._pool_hooks is not None:
            self._pool_hooks.detach()
            self._requests.detach()
            self._pool_hooks = None

    def _fastest(self) -> Costs:
        return WALL_CLOCK_COSTS.scaled(self._time_scale) if self._model else super()._fastest()

    def _prepare(self) -> int:
        shape, timing = self.shape, self.config.timing
        capacity, block_size = shape.capacity / group_count(self.config.layout), shape.block_size
        limits = {name: getattr(timing, name) for name in STEP_LIMITS if timing.batched}
        for name in limits.keys() & self._options.keys():
            raise WakmanError(f"in batched timing, give timing.{name} in place of that option")
        if self.config.tier and (self._model or "kv_transfer_config" in self._options):
            raise WakmanError("cache.cpu_tokens needs a weightless vLLM with no other connector")
        if self.config.tier:
            limits |= tier_options(self.cpu_blocks, block_size)
        if self._by_priority and "scheduling_policy" not in self._options:
            limits["scheduling_policy"] = "priority"
        geometry = (capacity, block_size, self.config.layout)
        if self._vllm is None or (self._vllm.geometry, self._limits) != (geometry, limits):
            self.close()
            options, self._limits = {**self._options, **deepcopy(limits)}, limits
            self._vllm = InProcessVllm(
                self._model, capacity, block_size, options, self.config.layout
            )
        if obstacle := layout_obstacle(self._vllm.cache_manager):
            raise WakmanError(f"cannot switch this model's policy: {obstacle.reason}")
        layout = layout_of(self._vllm.cache_manager)[0]
        if not is_alike(layout, self.config.layout, block_size):
            settings = " ".join(f"cache.{name}={value}" for name, value in layout._asdict().items())
            remedy = f"model={self._model}" if isinstance(layout, PlannedLayout) else settings
            raise WakmanError(f"this model's cache has another layout; add {remedy}")
        return self._vllm.max_tokens

    def _load(self) -> None:
        self.detach()
        if self._by_priority != (wanted := bool(self.waiting) and self.served.has_priorities):
            self._by_priority = wanted
            self._prepare()  # vLLM takes its scheduling policy only as it starts.
        self.vllm.clear()
        timing, self._script = self.config.timing, TokenScript(self.served)
        self._prefill_seconds, self._seconds_per_token = timing.pace(self.served)
        self._now, self._numbered = 0.0, 0
        self._running: dict[str, int] = {}
        """The id of each unfinished request, by its name in vLLM."""
        self._refused: dict[str, float] = {}
        """The seconds until the retry of each of those that the gate has refused."""
        self._visits: dict[int, Visit] = {}
        self._samples: list[Sample] = []
        self._noted = 0
        tenancy = Tenancy("", HEADER, self.config.admission.tenant_weights)
        manager, sink = self.vllm.cache_manager, self._samples.append
        self._requests = RequestHooks(manager, self.clock, sink, tenancy=tenancy)
        self._loaded, scheduler = np.full(len(self.trace), NONE), self.vllm.scheduler
        self._pool_hooks = PoolHooks(
            self._requests,
            gathers_replies=not timing.batched,
            copying=copies_of(scheduler) if self.config.tier else (),
        )
        self._parts = parts = ReplicaParts(self._pool_hooks.pool)
        self._requests.listeners.append(self._number)
        if self.config.tier:
            self._tier_hooks = TierHooks(scheduler, self._requests, self.config.tier.policy)
            parts.tier = self._tier_hooks.tier
        if self.config.has_gate:
            self._admission_hooks = AdmissionHooks(
                scheduler, self._requests, self._pool_hooks, self.config.admission, tier=parts.tier
            )
            self.gate = parts.gate = self._admission_hooks.gate
            self._admission_hooks.on_refusal = self._note_refusal
        if not self._model:
            timer = StepTimer(load_costs(timing.costs), self.clock, self._wait_until)
            self.vllm.executor.keep_time(self.clock, self._tick_seconds)
            self.vllm.executor.timer = timer if timing.batched else None

    def _wait_until(self, time: float) -> None:
        self._now = max(self._now, time)

    def _next_event(self) -> float:
        if not self.vllm.busy:
            return max(self._now, float(self.clients.sender.next_time()))
        executor = self.vllm.executor
        if (
            self.config.tier
            and self.waiting
            and executor.was_idle
            and not self.vllm.scheduler.running
        ):
            news = self.waiting.next_time(), self.waiting.next_deadline()
            is_loading = (loaded := executor.copies.next_time()) < math.inf
            if is_loading and not self.vllm.scheduler.finished_recving_kv_req_ids:
                return max(self._now, float(min(loaded, *news)))  # It has only loads to wait for.
        return self._now

    def _advance(self, until: float) -> Events:
        while (now := self._next_event()) < until:
            self._now = now
            if self.waiting:
                self._hang_up(self.waiting)
            while self.clients.sender.next_time() <= now and not (
                self.config.timing.serial and self.vllm.busy
            ):
                if (id_ := self.clients.sender.send()) != NONE:
                    self._submit(id_)
            if self.vllm.busy:
                self._step()
        if self.waiting:
            self._note_progress(self.waiting.progress)
        events = to_events([sample for sample in self._samples if sample.is_event])
        self._samples.clear()
        self._noted = 0
        return events

    def _submit(self, id_: int) -> None:
        started = time.thread_time()
        prompt, reply = self._script.request(id_)
        self.scripting_seconds += time.thread_time() - started
        pace = (self._prefill_seconds, float(self._seconds_per_token[id_]))
        labels: dict[str, Any] = {}
        if (sessions := self.served.sessions) is not None and sessions[id_] != NONE:
            labels["session_id"] = str(sessions[id_])
        if (priorities := self.served.priorities) is not None and self.vllm.by_priority:
            labels["priority"] = int(priorities[id_])
        if self.waiting:
            client = self.waiting.progress[id_]
            tenant = self.clients.tenant_names[client["tenant"]]
            timeout = float(client["deadline"] - self._now)
            labels["trace_headers"] = Labels(timeout, tenant=tenant).as_headers()
        name = self.vllm.submit(prompt, reply, None if self.waiting else pace, **labels)
        self._running[name] = id_

    def _number(self, kind: int, request: VllmRequest, hit_tokens: int) -> None:
        if kind == ADMIT and (id_ := self._running.get(self.vllm.name_of(request))) is not None:
            self._ids[self._numbered] = id_
            self._numbered += 1
            if self._loaded[place := self.clients.places[id_]] == NONE:
                self._loaded[place] = self._samples[-1].visit.cpu_hit_tokens

    def _note_refusal(self, request: VllmRequest, retry_after: float) -> None:
        self._refused[self.vllm.name_of(request)] = retry_after

    def _hang_up(self, load: WaitingLoad) -> None:
        """Abort the requests whose clients have run out of patience."""
        while load.next_deadline() <= self._now:
            self._note_progress(load.progress)
            id_ = int(load.deadlines.items[0])
            name = next(name for name, running in self._running.items() if running == id_)
            generated = self.vllm.output_tokens(name)
            if load.expire(generated > 0):
                del self._running[name]
                self.vllm.abort([name])
                if visit := self._visits.pop(id_, None):
                    prefilled = visit.scheduled_tokens - max(generated - 1, 0)
                    load.progress["scheduled_tokens"][id_] += prefilled

    def _step(self) -> None:
        started = time.perf_counter()
        outputs = self.vllm.step()
        if self._model and not self.config.timing.serial:
            self._now += (time.perf_counter() - started) * self._time_scale
        elif self.config.timing.name == "paced":
            self._now += self._tick_seconds
        for output in outputs:
            id_ = self._running.pop(output.request_id)
            retry_after = self._refused.pop(output.request_id, None)
            if self.waiting and retry_after:
                self.waiting.refuse(id_, self._now, retry_after)
            elif self.waiting:
                self.waiting.finish(id_, self._now)

    def _note_progress(self, progress: Records) -> None:
        self._visits |= {
            self._ids[sample.visit.number]: sample.visit
            for sample in self._samples[self._noted :]
            if sample.record[1] == ADMIT
        }
        self._noted = len(self._samples)
        for id_, visit in list(self._visits.items()):
            progress["admitted"][id_] = visit.admitted
            if not math.isnan(visit.first_token):
                progress["first_token"][id_] = visit.first_token
            if (finished := progress["finished"][id_]) < math.inf:
                progress["scheduled_tokens"][id_] += self._visits.pop(id_).scheduled_tokens
                if self.served.output_tokens[id_] == 1:  # A model's step is timed once it is over.
                    progress["first_token"][id_] = finished
