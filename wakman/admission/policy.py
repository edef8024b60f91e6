"""The interface of an admission policy."""

from typing import Any, NamedTuple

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
        ("reusable_tokens", np.int64),  # What it would hit if nothing had been evicted.
        ("stock_wait", np.float64),  # An estimate of its time to first token under stock vLLM.
        ("pause", np.float64),  # The seconds since its conversation's last reply, at its arrival.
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
    """The blocks that running requests hold, and those that paced prefills have yet to take."""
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
    free_blocks: int = 0
    """The blocks of the GPU's pool that are not busy."""
    recent_blocks: int = 0
    """The blocks of the conversations that have paused for less than the policy's `seconds`."""
    reuse: float = 0.0
    """The share of the recent requests' own blocks that their conversations had sent before."""
    prefilling: int = 0
    """How many requests have started, and have no token yet."""
    paced: int = 0
    """How many of those are in a prefill that `chunk` has cut short."""
    step_tokens: int = 0
    """The most tokens that one step computes."""
    step_seconds: float = 0.0
    """The time of a step that only decodes. The gate fits this and the next two to the steps that
    the engine has timed, so all are 0 at first."""
    per_token: float = 0.0
    """The seconds that a prompt's token takes, without its attention."""
    per_pair: float = 0.0
    """The seconds that it takes for each token before it."""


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
                order of arrival, unless a tenant or a refused retry has moved ahead. There is at
                least one.
            server: The state of the engine.

        Returns:
            An index into `waiting`, or -1 to hold them all.
        """
        raise PolicyError("an admission policy must define pick()")

    def chunk(self, request: Any, waiting: Records, server: Server) -> int:
        """Pace a prefill, so that other requests can decode and start beside it. This is optional.

        The gate calls `chunk` in each step of a prefill, and for a request that is about to start.
        It does not call while a request is overdue, or while none decodes. Engines differ in how
        often they call, so `chunk` should change nothing in the policy.

        Args:
            request: A `WAITING` record, whose `cached_tokens` are all that is computed so far.
            waiting: As for `pick`, but perhaps empty. A request that is about to start is in it.
            server: The state of the engine.

        Returns:
            The most tokens of the prompt that this step may compute, or 0 for no limit. A model
            with states computes at least a block.
        """
        return 0


class CompiledAdmissionPolicy(AdmissionPolicy):
    """An admission policy whose methods numba compiles, by the rules of `CompiledPolicy`."""
