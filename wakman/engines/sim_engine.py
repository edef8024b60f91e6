"""The simulator as an engine."""

import numpy as np

from wakman.admission.gate_handle import Gate
from wakman.arrays import Floats, Int64s, Records
from wakman.cache.events import ADMIT, Events, no_events
from wakman.cache.layout import group_count
from wakman.cache.pool import PolicyFactory, Pool
from wakman.cache.table import GHOST_POOLS
from wakman.cache.tier_handle import Tier
from wakman.engines.base import Engine
from wakman.errors import WakmanError
from wakman.policies.lru import Lru
from wakman.simulator.parts import ReplicaParts
from wakman.simulator.simulation import Simulator


class SimEngine(Engine):
    """The simulator. In a fleet, `switch` goes to all, and `pool` and `gate` are the first's."""

    makes_fleets = makes_tiers = True

    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        for replica in range(len(self.replicas)):
            self.switch_replica(replica, policy, warm)

    def switch_replica(self, replica: int, policy: PolicyFactory, warm: bool = True) -> None:
        now = max(self.clients.reached, self._simulator.clocks.item(replica))
        self.replicas[replica].switch(policy, now, warm)

    def serve(self, until: float) -> list[Records]:
        """Do as `advance` does, and return each replica's bare records."""
        until = min(until, self.clients.end)
        logs = self._simulator.advance(until)
        for replica, records in enumerate(logs):
            self.clients.count(records, until, self._simulator.ids[replica], replica)
        return logs

    def events_of(self, replica: int, records: Records) -> Events:
        if not len(records):
            return no_events()
        ids = self._simulator.ids[replica][records["request"]]
        counts = records["computed_tokens"] // self.served.block_size
        return Events(records.copy(), *self.served.chains(ids, counts))

    def waits(self, events: Events, replica: int = 0) -> Floats:
        return self.clients.waits(events.records, self._simulator.ids[replica])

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

    def compile_ahead(self, program: str) -> bool:
        return self._simulator.compile_ahead(program)

    def constants(self) -> list[object]:
        """Return the large things that no step changes, which a snapshot need not copy."""
        return [self.trace, self.served, self.served.hashes]

    def _by_request(self, of_served: Int64s) -> Int64s:
        values = np.zeros(len(self.trace), np.int64)
        values[self.clients.places] = of_served
        return values

    def _load(self) -> None:
        fleet, timing = self.spec.fleet, self.config.timing
        self.replicas = [self._new_parts() for _ in range(fleet.replicas)]
        self.pool, self.gate = self.replicas[0].pool, self.replicas[0].gate
        for parts in self.replicas[1:]:
            if parts.gate and self.gate:
                parts.gate.share_slots(self.gate)
        self._simulator = Simulator(self.served, self.replicas, timing, self.waiting, fleet.router)
        self._ids, self.router = self._simulator.ids[0], self._simulator.router

    def _new_parts(self) -> ReplicaParts:
        # A pool that can hold the whole trace evicts nothing, so it needs no more room or ghosts.
        # A gate weighs what is needed against the pool's true size, up to one that is never short.
        config, size = self.config, self.served.block_size
        ample = self.ample_blocks * group_count(config.layout)
        ghost_pools = 0 if self.shape.capacity >= ample else GHOST_POOLS
        most = 4 * ample if config.has_gate else ample
        pool = Pool(min(self.shape.capacity, most), size, Lru, ghost_pools, config.layout)
        parts = ReplicaParts(pool)
        if config.tier:
            blocks = min(self.cpu_blocks, most)
            parts.tier = Tier(blocks, size, Lru, config.tier.policy, config.layout)
        if config.has_gate:
            step_tokens = config.timing.max_num_batched_tokens
            parts.gate = Gate(
                pool.compiled, len(self.served), config.admission, step_tokens, parts.tier
            )
        return parts

    def _next_event(self) -> float:
        return self._simulator.next_time

    def _advance(self, until: float) -> Events:
        if len(self.replicas) > 1:
            raise WakmanError("each replica of a fleet has its own events; use a FleetControl")
        return self.events_of(0, self._simulator.advance(until)[0])
