"""The requests of a simulation. Each is a record, whose place is its id from first to last."""

from typing import NamedTuple

import numpy as np

from wakman.admission.conversations import NO_SESSION
from wakman.arrays import NONE, Int32s, Int64s, Records
from wakman.cache.request_blocks import REQUEST_BLOCKS
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

REQUEST = np.dtype(
    [
        ("prompt_tokens", np.int64),
        ("output_tokens", np.int64),
        ("first_hash", np.int64),
        ("seconds_per_token", np.float64),
        ("number", np.int64),  # Its place in the order of first admission, or NONE before that.
        ("tokens", np.int64),  # Of the prompt and the reply so far. Paced, at its last admission.
        ("admitted_tokens", np.int64),  # Batched, its tokens at its last admission.
        ("computed_tokens", np.int64),
        ("decoding_since", np.float64),
        ("loaded_tokens", np.int64),  # From the CPU tier, at its very first admission, or NONE.
        ("loaded_at", np.float64),  # When its last load ends.
        ("tier_blocks", np.int64),  # The positions of its prompt that it has offered that tier.
        ("session", np.int64),  # As the gate takes it.
        ("priority", np.int64),
        ("rank", np.float64),  # That of its priority among the trace's, which a float keeps exact.
        ("arrival", np.int64),  # Batched, its last attempt's place in the order of arrival.
        ("heap", np.int64),  # Batched, which of its replica's heaps it waits in, or 0 for none.
    ]
)


class Requests(NamedTuple):
    records: Records
    blocks_of: Records
    hashes: Int64s
    chains: Int32s
    """The blocks that those records refer to."""
    tier_chains: Int32s
    heap_places: Int32s
    """A request is in one heap of one replica at a time, so all of those can share this."""
    prefill_seconds: float
    by_priority: bool
    """Whether a batched replica serves as under vLLM's `--scheduling-policy priority`."""


def requests_of(trace: Trace, timing: Timing, lanes: int, has_tier: bool = False) -> Requests:
    records, blocks_of = np.zeros(len(trace), REQUEST), np.zeros(len(trace), REQUEST_BLOCKS)
    records["prompt_tokens"] = records["tokens"] = trace.prompt_tokens
    records["output_tokens"], records["first_hash"] = trace.output_tokens, trace.offsets[:-1]
    records["number"] = records["loaded_tokens"] = NONE
    records["session"] = NO_SESSION
    if trace.sessions is not None:
        records["session"] = np.where(trace.sessions == NONE, NO_SESSION, trace.sessions + 1)
    if by_priority := trace.has_priorities:
        records["priority"] = trace.priorities
        records["rank"] = np.unique(records["priority"], return_inverse=True)[1]
    prefill_seconds, records["seconds_per_token"] = timing.pace(trace)
    blocks_of["room"] = np.diff(trace.offsets) + 1
    width = blocks_of["room"].max(initial=0)
    if not timing.serial:  # Requests overlap, so each needs room of its own.
        blocks_of["base"] = trace.offsets[:-1] + np.arange(len(trace))
        width = len(trace.hashes) + len(trace)
    chains = np.empty(lanes * width, np.int32)
    tier_chains = np.full(has_tier * lanes * width, NONE, np.int32)
    arrays = records, blocks_of, trace.hashes, chains, tier_chains, np.empty(len(trace), np.int32)
    return Requests(*arrays, prefill_seconds, by_priority)
