"""A real vLLM with its own CPU tier: the weightless worker, our policies there, and the savings."""

import json
import time
from contextlib import closing

import numpy as np
import pytest
from contents import Contents
from plugged import (
    BLOCK,
    Clock,
    command,
    crowd,
    crowd_through_modes,
    logged,
    plugged,
    prompt,
    serve,
)
from support import POLICIES, SERIAL, spec_of, tangled_trace

from wakman.engines.settings import make_engine
from wakman.envs import CpuTier, Load, Slo, Timing
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.rig.in_process import WEIGHTLESS_COSTS, InProcessVllm, tier_options
from wakman.scripts.main import main
from wakman.traffic import Workload, generate
from wakman.traffic.costs import Costs
from wakman.vllm import management
from wakman.vllm.connectors import TIER_POLICY, ordered_connector
from wakman.vllm.entry_points import SCHEDULER
from wakman.vllm.internals import tier_policy_of
from wakman.vllm.scheduler import _control

pytestmark = pytest.mark.vllm

POOL, CHUNK_BYTES = 300, 4096


def start(cpu_blocks, connector="OffloadingConnector", extra=(), **options):
    extra = {"cpu_bytes_to_use": cpu_blocks * CHUNK_BYTES, **dict(extra)}
    if cpu_blocks:
        transfer = {"kv_connector": connector, "kv_connector_extra_config": extra}
        options["kv_transfer_config"] = transfer | {"kv_role": "kv_both"}
    return closing(InProcessVllm(None, POOL, BLOCK, options))


def conversations():
    """A few long chats come back often, among prompts that never do and chats that are slow."""
    rng, requests = np.random.default_rng(0), []
    for _ in range(400):
        when, tokens, kind = rng.uniform(0, 1500), [], rng.integers(3)
        for _ in range([1, 3, 7][kind]):
            tokens = tokens + rng.integers(1, 9999, rng.integers(30, [900, 300, 90][kind])).tolist()
            requests.append((when, tokens, reply := rng.integers(1, 9999, 3).tolist()))
            tokens, when = tokens + reply, when + rng.lognormal(np.log([1, 250, 25][kind]), 0.3)
    return sorted(requests)


def replay(vllm, selector, together):
    """Return the status, and the tokens that vLLM itself says were not computed."""
    cached = 0
    with plugged(
        vllm, clock := Clock(), selector=selector, arms=[selector], guard_seconds=0
    ) as ours:
        for number, (clock.now, tokens, reply) in enumerate(requests := conversations()):
            vllm.submit(tokens, reply)
            is_sent = (number + 1) % together == 0 or number + 1 == len(requests)
            while is_sent and vllm.scheduler.has_requests():
                cached += sum(output.num_cached_tokens for output in vllm.step())
        ours.worker.catch_up()
        return command(ours), cached


@pytest.mark.parametrize(("times", "together"), [(0, 1), (2, 1), (10, 1), (2, 4)])
def test_the_savings_are_those_against_stock_with_the_same_tier(times, together):
    runs = []
    for selector in ("lru", "return_time"):
        with start(times * POOL, extra=TIER_POLICY, async_scheduling=together > 1) as vllm:
            runs.append(replay(vllm, selector, together))
    (stock, stocks_cached), (ours, cached) = runs
    # Four prompts are a sixth of the smaller tier, so their order within a step shows.
    prefill, slack = cached - stocks_cached, 0.001 * together * ours["prompt_tokens"]
    hits = ours["hit_tokens"] - stock["hit_tokens"]
    assert ours["mode"] == "managing" and hits > 20 * slack
    assert ours["prefill_tokens_saved"] == pytest.approx(prefill, rel=0.05, abs=slack)
    assert ours["loaded_tokens_saved"] == pytest.approx(hits - prefill, rel=0.05, abs=slack)
    assert abs(stock["prefill_tokens_saved"]) <= slack
    assert (ours["cpu_tier"] or {"tokens": 0})["tokens"] == times * POOL * BLOCK


@pytest.mark.parametrize("connector", ["OffloadingConnector", "SimpleCPUOffloadConnector"])
def test_a_load_takes_its_time_and_spares_the_prefill(connector, monkeypatch):
    costs = Costs(1e-6, 0, 0, 0, 0, per_loaded=0.2 / (100 * BLOCK))
    monkeypatch.setenv(WEIGHTLESS_COSTS, json.dumps(costs._asdict()))
    with start(10 * POOL, connector) as vllm:
        assert serve(vllm, *(prompt(name, 100) for name in range(5))) == [0] * 5
        began = time.monotonic()
        assert serve(vllm, prompt(0, 100)) == [100] and time.monotonic() - began >= 0.2


