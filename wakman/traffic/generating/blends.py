"""Blends: several streams of generated traffic on one engine, each for a stretch of time."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int64s, offsets_of
from wakman.cache.ragged import gather
from wakman.traffic.costs import Costs
from wakman.traffic.generating.coding import generate_agents
from wakman.traffic.generating.generator import generate_with_kinds
from wakman.traffic.generating.rollouts import generate_rollouts
from wakman.traffic.generating.workload import Workload
from wakman.traffic.kinds import AGENTIC
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns

_AGENT_GAP_SECONDS = 10.0


class Stream(NamedTuple):
    """A workload between two times. A conversation that starts within them runs to its end."""

    workload: Workload
    agents: int = 0
    """The number of coding agents, which start 10 s apart and work without a break to `end`."""
    start: float = 0.0
    end: float = math.inf
    tenant: int = NONE
    are_rollouts: bool = False
    """Whether its `agents` are the workers of RL training, and not coding agents."""


class Blend(NamedTuple):
    """Several streams on one engine, for batched timing. The streams must share a block size."""

    streams: tuple[Stream, ...]
    seconds: float

    @property
    def block_size(self) -> int:
        return self.streams[0].workload.block_size

    def generate(self, seed: int, costs: Costs) -> tuple[Trace, Int64s]:
        """Return a trace that lasts on an engine with these costs, and each request's kind."""
        # No engine with these costs beats this pace, so turns that are cut off here could never be
        # sent.
        fastest = Timing("paced", 0.0, costs.floor(1))
        rngs = np.random.default_rng(seed).spawn(len(self.streams))
        parts = [
            _generate(stream, self.seconds, fastest, rng)
            for stream, rng in zip(self.streams, rngs, strict=True)
        ]
        return _merged(*zip(*parts, strict=True))


def _generate(
    stream: Stream, seconds: float, fastest: Timing, rng: np.random.Generator
) -> tuple[Trace, Int64s]:
    end = min(stream.end, seconds)
    workload = replace(stream.workload, seconds=end - stream.start)
    if stream.agents:
        starts = (_AGENT_GAP_SECONDS * np.arange(stream.agents)).tolist()
        generate = generate_rollouts if stream.are_rollouts else generate_agents
        trace = generate(workload, starts, fastest, rng)
        kinds: Int64s | None = np.full(len(trace), AGENTIC)
    else:
        whole = replace(fastest, name="batched")
        trace, kinds = generate_with_kinds(workload, int(rng.integers(2**62)), timing=whole)
    assert kinds is not None
    leaves_at = np.full(len(trace), end if stream.agents else seconds)
    arrival, tenants = trace.arrival + stream.start, np.full(len(trace), stream.tenant)
    return replace(trace, arrival=arrival, leaves_at=leaves_at, tenants=tenants), kinds


def _merged(traces: tuple[Trace, ...], kinds: tuple[Int64s, ...]) -> tuple[Trace, Int64s]:
    """Merge traces in order of arrival. Generated hashes are random, so they do not collide."""
    if len(traces) == 1:
        return traces[0], kinds[0]

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(trace, name) for trace in traces])

    sizes = np.array([len(trace) for trace in traces])
    firsts = np.repeat(offsets_of(sizes)[:-1], sizes)
    previous, pause, awaited_by = map(np.concatenate, zip(*(t.turns for t in traces), strict=True))
    previous, awaited_by = (
        np.where(to == NONE, NONE, to + firsts) for to in (previous, awaited_by)
    )
    order = np.argsort(joined("arrival"), kind="stable")
    blocks = np.concatenate([np.diff(trace.offsets) for trace in traces])
    trace = Trace(
        joined("arrival")[order],
        joined("prompt_tokens")[order],
        joined("output_tokens")[order],
        gather(joined("hashes"), offsets_of(blocks)[order], blocks[order])[1],
        traces[0].block_size,
        turns=Turns(previous, pause, awaited_by).reordered(order),
        leaves_at=joined("leaves_at")[order],
        tenants=joined("tenants")[order],
    )
    return trace, np.concatenate(kinds)[order]
