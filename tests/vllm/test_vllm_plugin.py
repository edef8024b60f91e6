"""The plugin at work in a real, weightless vLLM."""

import os
import re
import sys
from contextlib import closing

import newest_first  # noqa: F401  (It registers the policy.)
import numpy as np
import psutil
import pytest
from plugged import (
    BLOCK,
    CAPACITY,
    SOAK,
    Clock,
    assert_all_blocks_are_free,
    command,
    hot_and_scan,
    logged,
    plugged,
    prompt,
    serve,
)
from safetensors.numpy import load_file
from support import POLICIES

from wakman import api
from wakman.control import worker
from wakman.policies import Arm
from wakman.rig.in_process import InProcessVllm
from wakman.traffic.costs import REFERENCE, costs_json
from wakman.traffic.reading.recordings import read_recording
from wakman.traffic.recording.tenants import TenantKeyer, tenant_name
from wakman.vllm import metrics

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    with closing(InProcessVllm(None, CAPACITY, BLOCK, {"async_scheduling": True})) as engine:
        assert type(engine.scheduler).__name__ == "AsyncScheduler"
        yield engine


def pairs(clock, plugin, count, first=0):
    """Two new prompts a second, which both return at once."""
    for name in range(first, first + count):
        yield from [prompt(100 + 2 * name), prompt(101 + 2 * name)] * 2
        clock.now += 1
        plugin.worker.catch_up()


def test_observing_leaves_the_hits_stock_and_tells_what_an_arm_would_gain(vllm):
    vllm.clear()
    stock = serve(vllm, *hot_and_scan(5))
    with plugged(vllm, selector="s3fifo_drain") as plugin:
        gain = BLOCK * (sum(serve(vllm, *hot_and_scan(5))) - sum(stock))
        plugin.worker.catch_up()
        assert command(plugin)["tokens_saved"] == gain > 0
    with plugged(vllm, mode="observe") as plugin:
        assert serve(vllm, *hot_and_scan(5)) == stock
        plugin.worker.catch_up()
        status = command(plugin)
        assert "observe" in command(plugin, policy="arc")["error"]
    assert (status["mode"], status["policy"], status["tokens_saved"]) == ("observing", "stock", 0)
    assert status["shadows"]["s3fifo_drain"]["tokens_saved"] == gain


def test_the_live_pool_has_memory_only_for_the_policies_that_have_governed(vllm):
    with plugged(vllm, selector="auto") as plugin:
        kept = [{arm.name for arm in plugin.pool_hooks.pool._kept if isinstance(arm, Arm)}]
        assert command(plugin, policy="arc")["policy"] == "arc"
        kept.append({arm.name for arm in plugin.pool_hooks.pool._kept if isinstance(arm, Arm)})
    assert kept == [{"lru", "return_time"}, {"lru", "return_time", "arc"}]


def test_the_seconds_saved_are_modelled_with_the_costs_that_were_named(vllm, tmp_path):
    path = tmp_path / "costs.json"
    path.write_text(costs_json(REFERENCE._replace(per_token=0.5, per_pair=0.25)))
    with plugged(vllm, costs=str(path)) as plugin:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        plugin.worker.catch_up()
        assert command(plugin)["modelled"]["prefill_seconds_saved"] == 32 + 512


def test_bad_costs_get_one_warning_and_the_server_goes_on(vllm):
    with logged() as lines, plugged(vllm, costs="h1000") as plugin:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        status = command(plugin)
    assert (status["mode"], status["modelled"]) == ("managing", None)
    assert len(lines) == 1 and "WAKMAN_COSTS cannot be used: unknown costs 'h1000'" in lines[0]


@pytest.mark.parametrize("settings", [{}, {"mode": "observe"}, {"selector": "arc"}])
def test_a_restart_keeps_what_the_predictor_has_learned(vllm, settings, tmp_path):
    clock, path = Clock(), tmp_path / "new" / "predictor"
    with plugged(vllm, clock, predictor=str(path), **settings) as plugin:
        for tokens in pairs(clock, plugin, 100):
            serve(vllm, tokens)
        clock.now += 600
        plugin.worker.catch_up()
        status, first = command(plugin), load_file(path)
        assert not status["predictor"]["loaded"] and 0 < status["predictor"]["log_loss"] < 2
        assert b'wakman_forecast_log_loss{engine="0",model_name="m"} 0.' in metrics.render(
            [status], "m"
        )
        serve(vllm, prompt(7))
    last = load_file(path)
    assert last["releases"] == first["releases"] + 1 > 100
    with plugged(vllm, predictor=str(path)) as plugin:
        assert command(plugin)["predictor"]["loaded"]
        shadow = plugin.worker.control.controller.monitor.shadows.pools[-1]
        for (predictor,) in (plugin.pool_hooks.pool.listeners, shadow.listeners):
            assert np.array_equal(predictor.model.outputs, last["outputs"])


