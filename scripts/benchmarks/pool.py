"""The simulator's LRU on a large pool against the same on one a tenth as large."""

import math
from functools import partial

from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of
from wakman.scripts.benchmarks.replay import simulator_of
from wakman.traffic import Trace, Workload

BLOCKS = 1_000_000
TRAFFIC = Workload(seconds=15 * 3600)
_UNTIMED_SHARE = 0.8  # By then the large pool has as many ghosts as it can hold.


def race(trace: Trace, rounds: int) -> Race:
    """Paced, which scatters a pool's blocks through memory as a server does."""
    served, _ = trace.fitting(BLOCKS // 10 * trace.block_size, serial=False)
    start = _UNTIMED_SHARE * served.arrival[-1]
    blocks = (served.prompt_tokens[served.arrival >= start] // served.block_size).sum()
    runners = [partial(_time, served, capacity, start) for capacity in (BLOCKS, BLOCKS // 10)]
    large, small = blocks / in_turn(runners, rounds)
    note = f"{blocks:,} blocks through full pools of {BLOCKS:,} and {BLOCKS // 10:,}"
    return Race(large, small, "blocks a second", note)


def _time(trace: Trace, capacity: int, start: float) -> float:
    simulator = simulator_of("lru", trace, capacity, "paced")
    simulator.advance(start)
    return seconds_of(simulator.advance, math.inf)
