"""Traffic on which vLLM must give the simulator's service, to the step."""

from dataclasses import replace

import numpy as np
from support import tangled_trace, with_random_turns

from wakman.envs import Costs, Timing

COSTS = Costs(0.002, 0.004, 4e-4, 1e-6, 1e-5, experts=0.003, expert_share=0.1, latency=0.01)


TIMING = Timing("batched", costs=COSTS, max_num_seqs=6, max_num_batched_tokens=70)
"""Most prompts come in chunks, and each limit binds at times."""
NEAR = 0.05
"""The share of the prompts' tokens by which hits may differ, where the simulator is not exact."""


def crowded_trace(seed, count=150):
    return with_random_turns(tangled_trace(seed, count, gap=0.2), seed)


def with_labels(trace, seed, sessions=0, priorities=0):
    """Draw from so many sessions, where some requests have none, and from so many priorities."""
    rng, count = np.random.default_rng(seed), len(trace)
    return replace(
        trace,
        sessions=rng.integers(-1, sessions, count) if sessions else None,
        priorities=rng.integers(priorities, size=count) - 1 if priorities else None,
    )


def assert_same_service(real, simulated):
    assert real.hit_tokens.tolist() == simulated.hit_tokens.tolist()
    ended = simulated.waiting.progress["finished"] < np.inf
    assert real.waiting.progress[ended].tolist() == simulated.waiting.progress[ended].tolist()
    assert np.array_equal(real.waiting.progress["finished"] < np.inf, ended)


def has_states(layout):
    return any(group.kind == "state" for group in getattr(layout, "groups", ()))


def is_exact(engine):
    """The simulator has the rules for states of a vLLM that detaches its checkpoints."""
    detaches = hasattr(engine.vllm.cache_manager, "take_mamba_prefill_checkpoints")
    return detaches or not has_states(engine.config.layout)


def assert_same_hits(engine, real, simulated):
    if is_exact(engine):
        assert real.tolist() == simulated.tolist()
    else:
        assert abs(real.sum() - simulated.sum()) < NEAR * engine.trace.prompt_tokens.sum()
