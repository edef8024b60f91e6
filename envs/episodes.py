"""Chooses the scenario of each episode, and draws its traffic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wakman.arrays import Int64s
from wakman.errors import WakmanError, require_positive, unknown
from wakman.traffic import Trace, Workload
from wakman.traffic.load import USERS_SECONDS, Load
from wakman.traffic.scenario import Drawn, Scenario
from wakman.traffic.serving import check_suite_run, scenarios_in
from wakman.traffic.serving.draws import DRAW_PREFIX, draw_scenario
from wakman.traffic.timing import Timing

Traffic = Workload | Trace | Scenario | Sequence[Workload | Trace | Scenario]

_EPISODE_SEEDS = (2**32, 2**62)  # Far from the small seeds that comparisons use.


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(*_EPISODE_SEEDS))


def checked_traffic(traffic: Any, timing: Timing, load: Load) -> Traffic:
    items = _items_of(traffic)
    if not (items and all(isinstance(item, Workload | Trace | Scenario) for item in items)):
        raise WakmanError(
            f"traffic must be a Workload or a Trace, or a list of those, not {traffic!r:.200}"
        )
    for item in items:
        if isinstance(item, Workload) and item.suite:
            check_suite_run(item.name, timing, load)
    return traffic if items[0] is traffic else items


def named_scenarios(traffic: Traffic) -> dict[str, Scenario]:
    """Return the scenarios that `reset` can be asked for. A list's traces are numbered."""
    items, named = _items_of(traffic), {}
    for place, item in enumerate(items):
        is_workload = isinstance(item, Workload)
        for each in scenarios_in(item) if is_workload else [_whole(item, place, items)]:
            named[f"{each.name}-{place}" if each.name in named else each.name] = each
    return named


def choose_scenario(traffic: Traffic, wanted: Any, rng: np.random.Generator) -> Scenario:
    """Return the scenario that `wanted` names or numbers, or draw one if it is None."""
    items = _items_of(traffic)
    if wanted is None:
        place = int(rng.integers(len(items))) if len(items) > 1 else 0
        item = items[place]
        if not (isinstance(item, Workload) and item.suite):
            return _whole(item, place, items)
        if item.is_drawn:
            return draw_scenario(draw_seed(rng))
        suite = scenarios_in(item)
        return suite[rng.integers(len(suite))]
    number = str(wanted).removeprefix(DRAW_PREFIX)
    if number.isdecimal() and isinstance(items[0], Workload) and items[0].is_drawn:
        return draw_scenario(int(number))
    named = named_scenarios(traffic)
    is_place = isinstance(wanted, int | np.integer) and not isinstance(wanted, bool)
    name = list(named)[wanted] if is_place and 0 <= wanted < len(named) else wanted
    if not (isinstance(name, str) and name in named):
        raise unknown("scenario", wanted, named)
    return named[name]._replace(name=name)


def draw_episode(
    scenario: Scenario, timing: Timing, load: Load, seconds: float | None, rng: np.random.Generator
) -> Drawn:
    """Draw an episode's traffic. A trace longer than `seconds` gives a stretch of that length."""
    if not isinstance(scenario.traffic, Trace):
        return scenario.draw(draw_seed(rng), timing, load)
    drawn = scenario.draw(0, timing, load)
    trace = drawn.trace.snapshot()
    if seconds and load.users:
        load = replace(load, seconds=min(load.seconds or USERS_SECONDS, seconds))
    elif seconds and len(trace) and trace.arrival[-1] > seconds:
        trace = _stretch(trace, rng.choice(trace.arrival), seconds)
    return drawn._replace(trace=trace, kinds=None, load=load)


def checked_sizes(cache_tokens: Any) -> Int64s:
    sizes = np.asarray(cache_tokens)
    if sizes.shape not in ((), (1,), (2,)) or sizes.dtype.kind not in "iuf":
        raise WakmanError(f"cache_tokens must be a size or a range of two, not {cache_tokens!r}")
    for size in sizes.flat:
        require_positive("cache_tokens", size)
    return np.broadcast_to(sizes, 2)


def _items_of(traffic: Any) -> list[Any]:
    is_many = isinstance(traffic, list | tuple) and not isinstance(traffic, Scenario)
    return list(traffic) if is_many else [traffic]


def _whole(item: Workload | Trace | Scenario, place: int, items: Sequence[Any]) -> Scenario:
    if isinstance(item, Scenario):
        return item
    if isinstance(item, Workload):
        return Scenario(item.name, item)
    return Scenario(f"trace-{place}" if len(items) > 1 else "trace", item)


def _stretch(trace: Trace, around: float, seconds: float) -> Trace:
    """Cut out a stretch of this length around one of the arrivals, and start it at 0."""
    start = min(max(around - seconds / 2, 0), trace.arrival[-1] - seconds)
    within = (start <= trace.arrival) & (trace.arrival <= max(start + seconds, around))
    part = trace.select(within)
    return replace(part, arrival=part.arrival - part.arrival[0])
