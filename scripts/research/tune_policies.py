"""Finds the best parameters of each known policy, on the traffic that the learners train on.

Run it as `python -m wakman.scripts.research.tune_policies [POLICY ...]`. It prints each one's gain
on LRU.
"""

import sys
from itertools import product
from typing import Any

from tabulate import tabulate

from wakman.policies import Arm
from wakman.scripts.research.tuning import mean_hit_rates

GRIDS: dict[str, dict[str, list[Any]]] = {
    "lru": {},
    "arc": {},
    "sieve": {},
    "s3fifo_drain": {},
    "s3fifo": {"small_share": [0.03, 0.1, 0.2, 0.35, 0.5, 0.7]},
    "lfu": {"ageing": [True, False]},
    "lirs": {"hir_share": [0.01, 0.05, 0.1, 0.2, 0.35, 0.5]},
    "slru": {"protected_share": [0.2, 0.35, 0.5, 0.65, 0.8]},
    "lhd": {"decay": [0.9, 0.98], "explorer_share": [0.0001, 0.003, 0.01, 0.05]},
    "workload_aware": {"life": [0.5, 5, 60, 600], "memory": [1, 8]},
    "tlru": {"threshold": [500, 1000, 2000, 4000, 8000]},
    "cost_idle": {"crossover": [1000, 5000, 50_000, 500_000]},
}


def main(names: list[str]) -> None:
    arms = [
        Arm(name, dict(zip(grid, values, strict=True)))
        for name, grid in GRIDS.items()
        if name in ("lru", *(names or GRIDS))
        for values in product(*grid.values())
    ]
    rates = mean_hit_rates({arm.name: arm for arm in arms})
    rows = [[name, rate - rates["lru"]] for name, rate in rates.items()]
    print(tabulate(rows, ["policy", "gain on lru"], floatfmt="+.2f"))


if __name__ == "__main__":
    main(sys.argv[1:])
