"""An episode of the environment against the simulations in it, each run in one call."""

import math
from functools import partial

import numpy as np

from wakman.cache.pool import Pool
from wakman.cache.size import pool_blocks
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Load, PolicySwitchEnv, ServingControlEnv, Timing
from wakman.envs.episodes import Episode
from wakman.jit.structs import Struct
from wakman.policies.registry import evictions_of, parse_arm
from wakman.scripts.benchmarks.race import Race, in_turn, seconds_of
from wakman.scripts.benchmarks.replay import simulator_of
from wakman.selection.control import ACTIONS
from wakman.selection.feed import Feeder
from wakman.selection.monitor import shadow_stride
from wakman.selection.shadow import Shadows
from wakman.traffic import Trace, serving_suite

SCENARIOS, _RESERVE = ("agents-24", "mix-even", "blend-crowded"), 4
DRAWS, _RULE = 16, parse_arm("return_time+reserve(seconds=30)")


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


def race_serving(rounds: int) -> Race:
    """Play a scenario of agents, a mix and a blend from the suite, on an arm that reserves."""
    envs, bare, suite = [], [], {scenario.name: scenario for scenario in serving_suite()}
    for scenario in map(suite.__getitem__, SCENARIOS):
        _, trace, _, timing, load = scenario.draw(0, Timing("batched"), Load())
        drawn = scenario._replace(traffic=trace)
        envs.append(PolicySwitchEnv(drawn, "serving", timing=timing, reward="speed", load=load))
        envs[-1].reset(seed=0)
        envs[-1].engine.switch(envs[-1].arms[_RESERVE])
        feed = Feeder().feed(envs[-1].engine.advance(math.inf))
        bare.append(partial(_simulate_serving, envs[-1], feed))
    steps = sum(_play(env, _RESERVE) for env in envs)
    runners = [
        lambda: sum(seconds_of(_play, env, _RESERVE) for env in envs),
        lambda: sum(map(seconds_of, bare)),
    ]
    ours, theirs = steps / in_turn(runners, rounds)
    note = f"{steps:,} steps of {', '.join(SCENARIOS)}, against the engine and its shadows alone"
    return Race(ours, theirs, "steps a second", note)


def race_control(rounds: int) -> Race:
    """Play episodes of the training distribution under the rule, each with its reset.

    The peer is handed the traffic that the resets drew, and serves it under `reserve` in one call.
    """
    env, action, episodes = ServingControlEnv(), np.zeros(len(ACTIONS), np.float32), []

    def play(seed: int) -> int:
        env.reset(seed=seed)
        steps = 1
        while not env.step(action)[3]:
            steps += 1
        return steps

    def simulate(episode: Episode) -> None:
        (engine := SimEngine()).reset(episode.trace, episode.spec.with_replica(has_gate=True))
        engine.switch(_RULE)
        engine.finish()

    steps = 0
    for seed in range(DRAWS):
        steps += play(seed)
        episodes.append(env.episode)
    runners = [
        lambda: sum(seconds_of(play, seed) for seed in range(DRAWS)),
        lambda: sum(seconds_of(simulate, episode) for episode in episodes),
    ]
    ours, theirs = steps / in_turn(runners, rounds)
    note = f"{steps:,} steps of {DRAWS} draws with their resets, against the engine alone"
    return Race(ours, theirs, "steps a second", note)


def _play(env: PolicySwitchEnv, action: int = 0) -> int:
    env.reset(seed=0)
    steps = 1
    while not env.step(action)[3]:
        steps += 1
    return steps


def _simulate_serving(env: PolicySwitchEnv, feed: Struct) -> None:
    env.start(engine := SimEngine())
    engine.switch(env.arms[_RESERVE])
    engine.finish()
    blocks, block_size, _ = engine.shape
    Shadows(*(Pool(blocks, block_size, arm) for arm in evictions_of(env.arms))).follow(feed)


def _simulate(env: PolicySwitchEnv, capacity: int, stride: int, feed: Struct, until: float) -> None:
    served = env.engine.served
    simulator_of("lru", served, capacity, "paced").advance(until)
    pools = (Pool(capacity // stride, served.block_size * stride, arm) for arm in env.arms)
    Shadows(*pools).follow(feed)
