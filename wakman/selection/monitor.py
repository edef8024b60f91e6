"""The monitor, which turns an engine's events into the observations that a selector reads.

For each arm's eviction policy the monitor runs a *shadow*: a simulated pool that follows the same
requests. Features and shadow hits are summed in windows that fade exponentially.

Where the arm also governs a CPU tier, each policy has a shadow of that tier too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wakman.admission_config import AdmissionConfig
from wakman.arrays import NONE, Float32s, Floats, Int64s, Records
from wakman.cache.events import Events
from wakman.cache.layout import FULL, Layout, group_count
from wakman.cache.pool import Pool
from wakman.cache.size import Shape, pool_blocks, shape_of
from wakman.errors import WakmanError, require_positive, unknown
from wakman.policies.registry import LRU, Arm, evictions_of
from wakman.selection import features
from wakman.selection.features import HALF_LIVES, TOTALS, Totals
from wakman.selection.feed import Feeder
from wakman.selection.forgetting import half_lives
from wakman.selection.pressure import LOAD_FEATURES, Pressure
from wakman.selection.shadow import LOOKUP, Shadows
from wakman.selection.tier_shadow import TierShadow
from wakman.traffic.timing import Timing

STEP_SECONDS = 30.0
SHADOW_TOKENS = 128

_SECONDS, _PROMPT_TOKENS = map(Totals._fields.index, ("seconds", "prompt_tokens"))
_WINDOWS = {name: index for index, name in enumerate([*HALF_LIVES, "traffic"])}
_MIN_SHADOW_BLOCKS = 2048


class Evidence(NamedTuple):
    """The shadows' hits so far, as sums in which older requests count less."""

    prompt_tokens: float
    """The prompt tokens of those requests."""
    hits: Floats
    """The hit tokens in each arm's shadow, of the pool and a CPU tier together."""
    products: Floats
    """The products of those hits, request by request, for each pair of arms."""

    def lead(self, arm: int, over: int) -> tuple[float, float]:
        """Compare the shadows of two arms, which are given as indices into `Monitor.arms`.

        Returns:
            The hit rate of `arm` less that of `over`, as a share of prompt tokens, and the standard
            error of that difference.
        """
        hits, product, prompts = self.hits.item, self.products.item, max(self.prompt_tokens, 1.0)
        variance = product(arm, arm) + product(over, over) - 2 * product(arm, over)
        return (hits(arm) - hits(over)) / prompts, math.sqrt(max(variance, 0)) / prompts


class EngineModel(NamedTuple):
    """What a selector needs in order to simulate an engine that batches."""

    timing: Timing
    admission: AdmissionConfig


