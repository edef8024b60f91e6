"""Turns a log's times into seconds from its start, and makes some up where it has no clock."""

import numpy as np

from wakman.arrays import NONE, Floats, Int64s
from wakman.traffic.conversations import usual_reply_seconds
from wakman.traffic.reading import limits
from wakman.traffic.reading.fields import NO_TIME, NUMBER, TIME_UNITS
from wakman.traffic.reading.logs import Log


def has_clock(log: Log) -> bool:
    """Tell whether the times say anything. Each WEKA conversation may well start at 0."""
    if log.agreed["the time"] == NO_TIME:
        return False
    starts = max(1, len(np.unique(log.optional("conversation")[1])))
    return len(log) - len(log.delays) <= starts or log.times.min() < log.times.max()


def no_clock_warning(log: Log) -> str:
    """Say why the log has no clock, what is done about it, and how to do otherwise."""
    why, remedy = "all its times are equal", "To send them all at once, set time_unit"
    if log.agreed["the time"] == NO_TIME:
        why, remedy = "it has no timestamp", "If a field holds the times, name it timestamp"
    return (
        f"Warning: the log has no clock, as {why}, so its requests come one at a time, in the "
        f"order of its rows. Every time, rate and load that follows is made up. {remedy}"
    )


def open_unit_warning(log: Log, unit: str) -> str:
    span = log.times.max() - log.times.min()
    spans = (f"{_rounded(span / count)} s as {name}" for name, count in TIME_UNITS.items())
    return (
        f"Warning: the log's times are read as {unit}, but their unit is not certain. "
        f"They span {', '.join(spans)}; set time_unit"
    )


def logged_seconds(log: Log, unit: str) -> Floats:
    with np.errstate(over="ignore"):
        return (log.times - log.times.min()) / TIME_UNITS[unit]


def made_up_seconds(log: Log) -> Floats:
    """Start each request in the first whole second after the reply before it has ended."""
    gaps = np.floor(usual_reply_seconds(log.prompts().output_tokens)) + 1
    gaps[list(log.delays)] = 0
    # The other half of the limit is left to the delays.
    return (np.cumsum(gaps) - gaps) * min(1, limits.MAX_SECONDS / 2 / gaps.sum())


def add_delays(log: Log, seconds: Floats, unit: str, parents: Int64s, has_clock: bool) -> None:
    """Put each row that has a delay and no time after the reply to its turn before.

    With no clock, the turns that follow such a row move too, so that none overtakes it.
    """
    replies = usual_reply_seconds(log.prompts().output_tokens)
    per_second = delays_per_second(log, unit)
    for row in log.delays if has_clock or not log.delays else np.flatnonzero(parents != NONE):
        ended = seconds[parents[row]] + replies[parents[row]]
        if row in log.delays:
            seconds[row] = ended + log.delays[row] / per_second[row]
        else:
            seconds[row] = max(seconds[row], ended)


def delays_per_second(log: Log, unit: str) -> Int64s:
    """Return the unit of each row's delay."""
    is_dated = log.agreed["the time"] not in (NUMBER, NO_TIME)
    counts = np.full(len(log), TIME_UNITS["ms" if is_dated else unit])
    counts[log.optional("delay_in_ms")[0]] = TIME_UNITS["ms"]
    return counts


def _rounded(seconds: float) -> str:
    if seconds >= 1000:
        return f"{seconds:,.0f}"
    return np.format_float_positional(seconds, 3, fractional=False, trim="-")
