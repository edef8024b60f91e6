"""The tier hooks, which mirror vLLM's CPU tier in one of ours, and offer it our victims.

Our tier only advises. A chunk that it has dropped waits in a queue until vLLM needs room, and
whatever that queue cannot supply goes by vLLM's own LRU. So the two need not agree exactly.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from wakman.cache.events import FINISH
from wakman.cache.pool import PolicyFactory
from wakman.cache.tier_handle import Tier, TierPrompt
from wakman.policies.lru import Lru
from wakman.vllm.blocks import GROUP_BYTES
from wakman.vllm.internals import tier_policy_of
from wakman.vllm.patches import reraise
from wakman.vllm.protocols import (
    VllmRequest,
    VllmScheduler,
)
from wakman.vllm.request_hooks import RequestHooks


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
        capacity = self._policy.cache_capacity
        self.tier = Tier(capacity, requests.block_size, Lru, pinned, requests.layout)
        self._sizes: list[int] = self.tier.pool.table.specs["size"].tolist()
        self._prompts: dict[str, tuple[VllmRequest, TierPrompt]] = {}
        self._chunks: list[bytes | None] = [None] * capacity
        self._blocks: dict[bytes, int] = {}
        """vLLM's key for each of our blocks, and our block for each of those keys."""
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
        if found := self._prompts.get(context.req_id) or self._new_prompt(context.req_id):
            request, own = found
            view, held = self._requests.view(request), own.held
            tokens = len(own.hashes) * self._requests.block_size
            for group, first, run in self._runs(chunks, context):
                start = held if group < self._requests.layout.full_groups else first
                end = min(first + len(run), tokens // self._sizes[group])
                reached, indices, blocks = self.tier.take(own, group, start, first, end, view)
                own.held = own.held if group else reached
                self._note_stores(blocks.tolist(), [run[at - first] for at in indices.tolist()])
            self.tier.settle(own, view)
        # vLLM may store what we have no room for, or the rest of a request that has ended.
        self._strays = {chunk for chunk in chunks if chunk not in self._blocks}

    def _runs(
        self, chunks: Sequence[bytes], context: Any
    ) -> Iterator[tuple[int, int, Sequence[bytes]]]:
        """Yield each run of adjacent chunks, after our number for its group and its first index."""
        for tag, alike in groupby(chunks, lambda chunk: chunk[-GROUP_BYTES:]):
            group, pending = self._requests.groups[int.from_bytes(tag)], [list(alike)]
            while pending:  # Positions are slow to find, and most offers are one run.
                run = pending.pop()
                first, last = (
                    context.get_offload_key_position(run[at]) // self._sizes[group] - 1
                    for at in (0, -1)
                )
                if last - first == len(run) - 1:
                    yield group, first, run
                else:
                    pending += [run[len(run) // 2 :], run[: len(run) // 2]]

    def _note_stores(self, blocks: Sequence[int], chunks: Sequence[bytes]) -> None:
        for block in blocks:
            if (evicted := self._chunks[block]) is not None:
                self._blocks.pop(evicted, None)
                if evicted in self._policy.chunks:
                    self._dropped[evicted] = None
        for block, chunk in zip(blocks, chunks, strict=True):
            self._chunks[block], self._blocks[chunk] = chunk, block
            self._dropped.pop(chunk, None)

    def _new_prompt(self, name: str) -> tuple[VllmRequest, TierPrompt] | None:
        if (request := self._live.get(name)) is None or request.is_finished():
            return None
        count = request.num_prompt_tokens // self._requests.block_size
        keys = self._requests.keys(request, count)[:count]
        self._prompts[name] = request, self.tier.new_prompt(keys)
        return self._prompts[name]

    def _hear(self, kind: int, request: VllmRequest, hit_tokens: int) -> None:
        """vLLM tells its policy of a request's end a step late, which may be a long time."""
        if kind == FINISH and request.request_id in self._prompts:
            self._safely(self._release, request.request_id)

    def _release(self, name: str) -> None:
        request, own = self._prompts.pop(name)
        self.tier.release(own, self._requests.view(request))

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
        refs, blocks = self.tier.pool.table.refs, []
        for key in chunks:
            self._dropped.pop(key, None)
            if (block := self._blocks.get(key)) is not None and not refs[block]:
                self._chunks[block] = None
                blocks.append(self._blocks.pop(key))
        if blocks:
            self.tier.pool.discard(np.array(blocks, np.int32))

    def _clear(self) -> None:
        for name in list(self._prompts):
            self._release(name)
        self._dropped.clear()
        self._blocks.clear()
        self._chunks = [None] * len(self._chunks)
        self.tier.pool.clear(self._requests.clock())
