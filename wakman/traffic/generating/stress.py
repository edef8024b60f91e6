"""Draws a whole server at random: its rate, pauses, turns, lengths, changes, layout and pool.

The ranges are far wider than any one server's, since the point is to find where a policy loses.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import Floats, Int64s
from wakman.cache.layout import FULL, Layout, group_count
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

DAY = 86_400
RATES = (100 / DAY, 300.0)
PAUSES = (1.0, 2.0 * DAY)
REQUESTS = (2000, 20_000)
POOL_SHARES = (0.1, 4.0)
"""The range of a pool's room beyond its running requests, as a share of the idle contexts."""
LAYOUTS = {
    "full": FULL,
    "short windows": Layout(1, 1, 128),
    "long windows": Layout(1, 5, 1024),
    "dense windows": Layout(1, 5, 1024, dense=True),
    "two full groups": Layout(2, 1, 4096),
}

_LAYOUT_SHARES = (0.5, 0.2, 0.1, 0.1, 0.1)
_BLOCK_SIZE, _MAX_CONTEXT, _MAX_TURNS = 128, 65_536, 64
_ID_BITS = 16  # A chain's hashes count up from its id, shifted by this.


class Draw(NamedTuple):
    trace: Trace
    cache_tokens: int
    layout: Layout
    description: dict[str, Any]


class _Kind(NamedTuple):
    """One kind of conversation. Lengths and the pause are medians, and `turns` is a mean."""

    pause: float
    pause_sigma: float
    turns: float
    has_regular_turns: bool
    first_input: float
    new_input: float
    output: float
    length_sigma: float
    has_intact_replies: bool
    system_prompts: Int64s
    first_service: int


class _Request(NamedTuple):
    arrival: float
    prompt_tokens: int
    output_tokens: int
    pause: float
    """The seconds until the next turn, or 0 after the last."""
    hashes: Int64s


def draw(seed: int) -> Draw:
    """Draw a server with up to three kinds of conversation, and up to three changes of traffic."""
    rng = np.random.default_rng(seed)
    rate = _log_uniform(rng, *RATES)
    seconds = _log_uniform(rng, *REQUESTS) / rate
    changes = int(rng.choice(4, p=[0.4, 0.3, 0.2, 0.1]))
    edges = [0, *np.sort(rng.uniform(0.1, 0.9, changes)) * seconds, seconds]
    kinds = [_draw_kind(rng, seconds) for _ in range(rng.integers(1, 4))]
    turns: list[_Request] = []
    pauses = []
    for start, end in pairwise(edges):
        pace = rate * (_log_uniform(rng, 1 / 3, 3) if start else 1)
        for kind, share in zip(kinds, rng.dirichlet(np.ones(len(kinds))), strict=True):
            count = rng.poisson(pace * share / kind.turns * (end - start))
            for first in rng.uniform(start, end, count):
                turns += _converse(rng, kind, first, seconds)
            pauses.append(kind.pause)
        kinds = [_changed(rng, kind, seconds) for kind in kinds]
    turns.sort(key=lambda turn: turn.arrival)
    arrival, prompts, outputs, waits = map(np.array, list(zip(*turns, strict=True))[:4])
    hashes = np.concatenate([turn.hashes for turn in turns])
    trace = Trace(arrival, prompts, outputs, hashes, _BLOCK_SIZE)

    name, share = str(rng.choice(list(LAYOUTS), p=_LAYOUT_SHARES)), _log_uniform(rng, *POOL_SHARES)
    tokens = _pool_tokens(trace, waits, LAYOUTS[name], share)
    description = {
        "requests": len(trace),
        "rate": len(trace) / seconds,
        "shortest_pause": min(pauses),
        "longest_pause": max(pauses),
        "changes": changes,
        "layout": name,
        "cache_tokens": tokens,
    }
    return Draw(trace, tokens, LAYOUTS[name], description)


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _draw_pause(rng: np.random.Generator, seconds: float) -> float:
    """Draw a pause that fits the trace several times, yet lets other requests come between."""
    longest = min(max(seconds / 8, PAUSES[0]), PAUSES[1])
    return _log_uniform(rng, max(longest / 1000, PAUSES[0]), longest)


