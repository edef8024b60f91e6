"""Tunes `reserve` and each of its rivals, by one evolution strategy with the same number of runs.

Run it as `python -m wakman.scripts.research.tune_admission`. All have the bound of `max_hold=auto`,
and so about the same tail. A rival is tuned for each engine's costs, and `reserve` once for both.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, product

import numpy as np
from joblib import Parallel, delayed

from wakman.errors import WakmanError
from wakman.names import with_parameters
from wakman.scripts.research.sessions import FITTED, TUNING, Contender, Setting, serve

Space = Mapping[str, tuple[float, float]]
"""Each parameter's first value, and the spread of its logarithm."""

SPACES: dict[str, Space] = {
    "return_time+reserve": {
        "seconds": (100, 0.4),
        "fill": (0.85, 0.06),
        "idle": (0.33, 0.3),
        "warm": (0.84, 0.06),
        "share": (0.36, 0.2),
    },
    "lru+cap": {"limit": (9, 0.15), "seconds": (70, 0.5)},
    "lru+aimd": {
        "decrease": (0.5, 0.2),
        "low": (0.2, 0.3),
        "high": (0.5, 0.2),
        "hit_rate": (0.5, 0.3),
        "period": (30, 0.6),
        "seconds": (70, 0.5),
    },
    "lru+thunder_agent": {"usage": (0.9, 0.12), "seconds": (30, 0.5)},
    "lru+cached_first": {"window": (32, 0.8), "usage": (0.5, 0.4), "threshold": (512, 0.8)},
}
_GENERATIONS, _PAIRS = 20, 12
_USERS, _FIRST_SEED = (16, 24, 48, 96), 10_000
_WHOLE = ("window", "threshold")


def contender_of(arm: str, values: Mapping[str, float]) -> Contender:
    rounded = {
        name: round(x) if name in _WHOLE else float(f"{x:.3g}") for name, x in values.items()
    }
    threshold = int(rounded.pop("threshold", 0))
    return Contender(with_parameters(arm, rounded), threshold=threshold)


def fitness(setting: Setting, contender: Contender, seed: int) -> float:
    try:
        row = serve(setting, contender, seed)
    except WakmanError:  # A parameter is out of its range.
        return -1e3
    return math.log(row["turns"]) + math.log(row["good_turns"] + 30)


def tune(arm: str, costs: Sequence[str]) -> Contender:
    """Follow the gradient that pairs of opposite trials show, with ever shorter steps."""
    rng, (first, spread) = np.random.default_rng(0), np.transpose(list(SPACES[arm].values()))
    settings = cycle(Setting(*each, trace=TUNING) for each in product(_USERS, costs))
    centre = np.log(first)

    def at(point: np.ndarray) -> Contender:
        return contender_of(arm, dict(zip(SPACES[arm], np.exp(point).tolist(), strict=True)))

    for generation in range(_GENERATIONS):
        noise, leads = rng.standard_normal((_PAIRS, len(centre))), []
        for step, setting in zip(spread * noise, settings, strict=False):
            seed = _FIRST_SEED + int(rng.integers(16))
            up, down = (fitness(setting, at(centre + sign * step), seed) for sign in (1, -1))
            leads.append(math.tanh((up - down) / 0.2))
        centre += 1.5 * (1.1 - generation / _GENERATIONS) * spread * (leads @ noise) / _PAIRS
    return at(centre)


def main() -> None:
    ours, *rivals = SPACES
    both = ("reference", FITTED)
    jobs = [(ours, both), *((arm, (costs,)) for arm, costs in product(rivals, both))]
    found = Parallel(-1, return_as="generator")(delayed(tune)(*job) for job in jobs)
    for (_, costs), contender in zip(jobs, found, strict=True):
        print(" and ".join(costs), contender, flush=True)


if __name__ == "__main__":
    main()
