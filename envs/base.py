"""What the three environments share: their episodes, their engine and their users' speed."""

import math
from typing import Any, TypeVar

import gymnasium
import numpy as np

from wakman.arrays import Float32s
from wakman.engines.base import Engine
from wakman.engines.first_run import start_compiling
from wakman.engines.settings import EngineSettings, make_engine
from wakman.engines.sim_engine import SimEngine
from wakman.engines.speed import Speeds
from wakman.envs.episodes import Episodes
from wakman.errors import WakmanError, unknown

SPEED = "speed"

Action = TypeVar("Action")
Transition = tuple[Float32s, float, bool, bool, dict[str, Any]]


class ServingEnv(gymnasium.Env[Float32s, Action]):
    """An environment whose episodes are runs of an engine."""

    reward = SPEED
    feature_names: tuple[str, ...]
    step_seconds: float
    now: float
    """The seconds of the episode that have passed."""
    speeds: Speeds
    """In batched timing, the speeds of the current episode."""

    def __init__(self, episodes: Episodes, engine: Engine | EngineSettings | str) -> None:
        self.episodes, self.run_spec, self.traffic = episodes, episodes.spec, episodes.traffic
        self.engine = engine if isinstance(engine, Engine) else make_engine(engine)
        self.engine.check(episodes.spec)
        self._is_ready = False

    @property
    def scenarios(self) -> list[str]:
        """The names that `reset` takes. `serving-random` also takes `random-N` for any other N."""
        return self.episodes.names()

    def start(self, engine: Engine) -> None:
        """Put any engine at the start of the current episode, as for a rival's run of it."""
        engine.reset(self.episode.trace, self.episode.spec.with_replica(has_gate=True))

    def close(self) -> None:
        self.engine.close()

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> None:
        super().reset(seed=seed)
        self._is_ready, self.now, self._log_speed = False, 0.0, 0.0
        self.episode = self.episodes.draw(self.np_random, seed, options)
        self.start(self.engine)
        if isinstance(self.engine, SimEngine):
            start_compiling(self.engine.config.timing.name)
        if self.reward == SPEED:
            self.speeds = Speeds(self.engine)

    def _gain_in_speed(self) -> float:
        """Return the change in the logarithm of the episode's speed, since the last call."""
        before, self._log_speed = self._log_speed, self.speeds.log_speed_at(self.now)
        return self._log_speed - before

    def _info(self) -> dict[str, Any]:
        info = {
            "seconds": self.now,
            "cache_tokens": self.engine.config.cache_tokens,
            "scenario": self.episode.scenario,
        }
        return info | {SPEED: math.exp(self._log_speed)} if self.reward == SPEED else info

    def _index_in(self, action: Any, count: int) -> int:
        """Return an action of a discrete space that has this many."""
        is_plain = type(action) in (int, np.int64) and 0 <= action < count
        if not (is_plain or self.action_space.contains(action)):  # The space's test is slow.
            raise unknown("action", action, map(str, range(count)))
        return int(action)

    def _check_ready(self) -> None:
        if not self._is_ready:
            raise WakmanError("no episode has begun, or an error cut a step short; reset first")
