"""States, and groups with their own block sizes and windows, on the real vLLM engine."""

from contextlib import closing

import numpy as np
import pytest
from contents import Contents
from equal_service import (
    TIMING,
    assert_same_hits,
    assert_same_service,
    crowded_trace,
    has_states,
    is_exact,
)
from plugged import (
    BLOCK,
    assert_all_blocks_are_free,
    command,
    crowd,
    crowd_through_modes,
    plugged,
    serve,
)
from support import (
    ADMITTING,
    PLANNED,
    POLICIES,
    PRESETS,
    SERIAL,
    build_trace,
    hits,
    outputs_of,
    preset,
    renamed,
    spec_of,
    switch_at_random,
    tangled_trace,
)

from wakman.cache.events import PREEMPT
from wakman.cache.size import Shape
from wakman.engines.settings import make_engine
from wakman.policies.registry import parse_arms
from wakman.rig.in_process import InProcessVllm
from wakman.traffic.reading.recordings import read_recording

pytestmark = pytest.mark.vllm


def assert_same_events(engines, trace, tokens, timing, layout, arms=None, max_hold=None):
    """Return the kinds of vLLM's events. An error in the hooks would have ended its run."""
    vllm, simulator = engines
    steps = (
        switch_at_random(engine, trace, tokens, timing, 1, arms, 2.0, layout, None, max_hold)
        for engine in engines
    )
    real, simulated = ([events.records.tolist() for events in each] for each in steps)
    assert real == simulated or not is_exact(vllm)
    assert_same_hits(vllm, vllm.hit_tokens, simulator.hit_tokens)
    if timing.batched and is_exact(vllm):
        assert_same_service(vllm, simulator)
    assert_all_blocks_are_free(vllm.vllm, vllm)
    return [record[1] for records in real for record in records]


@pytest.mark.parametrize("name", PRESETS)
def test_a_models_hits_equal_the_simulators_and_lrus_equal_stocks(name, monkeypatch):
    layout = preset(name)
    trace = tangled_trace(1, 300 if layout.block_size < 1000 else 150, layout.block_size)
    blocks = {"gemma4": 520, "gpt-oss": 80, "deepseek-v4": 2600, "llama4": 200}.get(name, 70)
    tokens = Shape(blocks, layout.block_size, layout).cache_tokens
    with closing(make_engine("vllm")) as vllm:
        found = {}
        for agent in ("lru", "return_time"):
            found[agent] = hits(agent, trace, tokens, SERIAL, vllm, layout)
            assert_same_hits(vllm, found[agent], hits(agent, trace, tokens, layout=layout))
        assert np.any(found["lru"] != found["return_time"]) and not vllm.clients.rejected
        contents = Contents(vllm.vllm) if has_states(layout) else None
        assert_same_events((vllm, make_engine()), trace, tokens, SERIAL, layout)
        assert contents is None or (contents.counts["hits"] > 30 and not contents.counts["wrong"])

        vllm.reset(trace, spec_of(tokens, SERIAL, layout))
        vllm.detach()
        outputs = outputs_of(vllm, monkeypatch)
        vllm.finish()
        assert [output.num_cached_tokens for output in outputs] == found["lru"].tolist()


@pytest.mark.parametrize("name", ["states that end chunks", "two sizes of full", "a drafter"])
def test_rarer_layouts_equal_the_simulator_too(name):
    with closing(make_engine("vllm")) as vllm:
        arms = parse_arms(["lru", "return_time"])
        assert_same_events(
            (vllm, make_engine()), crowded_trace(1, 300), 512, SERIAL, PLANNED[name], arms
        )


@pytest.mark.parametrize("name", ["dense states", "states and a window", "three windows", "chunks"])
def test_under_load_and_admission_every_event_equals_the_simulators(name):
    with closing(make_engine("vllm")) as vllm:
        engines, arms = (vllm, make_engine()), parse_arms(["lru", "return_time", *ADMITTING])
        tokens = 16 * {"three windows": 45}.get(name, 24)
        kinds = assert_same_events(
            engines, renamed(crowded_trace(1)), tokens, TIMING, PLANNED[name], arms, 2.5
        )
        assert PREEMPT in kinds and engines[1].stats().held


