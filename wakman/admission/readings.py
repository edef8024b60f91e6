"""What an operator can read off a gate: why its requests are held, and how loaded it is."""

import math

import numpy as np

from wakman.admission.gate_handle import Gate
from wakman.admission.policies.orders import is_warm
from wakman.arrays import Floats, Int64s, Records

HOLD_REASONS = ("overdue", "priority", "tenant", "room", "order")
"""docs/monitoring.md explains these. A request has the first that applies."""

_FULL_POOL, _FULL_TIME = 0.85, 0.8
"""A replica can fill these shares of its pool, and of its time with prefill, and stay prompt."""
_HALF_LIFE = 30.0


def waiting_in(gate: Gate) -> Records:
    return gate.compiled.queue.records[: np.count_nonzero(gate.compiled.is_waiting())]


def waits_in(gate: Gate, now: float) -> Floats:
    """Return how long each waiting request has waited so far."""
    return now - waiting_in(gate)["arrived"]


def holds_in(gate: Gate, now: float) -> dict[str, Int64s]:
    """Return the slots of the held requests, by the reason for which they wait."""
    waiting = waiting_in(gate)
    tickets = gate.compiled.queue.tickets[waiting["slot"]]
    applies = [
        waiting["due"] <= now,
        waiting["priority"] > waiting["priority"][:1],
        tickets["has_yielded"],
        ~np.asarray(is_warm(waiting)),
        np.ones(len(waiting), bool),
    ]
    reasons = np.where(tickets["is_held"], np.argmax(applies, axis=0), -1)
    return {name: waiting["slot"][reasons == code] for code, name in enumerate(HOLD_REASONS)}


class Demand:
    """How many replicas like this one its clients need, going by whatever they use most of.

    That is the pool, the time for prefill, or the `seats` for running requests. A conversation
    counts in full while it is held or told to come back, so the gauge goes on rising past 1.
    """

    def __init__(self, seats: int) -> None:
        self._seats, self._read_at = seats, -math.inf
        self._prefill_seconds = self._prefill_share = 0.0

    def read(self, gate: Gate, now: float) -> float:
        compiled, seconds = gate.compiled, gate.stats().prefill_seconds
        if now > self._read_at:
            passed = now - self._read_at
            # A long prefill is counted only as it ends, so one reading's share may be over 1.
            share = (seconds - self._prefill_seconds) / passed
            self._prefill_share += (share - self._prefill_share) * (
                1 - 0.5 ** (passed / _HALF_LIFE)
            )
            self._read_at, self._prefill_seconds = now, seconds
        away = compiled.retries.entries["blocks"][compiled.retries.expected > now]
        pools = compiled.state["pools"][0] + away.sum() / compiled.room
        seats = (np.count_nonzero(compiled.stages) + len(away)) / self._seats
        return float(max(pools / _FULL_POOL, min(self._prefill_share, 1) / _FULL_TIME, seats))
