"""The interface of something that trains a selector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import gymnasium
import numpy as np

from wakman.arrays import Float32s
from wakman.selection.file import Tensors
from wakman.selection.learned import Layer, Normalisation

Env = gymnasium.Env[Float32s, np.int64]


class Learner(ABC):
    @abstractmethod
    def learn(self, steps: int) -> None:
        """Take at least this many steps, over all of the learner's environments together."""

    @abstractmethod
    def network(self) -> tuple[Normalisation, Sequence[Layer]]:
        """What has been learned so far, with tanh between layers. The best arm scores highest."""

    @abstractmethod
    def state(self) -> Tensors:
        """What `restore` needs to carry on."""

    @abstractmethod
    def restore(self, state: Tensors) -> None:
        """The tensors have the names and shapes that `state` gives."""
