"""Goodput, throughput and latency of runs in batched timing, with paired intervals."""

import math
from collections.abc import Sequence

import numpy as np

from wakman.arrays import Floats
from wakman.display.rows import Row
from wakman.display.table import Estimate
from wakman.experiments.report.summary import Summary

MEASURES = (
    *("goodput", "turns_per_minute", "output_tokens_per_second", "ttft_mean", "ttft_p50"),
    *("ttft_p90", "ttft_p99", "ttft_max", "tpot_mean", "queue_mean", "fewest_turns", "overloaded"),
)
ALL = slice(None)


def batched_rows(rows: Sequence[Row]) -> list[Row]:
    """Return a study's rows of batched timing with their rates, each traffic's by rising load."""
    found = [row | _rates(row) | {"workload": _with_load(row)} for row in rows if "turns" in row]
    places = {name: at for at, name in enumerate(dict.fromkeys(row["traffic"] for row in found))}
    return sorted(found, key=lambda row: (places[row["traffic"]], load_of(row)))


def load_of(row: Row) -> tuple[str, float]:
    """Return the key that set a row's load, and its value."""
    users = row.get("load_users")
    return ("load.users", users) if users else ("load.scale", row["load_scale"])


class ServiceSummary(Summary):
    """A summary of `batched_rows` that ranks by goodput, then by turns, and then by TTFT p99.

    With `by_score` the score comes first, so that each workload counts alike. The score here is for
    runs that have no speeds, and `SpeedSummary` has the one for those that do.
    """

    def __init__(self, results: Sequence[Row], arms: Sequence[Row], by_score: bool = False) -> None:
        super().__init__(results, arms)
        rows = {row["workload"]: row for row in results}
        self.settings = [rows[workload] for workload in self.workloads]
        """One row of each workload, which gives its traffic, load and SLO."""
        goodputs = np.array([self.grid(arm, "goodput") for arm in self.arms or self.agents])
        self._best = goodputs[goodputs.mean(2).argmax(0), np.arange(len(self.workloads))]
        """The goodputs of each workload's best arm, by workload and seed."""
        self.has_scores = self._can_score()
        self.by_score = by_score and self.has_scores
        self.ranked = sorted(self.agents, key=self._rank)
        self._has_goodput = any(self.overall(agent, "goodput") for agent in self.contenders)
        self.measure = "score" if self.by_score else "goodput" if self._has_goodput else "turns"
        self.has_intervals = any(
            np.ptp(self.grid(agent, column), axis=1).any()
            for agent in self.rates
            for column in ("good_turns", "turns", "ttft_p50")
        )

    def overall(self, agent: str, measure: str, among: slice | list[int] = ALL) -> float:
        """Return a measure over the seeds and `among` the workloads, or NaN if none has it."""
        values = self.grid(agent, measure)[among]
        if not len(values := values[~np.isnan(values)]):
            return math.nan
        return int(values.min()) if measure == "fewest_turns" else float(values.mean())

    def lead(
        self, agent: str, rival: str, measure: str, among: slice | list[int] = ALL
    ) -> Estimate:
        return self.estimate(*(self.runs(name, measure)[:, among] for name in (agent, rival)))

    def score(self, agent: str) -> float:
        return float(self.scores(agent).mean())

    def worst(self, agent: str) -> float:
        """Return the lowest of an agent's scores on a workload."""
        return float(self.scores(agent).mean(1).min())

    def by_rank(self) -> list[str]:
        """Return the agents and the arms, with the highest score first."""
        return sorted(dict.fromkeys([*self.agents, *self.arms]), key=lambda name: -self.score(name))

    def definition(self) -> str:
        """Say what a score is."""
        return (
            "A score is goodput over that of the fixed arm whose mean is best on the same "
            "workload. The worst is that of a workload's mean."
        )

    def scores(self, agent: str) -> Floats:
        """Return an agent's scores by workload and seed.

        Each is paired with the best arm's run of the same seed, so that a workload's mean score is
        the ratio of the two mean goodputs.
        """
        return np.asarray(self.scored_runs(agent).mean(0))

    def scored_runs(self, agent: str) -> Floats:
        """Return the `scores` of each training seed."""
        return 1 + (self.runs(agent, "goodput") - self._best) / self._best.mean(1, keepdims=True)

    def advantage(self, agent: str, rival: str) -> Estimate:
        if self.by_score:
            return self.estimate(self.scored_runs(agent), self.scored_runs(rival))
        return self.lead(agent, rival, "goodput" if self._has_goodput else "turns_per_minute")

    def standing(self, agent: str, rival: str) -> str:
        unit, digits = ("", 3) if self.by_score else ("turns a minute", 2)
        return self._worded(self.advantage(agent, rival), unit, rival, digits)

    def answer(self) -> str:
        best = self.contenders[0]
        good, turns, tail = (
            self.overall(best, measure) for measure in ("goodput", "turns_per_minute", "ttft_p99")
        )
        mark = self.reference
        if self.by_score:
            mark = max(self.arms, key=self.score)
            claim = self._opening("has the highest score,", "scores")
            claim += f" {self.score(best):.3f}, and {self.worst(best):.2f} at worst"
        elif good:
            claim = self._opening("has the highest goodput,", "has a goodput of")
            claim += f" {good:,.2f} of its {turns:,.2f} turns a minute"
        else:
            claim = self._opening("serves the most,", "serves")
            claim += f" {turns:,.2f} turns a minute, none within the SLO"
        sentence = f"{claim}, with a TTFT p99 of {seconds(tail)}"
        leads = ", and ".join(
            f"{self.standing(best, rival)}, whose p99 is {seconds(self.overall(rival, 'ttft_p99'))}"
            for rival in self._rivals(mark)
        )
        return f"{sentence}: it is {leads}." if leads else f"{sentence}."

    def definitions(self) -> list[str]:
        slos = " or ".join(f"{slo:g}" for slo in sorted({row["slo_ttft"] for row in self.settings}))
        notes = [
            f"Goodput is the turns a minute whose time to first token (TTFT) was {slos} s or less.",
            super().definitions()[0],
        ]
        if len(self.workloads) * len(self.seeds) > 1:
            notes.append("A percentile is the mean of each run's own.")
        if any(row.get("load_users") for row in self.settings):
            notes.append("Fewest turns are those of the user who got least in any run.")
        return notes

    def _can_score(self) -> bool:
        return len(self.arms) > 1 and bool(self._best.mean(1).all())

    def _rank(self, agent: str) -> tuple[float, ...]:
        score = self.score(agent) if self.by_score else 0.0
        rates = (-self.overall(agent, measure) for measure in ("goodput", "turns_per_minute"))
        return (-score, *rates, self.overall(agent, "ttft_p99"))


def seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 10 else f"{value:.2g} s"


def _rates(row: Row) -> Row:
    return {
        "goodput": 60 * row["good_turns"] / row["seconds"],
        "turns_per_minute": 60 * row["turns"] / row["seconds"],
        "output_tokens_per_second": row["output_tokens"] / row["seconds"],
        "failed_percent": 100 * (row.get("failed_turns") or 0) / row["requests"],
    }


def _with_load(row: Row) -> str:
    """Return the workload's name with its load, which a study adds only where commands differ."""
    key, value = load_of(row)
    if row["workload"] != row["traffic"] or (key, value) == ("load.scale", 1):
        return row["workload"]
    return f"{row['workload']} {key}={value:.10g}"
