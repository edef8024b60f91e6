"""The features: numbers from -1 to 1 that describe traffic and hold none of its content.

Sizes are ratios to the pool or to each other, and times are logarithms, so a selector carries over
to another pool and block size. A name ends in a version. A released name keeps its meaning for
good, since selector files ask for features by name: to change one, add a version.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numba.np.unsafe.ndarray import to_fixed_tuple

from wakman.arrays import Float32s, Floats, Int64s, Records
from wakman.cache.events import ADMIT, FINISH
from wakman.extensions import claim_name
from wakman.jit import gil_kernel, jitable
from wakman.policies.registry import Arm

HALF_LIVES = {"fast": 120.0, "slow": 600.0}
"""Each traffic feature comes twice, with its evidence halved after this many seconds."""

_HALF_LIVES = tuple(HALF_LIVES.values())
_LEAD_SCALE = 0.25

Feature = Callable[[Records, int], tuple[float, float]]
ADDED_FEATURES: dict[tuple[str, int], Feature] = {}
"""The registered features, by name and version."""


class Totals(NamedTuple):
    """Sums over a stretch of traffic. What is `known`, and `lru_hits`, come from the LRU shadow."""

    seconds: float
    requests: float
    prompt_tokens: float
    generated_tokens: float
    hit_tokens: float
    lru_hits: float
    busy_blocks: float
    continuing_requests: float
    continuing_tokens: float
    shared_requests: float
    shared_tokens: float
    log_idle: float
    log_idle_squared: float


TOTALS = len(Totals._fields)
_BUSY_BLOCKS = Totals._fields.index("busy_blocks")


class TrafficFeatures(NamedTuple):
    """docs/environment.md defines each of these."""

    arrival_gap: float
    turnover_time: float
    prompt_size: float
    output_share: float
    new_share: float
    continuing_share: float
    shared_share: float
    continuing_tokens: float
    shared_tokens: float
    reuse_time: float
    reuse_spread: float
    reuse_distance: float
    pressure: float
    hit_rate: float
    lru_hit_rate: float


def register_feature(name: str, version: int = 1) -> Callable[[Feature], Feature]:
    """Add a feature to the observations of every environment and monitor that is made later.

    The decorated function takes some `Events.records` and the pool's size in tokens. It returns a
    part and a whole, each a finite sum over those events. The feature is their ratio over the
    recent past, clipped to -1 and 1, and is observed as `NAME.fast.vN` and `NAME.slow.vN`.

    Args:
        name: A letter, followed by letters, digits or underscores.
        version: The N in the feature's names. Raise it when the meaning changes, since selector
            files ask for features by name.

    Returns:
        A decorator, which returns the function unchanged.

    Raises:
        WakmanError: From the decorator, if the name is malformed or taken.
    """

    def register(feature: Feature) -> Feature:
        claim_name("feature", name, TrafficFeatures._fields)
        ADDED_FEATURES[name, version] = feature
        return feature

    return register


def feature_names(arms: Sequence[Arm]) -> tuple[str, ...]:
    windowed = [*TrafficFeatures._fields, *(f"lead[{arm.name}]" for arm in arms)]
    names = [f"{name}.{window}" for window in HALF_LIVES for name in windowed]
    names += ["warmth", "time_on_arm", *(f"on[{arm.name}]" for arm in arms)]
    added = [f"{name}.{window}.v{n}" for window in HALF_LIVES for name, n in ADDED_FEATURES]
    return (*(f"{name}.v1" for name in names), *added)


@gil_kernel
def add_up(records: Records, lookups: Records, groups: int, sums: Floats) -> None:
    """Add events to the `Totals` that start `sums`, given the LRU shadow's lookup results."""
    busy_blocks = 0
    for index in range(len(records)):
        event, seen = records[index], lookups[index]
        admitted, known = event["kind"] == ADMIT, seen["known_tokens"]
        # A prefix that just one request has had is being continued. Any other known one is shared.
        continuing, shared = seen["uses"] == 1, seen["uses"] > 1
        log_idle = math.log1p(seen["idle_seconds"]) if continuing else 0.0
        busy_blocks += event["busy_blocks"] * admitted
        own = Totals(
            seconds=0.0,
            requests=1.0 * admitted,
            prompt_tokens=1.0 * event["prompt_tokens"] * admitted,
            generated_tokens=1.0 * event["generated_tokens"] * (event["kind"] == FINISH),
            hit_tokens=1.0 * event["hit_tokens"],
            lru_hits=1.0 * seen["hit_tokens"],
            busy_blocks=0.0,
            continuing_requests=1.0 * continuing,
            continuing_tokens=1.0 * known * continuing,
            shared_requests=1.0 * shared,
            shared_tokens=1.0 * known * shared,
            log_idle=known * log_idle,
            log_idle_squared=known * log_idle**2,
        )
        for field in range(TOTALS):
            sums[field] += own[field]
    sums[_BUSY_BLOCKS] += busy_blocks / groups


