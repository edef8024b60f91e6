"""Scenarios: traffic that is reported by itself, and may bring its own server and clients."""

from dataclasses import replace
from typing import NamedTuple

from wakman.arrays import Int64s
from wakman.cache.layout import Layout
from wakman.errors import WakmanError
from wakman.traffic.costs import Costs, load_costs
from wakman.traffic.generating.blends import Blend
from wakman.traffic.generating.generator import generate_named
from wakman.traffic.generating.workload import Workload
from wakman.traffic.load import Load
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace


class Drawn(NamedTuple):
    """What one run of a scenario gives to its engine."""

    name: str
    """The scenario's name, or that of the mix which a workload drew."""
    trace: Trace
    kinds: Int64s | None
    timing: Timing
    load: Load


class Scenario(NamedTuple):
    """A trace, a workload on one mix or none, or a blend."""

    name: str
    traffic: Trace | Workload | Blend
    mix: str | None = None
    kinds: Int64s | None = None
    """The kinds of a trace's requests, if they were inferred."""
    first_counted: int = 0
    """The first request that counts; earlier ones only fill the pool. Batched timing needs 0."""
    cache_tokens: int | None = None
    costs: Costs | None = None
    layout: Layout | None = None
    cpu_tokens: int | None = None
    """The scenario's own pool, costs, cache groups and CPU tier, which replace the run's."""
    load: Load | None = None
    """Its own users and clients. Each field that is not at its default replaces the run's."""

    def draw(self, seed: int, timing: Timing, load: Load) -> Drawn:
        traffic = self.traffic
        if not timing.batched and (self.costs or isinstance(traffic, Blend)):
            raise WakmanError(f"{self.name} needs timing=batched, in which users wait for replies")
        if self.costs:
            timing = replace(timing, costs=self.costs)
        if self.load:
            own = vars(self.load).items()
            load = replace(
                load, **{key: value for key, value in own if value != getattr(Load, key)}
            )
        if isinstance(traffic, Blend):
            load = replace(load, seconds=traffic.seconds)
            blended, known_kinds = traffic.generate(seed, load_costs(timing.costs))
            return Drawn(self.name, blended, known_kinds, timing, load)
        if isinstance(traffic, Trace):
            return Drawn(self.name, traffic, self.kinds, timing, load)
        workload, load = load.applied_to(traffic, timing)
        trace, kinds, mix = generate_named(workload, seed, self.mix, timing)
        return Drawn(self.name if self.mix else mix or self.name, trace, kinds, timing, load)
