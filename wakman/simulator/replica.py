"""What every simulated engine has: its caches, the submitted requests, and their events."""

import numpy as np

from wakman.arrays import NONE
from wakman.cache import request_blocks
from wakman.cache.events import EVENT
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool
from wakman.cache.tier import CompiledTier
from wakman.jit import subroutine
from wakman.simulator.requests import Requests


class Replica:
    """An engine that is sent requests by id. Each must fit the pool, and have a reply."""

    def __init__(
        self,
        pool: CompiledPool,
        tier: CompiledTier,
        requests: Requests,
        log_size: int,
        attempts: int = 1,
    ) -> None:
        self.pool, self.tier, self.requests = pool, tier, requests
        self.ids = np.zeros(attempts * len(requests.records), np.int64)
        """The requests in order of first admission, which is how events number them."""
        self.log = np.empty(log_size, EVENT)
        self.now, self.admitted, self.logged = 0.0, 0, 0
        self.is_blocked = False
        """Whether the request that starts next is known not to fit."""

    def _number(self, id_: int) -> bool:
        """Give a request that is being admitted its number. Return False if it had one."""
        record = self.requests.records[id_]
        if record["number"] != NONE:
            return False
        record["number"], self.ids[self.admitted] = self.admitted, id_
        self.admitted += 1
        return True

    def _chain(self, id_: int) -> slice:
        """Return where a request's hashes are."""
        first = self.requests.records[id_]["first_hash"]
        return slice(first, first + self.requests.blocks_of[id_]["room"] - 1)

    def _plan_load(self, id_: int, hit: int) -> int:
        """Return where a hit would end with what the CPU tier has, perhaps at the last token."""
        if not self.tier.exists:
            return hit
        size, tokens = self.pool.table.block_size, self.requests.records[id_]["tokens"]
        hashes = self.requests.hashes[self._chain(id_)][: tokens // size]
        loaded, junction = self.tier.reach(hashes, hit, tokens)
        request_blocks.plan_load(self.pool.groups, self.requests.blocks_of[id_], loaded, junction)
        return loaded

    def _note_load(self, id_: int, tokens: int) -> None:
        record = self.requests.records[id_]
        if record["loaded_tokens"] == NONE:  # A retry may load what its first attempt stored.
            record["loaded_tokens"] = tokens

    def _prompt(self, id_: int) -> slice:
        """Return where the hashes of a request's prompt are."""
        record = self.requests.records[id_]
        blocks = record["prompt_tokens"] // self.pool.table.block_size
        return slice(record["first_hash"], record["first_hash"] + blocks)

    def _tier_chain(self, id_: int) -> slice:
        first, lanes = self.requests.blocks_of[id_]["base"], self.pool.groups.lanes
        blocks = self.requests.records[id_]["prompt_tokens"] // self.pool.table.block_size
        return slice(first * lanes, (first + blocks) * lanes)

    @subroutine
    def _load(self, id_: int, hit: int, loaded: int, request: Request) -> None:
        """Take the blocks for a load, in the pool and in the CPU tier."""
        record, own = self.requests.records[id_], self.requests.blocks_of[id_]
        request_blocks.grow(self.pool, self.requests.chains, own, loaded, request)
        record["tier_blocks"] = self.tier.load(
            self.requests.tier_chains[self._tier_chain(id_)],
            self.requests.hashes[self._prompt(id_)],
            record["tier_blocks"],
            hit,
            loaded,
            request,
        )

    @subroutine
    def _offer(self, id_: int, start: int, end: int) -> None:
        """Offer the CPU tier a request's prompt, as far as this chunk."""
        record = self.requests.records[id_]
        record["tier_blocks"] = self.tier.offer(
            self.requests.tier_chains[self._tier_chain(id_)],
            self.requests.hashes[self._prompt(id_)],
            record["tier_blocks"],
            start,
            end,
            self.requests.blocks_of[id_]["junction"],
            self._view(id_, record["tokens"]),
        )

    def _leave_tier(self, id_: int, request: Request) -> None:
        if self.tier.exists:
            chain = self.requests.tier_chains[self._tier_chain(id_)]
            self.tier.release(chain, self.requests.hashes[self._prompt(id_)], request)
            self.requests.records[id_]["tier_blocks"] = 0

    def _let_go(self, id_: int, computed: int, is_complete: bool, request: Request) -> None:
        chains, own = self.requests.chains, self.requests.blocks_of[id_]
        if is_complete and self.tier.exists:  # vLLM does this for any connector.
            request_blocks.slide(self.pool, chains, own, computed, request)
        request_blocks.release(
            self.pool,
            chains,
            own,
            self.requests.hashes[self._chain(id_)],
            computed,
            is_complete,
            request,
        )

    def _view(self, id_: int, tokens: int) -> Request:
        record = self.requests.records[id_]
        prompt_tokens = record["prompt_tokens"]
        return Request(record["number"], self.now, prompt_tokens, tokens - prompt_tokens)

    def _log(self, kind: int, request: Request, computed_tokens: int, hit_tokens: int) -> None:
        event, table = self.log[self.logged], self.pool.table
        self.logged += 1
        event["time"] = request.now
        event["kind"] = kind
        event["request"] = request.number
        event["prompt_tokens"] = request.prompt_tokens
        event["generated_tokens"] = request.generated_tokens
        event["computed_tokens"] = computed_tokens
        event["hit_tokens"] = hit_tokens
        event["busy_blocks"] = table.capacity - table.free_count()
