"""Batched timing on the real vLLM engine, with no model, against the simulator."""

from contextlib import closing

import numpy as np
import pytest
from equal_service import (
    TIMING,
    assert_same_hits,
    assert_same_service,
    crowded_trace,
    is_exact,
    with_labels,
)
from support import ADMITTING, HYBRIDS, PLANNED, POLICIES, spec_of, switch_at_random

from wakman.cache.events import PREEMPT
from wakman.cache.layout import FULL
from wakman.engines.settings import make_engine
from wakman.envs import EngineSettings, Load, Timing
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.traffic import Workload, generate
from wakman.traffic.load import Slo

pytestmark = pytest.mark.vllm

POOL_TOKENS = 48 * 16


class TestEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with closing(make_engine("vllm")) as engine:
            yield engine

    @pytest.mark.parametrize("name", [*POLICIES, "auto"])
    def test_every_request_has_the_simulators_hits_and_times(self, vllm, name):
        trace, simulator = crowded_trace(0), make_engine()
        for engine in (vllm, simulator):
            evaluate(
                make_agent(name, parse_arms("all")), engine, trace, spec_of(POOL_TOKENS, TIMING)
            )
        assert_same_service(vllm, simulator)
        computed = trace.prompt_tokens + simulator.served.output_tokens - 1 - simulator.hit_tokens
        assert np.any(simulator.waiting.progress["scheduled_tokens"] > computed)  # Preemptions.
        assert np.any(trace.prompt_tokens - simulator.hit_tokens > TIMING.max_num_batched_tokens)

    @pytest.mark.parametrize(
        ("layout", "load"),
        [
            (FULL, Load()),
            (FULL, Load(timeout=1.5, retries=1)),
            (FULL, Load(scale=3, timeout=2, retries=1, stream=False)),
            (FULL, Load(users=4, seconds=42)),
            (FULL, Load(users=12, seconds=100, tenants=[1, 11])),
            (HYBRIDS[1], Load()),
        ],
        ids=["open", "timeouts", "deadlines", "users", "tenants", "windows"],
    )
    def test_requests_start_as_in_the_simulator_under_switches_of_admission(
        self, vllm, layout, load
    ):
        simulator, arms = make_engine(), parse_arms(["lru", *ADMITTING])
        tokens = POOL_TOKENS if layout == FULL else 26 * 16
        real, simulated = (
            switch_at_random(
                engine, crowded_trace(3), tokens, TIMING, 3, arms, 1.0, layout, load, 2.5
            )
            for engine in (vllm, simulator)
        )
        for ours, theirs in zip(simulated, real, strict=True):
            assert ours.records.tolist() == theirs.records.tolist()
        assert_same_service(vllm, simulator)
        assert vllm.stats()._asdict() == pytest.approx(simulator.stats()._asdict(), rel=0.02)
        assert load.users or simulator.stats().held > 10
        assert simulator.waiting.progress["timeouts"].any() == bool(load.timeout)
        assert simulator.waiting.progress["refusals"].any() == (load.stream is False)
        assert simulator.gate.compiled.queue.tickets["has_yielded"].any() == bool(load.tenants)

    def test_a_first_token_is_dated_to_the_step_in_which_vllm_sampled_it(self, vllm, monkeypatch):
        vllm.reset(crowded_trace(1, count=60), spec_of(POOL_TOKENS, TIMING))
        scheduler, sampled = vllm.vllm.scheduler, {}
        update = scheduler.update_from_output

        def noting(scheduled, output):
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
                if tokens:
                    sampled.setdefault(name, vllm.clock())
            return update(scheduled, output)

        monkeypatch.setattr(scheduler, "update_from_output", noting)
        vllm.finish()
        assert sorted(vllm.waiting.progress["first_token"]) == sorted(sampled.values())

    def test_an_option_cannot_contradict_the_timing(self):
        engine = make_engine(EngineSettings("vllm", options={"max_num_seqs": 3}))
        with pytest.raises(WakmanError, match=r"give timing\.max_num_seqs"):
            engine.reset(crowded_trace(0), spec_of(POOL_TOKENS, TIMING))

    @pytest.mark.parametrize("layout", [FULL, *HYBRIDS], ids=str)
    @pytest.mark.parametrize("load", [Load(), Load(users=4, seconds=42)], ids=["open", "users"])
    def test_events_equal_the_simulators_under_random_switches(self, vllm, layout, load):
        simulator, preemptions = make_engine(), 0
        tokens = POOL_TOKENS if layout == FULL else 26 * 16
        real, simulated = (
            switch_at_random(engine, crowded_trace(2), tokens, TIMING, 2, layout=layout, load=load)
            for engine in (vllm, simulator)
        )
        for ours, theirs in zip(simulated, real, strict=True):
            assert ours.records.tolist() == theirs.records.tolist()
            preemptions += np.count_nonzero(ours.records["kind"] == PREEMPT)
        assert_same_service(vllm, simulator)
        assert preemptions


