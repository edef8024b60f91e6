"""Runs a load against a fleet of replicas, which is often just one, and hands out the events."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from wakman.admission.gate import CompiledGate
from wakman.admission_config import AdmissionConfig
from wakman.arrays import NONE, Floats, Int64s, Records
from wakman.cache.indexed_heap import IndexedHeap
from wakman.cache.tier_handle import Tier
from wakman.jit import jitable, kernel
from wakman.jit.ahead import compile_elsewhere, wait_for
from wakman.jit.structs import Struct, idle, struct_at
from wakman.policies.lru import Lru
from wakman.simulator.batched import BatchedReplica
from wakman.simulator.load import RecordedLoad, WaitingLoad
from wakman.simulator.paced import PacedReplica
from wakman.simulator.parts import ReplicaParts
from wakman.simulator.replica import Replica
from wakman.simulator.requests import requests_of
from wakman.simulator.router import Router
from wakman.traffic.costs import load_costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_SPARE_EVENTS = 4096


class Parts(NamedTuple):
    load: Any
    router: Router
    addresses: Int64s
    """Those of the replicas."""
    wakes: IndexedHeap
    """The replicas, by the time at which each next has something to do."""
    logged: Int64s
    clocks: Floats
    """As the last run left each replica: its events, and its time."""


class Simulator:
    """A run of a trace on some replicas. Every request must fit a pool, and have some output.

    Batched timing needs a `load` for the trace, which may keep back requests that do not fit. Only
    that timing can have gates, with a slot for each request.
    """

    def __init__(
        self,
        trace: Trace,
        replicas: Sequence[ReplicaParts],
        timing: Timing,
        load: WaitingLoad | None = None,
        router: str = Fleet.router,
    ) -> None:
        count, self._pool = len(replicas), replicas[0].pool
        lanes, has_tier = self._pool.compiled.groups.lanes, replicas[0].tier is not None
        self.requests = requests_of(trace, timing, lanes, has_tier)
        log_size, costs = 2 * len(trace) // count + _SPARE_EVENTS, load_costs(timing.costs)

        def replica_of(parts: ReplicaParts) -> Replica:
            pool, tier = parts.pool.compiled, (parts.tier or no_tier()).compiled
            if load is None:
                return PacedReplica(pool, tier, self.requests, log_size)
            gate = parts.gate.compiled if parts.gate else _no_gate()
            batching = timing, costs, load.progress, gate, load.retries + 1
            return BatchedReplica(pool, tier, self.requests, log_size, *batching)

        self._replicas = [Struct(replica_of(parts)) for parts in replicas]
        self._logs = [replica.source.log for replica in self._replicas]
        self.ids: list[Int64s] = [replica.source.ids for replica in self._replicas]
        """For each replica, the id of the request that each number in an event stands for."""
        self.router, wakes = Router(trace, Fleet(count, router)), IndexedHeap(count)
        for place in range(count):
            wakes.push(place, math.inf, place)
        self._logged, self.clocks = np.zeros(count, np.int64), np.zeros(count)
        self.next_time = 0.0
        """Nothing has happened on a replica after its clock, and nothing will before this."""
        addresses = np.array([replica.address for replica in self._replicas], np.int64)
        sender = load or RecordedLoad(trace.arrival)
        self._parts = Struct(
            Parts(sender, self.router, addresses, wakes, self._logged, self.clocks)
        )
        self._run: Callable[..., float] = run_batched if load else run_paced

    def compile_ahead(self, program: str) -> bool:
        """Have a program that runs the same loop compile it, and tell whether that was needed."""
        return compile_elsewhere(self._run, (self._parts, self._replicas[0], 0.0), program)

    def advance(self, until: float) -> list[Records]:
        """Run all that begins before `until`. Each replica's events last until the next call."""
        earlier: list[list[Records]] = []
        wait_for(self._run)
        while True:
            self.next_time = self._pool.run(self._run, self._parts, self._replicas[0], float(until))
            events = [log[:end] for log, end in zip(self._logs, self._logged.tolist(), strict=True)]
            if self.next_time >= until:
                break
            earlier.append([each.copy() for each in events])  # A log has filled, so all start over.
        return list(map(np.concatenate, zip(*earlier, events, strict=True))) if earlier else events


