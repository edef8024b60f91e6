"""The handle by which Python switches a gate's policy, changes its settings and reads its sums."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from wakman.admission.calls import STOCK, BoundAdmission
from wakman.admission.gate import CompiledGate, max_hold_in
from wakman.admission.policies.orders import Fcfs
from wakman.admission.policies.steered import Steered, Steering
from wakman.admission.policy import AdmissionPolicy
from wakman.admission.stats import AdmissionStats
from wakman.admission_config import AdmissionConfig
from wakman.arrays import NONE, Int64s
from wakman.cache.pool import CompiledPool
from wakman.cache.tier_handle import Tier
from wakman.jit import gil_kernel
from wakman.jit.structs import Struct
from wakman.names import STEP_TOKENS

AdmissionFactory = Callable[[], AdmissionPolicy]


class Gate:
    """A gate as Python sees it. Until a `switch` gives it a policy, it admits as stock does."""

    def __init__(
        self,
        pool: CompiledPool,
        slots: int,
        config: AdmissionConfig,
        step_tokens: int = STEP_TOKENS,
        tier: Tier | None = None,
        may_hold: bool = True,
    ) -> None:
        table = tier.pool.table if tier else None
        self.compiled = CompiledGate(pool, slots, config, step_tokens, table, may_hold)
        self.config, self.is_stock = config, True
        self.refuse_at = self.compiled.deadlines.next_refusal
        """A view of the time before which `refuse` need not be asked."""
        self._kept: dict[AdmissionFactory, BoundAdmission] = {}
        self.policy: AdmissionPolicy | None = None
        """The policy that governs."""

    def share_slots(self, other: "Gate") -> None:
        """Keep each request's records in another gate's arrays. Call this before any use.

        A request is at one gate at a time, and a fleet would else take memory for every pair.
        """
        own, theirs = self.compiled, other.compiled
        own.turns, own.staged_at = theirs.turns, theirs.staged_at
        own.paced.lacking = theirs.paced.lacking
        for name in ("entries", "tickets", "probe_blocks", "probe_keys", "depths"):
            setattr(own.queue, name, getattr(theirs.queue, name))

    def switch(self, policy: AdmissionFactory | None) -> None:
        compiled, target, self.policy = self.compiled, STOCK, None
        if policy is not None:
            if policy not in self._kept:
                buffers = compiled.queue.records, compiled.policy
                self._kept[policy] = BoundAdmission(policy(), *buffers)
            target, self.policy = self._kept[policy].target, self._kept[policy].policy
        compiled.policy.target[:] = target
        compiled.state["seconds"] = self.policy.seconds if self.policy else 0.0
        compiled.tally.needless_since[:] = math.inf
        compiled.state["is_fcfs"] = type(self.policy) is Fcfs
        compiled.reconsider()
        self.is_stock = policy is None

    def steer(self, steering: Steering | None) -> None:
        """Pass a controller's settings on, unless a guard or a pin has put another policy in."""
        if isinstance(self.policy, Steered):
            self.policy.steer(steering)
            self.compiled.state["seconds"] = self.policy.seconds

    @cached_property
    def struct(self) -> Any:
        """The gate for kernels that Python calls. A simulated replica has it in its own struct."""
        return Struct(self.compiled)

    def configure(self, config: AdmissionConfig) -> None:
        """Change the settings of a gate that is driven through `struct`."""
        self.config = config
        _set_max_hold(self.struct, max_hold_in(config))

    def may_cut(self) -> bool:
        """Tell whether the gate needs to be asked for chunks."""
        return self.compiled.policy.paces() or self.compiled.paced.count() > 0

    def stats(self) -> AdmissionStats:
        return AdmissionStats._make(self.compiled.tally.sums.item())

    def held_slots(self) -> Int64s:
        """Return the slots of the requests that have been held or passed, and still wait."""
        slots = np.flatnonzero(self.compiled.is_waiting())
        return slots[self.compiled.queue.tickets["is_held"][slots]]

    def held_back(self) -> set[int]:
        """Return the held slots while the policy starts none. Otherwise they may wait for room."""
        is_holding = not self.is_stock and self.compiled.state["choice"][0] == NONE
        return set(self.held_slots().tolist()) if is_holding else set()


@gil_kernel
def _set_max_hold(gate: CompiledGate, seconds: float) -> None:
    gate.set_max_hold(seconds)
