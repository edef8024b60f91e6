"""Finds the defaults of `dither` and `threshold` for `arms=serving`, on the learners' traffic.

Run it as `python -m wakman.scripts.research.tune_rules`. It prints the candidates, best first.
"""

from collections.abc import Mapping
from itertools import combinations, permutations, product

import numpy as np
from joblib import Parallel, delayed
from tabulate import tabulate

from wakman.arrays import Floats
from wakman.envs import PolicySwitchEnv
from wakman.scripts.research.tuning import ServingTuning
from wakman.selection.rules import Dither, Threshold
from wakman.traffic.scenario import Scenario

_DRAWS, _FINALISTS, _DITHERED_ARMS = 80, 8, 3
_SHARES = (0.25, 0.5, 0.75)


def thresholds(tuning: ServingTuning) -> dict[str, Threshold]:
    """Return the best cut of each of the most promising features.

    The promise is judged as if a scenario stayed on the arm that its mean feature calls for.
    """
    scores, names = tuning.arm_scores, _env(tuning.scenarios[0]).feature_names
    best_arm = int(scores.mean(1).argmax())
    means = Parallel(-1)(delayed(_mean_features)(each, best_arm) for each in tuning.scenarios)
    found = []
    for name, values in zip(names, np.transpose(means), strict=True):
        cuts = np.percentile(values, range(5, 100, 5)).round(2).tolist()
        candidates = (
            (float(np.where(values > cut, scores[above], scores[below]).mean()), cut, below, above)
            for cut, (below, above) in product(cuts, permutations(range(len(scores)), 2))
        )
        found.append((*max(candidates), name))
    chosen: dict[str, Threshold] = {}
    for _, cut, below, above, name in sorted(found, reverse=True)[:_FINALISTS]:
        pair = tuning.arms[below], tuning.arms[above]
        label = f"{pair[1].name} if {name} > {cut:g}, else {pair[0].name}"
        chosen[label] = Threshold(tuning.arms, pair, name, cut)
    return chosen


def dithers(tuning: ServingTuning) -> dict[str, Dither]:
    best = np.sort(np.argsort(-tuning.arm_scores.mean(1))[:_DITHERED_ARMS])
    pairs = combinations([tuning.arms[index] for index in best], 2)
    return {
        f"{pair[0].name}, with {share:g} of {pair[1].name}": Dither(tuning.arms, pair, share)
        for pair, share in product(pairs, _SHARES)
    }


def _env(scenario: Scenario) -> PolicySwitchEnv:
    return PolicySwitchEnv(scenario, "serving", timing="batched")


def _mean_features(scenario: Scenario, arm: int) -> Floats:
    env, seen = _env(scenario), []
    env.reset(seed=0)
    while not env.engine.done:
        seen.append(env.step(arm)[0])
    return np.mean(seen, axis=0)


def _show(found: Mapping[str, float]) -> None:
    rows = sorted(found.items(), key=lambda row: -row[1])
    print(tabulate(rows, ["candidate", "score"], floatfmt=".3f"), end="\n\n", flush=True)


def main() -> None:
    tuning = ServingTuning(_DRAWS)
    _show(tuning.mean_scores(thresholds(tuning)))
    _show(tuning.mean_scores(dithers(tuning)))


if __name__ == "__main__":
    main()
