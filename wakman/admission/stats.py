"""The sums that a gate keeps, from which selectors, the guard and the metrics learn of the load."""

from typing import NamedTuple

import numpy as np

LATE_SECONDS = 5.0
OLDEST_WAIT_SECONDS = 300.0
"""Under `max_hold=auto`, `oldest_share` is a share of this, as selectors have learned it."""


class AdmissionStats(NamedTuple):
    arrivals: float
    demand: float
    """For each arrival, the blocks of all the running, waiting and returning, over the pool's."""
    returns: float
    pause_seconds: float
    """The arrivals that went on with a conversation, and the pauses that they ended."""
    started: float
    waited_seconds: float
    held: float
    """The started requests that a policy had held, or had let a later one pass."""
    held_seconds: float
    overdue: float
    """Those of the held that waited for all of `max_hold`."""
    needless_seconds: float
    """The time in which all were held, though the pool had room to spare."""
    prefill_seconds: float
    """The time in which some request was between its start and its first token."""
    prefill_pools: float
    """The tokens that were computed then, over the pool's."""
    queued: float
    running: float
    """For each arrival, the other requests that were waiting, and those that had started."""
    queued_pools: float
    returning_pools: float
    """The waiting requests' part of `demand`, and the returning conversations'."""
    oldest_share: float
    """For each arrival, the longest wait in the queue, as a share of `max_hold` that stops at 1."""
    answered: float
    late: float
    """The requests that got a first token, and those for which that took over `LATE_SECONDS`."""
    decode_seconds: float
    decode_tokens: float
    """Of the replies that have ended, the time and the tokens after their first."""
    refused: float
    shed: float
    """The requests that were refused for their deadlines, and for the queue's limit."""
    abandoned: float
    """The held requests whose clients hung up before they started."""


ADMISSION_STATS = np.dtype([(name, np.float64) for name in AdmissionStats._fields])
