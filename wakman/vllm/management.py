"""The hooks through which wakman changes what vLLM does: eviction in both tiers, and admission."""

from collections import deque
from collections.abc import Callable

from wakman.admission.stats import AdmissionStats
from wakman.admission_config import AdmissionConfig
from wakman.cache.tier import NO_TIER, Tier, TierShape
from wakman.control.log import logger, wall_time
from wakman.control.registry import Registry
from wakman.policies.registry import LRU, Arm, evictions_of, names_admission
from wakman.vllm.admission_hooks import AdmissionHooks
from wakman.vllm.connectors import doubt_about, keeps_lru, tier_blocks, unknown_connector
from wakman.vllm.internals import copies_of, tier_policy_of
from wakman.vllm.pool_hooks import PoolHooks
from wakman.vllm.protocols import VllmScheduler
from wakman.vllm.request_hooks import RequestHooks
from wakman.vllm.tier_hooks import TierHooks

_RECENT_SWITCHES = 50


class Management:
    """The managing hooks, which can attach and detach between any two steps, and start on LRU.

    `obstacle` returns what keeps them from attaching, if anything does.
    """

    def __init__(
        self,
        scheduler: VllmScheduler | None,
        requests: RequestHooks,
        registry: Registry,
        admission: AdmissionConfig,
        on_fault: Callable[[Exception], None],
        obstacle: Callable[[], str],
    ) -> None:
        self._scheduler, self.requests, self.registry = scheduler, requests, registry
        self._admission, self._on_fault, self._clock = admission, on_fault, requests.clock
        self._obstacle, self._connector = obstacle, ""
        self.tier_shape: TierShape | None = NO_TIER
        """The CPU tier, which is None behind a connector that we cannot model."""
        self.scheduling_policy = scheduler.policy.name.lower() if scheduler else None
        if scheduler:
            self._find_tier(scheduler)
        self.switches = 0
        self.recent_switches: deque[dict[str, str]] = deque(maxlen=_RECENT_SWITCHES)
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
        scheduler, requests, arms = self._scheduler, self.requests, self.registry.policies
        copying = copies_of(scheduler) if scheduler and requests.tier_policy else ()
        self.pool_hooks = PoolHooks(requests, self._on_fault, copying=copying)
        if scheduler and requests.tier_policy:
            pinned = LRU if keeps_lru(scheduler.vllm_config) else None
            self.tier_hooks = TierHooks(scheduler, requests, pinned, self._on_fault)
        self._evict_by(LRU, warm=False)
        for arm in [*evictions_of(arms.values()), LRU]:  # Each keeps its memory.
            self._evict_by(arm)
        if self.registry.has_gate:
            assert scheduler is not None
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

    def switch(self, arm: Arm, reason: str, warm: bool) -> None:
        """Hand over to another arm, and tell of that. While detached, do nothing."""
        if not self.pool_hooks or arm == self.arm:
            return
        before = self.arm.name
        self.hand_over(arm, warm)
        switch = {"time": wall_time(), "from": before, "to": arm.name, "reason": reason}
        self.recent_switches.append(switch)
        logger.info("wakman switched from %s to %s: %s.", before, arm.name, reason)
        self.switches += 1

    def start_anew(self) -> bool:
        """Follow a reset of the cache with a new table. Return False if detached."""
        if not self.pool_hooks:
            return False
        logger.warning("wakman emptied the prefix cache, as asked.")
        self.pool_hooks.start_anew()
        self.pool_hooks.switch(self.arm.eviction, self._clock())
        return True

    def hand_over(self, arm: Arm, warm: bool = True) -> None:
        if arm.eviction != self.arm.eviction or not warm:
            self._evict_by(arm.eviction, warm)
        if self.admission_hooks:
            self.admission_hooks.gate.switch(arm.admission)
        self.arm = arm

    def stats(self) -> AdmissionStats | None:
        """Return the gate's sums, for the worker. The gate holds the GIL while it changes them."""
        hooks = self.admission_hooks
        return hooks.gate.stats() if hooks else None

    def announce(self) -> None:
        if self._scheduler and self.tier:
            how = "keeps LRU, as asked" if keeps_lru(self._scheduler.vllm_config) else ""
            blocks, how = self.tier.pool.table.capacity, how or "evicts as the pool does"
            logger.info("wakman follows a CPU tier of %d blocks, which %s.", blocks, how)
        if not self.admission_hooks:
            return
        if not names_admission(self.registry.policies.values()):
            logger.info("wakman follows the queue for the selector, and reorders no request.")
        elif self.admission_hooks.may_hold:
            max_hold = self._admission.max_hold
            logger.info("wakman may reorder requests, and hold one for up to %g s.", max_hold)
        else:
            logger.warning("wakman may reorder requests, but holds none behind this KV connector.")

    def way_to_admit(self) -> str:
        """Tell an operator how to turn admission on, unless it is on. The worker calls this."""
        if reason := self._obstacle():
            return f"But wakman cannot manage this server, because {reason}"
        if self._connector:
            return f"But wakman holds no request behind {self._connector}"
        if not names_admission(self.registry.policies.values()):
            return "To turn it on, restart with WAKMAN_ARMS=serving"
        if not self.admission_hooks:
            return "To turn it on, set the mode to manage"
        if self.arm.admission:
            return ""
        return "The arm that governs has no admission policy: check the pin and the hold guard"

    def _find_tier(self, scheduler: VllmScheduler) -> None:
        self._connector = unknown_connector(scheduler.vllm_config, self.requests.layout)
        if self._connector:
            logger.warning("wakman %s.", doubt_about(self._connector))
            self.tier_shape = None
        elif blocks := tier_blocks(scheduler):
            is_ours = hasattr(tier_policy := tier_policy_of(scheduler), "hooks")
            self.requests.tier_policy = tier_policy if is_ours else None
            self.tier_shape = TierShape(blocks, is_ours and not keeps_lru(scheduler.vllm_config))

    def _evict_by(self, policy: Arm, warm: bool = True) -> None:
        assert self.pool_hooks is not None
        self.pool_hooks.switch(policy, self._clock(), warm)
        if self.tier:
            self.tier.switch(policy, self._clock(), warm)
