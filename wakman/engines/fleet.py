"""Gives each replica of an engine a controller of its own, and keeps them all in step."""

from collections.abc import Callable, Sequence

import numpy as np

from wakman.admission.policies.steered import Steering
from wakman.admission.stats import AdmissionStats
from wakman.arrays import Floats, Int64s, Records
from wakman.cache.events import EVENT, Events
from wakman.cache.pool import PolicyFactory
from wakman.control.controller import Controller, OperatorCommand, Source
from wakman.engines.base import Engine
from wakman.engines.sim_engine import SimEngine
from wakman.selection.base import Selector


class FleetControl:
    """Runs a controller for each replica, given a selector for each.

    Replicas share one load, so none can run ahead. The first controller to ask for more events
    advances them all, and the other replicas' events are buffered.
    """

    def __init__(
        self, engine: Engine, selectors: Sequence[Selector], every_step: bool = False
    ) -> None:
        self._engine = engine
        self.controllers = [
            Controller(
                engine.shape,
                OperatorCommand(selector),
                engine.config.guard_seconds if engine.can_evict else 0.0,
                every_step=every_step,
                ample_blocks=engine.ample_blocks,
                model=engine.model,
                tier=engine.tier_shape,
            )
            for selector in selectors
        ]
        sources: Sequence[Source] = [engine]
        if len(selectors) > 1:
            assert isinstance(engine, SimEngine)
            logs = _EventBuffers(engine)
            sources = [_ReplicaSource(logs, replica) for replica in range(len(selectors))]
        self._pairs = list(zip(self.controllers, sources, strict=True))

    @property
    def switches(self) -> int:
        return sum(controller.switches for controller in self.controllers)

    def run_step(self) -> None:
        """Serve until the end of the step, which all selectors must share."""
        for controller, source in self._pairs[1:]:
            controller.apply(source)
        for controller, source in self._pairs:
            controller.run_step(source)

    def run(self, on_choice: Callable[[Controller], None]) -> None:
        """Serve all that is left. `on_choice` hears of each choice on the first replica."""
        engine, first = self._engine, self.controllers[0]
        on_choice(first)
        while True:
            until = np.inf
            if len(self._pairs) > 1:
                until = max(min(each.step_end for each in self.controllers), engine.next_time)
            for controller, source in self._pairs:
                controller.apply(source)
            for controller, source in self._pairs:
                while controller.run_step(source, until) and not source.done:
                    controller.choose()
                    if controller is first:
                        on_choice(first)
            if engine.done:
                return


class _EventBuffers:
    """Each replica's events that its controller has yet to see."""

    def __init__(self, engine: SimEngine) -> None:
        self.engine, self._reached = engine, 0.0
        self.records: list[Records] = [np.empty(0, EVENT)] * len(engine.replicas)

    def take(self, replica: int, until: float) -> Records:
        if until > self._reached:
            self._reached = until
            for place, new in enumerate(self.engine.serve(until)):
                if len(new):
                    old = self.records[place]
                    self.records[place] = np.concatenate([old, new]) if len(old) else new.copy()
        records = self.records[replica]
        end = len(records) if until == self._reached else records["time"].searchsorted(until)
        self.records[replica] = records[end:]
        return records[:end]


class _ReplicaSource:
    """One replica, as a `Source`."""

    def __init__(self, logs: _EventBuffers, replica: int) -> None:
        self._logs, self._engine, self._replica = logs, logs.engine, replica

    @property
    def next_time(self) -> float:
        kept, coming = self._logs.records[self._replica], self._engine.next_time
        return min(float(kept["time"][0]), coming) if len(kept) else coming

    @property
    def done(self) -> bool:
        return self._engine.done and not len(self._logs.records[self._replica])

    def advance(self, until: float) -> Events:
        return self._engine.events_of(self._replica, self._logs.take(self._replica, until))

    def notes(self) -> None:
        return None

    def stats(self) -> AdmissionStats | None:
        gate = self._engine.replicas[self._replica].gate
        return gate.stats() if gate else None

    def waits(self, events: Events) -> Floats:
        return self._engine.waits(events, self._replica)

    def loads(self, events: Events) -> Int64s:
        return self._engine.loads(events, self._replica)

    def switch(self, policy: PolicyFactory, warm: bool = True) -> None:
        self._engine.switch_replica(self._replica, policy, warm)

    def steer(self, steering: Steering | None) -> None:
        if gate := self._engine.replicas[self._replica].gate:
            gate.steer(steering)
