"""The simulator against libCacheSim's C loop, on the full blocks of the same prompts."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from wakman.arrays import Int64s
from wakman.cache.pool import Pool
from wakman.cache.size import pool_blocks
from wakman.errors import WakmanError
from wakman.policies.registry import Arm
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of
from wakman.simulator.parts import ReplicaParts
from wakman.simulator.simulation import Simulator
from wakman.traffic import Trace
from wakman.traffic.timing import Timing

PEERS = {"lru": "LRU", "s3fifo": "S3FIFO", "arc": "ARC", "return_time": "ARC"}
RANDOM_CASES = {f"{policy}_random": policy for policy in ("lru", "s3fifo", "arc")}

# libCacheSim's "oracleGeneral" format, which it maps into memory and does not parse.
_PEER_RECORD = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
_PEER_HASH_POWERS = (12, 16, 20)


def race(policy: str, trace: Trace, cache_tokens: int, rounds: int) -> Race:
    capacity = pool_blocks(cache_tokens, trace.block_size)
    served, blocks = servable(trace, capacity)
    with TemporaryDirectory() as scratch:
        path = _write_for_peer(blocks, Path(scratch))
        peers = [
            partial(_time_peer, PEERS[policy], path, capacity, power) for power in _PEER_HASH_POWERS
        ]
        ours, *theirs = in_turn([partial(time_ours, policy, served, capacity), *peers], rounds)
    best = int(np.argmin(np.median(theirs, axis=1)))
    note = (
        f"{len(blocks):,} blocks through a pool of {capacity:,}, against libCacheSim's "
        f"{PEERS[policy]} at its best, hashpower={_PEER_HASH_POWERS[best]}"
    )
    return Race(len(blocks) / ours, len(blocks) / theirs[best], "blocks a second", note)


def race_on_random_ids(policy: str, trace: Trace, cache_tokens: int, rounds: int) -> Race:
    """Give both sides ids like a server's. Those of a trace run on, and so share cache lines."""
    distinct, numbers = np.unique(trace.hashes, return_inverse=True)
    ids = np.random.default_rng(0).integers(2**62, size=len(distinct))
    return race(policy, replace(trace, hashes=ids[numbers]), cache_tokens, rounds)


def race_own_policy(policy: str, trace: Trace, cache_tokens: int, rounds: int) -> Race:
    """Race a policy from an extension against the built-in `lfu`."""
    capacity = pool_blocks(cache_tokens, trace.block_size)
    served, blocks = servable(trace, capacity)
    runners = [partial(time_ours, name, served, capacity) for name in (policy, "lfu")]
    ours, theirs = len(blocks) / in_turn(runners, rounds)
    note = f"{len(blocks):,} blocks through a pool of {capacity:,}, against the built-in lfu"
    return Race(ours, theirs, "blocks a second", note)


def servable(trace: Trace, capacity: int) -> tuple[Trace, Int64s]:
    """Return the requests that fit the pool, and their prompts' full blocks."""
    served, _ = trace.fitting(capacity * trace.block_size, serial=True)
    _, blocks = served.chains(np.arange(len(served)), served.prompt_tokens // served.block_size)
    if not len(blocks):
        raise WakmanError("no prompt both fills a block and fits the pool; raise cache.tokens")
    return served, blocks


def simulator_of(policy: str, trace: Trace, capacity: int, timing: str = "serial") -> Simulator:
    parts = ReplicaParts(Pool(capacity, trace.block_size, Arm(policy)))
    return Simulator(trace, [parts], Timing(timing))


def time_ours(policy: str, trace: Trace, capacity: int) -> float:
    return seconds_of(simulator_of(policy, trace, capacity).advance, math.inf)


def _time_peer(name: str, path: Path, capacity: int, hash_power: int) -> float:
    import libcachesim

    reader = libcachesim.TraceReader(str(path), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
    cache = getattr(libcachesim, name)(capacity, hashpower=hash_power)
    return seconds_of(cache.process_trace, reader)


def _write_for_peer(blocks: Int64s, folder: Path) -> Path:
    records = np.zeros(len(blocks), _PEER_RECORD)
    records["id"], records["size"], records["next"] = blocks, 1, -1
    path = folder / "blocks.oracleGeneral"
    records.tofile(path)
    return path
