"""A load says when each request is sent. Every engine runs these, compiled or in plain Python."""

import math
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Floats, Int64s, offsets_of
from wakman.cache.indexed_heap import IndexedHeap
from wakman.errors import WakmanError
from wakman.traffic.trace import Trace

USER_GAP_SECONDS = 10.0

PROGRESS = np.dtype(
    [
        ("sent", np.float64),  # Each time is infinite until it has come.
        ("admitted", np.float64),
        ("first_token", np.float64),
        ("finished", np.float64),  # A rejected request finishes as it is sent.
        ("scheduled_tokens", np.int64),  # Computed for it, again too if it was preempted.
        ("user", np.int64),
        ("timeouts", np.int64),  # Its times from `admitted` on are those of its last attempt.
        ("refusals", np.int64),
        ("has_failed", np.bool_),  # Whether its client has given up for good.
        ("deadline", np.float64),  # When its client hangs up, if it has told the server so.
        ("tenant", np.int64),
        ("weight", np.float64),  # That of its tenant.
    ],
    align=True,
)


class Patience(NamedTuple):
    """When clients give up."""

    timeout: float = math.inf
    retries: int = 0
    wants_reply: bool = False
    """Whether the timeout covers the whole reply, and not just the wait for its first token."""


class Tenants(NamedTuple):
    """The clients' tenants, numbered from 0."""

    of_requests: Int64s
    of_users: Int64s
    """If this has any, they replace those of the requests."""
    weights: Floats


_PATIENT, _ONE_TENANT = (
    Patience(),
    Tenants(np.zeros(1, np.int64), np.zeros(0, np.int64), np.ones(1)),
)


class RecordedLoad:
    """Sends a trace's requests at their recorded times. A request's id is its place there."""

    def __init__(self, arrival: Floats) -> None:
        self.arrival, self.sent = arrival, 0

    def next_time(self) -> float:
        return self.arrival[self.sent] if self.sent < len(self.arrival) else math.inf

    def send(self) -> int:
        """Return the id of the request that is due."""
        self.sent += 1
        return self.sent - 1


