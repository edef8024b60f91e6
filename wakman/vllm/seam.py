"""Joins one of our pools to vLLM's block pool, so that our policy chooses vLLM's victims.

vLLM still finds the hits, counts the references and keeps its free list in its own order. The
seam mirrors each change in a block table, and answers the one question of which free blocks to
take. It handles a single full-attention group.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s, offsets_of
from wakman.cache import pool
from wakman.cache.events import ADMIT, EVENT, FINISH, PREEMPT, RESUME, Events, no_events
from wakman.cache.pool import Pool
from wakman.errors import WakmanError
from wakman.policies.base import Request
from wakman.policies.lru import Lru

_RESERVED = 1  # vLLM's block 0 is never used, so its ids are ours plus one.


@dataclass(slots=True)
class _Tracked:
    number: int
    taken_tokens: int = 0
    """0 while the request holds no blocks."""


class Seam:
    """Attach it to a `KVCacheManager` whose pool is empty. It starts on LRU."""

    def __init__(self, manager: Any, clock: Callable[[], float]) -> None:
        groups = manager.coordinator.single_type_managers
        if [type(group).__name__ for group in groups] != ["FullAttentionManager"]:
            raise WakmanError("only models with full attention in every layer are supported")
        self._blocks = manager.block_pool
        self._block_size = groups[0].block_size
        self.pool = Pool(self._blocks.num_gpu_blocks - _RESERVED, self._block_size, Lru)
        self._clock = clock
        self._tracked: dict[str, _Tracked] = {}
        self._admitted = self._hit_blocks = 0
        self._request = Request(NONE, 0.0, 0, 0)
        self._is_new = False
        self._records: list[tuple[float, ...]] = []
        self._chains: list[Int64s] = []

        self._wrapped: list[tuple[Any, str]] = []
        self._stock_allocate_slots = self._wrap(manager, "allocate_slots", self._allocate_slots)
        self._stock_free = self._wrap(manager, "free", self._free)
        self._stock_touch = self._wrap(self._blocks, "touch", self._touch)
        self._stock_cache = self._wrap(self._blocks, "cache_full_blocks", self._cache_full_blocks)
        self._stock_free_blocks = self._wrap(self._blocks, "free_blocks", self._free_blocks)
        self._wrap(self._blocks.free_block_queue, "popleft_n", self._take_free_blocks)

    def detach(self) -> None:
        """Leave vLLM as stock. Its free list is in order, so it carries on as LRU."""
        while self._wrapped:
            delattr(*self._wrapped.pop())

    def take_events(self) -> Events:
        """Everything since the last call."""
        if not self._records:
            return no_events()
        offsets = offsets_of(np.array([len(chain) for chain in self._chains]))
        events = Events(np.array(self._records, EVENT), offsets, np.concatenate(self._chains))
        self._records, self._chains = [], []
        return events

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        stock = getattr(owner, name)
        setattr(owner, name, wrapper)
        self._wrapped.append((owner, name))
        return stock

    def _allocate_slots(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        """vLLM calls this for each request in each step. It returns None if there is no room."""
        self._is_new = request.request_id not in self._tracked
        tracked = self._tracked.get(request.request_id) or _Tracked(self._admitted)
        self._focus(request, tracked)
        self._hit_blocks = 0
        busy_blocks = self._busy_blocks()
        blocks = self._stock_allocate_slots(request, *arguments, **keywords)
        if blocks is not None and not tracked.taken_tokens:
            tracked.taken_tokens = request.num_tokens
            self._tracked[request.request_id] = tracked
            self._admitted += self._is_new
            self._log(ADMIT if self._is_new else RESUME, request, request.num_tokens, busy_blocks)
        return blocks

    def _free(self, request: Any) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is not None and tracked.taken_tokens:
            self._focus(request, tracked)
            computed = max(request.num_computed_tokens, tracked.taken_tokens)
            kind = FINISH if request.is_finished() else PREEMPT
            self._log(kind, request, computed, self._busy_blocks())
            tracked.taken_tokens = 0
        self._stock_free(request)
        if request.is_finished():
            self._tracked.pop(request.request_id, None)

    def _touch(self, blocks: Sequence[Any]) -> None:
        self._stock_touch(blocks)
        self._hit_blocks += len(blocks)
        self.pool.run(pool.claim, _ids(blocks), self._is_new, self._request, self.pool.scratch)

    def _take_free_blocks(self, count: int) -> list[Any]:
        chosen = np.empty(count, np.int32)
        self.pool.run(pool.allocate, chosen, self._request.now)
        blocks = [self._blocks.blocks[index + _RESERVED] for index in chosen.tolist()]
        for block in blocks:
            self._blocks.free_block_queue.remove(block)
        return blocks

    def _cache_full_blocks(
        self,
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        **keywords: Any,
    ) -> None:
        first, end, group = num_cached_blocks, num_full_blocks, kv_cache_group_id
        self._stock_cache(request, blocks, first, end, block_size, group, **keywords)
        keys = _keys(request.block_hashes[first:end])
        self.pool.run(pool.store, _ids(blocks[first:end]), keys, group, first, self._request)

    def _free_blocks(self, ordered_blocks: Iterable[Any], **keywords: Any) -> None:
        tail_first = list(ordered_blocks)
        self._stock_free_blocks(tail_first, **keywords)
        self.pool.run(pool.release, _ids(tail_first[::-1]), self._request, self.pool.scratch)

    def _focus(self, request: Any, tracked: _Tracked) -> None:
        """Note whose blocks the pool's next calls are about, since they do not say."""
        self._request = Request(
            tracked.number, self._clock(), request.num_prompt_tokens, request.num_output_tokens
        )

    def _busy_blocks(self) -> int:
        return self.pool.table.capacity - self._blocks.get_num_free_blocks()

    def _log(self, kind: int, request: Any, computed_tokens: int, busy_blocks: int) -> None:
        number, now, prompt_tokens, generated_tokens = self._request
        hit_tokens = self._hit_blocks * self._block_size if kind == ADMIT else 0
        counts = (prompt_tokens, generated_tokens, computed_tokens, hit_tokens, busy_blocks)
        self._records.append((now, kind, number, *counts))
        self._chains.append(_keys(request.block_hashes[: computed_tokens // self._block_size]))


def _ids(blocks: Sequence[Any]) -> Int32s:
    return np.array([block.block_id - _RESERVED for block in blocks], np.int32)


def _keys(block_hashes: Sequence[bytes]) -> Int64s:
    """62 bits of each digest. vLLM finds the hits itself, so a collision cannot cause one."""
    words = len(block_hashes[0]) // 8 if block_hashes else 1
    return np.frombuffer(b"".join(block_hashes), np.int64)[::words] >> 2
