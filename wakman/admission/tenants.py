"""Shares an engine among its tenants, by the order of the queue and the bounds that go with it.

A tenant's *service* is the engine's recent time for it, and the time that its waiting requests will
take, over its weight. A new request passes those of tenants with more service. A cold one also
takes the earliest of their bounds, and each of them takes the next. The queue as a whole keeps its
bounds, so cold requests start no more often than before, and the pool does not thrash.

A tenant is *light* while it has well under its share. Its requests then wait for no such turn. The
tenants that are over their shares get longer bounds, since their prefills slow its replies.
"""

import numpy as np

from wakman.admission.policies.orders import is_warm
from wakman.admission.queue import WaitingQueue
from wakman.admission.stats import LATE_SECONDS
from wakman.arrays import NONE
from wakman.jit import subroutine

MOST_TENANTS = 256
"""A further tenant replaces the one that has been silent for the longest."""

_HALF_LIFE, _ACTIVE_SECONDS = 300.0, 120.0
_LIGHT, _MOST_LIGHT = 0.6, 0.3  # A part of its share, and at most this part of the engine.
_STRETCH, _MOST_STRETCH = 0.4, 1.0  # As parts of a bound.


class Tenants:
    """The tenants' weights and service. A ticket names its tenant by a row of these."""

    def __init__(self) -> None:
        self.ids, self.count, self.faded_at = np.zeros(MOST_TENANTS, np.int64), 0, 0.0
        self.weights, self.seen_at, self.served = np.zeros((3, MOST_TENANTS))
        self.ahead, self.total, self.total_weight = np.zeros(MOST_TENANTS), 0.0, 0.0
        """Working space: the seconds up to some place in the queue, and the active ones' sums."""

    @subroutine
    def row_of(self, tenant: int, weight: float, now: float) -> int:
        """Return the row of a tenant that has just sent a request."""
        kept, found, stalest = 0.5 ** (max(now - self.faded_at, 0.0) / _HALF_LIFE), NONE, 0
        for row in range(self.count):
            self.served[row] *= kept
            found = row if self.ids[row] == tenant else found
            stalest = row if self.seen_at[row] < self.seen_at[stalest] else stalest
        if found == NONE:
            found = stalest if self.count == MOST_TENANTS else self.count
            self.count = max(self.count, found + 1)
            self.ids[found], self.served[found] = tenant, 0.0
        self.weights[found], self.seen_at[found], self.faded_at = weight, now, now
        return found

    @subroutine
    def advance(
        self, queue: WaitingQueue, slot: int, pool_share: float, is_auto: bool, now: float
    ) -> bool:
        """Move a new request ahead to its fair place. Return whether its tenant is light.

        Args:
            queue: The queue, in which the request is the last of its priority.
            slot: The request.
            pool_share: The share of the pool that it needs.
            is_auto: Whether `max_hold` is `auto`. Otherwise no overdue request is passed.
            now: The time.
        """
        last, ticket = queue.place_of(slot), queue.tickets[slot]
        request, own = queue.records[last], ticket["tenant"]
        self._add_up(queue, last, now)
        # With many tenants a share holds no conversation, and a forced start would evict another.
        is_light = self._is_light(own, pool_share)
        if self._service(own) * self.total_weight > self.total and self._has_light(now):
            ticket["stretch"] = _STRETCH * ticket["bound"]
        place, due = last, request["due"]
        while place and queue.records[place - 1]["priority"] == request["priority"]:
            other = queue.records[place - 1]
            theirs = queue.tickets[other["slot"]]
            self.ahead[theirs["tenant"]] -= theirs["cost"]
            is_ahead = self._service(theirs["tenant"]) <= self._service(own)
            if is_ahead or theirs["tenant"] == own or (other["due"] <= now and not is_auto):
                break
            place, theirs["has_yielded"], theirs["is_held"] = place - 1, True, True
            stretch = theirs["stretch"] + due - other["due"]
            may_swap = other["due"] < due and stretch <= _MOST_STRETCH * theirs["bound"]
            if may_swap and not (is_warm(request) or is_warm(other)):
                due, theirs["stretch"] = other["due"], stretch
        due = min(due, now + LATE_SECONDS) if is_light else due
        if due < request["due"]:
            ticket["latest"] = due
        queue.move(slot, place)
        return is_light

    def _add_up(self, queue: WaitingQueue, last: int, now: float) -> None:
        for row in range(self.count):
            self.ahead[row] = self.served[row]
        for request in queue.records[: last + 1]:
            ticket = queue.tickets[request["slot"]]
            self.ahead[ticket["tenant"]] += ticket["cost"]
        self.total = self.total_weight = 0.0
        for row in range(self.count):
            if self._is_active(row, now):
                self.total += self.ahead[row]
                self.total_weight += self.weights[row]

    def _is_active(self, row: int, now: float) -> bool:
        return now < self.seen_at[row] + _ACTIVE_SECONDS or self.ahead[row] > self.served[row]

    def _service(self, row: int) -> float:
        return self.ahead[row] / self.weights[row]

    def _is_light(self, row: int, more: float) -> bool:
        """Tell whether a tenant would be light with this much `more` of the engine."""
        limit = min(_LIGHT * self.weights[row] / self.total_weight, _MOST_LIGHT)
        return self.ahead[row] < (limit - more) * self.total

    def _has_light(self, now: float) -> bool:
        has_light = False
        for row in range(self.count):
            has_light |= self._is_active(row, now) and self._is_light(row, 0.0)
        return has_light