@cache
def no_tier() -> Tier:
    """Return a tier that stays empty, so that one compiled replica serves with and without."""
    idle((tier := Tier(0, 1, Lru, Lru)).compiled)
    return tier


@cache
def _no_gate() -> CompiledGate:
    return idle(CompiledGate(no_tier().pool.compiled, 0, AdmissionConfig()))


@kernel
def run_paced(parts: Parts, first: PacedReplica, until: float) -> float:
    """Stop early if a log fills. Return the time of the next event."""
    load, wakes, is_full = parts.load, parts.wakes, False
    while True:
        place, now = wakes.items[0], min(load.next_time(), wakes.priorities[0])
        if now >= until or is_full:
            _hand_over(parts, first)
            return now
        if load.next_time() == now:
            id_ = load.send()
            place = parts.router.route(id_)
            replica = struct_at(first, parts.addresses[place])
            replica.submit(id_, now)
        else:
            replica = struct_at(first, parts.addresses[place])
            id_ = replica.step()
            if id_ != NONE:
                parts.router.finish(id_)
        wakes.replace(place, place, replica.next_time(), place)
        is_full = replica.logged == len(replica.log)


@kernel
def run_batched(parts: Parts, first: BatchedReplica, until: float) -> float:
    """Do as `run_paced` does. A step is never cut in two, so the last may end after `until`.

    Any request might be routed to a replica, so in a fleet it puts off the steps that only decode
    until it is next needed. One that is alone takes them at once, and hears of its clients between
    steps.
    """
    load, wakes, is_alone, is_full = parts.load, parts.wakes, len(parts.addresses) == 1, False
    while True:
        heard = max(min(load.next_time(), load.next_deadline()), first.now * is_alone)
        place: Any = np.int64(wakes.items[0])
        now = min(heard, wakes.priorities[0])
        if now >= until or is_full:
            for place in range(len(parts.addresses)):
                replica = struct_at(first, parts.addresses[place])
                replica.catch_up(min(now, until))
                wakes.replace(place, place, replica.next_time(min(now, until)), place)
            _hand_over(parts, first)
            return now
        if heard == now:
            _hear_clients(parts, first, now)
            continue
        replica = struct_at(first, parts.addresses[place])
        replica.catch_up(now)
        if replica.now <= now:
            replica.step(now)
            for id_ in replica.finished[: replica.finished_count]:
                parts.router.finish(id_)
                load.finish(id_, replica.now)
            while replica.refused_count:
                id_, retry_after = replica.end_refused()
                parts.router.finish(id_)
                load.refuse(id_, replica.now, retry_after)
        if is_alone:
            replica.coast(min(until, load.next_time(), load.next_deadline()))
        wakes.replace(place, place, replica.next_time(now if is_alone else until), place)
        is_full = replica.logged + replica.step_events > len(replica.log)


@jitable
def _hear_clients(parts: Parts, first: BatchedReplica, now: float) -> None:
    """Abort the requests whose clients have hung up, and then route those that have come."""
    load, router = parts.load, parts.router
    while min(load.next_time(), load.next_deadline()) <= now:
        is_abort = load.next_deadline() <= now
        if is_abort:
            id_: Any = np.int64(load.deadlines.items[0])
            if not load.expire(load.progress[id_]["first_token"] < math.inf):
                continue
            router.finish(id_)
        else:
            id_ = load.send()
            if id_ == NONE:
                continue
            router.route(id_)
        place = router.replica_of[id_]
        replica = struct_at(first, parts.addresses[place])
        replica.interrupt(now)
        if is_abort:
            replica.abort(id_)
        else:
            replica.receive(id_)
        parts.wakes.replace(place, place, replica.next_time(now), place)


@jitable
def _hand_over(parts: Parts, first: Replica) -> None:
    for place in range(len(parts.addresses)):
        replica = struct_at(first, parts.addresses[place])
        parts.logged[place], parts.clocks[place] = replica.logged, replica.now
        replica.logged = 0