class WaitingLoad:
    """Sends a later turn once the replies that it waits for have ended, and its pause has passed.

    First turns go at their recorded times. With `users`, each user starts one conversation, and
    takes the next unused one when all of that has ended. A request reaches the engine `latency`
    after it was sent, unless it does not fit. One that is refused or times out is sent again, as
    `patience` says. Users start `gap` seconds apart.
    """

    def __init__(
        self,
        trace: Trace,
        fits: Bools,
        users: int,
        latency: float,
        patience: Patience = _PATIENT,
        gap: float = USER_GAP_SECONDS,
        tenants: Tenants | None = None,
    ) -> None:
        assert trace.turns is not None
        previous, self.pause, awaited_by = trace.turns
        self.fits, self.latency, self.users = fits, latency, users
        self.progress = np.zeros(len(trace), PROGRESS)
        for name in ("sent", "admitted", "first_token", "finished", "deadline"):
            self.progress[name] = math.inf
        self.progress["tenant"], self.user_tenants, self.weights = tenants or _ONE_TENANT

        later, joins = np.flatnonzero(previous != NONE), np.flatnonzero(awaited_by != NONE)
        replies, waiters = np.append(previous[later], joins), np.append(later, awaited_by[joins])
        self.waiters = waiters[np.argsort(replies, kind="stable")]
        self.first_waiter = offsets_of(np.bincount(replies, minlength=len(trace)))
        self.replies_left = np.bincount(waiters, minlength=len(trace))
        """How many replies each request still waits for."""
        never = np.full(len(trace), math.inf)
        self.leaves_at = never if trace.leaves_at is None else trace.leaves_at
        self.conversation = trace.turns.first_turns()
        self.turns_left = np.bincount(self.conversation, minlength=len(trace))

        self.first_turns = np.flatnonzero(previous == NONE)
        if users:
            self.starts = gap * np.arange(min(users, len(self.first_turns)))
            self.progress["user"][self.first_turns[:users]] = np.arange(len(self.starts))
        else:
            waited = 0.0 if trace.waited_seconds is None else trace.waited_seconds
            starts = (trace.arrival - waited)[self.first_turns].clip(0)
            order = np.argsort(starts, kind="stable")
            self.first_turns, self.starts = self.first_turns[order], starts[order]
        self.started, self.taken = 0, len(self.starts)
        self.due = IndexedHeap(len(trace))
        self.timeout, self.retries, self.wants_reply = patience
        self.deadlines, self.has_deadline = IndexedHeap(len(trace)), np.zeros(len(trace), bool)

    def next_time(self) -> float:
        """Return when the next request reaches the engine, as far as replies so far tell."""
        return min(self._next_start(), self._next_due()) + self.latency

    def send(self) -> int:
        """Return the id of the request that is due, or NONE if that one is rejected."""
        if self._next_start() <= self._next_due():
            id_, now = int(self.first_turns[self.started]), self._next_start()
            self.started += 1
        else:
            id_, now = int(self.due.items[0]), self._next_due()
            self.due.remove(id_)
        progress = self.progress[id_]
        progress["sent"] = min(progress["sent"], now)
        if len(self.user_tenants):
            progress["tenant"] = self.user_tenants[progress["user"]]
        progress["weight"] = self.weights[progress["tenant"]]
        if self.fits[id_]:
            if self.timeout < math.inf:
                self.deadlines.push(id_, now + self.timeout + self.latency, id_)
                self.has_deadline[id_] = True
            if self.wants_reply:
                progress["deadline"] = now + self.timeout
            return id_
        self.finish(id_, now)
        return NONE

    def next_deadline(self) -> float:
        """Return when the engine next hears a client hang up, unless a token comes first."""
        return self.deadlines.priorities[0] if self.deadlines.size else math.inf

    def expire(self, has_token: bool) -> bool:
        """The deadline of `deadlines.items[0]` has come. Return whether its client hangs up."""
        id_, now = int(self.deadlines.items[0]), self.next_deadline() - self.latency
        self._drop_deadline(id_)
        if has_token and not self.wants_reply:
            return False
        self.progress[id_]["timeouts"] += 1
        self._retry(id_, now, 0.0)
        return True

    def refuse(self, id_: int, now: float, retry_after: float) -> None:
        self._drop_deadline(id_)
        self.progress[id_]["refusals"] += 1
        self._retry(id_, now, retry_after)

    def _retry(self, id_: int, now: float, pause: float) -> None:
        progress = self.progress[id_]
        progress["first_token"] = math.inf
        if progress["timeouts"] + progress["refusals"] > self.retries:
            progress["has_failed"] = True
            self.finish(id_, now)
        else:
            progress["admitted"] = math.inf
            self.due.push(id_, now + pause, id_)

    def finish(self, id_: int, now: float) -> None:
        """A reply has ended, or its turn has failed."""
        self._drop_deadline(id_)
        self.progress[id_]["finished"], user = now, self.progress[id_]["user"]
        for waiter in self.waiters[self.first_waiter[id_] : self.first_waiter[id_ + 1]]:
            self.replies_left[waiter] -= 1
            due = now + float(self.pause[waiter])
            if not self.replies_left[waiter] and due <= self.leaves_at[waiter]:
                self._make_due(waiter, due, user)
        self.turns_left[self.conversation[id_]] -= 1
        if self.users and not self.turns_left[self.conversation[id_]]:
            if self.taken == len(self.first_turns):
                raise WakmanError("the users ran out of conversations; lower engine.time_scale")
            self._make_due(self.first_turns[self.taken], now, user)
            self.taken += 1

    def rejected(self) -> Int64s:
        """Return the ids of the requests so far that did not fit."""
        return np.flatnonzero(~self.fits & (self.progress["sent"] < math.inf))

    def served(self) -> Bools:
        """Tell of each request whether it fits, and its client has not given up for good."""
        return self.fits & ~self.progress["has_failed"]

    def _drop_deadline(self, id_: int) -> None:
        if self.has_deadline[id_]:
            self.deadlines.remove(id_)
            self.has_deadline[id_] = False

    def _make_due(self, id_: int, time: float, user: int) -> None:
        self.progress[id_]["user"] = user
        self.due.push(id_, time, id_)

    def _next_start(self) -> float:
        return self.starts[self.started] if self.started < len(self.starts) else math.inf

    def _next_due(self) -> float:
        return self.due.priorities[0] if self.due.size else math.inf
