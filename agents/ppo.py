"""PPO (Schulman et al., 2017), from Stable-Baselines3."""

import math
from dataclasses import dataclass
from typing import Any

from wakman.agents.learner import Stage
from wakman.agents.sb3 import Sb3Settings
from wakman.errors import WakmanError, require_positive
from wakman.policies.registry import POLICIES


@dataclass
class PpoSettings(Sb3Settings):
    name: str = "ppo"
    rollout_steps: int = 512
    """An update follows this many steps, over all environments. A shorter run makes one update."""
    epochs: int = 10
    """An update makes this many passes over its rollout."""
    gae_lambda: float = 0.9
    """A higher value trusts the rewards more, and the value estimates less."""
    clip_range: float = 0.2
    """The limit on how far an update may change the chance of an action."""
    entropy_weight: float = 0.001
    head_start: float = 4.0
    """A bonus on the initial logit of a policy that learns online, as `return_time` does.

    Such a policy pays only when kept for minutes, which uniform exploration would never do.
    """
    spread: float = 0.3
    """In `ServingControl-v0`, the standard deviation with which each setting is first explored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rollout_steps", "epochs", "clip_range", "spread"):
            require_positive(f"agent.{name}", getattr(self, name))
        for name in ("entropy_weight", "head_start"):
            require_positive(f"agent.{name}", getattr(self, name), or_zero=True)
        if not 0 <= self.gae_lambda <= 1:
            raise WakmanError(f"agent.gae_lambda must be between 0 and 1, not {self.gae_lambda}")

    def make_model(self, stage: Stage, **common: Any) -> Any:
        """Build PPO, with rollouts that are cut to divide the stage."""
        from stable_baselines3 import PPO

        envs, rollouts = common["env"].num_envs, math.ceil(stage.steps / self.rollout_steps)
        steps_per_env = max(math.ceil(stage.steps / rollouts / envs), 2)
        batches = math.ceil(steps_per_env * envs / self.batch_size)
        while steps_per_env * envs % batches:  # SB3 wants batches of equal size.
            batches -= 1
        model = PPO(
            n_steps=steps_per_env,
            batch_size=steps_per_env * envs // batches,
            n_epochs=self.epochs,
            gae_lambda=self.gae_lambda,
            clip_range=self.clip_range,
            ent_coef=self.entropy_weight,
            **common,
        )
        if hasattr(model.policy, "log_std"):
            model.policy.log_std.data[:] = math.log(self.spread)
            return model
        for index, arm in enumerate(common["env"].get_attr("arms", 0)[0]):
            model.policy.action_net.bias.data[index] = (
                self.head_start * POLICIES[arm.policy].resumes
            )
        return model
