"""The statistics of a comparison. Hit rates are in percent, and their differences in points."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import Floats
from wakman.errors import WakmanError
from wakman.report.intervals import half_width
from wakman.runs.tables import Row

BOUNDS = ("belady", "infinite")


class Estimate(NamedTuple):
    mean: float
    margin: float
    """The margin is half the width of the 95% interval, or NaN."""

    def __format__(self, style: str) -> str:
        """`style` is a sign, a number of decimals other than 2, or both, as in `+.3`."""
        sign, _, digits = style.partition(".")
        margin = "" if math.isnan(self.margin) else f" ± {self.margin:.{digits or 2}f}"
        return f"{self.mean:{sign}z.{digits or 2}f}{margin}"


class Summary:
    """A summary has every agent on the same workloads and seeds, so all differences are paired.

    Regret is how far an agent falls short of the fixed arm whose mean over the seeds is best on
    the same workload. It is negative where the agent does better than every arm.
    """

    def __init__(self, results: Sequence[Row], arms: Sequence[Row]) -> None:
        self._cells: dict[tuple[str, str, int], dict[Any, Row]] = defaultdict(dict)
        for row in [*arms, *results]:
            self._cells[row["agent"], row["workload"], row["seed"]][row.get("trained")] = row
        self.agents, self.arms = _distinct(results, "agent"), _distinct(arms, "agent")
        self._bounds = {*BOUNDS, *(row["agent"] for row in results if row.get("is_oracle"))}
        self._choose_traffic(_distinct(results, "workload"), _distinct(results, "seed"))
        self.rates = {name: self.grid(name, "hit_rate") for name in [*self.agents, *self.arms]}
        """Each agent has rates by workload and seed. A learner's are means over training seeds."""
        self.reference = "lru" if "lru" in self.rates else self.arms[0]
        self.ranked = sorted(self.agents, key=lambda agent: -self.rates[agent].mean())
        # A trace ignores its seed, and copies of one result are no evidence.
        self.has_intervals = any(np.ptp(rates, axis=1).any() for rates in self.rates.values())

    def estimate(self, differences: Floats) -> Estimate:
        """Estimate the mean difference. Each seed, averaged over the workloads, is one trial."""
        by_seed = differences.mean(0)
        return Estimate(by_seed.mean(), half_width(by_seed) if self.has_intervals else math.nan)

    def gain(self, agent: str, over: str | None = None) -> Estimate:
        return self.estimate(self.rates[agent] - self.rates[over or self.reference])

    def regrets(self, agent: str, marks: Sequence[str] = ()) -> Floats:
        """Return the agent's regret by workload and seed, against `marks` or else the arms."""
        rates = np.array([self.rates[mark] for mark in marks or self.arms])
        return rates[rates.mean(2).argmax(0), np.arange(len(self.workloads))] - self.rates[agent]

    def mean(self, agent: str, column: str) -> float:
        """Return the mean of one of the agent's columns, or NaN if it was not measured."""
        return float(self.grid(agent, column).mean())

    def by_training_seed(self, agent: str) -> list[float]:
        """Return the mean hit rate of each of a learner's runs."""
        rates = defaultdict(list)
        for workload in self.workloads:
            for seed in self.seeds:
                for trained, row in self._cells[agent, workload, seed].items():
                    rates[trained].append(_value(row, "hit_rate"))
        return [float(np.mean(values)) for values in rates.values()]

    @property
    def contenders(self) -> list[str]:
        """Return the agents, best first, without the bounds, which cannot be deployed."""
        return [agent for agent in self.ranked if agent not in self._bounds] or self.ranked

    @property
    def has_prefill(self) -> bool:
        """Tell whether any agent has its modelled prefill, which older releases did not store."""
        return not all(math.isnan(self.mean(name, "prefill_seconds_saved")) for name in self.agents)

    def answer(self) -> str:
        best, *others = self.contenders
        verb = "has the highest hit rate," if others else "has a hit rate of"
        sentence = f"{self._where()}, {best} {verb} {self.rates[best].mean():.1f}%"
        rivals = [name for name in dict.fromkeys([self.reference, *others[:1]]) if name != best]
        leads = " and ".join(self._lead(self.gain(best, each), "points", each) for each in rivals)
        return f"{sentence}: it is {leads}." if leads else f"{sentence}."

    def notes(self) -> list[str]:
        return [*self.definitions(), *self.caveats()]

    def definitions(self) -> list[str]:
        has_tier = not np.isnan(self.grid(self.agents[0], "cpu_hit_rate")).all()
        return [
            "A hit rate is cached tokens in percent of prompt tokens."
            + " It leaves out those in the CPU tier." * has_tier,
            f"Regret is in points behind the best fixed arm ({', '.join(self.arms)}) "
            "on each workload; below 0 is ahead.",
        ]

    def caveats(self) -> list[str]:
        notes = [
            f"Figures are means over {len(self.seeds)} seeds, and ± is a paired 95% t interval."
            if self.has_intervals
            else "With one seed, or a fixed trace, there is no interval.",
        ]
        cells = len(self.workloads) * len(self.seeds)
        if rejected := round(cells * self.mean(self.arms[0], "rejected")):
            requests = round(cells * self.mean(self.arms[0], "requests"))
            notes.append(
                f"{rejected:,} of {requests:,} requests were too large for the pool or "
                "the model. They were not served, and their prompts count as misses."
            )
        if self._left_out:
            notes.append(
                f"Left out, since not every agent ran on them: {', '.join(self._left_out)}."
            )
        return notes

    def _where(self) -> str:
        count = len(self.workloads)
        return f"On {self.workloads[0]}" if count == 1 else f"Over {count} workloads"

    @staticmethod
    def _lead(lead: Estimate, unit: str, rival: str) -> str:
        if abs(lead.mean) <= lead.margin or round(lead.mean, 2) == 0:
            return f"not clearly apart from {rival} ({lead:+})"
        size = Estimate(abs(lead.mean), lead.margin)
        return f"{size} {unit} {'above' if lead.mean > 0 else 'below'} {rival}"

    def _choose_traffic(self, workloads: list[str], seeds: list[int]) -> None:
        def complete(workload: str, seed: int) -> bool:
            return all((name, workload, seed) in self._cells for name in self.agents + self.arms)

        self.workloads = [name for name in workloads if any(complete(name, s) for s in seeds)]
        self.seeds = [seed for seed in seeds if all(complete(w, seed) for w in self.workloads)]
        if not (self.workloads and self.seeds):
            raise WakmanError("no workload and seed has every agent; report on these runs apart")
        self._left_out = [name for name in workloads if name not in self.workloads]
        self._left_out += [f"seed {seed}" for seed in seeds if seed not in self.seeds]

    def grid(self, agent: str, column: str) -> Floats:
        """Return a column by workload and seed, with NaN where it was not measured."""

        def cell(workload: str, seed: int) -> float:
            values = [_value(row, column) for row in self._cells[agent, workload, seed].values()]
            return sum(values) / len(values)

        return np.array([[cell(name, seed) for seed in self.seeds] for name in self.workloads])


def _value(row: Row, column: str) -> float:
    if column == "hit_rate":
        return 100 * row["hit_tokens"] / row["prompt_tokens"]
    if column == "cpu_hit_rate":
        has_tier = row.get("cpu_tokens")
        return 100 * row["cpu_hit_tokens"] / row["prompt_tokens"] if has_tier else math.nan
    return math.nan if row.get(column) is None else row[column]


def _distinct(rows: Sequence[Row], column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows))
