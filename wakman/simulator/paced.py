"""One vLLM engine whose requests keep a fixed pace, as a discrete-event simulation.

Requests are admitted in the order of their submission, once all their tokens so far fit. A hit is
the leading run of cached blocks, and stops one token short of the prompt. A request takes another
block whenever its reply needs one. If none is free the newest request is preempted: it gives up its
blocks, and resumes ahead of all new requests. Blocks that leave a sliding window are released as
the reply goes on. A load from the CPU tier takes no time of its own.
"""

import math

from wakman.arrays import NONE
from wakman.cache import request_blocks
from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME
from wakman.cache.indexed_heap import IndexedHeap
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool
from wakman.cache.queues import Queues
from wakman.cache.tier import CompiledTier
from wakman.jit import subroutine
from wakman.simulator.replica import Replica
from wakman.simulator.requests import Requests

WAITING, RUNNING = range(2)


class PacedReplica(Replica):
    def __init__(
        self, pool: CompiledPool, tier: CompiledTier, requests: Requests, log_size: int
    ) -> None:
        super().__init__(pool, tier, requests, log_size)
        self.queues = Queues(len(requests.records), 2)
        self.decoding = IndexedHeap(len(requests.records))
        """The running requests, by the time at which each next needs a block, or finishes."""
        self.decoding.places = requests.heap_places

    def submit(self, id_: int, now: float) -> None:
        self.now = now
        self.queues.push(WAITING, id_)

    def next_time(self) -> float:
        """Return when `step` next has something to do."""
        if self.queues.size(WAITING) and not self.is_blocked:
            return self.now
        return self.decoding.priorities[0] if self.decoding.size else math.inf

    def step(self) -> int:
        """Do the next thing, which logs one event at most. Running requests go first.

        Return the id of the request that has finished, or NONE.
        """
        self.now = self.next_time()
        if self.decoding.size and self.decoding.priorities[0] <= self.now:
            id_ = self.decoding.items[0]
            return id_ if self._decode(id_) else NONE
        self._admit(self.queues.front(WAITING))
        return NONE

    def _admit(self, id_: int) -> None:
        pool, chains, groups = self.pool, self.requests.chains, self.pool.groups
        record, own = self.requests.records[id_], self.requests.blocks_of[id_]
        tokens, hashes = record["tokens"], self.requests.hashes[self._chain(id_)]
        hit = request_blocks.look_up(pool, chains, own, hashes, tokens)
        loaded = self._plan_load(id_, hit)
        blocks = groups.most_blocks(hit, tokens, groups.step_tokens)
        if not request_blocks.fits(pool, chains, own, blocks):
            self.is_blocked = True
            return

        is_new = self._number(id_)
        record["computed_tokens"] = tokens
        record["decoding_since"] = self.now + self.requests.prefill_seconds
        request = self._view(id_, tokens)
        self._log(ADMIT if is_new else RESUME, request, tokens, hit if is_new else 0)
        request_blocks.claim(pool, chains, own, is_new, request)
        if self.tier.exists:
            self._go_through_tier(id_, hit, loaded, request)
        request_blocks.compute(pool, chains, own, hashes, tokens, request)
        # Small blocks fill so much of the pool in a chunk that they cannot wait for the next stop.
        if groups.is_planned and request.generated_tokens + 1 < record["output_tokens"]:
            request_blocks.slide(pool, chains, own, tokens, request)
        self.queues.remove(id_)
        self.queues.push(RUNNING, id_)
        self.decoding.push(id_, self._time_of(id_, self._next_stop(id_)), record["number"])

    @subroutine
    def _go_through_tier(self, id_: int, hit: int, loaded: int, request: Request) -> None:
        """Load what the CPU tier has of a prompt, and store the rest there."""
        record, own = self.requests.records[id_], self.requests.blocks_of[id_]
        self._note_load(id_, loaded - hit)
        if loaded > hit:
            hashes = self.requests.hashes[self._chain(id_)]
            self._load(id_, hit, loaded, request)
            request_blocks.store(self.pool, self.requests.chains, own, hashes, loaded, request)
        record["tier_blocks"] = self.tier.offer_rest(
            self.requests.tier_chains[self._tier_chain(id_)],
            self.requests.hashes[self._prompt(id_)],
            record["tier_blocks"],
            loaded,
            own["junction"],
            request,
        )

    def _decode(self, id_: int) -> bool:
        """The request has filled its blocks. Return whether its reply is complete."""
        pool, chains = self.pool, self.requests.chains
        record, own = self.requests.records[id_], self.requests.blocks_of[id_]
        record["computed_tokens"] = computed = self._next_stop(id_)
        # The token that was sampled last has no KV yet, and the reply's final token never gets any.
        request = self._view(id_, computed + 1)
        request_blocks.store(
            pool, chains, own, self.requests.hashes[self._chain(id_)], computed, request
        )
        is_complete = request.generated_tokens == record["output_tokens"]
        behind = computed - int(is_complete)  # When it last asked for room.
        if behind >= max(record["tokens"], own["slides_at"]):
            self.is_blocked = False
            request_blocks.slide(pool, chains, own, behind, request)
        if is_complete:
            self._stop(FINISH, id_, request)
        elif not pool.groups.has_room(pool.table.free_count(), computed, computed + 1, request):
            self._preempt(self.queues.back(RUNNING), id_)
        else:
            request_blocks.grow(pool, chains, own, computed + 1, request)
            due = self._time_of(id_, self._next_stop(id_))
            self.decoding.replace(id_, id_, due, record["number"])
        return is_complete

    def _preempt(self, id_: int, decoding: int) -> None:
        """The request will resume with one more token, unless it has yet to sample any."""
        record = self.requests.records[id_]
        has_sampled = id_ == decoding or record["computed_tokens"] > record["tokens"]
        has_sampled |= self._time_of(id_, record["tokens"]) < self.now
        record["tokens"] = record["computed_tokens"] + int(has_sampled)
        self._stop(PREEMPT, id_, self._view(id_, record["tokens"]))
        self.queues.push_front(WAITING, id_)

    def _stop(self, kind: int, id_: int, request: Request) -> None:
        self.is_blocked = kind == PREEMPT
        computed = self.requests.records[id_]["computed_tokens"]
        self._log(kind, request, computed, 0)
        self.decoding.remove(id_)
        self.queues.remove(id_)
        self._let_go(id_, computed, kind == FINISH, request)
        if kind == FINISH:
            self._leave_tier(id_, request)

    def _next_stop(self, id_: int) -> int:
        """Return the tokens that it will have computed when it next needs a block, or finishes."""
        record = self.requests.records[id_]
        last = record["prompt_tokens"] + record["output_tokens"] - 1
        return min(self.requests.blocks_of[id_]["limit"], last)

    def _time_of(self, id_: int, computed_tokens: int) -> float:
        """Return when a running request samples the token after these."""
        record = self.requests.records[id_]
        sampled = computed_tokens - record["tokens"] + 1
        return record["decoding_since"] + sampled * record["seconds_per_token"]
