"""The interface of a selector."""

from abc import ABC, abstractmethod
from numbers import Integral

from wakman.admission.policies.steered import Steering
from wakman.arrays import Floats
from wakman.cache.events import Events
from wakman.errors import WakmanError
from wakman.policies.registry import Arm, names_admission
from wakman.selection.monitor import SHADOW_TOKENS, STEP_SECONDS, Monitor


class Selector(ABC):
    """Chooses one of its `arms` at time 0, and again every `step_seconds`.

    A subclass sets `arms`, defines `choose`, and may change the other attributes.
    """

    arms: tuple[Arm, ...]
    step_seconds: float = STEP_SECONDS
    shadow_tokens: int | None = SHADOW_TOKENS
    """The block size of the monitor's shadows, in tokens. None picks one that suits the pool."""
    reads_features: bool = True
    """False if `choose` reads no feature or evidence, so that a replay can skip the shadows."""
    reads_load: bool = False
    """True if `choose` reads the features of the load, which need batched timing or a server."""
    reads_waits: bool = False
    """True to have `observe_waits` called."""
    warm: bool = True
    """False to make each switch clear the pool's ghosts and use counts."""
    guarded: bool = False
    """True to run the guard in a comparison too. In a server the guard covers every selector."""
    reason: str = ""
    """Why the last choice was made, for an operator to read."""
    steering: Steering | None = None
    """What a trained controller's last choice tells the admission policy `steered`."""

    def start(self) -> None:  # noqa: B027
        """Forget any earlier traffic, before a run begins."""

    def observe(self, events: Events) -> None:  # noqa: B027
        """See the engine's events, with scrambled hashes. A step's may come in several calls."""

    def observe_waits(self, events: Events, waits: Floats) -> None:  # noqa: B027
        """See the same events, with the seconds that each one's request waited for admission."""

    @abstractmethod
    def choose(self, monitor: Monitor) -> int:
        """Choose the arm for the next step.

        Args:
            monitor: The features and the shadows' evidence so far. `monitor.arm` governed the last
                step, and is None before the first.

        Returns:
            An index into `arms`. Any other value ends a run with a `WakmanError`.
        """


def needs_gate(selector: Selector) -> bool:
    return names_admission(selector.arms) or selector.reads_load


def checked_choice(selector: Selector, monitor: Monitor) -> int:
    choice = selector.choose(monitor)
    if not (isinstance(choice, Integral) and 0 <= choice < len(selector.arms)):
        raise WakmanError(f"the selector chose arm {choice!r}, of {len(selector.arms)}")
    return int(choice)


class Fixed(Selector):
    """A selector that always chooses one arm. An LRU shadow still runs beside it."""

    reads_features = False
    shadow_tokens = None
    reason = "it is the fixed policy"

    def __init__(self, arm: Arm) -> None:
        self.arms = (arm,)

    def choose(self, monitor: Monitor) -> int:
        return 0
