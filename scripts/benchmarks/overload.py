"""The batched simulator under users who wait: against vLLM, and against a shorter run."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from wakman.engines.base import Engine
from wakman.engines.settings import make_engine
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.engines.vllm_engine import VllmEngine
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of
from wakman.traffic import Trace
from wakman.traffic.load import USERS_SECONDS, Load
from wakman.traffic.timing import Timing

POOL_TOKENS = 1_048_576
TIMING = Timing("batched")
_LONGER = 10


def race_vllm(trace: Trace, cache_tokens: int, load: Load, rounds: int) -> Race:
    """Neither vLLM's start nor the making of its token ids is counted."""
    simulator = SimEngine()
    time_run(simulator, trace, cache_tokens, load)
    with closing(make_engine("vllm")) as vllm:
        assert isinstance(vllm, VllmEngine)

        def time_vllm() -> float:
            vllm.scripting_seconds = 0.0
            vllm.reset(trace, RunSpec(ReplicaConfig(cache_tokens, TIMING), load))
            return seconds_of(vllm.finish) - vllm.scripting_seconds

        time_ours = partial(time_run, simulator, trace, cache_tokens, load)
        ours, theirs = simulator.clients.end / in_turn(
            [time_ours, time_vllm], rounds, warm_up=False
        )
        turns = f"{turns_of(simulator):,} and {turns_of(vllm):,} turns"
    return Race(ours, theirs, "simulated seconds a second", f"{turns}, against the weightless vLLM")


def race_duration(trace: Trace, cache_tokens: int, load: Load, rounds: int) -> Race:
    seconds, engines = load.seconds or USERS_SECONDS, (SimEngine(), SimEngine())
    runners = [
        partial(time_run, engine, trace, cache_tokens, replace(load, seconds=times * seconds))
        for engine, times in zip(engines, (_LONGER, 1), strict=True)
    ]
    long, short = in_turn(runners, rounds)
    note = (
        f"{_LONGER} times the duration took {np.median(long / short):.1f} times as long, for "
        f"{turns_of(engines[0]):,} turns against {turns_of(engines[1]):,}"
    )
    return Race(_LONGER * seconds / long, seconds / short, "simulated seconds a second", note)


def time_run(engine: Engine, trace: Trace, cache_tokens: int, load: Load) -> float:
    """Time all of a run, from lining up its conversations."""
    reset = partial(engine.reset, trace, RunSpec(ReplicaConfig(cache_tokens, TIMING), load))
    return seconds_of(reset) + seconds_of(engine.finish)


def turns_of(engine: Engine) -> int:
    assert engine.waiting
    return int(np.count_nonzero(engine.waiting.progress["finished"] < np.inf))
