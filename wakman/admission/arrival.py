"""What an engine tells the gate of a new request, and what the gate tells it to do."""

import math
from typing import NamedTuple

from wakman.admission.conversations import NO_SESSION
from wakman.admission_config import ANY_TOKENS
from wakman.arrays import Int64s


class Arrival(NamedTuple):
    """What an engine knows of a request when it comes."""

    slot: int
    """The engine's number for the request, which no other has until this one is finished."""
    prompt_tokens: int
    hashes: Int64s
    """The hashes of the blocks that it may hit, from the first. Any past its prompt are ignored."""
    priority: int = 0
    """Lower is more urgent. An engine that does not schedule by priority gives 0."""
    session: int = NO_SESSION
    """A number for the session id that its client sent, or `NO_SESSION`."""
    is_due: bool = False
    """Whether it is overdue from the start, and so cannot be held."""
    timeout: float = math.inf
    """The seconds after which its client hangs up without the whole reply, or infinity."""
    max_tokens: int = ANY_TOKENS
    """The most that its reply may have."""
    tenant: int = 0
    weight: float = 1.0
    """A number for its tenant, and that tenant's weight."""
    is_surplus: bool = False
    """Whether it came while the queue was at its limit."""


class Decision(NamedTuple):
    """What an engine is to do next with its waiting requests."""

    slot: int
    """The request to start, or NONE to hold them all."""


class Refusal(NamedTuple):
    """A waiting request that an engine is to end unanswered, and then tell the gate of."""

    slot: int
    """The request, or NONE if there is none."""
    retry_after: float
    is_shed: bool
    """Whether the cause is the queue's limit, and not the request's deadline."""
