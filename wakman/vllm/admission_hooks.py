"""The admission hooks, which let a gate choose which of vLLM's waiting requests starts next.

No request leaves or moves in vLLM's queue before it starts. When the scheduler asks which queue to
take from, it gets a stand-in that offers the gate's choice, or nothing. So vLLM still counts,
limits and aborts a held request, and once the hooks are gone it admits in its own order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from wakman.admission.arrival import Arrival, Decision, Refusal
from wakman.admission.conversations import NO_SESSION
from wakman.admission.gate import CompiledGate
from wakman.admission.gate_handle import Gate
from wakman.admission.readings import Demand, holds_in
from wakman.admission_config import AdmissionConfig
from wakman.arrays import NONE
from wakman.cache.events import ADMIT, PREEMPT
from wakman.cache.pool import CompiledPool
from wakman.cache.tier_handle import Tier
from wakman.jit import gil_kernel
from wakman.jit.structs import Struct
from wakman.traffic.recording.tenants import NO_TENANT
from wakman.vllm.backlog import BacklogHooks
from wakman.vllm.contract import allows, require
from wakman.vllm.internals import (
    ADMISSION,
    BACKLOG,
    FREE_REQUEST,
    NEXT_WAITING_QUEUE,
    check_grammar,
    refuse_after_step,
)
from wakman.vllm.labels import labels_of, refusal_message
from wakman.vllm.patches import Patches, reraise
from wakman.vllm.pool_hooks import PoolHooks
from wakman.vllm.protocols import (
    RequestQueue,
    VllmRequest,
    VllmScheduler,
)
from wakman.vllm.request_hooks import FIRST_TOKEN, RequestHooks
from wakman.vllm.step_hooks import StepHooks, compile_step_kernels

_SLOTS = 32_768  # A request beyond these starts when it is at the head of vLLM's queue.
_MAX_SKIPS = 32  # Each costs a decision, so the rest of such a step goes in order of arrival.
_COMPILING = "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR"
_FIRST_TOKEN, _START, _FINISH, _CUT, _SET_ASIDE, _PUT_BACK, _MEASURE = range(7)


class _Offer:
    """Stands in for vLLM's queue, with one of its requests at the head."""

    def __init__(self, request: VllmRequest, take: Callable[[VllmRequest], None]) -> None:
        self._request, self._take = request, take

    def peek_request(self) -> VllmRequest:
        return self._request

    def pop_request(self) -> VllmRequest:
        self._take(self._request)
        return self._request


