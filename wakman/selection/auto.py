"""`auto`, the default selector, which follows the shadows and the load and needs no training."""

import math
from collections.abc import Sequence

from wakman.errors import require_positive
from wakman.names import DEFAULT_ARMS
from wakman.policies.registry import Arm, ArmSpec, names_admission, parse_arms
from wakman.selection.base import Selector
from wakman.selection.features import HALF_LIVES
from wakman.selection.monitor import STEP_SECONDS, Monitor

_CROWDED_DEMAND, _CROWDED_WAIT = 0.8, 0.5
_HORIZON = 0.5  # A share of the time in which the engine could compute a whole pool.
_ORDER_ALONE = 3.0  # With a shorter horizon, a policy only reorders and holds next to nothing.
_FIRST_HORIZON, _HYSTERESIS = 30.0, 0.15
_OTHER, _STOCK = 50.0, 100.0  # These distances exceed any between two horizons.


class Auto(Selector):
    """The default selector, which leaves an arm only when another's shadow has a clear lead.

    `Auto` starts on `return_time` if that is an arm, since that policy evicts as LRU does until it
    has learned better, and otherwise on the first arm. The shadows' evidence fades with the traffic
    and not the clock, so that it adds up on a quiet server too.

    Shadows cannot value an order of admission. So where the arms name admission policies, `Auto`
    admits as stock vLLM does unless the pool is crowded or requests queue. It then reserves room
    further ahead the more a miss costs, since keeping a prefix for t seconds pays if recomputing it
    would take longer.

    Args:
        arms: The name of a set of arms, or a list of arms or their names.
        margin: The lead that a switch needs, as a share of prompt tokens.
        confidence: The standard errors by which the lead must exceed `margin`.
        step_seconds: The time between two choices.

    Raises:
        WakmanError: If an arm is unknown or repeated, or a number is out of range.
    """

    shadow_tokens = None
    guarded = True

    def __init__(
        self,
        arms: str | Sequence[ArmSpec] = DEFAULT_ARMS,
        margin: float = 0.002,
        confidence: float = 3.0,
        step_seconds: float = STEP_SECONDS,
    ) -> None:
        require_positive("margin", margin, or_zero=True)
        require_positive("confidence", confidence, or_zero=True)
        require_positive("step_seconds", step_seconds)
        self.arms = parse_arms(arms)
        self.margin, self.confidence, self.step_seconds = margin, confidence, step_seconds
        self._horizons = [_horizon_of(arm) for arm in self.arms]

    def choose(self, monitor: Monitor) -> int:
        leader = self._follow_shadows(monitor)
        return self._follow_pressure(monitor, leader) if names_admission(self.arms) else leader

    def _follow_pressure(self, monitor: Monitor, leader: int) -> int:
        """Pick the admission policy, and among its arms one that evicts as the leader does."""
        pressure = monitor.pressure
        demand = max(map(pressure.demand, HALF_LIVES))
        wait = max(map(pressure.wait_seconds, HALF_LIVES))
        refill = pressure.refill_seconds("slow")
        # With no evidence yet, assume a crowd: that is safe, since an empty pool holds nothing
        # back.
        is_crowded = demand > _CROWDED_DEMAND or wait > _CROWDED_WAIT or not refill
        wanted = _HORIZON * refill or _FIRST_HORIZON
        if pressure.pause_seconds("slow") < refill:  # Even the shortest horizon then pays.
            wanted = max(wanted, 3 * _ORDER_ALONE)

        def distance_of(index: int) -> tuple[float, bool]:
            arm, horizon = self.arms[index], self._horizons[index]
            distance = _OTHER if arm.admission else _STOCK * is_crowded
            if is_crowded and horizon:
                distance = abs(math.log(max(wanted, _ORDER_ALONE) / horizon))
                distance -= _HYSTERESIS * (horizon == self._horizons[monitor.arm or 0])
            return distance, arm.eviction != self.arms[leader].eviction

        best = min(range(len(self.arms)), key=distance_of)
        if self.arms[best].admission != self.arms[leader].admission:
            self.reason = (
                f"requests need {demand:.0%} of the pool and wait {wait:.1f} s, "
                f"and to compute all of the pool takes {refill:.3g} s"
                if refill
                else "no load has been measured yet, and an empty pool holds no request back"
            )
        return best

    def _follow_shadows(self, monitor: Monitor) -> int:
        policies = [arm.policy for arm in self.arms]
        first = policies.index("return_time") if "return_time" in policies else 0
        current = first if monitor.arm is None else monitor.arm
        evidence = monitor.evidence("traffic")
        leads = [evidence.lead(arm, over=current) for arm in range(len(self.arms))]
        assured = [lead - self.confidence * error for lead, error in leads]
        best = assured.index(max(assured))
        if assured[best] <= self.margin:
            self.reason = "no other arm has a clear lead"
            return current
        lead, error = leads[best]
        self.reason = (
            f"its shadow leads that of {self.arms[current].eviction.name} "
            f"by {100 * lead:.1f} ± {100 * error:.1f} points"
        )
        return best


def _horizon_of(arm: Arm) -> float | None:
    """Return how far ahead an arm keeps room, or None if its policy is of another kind."""
    if arm.admission and arm.admission.policy in ("least_work", "reserve"):
        return max(arm.admission().seconds, _ORDER_ALONE)
    return None
