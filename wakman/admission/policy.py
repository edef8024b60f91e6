"""The interface of an admission policy."""

from typing import NamedTuple

import numpy as np

from wakman.arrays import Records
from wakman.errors import PolicyError

WAITING = np.dtype(
    [
        ("arrived", np.float64),  # For a retry, this is when its client first sent it.
        ("due", np.float64),  # From then on it is overdue, and no policy can hold it.
        ("prompt_tokens", np.int64),
        ("cached_tokens", np.int64),  # An estimate of its hit in either tier, kept up to date.
        ("gpu_tokens", np.int64),  # The part of that which needs no load.
        ("blocks", np.int64),  # Those that it would hold, less a prefix that others share.
        ("turn", np.int64),  # How many turns of its conversation came before it.
        ("priority", np.int64),  # Lower is more urgent.
        ("slot", np.int64),  # The number by which the gate knows it, until it ends.
    ]
)
"""What is known of a request that has yet to start."""


class Server(NamedTuple):
    """The state of an engine. Blocks are counted over all cache groups together."""

    now: float
    """The time in seconds, on the clock of a request's `arrived` and `due`."""
    capacity: int
    """The blocks that conversations can keep: the CPU tier's if that is larger, or else the
    pool's, less those that a model's windows take for a step of prefill."""
    busy_blocks: int
    """The blocks that running requests hold."""
    running: int
    """How many requests are running."""
    returning: float
    """How many of the conversations that pause are expected back within the policy's `seconds`."""
    returning_blocks: float
    """The blocks that those will need again. A prefix that they share counts once."""
    prompt_tokens: int
    """The prompts' tokens, summed over all the requests that have started."""
    hit_tokens: int
    """The part of that sum which was cached."""


class AdmissionPolicy:
    """A rule that picks which waiting request starts next, or none.

    A subclass takes its parameters as keywords, and defines `pick`. The gate calls `pick` when the
    engine could run another request and one has come, started or ended since the last call, and at
    least once a second. It does not call while a request is overdue, and an idle engine starts the
    oldest request if the policy picks none. One instance serves for good, through any switches. An
    error in a policy ends the run, and makes a server fall back to stock.
    """

    seconds: float = 0.0
    """How far ahead `Server.returning` looks."""

    def pick(self, waiting: Records, server: Server) -> int:
        """Pick the request that starts next.

        Args:
            waiting: A read-only `WAITING` record for each request of the most urgent priority, in
                order of arrival. There is at least one.
            server: The state of the engine.

        Returns:
            An index into `waiting`, or -1 to hold them all.
        """
        raise PolicyError("an admission policy must define pick()")


class CompiledAdmissionPolicy(AdmissionPolicy):
    """An admission policy whose `pick` numba compiles, by the rules of `CompiledPolicy`."""
