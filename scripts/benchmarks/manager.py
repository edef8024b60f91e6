"""The simulator's LRU against vLLM's `KVCacheManager` alone: no scheduler, and no hashing."""

import math
import time
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from wakman.cache.size import pool_blocks
from wakman.errors import WakmanError
from wakman.rig.in_process import InProcessVllm
from wakman.scripts.benchmarks.race import Race, in_turn
from wakman.scripts.benchmarks.replay import servable, simulator_of, time_ours
from wakman.traffic import Trace

_MAX_BLOCKS = 1_000_000  # vLLM takes seconds for as many.


def race(trace: Trace, cache_tokens: int, rounds: int) -> Race:
    capacity = pool_blocks(cache_tokens, trace.block_size)
    with closing(InProcessVllm(None, capacity, trace.block_size, {})) as vllm:
        trace, _ = trace.fitting(vllm.max_tokens, serial=True)
        served, blocks = servable(trace.select(trace.offsets[:-1] < _MAX_BLOCKS), capacity)
        hits = simulator_of("lru", served, capacity).advance(math.inf)[0]["hit_tokens"].sum()
        runners = [partial(time_ours, "lru", served, capacity), partial(_time, vllm, served, hits)]
        ours, theirs = len(blocks) / in_turn(runners, rounds)
    note = f"{len(blocks):,} blocks through a pool of {capacity:,}, with the same hits in both"
    return Race(ours, theirs, "blocks a second", note)


def _time(vllm: InProcessVllm, trace: Trace, expected_hits: int) -> float:
    vllm.clear()
    manager, seconds, hit_tokens = vllm.cache_manager, 0.0, 0
    for number in range(len(trace)):
        request = _request(trace, number)
        started = time.perf_counter()
        cached, hits, *_ = manager.get_computed_blocks(request)
        manager.allocate_slots(request, request.num_tokens - hits, hits, cached)
        manager.free(request)
        seconds += time.perf_counter() - started
        hit_tokens += hits
        manager.take_new_block_ids()  # The scheduler would, and the list would grow otherwise.
    if hit_tokens != expected_hits:
        raise WakmanError(f"vLLM hit {hit_tokens:,} tokens, and the simulator {expected_hits:,}")
    return seconds


def _request(trace: Trace, number: int) -> Any:
    from vllm import SamplingParams
    from vllm.v1.request import Request

    tokens = int(trace.prompt_tokens[number])
    request = Request(str(number), [0] * tokens, SamplingParams(max_tokens=1), None)
    keys = trace.hashes[trace.offsets[number] :][: tokens // trace.block_size]
    request.block_hashes = np.repeat(keys, 4).view("V32").tolist()  # As long as its own digests.
    return request