class AdmissionHooks:
    """Wraps a `Scheduler`. After an error it detaches and calls `on_fault`, and vLLM goes on."""

    def __init__(
        self,
        scheduler: VllmScheduler,
        requests: RequestHooks,
        pool_hooks: PoolHooks,
        config: AdmissionConfig,
        on_fault: Callable[[Exception], None] = reraise,
        tier: Tier | None = None,
    ) -> None:
        require(ADMISSION)
        self._scheduler, self._requests, self._pool_hooks = scheduler, requests, pool_hooks
        self._on_fault, self._clock = on_fault, requests.clock
        step_tokens = scheduler.max_num_scheduled_tokens
        self._by_priority = scheduler.policy.name == "PRIORITY"
        self.may_hold = scheduler.connector is None or tier is not None
        """Any other connector may have a prompt that looks cold here, so there we only reorder."""
        pool = pool_hooks.pool.compiled
        self.gate = Gate(pool, _SLOTS, config, step_tokens, tier, self.may_hold)
        self._gate = self.gate.struct
        self._demand = Demand(scheduler.max_num_running_reqs)
        self.on_refusal: Callable[[VllmRequest, float], None] = lambda request, retry_after: None
        """For an engine in this process, whose outputs do not carry a refusal's message."""
        self._free_slots = list(range(_SLOTS))[::-1]
        self._slots: dict[VllmRequest, int] = {}
        self._unstarted: dict[int, VllmRequest] = {}
        """The requests that have yet to start, by slot."""
        self._prefilling: dict[VllmRequest, int] = {}
        """The slots of those that have started, and have no token yet."""
        self._preempted: set[VllmRequest] = set()
        self._compiling: list[VllmRequest] = []
        """The waiting requests whose grammar vLLM has yet to look at."""
        self._skipped: list[VllmRequest] = []
        """The requests that vLLM was offered in the current step, and could not start."""
        self._by_age: list[VllmRequest] = []
        self._step, self._is_stock_step = NONE, False
        self._is_reordered, self._attached = False, True
        self._compile()

        requests.listeners.append(self._hear)
        self._patches = Patches()
        self._stock_add = self._patches.wrap(scheduler, "add_request", self._add_request)
        self._stock_free = self._patches.wrap(scheduler, FREE_REQUEST, self._free_request)
        self._stock_next = self._patches.wrap(scheduler, NEXT_WAITING_QUEUE, self._next_queue)
        self._steps = StepHooks(
            scheduler,
            self.gate,
            pool_hooks,
            self._slots,
            self._clock,
            self._safely,
            self._refuse_late,
            self._note_first_tokens,
            lambda: bool(self._unstarted or self._prefilling),
        )
        self._backlog = BacklogHooks(scheduler, self._held_back) if allows(BACKLOG) else None

    def detach(self) -> None:
        """Let every held request go."""
        if self._attached:
            self._requests.listeners.remove(self._hear)
        self._attached = False
        self._patches.undo()
        if self._backlog:
            self._backlog.detach()
        self._steps.detach()
        for kept in self._slots, self._unstarted, self._prefilling, self._preempted, self._skipped:
            kept.clear()

    def may_be_held(self) -> list[VllmRequest]:
        """Return the requests that have yet to start, unless stock vLLM would have them as well."""
        is_stock = self.gate.is_stock and not len(self.gate.held_slots())
        return list(self._unstarted.values()) if self.may_hold and not is_stock else []

    def holds(self) -> dict[str, list[str]]:
        """Return the ids of the held requests, by the reason for which they wait."""
        return {
            reason: [self._unstarted[slot].request_id for slot in slots.tolist()]
            for reason, slots in holds_in(self.gate, self._clock()).items()
        }

    def slots_in_use(self) -> int:
        return _SLOTS - len(self._free_slots)

    def demand(self) -> float:
        self._tell(_MEASURE, 0)
        return self._demand.read(self.gate, self._clock())

    def _held_back(self) -> set[VllmRequest]:
        slots = self.gate.held_back() & self._unstarted.keys() if self._unstarted else ()
        return {self._unstarted[slot] for slot in slots}

    def _compile(self) -> None:
        """See to it that no request waits for the compiler, on a gate that is then thrown away."""
        pool = self._pool_hooks.pool
        gate: Any = Struct(CompiledGate(pool.compiled, 1, AdmissionConfig()))
        arrival = Arrival(0, 1, np.empty(0, np.int64))
        _arrive(gate, pool.struct, arrival, 0.0)
        _decide(gate, pool.struct, 0, 0.0)
        _tell(gate, pool.struct, _MEASURE, 0, 0, 0.0)
        _refuse(gate, 0.0)
        compile_step_kernels(gate, pool.struct)

    def _safely(self, action: Callable[..., object], *arguments: object) -> object:
        """Return the action's result, or None once we are detached."""
        if not self._attached:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.detach()
            self._on_fault(error)
            return None

    # What vLLM calls in place of its own methods.

    def _add_request(self, request: VllmRequest, *more: object, **named: object) -> object:
        waiting = len(self._scheduler.waiting)
        result = self._stock_add(request, *more, **named)
        # A connector's loads have their own queue, and a streamed prompt's later part has none.
        is_queued = len(self._scheduler.waiting) > waiting
        if is_queued and self._scheduler.requests.get(request.request_id) is request:
            self._safely(self._arrive, request)
        return result

    def _free_request(self, request: VllmRequest, *more: object, **named: object) -> object:
        result = self._stock_free(request, *more, **named)
        self._safely(self._finish, request)
        return result

    def _next_queue(self, *arguments: object, **keywords: object) -> object:
        queue = self._stock_next(*arguments, **keywords)
        if self._unstarted and queue is self._scheduler.waiting and queue:
            ours = self._safely(self._choose, queue, *arguments, *keywords.values())
            return queue if ours is None else ours
        return queue

    # What we do then.

    def _choose(
        self, waiting: RequestQueue, takes_loads: bool
    ) -> RequestQueue | _Offer | tuple[()]:
        scheduler = self._scheduler
        self._steps.settle()
        if scheduler.current_step != self._step:
            self._begin_step()
        # A step stays stock even if a switch comes within it, since we have not seen its skips.
        self._is_stock_step |= self.gate.is_stock and not self._is_reordered
        if self._is_stock_step:
            return waiting
        head = waiting.peek_request()
        # Under priority scheduling, a preempted request could wait behind one that is held.
        resuming = self._preempted.difference(self._skipped) if self._preempted else ()
        first = min(resuming, default=None)
        if (
            first is not None
            and first.status.name == "PREEMPTED"
            and first.priority <= head.priority
        ):
            return _Offer(first, self._take)
        if self._slots.get(head) not in self._unstarted:  # It was preempted, or has no slot.
            return waiting
        if len(self._skipped) >= _MAX_SKIPS:
            return _Offer(self._oldest_unskipped(), self._take)
        running, pool = len(scheduler.running), self._pool_hooks.pool.struct
        slot = _decide(self._gate, pool, running, self._clock()).slot
        if slot == NONE:
            return ()
        chosen, loads = self._unstarted[slot], scheduler.async_kv_waiting
        if takes_loads and loads and loads.peek_request() < chosen:
            return loads
        return _Offer(chosen, self._take)

    def _begin_step(self) -> None:
        self._step, self._is_stock_step, self._by_age = self._scheduler.current_step, False, []
        for request in self._skipped[:_MAX_SKIPS]:
            if (slot := self._slots.get(request, NONE)) in self._unstarted:
                self._tell(_PUT_BACK, slot)
        self._skipped.clear()
        if self._compiling and not self.gate.is_stock:  # An error need not wait for its turn.
            for request in filter(_is_compiling, self._compiling):
                check_grammar(self._scheduler, request)
        self._compiling = list(filter(_is_compiling, self._compiling))

    def _oldest_unskipped(self) -> VllmRequest:
        if not self._by_age:
            skipped = set(self._skipped)
            self._by_age = [each for each in self._unstarted.values() if each not in skipped]
            self._by_age.sort(key=self._priority_of)
            self._by_age.reverse()
        return self._by_age.pop()

    def _priority_of(self, request: VllmRequest) -> int:
        return request.priority if self._by_priority else 0

    def _take(self, request: VllmRequest) -> None:
        """vLLM has started the request that it was offered, or else it skips it for this step."""
        waiting = self._scheduler.waiting
        if waiting.peek_request() is request:
            waiting.pop_request()
        else:
            waiting.remove_request(request)
        if (slot := self._slots.get(request)) in self._unstarted:
            self._is_reordered = True  # vLLM puts it back at the head, ahead of older ones.
            if len(self._skipped) < _MAX_SKIPS:
                self._safely(self._tell, _SET_ASIDE, slot)
        if slot in self._unstarted or request in self._preempted:
            self._skipped.append(request)

    def _arrive(self, request: VllmRequest) -> None:
        if not self._free_slots:
            return
        self._is_reordered &= bool(self._unstarted)
        self._slots[request] = slot = self._free_slots.pop()
        self._unstarted[slot] = request
        if _is_compiling(request):
            self._compiling.append(request)
        tokens, session = request.num_prompt_tokens, NO_SESSION
        keys = self._requests.keys(request, tokens // self._requests.block_size)
        if request.session_id is not None:  # Its hash never leaves this process.
            session = hash((request.cache_salt, request.session_id)) or 1
        may_hit = self._scheduler.kv_cache_manager.prefix_cache_lookup_enabled(request)
        labels, tenancy = labels_of(request), self._requests.tenancy
        tenant = tenancy.tenant_of(request) if tenancy and tenancy.is_chosen else NO_TENANT
        arrival = Arrival(
            slot=slot,
            prompt_tokens=tokens,
            hashes=keys if may_hit else keys[:0],
            priority=self._priority_of(request),
            session=session,
            # Another engine may keep blocks for it. With no connector, that is a client's whim.
            is_due=bool(request.kv_transfer_params) and not self.may_hold,
            timeout=labels.timeout,
            max_tokens=labels.max_tokens,
            tenant=tenant,
            weight=tenancy.weight_of(tenant) if tenancy else 1.0,
            is_surplus=labels.is_surplus,
        )
        _arrive(self._gate, self._pool_hooks.pool.struct, arrival, self._clock())

    def _hear(self, kind: int, request: VllmRequest, hit_tokens: int) -> None:
        if (slot := self._slots.get(request)) is None:
            return
        if kind == ADMIT:
            del self._unstarted[slot]
            self._prefilling[request] = slot
            self._safely(self._tell, _START, slot, hit_tokens)
        elif kind == FIRST_TOKEN:
            if self._prefilling.pop(request, None) is not None:
                self._safely(self._tell, _FIRST_TOKEN, slot)
        elif kind == PREEMPT:
            if self._by_priority and self.may_hold:
                self._preempted.add(request)
        else:
            self._preempted.discard(request)

    def _refuse_late(self) -> None:
        """A refused request stays in vLLM's queue until this step ends, but leaves the gate's."""
        while self._unstarted and self.gate.refuse_at[0] <= (now := self._clock()):
            slot, retry_after, is_shed = _refuse(self._gate, now)
            if slot != NONE:
                message = refusal_message(retry_after, is_shed)
                refuse_after_step(self._scheduler, self._unstarted[slot], message)
                self.on_refusal(self._unstarted[slot], retry_after)

    def _note_first_tokens(self) -> None:
        """The request hooks tell of a first token within the next step, too late for its pace."""
        for request in [each for each in self._prefilling if each.num_output_tokens]:
            self._tell(_FIRST_TOKEN, self._prefilling.pop(request))

    def _finish(self, request: VllmRequest) -> None:
        if (slot := self._slots.pop(request, None)) is None:
            return
        self._unstarted.pop(slot, None)
        self._prefilling.pop(request, None)
        self._preempted.discard(request)
        self._free_slots.append(slot)
        # An embedding is answered with no tokens.
        is_answered = request.status.name not in ("FINISHED_ABORTED", "FINISHED_ERROR")
        tokens = max(request.num_output_tokens, int(is_answered))
        self._tell(_FINISH if is_answered else _CUT, slot, tokens)

    def _tell(self, what: int, slot: int, tokens: int = 0) -> None:
        _tell(self._gate, self._pool_hooks.pool.struct, what, slot, tokens, self._clock())


def _is_compiling(request: VllmRequest) -> bool:
    return request.status.name == _COMPILING


@gil_kernel
def _arrive(gate: CompiledGate, pool: CompiledPool, arrival: Arrival, now: float) -> None:
    gate.arrive(pool, arrival, now)


@gil_kernel
def _decide(gate: CompiledGate, pool: CompiledPool, running: int, now: float) -> Decision:
    return gate.decide(pool, running, now)


@gil_kernel
def _tell(
    gate: CompiledGate, pool: CompiledPool, what: int, slot: int, tokens: int, now: float
) -> None:
    if what == _FIRST_TOKEN:
        gate.first_token(slot, now)
    elif what == _START:
        gate.start(pool, slot, tokens, now)
    elif what in (_FINISH, _CUT):
        gate.finish(pool, slot, tokens, what == _CUT, now)
    elif what == _SET_ASIDE:
        gate.set_aside(slot)
    elif what == _PUT_BACK:
        gate.put_back(slot)
    elif what == _MEASURE:
        gate.measure(pool, now)


@gil_kernel
def _refuse(gate: CompiledGate, now: float) -> Refusal:
    return gate.refuse(now)
