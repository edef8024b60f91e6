"""The settings that choose an engine, and the function that builds it."""

from dataclasses import dataclass, field
from typing import Any

from wakman.engines.base import Engine
from wakman.engines.server_engine import ServerEngine
from wakman.engines.sim_engine import SimEngine
from wakman.engines.vllm_engine import VllmEngine
from wakman.errors import WakmanError, require_positive, unknown

ENGINES = ("sim", "vllm", "server")


@dataclass(frozen=True)
class EngineSettings:
    """Which engine serves the traffic.

    Raises:
        WakmanError: If a field is out of range, or belongs to another engine.
    """

    name: str = "sim"
    """`sim` for the simulator, `vllm` for vLLM in this process, or `server` for one at `url`."""
    model: str | None = None
    """A model's name or folder for vLLM to serve. Without one it runs weightless."""
    time_scale: float = 1.0
    """With a model or a server: the seconds of the trace that pass in a second of wall time."""
    tick_seconds: float = 0.2
    """Weightless and paced: the trace time from one step of vLLM to the next."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further keywords for `vllm.LLM`."""
    url: str | None = None
    """The address of a server that `wakman serve` started."""

    def __post_init__(self) -> None:
        if self.name not in ENGINES:
            raise unknown("engine", self.name, ENGINES)
        require_positive("engine.time_scale", self.time_scale)
        require_positive("engine.tick_seconds", self.tick_seconds)
        if self.name != "vllm" and (self.model or self.options):
            raise WakmanError("engine.model and engine.options need engine=vllm")
        if (self.name == "server") != bool(self.url):
            raise WakmanError("engine=server and engine.url=URL go together")
        if self.time_scale != 1 and not (self.model or self.url):
            raise WakmanError("engine.time_scale needs engine.model or a server")

    @property
    def keeps_own_time(self) -> bool:
        """Whether its times are measured on the wall clock, so that no costs give them."""
        return bool(self.model or self.url)


def make_engine(settings: EngineSettings | str = "sim") -> Engine:
    if isinstance(settings, str):
        settings = EngineSettings(settings)
    if settings.name == "sim":
        return SimEngine()
    if settings.url:
        return ServerEngine(settings.url, settings.time_scale)
    return VllmEngine(settings.model, settings.time_scale, settings.tick_seconds, settings.options)
