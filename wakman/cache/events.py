"""The events that an engine reports when a request takes or releases its blocks.

Features, shadows and selectors learn of the traffic from these events alone.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wakman.arrays import HASH_FACTOR, Int64s, Records
from wakman.cache.ragged import gather
from wakman.jit import gil_kernel

ADMIT, RESUME, FINISH, PREEMPT = range(4)
PROGRESS = 4
"""A server has cached one more chunk of a prompt. Only the exact LRU shadow gets this event."""

EVENT = np.dtype(
    [
        ("time", np.float64),
        ("kind", np.int64),
        ("request", np.int64),  # Counted in order of first admission.
        ("prompt_tokens", np.int64),
        ("generated_tokens", np.int64),  # So far.
        ("computed_tokens", np.int64),  # Never fewer than at the request's previous event.
        ("hit_tokens", np.int64),  # Reported once a request, at its first admission if known.
        ("busy_blocks", np.int64),  # Held by all requests just before the event.
    ]
)


class Events(NamedTuple):
    """A batch of an engine's events, which hold nothing of a prompt's content.

    An event's `kind` is `ADMIT` when a request first starts, `PREEMPT` when it loses its blocks,
    `RESUME` when it starts again, and `FINISH` when it ends.

    Attributes:
        records: A NumPy record for each event, with `time`, `kind`, `request`, `prompt_tokens`,
            `generated_tokens`, `computed_tokens`, `hit_tokens` and `busy_blocks`.
        offsets: Event i has the hashes from `offsets[i]` to `offsets[i + 1]`.
        hashes: The block hashes of each event's full, computed blocks, laid end to end.
    """

    records: Records
    offsets: Int64s
    hashes: Int64s

    def select(self, indices: Int64s) -> "Events":
        """Return a copy of the events at these indices."""
        counts = np.diff(self.offsets)[indices]
        return Events(self.records[indices], *gather(self.hashes, self.offsets[indices], counts))


def disguised(events: Events) -> Events:
    """Return a copy with scrambled hashes, which reveal only whether two blocks are equal."""
    hashes = np.empty(len(events.hashes), np.int64)
    _scramble(events.hashes.view(np.uint64), hashes.view(np.uint64))
    return Events(events.records.copy(), events.offsets.copy(), hashes)


@gil_kernel
def _scramble(words: NDArray[np.uint64], out: NDArray[np.uint64]) -> None:
    """Scramble the words with invertible steps, so that no two hashes collide."""
    for index in range(len(words)):
        word = words[index] + np.uint64(HASH_FACTOR)
        for _ in range(3):
            word = (word ^ word >> np.uint64(32)) * np.uint64(HASH_FACTOR)
        out[index] = word ^ word >> np.uint64(32)


@cache
def no_events() -> Events:
    return Events(np.empty(0, EVENT), np.zeros(1, np.int64), np.empty(0, np.int64))
