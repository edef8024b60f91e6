"""Trains a controller by CMA-ES (Hansen, 2016), from the `cmaes` library.

A hold pays off minutes later and for other requests, so a single step says little. Evolution needs
only each episode's score. All the candidates of a generation serve the same episodes, so that the
luck of the traffic cancels, and they come in mirrored pairs.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from wakman.admission.policies.steered import WEIGHTS
from wakman.agents.held_out_curve import HeldOutCurve
from wakman.agents.learner import Update
from wakman.arrays import Floats
from wakman.envs.base import SPEED
from wakman.envs.episodes import Episodes
from wakman.envs.steering import log_speed_under
from wakman.errors import WakmanError, require_extra, require_positive
from wakman.selection.control import LearnedControl, the_rule
from wakman.selection.file import load_checkpoint, load_selector, save_selector
from wakman.selection.learned import Layer, Normalisation

_INPUTS = {
    "queue_length.fast.v1": (0.35, 0.25),
    "running_count.fast.v1": (0.55, 0.2),
    "active_size.fast.v1": (0.15, 0.25),
    "returning_size.fast.v1": (0.3, 0.2),
    "pause_time.fast.v1": (0.0, 0.15),
    "refill_time.fast.v1": (0.0, 0.2),
}
"""What a linear controller reads, each with its usual value and spread."""
_SLOPES = 0.4  # A slope moves less than a constant, since several add up.
_CHECKPOINTS = 8
_AVERAGED = 1 / 3  # The mean wanders with the noise, so the result averages its last part.


@dataclass
class EvolutionSettings:
    """The settings of a learner whose `steps` are simulated runs."""

    env: ClassVar[str] = "ServingControl-v0"

    name: str = ""
    population: int = 32
    episodes: int = 2
    """Each candidate of a generation is judged on this many."""
    sigma: float | None = None
    """The first spread of the candidates: 0.3, or 0.15 around an `init`."""
    minutes: float | None = None
    """Training ends early after this long. The default is 7 on a trace, and else no limit."""

    def __post_init__(self) -> None:
        if self.population < 4 or self.population % 2:
            raise WakmanError(f"agent.population must be even and 4 or more, not {self.population}")
        for name in ("episodes", "sigma", "minutes"):
            if (value := getattr(self, name)) is not None:
                require_positive(f"agent.{name}", value)

    def prepared(self, start: LearnedControl) -> LearnedControl:
        """Give a controller the parts that this learner trains, without changing what it does."""
        return start

    def size(self, start: LearnedControl) -> int:
        return len(start.layers[-1].bias)

    def moved(self, start: LearnedControl, by: Floats) -> LearnedControl:
        *hidden, (weight, bias) = start.layers
        last = Layer(weight, (bias + by[: len(bias)]).astype(np.float32))
        return replace(start, layers=(*hidden, last))


@dataclass
class TunedSettings(EvolutionSettings):
    """Tunes the rule: one constant for each of its settings."""

    name: str = "tuned"
    population: int = 16
    episodes: int = 4


@dataclass
class CmaSettings(EvolutionSettings):
    """Learns each setting as a linear function of the load."""

    name: str = "cma"

    def prepared(self, start: LearnedControl) -> LearnedControl:
        if start.features:
            return start
        (mean, std), bias = np.array(list(_INPUTS.values()), np.float32).T, start.layers[-1].bias
        layer = Layer(np.zeros((len(bias), len(_INPUTS)), np.float32), bias)
        scaling = Normalisation(mean, std, 2.0)
        return replace(start, features=tuple(_INPUTS), normalisation=scaling, layers=(layer,))

    def size(self, start: LearnedControl) -> int:
        return super().size(start) + start.layers[-1].weight.size

    def moved(self, start: LearnedControl, by: Floats) -> LearnedControl:
        *hidden, (weight, bias) = super().moved(start, by).layers
        slopes = weight + _SLOPES * by[len(bias) :].reshape(weight.shape)
        return replace(start, layers=(*hidden, Layer(slopes.astype(np.float32), bias)))


@dataclass
class ScorerSettings(EvolutionSettings):
    """Learns to score single requests, and the constants of the rule that it overrules."""

    env: ClassVar[str] = "Admission-v0"

    name: str = "scorer"

    def prepared(self, start: LearnedControl) -> LearnedControl:
        return replace(start, scorer=np.zeros(len(WEIGHTS))) if start.scorer is None else start

    def size(self, start: LearnedControl) -> int:
        return super().size(start) + len(WEIGHTS)

    def moved(self, start: LearnedControl, by: Floats) -> LearnedControl:
        assert start.scorer is not None
        return replace(super().moved(start, by), scorer=start.scorer + by[-len(WEIGHTS) :])


class Evolution:
    """One training run, with the interface of `Training`.

    Its checkpoint keeps every candidate's score. A resumed run tells those to a new optimiser, and
    so goes on exactly as the first would have.
    """

    counts, updates, rejected, longest_tokens = ("steps", "cache_tokens", SPEED), (), 0, 0

    def __init__(
        self,
        settings: EvolutionSettings,
        episodes: Episodes,
        held_out: HeldOutCurve,
        step_seconds: float,
        steps: int,
        seed: int,
        provenance: Mapping[str, Any],
        workers: int,
    ) -> None:
        require_extra("cmaes", "rl", f"training {settings.name}")
        self._settings, self._episodes, self._held_out = settings, episodes, held_out
        self._seed, self._workers = seed, workers
        self._generations = math.ceil(steps / (settings.population * settings.episodes))
        self._provenance = {**provenance, "learner": settings.name, "seed": seed, "reward": SPEED}
        self._begin(the_rule(step_seconds), settings.sigma or 0.3)

    @property
    def steps_taken(self) -> int:
        return len(self.episodes) * self._settings.population

    def continue_from(self, checkpoint: Path) -> None:
        if not isinstance(earlier := load_selector(checkpoint), LearnedControl):
            raise WakmanError(
                f"{checkpoint} switches policies, so {self._settings.name} cannot use it"
            )
        if (theirs := earlier.step_seconds) != (ours := self._start.step_seconds):
            raise WakmanError(f"{checkpoint} has step_seconds={theirs}, but this run has {ours}")
        self._provenance["continues"] = earlier.provenance
        self._begin(earlier, self._settings.sigma or 0.15)

    def resume(self, checkpoint: Path) -> None:
        earlier, state = load_checkpoint(checkpoint)
        self._provenance = earlier.provenance
        self._held_out.points = list(map(tuple, earlier.provenance["held_out"]))
        for scores, pools in zip(state["scores"], state["pools"].tolist(), strict=True):
            self._tell(self._ask(), scores, pools)

    def run(
        self,
        checkpoint: Path,
        on_episode: Callable[[dict[str, Any]], None] = lambda episode: None,
        on_update: Callable[[Update], None] = lambda update: None,
    ) -> None:
        settings, stage = self._settings, math.ceil(self._generations / _CHECKPOINTS)
        deadline = time.monotonic() + 60 * (settings.minutes or math.inf)
        total = self._generations * settings.population * settings.episodes
        # The simulator releases the GIL, so threads keep the cores busy and share one trace.
        with (
            Parallel(self._workers, prefer="threads") as parallel,
            tqdm(total=total, initial=self.steps_taken, unit="run", mininterval=1) as bar,
        ):
            while not self._provenance.get("has_ended"):
                self._evolve(parallel)
                for episode in self.episodes[-settings.episodes :]:
                    on_episode(episode)
                bar.update(self.steps_taken - bar.n)
                is_on = len(self._means) < self._generations and time.monotonic() < deadline
                self._provenance["has_ended"] = not is_on
                if not (is_on and len(self._means) % stage):
                    bar.set_postfix_str(self._held_out.add(self.steps_taken, self.selector()))
                state = {"scores": np.array(self._scores), "pools": np.array(self._pools)}
                save_selector(self.selector(), checkpoint, state)

    def selector(self) -> LearnedControl:
        means = self._means[-math.ceil(_AVERAGED * len(self._means)) :] or [self._optimiser.mean]
        facts = {"steps": self.steps_taken, "held_out": self._held_out.points}
        found = self._settings.moved(self._start, np.mean(means, 0))
        return replace(found, provenance=self._provenance | facts)

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        return {"held_out": self._held_out.points}

    def _begin(self, start: LearnedControl, sigma: float) -> None:
        from cmaes import CMA

        settings = self._settings
        self._start = settings.prepared(start)
        mean = np.zeros(settings.size(self._start))
        self._optimiser = CMA(mean, sigma, seed=self._seed, population_size=settings.population)
        self._means: list[Floats] = []
        self._scores: list[Floats] = []
        self._pools: list[list[int]] = []
        self.episodes: list[dict[str, Any]] = []

    def _evolve(self, parallel: Parallel) -> None:
        settings, rng = self._settings, np.random.default_rng([self._seed, len(self._means)])
        episodes = [self._episodes.draw(rng, None) for _ in range(settings.episodes)]
        moves = self._ask()
        candidates = [settings.moved(self._start, move) for move in moves]
        found = parallel(delayed(log_speed_under)(c, e) for e in episodes for c in candidates)
        pools = [episode.spec.replica.cache_tokens for episode in episodes]
        self._tell(moves, np.reshape(found, (len(episodes), -1)), pools)

    def _ask(self) -> list[Floats]:
        moves = [self._optimiser.ask() for _ in range(self._settings.population // 2)]
        return [*moves, *(2 * self._optimiser.mean - move for move in moves)]

    def _tell(self, moves: list[Floats], scores: Floats, pools: list[int]) -> None:
        self._optimiser.tell(list(zip(moves, -scores.mean(0), strict=True)))
        self._means.append(self._optimiser.mean.copy())
        self._scores.append(scores)
        self._pools.append(pools)
        for pool, score in zip(pools, np.exp(scores.mean(1)).tolist(), strict=True):
            steps = self.steps_taken + len(moves)
            self.episodes.append({"steps": steps, "cache_tokens": pool, SPEED: round(score, 6)})
