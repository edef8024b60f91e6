"""The controller: events in, policy switches out.

A comparison, the environment and a server all run this one loop. It has no thread or clock of its
own, and cuts its steps by the events' times. So a selector sees in a server just what it would see
in a replay.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from wakman.admission.policies.steered import Steering
from wakman.admission.stats import AdmissionStats
from wakman.arrays import Floats, Int64s
from wakman.cache.events import Events, disguised
from wakman.cache.pool import PolicyFactory
from wakman.cache.size import Shape
from wakman.cache.tier import NO_TIER, TierShape
from wakman.control.breakdown import Breakdown
from wakman.control.guard import Guard
from wakman.control.hold_guard import HoldGuard
from wakman.control.samples import Notes
from wakman.control.savings import Savings
from wakman.control.stock_shadow import StockShadow
from wakman.errors import WakmanError
from wakman.jit.user_code import is_library
from wakman.policies.registry import LRU, Arm, evictions_of, listens
from wakman.selection.admission_rule import AdmissionRule
from wakman.selection.base import Selector, checked_choice
from wakman.selection.features import Totals
from wakman.selection.monitor import EngineModel, Monitor

MAX_QUIET_STEPS = 1000
"""After this many steps with no event, the selector is not asked again until the lull ends."""
_TINY_STEP_SECONDS = 0.001  # A shorter step is skipped whenever it has no event.
_MIN_STEP_SECONDS = 1e-9


class Source(Protocol):
    """What the controller needs of an engine, or of a server's queue of samples."""

    @property
    def next_time(self) -> float:
        """No event is to come before this."""

    @property
    def done(self) -> bool: ...

    def advance(self, until: float) -> Events: ...

    def notes(self) -> Notes | None:
        """Return what a server knows beyond the last events."""

    def stats(self) -> AdmissionStats | None:
        """Return those of the gate, if there is one."""

    def waits(self, events: Events) -> Floats:
        """Return how long the request of each of the last events had waited for admission."""

    def loads(self, events: Events) -> Int64s:
        """Return the tokens that each of the last events found in the CPU tier."""

    def switch(self, policy: PolicyFactory, warm: bool = True) -> None: ...

    def steer(self, steering: Steering | None) -> None: ...


def start_listeners(source: Source, arms: Sequence[Arm], first: Arm) -> None:
    """Let each arm that learns from events do so from the start, as it does in a server."""
    for other in evictions_of(arms):
        if listens(other) and other != first.eviction:
            source.switch(other)


class OperatorCommand(NamedTuple):
    """What the operator wants. A new object stands for each new wish."""

    selector: Selector
    pinned: Arm | None = None
    governing: Arm | None = None
    """The policy from which the selector takes over."""
    admits: bool = True
    """False to leave out the admission policy of any arm."""
    rule: AdmissionRule | None = None
    """This picks an admission policy to go with the arms of a selector that names none."""


class Decision(NamedTuple):
    command: OperatorCommand
    """A decision is void once the operator gives another command."""
    arm: Arm
    reason: str
    warm: bool = True
    steering: Steering | None = None


