"""What the three environments share: their episodes, their engine and their users' speed."""

from typing import Any, TypeVar

import gymnasium

from wakman.arrays import Float32s
from wakman.engines.base import Engine
from wakman.engines.settings import EngineSettings, make_engine
from wakman.engines.speed import Speeds
from wakman.envs.episodes import Episodes
from wakman.errors import WakmanError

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
        if self.reward == SPEED:
            self.speeds = Speeds(self.engine)

    def _gain_in_speed(self) -> float:
        """Return the change in the logarithm of the episode's speed, since the last call."""
        before, self._log_speed = self._log_speed, self.speeds.log_speed_at(self.now)
        return self._log_speed - before

    def _check_ready(self) -> None:
        if not self._is_ready:
            raise WakmanError("no episode has begun, or an error cut a step short; reset first")
