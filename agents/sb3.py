"""What every Stable-Baselines3 algorithm with an MLP shares. SB3 is imported only to train."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from wakman.agents.learner import EXPERIENCE, Env, Learner, LearnerSettings, Stage, Update
from wakman.agents.wrappers import check_wrappers
from wakman.arrays import Float32s
from wakman.errors import WakmanError, require_extra, require_positive
from wakman.selection.file import Tensors
from wakman.selection.learned import ACTIVATIONS, Layer, LearnedSelector, Network, Normalisation

_STATISTICS = ("mean", "var", "count")
_BUFFER = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_MIN_VARIANCE = 1e-3  # A feature that hardly moved in training must not be magnified later.
_MIN_RATE = 0.02
_ADOPTED_STEPS = 1e5  # An adopted normalisation counts for this many, so that it moves slowly.
_LOGGED = ("entropy_loss", "approx_kl", "value_loss", "loss")
_MAX_UPDATES = 32  # The updates logged for a stage, in which DQN makes a thousand.


@dataclass
class Sb3Settings(LearnerSettings):
    envs: int = 16
    """The episodes that run at once, so that an update sees many mixes. vLLM runs only one."""
    batch_size: int = 256
    learning_rate: float = 1e-3
    """The initial learning rate, which falls to nearly 0 by the end of the run."""
    gamma: float = 0.97
    """The discount per step. With 30-second steps, 0.97 looks about 17 minutes ahead."""
    switch_cost: float = 0.02
    """The cost of a switch, in points of an episode's hit rate or score.

    Among arms that do equally well, the cost teaches the selector to keep the one that it has.
    """
    hidden_sizes: list[int] = field(default_factory=lambda: [64, 64])

    def __post_init__(self) -> None:
        require_positive("agent.envs", self.envs)
        require_positive("agent.learning_rate", self.learning_rate)
        require_positive("agent.switch_cost", self.switch_cost, or_zero=True)
        for size in self.hidden_sizes:
            require_positive("each of agent.hidden_sizes", size)
        if self.batch_size < 2:
            raise WakmanError(f"agent.batch_size must be 2 or more, not {self.batch_size}")
        if not 0 <= self.gamma <= 1:
            raise WakmanError(f"agent.gamma must be between 0 and 1, not {self.gamma}")

    @property
    def max_envs(self) -> int:
        return self.envs

    def build(self, envs: Sequence[Env], stage: Stage) -> Learner:
        return Sb3Learner(self, envs, stage)

    @abstractmethod
    def make_model(self, stage: Stage, **common: Any) -> Any:
        """Build the SB3 model. `common` has the keywords that all of SB3's algorithms take."""


