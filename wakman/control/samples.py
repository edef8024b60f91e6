"""What the scheduler's thread notes of a request, and how those notes become events."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wakman.arrays import Bools, Floats, Int64s, offsets_of
from wakman.cache.events import EVENT, Events, no_events
from wakman.traffic.recording.tenants import NO_TENANT


class Counts(NamedTuple):
    """The admitted requests so far."""

    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0


_NO_COUNTS = Counts()


@dataclass(slots=True)
class Visit:
    """A request, from its first admission until it finishes."""

    number: int
    arrived: float
    admitted: float
    hit_tokens: int
    may_hit: bool
    """False if it asked for its prompt to be computed afresh, as scoring does."""
    priority: int = 0
    tenant: int = NO_TENANT
    cpu_hit_tokens: int = 0
    """Those that a connector had, beyond its hit."""
    taken_tokens: int = 0
    cached_blocks: int = 0
    scheduled_tokens: int = 0
    """Computed for it, again too if it was preempted. It is right whenever no blocks are held."""
    first_token: float = math.nan
    preemptions: int = 0
    aborted: bool = False
    shed: bool = False
    """Whether the shadows and the recording hear nothing of it."""
    counts: Counts = _NO_COUNTS
    """The engine's counts, with this request among them."""


class Sample(NamedTuple):
    record: tuple[float, ...]
    """The fields of an `EVENT`."""
    keys: Int64s
    """Of the computed blocks."""
    visit: Visit
    resets: int
    """How often the cache has been reset."""
    is_event: bool = True
    """False for `PROGRESS`, and for the end of a request that was waiting to resume."""
    cached_tokens: int | None = None
    """How far it has really come. An event counts a prompt as computed from its admission on."""
    tier_resets: int = 0


class Notes(NamedTuple):
    """What a server knows beyond some events. The arrays have an item for each event."""

    comparable: Bools
    """Whether it may be set against LRU's."""
    waited: Floats
    tenants: Int64s
    progress: Events
    """The events with `PROGRESS` among them, and with just the tokens that were cached by then."""


def to_events(samples: Sequence[Sample]) -> Events:
    if not samples:
        return no_events()
    return Events(
        np.array([sample.record for sample in samples], EVENT),
        offsets_of(np.array([len(sample.keys) for sample in samples])),
        # NumPy would let go of the GIL for each, and wake the scheduler's thread for nothing.
        np.frombuffer(bytearray().join(sample.keys.data for sample in samples), np.int64),
    )
