"""The oracle, which knows the traffic to come and searches for a good schedule of switches.

The search is a rollout algorithm (Bertsekas, Tsitsiklis and Wu, 1997). Starting from the best fixed
arm, it goes through the run period by period, and from a saved state tries every arm for the next
few periods. The winner is kept only if it improves the whole run, for this period alone or from
here on. The result is a gain that a selector could reach with luck, and not an upper bound.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from wakman.control.controller import start_listeners
from wakman.engines.sim_engine import SimEngine
from wakman.envs.progress import Progress, progress_of
from wakman.envs.snapshot import Snapshot
from wakman.errors import WakmanError, require_positive, unknown, whole_number
from wakman.policies.registry import Arm
from wakman.selection.base import Selector
from wakman.selection.monitor import Monitor

_MAX_PERIODS = 2000


class Schedule(Selector):
    """Plays a list of choices, one for each period, and then stays on the last."""

    reads_features = False
    shadow_tokens = None
    reason = "the schedule has it"

    def __init__(self, arms: tuple[Arm, ...], choices: Sequence[int], period: float) -> None:
        self.arms, self.choices, self.step_seconds = arms, choices, period

    def choose(self, monitor: Monitor) -> int:
        period = round(monitor.now / self.step_seconds)
        return self.choices[min(period, len(self.choices) - 1)]


@dataclass(frozen=True)
class Oracle:
    """The oracle's settings. The search maximises good turns in batched timing, and else hits."""

    name: ClassVar[str] = "oracle"

    arms: tuple[Arm, ...]
    period_seconds: float = 300.0
    horizon: int = 2
    """Each arm is tried for this many periods."""

    def __post_init__(self) -> None:
        require_positive("period_seconds", self.period_seconds)
        require_positive("horizon", whole_number("horizon", self.horizon))

    @classmethod
    def of(cls, arms: tuple[Arm, ...], parameters: Mapping[str, Any]) -> "Oracle":
        for name in parameters.keys() - (known := ("period_seconds", "horizon")):
            raise unknown("parameter of oracle", name, known)
        return cls(arms, **parameters)

    def search(self, engine: SimEngine) -> Schedule:
        """Search on an engine that has just been reset, and leave it at the schedule's end."""
        end = engine.clients.end
        span = end if end < math.inf else engine.trace.arrival.max(initial=0)
        self._check_periods(span / self.period_seconds)
        state = Snapshot(engine, engine.constants())
        choices, places = list[int](), range(len(self.arms))

        def play(first: int, later: int, periods: float = math.inf) -> int:
            """Go on from `state` with one arm for a period, and then another. Return the gain."""
            state.restore()
            if not choices:
                start_listeners(engine, self.arms, self.arms[first])
            for choice, last, stop in ((first, choices[-1:], 1), (later, [first], periods)):
                if [choice] != last:
                    engine.switch(self.arms[choice])
                engine.serve((len(choices) + stop) * self.period_seconds)
            self._check_periods(engine.now / self.period_seconds)
            if not engine.waiting:
                return int(engine.hit_tokens.sum())
            since = engine.spec.load.warm_up_seconds if periods == math.inf else 0.0
            return progress_of(engine, math.inf, Progress(), since).good_turns

        best, rest = max((play(choice, choice), choice) for choice in places)
        while True:
            tried = max(places, key=lambda arm: (play(arm, arm, self.horizon), arm == rest))
            choice = rest
            for later in (rest, tried) if tried != rest else ():
                if (found := play(tried, later)) > best:
                    best, choice, rest = found, tried, later
            play(choice, choice, 1)
            choices.append(choice)
            if engine.done:
                return Schedule(self.arms, choices, self.period_seconds)
            state = Snapshot(engine, engine.constants())

    def _check_periods(self, periods: float) -> None:
        if periods > _MAX_PERIODS:
            raise WakmanError(
                f"this run lasts over {_MAX_PERIODS:,} of the oracle's periods; raise "
                "parameters.oracle.period_seconds"
            )
