"""PPO (Schulman et al., 2017), from Stable-Baselines3, which is imported only to train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, SupportsFloat

import numpy as np
from gymnasium.wrappers import TransformReward

from wakman.agents.learner import Env, Learner
from wakman.errors import WakmanError, require_extra, require_positive
from wakman.selection.file import Tensors
from wakman.selection.learned import Layer, Normalisation

_STATISTICS = ("mean", "var", "count")
_LEAST_VARIANCE = 1e-3  # So that a feature which hardly moved in training is not magnified later.


@dataclass
class PpoSettings:
    name: str = "ppo"
    envs: int = 16
    """Episodes in progress at once, so that an update sees many mixes. vLLM runs one."""
    rollout_steps: int = 1024
    """Steps between updates, over all environments. A shorter run makes one update."""
    batch_size: int = 256
    epochs: int = 10
    """Passes over each rollout."""
    learning_rate: float = 1e-3
    """At the start. It falls to 0 by the end of the run."""
    gamma: float = 0.97
    """The discount per step. With 30-second steps, 0.97 looks about 17 minutes ahead."""
    gae_lambda: float = 0.9
    """Higher trusts the rewards more, and the value estimates less."""
    clip_range: float = 0.2
    """How far an update may change the chance of an action."""
    entropy_weight: float = 0.003
    hidden_sizes: list[int] = field(default_factory=lambda: [64, 64])

    def __post_init__(self) -> None:
        for name in ("envs", "rollout_steps", "epochs", "learning_rate", "clip_range"):
            require_positive(f"agent.{name}", getattr(self, name))
        require_positive("agent.entropy_weight", self.entropy_weight, or_zero=True)
        for size in self.hidden_sizes:
            require_positive("each of agent.hidden_sizes", size)
        if self.batch_size < 2:
            raise WakmanError(f"agent.batch_size must be 2 or more, not {self.batch_size}")
        if not (0 <= self.gamma <= 1 and 0 <= self.gae_lambda <= 1):
            raise WakmanError("agent.gamma and agent.gae_lambda must be between 0 and 1")


class Ppo(Learner):
    def __init__(self, settings: PpoSettings, envs: Sequence[Env], seed: int, steps: int) -> None:
        """`steps` is the length of the run, which the rollouts are cut to divide."""
        require_extra("stable_baselines3", "rl", "training PPO")
        import torch
        from stable_baselines3 import PPO
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

        torch.set_num_threads(1)  # The network is tiny, and more threads would only wait.
        rollouts = math.ceil(steps / settings.rollout_steps)
        steps_per_env = max(math.ceil(steps / rollouts / len(envs)), 2)
        rollout_steps = steps_per_env * len(envs)
        batches = math.ceil(rollout_steps / settings.batch_size)
        while rollout_steps % batches:  # SB3 wants batches of equal size.
            batches -= 1
        scaled = [partial(TransformReward, env, _in_points) for env in envs]
        self._envs = VecNormalize(
            DummyVecEnv(scaled), gamma=settings.gamma, epsilon=_LEAST_VARIANCE
        )
        self.model = PPO(
            "MlpPolicy",
            self._envs,
            learning_rate=lambda remaining: settings.learning_rate * max(remaining, 0.02),
            n_steps=steps_per_env,
            batch_size=rollout_steps // batches,
            n_epochs=settings.epochs,
            gamma=settings.gamma,
            gae_lambda=settings.gae_lambda,
            clip_range=settings.clip_range,
            ent_coef=settings.entropy_weight,
            policy_kwargs={"net_arch": list(settings.hidden_sizes)},
            device="cpu",
            seed=seed,
        )
        # SB3 would use seed, seed + 1, ..., so runs with nearby seeds would share episodes.
        self._envs.seed(int(np.random.default_rng(seed).integers(2**31)))

    def learn(self, steps: int) -> None:
        self.model.learn(steps)

    def network(self) -> tuple[Normalisation, Sequence[Layer]]:
        statistics, policy = self._envs.obs_rms, self.model.policy
        normalisation = Normalisation(
            statistics.mean.astype(np.float32),
            np.sqrt(statistics.var + self._envs.epsilon).astype(np.float32),
            self._envs.clip_obs,
        )
        linear = [*policy.mlp_extractor.policy_net[::2], policy.action_net]
        return normalisation, [Layer(_array(part.weight), _array(part.bias)) for part in linear]

    def state(self) -> Tensors:
        weights = self.model.policy.state_dict()
        state = {f"policy.{name}": _array(tensor) for name, tensor in weights.items()}
        for name, running in self._running_statistics().items():
            state |= {f"{name}.{part}": np.array(getattr(running, part)) for part in _STATISTICS}
        return state

    def restore(self, state: Tensors) -> None:
        for name, tensor in self.model.policy.state_dict().items():
            tensor.copy_(tensor.new_tensor(state[f"policy.{name}"]))
        for name, running in self._running_statistics().items():
            for part in _STATISTICS:
                setattr(running, part, state[f"{name}.{part}"].copy())

    def _running_statistics(self) -> dict[str, Any]:
        return {"observations": self._envs.obs_rms, "returns": self._envs.ret_rms}


def _in_points(reward: SupportsFloat) -> float:
    return 100 * float(reward)


def _array(tensor: Any) -> Any:
    return tensor.detach().numpy().copy()
