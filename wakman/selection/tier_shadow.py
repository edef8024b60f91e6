"""The shadow of a CPU tier: what a policy would load from there, behind its shadow of the pool.

A larger shadow of the pool would not do. In overload the next request's blocks are the tier's
oldest, and they survive only because requests that start together look up before any stores.
"""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s, Records, offsets_of
from wakman.cache.events import ADMIT, EVENT, FINISH, Events, no_events
from wakman.cache.policy import Request
from wakman.cache.pool import PolicyFactory
from wakman.cache.size import Shape
from wakman.cache.tier import CompiledTier
from wakman.cache.tier_handle import Tier
from wakman.jit import kernel, subroutine
from wakman.jit.structs import Struct
from wakman.policies.lru import Lru
from wakman.selection.feed import thin

_MAX_HOLDERS = 4096  # A server tells of no end if a request is shed, or aborted while preempted.
_STEP_SECONDS = 0.01  # Requests that start within this are taken to start in one step.
_HOLDERS, _STORED, _POSITIONS = range(3)

_HOLDER = np.dtype(
    [
        ("number", np.int64),
        ("admitted", np.float64),
        ("prompt_tokens", np.int64),
        ("generated_tokens", np.int64),
        ("base", np.int64),  # Its prompt starts at this position of the hashes,
        ("blocks", np.int64),  # and has this many.
        ("held", np.int64),
        ("start", np.int64),  # The tokens that it found in the two tiers.
        ("junction", np.int64),
    ]
)


class _Prompts(NamedTuple):
    """The prompts of the requests that have started and not ended, in order of admission."""

    holders: Records
    counts: Int64s
    """The holders, those of them whose prompts are stored, and the positions that are used up."""
    hashes: Int64s
    chains: Int32s

    @subroutine
    def admit(self, tier: CompiledTier, blocks: int, hit: int, request: Request) -> int:
        """Add the prompt whose hashes start at the first unused position, and return its load."""
        counts, own = self.counts, self.holders[self.counts[_HOLDERS]]
        own["number"], own["admitted"], own["prompt_tokens"], own["generated_tokens"] = request
        own["base"], own["blocks"], own["held"] = counts[_POSITIONS], blocks, 0
        counts[_HOLDERS] += 1
        counts[_POSITIONS] += blocks
        chain, hashes = self._blocks_of(tier, own)
        chain[:] = NONE
        own["start"], own["junction"] = tier.reach(hashes, hit, request.prompt_tokens)
        if own["start"] != hit:
            own["held"] = tier.load(chain, hashes, own["held"], hit, own["start"], request)
        return own["start"] - hit

    @subroutine
    def store(self, tier: CompiledTier) -> None:
        """vLLM stores at a step's end, so those that start together evict nothing of each other."""
        for own in self.holders[self.counts[_STORED] : self.counts[_HOLDERS]]:
            chain, hashes = self._blocks_of(tier, own)
            request = Request(
                own["number"], own["admitted"], own["prompt_tokens"], own["generated_tokens"]
            )
            tier.offer_rest(chain, hashes, own["held"], own["start"], own["junction"], request)
            self.counts[_STORED] += 1

    @subroutine
    def release(self, tier: CompiledTier, request: Request) -> None:
        self.store(tier)
        count, place = self.counts[_HOLDERS], 0
        while place < count and self.holders[place]["number"] != request.number:
            place += 1
        if place < count:
            chain, hashes = self._blocks_of(tier, self.holders[place])
            tier.release(chain, hashes, request)
            self.counts[_HOLDERS] = self.counts[_STORED] = count - 1
            for later in range(place + 1, count):
                self.holders[later - 1] = self.holders[later]

    def _blocks_of(self, tier: CompiledTier, own: Any) -> tuple[Int32s, Int64s]:
        first, end, lanes = own["base"], own["base"] + own["blocks"], tier.groups.lanes
        return self.chains[first * lanes : end * lanes], self.hashes[first:end]


class TierShadow:
    """A tier of this shape, of whose blocks `stride` make one block of the shadow."""

    def __init__(self, shape: Shape, policy: PolicyFactory = Lru, stride: int = 1) -> None:
        size, self._stride = shape.block_size * stride, stride
        self.tier = Tier(shape.capacity // stride, size, Lru, policy, shape.layout)
        holders, counts = np.zeros(_MAX_HOLDERS, _HOLDER), np.zeros(3, np.int64)
        self._prompts: Any = Struct(
            _Prompts(holders, counts, np.empty(0, np.int64), np.empty(0, np.int32))
        )
        self.follow(no_events(), np.empty(0, np.int64))  # No request may wait for the compiler.

    def follow(self, events: Events, hit_tokens: Int64s) -> Int64s:
        """Return the tokens that each event loads, given those that it hit in the shadow pool."""
        self._make_room(len(events.hashes) // self._stride)
        tier, tokens = self.tier, np.array(hit_tokens, np.int64)
        tier.pool.run(_follow, tier.struct, self._prompts, *events, self._stride, tokens)
        return tokens

    def clear(self, now: float) -> None:
        holders, counts, *_ = self._prompts.source
        ends = np.zeros(counts[_HOLDERS], EVENT)
        ends["time"], ends["kind"], ends["request"] = now, FINISH, holders["number"][: len(ends)]
        nothing = np.zeros(len(ends) + 1, np.int64)
        self.follow(Events(ends, nothing, nothing[:0]), nothing[1:])
        self.tier.pool.clear(now)

    def _make_room(self, positions: int) -> None:
        """Move the prompts that are still held to the start of new arrays, if these are used up."""
        old, lanes = self._prompts.source, self.tier.compiled.groups.lanes
        if old.counts[_POSITIONS] + positions <= len(old.hashes):
            return
        holders = old.holders[: old.counts[_HOLDERS]]
        bases = offsets_of(holders["blocks"])
        kept = np.arange(bases[-1]) + np.repeat(holders["base"] - bases[:-1], holders["blocks"])
        length = 4 * (len(kept) + positions)
        hashes, chains = np.empty(length, np.int64), np.empty((length, lanes), np.int32)
        hashes[: len(kept)] = old.hashes[kept]
        chains[: len(kept)] = old.chains.reshape(-1, lanes)[kept]
        holders["base"], old.counts[_POSITIONS] = bases[:-1], len(kept)
        self._prompts = Struct(old._replace(hashes=hashes, chains=chains.ravel()))


@kernel
def _follow(
    tier: CompiledTier,
    prompts: _Prompts,
    records: Records,
    offsets: Int64s,
    hashes: Int64s,
    stride: int,
    tokens: Int64s,
) -> None:
    """Replace each event's hit in `tokens` by its load."""
    holders, counts = prompts.holders, prompts.counts
    for index in range(len(records)):
        event, hit, tokens[index] = records[index], tokens[index], 0
        now, prompt, reply = event["time"], event["prompt_tokens"], event["generated_tokens"]
        request = Request(event["request"], now, prompt, reply)
        if event["kind"] == FINISH:
            prompts.release(tier, request)
        elif event["kind"] == ADMIT:
            if counts[_HOLDERS] == _MAX_HOLDERS:
                prompts.release(tier, Request(holders[0]["number"], now, prompt, reply))
            elif now > holders[counts[_STORED]]["admitted"] + _STEP_SECONDS:
                prompts.store(tier)
            chain = hashes[offsets[index] : offsets[index + 1]]
            blocks = min(len(chain) // stride, prompt // tier.groups.unit)
            thin(chain, stride, prompts.hashes[counts[_POSITIONS] :][:blocks])
            tokens[index] = prompts.admit(tier, blocks, hit, request)
