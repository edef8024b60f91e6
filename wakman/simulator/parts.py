"""The parts of one replica that an arm governs."""

from dataclasses import dataclass

from wakman.admission.gate_handle import Gate
from wakman.cache.pool import PolicyFactory, Pool
from wakman.cache.tier_handle import Tier
from wakman.errors import WakmanError
from wakman.policies.registry import Arm


@dataclass
class ReplicaParts:
    pool: Pool
    tier: Tier | None = None
    gate: Gate | None = None
    _governing: PolicyFactory | None = None

    def switch(self, policy: PolicyFactory, now: float, warm: bool = True) -> None:
        """Where just the admission policy changes, the eviction policy runs on."""
        admission = policy.admission if isinstance(policy, Arm) else None
        if self.gate:
            self.gate.switch(admission)
        elif admission:
            raise WakmanError(f"to admit by {admission.name}, the replica needs a gate")
        before, self._governing = self._governing, policy
        if isinstance(policy, Arm):
            is_other = isinstance(before, Arm) and before != policy
            if warm and is_other and getattr(before, "eviction", None) == policy.eviction:
                return
            policy = policy.eviction
        self.pool.switch(policy, now, warm)
        if self.tier:
            self.tier.switch(policy, now, warm)
