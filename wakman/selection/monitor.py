"""Turns an engine's events into observations."""

import math
from collections.abc import Sequence

import numpy as np

from wakman.arrays import Float32s
from wakman.cache.events import Events
from wakman.cache.size import pool_blocks
from wakman.errors import require_positive
from wakman.policies.registry import Arm
from wakman.selection import features
from wakman.selection.features import HALF_LIVES, Totals
from wakman.selection.shadow import Shadow, make_feed

STEP_SECONDS = 30.0
SHADOW_TOKENS = 128

_LRU = Arm("lru")
_TOTALS = len(Totals._fields)


class Monitor:
    """Watches one pool from its start, with a shadow for each arm and always one for LRU."""

    def __init__(
        self,
        arms: Sequence[Arm],
        cache_tokens: int,
        block_size: int,
        shadow_tokens: int = SHADOW_TOKENS,
    ) -> None:
        """A shadow's block is `shadow_tokens` long, or as near below as whole live blocks come."""
        require_positive("shadow_tokens", shadow_tokens)
        self._arms = tuple(arms)
        self._capacity, self._block_size = pool_blocks(cache_tokens, block_size), block_size
        self._stride = min(max(shadow_tokens // block_size, 1), self._capacity)
        self._shadows = [
            (arm, Shadow(self._capacity // self._stride, block_size * self._stride, arm))
            for arm in [_LRU, *(arm for arm in arms if arm != _LRU)]
        ]
        self._sums = np.zeros((len(HALF_LIVES), _TOTALS + len(arms)))
        self._half_lives = np.array([*HALF_LIVES.values()])[:, None]
        self._now = self._arm_since = self._written_tokens = 0.0
        self._arm: int | None = None

    def update(self, events: Events, now: float, arm: int) -> Totals:
        """Take in what happened since the last call, all of it under `arm`. Return its sums."""
        if arm != self._arm:
            self._arm, self._arm_since = arm, self._now
        feed = make_feed(events, self._stride)
        sightings = {arm.name: shadow.follow(feed) for arm, shadow in self._shadows}
        totals = features.total(events.records, sightings[_LRU.name], now - self._now)
        self._sums *= 0.5 ** (totals.seconds / self._half_lives)
        self._sums += [*totals, *(sightings[arm.name]["hit_tokens"].sum() for arm in self._arms)]
        self._written_tokens += features.written_tokens(totals)
        self._now = now
        return totals

    def observation(self) -> Float32s:
        """In the order of `feature_names(arms)`."""
        values: list[float] = []
        for sums in self._sums.tolist():
            totals = Totals(*sums[:_TOTALS])
            values += features.describe(totals, self._capacity, self._block_size)
            values += features.leads(totals, sums[_TOTALS:])
        turnovers = self._written_tokens / (self._capacity * self._block_size)
        values.append(math.log1p(turnovers) / math.log1p(16))
        values.append(math.log1p((self._now - self._arm_since) / 60) / math.log1p(30))
        values += [index == self._arm for index in range(len(self._arms))]
        return np.array(values, np.float32).clip(-1, 1)
