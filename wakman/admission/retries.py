"""Knows a request again when its client has given up on it and sent it anew."""

from typing import Any

import numpy as np

from wakman.admission.conversations import NO_KEY, TURN, place_of
from wakman.arrays import NONE

_ROWS = 4096
_SECONDS = 60.0  # A client's back-off is shorter than this.


class Retries:
    """A hash table of aborted prompts, each known by its length and its last hash.

    A new prompt replaces any that is in its row.
    """

    def __init__(self) -> None:
        self.turns = np.zeros(_ROWS, TURN)
        self.arrived, self.aborted = np.zeros(_ROWS), np.full(_ROWS, -np.inf)

    def note(self, turn: Any, arrived: float, now: float) -> None:
        """A request was aborted before its first token."""
        row = place_of(turn["last_key"], _ROWS)
        self.turns[row], self.arrived[row], self.aborted[row] = turn, arrived, now

    def take(self, turn: Any, now: float) -> int:
        """Return the row of the attempt that a new request repeats, or NONE."""
        row = place_of(turn["last_key"], _ROWS)
        before = self.turns[row]
        if turn["last_key"] == NO_KEY or now > self.aborted[row] + _SECONDS:
            return NONE
        is_same_length = before["prompt_tokens"] == turn["prompt_tokens"]
        if not (is_same_length and before["last_key"] == turn["last_key"]):
            return NONE
        self.aborted[row] = -np.inf
        return row
