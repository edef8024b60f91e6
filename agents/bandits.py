"""Contextual bandits with a ridge regression for each arm.

LinUCB (Li et al., WWW 2010) explores by optimism, and Thompson sampling (Agrawal and Goyal, ICML
2013) by drawing each arm's reward from its posterior.

A switch pays off minutes later, and a bandit credits only the round in which it acts. So a round
holds its arm for several steps, and its reward is the arm's lead in that time: over the
shadow LRU in hits, or over the baseline run in the reward.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wakman.agents.curve import lead_of
from wakman.agents.learner import Env, Learner, LearnerSettings, Stage
from wakman.arrays import Float32s, Floats
from wakman.errors import require_positive
from wakman.selection.file import Tensors
from wakman.selection.learned import Layer, Network, Normalisation


@dataclass
class BanditSettings(LearnerSettings):
    exploration: float = 0.2
    """The weight of an arm's uncertainty, in the units of its lead."""
    ridge: float = 0.1
    hold_steps: int = 20
    """The steps in a round of training. The trained selector chooses at every step."""

    def __post_init__(self) -> None:
        require_positive("agent.exploration", self.exploration, or_zero=True)
        require_positive("agent.ridge", self.ridge)
        require_positive("agent.hold_steps", self.hold_steps)

    def build(self, envs: Sequence[Env], stage: Stage) -> Learner:
        return Bandit(self, envs[0], stage)


@dataclass
class LinUcbSettings(BanditSettings):
    name: str = "linucb"


@dataclass
class ThompsonSettings(BanditSettings):
    name: str = "thompson"
    exploration: float = 0.1


class Bandit(Learner):
    def __init__(self, settings: BanditSettings, env: Env, stage: Stage) -> None:
        self._settings, self._env, self._stage = settings, env, stage
        self._rng = np.random.default_rng(stage.seed)
        arms = len(env.get_wrapper_attr("arms"))
        width = len(env.get_wrapper_attr("feature_names")) + 1
        self._gram = np.zeros((arms, width, width))
        self._moments = np.zeros((arms, width))

    def learn(self) -> None:
        observation, before = self._env.reset(seed=self._stage.seed)
        steps = self._stage.steps
        while steps > 0:
            context = np.append(observation.astype(float), 1.0)
            arm = self._choose_arm(context)
            for _ in range(min(self._settings.hold_steps, steps)):
                observation, _, _, truncated, after = self._env.step(np.int64(arm))
                steps -= 1
                if truncated:
                    break
            lead, whole = np.subtract(lead_of(after, "lead_tokens"), lead_of(before, "lead_tokens"))
            if whole:
                self._gram[arm] += np.outer(context, context)
                self._moments[arm] += context * lead / whole
            before = after
            if truncated and steps > 0:
                observation, before = self._env.reset()

    def network(self) -> Network:
        weights: Float32s = self._solve(self._moments).astype(np.float32)
        zeros = np.zeros(weights.shape[1] - 1, np.float32)
        layer = Layer(weights[:, :-1], weights[:, -1])
        return Network(Normalisation(zeros, zeros + 1, 1.0), (layer,))

    def state(self) -> Tensors:
        return {"gram": self._gram, "moments": self._moments}

    def restore(self, state: Tensors) -> None:
        self._gram[:], self._moments[:] = state["gram"], state["moments"]

    def _choose_arm(self, context: Floats) -> int:
        solved = self._solve(np.broadcast_to(context, self._moments.shape))
        expected, uncertainty = (solved * self._moments).sum(1), np.sqrt(solved @ context)
        if isinstance(self._settings, ThompsonSettings):
            uncertainty *= self._rng.standard_normal(len(uncertainty))
        return int(np.argmax(expected + self._settings.exploration * uncertainty))

    def _solve(self, vectors: Floats) -> Floats:
        ridge = self._settings.ridge * np.eye(self._gram.shape[1])
        return np.linalg.solve(self._gram + ridge, vectors[..., None])[..., 0].astype(float)
