"""What a plan has found: the load that each set-up carries, and the replicas that it needs."""

from dataclasses import dataclass
from typing import NamedTuple

STOCK, EVICTION, ADMISSION = WAYS = ("stock", "eviction", "admission")
"""A server runs stock vLLM, `auto` over the default arms, or `auto` over `arms=serving`."""

WORTHWHILE = 1.08
"""Capacities are found to 4%, so a smaller ratio than this counts as a tie."""


class Setup(NamedTuple):
    way: str
    cache_tokens: int
    cpu_tokens: int
    router: str
    slowdown: float = 1.0
    """Steps take this many times as long as the costs say."""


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


@dataclass(frozen=True)
class Capacities:
    today: Trial
    """Stock, on today's set-up and under today's load."""
    admitting: Trial | None
    """The same with admission, if stock fails the SLO."""
    by_users: bool
    ways: dict[str, Sizing]
    memories: list[tuple[Setup, Sizing, Sizing]]
    routers: list[tuple[Setup, Sizing, Sizing]]
    """Each change to today's set-up, under stock and under the `best` way."""
    spreads: dict[str, tuple[Sizing, Sizing]]
    """For those two ways, with steps that are slower and faster by `cost_error`."""
    cost_error: float

    @property
    def best(self) -> str:
        return best_way(self.ways)

    def trials(self) -> list[Trial]:
        changes = (each for _, *both in (*self.memories, *self.routers) for each in both)
        spread = (each for both in self.spreads.values() for each in both)
        sizings = (*self.ways.values(), *changes, *spread)
        trials = {trial for each in sizings for trial in each.trials}
        return sorted(trials.union(filter(None, (self.today, self.admitting))))


def beats(load: float, other: float) -> bool:
    return load > 0 and load >= WORTHWHILE * other


def best_way(ways: dict[str, Sizing]) -> str:
    """Return the better way to run wakman. Admission has a price, so it must gain to be chosen."""
    if ADMISSION not in ways:
        return STOCK
    return ADMISSION if beats(ways[ADMISSION].load, ways[EVICTION].load) else EVICTION
