"""Hit rates and regrets, in percentage points."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from tabulate import tabulate

from wakman.report.results import Result


class Summary:
    """Regret is how far an agent's mean over the seeds falls short of the best fixed arm's on the
    same workload. It is negative where the agent does better than every arm."""

    def __init__(self, results: Sequence[Result], agents: Sequence[str], arms: Sequence[str]):
        """`results` covers `agents`, which are shown, and `arms`, which set the mark."""
        runs = defaultdict(list)
        for result in results:
            runs[result.workload, result.agent].append(result)
        self.agents, self.arms = list(agents), list(arms)
        self.workloads = list(dict.fromkeys(result.workload for result in results))
        self.seeds = list(dict.fromkeys(result.seed for result in results))

        def means(names: Sequence[str], measure: str) -> np.ndarray:
            return np.array(
                [
                    [fmean(getattr(run, measure) for run in runs[workload, name]) for name in names]
                    for workload in self.workloads
                ]
            )

        self.hit_rates = 100 * means(agents, "hit_rate")
        """By workload, then agent."""
        self.regrets = 100 * means(arms, "hit_rate").max(1, keepdims=True) - self.hit_rates
        self.switches = means(agents, "switches").mean(0)
        timed = all(result.ttft_mean is not None for result in results)
        self.first_token_ms = 1000 * means(agents, "ttft_mean").mean(0) if timed else None
        fixed = [result for result in results if result.agent == arms[0]]
        self.requests = sum(result.requests for result in fixed)
        self.rejected = sum(result.rejected for result in fixed)

    def workload_rows(self) -> list[list[str]]:
        return [
            [workload, *(f"{rate:.2f}" for rate in rates)]
            for workload, rates in zip(self.workloads, self.hit_rates, strict=True)
        ]

    def total_rows(self) -> list[list[str]]:
        totals = {
            "mean": self.hit_rates.mean(0),
            "mean regret": self.regrets.mean(0),
            "worst regret": self.regrets.max(0),
            "switches a run": self.switches,
        }
        if self.first_token_ms is not None:
            totals["first token, ms"] = self.first_token_ms
        return [[name, *(f"{value:z.2f}" for value in row)] for name, row in totals.items()]

    def notes(self) -> list[str]:
        seeds = f", as means over {len(self.seeds)} seeds" if len(self.seeds) > 1 else ""
        notes = [
            f"Hit rates are cached tokens in percent of prompt tokens{seeds}.",
            f"Regret is in points behind the best fixed arm ({', '.join(self.arms)}) "
            "on each workload; below 0 is ahead.",
        ]
        if self.rejected:
            notes.append(
                f"{self.rejected:,} of {self.requests:,} requests were too large for the pool or "
                "the model. They were not served, and their prompts count as misses."
            )
        return notes

    def text(self) -> str:
        table = tabulate(
            [*self.workload_rows(), [""], *self.total_rows()],
            headers=["workload", *self.agents],
            colalign=["left", *["right"] * len(self.agents)],
            disable_numparse=True,
        )
        return "\n".join([table, "", *self.notes()])