class Sb3Learner(Learner):
    def __init__(self, settings: Sb3Settings, envs: Sequence[Env], stage: Stage) -> None:
        require_extra("stable_baselines3", "rl", f"training {settings.name}")
        import torch
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

        def learning_rate(left_of_stage: float) -> float:
            left = stage.share_left(round((1 - left_of_stage) * stage.steps))
            return settings.learning_rate * max(left, _MIN_RATE)

        torch.set_num_threads(1)  # The network is tiny, and more threads would only wait.
        scored = DummyVecEnv([partial(_RewardInPoints, env, settings.switch_cost) for env in envs])
        self._envs = VecNormalize(scored, gamma=settings.gamma, epsilon=_MIN_VARIANCE)
        self._stage = stage
        self.model = settings.make_model(
            stage,
            policy="MlpPolicy",
            env=self._envs,
            learning_rate=learning_rate,
            gamma=settings.gamma,
            policy_kwargs={"net_arch": list(settings.hidden_sizes)},
            device="cpu",
            seed=stage.seed,
        )
        adam = self.model.policy.optimizer
        for weights in adam.param_groups[0]["params"]:  # Make Adam's state now, for `restore`.
            moments = {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[weights] = {"step": torch.tensor(0.0), **moments}

    def learn(self) -> None:
        from stable_baselines3.common.logger import Logger

        self.model.set_logger(logger := Logger(None, []))
        updates: dict[int, Update] = {}

        def note_update(*_: Any) -> bool:
            """Note any new update, whose figures SB3 leaves in its logger. SB3 calls every step."""
            logged = logger.name_to_value
            if (count := logged.get("train/n_updates")) and count not in updates:
                steps = self._stage.steps_before + self.model.num_timesteps
                figures = (float(logged.get(f"train/{name}", math.nan)) for name in _LOGGED)
                entropy_loss, kl, value_loss, loss = figures
                value_loss = loss if math.isnan(value_loss) else value_loss  # DQN has no other.
                updates[count] = Update(steps, -entropy_loss, kl, value_loss)
            return True

        self.model.learn(self._stage.steps, note_update, log_interval=None)
        note_update()
        self.updates = list(updates.values())[:: -(-len(updates) // _MAX_UPDATES) or 1]

    def network(self) -> Network:
        return network_of(self.model)

    def state(self) -> Tensors:
        state = {name: _array(tensor) for name, tensor in self._tensors().items()}
        for name, (owner, part) in self._attributes().items():
            state[name] = np.array(getattr(owner, part))
        return state

    def restore(self, state: Tensors) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(tensor.new_tensor(state[name]))
        for name, (owner, part) in self._attributes().items():
            if name in state:
                setattr(owner, part, state[name].copy() if state[name].ndim else state[name].item())

    def adopt(self, network: Network) -> None:
        if network.activation != (own := self.network().activation):
            raise WakmanError(f"the network has {network.activation}, but this learner's has {own}")
        for part, layer in zip(_parts_of(self.model.policy)[1][::2], network.layers, strict=True):
            for tensor, values in zip((part.weight, part.bias), layer, strict=True):
                tensor.data.copy_(tensor.new_tensor(values))
        if target := getattr(self.model.policy, "q_net_target", None):
            target.load_state_dict(self.model.policy.q_net.state_dict())
        (mean, std, _), running = network.normalisation, self._envs.obs_rms
        running.mean, running.var = (
            mean.astype(float),
            (std**2 - _MIN_VARIANCE).clip(0).astype(float),
        )
        running.count = _ADOPTED_STEPS

    def _tensors(self) -> dict[str, Any]:
        policy = self.model.policy
        tensors = {f"policy.{name}": tensor for name, tensor in policy.state_dict().items()}
        for index, moments in enumerate(policy.optimizer.state.values()):
            tensors |= {f"adam.{index}.{name}": tensor for name, tensor in moments.items()}
        return tensors

    def _attributes(self) -> dict[str, tuple[Any, str]]:
        running = {"observations": self._envs.obs_rms, "returns": self._envs.ret_rms}
        found = {
            f"{name}.{part}": (running[name], part) for name in running for part in _STATISTICS
        }
        if buffer := getattr(self.model, "replay_buffer", None):
            found |= {EXPERIENCE + part: (buffer, part) for part in (*_BUFFER, "pos", "full")}
        return found


def selector_of(model: Any) -> LearnedSelector:
    """Convert a Stable-Baselines3 model into a selector that can be compared, saved and served.

    Args:
        model: A model with a plain MLP policy, with Tanh or ReLU between its layers. Its
            environment must be a `PolicySwitch-v0` or a `ServingControl-v0`, with `VecNormalize`
            or without.

    Returns:
        A selector that acts as the model does when it predicts deterministically.

    Raises:
        WakmanError: If the model has no such policy or environment, or another wrapper changes its
            observations or actions, which a selector file cannot reproduce.
    """
    if model.get_env() is None:
        raise WakmanError("the model has no environment to tell its arms; call set_env first")
    check_wrappers(model.get_env())
    provenance = {"learner": type(model).__name__.lower(), "steps": model.num_timesteps}
    return model.get_env().env_method("selector_from", network_of(model), provenance, indices=0)[0]


def _parts_of(policy: Any) -> tuple[Any, list[Any]]:
    """Return a policy's extractor of features, and its layers with the activations between them."""
    if hasattr(policy, "q_net"):
        return policy.q_net.features_extractor, [*policy.q_net.q_net]
    is_plain = not (hasattr(policy, "lstm_actor") or policy.squash_output)
    if hasattr(policy, "mlp_extractor") and is_plain:
        return policy.pi_features_extractor, [*policy.mlp_extractor.policy_net, policy.action_net]
    raise WakmanError(f"cannot export a {type(policy).__name__}: it is no plain MLP")


def network_of(model: Any) -> Network:
    extractor, parts = _parts_of(model.policy)
    activations = {type(part).__name__.lower() for part in parts[1::2]} or {"tanh"}
    if type(extractor).__name__ != "FlattenExtractor" or not activations < set(ACTIVATIONS):
        raise WakmanError("a selector file holds a plain MLP, with Tanh or ReLU between its layers")

    zeros = np.zeros(model.observation_space.shape, np.float32)
    normalisation = Normalisation(zeros, zeros + 1, 1.0)
    if (scaling := model.get_vec_normalize_env()) and scaling.norm_obs:
        std = np.sqrt(scaling.obs_rms.var + scaling.epsilon).astype(np.float32)
        mean = scaling.obs_rms.mean.astype(np.float32)
        normalisation = Normalisation(mean, std, scaling.clip_obs)
    layers = tuple(Layer(_array(part.weight), _array(part.bias)) for part in parts[::2])
    return Network(normalisation, layers, activations.pop())


class _RewardInPoints(gymnasium.Wrapper[Float32s, np.int64, Float32s, np.int64]):
    def __init__(self, env: Env, switch_cost: float) -> None:
        super().__init__(env)
        self._switch_cost, self._switches = switch_cost, 0

    def step(self, action: np.int64) -> tuple[Float32s, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        switches = info.get("switches", 0)
        switched, self._switches = switches > self._switches, switches
        points = 100 * float(reward) - self._switch_cost * switched
        return observation, points, terminated, truncated, info


def _array(tensor: Any) -> Any:
    return tensor.detach().cpu().numpy().copy()
