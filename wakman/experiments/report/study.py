"""Reads one run, a sweep or any folder of runs as one set of tables.

Where runs differ in their settings, those settings are added to the names of workloads and agents.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wakman.display.rows import Row
from wakman.errors import WakmanError
from wakman.experiments.runs.fingerprint import NEUTRAL_KEYS
from wakman.experiments.runs.record import RECORD, read_record
from wakman.experiments.runs.tables import TABLES, read_table
from wakman.policies.registry import BUILT_IN_AGENTS

_AGENT_KEYS = (
    *("agent", "arms", "parameters", "steps", "checkpoint_steps", "init", "extensions"),
    *("step_seconds", "shadow_tokens", "cache_spread", "guard_seconds", "reward", "env"),
)
_UNNAMED_KEYS = (
    *(*NEUTRAL_KEYS, "agents", "scenarios"),
    *("seed", "seeds", "judge_seeds", "pool_factors"),
)
_LOAD_KEYS = ("load.users", "load.scale")
_COUNTS = ("workload", "agent", "seed", "prompt_tokens", "hit_tokens")
_RESULT = (*_COUNTS, "cache_tokens", "switches", "requests", "rejected")
_SERVICE = (
    *("turns", "good_turns", "output_tokens", "seconds", "ttft_p50", "ttft_p99", "queue_mean"),
    *("overloaded", "slo_ttft", "load_scale"),
)
_NEEDED = dict.fromkeys(("results", "arms", "pools"), _RESULT) | {
    "kinds": (*_COUNTS, "kind"),
    "tenants": (*_COUNTS, "tenant", "turns"),
    "timeline": (*_COUNTS, "seconds", "policy"),
    "curves": ("agent", "steps"),
    "drivers": ("agent", "feature", "changed_share"),
}


class StoredRun(NamedTuple):
    folder: Path
    record: dict[str, Any]
    given: dict[str, str]
    """The settings that the run's command gave."""
    tables: dict[str, list[Row]]


class Study(NamedTuple):
    tables: dict[str, list[Row]]
    """The tables by name, whose rows gain some columns.

    `trained` is the training seed or None, `name` and `mix` are the plain names, `traffic` is the
    workload's name with all its settings but the load, and `run` is the number of the row's run.
    """
    records: list[dict[str, Any]]
    """The sweep's record comes first, if there is one."""
    unfinished: list[str]


def read_study(folder: Path) -> Study:
    if not folder.is_dir():
        raise WakmanError(f"there is no folder at {folder}")
    runs, sweeps, unfinished = [], [], []
    for place, record in _records(folder):
        if "jobs" in record:
            sweeps.append(record)
        elif not record.get("finished"):
            unfinished.append(place.name)
        elif record.get("verb") in ("compare", "train") and (place / "results.csv").exists():
            runs.append(_read_run(place, record))
    if not runs:
        cause = f"; {len(unfinished)} did not finish" if unfinished else ""
        raise WakmanError(f"{folder} holds no results of `compare` or `train`{cause}")

    # One command can give two results, as when a file that it names was edited in between.
    commands = Counter(frozenset(run.given.items()) for run in runs)
    for run in runs:
        if commands[frozenset(run.given.items())] > 1:
            run.given["run"] = run.folder.relative_to(folder).as_posix()
    workloads, agents = _namer(runs, "workload", _of_traffic), _namer(runs, "agent", _of_agent)
    traffic = _namer(runs, "workload", _of_traffic_but_load)
    compared = [run for run in runs if "learner" not in run.record]
    shipped = {row["agent"] for run in compared for row in run.tables["results"]}
    tables: dict[str, list[Row]] = {name: [] for name in TABLES}
    for number, run in enumerate(runs):
        for table, rows in run.tables.items():
            for row in rows:
                learned = row["agent"] == run.record.get("learner")
                names = {"agent": agents(run, row["agent"]), "name": row["agent"], "trained": None}
                names["run"] = number
                names["is_oracle"] = row["agent"] in run.record.get("oracles", ())
                if learned:
                    names["trained"] = run.record.get("seed")
                    if row["agent"] in shipped:
                        names["agent"] += " (trained here)"
                if "workload" in row:
                    names |= {"workload": workloads(run, row["workload"]), "mix": row["workload"]}
                    names["traffic"] = traffic(run, row["workload"])
                tables[table].append(row | names)
    return Study(tables, [*sweeps, *(run.record for run in runs)], unfinished)


