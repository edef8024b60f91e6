"""The interface of a selector."""

from abc import ABC, abstractmethod

from wakman.cache.events import Events
from wakman.policies.registry import Arm


class Selector(ABC):
    """Picks an arm every `step_seconds`. Choices are indices into `arms`."""

    arms: tuple[Arm, ...]
    step_seconds: float
    warm: bool = True
    """False to make each switch clear the pool's ghosts and use counts."""

    @abstractmethod
    def start(self, cache_tokens: int, block_size: int) -> int:
        """Forget any earlier pool, and choose for an empty one at time 0."""

    @abstractmethod
    def choose(self, events: Events, now: float) -> int:
        """Choose for the next step, given what happened under the last choice."""
