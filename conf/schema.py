"""The type and default of every setting. The YAML files beside this one change some of them."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from wakman.agents.bandits import LinUcbSettings, ThompsonSettings
from wakman.agents.ppo import PpoSettings
from wakman.cache.timing import Timing
from wakman.conf.traffic_schema import Analyze, Convert, Output, Served
from wakman.envs.engines import EngineSettings
from wakman.errors import WakmanError, require_positive
from wakman.policies.registry import DEFAULT_ARMS
from wakman.selection.monitor import SHADOW_TOKENS, STEP_SECONDS


@dataclass
class Switched(Served):
    timing: Timing = field(default_factory=Timing)
    engine: EngineSettings = field(default_factory=EngineSettings)
    arms: Any = DEFAULT_ARMS
    extensions: list[str] = field(default_factory=list)


@dataclass
class Compare(Switched):
    agents: list[str] = MISSING
    seeds: list[int] | None = None
    workers: int | None = None
    warm_up: float = 0.0

    def __post_init__(self) -> None:
        for name, values in (("agents", self.agents), ("seeds", self.seeds)):
            if values is not None and not 0 < len(values) == len(set(values)):
                raise WakmanError(f"{name} must list one or more, each once, not {values}")
        for seed in self.seeds or ():
            require_positive("a seed", seed, or_zero=True)
        if not 0 <= self.warm_up < 1:
            raise WakmanError(f"warm_up must be a share from 0 to below 1, not {self.warm_up}")
        if self.workers is not None:
            require_positive("workers", self.workers)


@dataclass
class Train(Switched):
    agent: Any = MISSING
    steps: int = MISSING
    seed: int = 0
    init: str | None = None
    hold_out: float = 0.3
    cache_spread: float | None = None
    step_seconds: float = STEP_SECONDS
    shadow_tokens: int = SHADOW_TOKENS

    def __post_init__(self) -> None:
        require_positive("steps", self.steps)
        require_positive("shadow_tokens", self.shadow_tokens)
        if not 0 <= self.seed < 2**32:
            raise WakmanError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if not 0 <= self.hold_out < 1:
            raise WakmanError(f"hold_out must be a share from 0 to below 1, not {self.hold_out}")
        if self.cache_spread is not None and not 1 <= self.cache_spread <= 1000:
            raise WakmanError(f"cache_spread must be from 1 to 1000, not {self.cache_spread}")


@dataclass
class Export(Output):
    run: str | None = None
    extensions: list[str] = field(default_factory=list)


@dataclass
class Bench(Served):
    cases: list[str] = field(default_factory=lambda: ["lru"])
    selector: str = "auto"
    repeats: int = 9

    def __post_init__(self) -> None:
        require_positive("repeats", self.repeats)


def register() -> None:
    store = ConfigStore.instance()
    for schema in (Analyze, Convert, Compare, Train, Export, Bench):
        store.store(f"{schema.__name__.lower()}_schema", schema)
    for learner in (LinUcbSettings, ThompsonSettings, PpoSettings):
        store.store(learner.name, learner, group="agent")
