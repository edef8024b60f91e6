"""Two selectors with no learning, which show how much of a learner's gain a plain rule gets."""

import math
from collections.abc import Sequence

from wakman.errors import WakmanError, require_positive, unknown
from wakman.policies.registry import Arm, ArmSpec, names_admission, parse_arm, parse_arms
from wakman.selection.base import Selector
from wakman.selection.features import feature_names
from wakman.selection.monitor import STEP_SECONDS, Monitor
from wakman.selection.pressure import LOAD_FEATURES

# `python -m wakman.scripts.research.tune_rules` finds these defaults.
_SHORT, _MIDDLE, _LONG = (f"return_time+reserve(seconds={seconds})" for seconds in (10, 30, 70))
_SERVING_PAIR, _SERVING_SHARE = (_SHORT, _MIDDLE), 0.75


class Dither(Selector):
    """Gives the second arm of `pair` a `share` of the steps, spread evenly, whatever the traffic.

    By default the first two arms alternate. For `arms=serving` the pair and the share are tuned.
    """

    reads_features = False
    shadow_tokens = None
    reason = "it is that arm's turn"

    def __init__(
        self,
        arms: str | Sequence[ArmSpec] = "paper",
        pair: Sequence[ArmSpec] | None = None,
        share: float | None = None,
        step_seconds: float = STEP_SECONDS,
    ) -> None:
        self.arms, self.step_seconds = parse_arms(arms), step_seconds
        is_serving = names_admission(self.arms)
        self.share = (_SERVING_SHARE if is_serving else 0.5) if share is None else share
        require_positive("step_seconds", step_seconds)
        require_positive("share", self.share, or_zero=True)
        if self.share > 1:
            raise WakmanError(f"dither's share must be from 0 to 1, not {share}")
        self._pair = _places(pair or (_SERVING_PAIR if is_serving else self.arms[:2]), self.arms)
        self.start()

    def start(self) -> None:
        self._steps = 0

    def choose(self, monitor: Monitor) -> int:
        self._steps += 1
        due, given = (math.floor(steps * self.share) for steps in (self._steps, self._steps - 1))
        return self._pair[due - given]


class Threshold(Selector):
    """Takes the second of a `pair` of arms while a `feature` is above `cut`, and else the first.
    The defaults are tuned for `arms=serving`."""

    guarded = True

    def __init__(
        self,
        arms: str | Sequence[ArmSpec] = "serving",
        pair: Sequence[ArmSpec] = (_LONG, _SHORT),
        feature: str = "new_share.slow.v1",
        cut: float = 0.01,
    ) -> None:
        self.arms, self.feature, self.cut = parse_arms(arms), feature, cut
        self._pair, self.reads_load = _places(pair, self.arms), feature in LOAD_FEATURES
        if feature not in (known := (*feature_names(self.arms), *LOAD_FEATURES)):
            raise unknown("feature", feature, known)
        if isinstance(cut, bool) or not (isinstance(cut, int | float) and -1 <= cut <= 1):
            raise WakmanError(f"threshold's cut must be from -1 to 1, as features are, not {cut!r}")

    def choose(self, monitor: Monitor) -> int:
        value = float(monitor.values([self.feature])[0])
        self.reason = f"{self.feature} is {value:.2f}, and the cut {self.cut:g}"
        return self._pair[value > self.cut]


def _places(pair: Sequence[ArmSpec], arms: tuple[Arm, ...]) -> list[int]:
    if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
        raise WakmanError(f"a pair must list two arms, such as [lru,arc], not {pair!r}")
    for arm in (parsed := [parse_arm(each) for each in pair]):
        if arm not in arms:
            raise WakmanError(
                f"{arm.name} is not among the arms; give a pair that is, as in "
                "parameters.NAME.pair=[A,B]"
            )
    return [arms.index(arm) for arm in parsed]