def _draw_kind(rng: np.random.Generator, seconds: float) -> _Kind:
    services = round(_log_uniform(rng, 1, 300)) if rng.random() < 0.6 else 0
    return _Kind(
        pause=_draw_pause(rng, seconds),
        pause_sigma=_log_uniform(rng, 0.15, 2),
        turns=_log_uniform(rng, 1.2, 30),
        has_regular_turns=rng.random() < 0.4,
        first_input=_log_uniform(rng, 200, 12_000),
        new_input=_log_uniform(rng, 30, 2000),
        output=_log_uniform(rng, 20, 800),
        length_sigma=rng.uniform(0.1, 1),
        has_intact_replies=rng.random() < 0.5,
        system_prompts=_lengths(rng, _log_uniform(rng, 200, 8000), 0.5, services),
        first_service=int(rng.integers(1 << 40)),
    )


def _changed(rng: np.random.Generator, kind: _Kind, seconds: float) -> _Kind:
    """Return the same kind, a new one, or one that looks the same but has another pause."""
    paused = kind._replace(pause=_draw_pause(rng, seconds))
    return (kind, _draw_kind(rng, seconds), paused)[rng.choice(3, p=[0.2, 0.4, 0.4])]


def _lengths(rng: np.random.Generator, median: float, sigma: float, count: int) -> Int64s:
    lengths = np.ceil(median * rng.lognormal(0, sigma, count))
    return np.minimum(lengths, _MAX_CONTEXT // 4).astype(np.int64)


def _converse(rng: np.random.Generator, kind: _Kind, now: float, end: float) -> list[_Request]:
    regular = 1 + rng.poisson(kind.turns - 1)
    count = min(regular if kind.has_regular_turns else rng.geometric(1 / kind.turns), _MAX_TURNS)
    inputs = _lengths(rng, kind.new_input, kind.length_sigma, count)
    inputs[0] = _lengths(rng, kind.first_input, kind.length_sigma, 1)[0]
    outputs = _lengths(rng, kind.output, kind.length_sigma, count).tolist()
    pauses = (kind.pause * rng.lognormal(0, kind.pause_sigma, count)).tolist()
    chain = _hashes(int(rng.integers(1 << 40)), _MAX_CONTEXT)
    prompt, turns = 0, list[_Request]()
    if services := len(kind.system_prompts):
        # Services' popularity follows Zipf's law.
        service = int(_log_uniform(rng, 1, services + 1)) - 1
        prompt = int(kind.system_prompts[service])
        chain[: prompt // _BLOCK_SIZE] = _hashes(kind.first_service + service, prompt)
    for new, output, pause in zip(inputs.tolist(), outputs, pauses, strict=True):
        prompt += new
        if now >= end or prompt + output > _MAX_CONTEXT:
            break
        hashes = chain[: (prompt + output) // _BLOCK_SIZE].copy()
        if not kind.has_intact_replies:
            hashes[prompt // _BLOCK_SIZE :] += (len(turns) + 1) * len(chain)
        turns.append(_Request(now, prompt, output, pause, hashes))
        now += Timing.prefill_seconds + Timing.seconds_per_token * output + pause
        prompt += output
    return [*turns[:-1], turns[-1]._replace(pause=0.0)] if turns else []


def _hashes(chain_id: int, tokens: int) -> Int64s:
    return (chain_id << _ID_BITS) + np.arange(tokens // _BLOCK_SIZE)


def _pool_tokens(trace: Trace, pauses: Floats, layout: Layout, share: float) -> int:
    """Return room for the running requests, and for a share of the contexts between turns."""
    tokens, seconds = trace.prompt_tokens + trace.output_tokens, trace.arrival[-1]
    windows = layout.window_groups * np.minimum(tokens, layout.window_tokens + _BLOCK_SIZE)
    kept = (layout.full_groups * tokens + windows) / group_count(layout)
    running = tokens @ (Timing.prefill_seconds + Timing.seconds_per_token * trace.output_tokens)
    waiting = kept @ np.minimum(pauses, seconds - trace.arrival)
    return int(2 * tokens.max() + (running + share * waiting) / seconds)
