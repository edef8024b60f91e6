"""The hooks through which wakman changes what vLLM does: eviction in both tiers, and admission."""

from collections import deque
from collections.abc import Callable

import numpy as np

from wakman.admission.policies.steered import Steering
from wakman.admission.readings import waits_in
from wakman.admission.stats import AdmissionStats
from wakman.admission_config import AdmissionConfig, hold_in_words
from wakman.arrays import Floats, Int64s, Records
from wakman.cache.tier import NO_TIER, TierShape
from wakman.cache.tier_handle import Tier
from wakman.control.log import describe, logger, wall_time
from wakman.control.registry import Registry
from wakman.errors import WakmanError
from wakman.policies.registry import LRU, Arm, evictions_of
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
        self.admits, self.admission_obstacle = registry.admits, ""
        self._sums: tuple[Records, Int64s] | None = None
        """Those of the last gate. Their readers take them for sums since the start."""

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
        for arm in [*evictions_of(arms.values()), LRU]:
            self._evict_by(arm)
        self.pool_hooks.pool.drop_spares()
        if self.tier:
            self.tier.pool.drop_spares()
        if self._needs_gate():
            self._attach_gate()

    def prepare_admission(self) -> None:
        """Compile the gate while attached, so that turning admission on later stalls nothing."""
        if not self.admission_hooks:
            try:
                self._attach_gate()
            except Exception as error:
                self.admission_obstacle = describe(error)
            self._detach_gate()
            self._sums = None

    def set_admission(self, admits: bool, config: AdmissionConfig) -> None:
        """Turn admission on or off, and change its settings. Off, its hooks are gone."""
        if admits and self.admission_obstacle:
            logger.warning("wakman leaves admission off, because %s.", self.admission_obstacle)
            admits = False
        if (admits, config) == (self.admits, self._admission):
            return
        self.admits, self._admission = admits, config
        if not admits:
            self.switch(self.arm.eviction, "admission is off", warm=True)
        if not self._needs_gate():
            self._detach_gate()
        elif self.admission_hooks:
            self.admission_hooks.gate.configure(config)
        elif self.pool_hooks:
            self._attach_gate()
        if self.pool_hooks:
            self._announce_admission()

    def detach(self) -> None:
        """Let every held request go, and leave eviction to vLLM."""
        self._detach_gate()
        for part in (self.tier_hooks, self.pool_hooks):
            if part:
                part.detach()
        self.pool_hooks = self.tier_hooks = None
        self.arm = LRU

    def switch(self, arm: Arm, reason: str, warm: bool) -> None:
        """Hand over to another arm, and tell of that. While detached, do nothing."""
        arm = arm if self.admits else arm.eviction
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

    def steer(self, steering: Steering | None) -> None:
        if self.admission_hooks:
            self.admission_hooks.gate.steer(steering)

    def stats(self) -> AdmissionStats | None:
        """Return the gate's sums, for the worker. The gate holds the GIL while it changes them."""
        hooks = self.admission_hooks
        return hooks.gate.stats() if hooks else None

    def waits(self) -> Floats:
        """Return the waits so far of the requests in the gate's queue, for the worker."""
        hooks = self.admission_hooks
        return waits_in(hooks.gate, self._clock()) if hooks else np.zeros(0)

    def announce(self) -> None:
        if self._scheduler and self.tier:
            how = "keeps LRU, as asked" if keeps_lru(self._scheduler.vllm_config) else ""
            blocks, how = self.tier.pool.table.capacity, how or "evicts as the pool does"
            logger.info("wakman follows a CPU tier of %d blocks, which %s.", blocks, how)
        if self.admission_hooks:
            self._announce_admission()

    def way_to_admit(self) -> str:
        """Tell an operator how to turn admission on, unless it is on. The worker calls this."""
        if reason := self._obstacle():
            return f"But wakman cannot manage this server, because {reason}"
        if self._connector:
            return f"But wakman holds no request behind {self._connector}"
        if self.admission_obstacle:
            return f"But wakman cannot admit on this server, because {self.admission_obstacle}"
        if not self.admits:
            return "To turn it on, set admission to true, or start with WAKMAN_ARMS=serving"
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

    def _needs_gate(self) -> bool:
        """A selector may need a gate only for the features of the load."""
        return self.admits or (self.registry.has_gate and not self.registry.admits)

    def _attach_gate(self) -> None:
        if self._scheduler is None:
            raise WakmanError("admission needs vLLM's scheduler")
        assert self.pool_hooks is not None
        hooks = self._scheduler, self.requests, self.pool_hooks
        self.admission_hooks = AdmissionHooks(*hooks, self._admission, self._on_fault, self.tier)
        gate, arms = self.admission_hooks.gate, self.registry.policies.values()
        for policy in [*(arm.admission for arm in arms), *self.registry.rule.choices, None]:
            gate.switch(policy)
        gate.configure(self._admission)
        if self._sums:
            gate.compiled.tally.sums[:], gate.compiled.tally.hold_counts[:] = self._sums

    def _detach_gate(self) -> None:
        if self.admission_hooks:
            tally = self.admission_hooks.gate.compiled.tally
            self._sums = tally.sums, tally.hold_counts
            self.admission_hooks.detach()
        self.admission_hooks = None

    def _announce_admission(self) -> None:
        if not self.admission_hooks:
            logger.info("wakman leaves admission stock.")
        elif not self.admits:
            logger.info("wakman follows the queue for the selector, and reorders no request.")
        elif self.admission_hooks.may_hold:
            bound = hold_in_words(self._admission.max_hold)
            logger.info("wakman may reorder and pace requests, and hold one for %s.", bound)
        else:
            logger.warning("wakman may reorder requests, but holds none behind this KV connector.")
