"""The settings of a run, which travel whole from a verb or the environment to an engine."""

from dataclasses import dataclass, field, replace
from typing import Any

from wakman.admission_config import AdmissionConfig
from wakman.cache.layout import FULL, Layout, checked_layout, tier_obstacle
from wakman.cache.tier import CpuTier
from wakman.errors import WakmanError, check_patience, require_type, whole_number
from wakman.names import DEFAULT_CACHE_TOKENS
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
from wakman.traffic.scenario import Drawn, Scenario
from wakman.traffic.timing import Timing


@dataclass(frozen=True)
class ReplicaConfig:
    """One engine: its caches, its timing and its gate."""

    cache_tokens: int = DEFAULT_CACHE_TOKENS
    """The size of the pool, in tokens for each cache group."""
    timing: Timing = field(default_factory=Timing)
    layout: Layout = FULL
    tier: CpuTier | None = None
    admission: AdmissionConfig = field(default_factory=AdmissionConfig)
    has_gate: bool = False
    """Only a replica with a gate can switch to an admission policy, or measure its load."""
    guard_seconds: float | None = None
    """The patience of the guard over a selector. 0 turns it off, and None follows the traffic."""

    def __post_init__(self) -> None:
        whole_number("cache_tokens", self.cache_tokens)
        require_type("timing", self.timing, Timing)
        require_type("layout", self.layout, Layout)
        object.__setattr__(self, "layout", checked_layout(self.layout))
        check_patience(self.guard_seconds)
        if self.tier is not None:
            require_type("tier", self.tier, CpuTier)
            if obstacle := tier_obstacle(self.layout):
                raise WakmanError(f"wakman has no model of a CPU tier for {obstacle}")
        if self.has_gate and not self.timing.batched:
            raise WakmanError(
                "an admission policy needs timing=batched, in which requests queue, and so does a "
                "selector that was trained in it"
            )


@dataclass(frozen=True)
class RunSpec:
    """Everything about a run but its trace and its agent."""

    replica: ReplicaConfig = field(default_factory=ReplicaConfig)
    load: Load = field(default_factory=Load)
    fleet: Fleet = field(default_factory=Fleet)
    slo: Slo = field(default_factory=Slo)
    seed: int = 0
    """A seed other than 0 shuffles the conversations for the load's users."""

    def __post_init__(self) -> None:
        for name, kind in (("load", Load), ("fleet", Fleet), ("slo", Slo)):
            require_type(name, getattr(self, name), kind)
        self.load.check(self.replica.timing)

    def for_scenario(self, scenario: Scenario, drawn: Drawn, seed: int) -> "RunSpec":
        """Return the run of a scenario's draw, on its own server where it has one."""
        usual = self.replica
        replica = replace(
            usual,
            cache_tokens=scenario.cache_tokens or usual.cache_tokens,
            timing=drawn.timing,
            layout=scenario.layout or usual.layout,
            tier=CpuTier(scenario.cpu_tokens) if scenario.cpu_tokens else usual.tier,
        )
        return replace(self, replica=replica, load=drawn.load, seed=seed)

    def with_replica(self, **changes: Any) -> "RunSpec":
        """Return this run with other values for some fields of its `replica`."""
        return replace(self, replica=replace(self.replica, **changes))
