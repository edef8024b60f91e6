"""wakman bench: time our code against a peer, in turn. A higher ratio is better.

cases=[A,B]       all whose peer is installed, by default, which takes about a quarter of an hour
                    lru, s3fifo, arc: the simulator against libCacheSim's same policy
                    return_time: against libCacheSim's ARC
                    vllm_manager: the simulator's LRU against vLLM's KVCacheManager
                    env: an episode against its bare simulations
                    pool: a pool of 1,000,000 blocks against one of 100,000
                    workers: a sweep on two cores against one
                    serving: vLLM with the plugin against stock
trace=PATH        in place of an hour of the 30-30-40 mix; the last three cases have their own
cache.tokens=N    the pool's usable size (524288), but for those three
selector=NAME     for serving (auto)
repeats=N         timed rounds (9); pool and workers have a third as many
out=DIR           for bench.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count
from numba.core import event

from wakman.conf.schema import Bench
from wakman.errors import WakmanError, require_extra, require_module, unknown
from wakman.report.intervals import half_width
from wakman.report.results import rows_csv
from wakman.scripts.benchmarks import episode, manager, pool, replay, serving, workers
from wakman.scripts.benchmarks.race import Race
from wakman.scripts.invocation import Invocation
from wakman.scripts.run_folder import RunFolder
from wakman.scripts.traffic import chosen_traffic, tell
from wakman.traffic import Trace, Workload, generate

CASES = (*replay.PEERS, "vllm_manager", "env", "pool", "workers", "serving")

_MIX = "30-30-40"


class Loaded(NamedTuple):
    trace: Trace
    seconds: float
    """To read or generate it, with no compiling."""


def run(invocation: Invocation) -> Path:
    settings: Bench = invocation.settings
    cases, rows = _runnable(settings.cases), []
    with _compiling() as compiled_early:
        given = _load(partial(_first_trace, invocation))
    folder = RunFolder(invocation, ["bench.csv"])
    for case in cases:
        with _compiling() as compiled:
            race, loading = _race(case, given, settings)
        row = {"case": case, **_speeds(race), "unit": race.unit, "loading_seconds": loading}
        rows.append(row | {"compiling_seconds": sum(compiled) + sum(compiled_early)})
        compiled_early.clear()
        print(_describe(rows[-1], race.note), flush=True)
        folder.write("bench.csv", rows_csv(rows))
    folder.record()
    print(f"Wrote bench.csv to {folder.path}")
    return folder.path


def _runnable(asked: list[str] | None) -> list[str]:
    """Of the default cases, those that cannot run here are named and left out."""
    cases = []
    for case in asked or CASES:
        try:
            _check(case)
            cases.append(case)
        except WakmanError as error:
            if asked:
                raise
            tell(f"Left out, since {error}")
    return cases


def _check(case: str) -> None:
    if case not in CASES:
        raise unknown("case", case, CASES)
    if case in replay.PEERS:  # It is GPL, so it is no extra of ours.
        require_module("libcachesim", "libcachesim", f"the case {case}")
    if case in ("vllm_manager", "serving"):
        require_extra("vllm", "vllm", f"the case {case}")
    if case == "workers" and cpu_count() < 2:
        raise WakmanError("the case workers needs two cores")


def _race(case: str, given: Loaded, settings: Bench) -> tuple[Race, float]:
    """Also the seconds that its traffic took to load."""
    rounds, few = settings.repeats, math.ceil(settings.repeats / 3)
    if case == "workers":
        return workers.race(few), 0.0
    if case in ("pool", "serving"):
        own = _load(partial(generate, pool.TRAFFIC if case == "pool" else Workload(), 0, _MIX))
        if case == "pool":
            return pool.race(own.trace, few), own.seconds
        return serving.race(own.trace, settings.selector, rounds), own.seconds
    others = {"vllm_manager": manager.race, "env": episode.race}
    race = others.get(case, partial(replay.race, case))
    return race(given.trace, settings.cache.tokens, rounds), given.seconds


def _first_trace(invocation: Invocation) -> Trace:
    traffic = chosen_traffic(invocation)
    if isinstance(traffic, Workload):
        workload, mix = next(iter(traffic.scenarios().values()))
        return generate(workload, 0, mix)
    return traffic.replicas[0].trace


def _load(load: Callable[[], Trace]) -> Loaded:
    started = time.perf_counter()
    with _compiling() as compiled:
        trace = load()
    return Loaded(trace, time.perf_counter() - started - sum(compiled))


@contextmanager
def _compiling() -> Iterator[list[float]]:
    """At the end the list has the seconds spent on compiling, or on loading compiled code."""
    seconds: list[float] = []
    with event.install_timer("numba:compiler_lock", seconds.append):
        yield seconds


def _speeds(race: Race) -> dict[str, float]:
    """Geometric means, with a paired 95% interval for the ratio."""
    ours, peer, logs = np.log(race.ours), np.log(race.peer), np.log(race.ours / race.peer)
    speeds = {"ours": ours.mean(), "peer": peer.mean(), "ratio": logs.mean()}
    speeds |= {"low": logs.mean() - half_width(logs), "high": logs.mean() + half_width(logs)}
    return {name: math.exp(log) for name, log in speeds.items()}


def _describe(row: dict[str, Any], note: str) -> str:
    spread = "" if math.isnan(row["low"]) else " ({low:.3f} to {high:.3f})"
    return (
        "{case}: ratio {ratio:.3f}" + spread + "\n"
        "  steady: {ours:,.1f} against {peer:,.1f} {unit}; loading: {loading_seconds:.2f} s; "
        "compiling: {compiling_seconds:.2f} s\n  {note}"
    ).format(**row, note=note)
