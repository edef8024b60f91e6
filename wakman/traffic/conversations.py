"""Finds the turn before each turn, by inference where a trace does not tell it."""

from dataclasses import replace

import numpy as np

from wakman.arrays import NONE, Floats, Int64s
from wakman.traffic.kinds import find_predecessors
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import turns_of

_LATE_SECONDS = 1.0  # A client can have its whole reply a little before the server lets go of it.


def with_turns(trace: Trace) -> Trace:
    """Return the trace with its `turns`, which are inferred unless it has them.

    A pause is the gap between two turns, less the time that the first one's reply took. A recording
    tells that time, and any other trace is taken to have gone at the default pace.
    """
    if trace.turns is not None:
        return trace
    before, continues = find_predecessors(trace)
    held, waited = trace.hold_seconds, trace.waited_seconds
    ended = trace.arrival + (usual_reply_seconds(trace.output_tokens) if held is None else held)
    pause = trace.arrival - (0 if waited is None else waited) - ended[before]
    if held is not None:  # What was truly sent during a reply did not wait for it.
        continues &= pause > -_LATE_SECONDS
    previous = np.where(continues, before, NONE)
    return replace(trace, turns=turns_of(previous, np.where(continues, pause.clip(0), 0)))


def previous_in_group(groups: Int64s) -> Int64s:
    """Return for each request the last one before it in its group, or NONE."""
    previous, by_group = np.full(len(groups), NONE), np.argsort(groups, kind="stable")
    follows = groups[by_group[1:]] == groups[by_group[:-1]]
    previous[by_group[1:][follows]] = by_group[:-1][follows]
    return previous


def renumbered(sessions: Int64s, copies: Int64s) -> Int64s:
    """Return numbers for the sessions of requests, such that two copies of a trace share none."""
    numbers = np.unique(sessions, return_inverse=True)[1] + copies * len(sessions)
    return np.where(sessions == NONE, NONE, numbers)


def usual_reply_seconds(output_tokens: Int64s) -> Floats:
    """Return how long these replies take at the default pace."""
    return Timing.prefill_seconds + Timing.seconds_per_token * output_tokens.astype(np.float64)
