"""The shadow of a CPU tier: what a policy would load from there, behind its shadow of the pool.

A larger shadow of the pool would not do. In overload the next request's blocks are the tier's
oldest, and they survive only because requests that start together look up before any stores.
"""

import numpy as np

from wakman.arrays import Int64s
from wakman.cache.events import ADMIT, FINISH, Events
from wakman.cache.policy import Request
from wakman.cache.pool import PolicyFactory
from wakman.cache.size import Shape
from wakman.cache.tier import Tier, TierPrompt
from wakman.policies.lru import Lru

_MAX_HOLDERS = 4096  # A server tells of no end if a request is shed, or aborted while preempted.
_STEP_SECONDS = 0.01  # Requests that start within this are taken to start in one step.


class TierShadow:
    """A tier of this shape, of whose blocks `stride` make one block of the shadow."""

    def __init__(self, shape: Shape, policy: PolicyFactory = Lru, stride: int = 1) -> None:
        self._stride, self._block_size = stride, shape.block_size * stride
        self.tier = Tier(shape.capacity // stride, self._block_size, Lru, policy, shape.layout)
        self.tokens = shape.cache_tokens
        self._prompts: dict[int, TierPrompt] = {}
        self._unstored: list[Request] = []
        """vLLM stores at a step's end, so those that start together evict nothing of each other."""
        self.tier.compile()

    def follow(self, events: Events, hit_tokens: Int64s) -> Int64s:
        """Return the tokens that each event loads, given those that it hit in the shadow pool."""
        loaded, size = np.zeros(len(events.records), np.int64), self._block_size
        fields = events.records[["kind", "request", "time", "prompt_tokens", "generated_tokens"]]
        for index, (kind, number, time, prompt, reply) in enumerate(fields.tolist()):
            request = Request(number, time, prompt, reply)
            if kind == ADMIT:
                chain = events.hashes[events.offsets[index] : events.offsets[index + 1]]
                hashes = chain[self._stride - 1 :: self._stride][: prompt // size].copy()
                loaded[index] = self._admit(request, hashes, int(hit_tokens[index]))
            elif kind == FINISH:
                self._release(request)
        return loaded

    def clear(self, now: float) -> None:
        for number in list(self._prompts):
            self._release(Request(number, now, 0, 0))
        self.tier.pool.clear(now)

    def _admit(self, request: Request, hashes: Int64s, hit: int) -> int:
        if self._unstored and request.now > self._unstored[0].now + _STEP_SECONDS:
            self._store()
        if len(self._prompts) >= _MAX_HOLDERS:
            self._release(request._replace(number=next(iter(self._prompts))))
        self._prompts[request.number] = own = self.tier.new_prompt(hashes)
        self._unstored.append(request)
        return self.tier.load(own, hit, request)

    def _store(self) -> None:
        for request in self._unstored:
            self.tier.offer_rest(self._prompts[request.number], request)
        self._unstored.clear()

    def _release(self, request: Request) -> None:
        self._store()
        if own := self._prompts.pop(request.number, None):
            self.tier.release(own, request)
