"""`Admission-v0`, the Gymnasium environment in which an agent picks the request to start."""

import weakref
from typing import Any

import numpy as np
from gymnasium import spaces

from wakman.admission.policies.steered import SLATE, EngineFeatures, RequestFeatures
from wakman.arrays import Bools, Float32s
from wakman.cache.layout import FULL, Layout
from wakman.cache.tier import CpuTier
from wakman.envs.base import ServingEnv, Transition
from wakman.envs.episodes import Episodes, Traffic
from wakman.envs.questions import Questions
from wakman.envs.steering import steered_spec
from wakman.errors import require_type
from wakman.names import DEFAULT_CACHE_TOKENS
from wakman.selection.control import LearnedControl, the_rule
from wakman.traffic import Workload
from wakman.traffic.load import Load
from wakman.traffic.timing import Timing

_ROWS = [f"request[{row}].{name}.v1" for row in range(SLATE) for name in RequestFeatures._fields]


class AdmissionEnv(ServingEnv[np.int64]):
    """Pick which waiting request an LLM server starts next, or hold them all.

    The simulator pauses wherever its gate would ask an admission policy. So the gate's rules stand
    above the agent: an overdue request starts unasked.

    ## Action

    The action is a row of the *slate*, which has up to 16 waiting requests: the oldest 8, the
    newest 7 and the rule's choice. The action 16 holds them all. `action_masks()` and
    `info["action_mask"]` tell which actions are possible. Any other action stands for the rule's,
    which is `info["rules_action"]`.

    ## Observation

    The observation has each row's features, which are 0 for an empty row, and then the engine's.
    `feature_names` names them all, and each lies from -1 to 1.

    ## Reward

    As in `ServingControl-v0`, the rewards sum to the logarithm of the episode's score.

    ## Episode

    An episode never terminates, and is truncated when its traffic ends. `info` also has its
    `scenario`, `cache_tokens`, and the `seconds` and `speed` so far.

    ## Arguments

    Args:
        traffic: As for `ServingControl-v0`, as are the other arguments but the next.
        controller: A trained controller that sets the rule's settings and the pace of prefills,
            which are otherwise the rule's own.
        cache_tokens: The pool's size, or a range from which each episode draws log-uniformly.
        timing: A batched `Timing`.
        layout: The model's cache groups.
        episode_seconds: The length of the stretch that each episode draws from a longer trace.
        load: The users.
        tier: A CPU tier.
        **admission: The settings of admission, such as `max_hold`.

    Raises:
        WakmanError: If an argument is unknown or out of range, or does not suit the others.
    """

    feature_names = (*_ROWS, *(f"hold.{name}.v1" for name in EngineFeatures._fields))

    def __init__(
        self,
        traffic: Traffic | None = None,
        *,
        controller: LearnedControl | None = None,
        cache_tokens: int | tuple[int, int] = DEFAULT_CACHE_TOKENS,
        timing: Timing | str = "batched",
        layout: Layout = FULL,
        episode_seconds: float | None = None,
        load: Load | None = None,
        tier: CpuTier | None = None,
        render_mode: None = None,
        **admission: Any,
    ) -> None:
        spec = steered_spec(timing, layout, tier, load, admission)
        traffic = Workload("serving-random") if traffic is None else traffic
        super().__init__(Episodes(traffic, spec, cache_tokens, episode_seconds), "sim")
        self.controller = the_rule() if controller is None else controller
        require_type("controller", self.controller, LearnedControl)
        self.step_seconds, self.render_mode = self.controller.step_seconds, render_mode
        self.action_space = spaces.Discrete(SLATE + 1)
        self.observation_space = spaces.Box(-1, 1, (len(self.feature_names),), np.float32)
        self._stop: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float32s, dict[str, Any]]:
        """Start a new episode, with the `seed` and `options` of `PolicySwitch-v0`."""
        self.close()
        self._begin(seed, options)
        self._questions = Questions(self.engine, self.controller)
        self._stop = weakref.finalize(self, self._questions.stop)
        self._is_ready = True
        return self._questions.current.observation, self._info()

    def step(self, action: np.int64) -> Transition:
        """Act on the slate, and serve until the gate asks again.

        Raises:
            WakmanError: If the action is out of range, or no episode has begun.
        """
        self._check_ready()
        row, self._is_ready = self._index_in(action, SLATE + 1), False
        question = self._questions.answer(row)
        self.now, self._is_ready = question.now, True
        reward = self._gain_in_speed()
        return question.observation, reward, False, self._questions.is_over, self._info()

    def action_masks(self) -> Bools:
        """Tell which actions are possible, under the name that sb3-contrib looks for."""
        self._check_ready()
        return self._questions.current.mask

    def close(self) -> None:
        if self._stop:
            self._stop()
        self._stop, self._is_ready = None, False

    def _info(self) -> dict[str, Any]:
        question = self._questions.current
        actions = {"action_mask": question.mask, "rules_action": question.rules_action}
        return super()._info() | actions