class Controller:
    """A selector under its guards, which has made its first choice once it is built.

    With `guard_seconds` of 0 there are no guards. With None, the one over eviction follows the
    traffic.

    With a `breakdown`, as in a server, it also counts in `savings` what every arm would gain.
    With `every_step`, no lull is skipped. `ample_blocks` of each group would hold all the traffic.
    `tier` is the CPU tier, and None behind a connector of another kind.
    """

    decision: Decision
    last_step: tuple[Totals, list[float]]
    """The sums of the step that ended last, and the hits of each arm's shadow in it."""

    def __init__(
        self,
        shape: Shape,
        command: OperatorCommand,
        guard_seconds: float | None = 0.0,
        breakdown: Breakdown | None = None,
        every_step: bool = False,
        ample_blocks: int | None = None,
        model: EngineModel | None = None,
        tier: TierShape | None = NO_TIER,
    ) -> None:
        self.now, self.switches = 0.0, 0
        self.guard = Guard(guard_seconds, shape.cache_tokens)
        self.hold_guard = HoldGuard(self.guard.patience)
        self._stats: AdmissionStats | None = None
        is_compared = breakdown or self.guard.patience
        self.savings = Savings(shape, breakdown, tier and tier.blocks) if is_compared else None
        self._shape, self._accounts, self._every_step = shape, bool(breakdown), every_step
        self._ample_blocks, self._model = ample_blocks, model
        self._tier_blocks = tier.blocks if tier and tier.is_governed else 0
        self._command, self.monitor = command, self._new_monitor(command.selector)
        self.stock: StockShadow | None = None
        """None if nothing is compared with stock, or if the monitor's LRU shadows are as good."""
        if is_compared and not self._monitors_stock(tier):
            self.stock = StockShadow(shape, tier.blocks if tier else 0)
        self._governing: Arm | None = None
        self._steps = self._quiet_steps = 0
        self._begin()

    @property
    def _step(self) -> float:
        return max(self._command.selector.step_seconds, _MIN_STEP_SECONDS)

    @property
    def step_end(self) -> float:
        # The first term would stand still at a time too large for a step to be added to it.
        return max(self._began + self._steps * self._step, math.nextafter(self._last_end, math.inf))

    def run_step(self, source: Source, until: float = math.inf) -> bool:
        """Serve under the decision. Return True at the step's end, and False at `until`."""
        while True:
            self.apply(source)
            next_time = source.next_time
            quiet_until = max(min(next_time, until), self.now)
            if not self._every_step and self._is_in_lull():
                if next_time > until:  # A server has yet to learn when the lull ends.
                    return False
                self._skip_steps(quiet_until)
            step_end = self.step_end
            stop = min(step_end, self.guard.next_time(quiet_until))
            self._follow(source.advance(min(stop, until)), source)
            self.now = max(self.now, min(stop, until))
            if stop > until:
                return False
            self._judge()
            if stop == step_end:
                self.last_step = self.monitor.end_step(stop, self._index(self._governing))
                self._steps, self._last_end = self._steps + 1, stop
                self._quiet_steps += 1
                return True
            if source.done and not self._every_step:
                return False

    def choose(self) -> None:
        """Decide for the next step."""
        selector, pinned, _, self.monitor.may_admit, rule = self._command
        choice = checked_choice(selector, self.monitor)  # Even if overruled: it may keep a window.
        if not (seconds := selector.step_seconds) > 0:
            raise WakmanError(f"a selector's step_seconds must be above 0, not {seconds}")
        arm, reason = selector.arms[choice], selector.reason
        if pinned:
            self._decide(pinned, "")
            return
        if rule:
            current = self._governing.admission if self._governing else None
            admission, load = rule.best(self.monitor.pressure, current)
            arm, reason = arm.admitting_by(admission), reason if admission == current else load
        self._decide_guarded(arm, reason, selector.warm)

    def apply(self, source: Source) -> None:
        """Make the switch that the decision calls for, if any."""
        _, arm, _, warm, steering = self.decision
        if arm is not self._governing and arm != self._governing:
            is_first, self._governing = self._governing is None, arm
            if is_first:
                start_listeners(source, self._command.selector.arms, arm)
            source.switch(arm, warm or is_first)
            self.switches += not is_first
        if arm.admission:
            source.steer(steering)

    def obey(self, command: OperatorCommand) -> None:
        """Take a new command. The shadows stay warm, unless the new selector needs others."""
        if command is self._command:
            return
        old, new = self._command.selector, command.selector
        self._command = command
        if (old.arms, old.shadow_tokens) != (new.arms, new.shadow_tokens):
            self.monitor = self._new_monitor(new)
        self.monitor.note_arm(self._index(command.governing))
        if new is not old:
            self._begin()
        elif command.pinned:
            self._decide(command.pinned, "")
        else:
            self.choose()

    def clear_shadows(self) -> None:
        """Follow a reset of the live pool."""
        self.monitor.shadows.clear(self.now)
        if self.stock:
            self.stock.shadows.clear(self.now)

    def clear_tier_shadows(self) -> None:
        """Follow a reset of the live CPU tier."""
        for shadow in self.monitor.tier_shadows:
            shadow.clear(self.now)
        if self.stock and self.stock.tier:
            self.stock.tier.clear(self.now)

    def _monitors_stock(self, tier: TierShape | None) -> bool:
        """Tell whether the monitor has stock's very pool and tier. A server may replace it."""
        table = self.monitor.shadows.pools[0].table
        is_whole = (table.capacity, table.block_size) == self._shape[:2]
        is_whole &= self._tier_blocks == (tier.blocks if tier else 0)
        return is_whole and self._command.selector.reads_features and not self._accounts

    def _new_monitor(self, selector: Selector) -> Monitor:
        sizes = (self._shape.cache_tokens, self._shape.block_size, selector.shadow_tokens)
        known = self._shape.layout, self._ample_blocks, self._model
        return Monitor(selector.arms, *sizes, self.now, *known, self._tier_blocks)

    def _index(self, arm: Arm | None) -> int | None:
        arms, last = self.monitor.arms, self.monitor.arm
        arm = arm.eviction if arm and self._command.rule else arm
        if last is not None and arms[last] is arm:  # Arms are slow to compare.
            return last
        return arms.index(arm) if arm in arms else None

    def _begin(self) -> None:
        selector = self._command.selector
        selector.start()
        # A trace's hashes may tell of its future, as a server's cannot. Our selectors do not look.
        self._is_ours = is_library(selector.observe) and is_library(selector.observe_waits)
        self._began = self._last_end = self.now
        self._steps, self._quiet_steps = 1, 0
        self.choose()

    def _decide(self, arm: Arm, reason: str, warm: bool = True) -> None:
        arm = arm if self._command.admits else arm.eviction
        # A pin lifts the guards, so no controller may steer under it.
        steering = None if self._command.pinned else self._command.selector.steering
        self.decision = Decision(self._command, arm, reason, warm, steering)

    def _decide_guarded(self, arm: Arm, reason: str, warm: bool = True) -> None:
        """Each guard overrules its own half of the arm."""
        if arm.admission and self.hold_guard.releases(self.now):
            arm, reason = arm.eviction, self.hold_guard.reason
        if self.guard.holds(self.now):
            arm, reason, warm = arm.under_lru, self.guard.reason, True
        self._decide(arm, reason, warm)

    def _is_in_lull(self) -> bool:
        return self._quiet_steps >= (MAX_QUIET_STEPS if self._step >= _TINY_STEP_SECONDS else 0)

    def _skip_steps(self, quiet_until: float) -> None:
        """Go on to the last step that ends before the next event."""
        if quiet_until < math.inf:
            skipped = math.floor((quiet_until - self._began) / self._step) - self._steps
            if skipped > 0:
                self._steps += skipped
                self.monitor.skip(skipped * self._step)

    def _follow(self, events: Events, source: Source) -> None:
        selector = self._command.selector
        selector.observe(seen := events if self._is_ours else disguised(events))
        if selector.reads_waits and len(events.records):
            selector.observe_waits(seen, source.waits(events))
        by_arm = {}
        if self._accounts:
            by_arm = dict(zip(self.monitor.shadow_names, self.monitor.follow(events), strict=True))
        elif selector.reads_features or (self.savings and not self.stock):
            self.monitor.follow(events)
        if stats := source.stats():
            self._stats = stats
            self.monitor.pressure.follow(stats)
        if len(events.records):
            self._quiet_steps = -1
        if self.savings and ((notes := source.notes()) or len(events.records)):
            self.guard.follow(events.records)
            if self.stock:
                stock = self.stock.follow(events, notes.progress if notes else events)
            else:
                stock = self.monitor.under_lru()
            self.guard.note(*self.savings.count(events, stock, by_arm, notes, source.loads))

    def _judge(self) -> None:
        if not self.guard.patience:
            return
        is_free, has_tripped = not self._command.pinned, False
        if is_free and not (self._governing and self._governing.eviction == LRU):
            has_tripped = self.guard.judge(self.now)
        else:
            self.guard.stand_by()
        if self._stats:
            has_tripped |= self.hold_guard.judge(self._stats, self.now, is_free)
        if has_tripped:
            self._decide_guarded(self.decision.arm, "")
