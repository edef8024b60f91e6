"""Observing, managing and off in a real vLLM in this process, and the alerts on what it reports."""

import inspect
import json
import re
import subprocess
import time
from contextlib import closing, contextmanager

import pytest
import yaml
from newest_first import NewestFirst
from plugged import (
    BLOCK,
    CAPACITY,
    HOLD,
    Clock,
    command,
    crowd_through_modes,
    holding_one,
    hot_and_scan,
    plugged,
    prompt,
    run_for,
    serve,
)
from programs import program
from prometheus import ALERTS

from wakman.control import worker
from wakman.control.registry import Registry
from wakman.control.settings import Settings
from wakman.rig.in_process import InProcessVllm
from wakman.traffic.costs import Costs, costs_json
from wakman.traffic.reading.recordings import read_recording
from wakman.vllm import metrics
from wakman.vllm.plugin import Plugin
from wakman.vllm.support import Obstacle

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    with closing(InProcessVllm(None, CAPACITY, BLOCK, {"async_scheduling": True})) as engine:
        yield engine


@contextmanager
def obstructed(vllm, clock, can_observe, **given):
    vllm.clear()
    settings, obstacle = Settings(**given), Obstacle("its model is odd", can_observe)
    with closing(Plugin(clock=clock)) as plugin:
        plugin.start(vllm.cache_manager, settings, Registry(settings), obstacle)
        yield plugin


def test_a_crowd_loses_no_request_or_block_while_the_mode_keeps_changing(vllm):
    with plugged(vllm, time.monotonic, selector="return_time+reserve(seconds=2)") as plugin:
        crowd_through_modes(vllm, plugin, 600)


