"""Shares the compiling of a first run among the cores. In any later run it does nothing.

The simulator's loop takes about as long to compile as all the policies and shadows together.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from wakman.admission.gate_handle import Gate
from wakman.admission_config import AdmissionConfig
from wakman.cache.events import EVENT, Events
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.policies.registry import LRU, Arm, parse_arms
from wakman.selection.monitor import Monitor
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_BLOCKS = _BLOCK_SIZE = 16


def compile_for(arms: Iterable[Arm], *timings: str, has_tier: bool = False) -> None:
    """Compile what these arms need, while other processes compile the loops of these timings."""
    if sum(map(start_compiling, timings)):
        _compile_arms(list(dict.fromkeys(arms)) or [LRU], has_tier)


@cache
def start_compiling(timing: str, arms: tuple[str, ...] = ()) -> bool:
    """Have another process compile these arms and a timing's loop. Return False if it is compiled.

    A simulator that needs the loop waits for that process.
    """
    call = f"{_compile_all.__name__}({timing!r}, {arms!r})"
    return _engine_of(timing).compile_ahead(f"import {__name__} as first_run; first_run.{call}")


def _compile_all(timing: str, arms: Sequence[str]) -> None:
    if arms:
        _compile_arms(parse_arms(arms), has_tier=True)
    _engine_of(timing).finish()
    if timing != "batched":  # The shorter loop leaves time for the shadows.
        _compile_arms([LRU], has_tier=False)


def _compile_arms(arms: Sequence[Arm], has_tier: bool) -> None:
    monitor = Monitor(
        arms, _BLOCKS * _BLOCK_SIZE, _BLOCK_SIZE, None, tier_blocks=_BLOCKS * has_tier
    )
    gate = Gate(monitor.shadows.pools[0].compiled, 1, AdmissionConfig())
    for arm in arms:
        gate.switch(arm.admission)
    admission = np.zeros(1, EVENT)
    admission["prompt_tokens"] = 1
    monitor.follow(Events(admission, np.zeros(2, np.int64), np.zeros(0, np.int64)))
    monitor.end_step(1.0, None)
    monitor.observation(with_load=True)


def _engine_of(timing: str) -> SimEngine:
    engine, one = SimEngine(), np.ones(1, np.int64)
    trace = Trace(np.zeros(1), one, one, one[:0], _BLOCK_SIZE)
    engine.reset(trace, RunSpec(ReplicaConfig(timing=Timing(timing))))
    return engine
