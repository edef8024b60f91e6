"""wakman bench: time the simulator's LRU against libCacheSim's, on the same blocks.

trace=FILE        Mooncake JSON Lines; without it, an hour of the 30-30-40 mix
cache.tokens=N    the pool's usable size (524288)
repeats=N         timed runs of each, taken in turn (9)
out=DIR           for bench.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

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
from wakman.conf.schema import Bench
from wakman.errors import WakmanError
from wakman.policies.lru import Lru
from wakman.report.results import to_csv
from wakman.scripts.invocation import Invocation
from wakman.scripts.run_folder import RunFolder
from wakman.scripts.traffic import chosen_scenarios
from wakman.traffic import Trace, generate

# libCacheSim's "oracleGeneral" format, which it maps into memory and does not parse.
_PEER_RECORD = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
_PEER_HASH_POWERS = (16, 20)


def run(invocation: Invocation) -> None:
    settings: Bench = invocation.settings
    if find_spec("libcachesim") is None:
        raise WakmanError("the benchmark's peer is missing; run: uv pip install libcachesim")
    name, traffic, mix = chosen_scenarios(settings)[0]
    trace = traffic if isinstance(traffic, Trace) else generate(traffic, 0, mix)
    capacity = pool_blocks(settings.cache.tokens, trace.block_size)
    served, fits = trace.fitting(capacity * trace.block_size, serial=True)
    _, blocks = served.chains(np.arange(len(served)), served.prompt_tokens // served.block_size)
    if not len(blocks):
        raise WakmanError("no prompt both fills a block and fits the pool; raise cache.tokens")
    folder = RunFolder(invocation, ["bench.csv"])

    with TemporaryDirectory() as scratch:
        path = _write_for_peer(blocks, Path(scratch))
        peers = [partial(_time_peer, path, capacity, power) for power in _PEER_HASH_POWERS]
        seconds = _in_turn([partial(_time_ours, served, capacity), *peers], settings.repeats)
    ours, peer = len(blocks) / seconds[0], len(blocks) / min(seconds[1:], key=np.median)
    ratios = ours / peer
    row = {"case": "lru", "ours": np.median(ours), "peer": np.median(peer)}
    row["ratio"] = np.median(ours) / np.median(peer)
    folder.write("bench.csv", to_csv(list(row), [row]))
    folder.record(blocks=len(blocks), rejected=int(np.sum(~fits)))
    print(
        f"{name}: {len(blocks):,} blocks through a pool of {capacity:,}; "
        f"{np.sum(~fits):,} requests were too large for it\n"
        f"lru: {np.median(ours) / 1e6:.1f} million blocks a second, against libCacheSim's "
        f"{np.median(peer) / 1e6:.1f}\n"
        f"ratio {row['ratio']:.2f}; single runs from {ratios.min():.2f} to {ratios.max():.2f}\n"
        f"Wrote bench.csv to {folder.path}"
    )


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
