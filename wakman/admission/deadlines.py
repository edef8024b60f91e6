"""Decides which waiting requests are refused, and when their clients should come back.

A client that does not stream hangs up unless its whole reply comes by a *deadline*. If stock vLLM
would answer by then, the request falls due early enough for that. It never falls due before stock
would start it, so a false deadline gains nothing over stock. Any other request is refused once it
has been held for too long to be answered. So is a cold one that finds the queue at its limit.
"""

import math
from typing import Any

import numpy as np

from wakman.admission.arrival import Refusal
from wakman.admission.policies.orders import is_warm
from wakman.admission.queue import WaitingQueue
from wakman.arrays import NONE
from wakman.jit import jitable, subroutine

SPARE_SECONDS = 1.5
"""The time for a step of the engine, and for the way back to the client."""

_MOST_RETRY_SECONDS = 120.0  # OpenAI's client gives up if it is told to wait longer.
_SHED_SECONDS = 0.25  # A request over the limit may still start within this time.
_ASK_SECONDS = 1.0
_PACED = 3.0  # A paced prefill takes this many times as long.
_KEPT = 0.5 ** (1 / 128)  # A reply's weight halves in this many later ones.


class Deadlines:
    """The times that replies take. A request's own deadline is on its ticket."""

    def __init__(self) -> None:
        self.replies = self.logs = self.squares = 0.0
        """Fading sums over the logarithm of the time from a first token to the last."""
        self.next_refusal = np.full(1, math.inf)
        """No request is refused before then."""

    def note_reply(self, seconds: float, has_timed_out: bool) -> None:
        log = math.log1p(max(seconds, self.reply_seconds(0.5)) if has_timed_out else seconds)
        self.replies, self.logs = _KEPT * self.replies + 1, _KEPT * self.logs + log
        self.squares = _KEPT * self.squares + log * log

    def reply_seconds(self, deviations: float) -> float:
        """Return the time of a reply that is this many standard deviations over the median."""
        mean = self.logs / max(self.replies, 1.0)
        variance = max(self.squares / max(self.replies, 1.0) - mean * mean, 0.0)
        return math.expm1(mean + deviations * math.sqrt(variance))

    @subroutine
    def plan(
        self, queue: WaitingQueue, place: int, prefill: float, stalls: float, share: float
    ) -> None:
        """Give a request that has just come a time for its refusal, and perhaps a latest start.

        Args:
            queue: The queue.
            place: The request, with the arrival and stock's wait of its first attempt.
            prefill: The seconds that its prompt takes.
            stalls: The seconds for which others' prefills would stall its reply under stock.
            share: The share of a usual reply that its limit on tokens allows, or 1.
        """
        request, ticket = queue.records[place], queue.tickets[queue.records[place]["slot"]]
        deadline, timeout = ticket["deadline"], ticket["deadline"] - ticket["sent"]
        reply = share * self.reply_seconds(0.5) + SPARE_SECONDS
        if request["stock_wait"] + share * (stalls + self.reply_seconds(0.0)) <= timeout:
            latest = max(deadline - reply, request["arrived"] + request["stock_wait"]) - prefill
            ticket["latest"] = min(ticket["latest"], latest)
            ticket["refuse_at"] = deadline - min(SPARE_SECONDS, timeout / 10)  # A last resort.
            if not is_warm(request):
                _make_way(queue, place, latest, latest + prefill)
        else:  # One that seems hopeless may yet have a short reply, so it gets half of its time.
            needed = max(_PACED * prefill + reply, timeout / 10)
            ticket["refuse_at"] = deadline - min(needed, timeout / 2)

    def shed(self, ticket: Any) -> None:
        ticket["is_shed"], ticket["refuse_at"] = True, ticket["sent"] + _SHED_SECONDS

    def watch(self, time: float) -> None:
        self.next_refusal[0] = min(self.next_refusal[0], time)

    @subroutine
    def first_refusal(self, queue: WaitingQueue, now: float) -> Refusal:
        """Find a request whose time is up, and put the seconds until its retry on its ticket."""
        self.next_refusal[0], first_due, found = math.inf, math.inf, NONE
        for place in range(queue.count):
            ticket = queue.tickets[queue.records[place]["slot"]]
            first_due = min(first_due, queue.records[place]["due"])
            if now < ticket["refuse_at"]:
                self.watch(ticket["refuse_at"])
            elif not (ticket["is_held"] or ticket["is_shed"]):  # It waits as it would in stock.
                self.watch(now + _ASK_SECONDS)
            elif found == NONE:
                found, self.next_refusal[0] = place, now
        if found == NONE:
            return Refusal(NONE, 0.0, False)
        request = queue.records[found]
        ticket = queue.tickets[request["slot"]]
        # A retry should fall due in the midst of its wait. A full queue has room once one is due.
        back = request["due"] - (ticket["refuse_at"] - ticket["sent"]) / 2
        ticket["retry_after"] = _whole_seconds((first_due if ticket["is_shed"] else back) - now)
        return Refusal(request["slot"], ticket["retry_after"], ticket["is_shed"])


@jitable
def _make_way(queue: WaitingQueue, place: int, start: float, end: float) -> None:
    """Bring forward the earlier calls that would otherwise take a call's last chance.

    Calls that come in a burst would all fall due together. None moves before stock would start it.
    """
    for earlier in range(place - 1, -1, -1):
        request = queue.records[earlier]
        ticket = queue.tickets[request["slot"]]
        if ticket["latest"] < end and request["priority"] == queue.records[place]["priority"]:
            by_stock = request["arrived"] + request["stock_wait"] - ticket["cost"]
            start = min(request["due"], max(start - ticket["cost"], by_stock))
            if start < request["due"]:
                ticket["latest"] = start


@jitable
def _whole_seconds(seconds: float) -> float:
    return min(max(np.ceil(seconds), 1.0), _MOST_RETRY_SECONDS)
