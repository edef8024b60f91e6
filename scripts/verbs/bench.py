"""wakman bench: time our code against a peer, in turn. A higher ratio is better.

cases=[A,B]       all whose peer is installed, by default, which takes about half an hour
                    lru, s3fifo, arc: the simulator against libCacheSim's same policy
                    lru_random, s3fifo_random, arc_random: the same on random ids, as a server has
                    return_time: against libCacheSim's ARC
                    vllm_manager: the simulator's LRU against vLLM's KVCacheManager
                    env: an episode against its bare simulations
                    serving_env: the same on three scenarios of the serving suite
                    overload: users who wait, in the simulator against the weightless vLLM
                    aisimulate: their requests, in the simulator against NVIDIA's AISimulate
                    duration: their run made ten times as long, against the run itself
                    pool: a pool of 1,000,000 blocks against one of 100,000
                    workers: a sweep on two cores against one
                    serving: vLLM with the plugin against stock
                    admission: the same, with an admission policy
                    long_queue: a step of that while 2,000 requests wait, against stock's
                    fleet: a request on 64 simulated replicas against one on a single replica
                    a policy from extensions: against the built-in lfu
trace=PATH        in place of an hour of 30-30-40, or for users of coding-agents;
                  serving_env and the last six cases have traffic and pools of their own
skip_bad_rows=true  leave out the rows of a log that cannot be used, and count them
cache.tokens=N    the pool's usable size (524288, and for users 1048576)
load.users=N      how many users wait (24), for load.seconds (7200)
extensions=[F]    Python files that register policies or selectors
selector=NAME     for serving, admission and fleet (auto)
repeats=N         timed rounds (9); overload, pool, workers and fleet have a third as many
out=DIR           for bench.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

from wakman.conf.schema import Bench
from wakman.display.rows import rows_csv
from wakman.errors import WakmanError
from wakman.experiments.runs.folder import run_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.scripts.benchmarks import overload
from wakman.scripts.benchmarks.cases import CASES, CaseRunner, UsersInput, check_case
from wakman.scripts.inputs.telling import tell
from wakman.scripts.inputs.traffic import first_trace
from wakman.traffic import Workload, generate


def run(invocation: Invocation[Bench]) -> Path:
    settings = invocation.settings
    cases, rows = _runnable(settings.cases), []
    runner = CaseRunner(
        partial(first_trace, invocation),
        settings.cache.tokens,
        _users_input(invocation),
        settings.selector,
        settings.repeats,
    )
    with run_folder(invocation, ["bench.csv"]) as folder:
        for case in cases:
            row, note = runner.run(case)
            rows.append(row)
            print(_describe(row, note), flush=True)
            folder.write("bench.csv", rows_csv(rows))
        folder.record()
    print(f"Wrote bench.csv to {folder.path}")
    return folder.path


def _users_input(invocation: Invocation[Bench]) -> UsersInput:
    settings, given = invocation.settings, {key.split(".")[0] for key in invocation.given}
    coding = partial(generate, Workload("coding-agents"), 0, timing=overload.TIMING)
    return UsersInput(
        coding if given.isdisjoint(["trace", "workload"]) else None,
        settings.cache.tokens if "cache" in given else overload.POOL_TOKENS,
        settings.load,
    )


def _runnable(asked: list[str] | None) -> list[str]:
    """Return the cases to run. A default case that cannot run here is named and left out."""
    cases = []
    for case in asked or CASES:
        try:
            check_case(case)
            cases.append(case)
        except WakmanError as error:
            if asked:
                raise
            tell(f"Left out, since {error}")
    return cases


def _describe(row: dict[str, Any], note: str) -> str:
    spread = "" if math.isnan(row["low"]) else " ({low:.3f} to {high:.3f})"
    return (
        "{case}: ratio {ratio:.3f}" + spread + "\n"
        "  steady: {ours:,.1f} against {peer:,.1f} {unit}; loading: {loading_seconds:.2f} s; "
        "compiling: {compiling_seconds:.2f} s\n  {note}"
    ).format(**row, note=note)
