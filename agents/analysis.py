"""Finds what to run on some traffic, and what that will save."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from wakman.agents.recommendation import choose_contender, is_worthwhile, recommend, worst_regrets
from wakman.agents.replays import ReplayInput, Replays
from wakman.cache.layout import Layout
from wakman.cache.size import replayed_block_size
from wakman.policies.registry import BUILT_IN_POLICIES
from wakman.runs.analysis import Analysis, Case
from wakman.selection.auto import Auto
from wakman.traffic.kinds import Kinds, infer_kinds
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.reading.replicas import ReplicaTrace, merge
from wakman.traffic.timing import Timing

_NEAR_SCALES = (0.5, 2.0)
_CURVE_SCALES, _FURTHER_SCALES = (0.25, 0.5, 1.0, 2.0), (4.0, 16.0)
_SATURATED = 0.02  # Once LRU is this near the infinite pool, the curve ends.
_HALVINGS = 7  # They find a pool's size to within 1%.

_QUICK_BLOCKS, _QUICK_STEPS = 1_000_000, 10_000
_MIN_PROMPT_BLOCKS, _MIN_POOL_BLOCKS, _MIN_WINDOW_BLOCKS = 64, 1024, 8


def analyze(
    traffic: LoadedTraffic,
    pool_tokens: Sequence[int],
    replies: Sequence[str],
    timing: Timing,
    layout: Layout,
    workers: int = 1,
    exact: bool = False,
) -> Analysis:
    """Replay the traffic under every choice, and recommend one.

    `pool_tokens` has a size for each replica, and `replies` each way that replies may return.
    """
    stride = 1 if exact else _stride(traffic.replicas, min(pool_tokens), layout)
    replicas = [each._replace(trace=each.trace.coarsened(stride)) for each in traffic.replicas]
    long_step = None if exact else _long_step(replicas)
    pools = [
        ReplayInput(replica.trace, tokens, long_step or Auto().step_seconds)
        for replica, tokens in zip(replicas, pool_tokens, strict=True)
    ]
    replays = Replays(pools, timing, layout, workers)
    prompt_tokens = np.concatenate([replica.trace.prompt_tokens for replica in replicas])
    total = int(prompt_tokens.sum())
    fixed = list(BUILT_IN_POLICIES)
    choices = [*fixed, "auto"]

    def worst_replies(agent: str) -> str:
        def gain(way: str) -> int:
            ours, lru = (replays.outcomes[Case(name, 1.0, way)] for name in (agent, "lru"))
            return ours.hit_tokens - lru.hit_tokens

        return min(replies, key=gain)

    replays.run(Case(agent, 1.0, way) for agent in choices for way in replies)
    replays.run(
        Case(agent, scale, worst_replies("auto")) for agent in choices for scale in _NEAR_SCALES
    )
    regrets = worst_regrets(replays.outcomes, total)
    contender = choose_contender(choices, regrets)
    quoted = worst_replies(contender)
    ours, lru = (replays.hit_tokens(Case(name, 1.0, quoted)) for name in (contender, "lru"))
    gain = ours / total - lru / total

    scales = _curve_scales(replays, quoted, total)
    agents = choices if layout.window_groups or timing.batched else [*choices, "belady"]
    replays.run(Case(agent, scale, quoted) for agent in agents for scale in scales)

    origin = min(replica.started for replica in replicas)
    live = [replica.hit_tokens for replica in replicas if replica.hit_tokens is not None]
    return Analysis(
        np.concatenate([each.trace.arrival + (each.started - origin) for each in replicas]),
        prompt_tokens,
        _kinds(replicas, timing),
        traffic.labels,
        replays.outcomes,
        regrets,
        contender,
        recommend(contender, gain, regrets),
        is_worthwhile(gain),
        quoted,
        fixed,
        scales,
        _matching_scale(replays, Case(contender, 1.0, quoted)),
        replays.median_wait(),
        replayed_block_size(layout, replicas[0].trace.block_size),
        stride,
        long_step,
        len(replicas),
        sum(live) if live else None,
    )


def _stride(replicas: Sequence[ReplicaTrace], pool_tokens: int, layout: Layout) -> int:
    """Return how many blocks to replay as one, so that a long trace is quick but not too coarse."""
    traces, stride = [replica.trace for replica in replicas], 1
    mean_prompt = sum(trace.prompt_tokens.sum() for trace in traces) / sum(map(len, traces))
    largest = min(mean_prompt / _MIN_PROMPT_BLOCKS, pool_tokens / _MIN_POOL_BLOCKS)
    if layout.window_groups:
        largest = min(largest, layout.window_tokens / _MIN_WINDOW_BLOCKS)
    blocks = sum(len(trace.hashes) for trace in traces)
    while blocks > stride * _QUICK_BLOCKS and 2 * stride * traces[0].block_size <= largest:
        stride *= 2
    return stride


def _long_step(replicas: Sequence[ReplicaTrace]) -> float | None:
    """Return a longer step for `auto`, in seconds, if nearly all of its own would be idle."""
    traces = [replica.trace for replica in replicas]
    seconds = sum(trace.arrival[-1] for trace in traces) / max(_QUICK_STEPS, sum(map(len, traces)))
    return float(seconds) if seconds > Auto().step_seconds else None


def _curve_scales(replays: Replays, replies: str, prompt_tokens: int) -> list[float]:
    scales, infinite = list(_CURVE_SCALES), Case("infinite", 1.0, replies)
    replays.run([infinite])
    nearly_all = replays.outcomes[infinite].hit_tokens - _SATURATED * prompt_tokens
    for scale in _FURTHER_SCALES:
        if replays.hit_tokens(Case("lru", scales[-1], replies)) >= nearly_all:
            break
        scales.append(scale)
    return scales


def _kinds(replicas: Sequence[ReplicaTrace], timing: Timing) -> Kinds:
    """Infer the kinds. Replicas that share a key are merged, as conversations move among them."""
    owners = np.repeat(np.arange(len(replicas)), [len(replica.trace) for replica in replicas])
    found = Kinds(np.empty(len(owners), np.int64), np.empty(len(owners)))
    groups: dict[str | int, list[int]] = {}
    for index, replica in enumerate(replicas):
        groups.setdefault(replica.key_id or index, []).append(index)
    for group in groups.values():
        trace, order = merge([replicas[index] for index in group])
        places = np.flatnonzero(np.isin(owners, group))[order]
        pace = Timing("paced", timing.prefill_seconds, timing.seconds_per_token)
        found.kinds[places], found.return_seconds[places] = infer_kinds(trace, pace)
    return found


def _matching_scale(replays: Replays, case: Case) -> float | None:
    """Return how many times the pool LRU needs for as many hits, or None if none is enough."""
    target = replays.outcomes[case].hit_tokens

    def matches(scale: float) -> bool:
        return replays.hit_tokens(Case("lru", scale, case.replies)) >= target

    if matches(1.0):
        return 1.0
    for high in (2.0**power for power in count(1)):
        if matches(high):
            break
        if replays.is_ample(high):
            return None
    low = high / 2
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if matches(middle) else (middle, high)
    return high
