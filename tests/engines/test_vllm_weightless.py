"""The real vLLM engine, with no model, against the simulator."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support import (
    HYBRIDS,
    PACED,
    POLICIES,
    SERIAL,
    hit_rate,
    hits,
    outputs_of,
    read_csv,
    spec_of,
    switch_at_random,
    tangled_trace,
)

from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME
from wakman.cache.layout import Layout
from wakman.cache.table import evictable_blocks
from wakman.engines.settings import make_engine
from wakman.envs import PolicySwitchEnv
from wakman.experiments.evaluation import evaluate
from wakman.scripts.main import main
from wakman.selection import Heuristic, load_selector
from wakman.traffic import Workload, generate
from wakman.traffic.converting.tokens import TokenScript

pytestmark = pytest.mark.vllm

POOL_TOKENS = 48 * 16


class TestEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with closing(make_engine("vllm")) as engine:
            yield engine

    @pytest.mark.parametrize("agent", [*POLICIES, "belady"])
    def test_serial_hits_equal_the_simulators_for_every_request(self, vllm, agent):
        trace = tangled_trace(0, count=600)
        found = hits(agent, trace, POOL_TOKENS, engine=vllm).tolist()
        assert found == hits(agent, trace, POOL_TOKENS).tolist()
        assert agent == "lru" or found != hits("lru", trace, POOL_TOKENS).tolist()

    @pytest.mark.parametrize("seed", range(3))
    def test_serial_events_equal_the_simulators_under_random_switches(self, vllm, seed):
        real, simulated = (
            switch_at_random(engine, tangled_trace(seed, count=600), POOL_TOKENS, SERIAL, seed)
            for engine in (vllm, make_engine())
        )
        for ours, theirs in zip(simulated, real, strict=True):
            assert ours.records.tolist() == theirs.records.tolist()
            assert ours.offsets.tolist() == theirs.offsets.tolist()

    @pytest.mark.parametrize("layout", HYBRIDS, ids=str)
    def test_with_sliding_windows_it_equals_the_simulator(self, vllm, layout):
        trace = tangled_trace(0, count=400)
        for agent in ("lru", "s3fifo_drain", "return_time"):
            found = hits(agent, trace, POOL_TOKENS, SERIAL, vllm, layout).tolist()
            assert found == hits(agent, trace, POOL_TOKENS, layout=layout).tolist()
            assert found != hits(agent, trace, POOL_TOKENS).tolist()

    @pytest.mark.parametrize("dense", [True, False])
    def test_with_sliding_windows_paced_it_is_within_a_point(self, vllm, dense):
        trace = generate(Workload(seconds=400, length_scale=0.2), 0, "30-30-40")
        real, simulated = (
            hit_rate("s3fifo_drain", trace, 32_768, PACED, engine, Layout(1, 2, 200, dense))
            for engine in (vllm, None)
        )
        assert real == pytest.approx(simulated, abs=0.01)

    def test_the_environment_sees_the_same_on_either_engine(self, vllm):
        trace = tangled_trace(4, gap=2)
        envs = [PolicySwitchEnv(trace, "paper", POOL_TOKENS, SERIAL, e) for e in (vllm, "sim")]
        np.testing.assert_equal(*(env.reset(seed=0) for env in envs))
        for step in range(15):
            np.testing.assert_equal(*(env.step(step // 2 % 2) for env in envs))

    @pytest.mark.parametrize("timing", [SERIAL, PACED], ids=lambda timing: timing.name)
    def test_lru_gives_what_stock_vllm_gives(self, vllm, timing, monkeypatch):
        trace = tangled_trace(5, gap=3)
        ours = hits("lru", trace, POOL_TOKENS, timing, vllm)
        vllm.reset(trace, spec_of(POOL_TOKENS, timing))
        vllm.detach()
        outputs = outputs_of(vllm, monkeypatch)
        assert len(vllm.advance(np.inf).records) == 0
        outputs.sort(key=lambda output: int(output.request_id))
        assert [output.num_cached_tokens for output in outputs] == ours.tolist()

    def test_preemption_and_switches_lose_no_block_request_or_token(self, vllm, monkeypatch):
        steps = switch_at_random(vllm, tangled_trace(6, gap=0.1), POOL_TOKENS, PACED, seed=0)
        vllm.reset(tangled_trace(6), spec_of(POOL_TOKENS, PACED))
        outputs = outputs_of(vllm, monkeypatch)
        kinds = np.concatenate([events.records["kind"] for events in steps])
        counts = np.bincount(np.append(kinds, vllm.advance(np.inf).records["kind"]))
        assert counts[ADMIT] == counts[FINISH] == len(vllm.trace)
        assert counts[PREEMPT] == counts[RESUME] > 10

        outputs.sort(key=lambda output: int(output.request_id))
        script = TokenScript(vllm.served)
        replies = [script.request(index)[1] for index in range(len(vllm.trace))]
        assert [output.outputs[0].token_ids for output in outputs] == replies
        free = vllm.vllm.cache_manager.block_pool.free_block_queue.get_all_free_blocks()
        cached = [block.block_id - 1 for block in free if block.block_hash is not None]
        assert len(free) == 48 and cached == evictable_blocks(vllm.pool_hooks.pool.table).tolist()

    def test_a_request_too_large_is_counted_as_in_the_simulator(self, vllm):
        trace, simulator = tangled_trace(0), make_engine()
        found = hits("lru", trace, 257, engine=vllm)
        assert found.tolist() == hits("lru", trace, 257, engine=simulator).tolist()
        assert vllm.clients.rejected == simulator.clients.rejected > 0

    def test_the_infinite_bound_equals_the_simulators(self, vllm):
        trace = tangled_trace(0)
        assert (
            hits("infinite", trace, 16, engine=vllm).tolist()
            == hits("infinite", trace, 16).tolist()
        )

    @pytest.mark.parametrize("replies", ["intact", "rewritten"])
    def test_paced_hit_rates_are_within_a_point_of_the_simulators(self, vllm, replies):
        workload = replace(Workload(seconds=1200, length_scale=0.2), replies=replies)
        trace, pool = generate(workload, 0, "50-50-0"), 49_152
        lru, wakman = (hit_rate(agent, trace, pool) for agent in ("lru", "wakman"))
        assert hit_rate("lru", trace, pool, engine=vllm) == pytest.approx(lru, abs=0.01)
        assert evaluate(Heuristic(), vllm, trace, spec_of(pool, PACED)) == 1 and wakman > lru
        assert vllm.hit_tokens.sum() / trace.prompt_tokens.sum() == pytest.approx(wakman, abs=0.01)


def test_compare_gives_the_count_of_stock_vllm_on_a_public_trace(public_traces, tmp_path):
    expected = read_csv(public_traces / "vllm-hits.csv")[0]
    tokens = int(expected["blocks"]) * int(expected["block_size"])
    trace = [f"trace={public_traces / expected['trace']}", f"cache.tokens={tokens}"]
    agents = ["agents=[lru]", "arms=[lru]", "engine=vllm", "timing=serial"]
    assert main(["compare", *trace, *agents, f"out={tmp_path}"]) == 0
    assert read_csv(tmp_path / "results.csv")[0]["hit_tokens"] == expected["hit_tokens"]


def test_ppo_trains_on_vllm_from_a_run_in_the_simulator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = [
        "train",
        "agent=ppo",
        "workload=small",
        "cache.tokens=2048",
        "steps=48",
        "judge_seeds=[]",
    ]
    assert main([*train, "out=sim"]) == 0
    assert main([*train, "engine=vllm", "init=sim", "out=vllm"]) == 0
    before, after = (load_selector(f"{run}/checkpoint.safetensors") for run in ("sim", "vllm"))
    assert 0 < np.abs(after.layers[0].weight - before.layers[0].weight).max() < 0.05
    episodes = read_csv(tmp_path / "vllm" / "episodes.csv")
    assert len(episodes) == 2 and all(
        int(row["hit_tokens"]) > 0.1 * int(row["prompt_tokens"]) for row in episodes
    )
