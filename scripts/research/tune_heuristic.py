"""Finds the window and margin of `wakman_tuned`, on the traffic that the learners train on.

Run it as `python -m wakman.scripts.research.tune_heuristic`. It prints each pair's mean hit rate
over the paper's arms, or with the argument `serving` its mean score over those arms.
"""

import sys
from itertools import product

from tabulate import tabulate

from wakman.scripts.research.tuning import ServingTuning, mean_hit_rates
from wakman.selection import Heuristic

GRIDS = {
    "paper": ((120, 180, 300, 450, 900), (0, 0.005, 0.01, 0.02)),
    "serving": ((150, 300, 600), (0.01, 0.05)),
}
_DRAWS = 32


def main(arms: str = "paper") -> None:
    windows, margins = GRIDS[arms]
    grid = {
        f"{window} {margin}": Heuristic(arms, window, margin)
        for window, margin in product(windows, margins)
    }
    found = mean_hit_rates(grid) if arms == "paper" else ServingTuning(_DRAWS).mean_scores(grid)
    rows = [[f"{window} s", *(found[f"{window} {each}"] for each in margins)] for window in windows]
    print(tabulate(rows, ["window \\ margin", *map(str, margins)], floatfmt=".3f"))


if __name__ == "__main__":
    main(*sys.argv[1:])
