"""The warnings of a report: where its times come from, extrapolated costs, and overload."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

from wakman.display.plain_text import printable
from wakman.display.rows import Row
from wakman.experiments.report.service import seconds
from wakman.traffic.costs import NAME, costs_file, load_costs
from wakman.traffic.timing import Timing

_FAR_BEYOND = 2
_MAX_OVERLOADS = 12

Record = Mapping[str, Any]


def costs_name(timing: Timing) -> str:
    if isinstance(timing.costs, Mapping):
        return str(timing.costs.get(NAME, "custom"))
    return str(timing.costs) if isinstance(timing.costs, str | PathLike) else "custom"


def costs_facts(timing: Timing, longest_tokens: int) -> dict[str, Any]:
    """Return what a run's record says of the costs that gave its times."""
    return {
        "costs": costs_name(timing),
        "fitted_context": round(load_costs(timing.costs).fitted_context),
        "longest_tokens": longest_tokens,
    }


def measured_error(source: Any) -> float | None:
    """Return the largest held-out error that a costs file reports, or None if it reports none."""
    if isinstance(source, str | PathLike) and source != "reference":
        # A file's `about` may have any form.
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            errors = json.loads(costs_file(source).read_bytes())["about"]["error"].values()
            error = max(abs(error) for error in errors if error is not None)
            return float(error) if error < 1e6 else None
    return None


def source_of_times(records: Sequence[Record]) -> list[str]:
    notes = []
    if names := dict.fromkeys(str(record["costs"]) for record in records if "costs" in record):
        notes.append(f"Times are modelled, not measured: timing.costs={' or '.join(names)}.")
    found = (record["time_scale"] for record in records if "time_scale" in record)
    if scales := dict.fromkeys(str(scale).removesuffix(".0") for scale in found):
        scaled = f", and multiplied by engine.time_scale={' or '.join(scales)}"
        notes.append(
            "The times of a server or a real model are measured on the wall clock"
            f"{'' if list(scales) == ['1'] else scaled}."
        )
    return notes


def source_of_prefill(records: Sequence[Record]) -> str:
    names = dict.fromkeys(str(each["prefill_costs"]) for each in records if "prefill_costs" in each)
    return (
        "Prefill saved is the seconds that a run's hits would have taken to compute. "
        f"It is modelled, with the costs {' or '.join(names) or 'of each run'}."
    )


def extrapolations(records: Iterable[Record]) -> list[str]:
    """Return a warning for each of the costs that some run took far beyond their fit."""
    longest: dict[tuple[str, int], int] = defaultdict(int)
    for record in records:
        fitted, tokens = record.get("fitted_context"), record.get("longest_tokens")
        if (
            isinstance(fitted, int)
            and isinstance(tokens, int)
            and 0 < _FAR_BEYOND * fitted < tokens
        ):
            costs = (str(record.get("costs")), fitted)
            longest[costs] = max(longest[costs], tokens)
    return [
        f"The times are extrapolated: timing.costs={printable(name)} was fitted on requests of up "
        f"to {fitted:,} tokens, and the longest here had {tokens:,}. Calibrate on longer requests."
        for (name, fitted), tokens in longest.items()
    ]


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def overload(rows: Sequence[Row]) -> list[str]:
    """Return a headline, a line for each overloaded workload and what it means, or nothing."""
    runs: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        runs[row["workload"]][row["agent"]].append(row)
    lines = [line for name, agents in runs.items() if (line := _overloaded(name, agents))]
    if not lines:
        return []
    count = f" on {len(lines)} of {len(runs)} workloads" if len(runs) > 1 else ""
    if len(lines) > _MAX_OVERLOADS:
        more = len(lines) - _MAX_OVERLOADS + 1
        lines[-more:] = [f"And {more} more, which the column `overloaded` of results.csv marks."]
    return [
        f"Overloaded: the engine could not keep up{count}.",
        *lines,
        "That wait for admission is longer than a first token may take (slo.ttft), so those "
        "figures are a saturated server's. Lower the load, or enlarge the pool.",
    ]


def _overloaded(workload: str, agents: Mapping[str, Sequence[Row]]) -> str:
    names, waits = [], []
    for agent, runs in agents.items():
        if found := [run["queue_mean"] for run in runs if run["overloaded"]]:
            is_partly = len(found) < len(runs)
            names.append(f"{agent} (in {len(found)} of {len(runs)} runs)" if is_partly else agent)
            waits += found
    if not waits:
        return ""
    who = "every agent" if len(names) > 3 and names == list(agents) else _listed(names)
    span = " to ".join(dict.fromkeys(map(seconds, (min(waits), max(waits)))))
    return f"On {workload}, under {who}, requests waited {span} on average."


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
