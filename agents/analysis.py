"""Finds what to run on some traffic, and what that will save."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from wakman.agents.replays import Replays, Served
from wakman.cache.layout import Layout
from wakman.cache.timing import Timing
from wakman.policies.registry import POLICIES
from wakman.report.analysis import Analysis, Case, worst_regrets
from wakman.traffic import Traffic
from wakman.traffic.kinds import Kinds, infer_kinds
from wakman.traffic.replicas import Replica, merge

_NEAR_SCALES = (0.5, 2.0)
_CURVE_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0, 16.0)
_AUTO_ALLOWANCE = 0.0025  # It follows traffic that changes, so it wins a near tie.
_HALVINGS = 7  # They find a pool's size to within 1%.

_QUICK_BLOCKS = 1_000_000
_LEAST_PROMPT_BLOCKS, _LEAST_POOL_BLOCKS, _LEAST_WINDOW_BLOCKS = 64, 1024, 8


def analyze(
    traffic: Traffic,
    pool_tokens: Sequence[int],
    replies: Sequence[str],
    timing: Timing,
    layout: Layout,
    workers: int = 1,
    exact: bool = False,
) -> Analysis:
    """`pool_tokens` has a size for each replica, and `replies` each way that they may return."""
    stride = 1 if exact else _stride(traffic.replicas, min(pool_tokens), layout)
    replicas = [each._replace(trace=each.trace.coarsened(stride)) for each in traffic.replicas]
    pools = [Served(each.trace, tokens) for each, tokens in zip(replicas, pool_tokens, strict=True)]
    replays = Replays(pools, timing, layout, workers)
    prompt_tokens = np.concatenate([replica.trace.prompt_tokens for replica in replicas])
    fixed = [name for name, policy in POLICIES.items() if policy.__module__.startswith("wakman.")]
    choices = [*fixed, "auto"]

    def leanest(agent: str) -> str:
        def gain(way: str) -> int:
            ours, lru = (replays.outcomes[Case(name, 1.0, way)] for name in (agent, "lru"))
            return ours.hit_tokens - lru.hit_tokens

        return min(replies, key=gain)

    replays.run(Case(agent, 1.0, way) for agent in choices for way in replies)
    replays.run(Case(agent, scale, leanest("auto")) for agent in choices for scale in _NEAR_SCALES)
    regrets = worst_regrets(replays.outcomes, int(prompt_tokens.sum()))
    rivals = [agent for agent in choices if agent != "lru"]
    contender = min(rivals, key=lambda agent: regrets[agent] - _AUTO_ALLOWANCE * (agent == "auto"))

    quoted = leanest(contender)
    scales = [scale for scale in _CURVE_SCALES if scale <= 2 or not replays.is_ample(scale / 2)]
    agents = choices if layout.window_groups else [*choices, "belady"]
    curve = [Case(agent, scale, quoted) for agent in agents for scale in scales]
    replays.run([*curve, Case("infinite", 1.0, quoted)])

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
        quoted,
        fixed,
        scales,
        _matching_scale(replays, Case(contender, 1.0, quoted)),
        replays.median_wait(),
        replicas[0].trace.block_size,
        stride,
        len(replicas),
        sum(live) if live else None,
    )


def _stride(replicas: Sequence[Replica], pool_tokens: int, layout: Layout) -> int:
    """How many blocks to replay as one, so that a long trace is quick and still finely cut."""
    traces, stride = [replica.trace for replica in replicas], 1
    mean_prompt = sum(trace.prompt_tokens.sum() for trace in traces) / sum(map(len, traces))
    largest = min(mean_prompt / _LEAST_PROMPT_BLOCKS, pool_tokens / _LEAST_POOL_BLOCKS)
    if layout.window_groups:
        largest = min(largest, layout.window_tokens / _LEAST_WINDOW_BLOCKS)
    blocks = sum(len(trace.hashes) for trace in traces)
    while blocks > stride * _QUICK_BLOCKS and 2 * stride * traces[0].block_size <= largest:
        stride *= 2
    return stride


def _kinds(replicas: Sequence[Replica], timing: Timing) -> Kinds:
    """Replicas that share a key are seen together, since a conversation may move among them."""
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
    """How many times the pool LRU needs for as many hits. None if no pool is enough."""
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