def test_a_damaged_predictor_is_named_and_left_and_the_server_starts_cold(vllm, tmp_path):
    (path := tmp_path / "predictor").write_bytes(b"not numbers")
    with logged() as lines, plugged(vllm, predictor=str(path)) as plugin:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        status = command(plugin)
    assert (status["mode"], status["predictor"]["loaded"]) == ("managing", False)
    assert len(lines) == 1 and f"{path} is cut short" in lines[0] and "starts cold" in lines[0]
    assert status["predictor"]["problem"] in lines[0] and path.read_bytes() == b"not numbers"


def test_a_predictor_that_cannot_be_saved_stops_nothing(vllm, tmp_path):
    (tmp_path / "file").touch()
    clock = Clock()
    with logged() as lines, plugged(vllm, clock, predictor=str(tmp_path / "file" / "p")) as plugin:
        for _ in range(2):
            serve(vllm, prompt(1))
            clock.now += 601
            plugin.worker.catch_up()
        assert command(plugin)["mode"] == "managing"
    assert len(lines) == 1 and "cannot write" in lines[0]


def test_auto_switches_says_why_and_yields_to_a_pin(vllm):
    clock = Clock()
    with plugged(vllm, clock, arms="paper") as plugin:
        for turn in range(8):
            serve(vllm, *hot_and_scan(1, 1000 * (turn + 1)))
            clock.now += 10
            plugin.worker.catch_up()
        (switch,) = command(plugin)["recent_switches"]
        assert switch["to"] == "s3fifo_drain" and "leads that of lru" in switch["reason"]
        command(plugin, policy="lru")
        clock.now += 10
        plugin.worker.catch_up()
        assert command(plugin)["policy"] == "lru"
        command(plugin, selector="auto")
        plugin.worker.catch_up()
        assert command(plugin)["policy"] == "s3fifo_drain"


def test_the_guard_returns_to_lru_for_a_while_but_leaves_a_pin_alone(vllm):
    clock = Clock()
    with plugged(vllm, clock, selector="newest_first", guard_seconds=20) as plugin:
        serve(vllm, *hot_and_scan(1))
        for tokens in pairs(clock, plugin, 60):
            serve(vllm, tokens)
        status = command(plugin)
        assert (status["policy"], status["guard"]) == ("lru", {"state": "holding", "trips": 1})
        assert "behind LRU" in status["recent_switches"][-1]["reason"]
        assert status["tokens_saved"] < 0
        clock.now += 120
        plugin.worker.catch_up()
        assert command(plugin)["policy"] == "newest_first"
        command(plugin, policy="newest_first")
        for tokens in pairs(clock, plugin, 60, first=100):
            serve(vllm, tokens)
        assert command(plugin)["policy"] == "newest_first"


def test_a_full_queue_sheds_whole_requests_and_pauses_the_guard(vllm, monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "QUEUE_BLOCKS", 200)
    clock, settings = Clock(), {"guard_seconds": 20, "record": str(tmp_path / "r")}
    with plugged(vllm, clock, selector="newest_first", **settings) as plugin:
        with plugin.worker._working:  # As if the worker were slow.
            serve(vllm, *hot_and_scan(1))
            assert len(plugin.worker._queue) == 16
        plugin.worker.catch_up()
        assert command(plugin)["counted"]["requests"] == 48
        for tokens in pairs(clock, plugin, 60):
            serve(vllm, tokens)
        status = command(plugin)
        assert not plugin.worker.control.controller.stock.shadows.pools[0].table.refs.any()
    assert (status["shed_requests"], status["requests"]) == (40, 288)
    assert (status["policy"], status["guard"]["state"]) == ("newest_first", "paused")
    recording = read_recording(tmp_path / "r")
    assert (recording.shed, len(recording.trace)) == (40, 248)


