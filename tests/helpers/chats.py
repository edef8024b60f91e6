"""Conversations with one pause, for the tests of scale and of change."""

import numpy as np

from wakman.traffic import Trace

BLOCK = 256


def chats(seed, *phases, turns=6, spread=0.25):
    """Each phase is its seconds, its requests a second and its pause. Replies come back intact."""
    rng, rows, start = np.random.default_rng(seed), [], 0
    for seconds, rate, pause in phases:
        for now in rng.uniform(start, start + seconds, round(rate * seconds / turns)):
            chain, tokens = len(rows), int(rng.integers(1500, 2500))
            for _ in range(rng.geometric(1 / turns)):
                rows.append((now, tokens, chain))
                now, tokens = now + pause * rng.lognormal(0, spread), tokens + 600
        start += seconds
    arrival, prompts, chains = map(np.array, zip(*sorted(rows), strict=True))
    counts = (prompts + 1) // BLOCK
    hashes = [(chain << 16) + np.arange(n) for chain, n in zip(chains, counts, strict=True)]
    trace = Trace(arrival, prompts, np.ones(len(rows), int), np.concatenate(hashes), BLOCK)
    return trace.select(arrival < start)
