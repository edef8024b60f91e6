"""Runs a load against a replica, and hands out the events."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wakman.admission.gate import CompiledGate, Gate
from wakman.arrays import NONE, Records
from wakman.cache.pool import Pool
from wakman.jit import kernel
from wakman.jit.structs import Struct
from wakman.simulator.batched import BatchedReplica
from wakman.simulator.load import RecordedLoad, WaitingLoad
from wakman.simulator.paced import PacedReplica
from wakman.simulator.requests import requests_of
from wakman.traffic.costs import load_costs
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_SPARE_EVENTS = 4096


class PacedParts(NamedTuple):
    load: RecordedLoad
    replica: PacedReplica


class BatchedParts(NamedTuple):
    load: WaitingLoad
    replica: BatchedReplica


class Simulator:
    """Serves a trace from a pool. Every request must fit in the pool, and have some output.

    Batched timing needs a `load` for the trace, which may keep back requests that do not fit. Only
    that timing can have a `gate`, with a ticket for each request.
    """

    def __init__(
        self,
        trace: Trace,
        pool: Pool,
        timing: Timing,
        load: WaitingLoad | None = None,
        gate: Gate | None = None,
    ) -> None:
        requests = requests_of(trace, timing, pool.compiled.groups.lanes)
        common = pool.compiled, requests, 2 * len(trace) + _SPARE_EVENTS
        parts: PacedParts | BatchedParts
        self._run: Callable[..., tuple[int, float, float]]
        if load is None:
            parts = PacedParts(RecordedLoad(trace.arrival), PacedReplica(*common))
            self._run = run_paced
        else:
            compiled = gate.compiled if gate else CompiledGate(pool.compiled, 0, 0)
            costs, attempts = load_costs(timing.costs), load.retries + 1
            replica = BatchedReplica(*common, timing, costs, load.progress, compiled, attempts)
            parts, self._run = BatchedParts(load, replica), run_batched
        self.ids = parts.replica.ids
        """The id of the request that each number in an event stands for."""
        self.now = self.next_time = 0.0
        """Nothing has happened after the first, and nothing will before the second."""
        self._pool, self._log, self._logged = pool, parts.replica.log, 0
        self._parts: Any = Struct(parts)

    def advance(self, until: float) -> Records:
        """Run all that begins before `until`. Its events are valid until the next call."""
        logs: list[Records] = []
        while True:
            first = self._logged
            self._logged, self.now, self.next_time = self._pool.run(
                self._run, self._parts, first, float(until)
            )
            events = self._log[first : self._logged]
            if self.next_time >= until:
                return np.concatenate([*logs, events]) if logs else events
            logs.append(events.copy())  # Preemptions have filled the log, so it starts over.
            self._logged = 0


@kernel
def run_paced(parts: PacedParts, logged: int, until: float) -> tuple[int, float, float]:
    """Stop early if the log fills. Return its length, the time, and that of the next event."""
    load, replica = parts.load, parts.replica
    replica.logged = logged
    while True:
        now = min(load.next_time(), replica.next_time())
        if now >= until or replica.logged == len(replica.log):
            return replica.logged, replica.now, now
        if load.next_time() == now:
            replica.submit(load.send(), now)
        else:
            replica.step()


@kernel
def run_batched(parts: BatchedParts, logged: int, until: float) -> tuple[int, float, float]:
    """Do as `run_paced` does. A step is never cut in two, so the last may end after `until`."""
    load, replica = parts.load, parts.replica
    replica.logged = logged
    while True:
        now = replica.now if replica.is_busy() else max(replica.now, load.next_time())
        if now >= until or replica.logged + replica.step_events > len(replica.log):
            return replica.logged, replica.now, now
        while load.next_deadline() <= now:
            id_ = load.deadlines.items[0]
            has_token = load.progress[id_]["first_token"] < math.inf
            if not has_token:
                replica.abort(id_)
            load.expire(has_token)
        while load.next_time() <= now:
            id_ = load.send()
            if id_ != NONE:
                replica.receive(id_, now)
        if replica.is_busy():
            replica.step()
            for id_ in replica.finished[: replica.finished_count]:
                load.finish(id_, replica.now)
            replica.coast(min(until, load.next_time(), load.next_deadline()))
