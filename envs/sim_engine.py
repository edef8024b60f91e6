"""The simulator as an engine."""

import numpy as np

from wakman.admission.gate import Gate
from wakman.arrays import Floats, Int64s, Records
from wakman.cache.events import ADMIT, Events, no_events
from wakman.cache.layout import group_count
from wakman.cache.pool import PolicyFactory, Pool
from wakman.cache.table import GHOST_POOLS
from wakman.cache.tier import Tier
from wakman.envs.engine import Engine
from wakman.errors import WakmanError
from wakman.policies.lru import Lru
from wakman.simulator.machine import Machine
from wakman.simulator.simulation import Simulator
from wakman.traffic.timing import Timing


class SimEngine(Engine):
    """In a fleet, `pool` and `gate` are the first replica's, and `switch` goes to all."""

    makes_fleets = makes_tiers = True

    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        for replica in range(len(self.machines)):
            self.switch_replica(replica, policy, warm)

    def switch_replica(self, replica: int, policy: PolicyFactory, warm: bool = True) -> None:
        now = max(self._reached, self._simulator.clocks.item(replica))
        self.machines[replica].switch(policy, now, warm)

    def finish(self) -> None:
        self.serve(self.end)

    def serve(self, until: float) -> list[Records]:
        """Do as `advance` does, and return each replica's bare records."""
        until = min(until, self.end)
        logs = self._simulator.advance(until)
        for replica, records in enumerate(logs):
            self._count(records, until, self._simulator.ids[replica], replica)
        return logs

    def events_of(self, replica: int, records: Records) -> Events:
        if not len(records):
            return no_events()
        ids = self._simulator.ids[replica][records["request"]]
        counts = records["computed_tokens"] // self.served.block_size
        return Events(records.copy(), *self.served.chains(ids, counts))

    def waits(self, events: Events, replica: int = 0) -> Floats:
        return self._waits(events, self._simulator.ids[replica])

    def loads(self, events: Events, replica: int = 0) -> Int64s:
        ids = self._simulator.ids[replica][events.records["request"]]
        loaded = self._simulator.requests.records["loaded_tokens"]
        return loaded[ids] * (events.records["kind"] == ADMIT)

    @property
    def cpu_hit_tokens(self) -> Int64s:
        return self._by_request(self._simulator.requests.records["loaded_tokens"].clip(0))

    @property
    def replica_of(self) -> Int64s:
        """The replica that each request of `trace` was last sent to."""
        return self._by_request(self.router.replica_of)

    @property
    def now(self) -> float:
        """The time of the last thing that has happened."""
        return float(self._simulator.clocks.max())

    def constants(self) -> list[object]:
        """Return the large things that no step changes, which a snapshot need not copy."""
        return [self.trace, self.served, self.served.hashes]

    def _by_request(self, of_served: Int64s) -> Int64s:
        values = np.zeros(len(self.trace), np.int64)
        values[self._places] = of_served
        return values

    def _load(self, timing: Timing) -> None:
        self.machines = [self._new_machine(timing) for _ in range(self.fleet.replicas)]
        self.pool, self.gate = self.machines[0].pool, self.machines[0].gate
        parts = self.served, self.machines, timing, self.waiting, self.fleet.router
        self._simulator = Simulator(*parts)
        self._ids, self.router = self._simulator.ids[0], self._simulator.router

    def _new_machine(self, timing: Timing) -> Machine:
        # A pool that can hold the whole trace evicts nothing, so it needs no more room or ghosts.
        # A gate weighs what is needed against the pool's true size, up to one that is never short.
        ample, size = self.ample_blocks * group_count(self.layout), self.served.block_size
        ghost_pools = 0 if self.shape.capacity >= ample else GHOST_POOLS
        most = ample if self.max_hold is None else 4 * ample
        machine = Machine(Pool(min(self.shape.capacity, most), size, Lru, ghost_pools, self.layout))
        if self.tier:
            machine.tier = Tier(min(self.cpu_blocks, most), size, Lru, self.tier.policy)
        if self.max_hold is not None:
            limits = self.max_hold, timing.max_num_batched_tokens
            machine.gate = Gate(machine.pool.compiled, len(self.served), *limits, machine.tier)
        return machine

    def _next_event(self) -> float:
        return self._simulator.next_time

    def _advance(self, until: float) -> Events:
        if len(self.machines) > 1:
            raise WakmanError("each replica of a fleet has its own events; use a FleetControl")
        return self.events_of(0, self._simulator.advance(until)[0])
