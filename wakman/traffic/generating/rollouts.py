"""Generates the rollouts of RL training, in which a group of samples works on each task.

A worker sends a task's prompt once, and then all its samples at once. Each sample calls tools for
some turns, and gets its replies back intact. The next task begins when the last has ended.
"""

import numpy as np

from wakman.arrays import NONE, Int64s, offsets_of
from wakman.traffic.generating.chains import DrawnRequests, first_hashes, trace_of
from wakman.traffic.generating.distribution import Distribution
from wakman.traffic.generating.workload import Workload
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns

_SAMPLES = 8
_PROMPT = Distribution(6000, sigma=0.5, high=20_000)
_TURNS = Distribution(8, sigma=0.6, high=24)
_OUTPUT = Distribution(350, sigma=0.9, high=4096)
_TOOL_RESULT = Distribution(900, sigma=1.0, high=8000)
_TOOL_PAUSE = Distribution(3, sigma=1.0, high=60)


def generate_rollouts(
    workload: Workload, starts: list[float], timing: Timing, rng: np.random.Generator
) -> Trace:
    """Return the trace of a worker for each start, on any engine that is no faster than `timing`.

    Of `workload`, only its `seconds`, `block_size` and `length_scale` count.
    """
    tasks, count = [], 0
    for start in starts:
        last = NONE
        while start < workload.seconds:
            requests, turns, end = _task(start, workload.length_scale, timing, rng)
            is_last = end >= workload.seconds
            previous = np.append(last, count + turns.previous[1:])
            joins = (turns.awaited_by != NONE) & (not is_last)
            awaited_by = np.where(joins, count + turns.awaited_by, NONE)
            tasks.append((*requests, previous, turns.pause, awaited_by))
            start, last, count = end, count, count + len(previous)
    *columns, previous, pause, awaited_by = map(np.concatenate, zip(*tasks, strict=True))
    requests = DrawnRequests._make(columns)
    order = np.argsort(requests.arrival, kind="stable")
    turns = Turns(previous, pause, awaited_by).reordered(order)
    return trace_of(requests.take(order), turns, workload, Timing("batched"))


def _task(
    start: float, scale: float, timing: Timing, rng: np.random.Generator
) -> tuple[DrawnRequests, Turns, float]:
    """Return a task's requests, their links to it and to the next task's prompt, and its end."""
    lengths = np.append(1, _TURNS.counts(rng, _SAMPLES))  # The prompt alone comes first.
    sample, firsts = np.repeat(np.arange(len(lengths)), lengths), offsets_of(lengths)
    places, count = np.arange(len(sample)), len(sample)
    is_first = places == firsts[sample]
    prompt = np.full(count, _PROMPT.tokens(rng, 1, scale)[0])
    outputs = np.where(sample, _OUTPUT.tokens(rng, count, scale), 1)
    results = _TOOL_RESULT.tokens(rng, count, scale) * ~is_first
    pauses = _TOOL_PAUSE.draw(rng, count) * ~is_first
    replies = timing.seconds_per_token * outputs

    def so_far(amounts: np.ndarray) -> np.ndarray:
        sums = np.cumsum(amounts)
        return sums - (sums - amounts)[firsts[sample]]

    ends = start + so_far(pauses + replies) + replies[0] * (sample > 0)
    own: Int64s = first_hashes(rng, len(lengths))[sample]
    shared = np.full(count, first_hashes(rng, 1)[0])
    prompts = prompt + so_far(results + outputs) - outputs
    arrival = np.maximum(ends - replies, start)
    requests = DrawnRequests(arrival, prompts, outputs, prompt, shared, own, own)
    awaited_by = np.where(places + 1 == firsts[sample + 1], count, NONE)
    return requests, Turns(np.where(is_first, 0, places - 1), pauses, awaited_by), ends.max()
