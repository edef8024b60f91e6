"""A learning curve on episodes that training never draws, with no exploration in it."""

import math
from functools import cached_property
from statistics import fmean

import numpy as np

from wakman.engines.sim_engine import SimEngine
from wakman.engines.speed import speed_of
from wakman.envs.episodes import Episode, Episodes
from wakman.experiments.evaluation import evaluate
from wakman.selection.base import Selector
from wakman.selection.control import the_rule

_FIRST_SEED = 20_000
_MOST_EPISODES = 12
_RUNS_AN_EPISODE = 128  # So the curve takes a small part of the time, and a short run has none.


class HeldOutCurve:
    """The curve of a training that simulates about this many `runs`. It needs some `episodes`."""

    def __init__(self, episodes: Episodes | None, runs: float) -> None:
        count = min(int(runs / _RUNS_AN_EPISODE), _MOST_EPISODES)
        self._source, self._seeds = episodes, range(_FIRST_SEED, _FIRST_SEED + count)
        self.points: list[tuple[int, float]] = []
        """The steps of training, and the percent by which the score was then above the rule's."""

    def add(self, steps: int, selector: Selector) -> str:
        """Add a point, and return it in words."""
        if not self._episodes:
            return ""
        lead = 100 * math.expm1(self._log_score(selector) - self._rules)
        self.points.append((steps, round(lead, 3)))
        return f"{lead:+.1f}% on the rule, held out"

    @cached_property
    def _episodes(self) -> list[Episode]:
        source = self._source
        return [source.draw(np.random.default_rng(n), n) for n in self._seeds] if source else []

    @cached_property
    def _rules(self) -> float:
        return self._log_score(the_rule())

    def _log_score(self, selector: Selector) -> float:
        speeds = []
        for _, trace, _, spec in self._episodes:
            evaluate(selector, engine := SimEngine(), trace, spec)
            speeds.append(speed_of(engine))
        return fmean(map(math.log, speeds))