def test_under_lru_the_hits_stay_stock_through_every_change_of_mode(vllm):
    prompts, modes = hot_and_scan(4), ["manage", "off", "manage", "observe"]
    vllm.clear()
    stock, ours = serve(vllm, *prompts), []
    with plugged(vllm, selector="lru", mode="off") as plugin:
        for number, tokens in enumerate(prompts):
            if number % 7 == 6:
                command(plugin, mode=modes[number // 7 % 4])
            ours += serve(vllm, tokens)
        assert command(plugin)["fallbacks"] == 0
    assert ours == stock and 0 < sum(stock) < 4 * len(prompts)


def test_the_gain_comes_with_managing_and_goes_with_it(vllm):
    with plugged(vllm, selector="s3fifo_drain", mode="observe") as plugin:
        found = []
        for turn, mode in enumerate(["observe", "manage", "off", "manage", "observe"]):
            command(plugin, mode=mode)
            plugin.worker.catch_up()
            found.append(sum(serve(vllm, *hot_and_scan(4, 1000 * (turn + 1)))[-48:]))
    assert found == [32, 64, 32, 64, 32]


def test_off_counts_and_records_nothing_and_takes_every_hook_off_the_pool(vllm, tmp_path):
    with plugged(vllm, record=str(tmp_path / "r")) as plugin:
        for mode in ("manage", "off", "observe"):
            command(plugin, mode=mode)
            serve(vllm, prompt(1), prompt(2))
            assert ("touch" in vars(vllm.cache_manager.block_pool)) == (mode == "manage")
        assert command(plugin, mode="off")["requests"] == 4
        assert "its mode is off" in command(plugin, policy="arc")["error"]
        assert command(plugin, mode="on")["code"] == 400
    assert len(read_recording(tmp_path / "r").trace) == 4


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_a_held_request_starts_once_it_stops_managing(vllm, mode):
    with plugged(vllm, selector=HOLD) as plugin:
        held = holding_one(vllm)
        assert command(plugin, mode=mode)["admission"] is None
        assert run_for(vllm, 6) == [held]


def test_a_pin_outlasts_a_spell_of_observing(vllm):
    with plugged(vllm) as plugin:
        command(plugin, policy="arc")
        assert command(plugin, mode="observe")["policy"] == "stock"
        assert command(plugin, mode="manage")["policy"] == "arc"


def test_no_setting_makes_it_manage_what_it_cannot(vllm):
    with obstructed(vllm, Clock(), True, mode="off") as plugin:
        assert "its model is odd" in command(plugin, mode="manage")["error"]
        assert command(plugin, mode="observe")["mode"] == "observing"


class TestAlerts:
    """Prometheus's own engine runs the shipped rules on an hour of the plugin's own metrics."""

    MINUTES = 50

    @pytest.fixture
    def firing(self, vllm, tmp_path):
        def check(expected, plugin, clock, each_minute=lambda _: None, then_minutes=0):
            series = {}
            for minute in range(self.MINUTES):
                each_minute(minute)
                clock.now += 60
                if plugin and plugin.worker and plugin.mode != "fallback":
                    plugin.worker.catch_up()
                text = metrics.render([command(plugin)], "m") if plugin else b""
                text += b'vllm:num_requests_running{engine="0",model_name="m"} 0\n'
                for name, value in re.findall(r"^([^#].*)\} (\S+)$", text.decode(), re.M):
                    values = series.setdefault(name + ',job="j",instance="i"}', ["_"] * minute)
                    values.append(f"{float(value):f}")
            question = {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{self.MINUTES - 1 + then_minutes}m",
                "exp_samples": [
                    {"labels": f'{{alertname="Wakman{name}"}}', "value": 1} for name in expected
                ],
            }
            inputs = [
                {"series": name, "values": " ".join(values + values[-1:] * then_minutes)}
                for name, values in series.items()
            ]
            test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [question]}
            (tmp_path / "test").write_text(
                json.dumps({"rule_files": [str(ALERTS)], "tests": [test]})
            )
            done = subprocess.run(
                [program("promtool"), "test", "rules", tmp_path / "test"], capture_output=True
            )
            assert done.returncode == 0, (done.stdout + done.stderr).decode()

        return check

    @staticmethod
    def pairs(vllm, count=10, beside=(), every=1):
        """These minutes have new prompts that return at once, which `newest_first` loses."""

        def each_minute(minute):
            if not minute:
                serve(vllm, *map(prompt, range(100, 140)))
            first = 1000 + 100 * minute
            for name in range(first, first + count, 2) if minute % every == 0 else ():
                serve(vllm, *[prompt(name), prompt(name + 1)] * 2)
            serve(vllm, *beside)

        return each_minute

    def test_every_alert_has_a_case_here(self):
        rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
        cases = inspect.getsource(TestAlerts)
        assert [rule for rule in rules if f'"{rule["alert"][6:]}"' not in cases] == []

    @pytest.mark.parametrize("mode", ["manage", "observe", "off"])
    def test_all_are_quiet_on_a_sound_server(self, vllm, firing, mode, tmp_path):
        (tmp_path / "s").write_text(f"mode: {mode}")
        files = {"record": str(tmp_path / "r"), "settings_file": str(tmp_path / "s")}
        with plugged(vllm, clock := Clock(), **files) as plugin:
            firing([], plugin, clock, self.pairs(vllm, 4), then_minutes=1500 * (mode == "manage"))

    def test_a_server_without_wakman(self, firing):
        firing(["Absent"], None, Clock())

    @pytest.mark.parametrize(
        ("can_observe", "mode", "fires"),
        [(True, "manage", 1), (True, "observe", 0), (False, "observe", 1), (False, "off", 0)],
    )
    def test_a_model_that_is_left_stock(self, vllm, firing, can_observe, mode, fires):
        with obstructed(vllm, clock := Clock(), can_observe, mode=mode) as plugin:
            firing(["LeftStock"] * fires, plugin, clock)

    def test_a_fault(self, vllm, firing, monkeypatch):
        monkeypatch.setattr(NewestFirst, "evict", lambda *_: -1)
        with plugged(vllm, clock := Clock(), selector="newest_first") as plugin:
            serve(vllm, *map(prompt, range(40)))
            firing(["FellBack"], plugin, clock)

    def test_a_bad_file_a_full_recording_and_an_old_pin(self, vllm, firing, tmp_path):
        (tmp_path / "s").write_text("policy: arc")
        files = {"record": str(tmp_path / "r"), "settings_file": str(tmp_path / "s")}
        with plugged(vllm, clock := Clock(), record_mib=0.001, **files) as plugin:
            serve(vllm, *map(prompt, range(10)))
            (tmp_path / "s").write_text("policy: ark")
            plugin._settings.file.read()
            firing(["SettingsFileBad", "RecordingStopped"], plugin, clock)
            firing(
                ["SettingsFileBad", "RecordingStopped", "Pinned"], plugin, clock, then_minutes=1440
            )

    @pytest.mark.parametrize(
        ("hot", "per_token", "expected"),
        [
            (0, 1e-2, ["CostsPrefill", "BehindLru"]),
            (15, 1e-2, ["CostsPrefill"]),
            (0, 1e-5, ["BehindLru"]),
        ],
        ids=["by many points", "by under a point, where nearly all hits", "while all but idle"],
    )
    def test_a_pin_that_loses_to_lru(self, vllm, firing, hot, per_token, expected, tmp_path):
        (tmp_path / "costs").write_text(costs_json(Costs(0.002, 0.0, per_token, 0.0, 0.0)))
        settings = {"selector": "newest_first", "costs": str(tmp_path / "costs")}
        with plugged(vllm, clock := Clock(), **settings) as plugin:
            command(plugin, policy="newest_first")
            firing(expected, plugin, clock, self.pairs(vllm, 2, [prompt(1, 80)] * hot, every=10))

    def test_with_no_costs_the_prefill_that_a_pin_loses_is_counted_in_tokens(self, vllm, firing):
        with plugged(vllm, clock := Clock(), selector="newest_first") as plugin:
            command(plugin, policy="newest_first")
            firing(["CostsPrefill", "BehindLru"], plugin, clock, self.pairs(vllm, 16))

    def test_a_selector_that_the_guard_keeps_stopping(self, vllm, firing):
        with plugged(vllm, clock := Clock(), selector="newest_first", guard_seconds=20) as plugin:
            firing(["GuardKeepsTripping", "BehindLru"], plugin, clock, self.pairs(vllm))

    def test_thrashing(self, vllm, firing):
        def each_minute(_):
            for name in range(40):
                vllm.submit(prompt(name), [1], arrival_time=time.time() - 30)
                while vllm.busy:
                    vllm.step()

        with plugged(vllm, clock := Clock(), mode="observe") as plugin:
            firing(["Thrashing"], plugin, clock, each_minute)

    @pytest.mark.parametrize("alert", ["HoldingLong", "ClientsLeaving"])
    def test_holds_that_starve_or_drive_clients_away(self, vllm, firing, alert):
        def each_minute(minute):
            if alert == "ClientsLeaving":
                vllm.abort([held.pop()])
                held.append(vllm.submit(prompt(10 + minute), [1]))
                vllm.step()

        settings = {"selector": HOLD, "max_hold": 9999, "guard_seconds": 0}
        with plugged(vllm, clock := Clock(), **settings) as plugin:
            held = [holding_one(vllm)]
            firing([alert], plugin, clock, each_minute)

    def test_shadows_that_cannot_keep_up(self, vllm, firing, monkeypatch):
        def each_minute(_):
            with plugin.worker._working:
                serve(vllm, *map(prompt, range(5)))

        monkeypatch.setattr(worker, "QUEUE_BLOCKS", 50)
        with plugged(vllm, clock := Clock()) as plugin:
            firing(["Shedding"], plugin, clock, each_minute)
