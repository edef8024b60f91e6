"""Trains a learner in stages, with a progress bar and a checkpoint after each."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from tqdm import tqdm

from wakman.agents.curve import Curve, lead_of
from wakman.agents.held_out_curve import HeldOutCurve
from wakman.agents.learner import EXPERIENCE, Env, Learner, LearnerSettings, Stage, Update
from wakman.arrays import Float32s
from wakman.engines.sim_engine import SimEngine
from wakman.envs.base import SPEED
from wakman.envs.paired import Paired
from wakman.envs.policy_switch import SERVICE_REWARDS, PolicySwitchEnv
from wakman.envs.serving_control import ServingControlEnv
from wakman.errors import WakmanError
from wakman.experiments.service import longest_sent
from wakman.selection.file import Tensors, load_checkpoint, save_selector
from wakman.selection.learned import LearnedSelector, Network

EPISODE_COUNTS = (
    *("steps", "cache_tokens", "prompt_tokens", "hit_tokens", "lead_tokens", "lead_on_best_tokens"),
    *("switches", "rejected"),
)
SERVICE_COUNTS = ("turns", "good_turns", "lead_turns", "baseline_turns")
SPEED_COUNTS = ("steps", "cache_tokens", SPEED, "lead_speed")

_SIMULATED_STAGE, _REAL_STAGE = 8192, 256
_RECENT_EPISODES = 100
_EPISODES, _UPDATES, _CURVE = (f"{EXPERIENCE}{name}" for name in ("episodes", "updates", "curve"))

Episode = dict[str, Any]


class Training:
    """One training run. Its checkpoints record `provenance`, the steps and any earlier run."""

    def __init__(
        self,
        settings: LearnerSettings,
        make_env: Callable[[], PolicySwitchEnv | ServingControlEnv],
        steps: int,
        seed: int,
        provenance: Mapping[str, Any],
        checkpoint_steps: int | None = None,
        held_out: HeldOutCurve | None = None,
    ) -> None:
        self._settings, self._env, self._seed = settings, make_env(), seed
        self._steps, self.steps_taken, self.rejected = steps, 0, 0
        self.longest_tokens = 0
        """The longest request that users sent, in batched timing."""
        self._provenance = {**provenance, "learner": settings.name, "seed": seed}
        self._by_turns = self._env.reward in SERVICE_REWARDS
        self._provenance["reward"] = self._env.reward
        self._held_out = held_out or HeldOutCurve(None, 0)
        counts = (*EPISODE_COUNTS, *SERVICE_COUNTS * self._by_turns)
        self.counts = SPEED_COUNTS if self._env.reward == SPEED else counts
        self.episodes: list[Episode] = []
        """The `counts` of each finished episode, with the run's `steps` by then."""
        self.updates: list[Update] = []
        simulated = isinstance(self._env.engine, SimEngine)
        self._stage_steps = checkpoint_steps or (_SIMULATED_STAGE if simulated else _REAL_STAGE)
        others = [make_env() for _ in range(settings.max_envs - 1 if simulated else 0)]
        # A stage begins with new episodes, so it would never reach the end of a longer trace.
        steps_each = min(self._stage_steps, steps) // (1 + len(others))
        for env in (self._env, *others):
            env.episodes.seconds = env.episodes.seconds or max(steps_each - 1, 1) * env.step_seconds
        self._envs = [
            _StepCallback(Paired(env) if self._by_turns else env, partial(self._on_step, index))
            for index, env in enumerate([self._env, *others])
        ]
        self._curve = Curve(steps, len(self._envs), self._by_turns)
        self.learner = self._next_learner()

    def continue_from(self, checkpoint: Path) -> None:
        """Start from what another run has learned, or from an exported selector."""
        earlier, state = self._read(checkpoint)
        if state:
            self.learner.restore(_lasting(state))
        else:
            self.learner.adopt(Network(earlier.normalisation, earlier.layers, earlier.activation))
        self._provenance["continues"] = earlier.provenance

    def resume(self, checkpoint: Path) -> None:
        """Resume this same run from where it stopped."""
        earlier, state = self._read(checkpoint)
        if (reward := earlier.provenance.get("reward", self._env.reward)) != self._env.reward:
            raise WakmanError(f"{checkpoint} was trained for {reward}; add overwrite=true")
        self._held_out.points = list(map(tuple, earlier.provenance.get("held_out", ())))
        self._provenance, self.steps_taken = earlier.provenance, earlier.provenance["steps"]
        self.episodes = [
            self._counted(dict(zip(self.counts, row, strict=True)))
            for row in state[_EPISODES].tolist()
        ]
        if _CURVE in state:  # An older release may have begun the run.
            self._curve.sums[:] = state[_CURVE]
            self.updates = [Update(int(steps), *rest) for steps, *rest in state[_UPDATES].tolist()]
        else:
            self._provenance["earlier_curve"] = earlier.provenance.get("curve", [])
        self.learner = self._next_learner(state)

    def run(
        self,
        checkpoint: Path,
        on_episode: Callable[[Episode], None] = lambda episode: None,
        on_update: Callable[[Update], None] = lambda update: None,
    ) -> None:
        self._on_episode = on_episode
        with ExitStack() as stack:
            for env in self._envs:
                stack.callback(env.close)
            done = min(self.steps_taken, self._steps)
            bar = tqdm(total=self._steps, initial=done, unit="step", mininterval=1)
            self._bar = stack.enter_context(bar)
            while self.steps_taken < self._steps:
                self.learner.learn()
                for env in self._envs:
                    self._note_longest(env)
                for update in self.learner.updates:
                    self.updates.append(update)
                    on_update(update)
                self._held_out.add(self.steps_taken, self.selector())
                counts = [[episode[name] for name in self.counts] for episode in self.episodes]
                state = self.learner.state() | {_EPISODES: np.array(counts, float)}
                state |= {_UPDATES: np.array(self.updates, float), _CURVE: self._curve.sums}
                save_selector(self.selector(), checkpoint, state)
                self.learner = self._next_learner(state)

    def selector(self) -> LearnedSelector:
        facts = {**self._provenance, "steps": self.steps_taken, **self.curves()}
        return self._env.selector_from(self.learner.network(), facts)

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        curve = [*self._provenance.get("earlier_curve", ()), *self._curve.points(self.steps_taken)]
        return {"curve": curve, "held_out": self._held_out.points}

    def _next_learner(self, state: Tensors | None = None) -> Learner:
        # SB3 counts up from a seed, so nearby runs would share episodes unless it is drawn.
        seed = int(np.random.default_rng([self._seed, self.steps_taken]).integers(2**31))
        steps = max(min(self._stage_steps, self._steps - self.steps_taken), 1)
        stage = Stage(self.steps_taken, steps, self._steps, seed)
        learner = self._settings.build(self._envs, stage)
        if state:
            learner.restore(state)
        return learner

    def _read(self, checkpoint: Path) -> tuple[LearnedSelector, Tensors]:
        earlier, state = load_checkpoint(checkpoint)
        mine = self.selector()
        if getattr(earlier, "scorer", None) is not None:
            raise WakmanError(f"{checkpoint} scores single requests, which takes agent=scorer")
        for what, theirs, ours in (
            ("agent", earlier.provenance.get("learner"), self._provenance["learner"]),
            ("arms", [arm.name for arm in earlier.arms], [arm.name for arm in mine.arms]),
            ("step_seconds", earlier.step_seconds, mine.step_seconds),
            ("shadow_tokens", earlier.shadow_tokens, mine.shadow_tokens),
            ("agent.hidden_sizes", _hidden_sizes(earlier), _hidden_sizes(mine)),
        ):
            if theirs != ours:
                raise WakmanError(f"{checkpoint} has {what}={theirs}, but this run has {ours}")
        is_alike = not state or _shapes(state) == _shapes(self.learner.state())
        if earlier.features != mine.features or not is_alike:
            raise WakmanError(f"{checkpoint} has other features or tensors than this learner")
        return earlier, state

    def _on_step(self, index: int, before: Episode, info: Episode, ended: bool) -> None:
        self._curve.add(self.steps_taken, index, before, info)
        self.steps_taken += 1
        self._bar.update(self.steps_taken <= self._steps)
        if info["seconds"] == self._env.step_seconds:
            self.rejected += info.get("rejected", 0)
        if ended:
            self._note_longest(self._envs[index])
            self.episodes.append(self._counted({"steps": self.steps_taken, **info}))
            recent = (lead_of(each, "lead_tokens") for each in self.episodes[-_RECENT_EPISODES:])
            gain = fmean(100 * lead / max(whole, 1) for lead, whole in recent)
            unit = "% on the baseline" if self._by_turns else " points on LRU"
            self._bar.set_postfix_str(f"{gain:+.2f}{unit}", False)
            self._on_episode(self.episodes[-1])

    def _counted(self, found: Episode) -> Episode:
        return {name: round(found[name], 6 if SPEED in name else None) for name in self.counts}

    def _note_longest(self, env: Env) -> None:
        longest = longest_sent(env.get_wrapper_attr("engine"))
        self.longest_tokens = max(self.longest_tokens, longest)


class _StepCallback(gymnasium.Wrapper[Float32s, np.int64, Float32s, np.int64]):
    """Reports each step to a callback, with the `info` before and after it."""

    def __init__(self, env: Env, on_step: Callable[[Episode, Episode, bool], None]) -> None:
        super().__init__(env)
        self._on_step = on_step

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float32s, dict[str, Any]]:
        observation, self._info = super().reset(seed=seed, options=options)
        return observation, self._info

    def step(self, action: np.int64) -> tuple[Float32s, SupportsFloat, bool, bool, dict[str, Any]]:
        outcome = super().step(action)
        before, self._info = self._info, outcome[-1]
        self._on_step(before, self._info, outcome[-2])
        return outcome


def _hidden_sizes(selector: LearnedSelector) -> list[int]:
    return [len(layer.bias) for layer in selector.layers[:-1]]


def _lasting(state: Tensors) -> Tensors:
    return {name: tensor for name, tensor in state.items() if not name.startswith(EXPERIENCE)}


def _shapes(state: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in _lasting(state).items()}
