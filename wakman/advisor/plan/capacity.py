"""What a plan has found, and the advice that follows from it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from wakman.advisor.terms import (
    ADMISSION,
    EVICTION,
    STOCK,
    WAYS,
)
from wakman.traffic.fleet import FIXED_TIES, SPREAD_TIES

WORTHWHILE = 1.08
"""Capacities are found to 4%, so a smaller ratio than this counts as a tie."""

_LARGE_FLEET = 10  # In a fleet this large, a gain that is worth having saves a replica.


class Doubt(NamedTuple):
    """A doubt is the other way in which something may be, that the plan was not told."""

    slowdown: float = 1.0
    name: str = ""


class Setup(NamedTuple):
    way: str
    cache_tokens: int
    cpu_tokens: int
    router: str
    slowdown: float = 1.0
    """Steps take this many times as long as the costs say."""
    doubt: str = ""

    def under(self, doubt: Doubt) -> "Setup":
        return self._replace(slowdown=doubt.slowdown, doubt=doubt.name)


class Trial(NamedTuple):
    """One simulated run. Its `load` is a number of users, or else a `load.scale`."""

    setup: Setup
    replicas: int
    load: float
    meets_slo: bool
    ttft: float
    """This is at the percentile that the SLO names."""
    ttft_p99: float
    turns_a_minute: float
    goodput: float
    hit_rate: float
    """Of both tiers together."""
    rejected: float
    """The share of the requests that are too large for the pool."""
    longest_tokens: int
    failed: float = 0.0
    """The share of the requests whose clients gave up for good."""


class Sizing(NamedTuple):
    most: Trial | None
    """The most load under which today's replicas meet the SLO, if they ever do."""
    is_open: bool
    """Whether they might carry more than this trace can show."""
    fewest: Trial | None
    """The fewest replicas that meet it under today's load, if any number does."""
    trials: tuple[Trial, ...]

    @property
    def load(self) -> float:
        return self.most.load if self.most else 0.0

    @property
    def replicas(self) -> float:
        return self.fewest.replicas if self.fewest else math.inf

    def saves_replicas(self, other: "Sizing") -> bool:
        """One replica fewer may be luck."""
        return bool(self.fewest) and other.replicas >= max(
            self.replicas + 2, WORTHWHILE * self.replicas
        )

    def pays(self, other: "Sizing") -> bool:
        """Tell whether this carries more or needs fewer replicas, and is worse in neither."""
        if self.replicas > other.replicas or beats(other.load, self.load):
            return False
        if _LARGE_FLEET <= self.replicas == other.replicas < math.inf:
            return False
        # Where the other's search found no fleet, there is no number to save on.
        return beats(self.load, other.load) or (bool(other.fewest) and self.saves_replicas(other))


@dataclass(frozen=True)
class Capacities:
    today: Trial
    """Stock, on today's set-up and under today's load."""
    base: Setup
    """All are compared with this: today's set-up, behind the router that suits stock."""
    by_users: bool
    sizings: dict[Setup, Sizing] = field(default_factory=dict)
    """Each way, and each other memory under stock and under the `best` way."""
    routers: dict[str, Sizing] = field(default_factory=dict)
    """The replicas that stock needs behind each router."""
    curves: dict[str, list[Trial]] = field(default_factory=dict)
    """Each way on today's replicas, at rising loads that end with today's."""
    doubts: dict[Doubt, dict[Setup, Sizing]] = field(default_factory=dict)
    """The base and the `contenders`, as they are under each doubt."""
    trusts_costs: bool = True
    """Whether the costs' error only gives a range, and cannot overturn the advice."""

    @property
    def stock(self) -> Sizing:
        return self.sizings[self.base]

    @property
    def ways(self) -> dict[str, Sizing]:
        setups = {way: self.base._replace(way=way) for way in WAYS}
        return {way: self.sizings[each] for way, each in setups.items() if each in self.sizings}

    @property
    def best(self) -> str:
        """The better way to run wakman. Admission may have a price, so it must gain on both."""
        ways = self.ways
        if ADMISSION not in ways:
            return STOCK
        eviction, admission = ways[EVICTION], ways[ADMISSION]
        pays = {way: ways[way].pays(self.stock) for way in (EVICTION, ADMISSION)}
        if pays[EVICTION] != pays[ADMISSION]:
            return EVICTION if pays[EVICTION] else ADMISSION
        return ADMISSION if admission.pays(eviction) else EVICTION

    @property
    def memories(self) -> list[Setup]:
        """Each other memory, under stock. A CPU tier goes before a pool, which takes more GPUs."""
        return sorted(each for each in self.sizings if each.way == STOCK and each != self.base)

    @property
    def memory(self) -> Setup | None:
        """The least memory that does about all that any does, with the way under which it pays."""
        for way in (STOCK, self.best):
            setups = (each._replace(way=way) for each in self.memories)
            paying = [each for each in setups if self.sizings[each].pays(self.stock)]
            tiers = [each for each in paying if each.cache_tokens == self.base.cache_tokens]
            most = max((self.sizings[each].load for each in tiers), default=0.0)
            enough = [each for each in tiers if not beats(most, self.sizings[each].load)]
            if paying or self.ways[self.best].pays(self.stock):
                return next(iter([*enough, *paying]), None)
        return None

    def contenders(self) -> list[Setup]:
        """Return the way and the memory that pay, or else those that come nearest."""
        nearest = max(self.memories, key=lambda each: self.sizings[each].load, default=None)
        setups = self.base._replace(way=self.best), self.memory or nearest
        return [each for each in setups if each and each != self.base]

    def overturning(self, setup: Setup) -> Doubt | None:
        """Return a doubt under which a gain is gone, or a clear one appears where none was."""
        pays = self.sizings[setup].pays(self.stock)
        for doubt, sizings in self.doubts.items():
            if setup not in sizings or (self.trusts_costs and not doubt.name):
                continue
            stock, ours = sizings[self.base], sizings[setup]
            if stock.is_open or not (stock.load or ours.load):  # Then it tells nothing.
                continue
            if not beats(self.sizings[setup].load, self.stock.load):
                if beats(stock.load, ours.load) if pays else beats(ours.load, 1.1 * stock.load):
                    return doubt
            elif pays and ours.load <= stock.load:
                return doubt
        return None

    def is_advised(self, setup: Setup) -> bool:
        """Where stock carries all that was tried, no doubt can test a gain, so none is advised."""
        pays = not self.stock.is_open and self.sizings[setup].pays(self.stock)
        return pays and not self.overturning(setup)

    @property
    def way(self) -> str:
        """The way to run today's memory."""
        return self.best if self.is_advised(self.base._replace(way=self.best)) else STOCK

    def trials(self) -> list[Trial]:
        doubted = (each for sizings in self.doubts.values() for each in sizings.values())
        sizings = (*self.sizings.values(), *self.routers.values(), *doubted)
        trials = {trial for each in sizings for trial in each.trials}
        return sorted(trials.union([self.today], *self.curves.values()))


def best_released(routers: dict[str, Sizing]) -> str:
    """Return the policy of vllm-router that needs the fewest replicas. Its default wins a tie."""

    def rank(name: str) -> tuple[float, bool, float]:
        fewest = routers[name].fewest
        return routers[name].replicas, name != FIXED_TIES, -fewest.hit_rate if fewest else 0.0

    return min((name for name in routers if name != SPREAD_TIES), key=rank)


def beats(load: float, other: float) -> bool:
    return load > 0 and load >= WORTHWHILE * other