def shadow_stride(capacity: int, block_size: int, shadow_tokens: int | None) -> int:
    """Return the live blocks in a shadow's block, which has at most `shadow_tokens` if it can."""
    if shadow_tokens is None:
        shadow_tokens = min(max(capacity * block_size // _MIN_SHADOW_BLOCKS, 1), SHADOW_TOKENS)
    require_positive("shadow_tokens", shadow_tokens)
    return min(max(int(shadow_tokens // block_size), 1), capacity)


class Monitor:
    """A selector's view of one pool, with a shadow for LRU and for each arm's eviction policy.

    wakman makes the monitor, and passes it to `Selector.choose`. All that it reports is as of the
    end of the last step.

    Attributes:
        arms: The selector's arms.
        arm: The index of the arm that governed the last step, or None if none of `arms` did.
        capacity: The pool's blocks for each cache group.
        block_size: The tokens in a block.
        layout: The pool's cache groups.
        feature_names: The names of the values in `observation()`.
        pressure: The load on the engine, which is measured only where it has an admission gate.
        may_admit: False while an operator has turned admission off, so that only eviction counts.
    """

    def __init__(
        self,
        arms: Sequence[Arm],
        cache_tokens: int,
        block_size: int,
        shadow_tokens: int | None = SHADOW_TOKENS,
        now: float = 0.0,
        layout: Layout = FULL,
        ample_blocks: int | None = None,
        model: EngineModel | None = None,
        tier_blocks: int = 0,
    ) -> None:
        self.arms, self.model = tuple(arms), model
        self.capacity, self.block_size = pool_blocks(cache_tokens, block_size), block_size
        self.layout = layout
        self.arm: int | None = None
        self.pressure, self.may_admit = Pressure(), True
        stride = shadow_stride(self.capacity, block_size, shadow_tokens)
        # A shadow far larger than the traffic would evict nothing either, and only take memory.
        most = 4 * (ample_blocks or self.capacity) * group_count(layout)
        blocks = min(shape_of(cache_tokens, block_size * stride, layout).capacity, most)
        self._feeder = Feeder(stride)
        shadowed = evictions_of([LRU, *arms])
        self.shadow_names = [arm.name for arm in shadowed]
        in_tier = min(tier_blocks, most) if ample_blocks else tier_blocks
        self.tier_shadows = [
            TierShadow(Shape(in_tier, block_size, layout), arm, stride)
            for arm in shadowed
            if in_tier
        ]
        self.shadows = Shadows(
            *(Pool(blocks, block_size * stride, arm, layout=layout) for arm in shadowed),
            tiers=[each.tier for each in self.tier_shadows],
        )
        self._no_lookups = self._lookups = np.empty((len(shadowed), 0), LOOKUP)
        self._lru_loads = np.zeros(0, np.int64)
        self._shadow_of = np.array([shadowed.index(arm.eviction) for arm in arms])
        self._step = np.zeros(TOTALS + len(arms))
        self._sums = np.zeros((len(_WINDOWS), len(self._step)))
        self._step_both, self._sums_both = np.zeros_like(self._step), np.zeros_like(self._sums)
        """The hits in both tiers. Features and rewards keep to those in the pool."""
        self._step_products = np.zeros(len(arms) ** 2)
        self._products = np.zeros((len(_WINDOWS), len(arms) ** 2))
        self.feature_names = features.feature_names(arms)
        self._places = {name: at for at, name in enumerate([*self.feature_names, *LOAD_FEATURES])}
        self._added = dict(features.ADDED_FEATURES)
        self._step_added = np.zeros(2 * len(self._added))
        self._added_sums = np.zeros((len(HALF_LIVES), 2 * len(self._added)))
        self.now = self._arm_since = now
        """When the last step ended."""
        self._written_tokens = 0.0

    def follow(self, events: Events) -> Records:
        """Take in some of the current step. Return the lookup results of each of `shadow_names`."""
        lookups = self._no_lookups
        if len(events.records):
            lookups = self._lookups = self.shadows.follow(self._feeder.feed(events))
            features.add_up(events.records, lookups[0], group_count(self.layout), self._step)
            products = self._step_products
            if self.tier_shadows:
                both = lookups.copy()
                for shadow, hits in zip(self.tier_shadows, both["hit_tokens"], strict=True):
                    hits[:] += shadow.follow(events, hits)
                self._lru_loads = both["hit_tokens"][0] - lookups["hit_tokens"][0]
                features.add_hits(both, self._shadow_of, self._step_both, products)
                products = np.zeros_like(products)  # Only the evidence has a use for products.
            features.add_hits(lookups, self._shadow_of, self._step, products)
        for index, ((name, _), feature) in enumerate(self._added.items()):
            sums = feature(events.records.copy(), self.capacity * self.block_size)
            if np.shape(sums) != (2,) or not np.isfinite(sums).all():
                raise WakmanError(f"the feature {name} must return two finite numbers")
            self._step_added[2 * index : 2 * index + 2] += sums
        return lookups

    def under_lru(self) -> tuple[Int64s, Int64s]:
        """Return the hits and the loads in the LRU shadows, for each of the last events."""
        hits = self._lookups["hit_tokens"][0]
        return hits, self._lru_loads if self.tier_shadows else np.zeros(len(hits), np.int64)

    def end_step(self, now: float, arm: int | None) -> tuple[Totals, list[float]]:
        """Close a step that `arm` governed. Return its sums, and the hits of each arm's shadow."""
        self.note_arm(arm)
        self._step[_SECONDS] = seconds = float(now - self.now)
        sums = self._step.tolist()
        totals = Totals._make(sums[:TOTALS])
        written = features.written_tokens(totals)
        self._fold(seconds, half_lives(totals.requests, written, self.capacity * self.block_size))
        self._written_tokens += written
        self.now = now
        return totals, sums[TOTALS:]

    def skip(self, seconds: float) -> None:
        """Let the evidence fade for these seconds of a lull.

        The sum of seconds stays as it is, since in a long lull it gains as much as it loses.
        """
        counted = self._sums[:, _SECONDS].copy()
        self._fold(seconds, 0.0)
        self._sums[:, _SECONDS] = counted
        self.now += seconds

    def note_arm(self, arm: int | None) -> None:
        if arm != self.arm:
            self.arm, self._arm_since = arm, self.now

    def leader(self) -> int:
        """Return the arm whose shadow of the pool has the most hits in the slow window."""
        return int(self._sums[_WINDOWS["slow"], TOTALS:].argmax())

    def evidence(self, window: str) -> Evidence:
        """Return the shadows' hits in one window, in the pool and any CPU tier together.

        Args:
            window: `fast` or `slow`, in which evidence halves every 120 or 600 seconds, or
                `traffic`, in which it fades with the requests and tokens that are served.

        Raises:
            WakmanError: If the window is none of these.
        """
        if window not in _WINDOWS:
            raise unknown("window", window, _WINDOWS)
        index = _WINDOWS[window]
        hits = (self._sums_both if self.tier_shadows else self._sums)[index, TOTALS:].copy()
        products = self._products[index].copy().reshape(len(self.arms), -1)
        return Evidence(self._sums.item(index, _PROMPT_TOKENS), hits, products)

    def totals(self) -> Totals:
        """Return the sums of the fast window, as of the last step's end."""
        return Totals._make(self._sums[_WINDOWS["fast"], :TOTALS].tolist())

    def observation(self, with_load: bool = False) -> Float32s:
        """Return the features, each from -1 to 1, in the order of `feature_names`.

        Args:
            with_load: Whether to append the features of the load, which are constant unless the
                engine has an admission gate.
        """
        count, written = len(self.feature_names), self._written_tokens
        out = np.empty(len(self._places) if with_load else count, np.float32)
        arm = NONE if self.arm is None else self.arm
        arm_seconds = float(self.now - self._arm_since)
        timed = self._sums[: len(HALF_LIVES)]
        features.describe(timed, self.capacity, self.block_size, written, arm, arm_seconds, out)
        if self._added:
            ratios = [features.ratio(*sums) for sums in self._added_sums.reshape(-1, 2).tolist()]
            out[count - len(ratios) : count] = np.clip(ratios, -1, 1)
        if with_load:
            self.pressure.describe(out[count:])
        return out

    def values(self, names: Sequence[str]) -> Float32s:
        """Return the features of these names, which may include those of the load.

        Raises:
            KeyError: If no feature has one of the names.
        """
        places = [self._places[name] for name in names]
        return self.observation(max(places, default=0) >= len(self.feature_names))[places]

    def _fold(self, seconds: float, halvings: float) -> None:
        features.fold(self._step, self._sums, seconds, halvings, 1)
        features.fold(self._step_products, self._products, seconds, halvings, 2)
        if self.tier_shadows:
            features.fold(self._step_both, self._sums_both, seconds, halvings, 1)
        self.pressure.fold(seconds)
        if self._added:
            features.fold(self._step_added, self._added_sums, seconds, halvings, 1)
