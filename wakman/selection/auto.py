"""`auto`, the default selector, which follows the shadows and the load and needs no training."""

from collections.abc import Sequence

from wakman.errors import require_positive
from wakman.names import DEFAULT_ARMS
from wakman.policies.registry import ArmSpec, names_admission, parse_arms
from wakman.selection.admission_rule import AdmissionRule
from wakman.selection.base import Selector
from wakman.selection.monitor import STEP_SECONDS, Monitor


class Auto(Selector):
    """The default selector, which leaves an arm only when another's shadow has a clear lead.

    `Auto` starts on `return_time` if that is an arm, since that policy evicts as LRU does until it
    has learned better, and otherwise on the first arm. The shadows' evidence fades with the traffic
    and not the clock, so that it adds up on a quiet server too.

    Shadows cannot value an order of admission. So where the arms name admission policies, `Auto`
    picks among those by the `AdmissionRule`.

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
        self._rule = AdmissionRule([arm.admission for arm in self.arms])

    def choose(self, monitor: Monitor) -> int:
        leader = self._follow_shadows(monitor)
        admits = monitor.may_admit and names_admission(self.arms)
        return self._follow_pressure(monitor, leader) if admits else leader

    def _follow_pressure(self, monitor: Monitor, leader: int) -> int:
        """Pick the admission policy, and among its arms one that evicts as the leader does."""
        current = self.arms[monitor.arm or 0].admission
        distances, reason = self._rule.distances(monitor.pressure, current)
        eviction = self.arms[leader].eviction
        least = min(distances)
        nearest = (at for at, distance in enumerate(distances) if distance == least)
        best = min(nearest, key=lambda at: self.arms[at].eviction != eviction)
        if self.arms[best].admission != self.arms[leader].admission:
            self.reason = reason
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