def test_a_reply_that_resumes_in_several_chunks_keeps_the_simulators_states():
    """Where its last chunk passes a boundary, it holds on to the state from the chunk before."""
    lengths = np.random.default_rng(0).integers([17, 60], [32, 200], (40, 2)).tolist()
    requests = [(0.2 * at, *each, [at % 20]) for at, each in enumerate(lengths)]
    trace, arms = build_trace(requests, 16, "intact"), parse_arms(["lru", "return_time"])
    with closing(make_engine("vllm")) as vllm:
        engines = vllm, make_engine()
        kinds = assert_same_events(engines, trace, 16 * 12, TIMING, PLANNED["states"], arms)
        assert kinds.count(PREEMPT) > 20 and not vllm.clients.rejected


class TestServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        options = {"async_scheduling": True, "max_num_batched_tokens": 200, "max_num_seqs": 64}
        with closing(
            InProcessVllm(None, 40, BLOCK, options, PLANNED["states and a window"])
        ) as vllm:
            yield vllm

    @pytest.fixture(scope="class")
    @staticmethod
    def contents(vllm):
        return Contents(vllm)

    def test_no_read_is_wrong_under_constant_switching_and_preemption(self, vllm, contents):
        rng = np.random.default_rng(0)
        with plugged(vllm, selector="lru", arms=list(POLICIES)) as plugin:
            outcomes = crowd(vllm, 1500, lambda _: command(plugin, policy=rng.choice(POLICIES)))
            assert command(plugin)["mode"] == "managing" and command(plugin)["switches"] > 300
            assert_all_blocks_are_free(vllm, plugin)
        assert outcomes["preempted"] > 20 and contents.counts["hits"] > 200
        assert contents.counts["read"] > 10_000 and not contents.counts["wrong"]

    def test_no_read_is_wrong_while_the_mode_keeps_changing(self, vllm, contents):
        with plugged(vllm, selector="return_time", arms=["lru", "return_time"]) as plugin:
            crowd_through_modes(vllm, plugin, 400)
        assert not contents.counts["wrong"]

    def test_that_check_fails_if_a_state_is_hit_in_the_step_that_computes_it(
        self, vllm, contents, monkeypatch
    ):
        class Forgetful(set):
            def add(self, _):
                """The state then passes for an old one."""

        manager = vllm.cache_manager
        if hasattr(manager.block_pool, "_unmaterialized_block_ids"):
            monkeypatch.setattr(manager.block_pool, "_unmaterialized_block_ids", Forgetful())
        else:
            states = manager.coordinator.single_type_managers[0]
            monkeypatch.setattr(states, "cached_blocks_this_step", Forgetful())
        with plugged(vllm, selector="return_time"):
            crowd(vllm, 300, lambda _: None)
        assert contents.counts.pop("wrong")

    def test_conversations_are_recorded_and_lru_saves_nothing_on_its_shadow(self, vllm, tmp_path):
        rng, demoted = np.random.default_rng(0), 0
        with plugged(vllm, selector="lru", record=str(tmp_path / "r")) as plugin:
            chats = [rng.integers(1000, size=20).tolist() for _ in range(7)]
            for chat in rng.integers(len(chats), size=40):
                chats[chat] += rng.integers(1000, size=rng.integers(10, 30)).tolist()
                serve(vllm, chats[chat])
                demoted += plugin.pool_hooks.pool.compiled.demoted.size(0)
            plugin.worker.catch_up()
            status = command(plugin)
        assert demoted and status["compared"]["lru_hit_tokens"] == status["hit_tokens"] > 0
        recording = read_recording(tmp_path / "r")
        assert recording.layout == PLANNED["states and a window"]
        replayed = hits("lru", recording.trace, recording.cache_tokens, layout=recording.layout)
        assert replayed.tolist() == recording.hit_tokens.tolist()
