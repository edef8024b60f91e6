"""Finds the pool of `cache=paper`: the size at which LRU comes nearest to the paper's LRU column.

Run it as `python -m wakman.scripts.research.fit_paper_pool`. Nothing else is fitted to the paper's
results.
"""

from statistics import fmean

from joblib import cpu_count

from wakman.conf.schema import Compare
from wakman.experiments.comparison import Comparison
from wakman.experiments.report.paper import PAPER_HIT_RATES
from wakman.policies import Arm
from wakman.scripts.hydra_bridge.composition import compose_request
from wakman.scripts.hydra_bridge.grammar import Request
from wakman.traffic.scenario import Scenario

SIZES = range(500_000, 600_000, 20_000)
_SEED = 10_000


def main() -> None:
    settings: Compare = compose_request(Request("compare", {"cache": "paper"})).invocation.settings
    scenarios = [Scenario(mix, settings.workload, mix) for mix in PAPER_HIT_RATES]
    for tokens in SIZES:
        comparison = Comparison(
            scenarios,
            [_SEED],
            {"lru": Arm("lru")},
            settings.run_spec().with_replica(cache_tokens=tokens),
        )
        errors = [
            100 * result["hit_rate"] - PAPER_HIT_RATES[result["workload"]].lru
            for result, *_ in comparison.run(comparison.jobs(), cpu_count())
        ]
        print(f"{tokens:,}: mean error {fmean(map(abs, errors)):.2f}, bias {fmean(errors):+.2f}")


if __name__ == "__main__":
    main()
