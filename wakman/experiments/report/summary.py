"""The statistics of a comparison. Hit rates are in percent, and their differences in points."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from wakman.arrays import Floats
from wakman.display.rows import Row
from wakman.display.table import Estimate
from wakman.errors import WakmanError
from wakman.experiments.report.intervals import half_width

BOUNDS = ("belady", "infinite")


class Summary:
    """The hit rates of every agent on the same workloads and seeds, so differences are paired.

    Regret is how far an agent falls short of the fixed arm whose mean over the seeds is best on the
    same workload. Regret is negative where the agent does better than every arm.
    """

    measure = "hit rate"
    """The name of the measure that ranks the agents."""

    def __init__(self, results: Sequence[Row], arms: Sequence[Row]) -> None:
        self._cells: dict[tuple[str, str, int], dict[Any, Row]] = defaultdict(dict)
        for row in [*arms, *results]:
            self._cells[row["agent"], row["workload"], row["seed"]][row.get("trained")] = row
        self.agents, self.arms = _distinct(results, "agent"), _distinct(arms, "agent")
        self._bounds = {*BOUNDS, *(row["agent"] for row in results if row.get("is_oracle"))}
        self._choose_traffic(_distinct(results, "workload"), _distinct(results, "seed"))
        self.rates = {name: self.grid(name, "hit_rate") for name in [*self.agents, *self.arms]}
        """Each agent's hit rates by workload and seed, averaged over any training seeds."""
        self.reference = "lru" if "lru" in self.rates else self.arms[0]
        self.ranked = sorted(self.agents, key=lambda agent: -self.rates[agent].mean())
        # A trace ignores its seed, and copies of one result are no evidence.
        self.has_intervals = any(np.ptp(rates, axis=1).any() for rates in self.rates.values())

    def estimate(self, values: Floats, less: Floats | None = None) -> Estimate:
        """Estimate the mean of some `runs`, or of their lead on others.

        Each seed of the traffic, averaged over the workloads, is one trial, and so is each of a
        learner's training seeds. The margins from those sources add in quadrature.
        """
        less = np.zeros_like(values) if less is None else less
        by_seed = values.mean((0, 1)) - less.mean((0, 1))
        if not self.has_intervals:
            return Estimate(by_seed.mean(), math.nan)
        trained = [] if np.array_equal(values, less) else [values, less]
        margins = [half_width(each.mean((1, 2))) for each in trained if len(each) > 1]
        return Estimate(by_seed.mean(), math.hypot(half_width(by_seed), *margins))

    def gain(self, agent: str, over: str | None = None) -> Estimate:
        return self.estimate(*(self.runs(n, "hit_rate") for n in (agent, over or self.reference)))

    def advantage(self, agent: str, rival: str) -> Estimate:
        """Estimate the agent's lead by the `measure`."""
        return self.gain(agent, rival)

    def standing(self, agent: str, rival: str) -> str:
        """Say how the agent stands to a rival by the `measure`."""
        return self._worded(self.advantage(agent, rival), "points", rival)

    def regret(self, agent: str, marks: Sequence[str] = ()) -> Estimate:
        return self.estimate(self._best_rates(marks)[None], self.runs(agent, "hit_rate"))

    def regrets(self, agent: str, marks: Sequence[str] = ()) -> Floats:
        """Return the agent's regret by workload and seed, against `marks` or else the arms."""
        return self._best_rates(marks) - self.rates[agent]

    def mean(self, agent: str, column: str) -> float:
        """Return the mean of one of the agent's columns, or NaN if it was not measured."""
        return float(self.grid(agent, column).mean())

    def by_training_seed(self, agent: str) -> list[float]:
        """Return the mean hit rate of each of a learner's runs."""
        return list(self.runs(agent, "hit_rate").mean((1, 2)))

    @property
    def contenders(self) -> list[str]:
        """Return the agents, best first, without the bounds, which cannot be deployed."""
        return [agent for agent in self.ranked if agent not in self._bounds] or self.ranked

    @property
    def has_prefill(self) -> bool:
        """Tell whether any agent has its modelled prefill, which older releases did not store."""
        return not all(math.isnan(self.mean(name, "prefill_seconds_saved")) for name in self.agents)

    def answer(self) -> str:
        best = self.contenders[0]
        opening = self._opening("has the highest hit rate,", "has a hit rate of")
        sentence = f"{opening} {self.rates[best].mean():.1f}%"
        leads = " and ".join(self.standing(best, each) for each in self._rivals(self.reference))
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
        if self.has_intervals and any(len(self.by_training_seed(a)) > 1 for a in self.agents):
            notes.append("A learner's interval includes the variation over its training seeds.")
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

    def _opening(self, as_winner: str, otherwise: str) -> str:
        """Begin the answer. The first agent is called best only if each of its leads is clear."""
        count, (best, *others) = len(self.workloads), self.contenders
        where = f"On {self.workloads[0]}" if count == 1 else f"Over {count} workloads"
        if not others:
            return f"{where}, {best} {otherwise}"
        if not self.has_intervals:
            return (
                f"{where}, a single run cannot show which agent is best. In it, {best} {otherwise}"
            )
        if self._level_with_first():
            return f"{where}, no agent is clearly best. The first, {best}, {otherwise}"
        return f"{where}, {best} {as_winner}"

    def _level_with_first(self) -> list[str]:
        best, *others = self.contenders
        return [each for each in others if not self.advantage(best, each).is_clear_gain]

    def _rivals(self, mark: str) -> list[str]:
        """Return the agents that the answer compares the first with: `mark`, and the runner-up."""
        best, *others = self.contenders
        nearest = (self._level_with_first() or others)[:1]
        return [name for name in dict.fromkeys([mark, *nearest]) if name != best]

    @staticmethod
    def _worded(lead: Estimate, unit: str, rival: str, digits: int = 2) -> str:
        if abs(lead.mean) <= lead.margin or round(lead.mean, digits) == 0:
            return f"not clearly apart from {rival} ({lead:+.{digits}})"
        size = f"{Estimate(abs(lead.mean), lead.margin):.{digits}} {unit}".strip()
        return f"{size} {'above' if lead.mean > 0 else 'below'} {rival}"

    def _best_rates(self, marks: Sequence[str]) -> Floats:
        rates = np.array([self.rates[mark] for mark in marks or self.arms])
        return rates[rates.mean(2).argmax(0), np.arange(len(self.workloads))]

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

    def runs(self, agent: str, column: str) -> Floats:
        """Return a `grid` for each of a learner's training seeds, and one for any other agent.

        Where a training seed was not judged on some traffic, it has the mean of the others.
        """
        cells = [self._cells[agent, name, seed] for name in self.workloads for seed in self.seeds]
        means = self.grid(agent, column)
        found = [
            [
                _value(cell[trained], column) if trained in cell else mean
                for cell, mean in zip(cells, means.flat, strict=True)
            ]
            for trained in dict.fromkeys(trained for cell in cells for trained in cell)
        ]
        return np.array(found, float).reshape(-1, *means.shape)


def _value(row: Row, column: str) -> float:
    if column == "hit_rate":
        return 100 * row["hit_tokens"] / row["prompt_tokens"]
    if column == "cpu_hit_rate":
        has_tier = row.get("cpu_tokens")
        return 100 * row["cpu_hit_tokens"] / row["prompt_tokens"] if has_tier else math.nan
    return math.nan if row.get(column) is None else row[column]


def _distinct(rows: Sequence[Row], column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows))
