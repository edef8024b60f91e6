"""The tier hooks, which mirror vLLM's CPU tier in one of ours, and offer it our victims.

Our tier only advises. A chunk that it has dropped waits in a queue until vLLM needs room, and
whatever that queue cannot supply goes by vLLM's own LRU. So the two need not agree exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache.events import FINISH
from wakman.cache.pool import PolicyFactory
from wakman.cache.tier import Tier
from wakman.policies.lru import Lru
from wakman.vllm.blocks import GROUP_BYTES, keys_of
from wakman.vllm.internals import tier_policy_of
from wakman.vllm.patches import reraise
from wakman.vllm.protocols import (
    VllmRequest,
    VllmScheduler,
)
from wakman.vllm.request_hooks import RequestHooks

_GROUP = bytes(GROUP_BYTES)


@dataclass(slots=True)
class _HeldPrompt:
    request: VllmRequest
    keys: Int64s
    chain: Int32s
    held: int = 0


class TierHooks:
    """Attaches to a scheduler whose tier has our `TierPolicy`. What that holds already goes by LRU.

    After an error it detaches and calls `on_fault`, and the tier goes on under vLLM's LRU.
    """

    def __init__(
        self,
        scheduler: VllmScheduler,
        requests: RequestHooks,
        pinned: PolicyFactory | None = None,
        on_fault: Callable[[Exception], None] = reraise,
    ) -> None:
        self._live, self._requests, self._on_fault = scheduler.requests, requests, on_fault
        self._policy = tier_policy_of(scheduler)
        self.tier = Tier(self._policy.cache_capacity, requests.block_size, Lru, pinned)
        self._prompts: dict[str, _HeldPrompt] = {}
        self._chunks: list[bytes | None] = [None] * self._policy.cache_capacity
        """By our block: vLLM's key."""
        self._dropped: dict[bytes, None] = {}
        self._strays: set[bytes] = set()
        self.tier.compile()
        requests.listeners.append(self._hear)
        self._policy.hooks = self

    def detach(self) -> None:
        if self._policy.hooks is self:
            self._policy.hooks = None
            self._requests.listeners.remove(self._hear)
        self._prompts.clear()
        self._dropped.clear()

    # What `TierPolicy` calls.

    def accessed(self, chunks: Sequence[bytes], context: Any) -> None:
        self._safely(self._offer, chunks, context)

    def inserted(self, chunk: bytes) -> None:
        if chunk in self._strays:
            self._dropped[chunk] = None

    def victims(self, count: int, protected: set[bytes]) -> list[bytes]:
        """Return up to this many chunks that vLLM may evict. Under `lru` it picks them itself."""
        return self._safely(self._choose, count * (not self.tier.is_stock), protected) or []

    def evicted(self, chunks: Sequence[bytes]) -> None:
        self._safely(self._forget, chunks)

    def cleared(self) -> None:
        self._safely(self._clear)

    # What we do then.

    def _safely(self, action: Callable[..., Any], *arguments: object) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            self.detach()
            self._on_fault(error)
            return None

    def _offer(self, chunks: Sequence[bytes], context: Any) -> None:
        size, self._strays = self._requests.block_size, set()
        if own := self._prompts.get(context.req_id) or self._new_prompt(context.req_id):
            first, last = (context.get_offload_key_position(chunks[at]) // size for at in (0, -1))
            view = self._requests.view(own.request)
            held, stored = self.tier.offer(own.chain, own.keys[:last], own.held, first - 1, view)
            own.held, hashes = held, own.request.block_hashes
            keys = [hashes[position] + _GROUP for position in stored.tolist()]
            self._note_stores(self.tier.find(own.keys[stored]).tolist(), keys)
            if held >= last:
                return
        # vLLM may store what we have no room for, or the rest of a request that has ended.
        self._strays = set(compress(chunks, self._blocks_of(chunks) == NONE))

    def _note_stores(self, blocks: Sequence[int], chunks: Sequence[bytes]) -> None:
        for block, chunk in zip(blocks, chunks, strict=True):
            evicted, self._chunks[block] = self._chunks[block], chunk
            if evicted is not None and evicted in self._policy.chunks:
                self._dropped[evicted] = None
        for chunk in chunks:
            self._dropped.pop(chunk, None)

    def _blocks_of(self, chunks: Sequence[bytes]) -> Int32s:
        return self.tier.find(keys_of([chunk[: -len(_GROUP)] for chunk in chunks]))

    def _new_prompt(self, name: str) -> _HeldPrompt | None:
        if (request := self._live.get(name)) is None or request.is_finished():
            return None
        count = request.num_prompt_tokens // self._requests.block_size
        keys = self._requests.keys(request, count)[:count]
        self._prompts[name] = _HeldPrompt(request, keys, np.empty(len(keys), np.int32))
        return self._prompts[name]

    def _hear(self, kind: int, request: VllmRequest, hit_tokens: int) -> None:
        """vLLM tells its policy of a request's end a step late, which may be a long time."""
        if kind == FINISH and request.request_id in self._prompts:
            self._safely(self._release, request.request_id)

    def _release(self, name: str) -> None:
        own = self._prompts.pop(name)
        self.tier.release(own.chain[: own.held], own.keys, self._requests.view(own.request))

    def _choose(self, count: int, protected: set[bytes]) -> list[bytes]:
        """A chunk in mid-copy is spared, and so is one that a client has asked vLLM to retain."""
        chunks = self._policy.chunks
        free = (
            key
            for key in self._dropped
            if key in chunks
            and not (chunks[key].ref_cnt or chunks[key].retained or key in protected)
        )
        return list(islice(free, count))

    def _forget(self, chunks: Sequence[bytes]) -> None:
        """Drop what vLLM has evicted and we have not, unless a request holds it."""
        others = [key for key in chunks if key not in self._dropped]
        for key in chunks:
            self._dropped.pop(key, None)
        if others:
            blocks = self._blocks_of(others)
            blocks = blocks[(blocks != NONE) & (self.tier.pool.table.refs[blocks] == 0)]
            self.tier.pool.discard(blocks)
            for block in blocks.tolist():
                self._chunks[block] = None

    def _clear(self) -> None:
        for name in list(self._prompts):
            self._release(name)
        self._dropped.clear()
        self._chunks = [None] * len(self._chunks)
        self.tier.pool.clear(self._requests.clock())
