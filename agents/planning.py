"""Finds what today's set-up carries, stock and with wakman, and what each change would do."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from wakman.agents.trials import PlanTask, Search
from wakman.envs.engine import ample_tokens
from wakman.errors import WakmanError
from wakman.runs.capacity import ADMISSION, STOCK, WAYS, Capacities, Setup, Sizing, best_way
from wakman.traffic.costs import load_costs
from wakman.traffic.fleet import ROUTERS
from wakman.traffic.prefill import modelled_prefill

_LIGHTEST = 0.01  # At this share of what an engine could compute with no hit, requests seldom meet.
_SHORTEST_SECONDS = 120.0  # A shorter burst says little of a steady load.
_MAX_USERS = 1000  # For each replica.


def plan_capacity(
    task: PlanTask,
    today: Setup,
    cpu_sizes: Sequence[int],
    cost_error: float,
    is_managed: bool = True,
    workers: int = 1,
) -> Capacities:
    """`today` is stock. Unless the model `is_managed`, there is no other way to run it."""
    now = task.run(today, task.replicas, task.level)
    if 100 * now.rejected > 100 - task.percentile:
        raise WakmanError(
            f"no load can meet this SLO: {now.rejected:.0%} of the requests are too large for a "
            f"pool of {today.cache_tokens:,} tokens; give a larger one"
        )
    lowest, guess, highest = _loads(task)
    search = partial(Search, task, lowest=lowest, highest=highest)
    # Near a cliff luck could put the capacity on the wrong side of today's load.
    if now.meets_slo:
        stock = search(today, lowest=task.level).sizing(guess)
    else:
        below = task.level - 1 if task.load.users else task.rounded(0.98 * task.level)
        stock = search(today, highest=max(below, lowest)).sizing(guess)._replace(is_open=False)
    if not stock.most:
        _check_slo(task, today, lowest)
    guess = stock.load or lowest
    # Without max_nbytes, large traces would arrive read-only and be compiled for anew.
    parallel = Parallel(workers, return_as="generator", max_nbytes=None, batch_size=1)

    def run(jobs: dict[Setup, Callable[[Search], Sizing]]) -> dict[Setup, Sizing]:
        found = parallel(delayed(job)(search(setup)) for setup, job in jobs.items())
        bar = tqdm(found, total=len(jobs), unit="search", leave=False, disable=None)
        with warnings.catch_warnings():  # joblib takes a large fleet's memory for a leak.
            warnings.filterwarnings("ignore", "A worker stopped")
            return dict(zip(jobs, list(bar), strict=True))

    others = [today._replace(way=way) for way in WAYS[1:] if is_managed]
    found = {today: stock} | run(dict.fromkeys(others, partial(Search.sizing, guess=guess)))
    ways = {setup.way: sizing for setup, sizing in found.items()}
    best = best_way(ways)

    memories = [today._replace(cache_tokens=2 * today.cache_tokens)]
    memories += [today._replace(cpu_tokens=size) for size in cpu_sizes if size != today.cpu_tokens]
    is_fleet = task.replicas > 1 or not stock.fewest or stock.fewest.replicas > 1
    routers = [today._replace(router=name) for name in ROUTERS if is_fleet]
    slowdowns = 1 + cost_error, 1 / (1 + cost_error)
    jobs: dict[Setup, Callable[[Search], Sizing]] = {}
    for way in dict.fromkeys((best, STOCK)):  # The slowest searches start first.
        near, fewest = ways[way].load or guess, ways[way].fewest
        count = fewest.replicas if fewest else math.ceil(task.replicas * task.level / near)
        for setup in memories:
            jobs[setup._replace(way=way)] = partial(Search.sizing, guess=near)
        for setup in routers:
            jobs[setup._replace(way=way)] = partial(Search.replicas_alone, guess=count)
        for slowdown in slowdowns:
            jobs[today._replace(way=way, slowdown=slowdown)] = partial(
                Search.sizing, guess=near / slowdown, counts_replicas=False
            )
    found |= run({setup: job for setup, job in jobs.items() if setup not in found})

    def both(setups: list[Setup]) -> list[tuple[Setup, Sizing, Sizing]]:
        return [(setup, found[setup], found[setup._replace(way=best)]) for setup in setups]

    spreads = {}
    for way in (STOCK, best):
        slower, faster = (found[today._replace(way=way, slowdown=each)] for each in slowdowns)
        spreads[way] = slower, faster
    admitting = None
    if is_managed and not now.meets_slo:
        admitting = task.run(today._replace(way=ADMISSION), task.replicas, task.level)
    changes = both(memories), both(routers), spreads
    return Capacities(now, admitting, bool(task.load.users), ways, *changes, cost_error)


def _loads(task: PlanTask) -> tuple[float, float, float]:
    """Return the lightest load to try, a guess at stock's capacity, and the heaviest."""
    if task.load.users:
        return 1, task.level, max(_MAX_USERS * task.replicas, task.level)
    trace, costs = task.trace, load_costs(task.timing.costs)
    assert trace.turns is not None
    starts = trace.arrival[trace.turns.first_turns()]
    span = float(starts.max() - trace.arrival[0])
    # Once all conversations overlap, starting them sooner adds no load.
    lasting = 2 * float((trace.arrival - starts).mean())
    if span / task.level <= lasting:
        raise WakmanError(
            f"this trace's conversations last about {lasting:,.0f} s, and all start within "
            f"{span / task.level:,.0f} s, so it has no steady rate to scale; "
            "give today's load as load.users"
        )
    prefill = modelled_prefill(costs, trace.prompt_tokens, np.zeros(len(trace), np.int64))
    busy = span / (prefill.prefill_seconds + len(trace) * costs.floor(1)) * task.replicas
    lowest = task.rounded(min(_LIGHTEST * busy, task.level))
    return lowest, busy, task.rounded(max(span / max(_SHORTEST_SECONDS, lasting), task.level))


def _check_slo(task: PlanTask, today: Setup, lowest: float) -> None:
    """Refuse an SLO that fails even with no other request in the way, and nothing evicted."""
    ample = max(ample_tokens(task.trace, task.layout), today.cache_tokens)
    alone = task.run(today._replace(cache_tokens=ample, cpu_tokens=0), 1, lowest)
    if not alone.meets_slo:
        raise WakmanError(
            f"no load can meet this SLO: even on an idle replica with memory to spare, "
            f"{100 - task.percentile}% of the turns take {alone.ttft:.3g} s or more to their first "
            f"token; raise slo.ttft from {task.slo.ttft:g}, or give the costs of faster GPUs"
        )