@pytest.mark.parametrize(
    "hint",
    [
        lambda pool, blocks: (pool.touch(blocks), pool.free_blocks(blocks, evict_first=True)),
        lambda pool, blocks: pool.deprioritize_blocks(blocks),
        lambda pool, blocks: (pool.touch(blocks), pool.unpin_blocks(blocks, lambda _: None)),
        lambda pool, blocks: next(pool.free_block_queue.iter_blocks_after(None)),
        lambda pool, blocks: pool.free_block_queue.prepend_n(pool.free_block_queue.popleft_n(2)),
    ],
    ids=["evict_first", "deprioritize_blocks", "unpin_blocks", "iter_blocks_after", "popleft_n"],
)
def test_a_hint_about_order_is_honoured_as_stock_would(vllm, hint, request):
    pool, name = vllm.cache_manager.block_pool, request.node.callspec.id

    def scenario():
        serve(vllm, *map(prompt, range(30)))
        hint(pool, pool.free_block_queue.get_all_free_blocks()[-4:])
        return serve(vllm, *map(prompt, [100, 101, 102, *range(29, -1, -1)]))

    vllm.clear()
    stock = scenario()
    with plugged(vllm, selector="newest_first") as plugin, logged() as lines:
        assert scenario() == stock
        assert (plugin.mode, plugin.status()["fallbacks"]) == ("observing", 0)
    assert len(lines) == 1 and name in lines[0]


@pytest.mark.parametrize("policy", POLICIES)
def test_pins_are_no_hits_and_dropped_hashes_go_first(vllm, policy):
    pool = vllm.cache_manager.block_pool
    with plugged(vllm, selector=policy) as plugin:
        serve(vllm, *map(prompt, range(31)))
        last, table = pool.free_block_queue.get_all_free_blocks()[-4:], plugin.pool_hooks.pool.table
        pool.touch(last)
        pool.free_blocks(last)
        assert table.history.uses.max() == 1
        pool.evict_blocks({block.block_id for block in last})
        assert serve(vllm, prompt(100, blocks=7), *map(prompt, range(30))) == [0, *[4] * 30]
        assert plugin.mode == "managing"
        assert_all_blocks_are_free(vllm, plugin)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("switched", [False, True], ids=["throughout", "after a switch"])
def test_blank_blocks_go_first_and_then_a_chains_tail(vllm, policy, switched):
    chain = prompt(1, blocks=100)
    with plugged(vllm, selector="lru" if switched else policy, arms=POLICIES) as plugin:
        assert serve(vllm, chain, *[[name] * 5 for name in range(50)], chain)[-1] == 100
        command(plugin, policy=policy)
        assert serve(vllm, prompt(2, blocks=57), chain)[-1] == CAPACITY - 58


def test_a_reply_can_be_hit_while_it_is_still_being_generated(vllm):
    with plugged(vllm, selector="arc") as plugin:
        vllm.submit(prompt(1), [7] * 200)
        for _ in range(60):
            vllm.step()
        assert serve(vllm, prompt(1) + [7] * 50) == [7, 0]
        assert plugin.mode == "managing"
        assert_all_blocks_are_free(vllm, plugin)


def test_a_request_that_waits_or_is_preempted_counts_once(vllm):
    with plugged(vllm, selector="arc") as plugin:
        prompts = [prompt(name % 5, blocks=30) for name in range(12)]
        for tokens in prompts:
            vllm.submit(tokens, [7] * 200)
        requests, outputs = list(vllm.scheduler.requests.values()), []
        while vllm.busy:
            outputs += vllm.step()
        status = command(plugin)
    assert sum(request.num_preemptions for request in requests) > 0
    assert (status["requests"], status["prompt_tokens"]) == (12, sum(map(len, prompts)))
    assert status["hit_tokens"] == sum(output.num_cached_tokens for output in outputs) > 0


def test_salts_keep_tenants_apart_and_a_reset_empties_the_shadows(vllm):
    from vllm import SamplingParams

    def hit(salt, **sampling):
        request = {"prompt_token_ids": prompt(1), "cache_salt": salt}
        parameters = SamplingParams(max_tokens=1, detokenize=False, **sampling)
        return vllm.llm.generate(request, parameters, use_tqdm=False)[0].num_cached_tokens // BLOCK

    with plugged(vllm) as plugin:
        assert [hit("a"), hit("b"), hit("a"), hit("a", skip_reading_prefix_cache=True)] == [
            0,
            0,
            4,
            0,
        ]
        assert vllm.llm.reset_prefix_cache()
        assert [hit("a"), hit("a")] == [0, 4]
        plugin.worker.catch_up()
        assert command(plugin)["compared"]["lru_hit_tokens"] == 8 * BLOCK