def _records(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if not (folder / RECORD).exists():
        for inner in sorted(folder.iterdir()):
            if inner.is_dir() and not inner.is_symlink():
                yield from _records(inner)
        return
    record = read_record(folder)
    yield folder, record
    if not isinstance(jobs := record.get("jobs", {}), dict):
        raise WakmanError(f"{folder / RECORD} has a damaged list of jobs")
    for job, fingerprint in jobs.items():
        place = folder / Path(job).name
        inner_record = read_record(place) if (place / RECORD).exists() else {}
        # A job that failed at once may have left an overwritten sweep's results in its folder.
        yield place, inner_record if inner_record.get("fingerprint") == fingerprint else {}


def _read_run(folder: Path, record: dict[str, Any]) -> StoredRun:
    try:
        words = shlex.split(str(record.get("command", "")))
    except ValueError:
        raise WakmanError(f"{folder / RECORD} has a damaged command") from None
    given = dict(word.lstrip("+").split("=", 1) for word in words if "=" in word)
    tables = {name: read_table(folder / f"{name}.csv", _NEEDED[name]) for name in TABLES}
    if not (tables["results"] and tables["arms"]):
        raise WakmanError(f"{folder} has lost the rows of its results.csv or arms.csv")
    if not all(row["prompt_tokens"] > 0 for row in tables["results"] + tables["arms"]):
        raise WakmanError(f"{folder} has a result with no prompt_tokens")
    if "turns" in tables["results"][0]:
        for name in ("results", "arms"):
            rows = read_table(folder / f"{name}.csv", _SERVICE)
            if not all(row["seconds"] > 0 for row in rows):
                raise WakmanError(f"{folder} has a result that lasted no seconds")
    return StoredRun(folder, record, given, tables)


def _of_traffic(key: str, name: str, run: StoredRun) -> bool:
    # The number of these seeds decides how a trace is split.
    if key == "judge_seeds" and "held_out" in run.record:
        return True
    return key.split(".")[0] not in (*_AGENT_KEYS, *_UNNAMED_KEYS)


def _of_traffic_but_load(key: str, name: str, run: StoredRun) -> bool:
    return _of_traffic(key, name, run) and key not in _LOAD_KEYS


def _of_agent(key: str, name: str, run: StoredRun) -> bool:
    selectors = [*run.record.get("selectors", ()), *run.record.get("oracles", ())]
    outer, *inner = key.split(".")
    if outer == "parameters":  # An arm's parameters concern every selector that has the arm.
        policies = {str(arm).split("(")[0] for arm in run.record.get("arms", ())}
        return inner[:1] == [name] or (name in selectors and not policies.isdisjoint(inner[:1]))
    if name == run.record.get("learner"):
        return outer in _AGENT_KEYS
    if outer == "extensions":
        return name in selectors or name.split("(")[0] not in BUILT_IN_AGENTS
    return name in selectors and outer in ("arms", "guard_seconds")


def _namer(
    runs: Sequence[StoredRun], column: str, concerns: Callable[[str, str, StoredRun], bool]
) -> Callable[[StoredRun, str], str]:
    """Return a function that adds to a name the settings that concern it and vary among runs."""
    having: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        for name in {row[column] for rows in run.tables.values() for row in rows if column in row}:
            having[name].append(run)
    varied = {name: _varied([run.given for run in found]) for name, found in having.items()}

    def name_in(run: StoredRun, name: str) -> str:
        keys = [key for key in varied[name] if key in run.given and concerns(key, name, run)]
        shown = (f"{key.removeprefix(f'parameters.{name}.')}={run.given[key]}" for key in keys)
        return " ".join([name, *shown])

    return name_in


def _varied(settings: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for given in settings for key in given)
    return [key for key in keys if len({given.get(key) for given in settings}) > 1]
