"""Chooses the scenario of each episode, and draws its traffic and its pool."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import Int64s
from wakman.engines.spec import RunSpec
from wakman.errors import NoRequestError, WakmanError, require_positive, unknown
from wakman.names import DEFAULT_CACHE_TOKENS
from wakman.traffic import Trace, Workload
from wakman.traffic.load import USERS_SECONDS
from wakman.traffic.scenario import Drawn, Scenario
from wakman.traffic.serving import check_suite_run, scenarios_in
from wakman.traffic.serving.draws import draw_scenario
from wakman.traffic.timing import Timing

Traffic = Workload | Trace | Scenario | Sequence[Workload | Trace | Scenario]

_EPISODE_SEEDS = (2**32, 2**62)  # Far from the small seeds that comparisons use.
_REDRAWS = 100
_OPTIONS = ("traffic", "cache_tokens", "scenario")


class Episode(NamedTuple):
    scenario: str
    trace: Trace
    kinds: Int64s | None
    spec: RunSpec


class Episodes:
    """The episodes of an environment. The arguments are the environment's own."""

    def __init__(
        self, traffic: Traffic, spec: RunSpec, cache_tokens: Any, seconds: float | None = None
    ) -> None:
        if seconds is not None:
            require_positive("episode_seconds", seconds)
        if spec.load.warm_up_seconds:
            raise WakmanError("an episode is rewarded from its start; leave out warm_up_seconds")
        self.spec, self.seconds, self._sizes = spec, seconds, _checked_sizes(cache_tokens)
        self.traffic = self._checked(traffic)
        if isinstance(traffic, Workload) and traffic.suite:
            is_sized = np.any(self._sizes != DEFAULT_CACHE_TOKENS)
            if is_sized or seconds or spec.replica.timing.costs != Timing.costs:
                raise WakmanError(
                    f"{traffic.name} has its own pools, costs and lengths; leave out cache_tokens, "
                    "the timing's costs and episode_seconds"
                )

    def names(self) -> list[str]:
        return list(_named_scenarios(self.traffic))

    def draw(
        self, rng: np.random.Generator, seed: int | None, options: Mapping[str, Any] | None = None
    ) -> Episode:
        """Draw an episode. With a `seed`, it has the traffic of a comparison with that seed."""
        given = options or {}
        for name in given.keys() - _OPTIONS:
            raise unknown("option of reset", name, _OPTIONS)
        traffic = self._checked(given["traffic"]) if "traffic" in given else self.traffic
        scenario = _choose_scenario(traffic, given.get("scenario"), rng)
        if seed is None:
            seed, drawn = self._drawn_anew(scenario, rng)
        else:
            drawn = self._drawn(scenario, seed, rng)
        sizes = given.get("cache_tokens", scenario.cache_tokens or self._sizes)
        low, high = _checked_sizes(sizes).tolist()
        scenario = scenario._replace(cache_tokens=round(low * (high / low) ** rng.random()))
        spec = self.spec.for_scenario(scenario, drawn, seed)
        return Episode(drawn.name, drawn.trace, drawn.kinds, spec)

    def _drawn_anew(self, scenario: Scenario, rng: np.random.Generator) -> tuple[int, Drawn]:
        """Draw a seed and its traffic. A draw with no request must not end a training run."""
        for _ in range(_REDRAWS):
            with suppress(NoRequestError):
                return (seed := draw_seed(rng)), self._drawn(scenario, seed, rng)
        return (seed := draw_seed(rng)), self._drawn(scenario, seed, rng)

    def _drawn(self, scenario: Scenario, seed: int, rng: np.random.Generator) -> Drawn:
        """Draw a scenario's traffic. A trace longer than `seconds` gives a stretch that long."""
        drawn, seconds = scenario.draw(seed, self.spec.replica.timing, self.spec.load), self.seconds
        if not isinstance(scenario.traffic, Trace):
            return drawn
        trace, load = drawn.trace.snapshot(), drawn.load
        if seconds and load.users:
            load = replace(load, seconds=min(load.seconds or USERS_SECONDS, seconds))
        elif seconds and len(trace) and trace.arrival[-1] > seconds:
            trace = _stretch(trace, rng.choice(trace.arrival), seconds)
        return drawn._replace(trace=trace, kinds=None, load=load)

    def _checked(self, traffic: Any) -> Traffic:
        items = _items_of(traffic)
        if not (items and all(isinstance(item, Workload | Trace | Scenario) for item in items)):
            raise WakmanError(
                f"traffic must be a Workload or a Trace, or a list of those, not {traffic!r:.200}"
            )
        for item in items:
            if isinstance(item, Workload) and item.suite:
                check_suite_run(item.name, self.spec.replica.timing, self.spec.load)
        return traffic if items[0] is traffic else items


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(*_EPISODE_SEEDS))


def _named_scenarios(traffic: Traffic) -> dict[str, Scenario]:
    """Return the scenarios that `reset` can be asked for. A list's traces are numbered."""
    items, named = _items_of(traffic), {}
    for place, item in enumerate(items):
        is_workload = isinstance(item, Workload)
        for each in scenarios_in(item) if is_workload else [_whole(item, place, items)]:
            named[f"{each.name}-{place}" if each.name in named else each.name] = each
    return named


def _choose_scenario(traffic: Traffic, wanted: Any, rng: np.random.Generator) -> Scenario:
    """Return the scenario that `wanted` names or numbers, or draw one if it is None."""
    items = _items_of(traffic)
    if wanted is None:
        place = int(rng.integers(len(items))) if len(items) > 1 else 0
        item = items[place]
        if isinstance(item, Workload) and item.is_drawn:
            return draw_scenario(draw_seed(rng))
        if not isinstance(item, Workload) or item.ablations:
            return _whole(item, place, items)
        listed = scenarios_in(item)
        return listed[rng.integers(len(listed))]
    first = items[0]
    is_open = isinstance(first, Workload) and first.suite and len(items) == 1
    if is_open and (isinstance(wanted, str) or first.is_drawn):
        return scenarios_in(first, [str(wanted)])[0]
    named = _named_scenarios(traffic)
    is_place = isinstance(wanted, int | np.integer) and not isinstance(wanted, bool)
    name = list(named)[wanted] if is_place and 0 <= wanted < len(named) else wanted
    if not (isinstance(name, str) and name in named):
        raise unknown("scenario", wanted, named)
    return named[name]._replace(name=name)


def _checked_sizes(cache_tokens: Any) -> Int64s:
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
