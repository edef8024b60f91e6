"""The interface of an engine: something that serves a trace from a pool whose policy can change."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from wakman.admission.gate import Gate
from wakman.admission.tallies import Tallies
from wakman.arrays import NONE, Floats, Int64s, Records
from wakman.cache.events import ADMIT, Events
from wakman.cache.layout import FULL, Layout, PlannedLayout, checked_layout
from wakman.cache.pool import PolicyFactory
from wakman.cache.size import (
    Shape,
    ample_blocks,
    pool_blocks,
    replayed_block_size,
    shape_of,
    tokens_to_serve,
)
from wakman.cache.tier import CpuTier
from wakman.errors import WakmanError, require_positive, whole_number
from wakman.jit import gil_kernel
from wakman.selection.monitor import EngineModel
from wakman.simulator.load import USER_GAP_SECONDS, WaitingLoad
from wakman.simulator.users import line_up
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import Costs, load_costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import USERS_SECONDS, Load, scaled_times
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_MAX_LEAD_IN_SECONDS = 366 * 24 * 3600  # A trace that starts later counts from the epoch.

WALL_CLOCK_COSTS = Costs(step=2e-4, weights=0.0, per_token=1e-5, per_pair=0.0, per_context=0.0)
"""No real engine is as fast as this, even with no forward pass."""


class Engine(ABC):
    layout: Layout
    trace: Trace
    """The requests that may be sent. With users, those are the conversations in line for them."""
    sources: Int64s
    """The place of each of those in the trace that was given."""
    served: Trace
    """The requests that fit in the pool and the model, with replies as long as they will be.
    In batched timing it has all of `trace`, and `waiting` keeps back those that do not fit."""
    hit_tokens: Int64s
    """For each request of `trace`. 0 until it is admitted, and for good if it does not fit."""
    waiting: WaitingLoad | None = None
    """The load in batched timing, which has each request's `progress`."""
    end: float = math.inf
    """When a run in batched timing stops, whatever is left."""
    max_hold: float | None = None
    gate: Gate | None = None
    model: EngineModel | None = None
    """It is there whenever a gate is."""
    makes_gates = True
    """False if a gate is there only when the operator has asked for admission."""
    makes_tiers = makes_fleets = False
    tier: CpuTier | None = None
    fleet = Fleet()

    def reset(
        self,
        trace: Trace,
        cache_tokens: int,
        timing: Timing,
        layout: Layout = FULL,
        load: Load | None = None,
        seed: int = 0,
        max_hold: float | None = None,
        tier: CpuTier | None = None,
        fleet: Fleet | None = None,
    ) -> None:
        """Go to time 0, with an empty pool under LRU. `cache_tokens` is for each group.

        A `seed` other than 0 shuffles the conversations for the load's users. Only with a
        `max_hold` may a later `switch` name an admission policy. Each replica of a `fleet` has the
        whole pool and `tier`.
        """
        if max_hold is not None:
            check_admission(timing, max_hold)
        self.max_hold, self.gate = max_hold, None
        self.model = None if max_hold is None else EngineModel(replace(timing), max_hold)
        self.layout, timing, trace = checked_layout(layout), replace(timing), trace.snapshot()
        load = replace(load or Load())
        load.check(timing)
        self.tier, self.fleet = tier, replace(fleet or Fleet())
        self.check_parts(self.layout, tier, self.fleet)
        if self.fleet.replicas > 1:
            trace = with_turns(trace)
        if len(trace) and trace.arrival[0] > _MAX_LEAD_IN_SECONDS:
            trace = replace(trace, arrival=trace.arrival - trace.arrival[0])
        if (size := replayed_block_size(self.layout, trace.block_size)) != trace.block_size:
            # Conversations show better in the small blocks.
            trace = (with_turns(trace) if timing.batched else trace).in_blocks_of(size)
        self.shape = shape_of(cache_tokens, size, self.layout)
        longest = self.shape.longest_request(timing.max_num_batched_tokens)
        if longest < 2 and isinstance(self.layout, PlannedLayout):
            raise WakmanError(
                f"{self.shape.capacity} blocks are too few for a request of this model"
            )
        max_tokens = min(longest, self._prepare(self.shape, timing) or longest)
        self.trace, self.sources = trace, np.arange(len(trace))
        self.waiting, self.end = None, math.inf
        if timing.batched:
            self._wait_for_replies(max_tokens, self._fastest(timing), load, seed)
            self.served, self._places = self.trace, np.arange(len(self.trace))
        else:
            self.served, fits = trace.fitting(max_tokens, timing.serial)
            self._places = np.flatnonzero(fits)
        self._check_tier_size()
        self.hit_tokens = np.zeros(len(self.trace), np.int64)
        self._numbers = np.full(len(self.trace), NONE)
        """The number under which each was first admitted. A retry gets another."""
        self._admitted, self._reached = 0, 0.0
        self._last_arrival = float(trace.arrival.max(initial=-math.inf))
        self._ids = np.arange(len(self.served) * (self.waiting.retries + 1 if self.waiting else 1))
        """The place in `served` of the request that each number in an event stands for."""
        self._load(timing)

    def advance(self, until: float) -> Events:
        """Serve until that time, in seconds from the trace's start, or until `done`."""
        until = min(until, self.end)
        events = self._advance(until)
        self._count(events.records, until, self._ids)
        return events

    def check_parts(self, layout: Layout, tier: CpuTier | None, fleet: Fleet) -> None:
        if fleet.replicas > 1 and not self.makes_fleets:
            raise WakmanError("fleet.replicas needs engine=sim")
        if tier and not self.makes_tiers:
            raise WakmanError("a server has its own CPU tier, if any; leave out cache.cpu_tokens")
        if tier and layout != FULL:
            raise WakmanError(
                "wakman can model a CPU tier only for a cache of one group, with full attention"
            )

    def finish(self) -> None:
        """Serve the rest, for a caller that wants no events."""
        self.advance(math.inf)

    @property
    def done(self) -> bool:
        """Whether every hit is known. Unless users wait for them, some replies may still go on."""
        if self.waiting:
            return self._reached >= self.end or self._next_event() == math.inf
        return self._reached > self._last_arrival and self._admitted == len(self.served)

    @property
    def next_time(self) -> float:
        """No event is to come before this, nor the end."""
        if self.waiting:
            return min(self._next_event(), self.end)
        is_over = self._reached > self._last_arrival
        time = min(self._next_event(), math.inf if is_over else self._last_arrival)
        if time == math.inf and not self.done:
            raise WakmanError("at this pace a reply never ends; lower the timing or hold_seconds")
        return time

    @property
    def first_token_seconds(self) -> Floats | None:
        """For each request of `served`, where it is modelled or measured. NaN until it is known."""
        if not self.waiting:
            return None
        sent, first_token = (self.waiting.progress[name] for name in ("sent", "first_token"))
        return np.where(first_token < math.inf, first_token, np.nan) - sent

    @property
    def arrival(self) -> Floats:
        """When each request of `trace` was sent. Where users wait, it is infinite until the
        request's hits are known."""
        if not self.waiting:
            return self.trace.arrival
        progress = self.waiting.progress
        is_known = np.minimum(progress["admitted"], progress["finished"]) < math.inf
        return np.where(is_known, progress["sent"], math.inf)

    @property
    def cpu_blocks(self) -> int:
        if not self.tier:
            return 0
        tokens = whole_number("cache.cpu_tokens", self.tier.tokens)
        return pool_blocks(tokens, self.shape.block_size, "cache.cpu_tokens")

    @property
    def cpu_hit_tokens(self) -> Int64s:
        """For each request of `trace`: those that it found in the CPU tier, beyond its hit."""
        return np.zeros(len(self.trace), np.int64)

    @property
    def ample_blocks(self) -> int:
        """A pool with this many for each group never evicts."""
        served = self.served
        return ample_blocks(self.layout, served.block_size, served.ample_blocks, len(served))

    @property
    def can_evict(self) -> bool:
        """Whether the pool is too small to hold the whole trace."""
        return self.shape.cache_tokens < self.ample_blocks * self.shape.block_size

    def notes(self) -> None:
        """Tell the controller that the events are all there is to know."""
        return None

    def tallies(self) -> Tallies | None:
        return self.gate.tallies() if self.gate else None

    def waits(self, events: Events) -> Floats:
        return self._waits(events, self._ids)

    def loads(self, events: Events) -> Int64s:
        places = self._places[self._ids[events.records["request"]]]
        return self.cpu_hit_tokens[places] * (events.records["kind"] == ADMIT)

    @property
    def rejected(self) -> int:
        """How many requests are too large to be served. Their prompts count as misses."""
        if self.waiting:
            return len(self.waiting.rejected())
        return len(self.trace) - len(self.served)

    @abstractmethod
    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        """Hand the pool to a new policy or arm. Unless `warm`, clear its ghosts and use counts."""

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds. A later `reset` starts it again."""

    def _check_tier_size(self) -> None:
        if not self.tier:
            return
        prompts = self.served.prompt_tokens[self.waiting.fits if self.waiting else slice(None)]
        longest, size = int(prompts.max(initial=0)), self.shape.block_size
        if self.tier.tokens < longest // size * size:
            raise WakmanError(
                f"the CPU tier of {self.tier.tokens:,} tokens is smaller than a request, whose "
                f"prompt has {longest:,}; a tier holds a copy of the pool's prompts, so make it "
                f"larger than the pool of {self.shape.cache_tokens:,}"
            )

    def _waits(self, events: Events, ids: Int64s) -> Floats:
        if not self.waiting:
            return np.zeros(len(events.records))
        sent = self.waiting.progress["sent"][ids[events.records["request"]]]
        return events.records["time"] - sent

    def _count(self, records: Records, until: float, ids: Int64s, replica: int = 0) -> None:
        if len(records):
            self._admitted += _count_hits(
                records, ids, replica, self._places, self._numbers, self.hit_tokens
            )
        self._reached = float(until)

    def _wait_for_replies(self, max_tokens: int, costs: Costs, load: Load, seed: int) -> None:
        trace = with_turns(self.trace)
        trace = trace.with_outputs(np.maximum(trace.output_tokens, 1))
        fits = trace.prompt_tokens + trace.output_tokens <= max_tokens
        self.end = load.seconds or (USERS_SECONDS if load.users else math.inf)
        gap = USER_GAP_SECONDS / (replicas := self.fleet.replicas)
        users = min(load.users, math.ceil(self.end / gap)) if load.users else 0
        timeout, retries = (load.timeout, load.retries) if load.timeout else (math.inf, 0)
        if users:  # Any others would start too late.
            patience = timeout * (retries + 1)
            staying = users, self.end, costs, seed, patience, replicas
            trace, self.sources = line_up(trace, fits, *staying)
        elif load.scale != 1:
            waited = None if trace.waited_seconds is None else trace.waited_seconds / load.scale
            arrival = scaled_times(trace.arrival, load.scale)
            trace = replace(trace, arrival=arrival, waited_seconds=waited)
        self.trace = trace
        self.waiting = WaitingLoad(
            trace, fits[self.sources], users, costs.latency, timeout, retries, gap
        )

    def _fastest(self, timing: Timing) -> Costs:
        """Return costs that this engine never beats."""
        return load_costs(timing.costs)

    def _prepare(self, shape: Shape, timing: Timing) -> int | None:
        """Get ready for such a pool. Return the model's limit on a request's tokens, if any."""
        return None

    @abstractmethod
    def _load(self, timing: Timing) -> None:
        """Empty the pool, and line up `served`."""

    @abstractmethod
    def _advance(self, until: float) -> Events: ...

    @abstractmethod
    def _next_event(self) -> float: ...


def least_tokens(trace: Trace, layout: Layout, timing: Timing) -> int:
    """Return the smallest pool that serves each of the requests."""
    longest = int((trace.prompt_tokens + trace.output_tokens).max()) + 2 * trace.block_size
    return tokens_to_serve(longest, trace.block_size, layout, timing.max_num_batched_tokens)


def ample_tokens(trace: Trace, layout: Layout) -> int:
    """Return the `cache_tokens` of a pool that can hold the whole trace."""
    size = replayed_block_size(layout, trace.block_size)
    positions = len(trace.hashes) * trace.block_size // size + len(trace) + 1
    positions += len(trace) * (size != trace.block_size)
    return ample_blocks(layout, size, positions, len(trace)) * size


def check_admission(timing: Timing, max_hold: float) -> None:
    require_positive("max_hold", max_hold, or_zero=True)
    if not timing.batched:
        raise WakmanError(
            "an admission policy needs timing=batched, in which requests queue, and so does a "
            "selector that was trained in it"
        )


@gil_kernel
def _count_hits(
    records: Records,
    ids: Int64s,
    replica: int,
    places: Int64s,
    numbers: Int64s,
    hit_tokens: Int64s,
) -> int:
    """Add the events' hits to their requests'. Return how many requests were admitted.

    A retry's hits are left out, since it may hit what its first attempt computed.
    """
    admitted = 0
    for event in records:
        place, number = places[ids[event["request"]]], replica * len(ids) + event["request"]
        if numbers[place] == NONE:
            numbers[place] = number
        hit_tokens[place] += event["hit_tokens"] * (numbers[place] == number)
        admitted += event["kind"] == ADMIT
    return admitted