@pytest.mark.parametrize("times", [2, 10])
def test_each_request_has_the_simulators_hits_in_both_tiers(times):
    trace, arms = tangled_trace(times, 600), parse_arms(["lru", "return_time", "s3fifo", "gdsf"])
    with closing(make_engine("vllm")) as vllm:
        # A switch to `lru` takes up vLLM's own books, whose order is not quite our tier's.
        for choices in ([0], [1], [0, *np.random.default_rng(0).integers(1, 4, size=30)]):
            for engine in (vllm, simulator := make_engine()):
                engine.reset(trace, spec_of(24 * 16, SERIAL, tier=CpuTier(times * 24 * 16)))
                for step, choice in enumerate(choices):
                    engine.advance(8 * step)
                    engine.switch(arms[choice])
                engine.finish()
            assert vllm.hit_tokens.tolist() == simulator.hit_tokens.tolist()
            assert vllm.cpu_hit_tokens.tolist() == simulator.cpu_hit_tokens.tolist()
            assert np.count_nonzero(vllm.cpu_hit_tokens) > 100


@pytest.mark.parametrize(("times", "users"), [(2, 40), (10, 30)])
def test_under_load_the_turns_are_the_simulators(times, users):
    costs = {"per_token": 4e-3, "step": 0.2, "per_loaded": 1e-4}
    timing, turns = Timing("batched", costs=costs, max_num_batched_tokens=256), []
    trace = generate(Workload("coding-agents", length_scale=0.02, block_size=16), 0, timing=timing)
    load, tier = Load(users=users, seconds=800), CpuTier(times * 16_384)
    with closing(make_engine("vllm")) as vllm:
        for name in ("lru", "auto"):
            for engine in (vllm, make_engine()):
                agent = make_agent(name, parse_arms("serving"))
                evaluate(agent, engine, trace, spec_of(16_384, timing, load=load, tier=tier))
                turns.append(service_of(engine, load, Slo()).columns["turns"])
                assert np.count_nonzero(engine.cpu_hit_tokens) > 100
    assert turns[::2] == pytest.approx(turns[1::2], rel=0.05)


class TestPlugin:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        options = tier_options(150, BLOCK) | {"async_scheduling": True}
        with closing(InProcessVllm(None, 40, BLOCK, options)) as vllm:
            vllm.contents, steps = Contents(vllm), iter(range(10**9))
            vllm.executor.keep_time(steps.__next__, 0.0)
            vllm.executor.copies.store_seconds = 3  # This clock counts steps.
            yield vllm

    def test_no_read_is_wrong_under_constant_switching_and_preemption(self, vllm):
        rng, names = np.random.default_rng(0), [*POLICIES, "return_time+reserve(seconds=2)"]
        with plugged(vllm, time.monotonic, selector="lru", arms=names) as plugin:

            def switch(outcomes):
                command(plugin, policy=rng.choice(names))
                requests = vllm.scheduler.requests.values()
                outcomes["resuming"] += any(request.num_preemptions for request in requests)

            outcomes = crowd(vllm, 600, switch, clients=32, resets=False, stretch=6)
            assert command(plugin)["mode"] == "managing" and plugin.admission_hooks.may_hold
            vllm.clear()
            assert (
                not plugin.tier.pool.table.refs.any()
                and not tier_policy_of(vllm.scheduler).hooks._prompts
            )
        assert outcomes["resuming"] > 20 and not outcomes["wrong"]
        assert vllm.contents.counts["loads"] > 50 and not vllm.contents.counts["wrong"]

    def test_no_read_is_wrong_while_the_mode_keeps_changing(self, vllm):
        loads, arms = vllm.contents.counts["loads"], ["lru", "return_time+reserve(seconds=2)"]
        with plugged(vllm, time.monotonic, selector=arms[1], arms=arms) as plugin:
            crowd_through_modes(vllm, plugin, 400, clients=32, resets=False, stretch=3)
        assert vllm.contents.counts["loads"] > loads + 20 and not vllm.contents.counts["wrong"]

    def test_a_reset_empties_the_tier_and_its_shadow_or_else_nothing(self, vllm):
        prompts, pin = [prompt(name, 10) for name in range(12)], {"policy": "lru", "reset": True}
        with plugged(vllm, clock := Clock(), selector="lru") as plugin:
            vllm.scheduler.wakman = plugin
            serve(vllm, *prompts)
            vllm.submit(prompt(99, 2), [1] * 20)
            vllm.step()
            assert _control(vllm._core, pin)["code"] == 409
            assert serve(vllm, prompts[3])[0] == 10
            assert "code" not in _control(vllm._core, pin)
            clock.now = 5
            assert serve(vllm, *prompts) == [0] * 12
            plugin.worker.catch_up()
            assert command(plugin)["prefill_tokens_saved"] == 0

    def hurry(self, vllm):
        """Documents stay popular among prompts that are of no further use. Return the counts."""
        vllm.contents.counts.clear()
        with plugged(vllm, clock := Clock(), selector="arc", arms=["arc"]) as plugin:
            for clock.now in range(400):
                name = clock.now // 2 % 9 if clock.now % 2 else clock.now + 100
                vllm.submit(prompt(name, 4), [1])
                vllm.step()
            serve(vllm, *(prompt(name + 100, 4) for name in range(350, 400, 2)))
            assert command(plugin)["mode"] == "managing"
        return vllm.contents.counts.copy()

    def test_a_block_in_mid_copy_is_spared_or_else_the_worker_must_wait(self, vllm, monkeypatch):
        monkeypatch.setattr(vllm.executor.copies, "store_seconds", 9)
        spared = self.hurry(vllm)
        monkeypatch.setattr(management, "copies_of", lambda scheduler: ())
        reused = self.hurry(vllm)
        assert reused["fences"] > 5 * spared["fences"] + 50 and spared["loads"]
        assert not reused["wrong"] and not spared["wrong"]
        monkeypatch.setattr(vllm.contents, "heeds_fences", False)
        assert self.hurry(vllm)["wrong"]
        vllm.contents.counts.clear()

    def test_after_a_fault_in_the_tier_both_tiers_go_on_as_stock(self, vllm, monkeypatch):
        with logged() as lines, plugged(vllm, selector="arc") as plugin:
            serve(vllm, *(prompt(name, 10) for name in range(20)))
            monkeypatch.setattr(plugin.tier, "take", None)
            serve(vllm, *(prompt(name, 10) for name in range(20, 40)))
            assert command(plugin)["mode"] == "fallback" and "fell back" in lines[0]
            assert tier_policy_of(vllm.scheduler).hooks is None
            assert serve(vllm, prompt(30, 10), prompt(20, 10)) == [10, 0]


