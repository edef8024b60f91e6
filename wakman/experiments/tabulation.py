"""Runs a comparison into the tables of a run's folder, and resumes an unfinished one."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from wakman.display.rows import Row, rows_csv
from wakman.envs.policy_switch import SERVICE_REWARDS
from wakman.errors import WakmanError
from wakman.experiments.comparison import SHARED_RUNS_VARIABLE, Comparison, Job, JobResult
from wakman.experiments.drivers import changed_shares
from wakman.experiments.oracle import Oracle
from wakman.experiments.report.cautions import costs_facts, costs_name
from wakman.experiments.report.page import Report
from wakman.experiments.report.publishing import publish
from wakman.experiments.report.study import read_study
from wakman.experiments.report.tracking import Tracker
from wakman.experiments.runs.folder import RunFolder
from wakman.experiments.runs.tables import TABLES
from wakman.files import write_atomically
from wakman.selection.base import Selector
from wakman.selection.learned import LearnedSelector

OUTPUTS = (*(f"{name}.csv" for name in TABLES), *sorted(Report.possible_files()))

_JOURNAL = ".journal.jsonl"
_LEADS = ("lead_on_best", "lead_on_baseline", "held_out")


class Tabulation:
    """Runs a comparison, and writes its tables and report.

    `shown` are the agents that were asked for, and regret is measured against `arms`.
    """

    def __init__(
        self,
        comparison: Comparison,
        shown: Sequence[str],
        arms: Sequence[str],
        suite: str | None = None,
    ) -> None:
        self._comparison, self._shown, self._arms = comparison, shown, arms
        self._suite = suite

    def run(self, folder: RunFolder, workers: int, pool_factors: Sequence[float] = ()) -> None:
        """Run the jobs and write the tables. The first trace also runs at each pool factor."""
        comparison = self._comparison
        tokens = comparison.spec.replica.cache_tokens
        jobs, block_size = comparison.jobs(), comparison.scenarios[0].traffic.block_size
        firsts = [job for job in jobs[: len(comparison.agents)] if job.agent in self._shown]
        sizes = {max(round(factor * tokens), block_size) for factor in pool_factors}
        others = sorted(sizes - {tokens})
        resized = [job._replace(cache_tokens=size) for size in others for job in firsts]
        outcomes = self._outcomes([*jobs, *resized], folder, workers)
        outcomes, on_other_pools = outcomes[: len(jobs)], outcomes[len(jobs) :]

        shown = [outcome for outcome in outcomes if outcome.result["agent"] in self._shown]
        on_pools = [*shown[: len(firsts)], *on_other_pools] if on_other_pools else []
        self._tables = {
            "results": [outcome.result for outcome in shown],
            "arms": [result for result, *_ in outcomes if result["agent"] in self._arms],
            "pools": [outcome.result for outcome in on_pools],
            "kinds": [row for outcome in shown for row in outcome.kinds],
            "tenants": [row for outcome in shown for row in outcome.tenants],
            "timeline": [row for outcome in shown for row in outcome.timeline],
            **self._learned_tables(shown),
        }
        for name, rows in self._tables.items():
            if rows:
                folder.write(f"{name}.csv", rows_csv(rows))
            else:  # An overwritten run may have had one.
                (folder.path / f"{name}.csv").unlink(missing_ok=True)

    def finish(
        self,
        folder: RunFolder,
        tracker: Tracker,
        with_page: bool,
        longest_tokens: int = 0,
        **facts: Any,
    ) -> Report:
        """Record the run, and report on it. `longest_tokens` is training's longest request."""
        comparison, engine = self._comparison, self._comparison.engine
        timing = comparison.spec.replica.timing
        prefill_costs = costs_name(timing)
        if self._suite:
            prefill_costs = "of each scenario"
            facts |= {"suite": self._suite, "costs": "each scenario's own"}
        elif timing.batched and not engine.keeps_own_time:
            rows = [*self._tables["results"], *self._tables["arms"]]
            longest = max(longest_tokens, *(row.get("longest_tokens", 0) for row in rows))
            facts |= costs_facts(timing, longest)
        elif timing.batched:
            facts["time_scale"] = engine.time_scale
        folder.record(
            arms=list(self._arms),
            selectors=[
                name for name in self._shown if isinstance(comparison.agents[name], Selector)
            ],
            oracles=[name for name in self._shown if isinstance(comparison.agents[name], Oracle)],
            seeds=list(comparison.seeds),
            engine=f"{engine.name} {engine.model or ''}".strip(),
            timing=timing.name,
            prefill_costs=prefill_costs,
            block_size=comparison.scenarios[0].traffic.block_size,
            **facts,
            **tracker.facts(),
        )
        (folder.path / _JOURNAL).unlink(missing_ok=True)
        report = Report(read_study(folder.path))
        tracker.log_results(self._tables["results"], report.summary, report.service)
        publish(report, folder.path, with_page)
        return report

    def _outcomes(self, jobs: Sequence[Job], folder: RunFolder, workers: int) -> list[JobResult]:
        path = folder.path / _JOURNAL
        heading = folder.invocation.fingerprint  # A release with other keys starts a new journal.
        lines = _whole_lines(path, heading) if folder.resumes else []
        write_atomically(path, "".join([f"{heading}\n", *lines]))
        shared = os.environ.get(SHARED_RUNS_VARIABLE)
        comparison = replace(self._comparison, shared=Path(shared) if shared else None)
        remaining = comparison.run(jobs[len(lines) :], workers)
        counts = {"total": len(jobs), "initial": len(lines)}
        for outcome in tqdm(remaining, **counts, unit="run", mininterval=1, leave=False):
            lines.append(json.dumps(outcome) + "\n")
            try:
                with path.open("a") as journal:
                    journal.write(lines[-1])
            except OSError as error:
                raise WakmanError(f"cannot write {path}: {error.strerror}") from None
        return [JobResult(*json.loads(line)) for line in lines]

    def _learned_tables(self, outcomes: Sequence[JobResult]) -> dict[str, list[Row]]:
        curves, drivers = [], []
        for name in self._shown:
            selector = self._comparison.agents[name]
            if not isinstance(selector, LearnedSelector):
                continue
            with suppress(TypeError, ValueError):  # A file's provenance is free in form.
                by_turns = selector.provenance.get("reward") in SERVICE_REWARDS
                columns = {"curve": _LEADS[by_turns], "held_out": "held_out"}
                curves += [
                    {
                        "agent": name,
                        "steps": int(steps),
                        **dict.fromkeys(_LEADS),
                        column: float(lead),
                    }
                    for key, column in columns.items()
                    for steps, lead in selector.provenance.get(key, ())
                ]
            seen = [
                row for run in outcomes if run.result["agent"] == name for row in run.observations
            ]
            drivers += [
                {"agent": name, "feature": feature, "changed_share": round(share, 4)}
                for feature, share in changed_shares(selector, seen).items()
            ]
        return {"curves": curves, "drivers": drivers}


def _whole_lines(journal: Path, heading: str) -> list[str]:
    """Return this run's journal, less a last line that a kill has cut short."""
    lines: list[str] = []
    with suppress(OSError, ValueError), journal.open() as file:
        if file.readline().strip() == heading:
            for line in file:
                json.loads(line)
                lines.append(line.rstrip("\n") + "\n")
    return lines
