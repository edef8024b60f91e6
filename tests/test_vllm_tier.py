"""A real vLLM with its own CPU tier: the weightless worker, and the savings behind that tier."""

import json
import time
from contextlib import closing

import numpy as np
import pytest
from plugged import BLOCK, Clock, command, logged, plugged, prompt, serve

from wakman.rig.in_process import WEIGHTLESS_COSTS, InProcessVllm
from wakman.scripts.main import main
from wakman.traffic.costs import Costs
from wakman.vllm.connectors import ordered_connector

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
        with start(times * POOL, async_scheduling=together > 1) as vllm:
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
