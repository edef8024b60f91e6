"""The simulator's speed against libCacheSim's, on the same blocks."""

import math
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from wakman.arrays import Floats, Int64s
from wakman.cache.pool import Pool
from wakman.cache.simulator import Simulator
from wakman.cache.size import pool_blocks
from wakman.cache.timing import Timing
from wakman.errors import WakmanError
from wakman.policies.lru import Lru
from wakman.traffic import Trace

# libCacheSim's "oracleGeneral" format, which it maps into memory and does not parse.
_PEER_RECORD = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
_PEER_HASH_POWERS = (16, 20)


def measure(trace: Trace, cache_tokens: int, repeats: int) -> tuple[Floats, Floats]:
    """Our blocks a second in each run, and the peer's."""
    if find_spec("libcachesim") is None:
        raise WakmanError("the benchmark's peer is missing; run: uv pip install libcachesim")
    capacity = pool_blocks(cache_tokens, trace.block_size)
    served, fits = trace.fitting(capacity * trace.block_size, serial=True)
    _, blocks = served.chains(np.arange(len(served)), served.prompt_tokens // served.block_size)
    if not len(blocks):
        raise WakmanError("no prompt both fills a block and fits the pool; raise cache.tokens")
    print(
        f"{len(blocks):,} blocks go through a pool of {capacity:,}; "
        f"{np.sum(~fits):,} requests are too large for it"
    )
    with TemporaryDirectory() as scratch:
        path = _write_for_peer(blocks, Path(scratch))
        peers = [partial(_time_peer, path, capacity, power) for power in _PEER_HASH_POWERS]
        seconds = _in_turn([partial(_time_ours, served, capacity), *peers], repeats)
    return len(blocks) / seconds[0], len(blocks) / min(seconds[1:], key=np.median)


def _in_turn(cases: list[Callable[[], float]], repeats: int) -> Floats:
    """Seconds by case, then repeat. A first round compiles and warms up, and is left out."""
    return np.array([[case() for case in cases] for _ in range(repeats + 1)])[1:].T


def _time_ours(trace: Trace, capacity: int) -> float:
    simulator = Simulator(trace, Pool(capacity, trace.block_size, Lru), Timing("serial"))
    started = time.perf_counter()
    simulator.advance(math.inf)
    return time.perf_counter() - started


def _time_peer(path: Path, capacity: int, hash_power: int) -> float:
    import libcachesim

    reader = libcachesim.TraceReader(str(path), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
    cache = libcachesim.LRU(capacity, hashpower=hash_power)
    started = time.perf_counter()
    cache.process_trace(reader)
    return time.perf_counter() - started


def _write_for_peer(blocks: Int64s, folder: Path) -> Path:
    records = np.zeros(len(blocks), _PEER_RECORD)
    records["id"], records["size"], records["next"] = blocks, 1, -1
    path = folder / "blocks.oracleGeneral"
    records.tofile(path)
    return path
