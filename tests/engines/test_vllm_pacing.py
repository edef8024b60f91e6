"""Paced prefills in the weightless vLLM, against the simulator."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import drip  # noqa: F401
import pytest
from equal_service import TIMING, assert_same_service, crowded_trace, is_exact
from small_collapse import AGENTS, PACEABLE, POOL_TOKENS
from stepping import strangers
from support import PLANNED, spec_of

from wakman.cache.layout import FULL, group_count
from wakman.engines.settings import make_engine
from wakman.envs import EngineSettings, Load
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.traffic import generate
from wakman.traffic.load import Slo

pytestmark = pytest.mark.vllm

LOAD = Load(users=24, seconds=900)
LAYOUTS = pytest.mark.parametrize("layout", [FULL, PLANNED["states"]], ids=["full", "states"])


def engine_of(is_async):
    return closing(make_engine(EngineSettings("vllm", options={"async_scheduling": is_async})))


def run(engine, agent, trace, spec):
    evaluate(make_agent(agent, parse_arms("serving")), engine, trace, spec)
    return service_of(engine, spec.load, Slo()).columns


def note_chunks(engine, monkeypatch):
    """Return the chunks of each request, as vLLM's executor gets them from now on."""
    executor, chunks = engine.vllm.executor, defaultdict(list)
    execute = executor.execute_model

    def noting(output, *more, **named):
        for name, tokens in output.num_scheduled_tokens.items():
            chunks[name].append(tokens)
        return execute(output, *more, **named)

    monkeypatch.setattr(executor, "execute_model", noting)
    return chunks


@LAYOUTS
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_auto_paces_as_in_the_simulator(layout, is_async, monkeypatch):
    trace, simulator = generate(AGENTS, 0, timing=PACEABLE), make_engine()
    spec = spec_of(POOL_TOKENS // group_count(layout), PACEABLE, layout, LOAD)
    stock, simulated = (run(simulator, agent, trace, spec) for agent in ("lru", "auto"))
    with engine_of(is_async) as vllm:
        vllm.reset(trace, spec)
        chunks = note_chunks(vllm, monkeypatch)
        real = run(vllm, "auto", trace, spec)
        assert max(sum(1 < tokens < 200 for tokens in each) for each in chunks.values()) > 15
        assert simulated["turns"] > 1.5 * stock["turns"]
        assert real["turns"] == pytest.approx(simulated["turns"], rel=0.1)
        learned, known = vllm.gate.compiled.times, simulator.gate.compiled.times
        assert learned.prefill_seconds(0, 1600) == pytest.approx(
            known.prefill_seconds(0, 1600), 0.05
        )
        if is_exact(vllm) and not is_async:
            assert_same_service(vllm, simulator)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [(FULL, [9] * 7 + [1]), (PLANNED["states"], [16] * 4)],
    ids=["full", "states"],
)
def test_with_async_scheduling_each_chunk_is_the_policys(layout, expected, monkeypatch):
    trace = strangers([0, 1], [4, 64], [300, 1], size=16)
    spec = spec_of(1024, TIMING, layout, max_hold=99)
    with engine_of(True) as vllm:
        vllm.reset(trace, spec)
        chunks = note_chunks(vllm, monkeypatch)
        run(vllm, "lru+drip(tokens=9)", trace, spec)
        assert list(chunks.values())[1] == expected


@LAYOUTS
def test_vllms_own_threshold_is_simulated(layout):
    spec = spec_of(640, replace(TIMING, long_prefill_token_threshold=12), layout)
    simulator = make_engine()
    unlimited = run(simulator, "lru", crowded_trace(1), spec_of(640, TIMING, layout))
    assert run(simulator, "lru", crowded_trace(1), spec)["ttft_mean"] != unlimited["ttft_mean"]
    with engine_of(False) as vllm:
        run(vllm, "lru", crowded_trace(1), spec)
        if is_exact(vllm):
            assert_same_service(vllm, simulator)
