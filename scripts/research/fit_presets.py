"""Fits the shipped costs to NVIDIA's benchmarks of vLLM on H100s, and prints their errors.

Run it as `python -m wakman.scripts.research.fit_presets TABLE`. docs/results.md says where the
table is from.
"""

from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from wakman.advisor.calibrate.benchmark_tables import read_benchmarks
from wakman.advisor.calibrate.columns import read_fields
from wakman.advisor.calibrate.hold_out import MIN_SETTINGS, BenchmarkSplit
from wakman.advisor.calibrate.replay import Deployment
from wakman.advisor.calibrate.verdict import facts_of, relative_errors
from wakman.arrays import Floats
from wakman.cache.layout import FULL
from wakman.models.roofline import MEASURED, MEASURED_GPU, load_seconds
from wakman.traffic.costs import PRESETS, costs_json
from wakman.traffic.timing import Timing

SOURCE = "silicon_sample.csv of github.com/ai-dynamo/aiconfigurator at 095f58a51 (Apache-2.0)"
_HOLD_OUT = 0.5
_MIXTURES = ("gpt-oss", "minimax")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, default=PRESETS, help="the folder for the presets")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    deployment = Deployment(Timing("batched"), FULL, None)
    presets, models = [], defaultdict(list)
    for name, benchmarks in read_benchmarks(read_fields(options.table, []), None).items():
        if len({each.setting for each in benchmarks}) < 2 * MIN_SETTINGS:
            continue
        calibration = BenchmarkSplit(benchmarks, deployment, _HOLD_OUT).calibrate(
            name.startswith(_MIXTURES)
        )
        costs, facts = calibration.fit.costs, facts_of(calibration)
        if per_loaded := _per_loaded(name):
            costs = costs._replace(per_loaded=per_loaded)
            facts["assumed"] = [*facts["assumed"], "per_loaded"]
        text = costs_json(costs, source=SOURCE, **facts)
        (options.out / f"{name}.json").write_text(text)
        errors = relative_errors(calibration)
        presets.append([f"`{name}`", *_medians([errors])])
        models[name.partition("-h100")[0]].append(errors)
    pooled = [[model, *_medians(errors)] for model, errors in models.items()]
    for title, rows in {"Preset": presets, "Model": pooled}.items():
        print(tabulate(rows, [title, "Rows held out", "Time per token", "TTFT"], "github"), "\n")


def _per_loaded(name: str) -> float:
    """No benchmark has a CPU tier, so this comes from the model's sizes, if we know them."""
    start, _, degrees = name.rpartition("-tp")
    if start not in MEASURED:
        return 0.0
    return load_seconds(MEASURED[start], MEASURED_GPU, int(degrees.partition("-")[0]))


def _medians(errors: list[dict[str, Floats]]) -> list[str]:
    tpot, ttft = (np.concatenate([each[name] for each in errors]) for name in ("tpot", "ttft"))
    return [str(len(tpot)), f"{np.median(tpot):.1%}", f"{np.median(ttft):.1%}"]


if __name__ == "__main__":
    main()
