"""An episode of the environment against the simulations in it, each run in one call."""

from functools import partial

from wakman.cache.pool import Pool
from wakman.cache.size import pool_blocks
from wakman.envs import PolicySwitchEnv
from wakman.jit.structs import Struct
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of
from wakman.scripts.benchmarks.replay import simulator_of
from wakman.selection.feed import Feeder
from wakman.selection.monitor import shadow_stride
from wakman.selection.shadow import Shadows
from wakman.traffic import Trace


def race(trace: Trace, cache_tokens: int, rounds: int) -> Race:
    """The episode stays on LRU, the cheapest arm, so that the environment's own part is largest."""
    env = PolicySwitchEnv(trace, cache_tokens=cache_tokens)
    steps, capacity = _play(env), pool_blocks(cache_tokens, trace.block_size)
    stride = shadow_stride(capacity, trace.block_size, env.shadow_tokens)
    env.reset(seed=0)
    feed = Feeder(stride).feed(env.engine.advance(steps * env.step_seconds))
    bare = partial(_simulate, env, capacity, stride, feed, steps * env.step_seconds)
    runners = [partial(seconds_of, _play, env), partial(seconds_of, bare)]
    ours, theirs = steps / in_turn(runners, rounds)
    note = f"{steps:,} steps with their reset, against the pool and {len(env.arms)} shadows alone"
    return Race(ours, theirs, "steps a second", note)


def _play(env: PolicySwitchEnv) -> int:
    env.reset(seed=0)
    steps = 1
    while not env.step(0)[3]:
        steps += 1
    return steps


def _simulate(env: PolicySwitchEnv, capacity: int, stride: int, feed: Struct, until: float) -> None:
    served = env.engine.served
    simulator_of("lru", served, capacity, "paced").advance(until)
    pools = (Pool(capacity // stride, served.block_size * stride, arm) for arm in env.arms)
    Shadows(*pools).follow(feed)
