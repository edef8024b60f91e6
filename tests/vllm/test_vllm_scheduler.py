"""`--scheduler-cls wakman.vllm.Scheduler`, through `vllm.LLM`."""

import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from plugged import BLOCK, assert_all_blocks_are_free, command, crowd, logged, prompt, serve
from support import HYBRIDS, SERIAL, hits, spec_of

from wakman.cache.layout import FULL
from wakman.control.registry import Registry
from wakman.control.settings import Settings
from wakman.engines.settings import make_engine
from wakman.errors import WakmanError
from wakman.rig.in_process import InProcessVllm
from wakman.scripts.main import main
from wakman.selection.registry import SHIPPED
from wakman.traffic import Workload, generate
from wakman.traffic.reading.recordings import read_recording
from wakman.vllm.plugin import Plugin

pytestmark = pytest.mark.vllm


def start(settings=None, capacity=32, layout=FULL, **options):
    options |= {"scheduler_cls": "wakman.vllm.Scheduler"}
    options |= {"additional_config": {"wakman": settings}} if settings else {}
    return closing(InProcessVllm(None, capacity, BLOCK, options, layout))


def test_unless_asked_for_nothing_of_ours_is_in_vllm():
    with closing(InProcessVllm(None, 32, BLOCK, {})) as vllm:
        parts = (vllm.cache_manager, vllm.cache_manager.block_pool, vllm.scheduler)
        owners = [
            getattr(value, "__module__", "") for part in parts for value in vars(part).values()
        ]
        assert owners and not [owner for owner in owners if owner.startswith("wakman")]
    assert "--middleware" not in sys.argv


@pytest.mark.parametrize(("overlaps", "name"), [(True, "AsyncScheduler"), (False, "Scheduler")])
def test_the_flag_alone_keeps_vllms_scheduler_and_chunked_prefill(overlaps, name):
    with start(async_scheduling=overlaps, max_num_batched_tokens=40, max_num_seqs=4) as vllm:
        assert type(vllm.scheduler).__name__ == name
        assert serve(vllm, *[prompt(number, 12) for number in (1, 1, 2, 3, 4, 4)])[1::4] == [12, 12]
        plugin = vllm.scheduler.wakman
        status = command(plugin)
    assert (status["mode"], status["selector"], status["requests"]) == ("managing", "auto", 6)
    assert not plugin.worker._thread.is_alive()


def test_the_config_overrides_the_environment_and_a_users_scheduler_stays(monkeypatch):
    monkeypatch.setenv("WAKMAN_SELECTOR", "s3fifo")
    monkeypatch.setenv("WAKMAN_SCHEDULER_CLS", "vllm.v1.core.sched.async_scheduler.AsyncScheduler")
    with start({"selector": "arc"}) as vllm:
        assert type(vllm.scheduler).__name__ == "AsyncScheduler"
        assert command(vllm.scheduler.wakman)["policy"] == "arc"


def test_a_bad_file_is_refused_or_else_served_without(tmp_path):
    path = tmp_path / "cut.safetensors"
    path.write_bytes((SHIPPED / "ppo-paper.safetensors").read_bytes()[:-9])
    with pytest.raises(WakmanError, match="cut short"), start({"selector": str(path)}):
        pass
    with logged() as lines, start({"selector": str(path), "on_error": "stock"}) as vllm:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        assert command(vllm.scheduler.wakman)["fallbacks"] == 1
    assert len(lines) == 1 and "cut short" in lines[0]


@pytest.mark.parametrize("source", ["variable", "config"])
def test_a_server_that_has_the_old_setting_for_observing_never_starts(source, monkeypatch):
    settings = {"on_error": "stock"} | ({"observe": True} if source == "config" else {})
    if source == "variable":
        monkeypatch.setenv("WAKMAN_OBSERVE", "1")
    with pytest.raises(WakmanError, match="WAKMAN_MODE=observe"), start(settings):
        pass


def test_a_vllm_without_what_we_need_is_refused(monkeypatch):
    with start():
        from vllm.v1.core.block_pool import BlockPool
    monkeypatch.delattr(BlockPool, "evict_blocks")
    with pytest.raises(WakmanError, match=r"no BlockPool\.evict_blocks; wakman needs"), start():
        pass


@pytest.mark.parametrize(
    "touch",
    [lambda self, blocks, reason: None, lambda self, group, blocks=(): None, lambda self: None],
    ids=["one more", "in another place", "one fewer"],
)
def test_a_vllm_whose_method_takes_other_parameters_is_refused(touch, monkeypatch):
    with start():
        from vllm.v1.core.block_pool import BlockPool
    monkeypatch.setattr(BlockPool, "touch", touch)
    with pytest.raises(WakmanError, match=r"BlockPool\.touch\(.*not as we know it"), start():
        pass


def test_a_newer_vllm_with_an_optional_parameter_is_managed_with_a_warning(monkeypatch):
    with start():
        from vllm.v1.core.block_pool import BlockPool
    stock = BlockPool.touch
    monkeypatch.setattr(BlockPool, "touch", lambda self, blocks, why=None: stock(self, blocks))
    monkeypatch.setattr("vllm.__version__", "1.0.0")
    with logged() as lines, start() as vllm:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        assert command(vllm.scheduler.wakman)["mode"] == "managing"
    assert len(lines) == 1 and "and this is 1.0.0" in lines[0]


def test_with_prefix_caching_off_there_is_one_warning_and_it_serves():
    with logged() as lines, start(enable_prefix_caching=False) as vllm:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 0]
        assert command(vllm.scheduler.wakman)["mode"] == "stock"
    assert lines == ["wakman leaves eviction stock, because prefix caching is off."]


