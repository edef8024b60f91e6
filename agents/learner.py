"""The interface of something that trains a selector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from wakman.arrays import Float32s
from wakman.errors import WakmanError
from wakman.selection.file import Tensors
from wakman.selection.learned import Network

Env = gymnasium.Env[Float32s, Any]

EXPERIENCE = "experience."
"""The prefix of the tensors that suit one run only, which a run that continues it leaves out."""


class Stage(NamedTuple):
    """The part of a run between two checkpoints. Every stage begins with new episodes."""

    steps_before: int
    steps: int
    run_steps: int
    seed: int

    def share_left(self, steps_taken: int) -> float:
        """Return the share of the whole run that is left once this stage has taken these steps."""
        return max(1 - (self.steps_before + steps_taken) / self.run_steps, 0)


class Update(NamedTuple):
    """How one update of a policy went. What a learner does not have is NaN."""

    steps: int
    """The steps of the whole run so far."""
    entropy: float
    kl: float
    """An estimate of how far the update moved the policy."""
    value_loss: float


class Learner(ABC):
    """Trains for one stage from the last stage's state, so that a resumed run is the same."""

    updates: Sequence[Update] = ()

    @abstractmethod
    def learn(self) -> None:
        """Take at least the stage's steps, over all of the environments together."""

    @abstractmethod
    def network(self) -> Network:
        """Return the network that has been learned so far."""

    @abstractmethod
    def state(self) -> Tensors:
        """Return the tensors that `restore` needs to carry on."""

    @abstractmethod
    def restore(self, state: Tensors) -> None:
        """Load tensors as `state` gives them. Those marked `EXPERIENCE` may be missing."""

    def adopt(self, network: Network) -> None:
        """Start from an exported network of the same shape."""
        raise WakmanError("an export lacks a bandit's evidence; continue from its run's folder")


@dataclass
class LearnerSettings(ABC):
    name: str = ""

    @property
    def max_envs(self) -> int:
        return 1

    @abstractmethod
    def build(self, envs: Sequence[Env], stage: Stage) -> Learner: ...
