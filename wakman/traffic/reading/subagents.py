"""Tells from which time the requests of WEKA's subagents count, since both clocks are in use."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

SUBAGENT_CLOCKS = ("relative", "absolute")

_IMPOSSIBLE = 10  # A second outside a subagent's life weighs this many of a late start.


@dataclass(slots=True)
class LoggedAgent:
    """A conversation's main agent or a subagent, with its times as they were written."""

    conversation: int
    parent: int
    """The agent that started this one, or NONE."""
    entry_time: float = 0.0
    seconds: float = math.inf
    """The agent's duration, where its entry states one."""
    times: dict[int, float] = field(default_factory=dict)
    """The time of each of a subagent's rows, unless the times are dates."""


def choose_clocks(agents: Sequence[LoggedAgent], per_second: int) -> dict[int, str]:
    """Return the clock of each conversation that has subagents.

    Under the right clock, subagents start soon after their entries and stay within their durations.
    Where a conversation leaves that open, the whole log decides.
    """
    misfits: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for agent in agents:
        if agent.times:
            for clock, start in enumerate((0.0, agent.entry_time)):
                misfits[agent.conversation][clock] += _misfit(agent, start, per_second)
    totals = [sum(pair[clock] for pair in misfits.values()) for clock in range(2)]
    usual = _far_better(*totals) or "relative"
    return {conversation: _far_better(*pair) or usual for conversation, pair in misfits.items()}


def _misfit(agent: LoggedAgent, start: float, per_second: int) -> float:
    """Tell how badly the agent's requests suit a clock that reads `start` at its entry."""
    first, last = ((pick(agent.times.values()) - start) / per_second for pick in (min, max))
    outside = max(0.0, -first) + max(0.0, last - agent.seconds)
    return max(0.0, first) + _IMPOSSIBLE * outside


def _far_better(relative: float, absolute: float) -> str | None:
    if 2 * absolute < relative:
        return "absolute"
    return "relative" if 2 * relative < absolute else None
