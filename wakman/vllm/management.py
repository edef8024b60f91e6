"""The hooks through which wakman changes what vLLM does: eviction in both tiers, and admission."""

from collections.abc import Callable
from typing import Any

from wakman.admission.stats import AdmissionStats
from wakman.admission_config import AdmissionConfig
from wakman.cache.tier import Tier
from wakman.control.log import logger
from wakman.control.registry import Registry
from wakman.policies.registry import LRU, Arm, evictions_of, names_admission
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.connectors import keeps_lru
from wakman.vllm.internals import copies_of
from wakman.vllm.pool_hooks import PoolHooks
from wakman.vllm.request_hooks import RequestHooks
from wakman.vllm.tier_hooks import TierHooks


class Management:
    """It can attach and detach between any two steps of the scheduler, and starts on LRU."""

    def __init__(
        self,
        scheduler: Any,
        requests: RequestHooks,
        registry: Registry,
        admission: AdmissionConfig,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._requests, self._registry = scheduler, requests, registry
        self._admission, self._on_fault, self._clock = admission, on_fault, requests.clock
        self.pool_hooks: PoolHooks | None = None
        self.tier_hooks: TierHooks | None = None
        self.admission_hooks: AdmissionHooks | None = None
        self.arm = LRU
        self._stats: AdmissionStats | None = None

    @property
    def tier(self) -> Tier | None:
        return self.tier_hooks.tier if self.tier_hooks else None

    def attach(self) -> None:
        """Take over the pool as it is, and bind every policy, which compiles it the first time."""
        scheduler, requests, arms = self._scheduler, self._requests, self._registry.policies
        copying = copies_of(scheduler) if requests.tier_policy else ()
        self.pool_hooks = PoolHooks(requests, self._on_fault, copying=copying)
        if requests.tier_policy:
            pinned = LRU if keeps_lru(scheduler.vllm_config) else None
            self.tier_hooks = TierHooks(scheduler, requests, pinned, self._on_fault)
        self._evict_by(LRU, warm=False)
        for arm in [*evictions_of(arms.values()), LRU]:  # Each keeps its memory.
            self._evict_by(arm)
        if self._registry.has_gate:
            self.admission_hooks = hooks = AdmissionHooks(
                scheduler, requests, self.pool_hooks, self._admission, self._on_fault, self.tier
            )
            for arm in [*arms.values(), LRU]:
                hooks.gate.switch(arm.admission)
            if self._stats:  # Their readers take them for sums since the start.
                hooks.gate.compiled.stats[...] = self._stats

    def detach(self) -> None:
        """Let every held request go, and leave eviction to vLLM."""
        self._stats = self.stats() or self._stats
        for part in (self.admission_hooks, self.tier_hooks, self.pool_hooks):
            if part:
                part.detach()
        self.pool_hooks = self.admission_hooks = self.tier_hooks = None
        self.arm = LRU

    def hand_over(self, arm: Arm, warm: bool = True) -> None:
        if arm.eviction != self.arm.eviction or not warm:
            self._evict_by(arm.eviction, warm)
        if self.admission_hooks:
            self.admission_hooks.gate.switch(arm.admission)
        self.arm = arm

    def stats(self) -> AdmissionStats | None:
        """The worker's thread calls this. The gate holds the GIL while it changes them."""
        hooks = self.admission_hooks
        return hooks.gate.stats() if hooks else None

    def announce(self) -> None:
        if self.tier:
            how = "keeps LRU, as asked" if keeps_lru(self._scheduler.vllm_config) else ""
            blocks, how = self.tier.pool.table.capacity, how or "evicts as the pool does"
            logger.info("wakman follows a CPU tier of %d blocks, which %s.", blocks, how)
        if not self.admission_hooks:
            return
        if not names_admission(self._registry.policies.values()):
            logger.info("wakman follows the queue for the selector, and reorders no request.")
        elif self.admission_hooks.may_hold:
            max_hold = self._admission.max_hold
            logger.info("wakman may reorder requests, and hold one for up to %g s.", max_hold)
        else:
            logger.warning("wakman may reorder requests, but holds none behind this KV connector.")

    def _evict_by(self, policy: Arm, warm: bool = True) -> None:
        assert self.pool_hooks is not None
        self.pool_hooks.switch(policy, self._clock(), warm)
        if self.tier:
            self.tier.switch(policy, self._clock(), warm)
