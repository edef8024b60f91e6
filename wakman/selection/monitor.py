"""Turns an engine's events into observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wakman.arrays import Float32s, Floats, Records
from wakman.cache.events import Events
from wakman.cache.layout import FULL, Layout, group_count
from wakman.cache.pool import Pool
from wakman.cache.size import pool_blocks
from wakman.errors import WakmanError, require_positive
from wakman.policies.registry import Arm
from wakman.selection import features
from wakman.selection.features import HALF_LIVES, Totals
from wakman.selection.feed import Feeder
from wakman.selection.shadow import Shadow

STEP_SECONDS = 30.0
SHADOW_TOKENS = 128

_LRU = Arm("lru")
_TOTALS = len(Totals._fields)
_FEWEST_SHADOW_BLOCKS = 2048


class Evidence(NamedTuple):
    """Discounted sums over the requests so far."""

    prompt_tokens: float
    hits: Floats
    """Hit tokens in each arm's shadow."""
    products: Floats
    """Of those hits, request by request, for each pair of arms. They give a lead's variance."""

    def lead(self, arm: int, over: int) -> tuple[float, float]:
        """One arm's hit rate less another's, and the standard error of that."""
        products, prompts = self.products, max(self.prompt_tokens, 1.0)
        variance = products[arm, arm] + products[over, over] - 2 * products[arm, over]
        return (self.hits[arm] - self.hits[over]) / prompts, math.sqrt(max(variance, 0)) / prompts


def shadow_stride(capacity: int, block_size: int, shadow_tokens: int | None) -> int:
    """A shadow's block is `shadow_tokens` long, or as near below as whole live blocks come."""
    if shadow_tokens is None:
        shadow_tokens = min(max(capacity * block_size // _FEWEST_SHADOW_BLOCKS, 1), SHADOW_TOKENS)
    require_positive("shadow_tokens", shadow_tokens)
    return min(max(shadow_tokens // block_size, 1), capacity)


class Monitor:
    """Watches one pool, with a shadow for each arm and always one for LRU."""

    def __init__(
        self,
        arms: Sequence[Arm],
        cache_tokens: int,
        block_size: int,
        shadow_tokens: int | None = SHADOW_TOKENS,
        now: float = 0.0,
        layout: Layout = FULL,
    ) -> None:
        self.arms = tuple(arms)
        self.capacity, self.block_size = pool_blocks(cache_tokens, block_size), block_size
        """For each group."""
        self.layout = layout
        self.arm: int | None = None
        """The arm that governed the last step, if one of `arms` did."""
        stride = shadow_stride(self.capacity, block_size, shadow_tokens)
        blocks = self.capacity // stride * group_count(layout)
        self._feeder = Feeder(stride)
        self._shadows = {
            arm.name: Shadow(Pool(blocks, block_size * stride, arm, layout=layout))
            for arm in [_LRU, *(arm for arm in arms if arm != _LRU)]
        }
        self._half_lives = np.array([*HALF_LIVES.values()])
        self._step = np.zeros(_TOTALS + len(arms))
        self._sums = np.zeros((len(HALF_LIVES), len(self._step)))
        self._step_products = np.zeros((len(arms), len(arms)))
        self._products = np.zeros((len(HALF_LIVES), len(arms), len(arms)))
        self.feature_names = features.feature_names(arms)
        self._added = dict(features.ADDED_FEATURES)
        self._step_added = np.zeros((len(self._added), 2))
        self._added_sums = np.zeros((len(HALF_LIVES), len(self._added), 2))
        self._now = self._arm_since = now
        self._written_tokens = 0.0

    def follow(self, events: Events) -> dict[str, Records]:
        """Take in some of the current step. Return each shadow's sightings, by its policy."""
        feed = self._feeder.feed(events)
        sightings = {name: shadow.follow(feed) for name, shadow in self._shadows.items()}
        hits = np.array([sightings[arm.name]["hit_tokens"] for arm in self.arms], np.float64)
        totals = features.total(events.records, sightings[_LRU.name])
        totals = totals._replace(busy_blocks=totals.busy_blocks / group_count(self.layout))
        self._step += [*totals, *hits.sum(1)]
        self._step_products += np.einsum("ar,br->ab", hits, hits)
        for index, ((name, _), feature) in enumerate(self._added.items()):
            sums = feature(events.records.copy(), self.capacity * self.block_size)
            if np.shape(sums) != (2,) or not np.isfinite(sums).all():
                raise WakmanError(f"the feature {name} must return two finite numbers")
            self._step_added[index] += sums
        return sightings

    def end_step(self, now: float, arm: int | None) -> Totals:
        """Close a step that `arm` governed, and return its sums."""
        self.note_arm(arm)
        self._step[Totals._fields.index("seconds")] = now - self._now
        totals = Totals(*self._step[:_TOTALS].tolist())
        kept = 0.5 ** (totals.seconds / self._half_lives)
        self._sums = self._sums * kept[:, None] + self._step
        self._products = self._products * kept[:, None, None] ** 2 + self._step_products
        self._added_sums = self._added_sums * kept[:, None, None] + self._step_added
        self._step[:] = self._step_products[:] = self._step_added[:] = 0
        self._written_tokens += features.written_tokens(totals)
        self._now = now
        return totals

    def note_arm(self, arm: int | None) -> None:
        if arm != self.arm:
            self.arm, self._arm_since = arm, self._now

    def clear_shadows(self, now: float) -> None:
        """The live cache was reset."""
        for shadow in self._shadows.values():
            shadow.pool.clear(now)

    def evidence(self, window: str) -> Evidence:
        """As of the last step's end. `window` is `fast` or `slow`."""
        index = list(HALF_LIVES).index(window)
        sums = self._sums[index]
        return Evidence(
            Totals(*sums[:_TOTALS]).prompt_tokens, sums[_TOTALS:], self._products[index]
        )

    def observation(self) -> Float32s:
        """As of the last step's end, in the order of `feature_names`."""
        values: list[float] = []
        for sums in self._sums.tolist():
            totals = Totals(*sums[:_TOTALS])
            values += features.describe(totals, self.capacity, self.block_size)
            values += features.leads(totals, sums[_TOTALS:])
        turnovers = self._written_tokens / (self.capacity * self.block_size)
        values.append(math.log1p(turnovers) / math.log1p(16))
        values.append(math.log1p((self._now - self._arm_since) / 60) / math.log1p(30))
        values += [index == self.arm for index in range(len(self.arms))]
        values += [features.ratio(*sums) for sums in self._added_sums.reshape(-1, 2).tolist()]
        return np.array(values, np.float32).clip(-1, 1)