class TestSessionsAndPriorities:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with closing(make_engine("vllm")) as engine:
            yield engine

    @pytest.mark.parametrize(
        ("sessions", "priorities", "max_hold", "layout", "load"),
        [
            (9, 0, 2.5, FULL, Load()),
            (0, 3, None, FULL, Load()),
            (0, 3, 2.5, FULL, Load(timeout=1.5, retries=1)),
            (9, 2, 9.0, FULL, Load()),
            (9, 2, 2.5, PLANNED["states"], Load()),  # A victim has a checkpoint in its step.
        ],
        ids=["sessions", "priorities", "timeouts", "both", "states"],
    )
    def test_events_equal_the_simulators(self, vllm, sessions, priorities, max_hold, layout, load):
        trace, simulator = with_labels(crowded_trace(3), 3, sessions, priorities), make_engine()
        arms = parse_arms(["lru", "arc", *(ADMITTING if max_hold else ())])
        tokens = POOL_TOKENS if layout == FULL else 20 * 16
        steps = (
            switch_at_random(engine, trace, tokens, TIMING, 3, arms, 1.0, layout, load, max_hold)
            for engine in (vllm, simulator)
        )
        real, simulated = ([events.records.tolist() for events in each] for each in steps)
        assert any(record[1] == PREEMPT for records in real for record in records)
        assert vllm.vllm.by_priority == bool(priorities)
        assert_same_hits(vllm, vllm.hit_tokens, simulator.hit_tokens)
        if not is_exact(vllm):
            return
        assert real == simulated
        assert_same_service(vllm, simulator)
        if max_hold:
            # The two engines' hashes collide at other places in the gate's tables.
            assert vllm.stats()._asdict() == pytest.approx(simulator.stats()._asdict(), rel=0.05)
            assert simulator.stats().held and vllm.stats().returns == simulator.stats().returns


def test_the_shipped_ppo_serves_as_many_turns_in_vllm_as_in_the_simulator():
    workload = Workload("coding-agents", length_scale=0.02, block_size=16)
    timing = Timing("batched", costs={"per_token": 4e-3, "step": 0.2}, max_num_batched_tokens=256)
    load, turns = Load(users=24, seconds=900), []
    trace, ppo = generate(workload, 0, timing=timing), make_agent("ppo", parse_arms("serving"))
    for name in ("sim", "vllm"):
        with closing(make_engine(name)) as engine:
            assert evaluate(ppo, engine, trace, spec_of(20_480, timing, load=load)) > 0
            turns.append(service_of(engine, load, Slo()).columns["turns"])
            assert engine.stats().held > 10
    assert turns[1] == pytest.approx(turns[0], rel=0.05)


def test_with_async_scheduling_the_turns_are_within_three_percent():
    workload = Workload("coding-agents", length_scale=0.02, block_size=16)
    timing = Timing("batched", costs={"per_token": 4e-3, "step": 0.05}, max_num_batched_tokens=256)
    load, turns = Load(users=12, seconds=600), []
    trace = generate(workload, 0, timing=timing)
    for settings in ("sim", EngineSettings("vllm", options={"async_scheduling": True})):
        with closing(make_engine(settings)) as engine:
            evaluate(make_agent("lru", ()), engine, trace, spec_of(16_384, timing, load=load))
            turns.append(service_of(engine, load, Slo()).columns["turns"])
            assert settings == "sim" or type(engine.vllm.scheduler).__name__ == "AsyncScheduler"
    assert turns[0] > 200 and turns[1] == pytest.approx(turns[0], rel=0.03)


def test_a_step_that_a_run_leaves_in_flight_does_not_delay_the_next_run():
    workload = Workload("coding-agents", length_scale=0.02, block_size=16)
    timing = Timing("batched", costs={"per_token": 4e-3, "step": 0.05}, max_num_batched_tokens=256)
    trace, first_tokens = generate(workload, 0, timing=timing), []
    with closing(make_engine(EngineSettings("vllm", options={"async_scheduling": True}))) as engine:
        for seconds in (3, 10, 10):  # The first run ends during its first prefill.
            load = Load(users=1, seconds=seconds)
            evaluate(make_agent("lru", ()), engine, trace, spec_of(16_384, timing, load=load))
            first_tokens.append(engine.waiting.progress["first_token"].min())
    assert first_tokens[0] > 3 and first_tokens[1] == first_tokens[2] < 5
