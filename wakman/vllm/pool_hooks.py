"""The block-pool hooks, which join one of our pools to vLLM's, so that we choose its victims.

vLLM still finds the hits, counts the references and keeps its free list in its own order. The
hooks mirror each change in a block table, and answer the one question of which free blocks to
take. So they can let go at any moment, and vLLM carries on as LRU.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from wakman.arrays import NONE
from wakman.cache.layout import FULL
from wakman.cache.policy import Request
from wakman.cache.pool import PolicyFactory, Pool
from wakman.errors import WakmanError
from wakman.policies.lru import Lru
from wakman.vllm.blocks import RESERVED_BLOCKS, OutOfStepError, contents_of, keys_of
from wakman.vllm.internals import EVICT_CACHED_BLOCK
from wakman.vllm.mirror import Mirror
from wakman.vllm.patches import NewArgumentError, Patches, reraise
from wakman.vllm.protocols import (
    Block,
    VllmRequest,
)
from wakman.vllm.request_hooks import RequestHooks

_ORDER_HINTS = ("unpin_blocks",)
_ORDER_USES = ("insert_before_cached", "iter_blocks_after")


class OrderNeededError(WakmanError):
    """Some part of vLLM sets or predicts the order of eviction. Only the stock order honours it."""

    def __init__(self, call: str) -> None:
        super().__init__(f"something in vLLM relies on the free list's order, through {call}")


@dataclass(slots=True)
class _Reply:
    """Generated blocks that vLLM has cached and we have not yet, to save a call for each.

    They are in use, so the table can do without them until one is hit or released.
    """

    request: VllmRequest
    blocks: list[Block]
    """vLLM's own list of the request's blocks, which it extends in place."""
    first: int
    end: int


class PoolHooks:
    """Wraps a `BlockPool`, with whatever it holds, and starts on LRU.

    After an error it detaches and calls `on_fault`. If that returns, vLLM's call goes on as stock.
    With `gathers_replies`, a policy hears of a reply's blocks once one is hit or released, which
    spares a server a call for each. Without it, it hears of each as it fills, as in the simulator.

    `copying` has the ids of blocks that are on their way to a CPU tier. To reuse one would make the
    GPU wait, so a policy gets its chain only once it has arrived, or when nothing else is free.
    """

    def __init__(
        self,
        requests: RequestHooks,
        on_fault: Callable[[Exception], None] = reraise,
        gathers_replies: bool = True,
        copying: Container[int] = (),
    ) -> None:
        self._copying = copying
        self._gathers_replies = gathers_replies and requests.layout == FULL
        self._requests, self._blocks, self._on_fault = requests, requests.blocks, on_fault
        self._queue = self._blocks.free_block_queue
        self._by_id = self._blocks.blocks
        self.start_anew()
        self.attached = requests.notes_deferred = True

        self._patches = Patches()
        wrap = self._patches.wrap
        self._stock_touch = wrap(self._blocks, "touch", self._touch)
        self._stock_pop = wrap(self._queue, "popleft_n", self._popleft_n)
        self._stock_cache = wrap(self._blocks, "cache_full_blocks", self._cache_full_blocks)
        self._stock_free = wrap(self._blocks, "free_blocks", self._free_blocks)
        self._stock_evict = wrap(self._blocks, "evict_blocks", self._evict_blocks)
        self._stock_reset = wrap(self._blocks, "reset_prefix_cache", self._reset_prefix_cache)
        self._is_demoting = False
        if self.pool.compiled.groups.state == NONE:
            hints: Sequence[str] = (*_ORDER_HINTS, "deprioritize_blocks")
        else:  # Only with states does vLLM demote blocks, or change the content of one in use.
            hints = _ORDER_HINTS
            self._stock_demote = wrap(self._blocks, "deprioritize_blocks", self._deprioritize)
            self._stock_partial = wrap(self._blocks, "cache_partial_block", self._cache_partial)
            self._stock_drop = wrap(self._blocks, EVICT_CACHED_BLOCK, self._drop_content)
        for owner, names in ((self._blocks, hints), (self._queue, _ORDER_USES)):
            for name in names:
                wrap(owner, name, partial(self._stand_aside, name, getattr(owner, name)))

    def switch(self, policy: PolicyFactory, now: float, warm: bool = True) -> None:
        self.release_copied()
        self.pool.switch(policy, now, warm)

    def start_anew(self) -> None:
        """Start from a new table under LRU, which knows just what vLLM's pool holds now."""
        self.pool = Pool(*self._requests.shape[:2], Lru, layout=self._requests.layout)
        self._replies: dict[str, _Reply] = {}
        self._checkpoints: dict[int, Request] = {}
        """The request that saved each state which vLLM cached out of turn, by its block's id."""
        self._spared: list[tuple[list[Block], Request]] = []
        self._mirror, blocks = Mirror(self.pool), self._by_id[RESERVED_BLOCKS:]
        contents = contents_of(blocks, self._requests.groups)
        refs = np.array([block.ref_cnt for block in blocks], np.int32)
        if len(contents) or refs.any():  # Otherwise the table stays just as the simulator's starts.
            free = self._queue.get_all_free_blocks()
            self._mirror.adopt(contents, refs, free, self._requests.clock())

    def detach(self) -> None:
        self.attached = self._requests.notes_deferred = False
        self._requests.deferred.clear()
        self._patches.undo()

    def _safely(
        self, change: Callable[..., None], /, *arguments: object, **keywords: object
    ) -> None:
        if self.attached:
            try:
                change(*arguments, **keywords)
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self.attached:
            self.detach()
            self._on_fault(error)

    # What vLLM calls in place of its own methods.

    def _touch(self, blocks: Sequence[Block], *more: object, **named: object) -> Any:
        if more or named:
            return self._pass_on("touch", self._stock_touch, blocks, *more, **named)
        self._stock_touch(blocks)
        if blocks:
            self._safely(self._claimed, blocks)

    def _popleft_n(self, n: int, *more: object, **named: object) -> list[Block]:
        if more or named:
            return self._pass_on("popleft_n", self._stock_pop, n, *more, **named)
        if self._requests.focus is None:  # No request is being given room, so this is no eviction.
            self._give_up(OrderNeededError("popleft_n"))
        taken: list[Block] = []
        try:  # This and the next run for each block of a reply, so they spare themselves calls.
            if self.attached and n == 1:
                free = self._free_count(1) if self._spared else self._queue.num_free_blocks
                index = self._mirror.allocate(1, self._requests.clock(), free)
                block = self._by_id[index]
                self._queue.remove(block)  # vLLM refuses a block that is not free.
                return [block]
            if self.attached:
                self._take(n, taken)
        except Exception as error:
            self._give_up(error)
        return taken if len(taken) == n else taken + self._stock_pop(n - len(taken))

    def _cache_full_blocks(self, request: VllmRequest, *arguments: object, **keywords: Any) -> None:
        self._stock_cache(request, *arguments, **keywords)
        reply, end = self._replies.get(request.request_id), keywords.get("num_full_blocks")
        if reply and end and keywords.get("blocks") is reply.blocks:
            reply.end = end
        else:
            self._safely(self._stored, request, *arguments, **keywords)

    def _free_blocks(
        self, ordered_blocks: Iterable[Block], *hints: object, **named_hints: object
    ) -> None:
        tail_first = list(ordered_blocks)
        if any(hints) or any(named_hints.values()):
            self._give_up(OrderNeededError("evict_first"))
        self._stock_free(tail_first, *hints, **named_hints)
        if tail_first:
            self._safely(self._released, tail_first)

    def _evict_blocks(self, block_ids: set[int], *more: object, **named: object) -> Any:
        if more or named:
            return self._pass_on("evict_blocks", self._stock_evict, block_ids, *more, **named)
        self._stock_evict(block_ids)
        self._safely(self._discarded, block_ids)

    def _deprioritize(self, blocks: Iterable[Block], *more: object, **named: object) -> Any:
        if more or named:
            return self._pass_on("deprioritize_blocks", self._stock_demote, blocks, *more, **named)
        blocks, self._is_demoting = list(blocks), True
        self._stock_demote(blocks)
        self._is_demoting = False
        self._safely(self._mirror.demote, blocks)

    def _cache_partial(self, *arguments: object, **keywords: object) -> object:
        key = self._stock_partial(*arguments, **keywords)
        if key is not None:
            self._safely(self._keyed_anew, *arguments, **keywords)
        return key

    def _drop_content(self, block: Block, *more: object, **named: object) -> object:
        was_cached = self._stock_drop(block, *more, **named)
        if block.ref_cnt:  # A free one is our own victim, or has come through `evict_blocks`.
            self._safely(self._discarded, [block.block_id])
        return was_cached

    def _reset_prefix_cache(self, *more: object, **named: object) -> bool:
        if more or named:
            return self._pass_on("reset_prefix_cache", self._stock_reset, *more, **named)
        was_reset = self._stock_reset()
        if was_reset:
            self._safely(self._cleared)
        return was_reset

    def _pass_on(
        self, name: str, stock: Callable[..., Any], /, *arguments: object, **keywords: object
    ) -> Any:
        self._give_up(NewArgumentError(name))
        return stock(*arguments, **keywords)

    def _stand_aside(
        self, name: str, stock: Callable[..., Any], /, *arguments: object, **keywords: object
    ) -> object:
        if not self._is_demoting:
            self._give_up(OrderNeededError(name))
        return stock(*arguments, **keywords)

    # Each change, made again in our table.

    def _claimed(self, blocks: Sequence[Block]) -> None:
        """Take cached blocks, which is no hit for a resumed request or a connector's copy."""
        requests = self._requests
        self.release_copied()
        arguments = (blocks, requests.admitting, requests.view(requests.focus))
        if not self._mirror.claim(*arguments):
            self._store_replies(*self._replies)
            if not self._mirror.claim(*arguments):
                raise OutOfStepError("vLLM took a cached block that we hold to be empty")

    def _take(self, count: int, taken: list[Block]) -> None:
        self._mirror.allocate(count, self._requests.clock(), self._free_count(count))
        remove = self._queue.remove
        for block in map(self._by_id.__getitem__, self._mirror.allocated(count)):
            remove(block)
            taken.append(block)

    def _stored(
        self,
        request: VllmRequest,
        blocks: list[Block],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        **_: object,
    ) -> None:
        first, end = num_cached_blocks, num_full_blocks
        if first * block_size >= request.num_prompt_tokens and self._gathers_replies:
            self._store_replies(request.request_id)
            self._replies[request.request_id] = _Reply(request, blocks, first, end)
            return
        group, view = self._requests.groups[kv_cache_group_id], self._requests.view(request)
        spans = [(first, end)]
        if group >= self._requests.layout.full_groups:  # vLLM may have cached only some of them.
            runs = groupby(range(*spans[0]), lambda place: self._is_news(blocks[place]))
            spans = [(run[0], run[-1] + 1) for run in (list(run) for kept, run in runs if kept)]
        for first, end in spans:
            count = -(-end * block_size // self._requests.block_size)
            keys = self._requests.keys(request, count)
            if len(keys) == count - 1 and block_size < self._requests.block_size:
                # The anchor's hash waits for later tokens, so the last smaller one stands in.
                keys = np.concatenate([keys, keys_of(request.block_hashes[-1:])])
            self._mirror.store(blocks[first:end], keys, group, first, view)

    def _is_news(self, block: Block) -> bool:
        """Tell whether vLLM has cached a block and we have not, as `_keyed_anew` may have."""
        if block.block_hash is None:
            return False
        return bool(self.pool.table.content[block.block_id - RESERVED_BLOCKS] == NONE)

    def _keyed_anew(
        self,
        request: VllmRequest,
        block: Block,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
        **_: object,
    ) -> None:
        """vLLM has cached a state out of turn: a checkpoint, or one whose hash came late."""
        if not self._is_news(block):
            self._discarded([block.block_id])
        end, group = -(-num_tokens // block_size), self._requests.groups[kv_cache_group_id]
        keys = self._requests.keys(request, end)
        self._checkpoints[block.block_id] = view = self._requests.view(request)
        self._mirror.store([block], keys, group, end - 1, view)

    def _store_replies(self, *names: str) -> None:
        for name in names:
            if reply := self._replies.pop(name, None):
                span, view = slice(reply.first, reply.end), self._requests.view(reply.request)
                keys = self._requests.keys(reply.request, reply.end)
                self._mirror.store(reply.blocks[span], keys, 0, reply.first, view)

    def _released(self, tail_first: list[Block]) -> None:
        requests = self._requests
        self._store_replies(*([requests.focus.request_id] if requests.focus else self._replies))
        deferred = None if requests.focus else requests.deferred.pop(tail_first[0].block_id, None)
        saved = self._checkpoints
        owners = [saved.pop(x.block_id) for x in tail_first if x.block_id in saved] if saved else []
        if requests.focus:
            self._release_chain(tail_first, requests.view(requests.focus))
        elif deferred:
            self._release_chain(tail_first, deferred._replace(now=requests.clock()))
        elif len(owners) == len(tail_first):  # vLLM frees all of a step's checkpoints at once.
            for block, owner in zip(tail_first, owners, strict=True):
                self._release_chain([block], owner._replace(now=requests.clock()))
        else:
            self._release_chain(tail_first, requests.view(None))

    def _release_chain(self, tail_first: list[Block], request: Request) -> None:
        self.release_copied()
        is_lru = isinstance(self.pool.policy, Lru)  # That must keep vLLM's order.
        if self._copying and not is_lru and self._is_copying(tail_first):
            self._spared.append(([block for block in tail_first if block.block_hash], request))
            tail_first = [block for block in tail_first if not block.block_hash]
        self._mirror.release(tail_first, request)

    def _is_copying(self, blocks: Sequence[Block]) -> bool:
        return any(block.block_id in self._copying for block in blocks)

    def release_copied(self) -> None:
        """Give the policy the chains whose copies have ended, which they do in order."""
        while self._spared and not self._is_copying(self._spared[0][0]):
            self._mirror.release(*self._spared.pop(0))

    def _release_spared(self, needed: float = math.inf) -> None:
        while self._spared and self.pool.table.free_count() < needed:
            self._mirror.release(*self._spared.pop(0))

    def _free_count(self, needed: int) -> int:
        """Return vLLM's count of free blocks, less those that we can still spare."""
        self.release_copied()
        self._release_spared(needed)
        return int(self.pool.table.free_count()) if self._spared else self._queue.num_free_blocks

    def _discarded(self, block_ids: Iterable[int]) -> None:
        self._release_spared()
        self._store_replies(*self._replies)
        ids = np.fromiter(block_ids, np.int32) - RESERVED_BLOCKS
        self.pool.discard(ids[ids >= 0])

    def _cleared(self) -> None:
        self._release_spared()
        self._store_replies(*self._replies)
        self.pool.clear(self._requests.clock())
