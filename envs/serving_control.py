"""`ServingControl-v0`, the Gymnasium environment in which an agent steers a scheduler."""

from typing import Any

import numpy as np
from gymnasium import spaces

from wakman.admission.policies.steered import Steering
from wakman.arrays import Float32s
from wakman.cache.layout import FULL, Layout
from wakman.cache.tier import CpuTier
from wakman.engines.base import Engine
from wakman.engines.settings import EngineSettings
from wakman.envs.base import ServingEnv, Transition
from wakman.envs.episodes import Episodes, Traffic
from wakman.envs.steering import SteeredRun, steered_spec
from wakman.errors import WakmanError, require_positive
from wakman.names import DEFAULT_CACHE_TOKENS
from wakman.selection.control import ACTIONS, ARMS, CONTROL_SECONDS, LearnedControl, settings_for
from wakman.selection.learned import Network
from wakman.selection.pressure import LOAD_FEATURES
from wakman.traffic import Workload
from wakman.traffic.load import Load
from wakman.traffic.timing import Timing


class ServingControlEnv(ServingEnv[Float32s]):
    """Steer how an LLM server holds and paces its requests, step by step, under traffic.

    ## Action

    The action has a number from -1 to 1 for each of `action_names`, the settings of the admission
    policy `reserve`. 0 is the rule's own choice, and so is NaN. No action can lift `max_hold`.

    ## Observation

    The observation has the features of the load in `feature_names`, each from -1 to 1.

    ## Reward

    The reward is the step's change in the logarithm of the users' speed, so the rewards sum to the
    logarithm of the episode's score. `Paired` pays the lead on the rule, which is far less noisy.

    ## Episode

    An episode never terminates, and is truncated when its traffic ends. `info` has its `scenario`,
    `cache_tokens`, and the `seconds` and `speed` so far.

    ## Arguments

    Args:
        traffic: As for `PolicySwitch-v0`, as are the other arguments. The default is the training
            distribution, `Workload("serving-random")`.
        cache_tokens: The pool's size, or a range from which each episode draws log-uniformly.
        timing: A batched `Timing`.
        engine: An `EngineSettings`, or `"sim"` or `"vllm"`.
        step_seconds: The seconds of traffic in a step.
        layout: The model's cache groups.
        episode_seconds: The length of the stretch that each episode draws from a longer trace.
        load: The users.
        tier: A CPU tier.
        **admission: The settings of admission, such as `max_hold`.

    Raises:
        WakmanError: If an argument is unknown or out of range, or does not suit the others.
    """

    feature_names, action_names = LOAD_FEATURES, ACTIONS

    def __init__(
        self,
        traffic: Traffic | None = None,
        *,
        cache_tokens: int | tuple[int, int] = DEFAULT_CACHE_TOKENS,
        timing: Timing | str = "batched",
        engine: Engine | EngineSettings | str = "sim",
        step_seconds: float = CONTROL_SECONDS,
        layout: Layout = FULL,
        episode_seconds: float | None = None,
        load: Load | None = None,
        tier: CpuTier | None = None,
        render_mode: None = None,
        **admission: Any,
    ) -> None:
        require_positive("step_seconds", step_seconds)
        spec = steered_spec(timing, layout, tier, load, admission)
        traffic = Workload("serving-random") if traffic is None else traffic
        super().__init__(Episodes(traffic, spec, cache_tokens, episode_seconds), engine)
        self.step_seconds, self.render_mode = step_seconds, render_mode
        self.action_space = spaces.Box(-1, 1, (len(ACTIONS),), np.float32)
        self.observation_space = spaces.Box(-1, 1, (len(LOAD_FEATURES),), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float32s, dict[str, Any]]:
        """Start a new episode, with the `seed` and `options` of `PolicySwitch-v0`."""
        self._begin(seed, options)
        self._run, self._is_ready = SteeredRun(self.engine, self.step_seconds), True
        return self.observation(), self._info()

    def step(self, action: Float32s) -> Transition:
        """Serve `step_seconds` of traffic under the settings that `action` asks for.

        Raises:
            WakmanError: If the action has the wrong shape, or no episode has begun.
        """
        self._check_ready()
        numbers = np.asarray(action)
        if numbers.shape != (len(ACTIONS),) or numbers.dtype.kind not in "iuf":
            raise WakmanError(f"an action must be {len(ACTIONS)} numbers, not {action!r:.200}")
        self._is_ready = False
        self.now = self._run.step(Steering(settings_for(numbers, self._run.pressure)))
        reward, self._is_ready = self._gain_in_speed(), True
        return self.observation(), reward, False, self.engine.done, self._info()

    def observation(self) -> Float32s:
        return self._run.pressure.observation()

    def selector_from(self, network: Network, provenance: dict[str, Any]) -> LearnedControl:
        """Return the controller that acts in a server as this network does here."""
        parts = ARMS, LOAD_FEATURES, *network, self.step_seconds
        return LearnedControl(*parts, provenance=provenance)
