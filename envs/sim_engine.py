"""The simulator as an engine."""

from wakman.admission.gate import Gate
from wakman.cache.events import Events, no_events
from wakman.cache.layout import group_count
from wakman.cache.pool import PolicyFactory, Pool
from wakman.cache.table import GHOST_POOLS
from wakman.envs.engine import Engine
from wakman.policies.lru import Lru
from wakman.simulator.simulation import Simulator
from wakman.traffic.timing import Timing


class SimEngine(Engine):
    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        if (eviction := self._switch_gate(policy, warm)) is not None:
            self.pool.switch(eviction, max(self._reached, self._simulator.now), warm)

    def finish(self) -> None:
        self.serve(self.end)

    def serve(self, until: float) -> None:
        """Do as `advance` does, for a caller that wants no events."""
        until = min(until, self.end)
        self._count(self._simulator.advance(until), until)

    @property
    def now(self) -> float:
        """The time of the last thing that has happened."""
        return self._simulator.now

    def constants(self) -> list[object]:
        """Return the large things that no step changes, which a snapshot need not copy."""
        return [self.trace, self.served, self.served.hashes]

    def _load(self, timing: Timing) -> None:
        # A pool that can hold the whole trace evicts nothing, so it needs no more room or ghosts.
        # A gate weighs what is needed against the pool's true size, up to one that is never short.
        ample = self.ample_blocks * group_count(self.layout)
        ghost_pools = 0 if self.shape.capacity >= ample else GHOST_POOLS
        blocks = min(self.shape.capacity, ample if self.max_hold is None else 4 * ample)
        self.pool = Pool(blocks, self.served.block_size, Lru, ghost_pools, self.layout)
        if self.max_hold is not None:
            self.gate = Gate(
                self.pool.compiled, len(self.served), self.max_hold, timing.max_num_batched_tokens
            )
        self._simulator = Simulator(self.served, self.pool, timing, self.waiting, self.gate)
        self._ids = self._simulator.ids

    def _next_event(self) -> float:
        return self._simulator.next_time

    def _advance(self, until: float) -> Events:
        records = self._simulator.advance(until)
        if not len(records):
            return no_events()
        counts = records["computed_tokens"] // self.served.block_size
        return Events(records.copy(), *self.served.chains(self._ids[records["request"]], counts))
