"""Knows a request again when its client sends it anew, after a timeout or a refusal."""

from typing import Any

import numpy as np

from wakman.admission.conversations import NO_KEY, TURN, place_of
from wakman.admission.policy import WAITING
from wakman.admission.queue import TICKET
from wakman.arrays import NONE

_ROWS = 4096
_ATTEMPTS = 3  # The clients of OpenAI and of Anthropic make this many.
_SECONDS = 60.0  # A client's own back-off is shorter than this.


class Retries:
    """A hash table of unanswered prompts, each known by its length and its last hash.

    A new prompt replaces any that is in its row.
    """

    def __init__(self) -> None:
        self.turns, self.entries = np.zeros(_ROWS, TURN), np.zeros(_ROWS, WAITING)
        self.tickets, self.expected = np.zeros(_ROWS, TICKET), np.full(_ROWS, -np.inf)
        self.last_expected = 0.0

    def note(self, turn: Any, entry: Any, ticket: Any, expected: float) -> None:
        """A request has ended with no answer, and its retry is expected at this time."""
        row = place_of(turn["last_key"], _ROWS)
        self.turns[row], self.entries[row], self.tickets[row] = turn, entry, ticket
        self.expected[row], self.last_expected = expected, max(self.last_expected, expected)

    def away(self, now: float) -> tuple[int, float]:
        """Return the blocks and the cost of the requests that have been told to come back,
        and that would be in stock's queue."""
        blocks, seconds = 0, 0.0
        for row in range(_ROWS if now < self.last_expected else 0):
            ticket = self.tickets[row]
            gives_up = ticket["sent"] + _ATTEMPTS * (ticket["deadline"] - ticket["sent"])
            if now < min(self.expected[row], gives_up) and not ticket["is_shed"]:
                blocks += self.entries[row]["blocks"]
                seconds += ticket["cost"]
        return blocks, seconds

    def take(self, turn: Any, now: float) -> int:
        """Return the row of the attempt that a new request repeats, or NONE."""
        row = place_of(turn["last_key"], _ROWS)
        before = self.turns[row]
        if turn["last_key"] == NO_KEY or now > self.expected[row] + _SECONDS:
            return NONE
        is_same_length = before["prompt_tokens"] == turn["prompt_tokens"]
        if not (is_same_length and before["last_key"] == turn["last_key"]):
            return NONE
        self.expected[row] = -np.inf
        return row
