"""The request hooks, which watch requests take and release blocks, and change nothing."""

import math
import time
from collections.abc import Callable
from operator import add
from typing import Any, cast

import numpy as np

from wakman.arrays import NONE, Int64s
from wakman.cache.events import ADMIT, FINISH, PREEMPT, PROGRESS, RESUME
from wakman.cache.policy import Request
from wakman.cache.size import Shape
from wakman.control.samples import Counts, Sample, Visit
from wakman.vllm.blocks import RESERVED_BLOCKS, keys_of
from wakman.vllm.layouts import layout_of
from wakman.vllm.patches import NewArgumentError, Patches, reraise
from wakman.vllm.protocols import (
    Block,
    CacheManager,
    VllmRequest,
)
from wakman.vllm.tenancy import Tenancy

FIRST_TOKEN = PROGRESS + 1
"""Only listeners are told of this kind of event."""

_UNREAD: tuple[Int64s, list[bytes]] = np.empty(0, np.int64), []


class RequestHooks:
    """Wraps a `KVCacheManager`, and hands `sink` a sample of each event.

    A request counts once, when it first gets blocks. Only hits in this pool count.

    `between_requests` runs where no change to the pool is half done. An error in it, in `sink` or
    in the hooks goes to `on_fault`, and vLLM's call goes on.
    """

    def __init__(
        self,
        manager: CacheManager,
        clock: Callable[[], float],
        sink: Callable[[Sample], None],
        between_requests: Callable[[], None] = lambda: None,
        on_fault: Callable[[Exception], None] = reraise,
        tenancy: Tenancy | None = None,
    ) -> None:
        self.blocks = manager.block_pool
        self.capacity: int = self.blocks.num_gpu_blocks - RESERVED_BLOCKS
        self.layout, numbers = layout_of(manager)
        self.groups = cast(list[int], numbers)  # A group that caches nothing is an obstacle.
        """Our number for each of vLLM's."""
        anchor = manager.coordinator.single_type_managers[numbers.index(0)]
        self.block_size: int = anchor.block_size
        self._cached_blocks = anchor.num_cached_block
        self._stride = self.block_size // self.blocks.hash_block_size
        """vLLM hashes the smallest of its blocks, and we need the hashes that end the anchor's."""
        self.clock, self._sink, self.tenancy = clock, sink, tenancy
        self._between_requests, self._on_fault = between_requests, on_fault
        self.counts, self.resets, self._next_number = Counts(), 0, 0
        self.takes_samples = True
        """A request that starts while this is false is not counted, and gives no sample."""
        self.tier_policy: Any = None
        """The policy of vLLM's CPU tier, if it is ours, which counts the tier's resets."""
        self.focus: VllmRequest | None = None
        """The request that the pool's calls are now about, since they do not say."""
        self.deferred: dict[int, Request] = {}
        """Requests whose blocks vLLM frees a step later, by the id of their last block."""
        self.notes_deferred = False
        self.listeners: list[Callable[[int, VllmRequest, int], None]] = []
        """Each hears the kind, the request and its hit tokens in both tiers, when one is admitted,
        preempted, resumed or finished, and at its first token."""
        self._visits: dict[str, Visit] = {}
        self._keys: dict[str, tuple[Int64s, list[bytes]]] = {}
        """Each request's keys and the last hash that they came from, so that none is read twice."""
        self._with_blocks: dict[str, VllmRequest] = {}
        self._decoding: set[str] = set()
        """The requests with blocks, whose prompt is cached, and whose first token is noted."""
        self._attached = True
        keys_of([])  # So that no request waits for the compiler.

        self._patches = Patches()
        wrap = self._patches.wrap
        self._stock_allocate = wrap(manager, "allocate_slots", self._allocate_slots)
        self._stock_free = wrap(manager, "free", self._free)
        self._stock_reset = wrap(manager, "reset_prefix_cache", self._reset_prefix_cache)
        self._stock_pop = wrap(manager, "pop_blocks_for_free", self._pop_blocks_for_free)
        self._stock_skip = wrap(manager, "remove_skipped_blocks", self._remove_skipped_blocks)

    def detach(self) -> None:
        self._attached = False
        self._patches.undo()

    @property
    def shape(self) -> Shape:
        return Shape(self.capacity, self.block_size, self.layout)

    def view(self, request: VllmRequest | None) -> Request:
        """Return what a policy may know of one of vLLM's requests, or of None."""
        if request is None:
            return Request(NONE, self.clock(), 0, 0)
        visit = self._visits.get(request.request_id)
        number = self._next_number if visit is None else visit.number
        return Request(number, self.clock(), request.num_prompt_tokens, request.num_output_tokens)

    def keys(self, request: VllmRequest, count: int) -> Int64s:
        """Return the keys of a request's first `count` blocks or more, as far as it has hashes."""
        name, hashes, stride = request.request_id, request.block_hashes, self._stride
        keys, last = self._keys.get(name, _UNREAD)
        read = len(keys) * stride
        if hashes[read - 1 : read] != last and read:  # A streamed prompt has rewritten its tail.
            keys, read = _UNREAD[0], 0
        if len(keys) < count:
            later = keys_of(hashes[read + stride - 1 :: stride] if read or stride > 1 else hashes)
            keys = np.concatenate([keys, later]) if read else later
            if name in self._visits or request is self.focus:
                self._keys[name] = keys, hashes[len(keys) * stride - 1 : len(keys) * stride]
        return keys

    @property
    def admitting(self) -> bool:
        """Whether cached blocks that are taken now are hits."""
        return self.focus is not None and self.focus.request_id not in self._visits

    def _allocate_slots(
        self,
        request: VllmRequest,
        num_new_tokens: int,
        *more: object,
        num_lookahead_tokens: int | None = None,
        **named: object,
    ) -> object:
        """vLLM calls this for each request in each step. It returns None if there is no room.

        A decode's call is spelled out, which Python makes faster than one with stars.
        """
        if num_lookahead_tokens is not None:
            if not (more or named) and request.request_id in self._decoding:
                self.focus = request
                blocks = self._stock_allocate(
                    request, num_new_tokens, num_lookahead_tokens=num_lookahead_tokens
                )
                self.focus = None
                return blocks
            named["num_lookahead_tokens"] = num_lookahead_tokens
        return self._allocate_and_note(request, num_new_tokens, *more, **named)

    def _allocate_and_note(
        self, request: VllmRequest, *arguments: object, **keywords: object
    ) -> object:
        if request.request_id in self._with_blocks:
            self.focus = request
            blocks = self._stock_allocate(request, *arguments, **keywords)
            self.focus = None
            if request.request_id not in self._decoding:
                self._safely(self._note_progress, request)
            return blocks
        self._safely(self._between_requests)
        self.focus, free_blocks = request, self.blocks.get_num_free_blocks()
        blocks = self._stock_allocate(request, *arguments, **keywords)
        self.focus = None
        if blocks is not None:
            hits = arguments[1] if len(arguments) > 1 else keywords.get("num_new_computed_tokens")
            loads = keywords.get("num_external_computed_tokens", 0)
            self._safely(self._took, request, hits or 0, loads, free_blocks)
        return blocks

    def _free(self, request: VllmRequest, *more: object, **named: object) -> Any:
        if more or named:
            return self._pass_on("free", self._stock_free, request, *more, **named)
        self._safely(self._between_requests)
        self.focus, free_blocks = request, self.blocks.get_num_free_blocks()
        cached_blocks = self._cached_blocks.get(request.request_id, 0)
        self._stock_free(request)
        self.focus = None
        self._safely(self._let_go, request, free_blocks, cached_blocks)

    def _pop_blocks_for_free(self, request: VllmRequest, *more: object, **named: object) -> object:
        if more or named:
            return self._pass_on("pop_blocks_for_free", self._stock_pop, request, *more, **named)
        cached_blocks = self._cached_blocks.get(request.request_id, 0)
        blocks = self._stock_pop(request)
        self._safely(self._defer, request, blocks, cached_blocks)
        return blocks

    def _remove_skipped_blocks(self, request_id: str, *more: object, **named: object) -> object:
        """Behind a connector, vLLM slides a request's windows once more just before it ends."""
        self.focus = self._with_blocks.get(request_id)
        result = self._stock_skip(request_id, *more, **named)
        self.focus = None
        return result

    def _reset_prefix_cache(self, *more: object, **named: object) -> bool:
        if more or named:
            return self._pass_on("reset_prefix_cache", self._stock_reset, *more, **named)
        was_reset = self._stock_reset()
        self.resets += was_reset
        return was_reset

    def _pass_on(
        self, name: str, stock: Callable[..., Any], /, *arguments: object, **keywords: object
    ) -> Any:
        if self._attached:
            self._on_fault(NewArgumentError(name))
        return stock(*arguments, **keywords)

    def _safely(self, action: Callable[..., None], *arguments: object) -> None:
        if self._attached:
            try:
                action(*arguments)
            except Exception as error:
                self._on_fault(error)

    def _defer(self, request: VllmRequest, blocks: list[Block], cached_blocks: int) -> None:
        if blocks and self.notes_deferred:
            self.deferred[blocks[-1].block_id] = self.view(request)
        self._let_go(request, self.blocks.get_num_free_blocks(), cached_blocks)

    def _took(
        self, request: VllmRequest, hit_tokens: int, loaded_tokens: int, free_blocks: int
    ) -> None:
        visit = self._visits.get(request.request_id)
        kind = RESUME if visit else ADMIT
        if visit is None:
            now, waited = self.clock(), max(time.time() - request.arrival_time, 0)
            may_hit = request.prefix_cache_hit_limit is None
            number, self._next_number = self._next_number, self._next_number + 1
            visit = Visit(number, now - waited, now, hit_tokens, may_hit, request.priority)
            visit.cpu_hit_tokens = loaded_tokens
            if self.tenancy:
                visit.tenant = self.tenancy.tenant_of(request)
            self._visits[request.request_id] = visit
            visit.shed = not self.takes_samples
            if self.takes_samples:
                added = 1, request.num_prompt_tokens, hit_tokens
                self.counts = visit.counts = Counts._make(map(add, self.counts, added))
        visit.taken_tokens = request.num_tokens
        visit.scheduled_tokens -= hit_tokens + loaded_tokens
        self._with_blocks[request.request_id] = request
        visit.cached_blocks = self._cached_blocks.get(request.request_id, 0)
        if loaded_tokens:  # vLLM caches them later, but they have evicted others by now.
            visit.cached_blocks = (hit_tokens + loaded_tokens) // self.block_size
        self._report(kind, request, visit, free_blocks, is_event=True)
        self._tell(kind, request, hit_tokens + loaded_tokens)

    def _note_progress(self, request: VllmRequest) -> None:
        visit = self._visits[request.request_id]
        prompt_blocks = visit.taken_tokens // self.block_size
        cached_blocks = min(self._cached_blocks.get(request.request_id, 0), prompt_blocks)
        if cached_blocks > visit.cached_blocks:
            visit.cached_blocks = cached_blocks
            self._report(PROGRESS, request, visit, self.capacity, is_event=False)
        self._note_first_token(request, visit)
        if request.num_output_tokens and cached_blocks == prompt_blocks:
            self._decoding.add(request.request_id)

    def _note_first_token(self, request: VllmRequest, visit: Visit) -> None:
        """vLLM schedules a step as soon as it has the output of the last, so this is on time."""
        if request.num_output_tokens and math.isnan(visit.first_token):
            visit.first_token = self.clock()
            self._tell(FIRST_TOKEN, request)

    def _tell(self, kind: int, request: VllmRequest, hit_tokens: int = 0) -> None:
        for listener in tuple(self.listeners):  # One that fails leaves the list.
            listener(kind, request, hit_tokens)

    def _let_go(self, request: VllmRequest, free_blocks: int, cached_blocks: int) -> None:
        visit = self._visits.get(request.request_id)
        if visit is None:
            return
        held, finished = request.request_id in self._with_blocks, request.is_finished()
        self._note_first_token(request, visit)
        self._with_blocks.pop(request.request_id, None)
        self._decoding.discard(request.request_id)
        # Under async scheduling, vLLM counts tokens as computed that it has yet to sample.
        computed = min(request.num_computed_tokens, request.num_tokens)
        visit.taken_tokens = max(computed, visit.taken_tokens)
        visit.cached_blocks = cached_blocks
        visit.scheduled_tokens += computed * held
        visit.preemptions += held and not finished
        visit.aborted = request.status.name == "FINISHED_ABORTED"
        if held or finished:
            self._report(FINISH if finished else PREEMPT, request, visit, free_blocks, held)
        if finished:
            self._tell(FINISH, request)
            del self._visits[request.request_id]
            self._keys.pop(request.request_id, None)
        elif held:
            self._tell(PREEMPT, request)

    def _report(
        self, kind: int, request: VllmRequest, visit: Visit, free_blocks: int, is_event: bool
    ) -> None:
        if visit.shed:
            return
        count = visit.taken_tokens // self.block_size
        # There may be fewer, since under speculation a hash waits for the tokens after its block.
        keys = self.keys(request, count)[:count]
        cached_tokens = min(visit.taken_tokens, (visit.cached_blocks + 1) * self.block_size - 1)
        record = (
            *(self.clock(), kind, visit.number),
            *(request.num_prompt_tokens, request.num_output_tokens, visit.taken_tokens),
            *(visit.hit_tokens if kind == ADMIT else 0, self.capacity - free_blocks),
        )
        tier_resets = self.tier_policy.resets if self.tier_policy else 0
        self._sink(Sample(record, keys, visit, self.resets, is_event, cached_tokens, tier_resets))
