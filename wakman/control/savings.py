"""The savings: what the live pool gained on LRU, and what each arm would have."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wakman.arrays import Floats, Int64s, Records
from wakman.cache.events import ADMIT, Events
from wakman.cache.size import Shape
from wakman.control.breakdown import Breakdown
from wakman.control.prefill_account import PrefillAccount
from wakman.control.samples import Notes


class Savings:
    """The sums, where stock has a CPU tier of `cpu_blocks` too, or with None an unknown one."""

    def __init__(
        self, shape: Shape, breakdown: Breakdown | None = None, cpu_blocks: int | None = 0
    ) -> None:
        self._tier = shape._replace(capacity=cpu_blocks) if cpu_blocks else None
        self._breakdown = breakdown
        self._prompt_tokens = self._hit_tokens = self._lru_hit_tokens = 0
        self._by_arm: dict[str, Counter[str]] = {}
        self.prefill: PrefillAccount | None = None
        """A server sets this. A guard alone has no use for it."""
        self._is_known = cpu_blocks is not None
        self._loaded_tokens = self._lru_loaded_tokens = 0

    def count(
        self,
        events: Events,
        stock: tuple[Int64s, Int64s],
        lookups: Mapping[str, Records],
        notes: Notes | None,
        loads_of: Callable[[Events], Int64s],
    ) -> tuple[Floats, int]:
        """Count the comparable admissions, given the hits and the loads that `stock` has for them.

        Return their leads on stock, in both tiers together, and their prompt tokens.
        """
        comparable, (lru_hits, lru_loads) = notes.comparable if notes else True, stock
        counted = comparable & (events.records["kind"] == ADMIT)
        loads = lru_loads
        if self._tier:
            loads, lru_loads = loads_of(events) * counted, lru_loads * counted
            self._loaded_tokens += int(loads.sum())
            self._lru_loaded_tokens += int(lru_loads.sum())
        lru_hits = lru_hits * comparable
        if self._breakdown and notes:
            self._breakdown.count(events, notes, counted, lru_hits)
        hits = events.records["hit_tokens"] * comparable
        if self.prefill:
            prompts = events.records["prompt_tokens"]
            ours, stocks = (hits + loads)[counted], (lru_hits + lru_loads)[counted]
            self.prefill.count(prompts[counted], ours, stocks)
        prompt_tokens = int(events.records["prompt_tokens"] @ counted)
        self._prompt_tokens += prompt_tokens
        self._hit_tokens += int(hits.sum())
        self._lru_hit_tokens += int(lru_hits.sum())
        shadow_hits = {name: int(seen["hit_tokens"] @ counted) for name, seen in lookups.items()}
        for name, arm_hits in shadow_hits.items():
            self._by_arm.setdefault(name, Counter()).update(
                prompt_tokens=prompt_tokens,
                hit_tokens=arm_hits,
                tokens_saved=arm_hits - shadow_hits["lru"],
            )
        leads = (hits + loads - lru_hits - lru_loads).astype(np.float64)
        if hits @ ~counted:  # A server's client learns of a request's hits only at its end.
            leads = np.bincount(np.unique(events.records["request"], return_inverse=True)[1], leads)
        return leads, prompt_tokens

    def report(self) -> dict[str, Any]:
        hits, loads = (
            self._hit_tokens - self._lru_hit_tokens,
            self._lru_loaded_tokens - self._loaded_tokens,
        )
        return {
            "tokens_saved": hits,
            "prefill_tokens_saved": hits - loads if self._is_known else None,
            "loaded_tokens_saved": loads if self._is_known else None,
            "cpu_tier": self._tier
            and {
                "tokens": self._tier.cache_tokens,
                "hit_tokens": self._loaded_tokens,
                "lru_hit_tokens": self._lru_loaded_tokens,
            },
            "compared": {
                "prompt_tokens": self._prompt_tokens,
                "hit_tokens": self._hit_tokens,
                "lru_hit_tokens": self._lru_hit_tokens,
            },
            "shadows": {
                name: {**sums, "hit_rate": sums["hit_tokens"] / max(sums["prompt_tokens"], 1)}
                for name, sums in self._by_arm.items()
            },
        }
