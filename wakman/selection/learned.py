"""A trained selector: a small network over named features, run in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import Float32s
from wakman.errors import WakmanError, require_positive, unknown
from wakman.policies.registry import Arm
from wakman.selection.base import Selector
from wakman.selection.features import feature_names
from wakman.selection.monitor import SHADOW_TOKENS, STEP_SECONDS, Monitor
from wakman.selection.pressure import LOAD_FEATURES

ACTIVATIONS: dict[str, Callable[[Float32s], Float32s]] = {
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
}


class Layer(NamedTuple):
    weight: Float32s
    """The weights, with a row for each output."""
    bias: Float32s


class Normalisation(NamedTuple):
    """The network sees (feature - mean) / std, cut off at `clip` either side of 0."""

    mean: Float32s
    std: Float32s
    clip: float

    def __call__(self, features: Float32s) -> Float32s:
        return np.clip((features - self.mean) / self.std, -self.clip, self.clip)


class Network(NamedTuple):
    """The parts of a `LearnedSelector` that a learner trains."""

    normalisation: Normalisation
    layers: tuple[Layer, ...]
    activation: str = "tanh"


@dataclass(eq=False)
class LearnedSelector(Selector):
    """A trained selector, which scores the arms with a small network and takes the highest.

    `load_selector` and `selector_of` make one. The network runs in NumPy alone.

    Attributes:
        arms: The arms that it was trained on, in the order of the network's outputs.
        features: The names of the network's inputs.
        step_seconds: The time between two choices.
        shadow_tokens: The block size of the shadows behind its features.
        provenance: How it was trained, as free-form JSON.
    """

    arms: tuple[Arm, ...]
    features: tuple[str, ...]
    normalisation: Normalisation
    layers: tuple[Layer, ...]
    activation: str = "tanh"
    step_seconds: float = STEP_SECONDS
    shadow_tokens: int = SHADOW_TOKENS
    provenance: dict[str, Any] = field(default_factory=dict)
    guarded = True
    reason = "the trained network scores it highest"

    def __post_init__(self) -> None:
        require_positive("step_seconds", self.step_seconds)
        require_positive("shadow_tokens", self.shadow_tokens)
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", self.activation, ACTIVATIONS)
        known = (*feature_names(self.arms), *LOAD_FEATURES)
        self.reads_load = not set(LOAD_FEATURES).isdisjoint(self.features)
        if missing := [name for name in self.features if name not in known]:
            raise WakmanError(
                f"this wakman has no feature {missing[0]!r} for these arms; "
                "if it is your own, name its file in extensions"
            )
        self._check_network()

    def act(self, features: Float32s) -> int:
        """Return the index of the best arm, given the raw values of `self.features` in order."""
        return int(np.argmax(self._outputs(features)))

    def differs(self, features: Float32s, others: Float32s) -> bool:
        """Tell whether it acts otherwise on these two observations."""
        return self.act(features) != self.act(others)

    def choose(self, monitor: Monitor) -> int:
        return self.act(self.observation(monitor))

    def observation(self, monitor: Monitor) -> Float32s:
        return monitor.values(self.features)

    def _outputs(self, features: Float32s) -> Float32s:
        values = self.normalisation(features)
        for weight, bias in self.layers[:-1]:
            values = ACTIVATIONS[self.activation](weight @ values + bias)
        weight, bias = self.layers[-1]
        return weight @ values + bias

    def _output_names(self) -> list[str]:
        return [arm.name for arm in self.arms]

    def _check_network(self) -> None:
        mean, std, clip = self.normalisation
        width = len(self.features)
        if not (mean.shape == std.shape == (width,) and np.all(std > 0) and clip > 0):
            raise WakmanError(f"the normalisation does not suit {width} features")
        for index, (weight, bias) in enumerate(self.layers):
            if bias.ndim != 1 or weight.shape != (len(bias), width):
                raise WakmanError(f"layer {index} does not take {width} inputs")
            width = len(bias)
        if width != len(names := self._output_names()) or not self.layers:
            raise WakmanError(f"the network does not give a value to each of {', '.join(names)}")
        arrays = [mean, std, *(array for layer in self.layers for array in layer)]
        if not all(np.isfinite(array).all() for array in arrays):
            raise WakmanError("the network holds numbers that are not finite")
