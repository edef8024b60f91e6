"""The interface of an engine, which serves a trace from a KV cache pool whose policy can change.

The simulator, vLLM in this process and a remote server all implement `Engine`. A caller resets one
with a trace and a `RunSpec`, and then alternates `advance`, which returns events, with `switch`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from wakman.admission.gate_handle import Gate
from wakman.admission.policies.steered import Steering
from wakman.admission.stats import AdmissionStats
from wakman.arrays import Floats, Int64s
from wakman.cache.events import ADMIT, Events
from wakman.cache.layout import Layout, PlannedLayout
from wakman.cache.pool import PolicyFactory
from wakman.cache.size import (
    ample_blocks,
    replayed_block_size,
    shape_of,
    tokens_to_serve,
)
from wakman.cache.tier import TierShape
from wakman.engines.clients import Clients, ClosedLoop, OpenLoop
from wakman.engines.spec import RunSpec
from wakman.errors import WakmanError, whole_number
from wakman.selection.monitor import EngineModel
from wakman.simulator.load import WaitingLoad
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import Costs, load_costs
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_MAX_LEAD_IN_SECONDS = 366 * 24 * 3600  # A trace that starts later counts from the epoch.

WALL_CLOCK_COSTS = Costs(step=2e-4, weights=0.0, per_token=1e-5, per_pair=0.0, per_context=0.0)
"""Costs that no real engine beats, even with no forward pass."""


class Engine(ABC):
    """The server's side of a run, which `clients` send the trace's requests to.

    A subclass implements `switch`, `_load`, `_advance` and `_next_event`.
    """

    clients: Clients
    gate: Gate | None = None
    makes_gates = True
    """False if the engine has an admission gate only when its operator has asked for one."""
    makes_tiers = makes_fleets = False

    def reset(self, trace: Trace, spec: RunSpec) -> None:
        """Go to time 0, with an empty pool under LRU.

        Raises:
            WakmanError: If this engine cannot run the spec, or the trace does not suit it.
        """
        self.check(spec)
        self.spec, self.config, self.gate = spec, spec.replica, None
        layout, timing, trace = self.config.layout, self.config.timing, trace.snapshot()
        if spec.fleet.replicas > 1:
            trace = with_turns(trace)
        if len(trace) and trace.arrival[0] > _MAX_LEAD_IN_SECONDS:
            trace = replace(trace, arrival=trace.arrival - trace.arrival[0])
        if (size := replayed_block_size(layout, trace.block_size)) != trace.block_size:
            # Conversations show better in the small blocks.
            trace = (with_turns(trace) if timing.batched else trace).in_blocks_of(size)
        self.shape = shape_of(self.config.cache_tokens, size, layout)
        longest = self.shape.longest_request(timing.max_num_batched_tokens)
        if longest < 2 and isinstance(layout, PlannedLayout):
            raise WakmanError(
                f"{self.shape.capacity} blocks are too few for a request of this model"
            )
        max_tokens = min(longest, self._prepare() or longest)
        self.clients = clients = (
            ClosedLoop(trace, max_tokens, self._fastest(), spec)
            if timing.batched
            else OpenLoop(trace, max_tokens, timing.serial)
        )
        self.trace, self.served, self.hit_tokens = clients.trace, clients.served, clients.hit_tokens
        self.waiting = clients.sender if isinstance(clients.sender, WaitingLoad) else None
        """The users of batched timing, with each request's `progress`, or None in other timings."""
        self._check_tier_size()
        self._ids = np.arange(len(self.served) * clients.attempts)
        """The place in `served` of the request that each number in an event stands for."""
        self._load()

    def check(self, spec: RunSpec) -> None:
        """Raise if the spec has a part that this engine cannot make."""
        if spec.fleet.replicas > 1 and not self.makes_fleets:
            raise WakmanError("fleet.replicas needs engine=sim")
        if spec.replica.tier and not self.makes_tiers:
            raise WakmanError("a server has its own CPU tier, if any; leave out cache.cpu_tokens")

    def advance(self, until: float) -> Events:
        """Serve until that time, in seconds from the trace's start, or until `done`."""
        until = min(until, self.clients.end)
        events = self._advance(until)
        self.clients.count(events.records, until, self._ids)
        return events

    def serve(self, until: float) -> object:
        """Do as `advance` does, for a caller that wants no events."""
        return self.advance(until)

    def finish(self) -> None:
        self.serve(math.inf)

    @abstractmethod
    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        """Hand the pool to a new policy or arm. Unless `warm`, clear its ghosts and use counts."""

    def steer(self, steering: Steering | None) -> None:
        if self.gate:
            self.gate.steer(steering)
        elif steering:
            raise WakmanError(
                "a trained controller cannot steer a server from outside; start the server with "
                "WAKMAN_SELECTOR set to it"
            )

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds. A later `reset` starts it again."""

    @property
    def done(self) -> bool:
        """Whether every hit is known. Replies that no user waits for may still be running."""
        return self.clients.are_done(self._next_event())

    @property
    def next_time(self) -> float:
        """A lower bound on the time of the next event, and of the end of the run."""
        return self.clients.next_time(self._next_event())

    @property
    def first_token_seconds(self) -> Floats | None:
        """The TTFT of each served request, where it is modelled or measured. NaN is for unknown."""
        if not self.waiting:
            return None
        sent, first_token = (self.waiting.progress[name] for name in ("sent", "first_token"))
        return np.where(first_token < math.inf, first_token, np.nan) - sent

    @property
    def model(self) -> EngineModel | None:
        """What a selector needs in order to simulate this engine, if it has a gate."""
        config = self.config
        return EngineModel(config.timing, config.admission) if config.has_gate else None

    @property
    def cpu_blocks(self) -> int:
        """The CPU tier's blocks, of all groups together."""
        if not self.config.tier:
            return 0
        tokens = whole_number("cache.cpu_tokens", self.config.tier.tokens)
        size, layout = self.shape.block_size, self.config.layout
        return shape_of(tokens, size, layout, "cache.cpu_tokens").capacity

    @property
    def tier_shape(self) -> TierShape:
        return TierShape(self.cpu_blocks, not (self.config.tier and self.config.tier.policy))

    @property
    def cpu_hit_tokens(self) -> Int64s:
        """The tokens that each request of `trace` found in the CPU tier, beyond its hit."""
        return np.zeros(len(self.trace), np.int64)

    @property
    def ample_blocks(self) -> int:
        """The blocks for each group with which a pool never evicts on this trace."""
        served = self.served
        return ample_blocks(self.config.layout, served.block_size, served.ample_blocks, len(served))

    @property
    def can_evict(self) -> bool:
        """Whether the pool is too small to hold the whole trace."""
        return self.shape.cache_tokens < self.ample_blocks * self.shape.block_size

    # The next four methods complete the controller's `Source` protocol.

    def notes(self) -> None:
        return None

    def stats(self) -> AdmissionStats | None:
        return self.gate.stats() if self.gate else None

    def waits(self, events: Events) -> Floats:
        return self.clients.waits(events.records, self._ids)

    def loads(self, events: Events) -> Int64s:
        places = self.clients.places[self._ids[events.records["request"]]]
        return self.cpu_hit_tokens[places] * (events.records["kind"] == ADMIT)

    def _check_tier_size(self) -> None:
        if not (tier := self.config.tier):
            return
        longest, size = self.clients.longest_prompt, self.shape.block_size
        if self.cpu_blocks < longest // size * self.config.layout.full_groups:
            raise WakmanError(
                f"the CPU tier of {tier.tokens:,} tokens is smaller than a request, whose "
                f"prompt has {longest:,}; a tier holds a copy of the pool's prompts, so make it "
                f"larger than the pool of {self.shape.cache_tokens:,}"
            )

    def _fastest(self) -> Costs:
        """Return costs that this engine never beats."""
        return load_costs(self.config.timing.costs)

    def _prepare(self) -> int | None:
        """Get ready for a pool of `shape`. Return the model's limit on a request's tokens."""
        return None

    @abstractmethod
    def _load(self) -> None:
        """Empty the pool, and queue the requests of `served`."""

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
