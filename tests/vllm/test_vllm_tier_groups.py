"""A real vLLM with a CPU tier behind a cache of several groups."""

import time
from contextlib import closing

import numpy as np
import pytest
from equal_service import is_exact
from plugged import BLOCK, Clock, command, crowd, logged, plugged
from support import HYBRIDS, PLANNED, POLICIES, PRESETS, SERIAL, preset, spec_of, tangled_trace

from wakman.cache.layout import group_count
from wakman.cache.size import Shape
from wakman.engines.settings import make_engine
from wakman.envs import CpuTier, Load, Slo, Timing
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.rig.in_process import InProcessVllm, tier_options
from wakman.traffic import Workload, generate
from wakman.traffic.converting.tokens import TokenScript

pytestmark = pytest.mark.vllm

LAYOUTS = {"dense windows": HYBRIDS[0], "two full groups": HYBRIDS[2], **PLANNED}
MIXED = ["smaller windows", "states and a window"]


def served(engines, name, trace, spec):
    """Return each engine's hits, as a row for the pool and a row for the tier."""
    for engine in engines:
        evaluate(make_agent(name, ()), engine, trace, spec)
    return [np.stack([engine.hit_tokens, engine.cpu_hit_tokens]) for engine in engines]


def assert_near(real, simulated, trace, points):
    apart = 100 * abs(real.sum() - simulated.sum()) / trace.prompt_tokens.sum()
    assert apart <= points and np.count_nonzero(real[1]) > 10


def start(layout, blocks, times, **options):
    options |= tier_options(times * blocks * group_count(layout), BLOCK)
    return closing(InProcessVllm(None, blocks, BLOCK, options, layout))


@pytest.mark.parametrize("name", [*PRESETS, "dense windows", "two full groups", *MIXED])
def test_under_lru_each_request_has_the_simulators_hits_in_both_tiers(name):
    layout = LAYOUTS.get(name) or preset(name)
    size = getattr(layout, "block_size", BLOCK)
    trace = tangled_trace(1, 300 if size < 1000 else 150, size)
    blocks = {"gemma4": 520, "gpt-oss": 80, "deepseek-v4": 2600, "llama4": 200}.get(name, 70)
    tokens = 40 * BLOCK if name in LAYOUTS else Shape(blocks, size, layout).cache_tokens
    spec = spec_of(tokens, SERIAL, layout, tier=CpuTier(2 * tokens))
    with closing(make_engine("vllm")) as vllm:
        real, simulated = served((vllm, make_engine()), "lru", trace, spec)
        assert real.tolist() == simulated.tolist() or not is_exact(vllm)
        assert_near(real, simulated, trace, 2.5)
        # The plugin spares windows and states in mid-copy, which the simulator does not.
        assert_near(*served((vllm, make_engine()), "return_time", trace, spec), trace, 2.5)


@pytest.mark.parametrize("name", ["dense states", "dense small windows", "a drafter"])
def test_rarer_layouts_are_near_the_simulator(name):
    trace, spec = tangled_trace(2, 400), spec_of(640, SERIAL, LAYOUTS[name], tier=CpuTier(1280))
    with closing(make_engine("vllm")) as vllm:
        assert_near(*served((vllm, make_engine()), "lru", trace, spec), trace, 1)


@pytest.mark.parametrize("name", ["smaller windows", "states"])
def test_under_load_admission_gains_behind_the_tier_as_in_the_simulator(name):
    costs = {"per_token": 4e-3, "step": 0.2, "per_loaded": 1e-4}
    timing, turns = Timing("batched", costs=costs, max_num_batched_tokens=256), []
    trace = generate(Workload("coding-agents", length_scale=0.02, block_size=16), 0, timing=timing)
    load = Load(users=60, seconds=800)
    spec = spec_of(5120, timing, LAYOUTS[name], load=load, tier=CpuTier(2 * 5120))
    with closing(make_engine("vllm")) as vllm:
        for agent in ("lru", "auto"):
            for engine in (vllm, make_engine()):
                evaluate(make_agent(agent, parse_arms("serving")), engine, trace, spec)
                turns.append(service_of(engine, load, Slo()).columns["turns"])
                assert np.count_nonzero(engine.cpu_hit_tokens) > 20
    assert turns[::2] == pytest.approx(turns[1::2], rel=0.1) and turns[2] > 1.1 * turns[0]


@pytest.mark.parametrize("name", ["two full groups", "chunks", "states", "dense windows", *MIXED])
def test_a_servers_shadow_of_stock_has_the_hits_of_both_tiers(name):
    trace = tangled_trace(3, 400)
    script = TokenScript(trace)
    with (
        start(LAYOUTS[name], 48, 3) as vllm,
        plugged(vllm, clock := Clock(), selector="lru") as ours,
    ):
        for clock.now in range(len(trace)):
            prompt, reply = script.request(clock.now)
            vllm.submit(prompt, reply or [1])
            while vllm.scheduler.has_requests():
                vllm.step()
            ours.worker.catch_up()
        status = command(ours)
    assert status["cpu_tier"]["hit_tokens"] > 0.05 * status["prompt_tokens"]
    assert abs(status["prefill_tokens_saved"]) < 0.003 * status["prompt_tokens"]
    assert abs(status["tokens_saved"]) < 0.015 * status["prompt_tokens"]


@pytest.mark.parametrize("name", MIXED)
def test_a_server_manages_the_tier_and_may_hold_under_constant_switching(name):
    rng, names = np.random.default_rng(0), [*POLICIES, "return_time+reserve(seconds=2)"]
    engine = start(
        LAYOUTS[name], 40, 3, async_scheduling=True, max_num_batched_tokens=64, max_num_seqs=64
    )
    with engine as vllm, plugged(vllm, time.monotonic, selector="lru", arms=names) as plugin:

        def switch(outcomes):
            command(plugin, policy=rng.choice(names))

        outcomes = crowd(vllm, 600, switch, clients=32, resets=False, stretch=3)
        plugin.worker.catch_up()
        status = command(plugin)
        assert status["mode"] == "managing" and plugin.admission_hooks.may_hold
        assert status["cpu_tier"]["hit_tokens"] and not outcomes["wrong"]
        vllm.clear()
        assert not plugin.tier.pool.table.refs.any()


def test_a_tier_that_we_cannot_model_stays_stock():
    engine = start(PLANNED["a window alone"], 40, 3)
    with engine as vllm, logged() as lines, plugged(vllm, selector="lru") as plugin:
        assert plugin.tier is command(plugin)["prefill_tokens_saved"] is None
    assert "on a cache with no full attention" in lines[0]
