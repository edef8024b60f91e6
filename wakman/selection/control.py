"""A trained controller, which steers the scheduler's settings and may score single requests."""

import math
from dataclasses import dataclass, field

import numpy as np

from wakman.admission.policies.reserve import Reserve
from wakman.admission.policies.steered import WEIGHTS, Settings, Steering
from wakman.arrays import Float32s, Floats
from wakman.errors import WakmanError
from wakman.policies.registry import parse_arms
from wakman.selection.admission_rule import horizon_for
from wakman.selection.learned import Layer, LearnedSelector, Normalisation
from wakman.selection.monitor import Monitor
from wakman.selection.pressure import LOAD_FEATURES, Pressure

ARMS = parse_arms(["return_time+steered"])
ACTIONS = tuple(f"{name}.v1" for name in Settings._fields)
CONTROL_SECONDS = 60.0

_RULE = Reserve()
_HORIZONS = (3.0, 150.0)  # As far as the horizons of `auto` reach.
_MAX_WEIGHT = 1e6  # No sum of such weights overflows.
_NOTICEABLE = 0.25


def settings_for(action: Floats | Float32s, pressure: Pressure) -> Settings:
    """Return the settings that an action asks for. At 0, or at NaN, each is the rule's own."""
    numbers = (min(max(x, -1.0), 1.0) if x == x else 0.0 for x in action.tolist())
    seconds, fill, idle, small, warm, share, slo = numbers
    return Settings(
        seconds=min(max(horizon_for(pressure), _HORIZONS[0]), _HORIZONS[1]) * 16**seconds,
        fill=_RULE.fill * 2**fill,
        idle=_RULE.idle * 3**idle,
        small=_RULE.small * 30**small,
        warm=_shifted(_RULE.warm, 3 * warm),
        share=_shifted(_RULE.share, 3 * share),
        slo=_RULE.slo * 30**slo,
    )


def _shifted(share: float, log_odds: float) -> float:
    return 1 / (1 + (1 - share) / share * math.exp(-log_odds))


@dataclass(eq=False)
class LearnedControl(LearnedSelector):
    """A trained controller, whose network gives an action of `ServingControl-v0` at each step.

    Attributes:
        scorer: The weights with which it scores single requests, as in `Admission-v0`, or None.
    """

    step_seconds: float = CONTROL_SECONDS
    scorer: Floats | None = field(default=None, kw_only=True)
    reads_features = False
    reason = "the trained controller steers it"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.arms != ARMS:
            raise WakmanError(f"a controller's only arm must be {ARMS[0].name}")
        if not set(self.features) <= set(LOAD_FEATURES):
            raise WakmanError("a controller can read only the features of the load")
        weights = np.zeros(len(WEIGHTS)) if self.scorer is None else self.scorer
        if not (np.shape(weights) == (len(WEIGHTS),) and np.all(np.abs(weights) <= _MAX_WEIGHT)):
            raise WakmanError(f"a scorer needs {len(WEIGHTS)} weights, of {_MAX_WEIGHT:g} at most")
        self._places = np.array(list(map(LOAD_FEATURES.index, self.features)), np.int64)

    def act(self, features: Float32s) -> Float32s:  # type: ignore[override]
        """Return the action, given the raw values of `self.features` in order."""
        with np.errstate(all="ignore"):  # A network that overflows leaves the rule in charge.
            return np.nan_to_num(self._outputs(features), nan=0.0).clip(-1, 1)

    def differs(self, features: Float32s, others: Float32s) -> bool:
        return bool(np.abs(self.act(features) - self.act(others)).max() > _NOTICEABLE)

    def steering_for(self, pressure: Pressure) -> Steering:
        action = self.act(pressure.observation()[self._places])
        return Steering(settings_for(action, pressure), self.scorer)

    def choose(self, monitor: Monitor) -> int:
        self.steering = self.steering_for(monitor.pressure)
        return 0

    def _output_names(self) -> list[str]:
        return list(ACTIONS)


def the_rule(step_seconds: float = CONTROL_SECONDS) -> LearnedControl:
    """Return the controller whose action is always 0."""
    nothing, count = np.zeros(0, np.float32), len(ACTIONS)
    layer = Layer(np.zeros((count, 0), np.float32), np.zeros(count, np.float32))
    scaling = Normalisation(nothing, nothing, 1.0)
    return LearnedControl(ARMS, (), scaling, (layer,), step_seconds=step_seconds)