@pytest.mark.parametrize("extra", [{}, {"eviction_policy": "lru"}], ids=["default", "lru"])
def test_the_one_flag_governs_the_tier_unless_it_is_asked_for_lru(extra, monkeypatch):
    monkeypatch.setenv("WAKMAN_SELECTOR", "arc")
    monkeypatch.setenv("WAKMAN_ARMS", "lru,arc")
    with start(2 * POOL, extra=extra, scheduler_cls=SCHEDULER) as vllm:
        serve(vllm, *(prompt(name, 100) for name in (0, 0, 1, 1, 2, 2, 3, 3, *range(4, 12))))
        hits = serve(vllm, *(prompt(name, 100) for name in (3, 2, 1, 0)))
        given = vllm.scheduler.vllm_config.kv_transfer_config.kv_connector_extra_config
        assert vllm.scheduler.wakman.tier.is_stock == bool(extra)
        assert given.keys() == {"cpu_bytes_to_use", *extra}
        assert (sum(hits) > POOL) == (not extra)  # ARC keeps through a scan what came twice.


def test_behind_a_connector_that_we_cannot_model_no_savings_are_claimed():
    engine = start(POOL, extra={"eviction_policy": "arc"})
    with engine as vllm, logged() as lines, plugged(vllm, selector="lru") as plugin:
        status = command(plugin)
    assert status["prefill_tokens_saved"] is status["loaded_tokens_saved"] is None
    assert "cannot tell" in lines[0] and "with its own eviction_policy" in lines[0]


def test_doctor_tells_which_connectors_it_can_model(capsys, own_environment):
    assert main(["doctor", "--weightless", "--kv-offloading-size", "1"]) == 0
    assert "cannot tell" not in capsys.readouterr().out
    other = json.dumps({"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"})
    assert main(["doctor", "--weightless", "--kv-transfer-config", other]) == 0
    assert "no model of DecodeBenchConnector" in capsys.readouterr().out


def test_lmcaches_lazy_offload_is_known_to_rely_on_the_free_list():
    inner = {"kv_connector": "LMCacheMPConnector"}
    assert ordered_connector("MultiConnector", {"connectors": [inner]}) is None
    inner["kv_connector_extra_config"] = {"lmcache.mp.lazy_offload": True}
    assert "LMCacheMP" in ordered_connector("MultiConnector", {"connectors": [inner]})
