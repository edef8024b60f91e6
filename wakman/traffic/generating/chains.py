"""Gives generated requests their hashes, and makes a trace of them."""

from typing import NamedTuple

import numpy as np

from wakman.arrays import Floats, Int64s, offsets_of
from wakman.errors import NoRequestError
from wakman.jit import kernel
from wakman.traffic.generating.workload import Workload
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns


class DrawnRequests(NamedTuple):
    """A chain is three runs of consecutive hashes: its service's, conversation's and reply's."""

    arrival: Floats
    prompt_tokens: Int64s
    output_tokens: Int64s
    shared_tokens: Int64s
    service_hash: Int64s
    conversation_hash: Int64s
    reply_hash: Int64s

    def take(self, places: Int64s) -> "DrawnRequests":
        return DrawnRequests._make(column[places] for column in self)


def first_hashes(rng: np.random.Generator, count: int) -> Int64s:
    """Draw the first hashes of chains at random, so that they reveal nothing of the traffic."""
    return rng.integers(0, 2**61, count)


def trace_of(requests: DrawnRequests, turns: Turns, workload: Workload, timing: Timing) -> Trace:
    """Return the trace of the requests, in order of arrival, that fall within the workload.

    Where users wait, the engine decides when a later turn comes, so conversations stay whole.
    """
    kept = timing.batched | (requests.arrival < workload.seconds)
    if not kept.any():
        raise NoRequestError("the workload made no request; give it more seconds or a higher rate")
    requests = requests.take(np.flatnonzero(kept))
    if workload.replies == "intact":
        requests = requests._replace(reply_hash=requests.conversation_hash)
    prompts, outputs, size = requests.prompt_tokens, requests.output_tokens, workload.block_size
    offsets = offsets_of((prompts + outputs) // size)
    hashes = np.empty(offsets[-1], np.int64)
    _write_chains(requests, size, offsets, hashes)
    return Trace(requests.arrival, prompts, outputs, hashes, size, turns=turns.select(kept))


@kernel
def _write_chains(requests: DrawnRequests, block_size: int, offsets: Int64s, out: Int64s) -> None:
    for number in range(len(requests.arrival)):
        chain = out[offsets[number] : offsets[number + 1]]
        shared = requests.shared_tokens[number] // block_size
        prompt = requests.prompt_tokens[number] // block_size
        for position in range(shared):
            chain[position] = requests.service_hash[number] + position
        for position in range(shared, prompt):
            chain[position] = requests.conversation_hash[number] + position
        for position in range(prompt, len(chain)):
            chain[position] = requests.reply_hash[number] + position