@gil_kernel
def add_hits(lookups: Records, shadows: Int64s, sums: Floats, products: Floats) -> None:
    """Add each arm's hits to `sums`, after its `Totals`, and their products in pairs."""
    arms = len(shadows)
    for event in range(lookups.shape[1]):
        for arm in range(arms):
            hits = 1.0 * lookups[shadows[arm], event]["hit_tokens"]
            sums[TOTALS + arm] += hits
            for other in range(arms):
                products[arm * arms + other] += hits * lookups[shadows[other], event]["hit_tokens"]


@gil_kernel
def fold(step: Floats, windows: Floats, seconds: float, halvings: float, power: int) -> None:
    """Discount each window's sums, and move the step's into them. Products have a `power` of 2.

    A window after those of `HALF_LIVES` is halved `halvings` times.
    """
    for window in range(len(windows)):
        is_timed = window < len(_HALF_LIVES)
        kept = math.pow(0.5, seconds / _HALF_LIVES[window] if is_timed else halvings) ** power
        for field in range(len(step)):
            windows[window, field] = windows[window, field] * kept + step[field]
    step[:] = 0


@gil_kernel
def describe(
    sums: Floats,
    capacity: int,
    block_size: int,
    written: float,
    arm: int,
    arm_seconds: float,
    out: Float32s,
) -> None:
    """Write the built-in features. A row of `sums` has a window's `Totals` and each arm's hits."""
    place, arms = 0, sums.shape[1] - TOTALS
    for window in range(len(sums)):
        totals = _totals_in(sums[window])
        for value in _describe(totals, capacity, block_size):
            place = put(out, place, value)
        for hits in sums[window, TOTALS:]:
            lead = ratio(hits - totals.lru_hits, totals.prompt_tokens * _LEAD_SCALE)
            place = put(out, place, lead)
    place = put(out, place, math.log1p(written / (capacity * block_size)) / math.log1p(16))
    place = put(out, place, math.log1p(arm_seconds / 60) / math.log1p(30))
    for index in range(arms):
        out[place + index] = index == arm


@jitable
def put(out: Float32s, place: int, value: float) -> int:
    """Write a feature, and return the next one's place."""
    out[place] = min(max(value, -1.0), 1.0)
    return place + 1


@jitable
def _totals_in(row: Floats) -> Totals:
    return Totals(*to_fixed_tuple(row, TOTALS))


@jitable
def written_tokens(totals: Totals) -> float:
    """Return the tokens that an LRU pool had to write, which no action changes."""
    return totals.prompt_tokens - totals.lru_hits + totals.generated_tokens


@jitable
def _describe(totals: Totals, capacity: int, block_size: int) -> TrafficFeatures:
    pool_tokens = capacity * block_size
    requests, prompts = totals.requests, totals.prompt_tokens
    turnover = ratio(totals.seconds * pool_tokens, written_tokens(totals))
    log_idle = ratio(totals.log_idle, totals.continuing_tokens)
    variance = ratio(totals.log_idle_squared, totals.continuing_tokens) - log_idle**2
    idle = math.expm1(log_idle)
    return TrafficFeatures(
        arrival_gap=log_scale(ratio(totals.seconds, requests), centre=1.0, decades=3.0),
        turnover_time=log_scale(turnover, centre=100.0, decades=2.0),
        prompt_size=log_scale(ratio(prompts, requests * pool_tokens), centre=0.01, decades=2.0),
        output_share=ratio(totals.generated_tokens, prompts + totals.generated_tokens),
        new_share=ratio(requests - totals.continuing_requests - totals.shared_requests, requests),
        continuing_share=ratio(totals.continuing_requests, requests),
        shared_share=ratio(totals.shared_requests, requests),
        continuing_tokens=ratio(totals.continuing_tokens, prompts),
        shared_tokens=ratio(totals.shared_tokens, prompts),
        reuse_time=log_scale(idle, centre=30.0, decades=2.0),
        reuse_spread=math.sqrt(max(variance, 0)) / 3,
        reuse_distance=log_scale(ratio(idle, turnover), centre=1.0, decades=2.0),
        pressure=ratio(totals.busy_blocks, requests * capacity),
        hit_rate=ratio(totals.hit_tokens, prompts),
        lru_hit_rate=ratio(totals.lru_hits, prompts),
    )


@jitable
def log_scale(value: float, centre: float, decades: float) -> float:
    """Map `centre` to 0, a value `decades` powers of ten away to 1 or -1, and no value to -1."""
    return math.log10(value / centre) / decades if value > 0 else -1.0


@jitable
def ratio(part: float, whole: float) -> float:
    # Evidence decays toward 0 in a lull, and must not be divided by once it has all but gone.
    return part / whole if whole > 1e-6 else 0.0
