"""Prints how often the inferred kinds of traffic are the generator's, on the paper's 20 mixes.

usage: python -m wakman.scripts.research.check_kinds
"""

import numpy as np

from wakman.traffic import Workload
from wakman.traffic.generating.generator import generate_with_kinds
from wakman.traffic.kinds import infer_kinds

_SEEDS = range(5)


def main() -> None:
    workload, everything = Workload(), []
    for mix in workload.mixes:
        generated = (generate_with_kinds(workload, seed, mix) for seed in _SEEDS)
        matches = np.concatenate([infer_kinds(trace).kinds == kinds for trace, kinds in generated])
        everything.append(matches)
        print(f"{mix:>9} {matches.mean():.1%}")
    print(f"{'all':>9} {np.concatenate(everything).mean():.1%}")


if __name__ == "__main__":
    main()