def test_a_tenant_has_one_keyed_name_in_the_status_the_recording_and_its_analysis(
    vllm, tmp_path, monkeypatch, capsys
):
    from vllm import SamplingParams

    monkeypatch.setenv("WAKMAN_RECORD_KEY", secret := "a secret that replicas share")
    path, parameters = tmp_path / "traffic.rec", SamplingParams(max_tokens=1, detokenize=False)
    with plugged(vllm, record=str(path)) as plugin:
        for number in range(25):
            for salt, tokens in {"acme-salt": prompt(1), None: prompt(number)}.items():
                request = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
                vllm.llm.generate(request, parameters, use_tqdm=False)
        plugin.worker.catch_up()
        status = command(plugin)
    name = tenant_name(TenantKeyer(secret)("salt", "acme-salt"))
    blocks = {key: sums["hit_tokens"] // BLOCK for key, sums in status["tenants"].items()}
    assert blocks == {"other": 18 * 4, name: 6 * 4, "none": 0}
    assert "acme" not in str(status) and b"acme" not in path.read_bytes()
    api.analyze(path, out=tmp_path / "run", workers=1)
    assert re.search(rf"\n{name} +25 +94.5% +94.5% +\+0.00", capsys.readouterr().out)
    assert name in (tmp_path / "run" / "report.html").read_text()


def test_a_full_disk_stops_the_recording_alone(vllm, tmp_path):
    with plugged(vllm, record=str(tmp_path / "r")) as plugin, logged() as lines:
        serve(vllm, prompt(1), prompt(2))
        plugin.worker.catch_up()
        full = os.open("/dev/full", os.O_WRONLY)
        os.dup2(full, plugin.worker.recorder._file)
        os.close(full)
        for _ in range(2):
            assert serve(vllm, prompt(1)) == [4]
            plugin.worker.catch_up()
        status = command(plugin)
    assert status["mode"] == "managing" and "No space" in status["recording"]["stopped"]
    assert len(lines) == 1 and len(read_recording(tmp_path / "r").trace) == 2


def test_each_step_gets_the_room_that_speculation_asks_for(vllm):
    from vllm import SamplingParams
    from vllm.v1.request import Request, RequestStatus

    manager, held = vllm.cache_manager, []
    request = Request("draft", [7] * 3, SamplingParams(max_tokens=9), None)
    with plugged(vllm, Clock()) as plugin:
        for blocks in range(1, 5):
            tokens = request.num_tokens - request.num_computed_tokens
            manager.allocate_slots(request, tokens, num_lookahead_tokens=blocks * BLOCK)
            held.append(CAPACITY - manager.block_pool.get_num_free_blocks())
            request.num_computed_tokens += tokens
            request.append_output_token_ids(7)
        request.status = RequestStatus.FINISHED_STOPPED
        manager.free(request)
        assert command(plugin)["mode"] == "managing"
    assert held == [2, 3, 4, 5]


def test_memory_stays_flat(vllm):
    """Requests go straight to vLLM's cache manager, which is quicker than its scheduler."""
    from vllm import SamplingParams
    from vllm.v1.request import Request, RequestStatus

    requests = 1_000_000 if SOAK else 20_000
    manager, clock, rng = vllm.cache_manager, Clock(), np.random.default_rng(0)
    parameters, usage = SamplingParams(max_tokens=1), []
    with plugged(vllm, clock) as plugin:
        for number in range(requests):
            name = int(rng.integers(40)) if number % 2 else number
            request = Request(str(number), prompt(name), parameters, None)
            request.block_hashes = [(4 * (4 * name + i)).to_bytes(32, "little") for i in range(4)]
            blocks, hit_tokens, *_ = manager.get_computed_blocks(request)
            manager.allocate_slots(request, request.num_tokens - hit_tokens, hit_tokens, blocks)
            request.status = RequestStatus.FINISHED_STOPPED
            manager.free(request)
            clock.now += 0.01
            if (number + 1) % (requests // 4) == 0:
                plugin.worker.catch_up()
                usage.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
        status = command(plugin)
    assert (status["mode"], status["requests"]) == ("managing", requests)
    objects, resident = np.subtract(usage[-1], usage[0])
    print(f"growth over {requests:,} requests: {objects} objects, {resident / 2**20:.1f} MiB")
    assert objects < 3000 and resident < 32 * 2**20