@pytest.mark.parametrize("layout", HYBRIDS[:2], ids=["dense", "sparse"])
def test_a_sliding_window_model_is_managed_and_recorded(layout, tmp_path):
    settings = {"selector": "return_time", "record": str(tmp_path / "r")}
    options = {"async_scheduling": True, "max_num_batched_tokens": 200, "max_num_seqs": 64}
    with start(settings, capacity=64, layout=layout, **options) as vllm:
        outcomes, plugin = crowd(vllm, 1500, lambda _: None), vllm.scheduler.wakman
        assert outcomes["right"] + outcomes["aborted"] == 1500 and outcomes["preempted"]
        assert serve(vllm, prompt(77, 40), prompt(77, 40)) == [0, 40]
        assert command(plugin)["mode"] == "managing"
        assert_all_blocks_are_free(vllm, plugin)
    recording = read_recording(tmp_path / "r")
    assert (recording.layout, recording.cache_tokens) == (layout, 64 * BLOCK)
    assert recording.header["scheduling_policy"] == "fcfs"
    assert recording.step_limits == (64, 200) and recording.preemptions.any()
    assert 0 < recording.aborted.sum() <= outcomes["aborted"]
    first, waited = recording.first_token_seconds, recording.waited_seconds
    assert np.all(
        ((waited <= first) & (first <= waited + recording.trace.hold_seconds))[~recording.aborted]
    )


def test_a_layout_that_we_cannot_manage_gets_one_warning_and_serves():
    with logged() as lines, start(layout=HYBRIDS[1], prefix_cache_retention_interval=64) as vllm:
        assert serve(vllm, prompt(1), prompt(1)) == [0, 4]
        assert command(vllm.scheduler.wakman)["mode"] == "stock"
    assert len(lines) == 1 and "retention_interval" in lines[0]


def test_kv_events_tell_of_our_victims():
    events = {"enable_kv_cache_events": True, "publisher": "null"}
    with start({"selector": "s3fifo_drain"}, kv_events_config=events) as vllm:
        published = []
        vllm.scheduler.kv_event_publisher.publish = lambda batch: published.extend(batch.events)
        assert serve(vllm, prompt(0), *map(prompt, range(12)), prompt(0))[-1] == 4
    stored, removed = (
        [key for event in published if type(event).__name__ == kind for key in event.block_hashes]
        for kind in ("BlockStored", "BlockRemoved")
    )
    assert len(stored) - len(removed) == 31 and set(removed) <= set(stored[4:])


def test_a_connectors_hits_are_not_ours_and_its_deferred_frees_are_followed():
    connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    with start({"selector": "arc"}, kv_transfer_config=connector, async_scheduling=True) as vllm:
        assert serve(vllm, *map(prompt, range(12)), prompt(11)) == [4] * 13
        for name in range(3):
            request = vllm.submit(prompt(name), [1] * 50)
            for _ in range(3):
                vllm.step()
            vllm.abort([request])
        serve(vllm, *map(prompt, range(20, 30)))
        plugin = vllm.scheduler.wakman
        plugin.worker.catch_up()
        status = command(plugin)
        assert not plugin.request_hooks.deferred and not plugin.pool_hooks.pool.table.refs.any()
    assert (status["mode"], status["hit_tokens"], status["tokens_saved"]) == ("managing", 64, 0)


@pytest.mark.parametrize("selector", ["ppo", "auto", "wakman_tuned"])
def test_a_selector_gets_in_the_plugin_what_it_gets_in_compare(selector):
    trace = generate(Workload(seconds=700, length_scale=0.1), 3, "30-70-0")
    settings = Settings(selector=selector, arms="paper")
    trace, serial, tokens = replace(trace, arrival=trace.arrival - trace.arrival[0]), SERIAL, 32_768
    expected = hits(selector, trace, tokens, serial)
    with closing(make_engine("vllm")) as engine:
        engine.reset(trace, spec_of(tokens, serial))
        engine.detach()
        reached = 0.0  # The engine's clock stands still while it is idle, as a server's does not.
        plugin = Plugin(clock=lambda: max(engine.clock(), reached))
        plugin.start(engine.vllm.cache_manager, settings, Registry(settings))
        with closing(plugin):
            for arrival in trace.arrival.tolist():  # Let the worker keep up with trace time.
                engine.advance(arrival)
                reached = arrival
                plugin.worker.catch_up()
            engine.advance(float("inf"))
            status = command(plugin)
    assert status["switches"] > 0 and status["hit_tokens"] == expected.sum()


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ([], "managed by wakman"),
        (["--observe"], "stock, and observed"),
        (["--no-enable-prefix-caching"], "stock, because prefix caching is off"),
        (
            [
                "--kv-transfer-config",
                '{"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both",'
                ' "kv_connector_extra_config": {"lazy_offload": true}}',
            ],
            "relies on the free list's order; the shadows still run",
        ),
        (["--selector", "nothing", "--on-error", "stock"], "cannot start: unknown selector"),
    ],
)
def test_the_doctor_says_what_would_happen(options, finding, capsys, own_environment):
    assert main(["doctor", "--weightless", *options]) == 0
    assert finding in capsys.readouterr().out.splitlines()[-1]


def test_the_doctor_tells_of_costs_that_cannot_be_used(capsys, own_environment):
    assert main(["doctor", "--costs", "h1000"]) == 0
    assert "in tokens alone, because WAKMAN_COSTS cannot be used" in capsys.readouterr().out
