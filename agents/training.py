"""Trains a learner, with a progress bar and a checkpoint that is kept current."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from tqdm import tqdm

from wakman.agents.bandits import Bandit, BanditSettings
from wakman.agents.learner import Env, Learner
from wakman.agents.ppo import Ppo, PpoSettings
from wakman.arrays import Float32s
from wakman.envs.policy_switch import PolicySwitchEnv
from wakman.envs.sim_engine import SimEngine
from wakman.errors import WakmanError
from wakman.selection.file import load_checkpoint, save_selector
from wakman.selection.learned import LearnedSelector

_CHECKPOINT_SECONDS = 60
_RECENT_EPISODES = 100


class Training:
    """One run. `provenance` goes into the checkpoint, with the steps taken and any earlier run."""

    def __init__(
        self,
        settings: BanditSettings | PpoSettings,
        make_env: Callable[[], PolicySwitchEnv],
        steps: int,
        seed: int,
        provenance: Mapping[str, Any],
    ) -> None:
        self._env = make_env()
        self._steps, self.steps_taken, self.rejected = steps, 0, 0
        self._provenance = {**provenance, "learner": settings.name, "seed": seed}
        self._leads: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.episodes: list[dict[str, Any]] = []
        """The last info of each finished episode, with the run's `steps` by then."""
        self._envs = [self._env]
        if isinstance(settings, PpoSettings) and isinstance(self._env.engine, SimEngine):
            self._envs += [make_env() for _ in range(settings.envs - 1)]
        watched = [_Watched(env, self._on_step) for env in self._envs]
        self.learner: Learner = (
            Ppo(settings, watched, seed, steps)
            if isinstance(settings, PpoSettings)
            else Bandit(settings, watched[0], seed)
        )

    def continue_from(self, checkpoint: Path) -> None:
        earlier, state = load_checkpoint(checkpoint)
        mine = self.selector()
        if not state:
            raise WakmanError(f"{checkpoint} is an export; continue from its run's folder instead")
        for what, theirs, ours in (
            ("agent", earlier.provenance.get("learner"), self._provenance["learner"]),
            ("arms", [arm.name for arm in earlier.arms], [arm.name for arm in mine.arms]),
            ("step_seconds", earlier.step_seconds, mine.step_seconds),
            ("shadow_tokens", earlier.shadow_tokens, mine.shadow_tokens),
            ("agent.hidden_sizes", _hidden_sizes(earlier), _hidden_sizes(mine)),
        ):
            if theirs != ours:
                raise WakmanError(f"{checkpoint} has {what}={theirs}, but this run has {ours}")
        if earlier.features != mine.features or _shapes(state) != _shapes(self.learner.state()):
            raise WakmanError(f"{checkpoint} has other features or tensors than this learner")
        self.learner.restore(state)
        self._provenance["continues"] = earlier.provenance

    def run(self, checkpoint: Path) -> None:
        """The checkpoint is also written if training is interrupted or fails after a step."""
        self._checkpoint, self._saved_at = checkpoint, time.monotonic()
        with ExitStack() as stack:
            for env in self._envs:
                stack.callback(env.close)
            stack.callback(self._save)
            self._bar = stack.enter_context(tqdm(total=self._steps, unit="step", mininterval=1))
            self.learner.learn(self._steps)

    def selector(self) -> LearnedSelector:
        normalisation, layers = self.learner.network()
        return LearnedSelector(
            self._env.arms,
            self._env.feature_names,
            normalisation,
            tuple(layers),
            step_seconds=self._env.step_seconds,
            shadow_tokens=self._env.shadow_tokens,
            provenance={**self._provenance, "steps": self.steps_taken},
        )

    def _on_step(self, ended: bool, info: dict[str, Any]) -> None:
        self.steps_taken += 1
        self._bar.update(self.steps_taken <= self._steps)
        if info["seconds"] == self._env.step_seconds:
            self.rejected += info["rejected"]
        if ended:
            self.episodes.append({"steps": self.steps_taken, **info})
            self._leads.append(info["lead_tokens"] / max(info["prompt_tokens"], 1))
            self._bar.set_postfix_str(f"{100 * fmean(self._leads):+.2f} points on LRU", False)
        if time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
            self._save()

    def _save(self) -> None:
        if self.steps_taken:
            save_selector(self.selector(), self._checkpoint, self.learner.state())
        self._saved_at = time.monotonic()


class _Watched(gymnasium.Wrapper[Float32s, np.int64, Float32s, np.int64]):
    def __init__(self, env: Env, on_step: Callable[[bool, dict[str, Any]], None]) -> None:
        super().__init__(env)
        self._on_step = on_step

    def step(self, action: np.int64) -> tuple[Float32s, SupportsFloat, bool, bool, dict[str, Any]]:
        outcome = super().step(action)
        self._on_step(*outcome[-2:])
        return outcome


def _hidden_sizes(selector: LearnedSelector) -> list[int]:
    return [len(layer.bias) for layer in selector.layers[:-1]]


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}
