"""A rollout on a real `wakman serve`: its modes, its settings file, Prometheus, and SIGTERM."""

import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException

import numpy as np
import pytest
from plugged import random_request
from prometheus import ALERTS, scraping
from served import BEARER, TOKEN, eventually, served
from support import ROOT

from wakman.traffic.reading.reader import read_traffic

pytestmark = pytest.mark.vllm

CAPACITY = 96


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The last test stops it."""
    folder = tmp_path_factory.mktemp("rollout")
    (folder / "settings.yaml").write_text("mode: observe\n")
    options = ["--weightless", "--num-gpu-blocks-override", CAPACITY + 1, "--arms", "serving"]
    options += ["--settings-file", folder / "settings.yaml", "--record", folder / "rec" / "t.rec"]
    options += ["--record-total-mib", 64, "--record-mib", 0.02]
    variables = {"WAKMAN_ADMIN_TOKEN": TOKEN, "WAKMAN_SELECTER": "lru"}
    with served("wakman", options, folder, **variables) as server:
        server.edit = (folder / "settings.yaml").write_text
        yield server


@contextmanager
def under_load(server, may_stop=False):
    """Yield a count of the requests by their outcome."""
    outcomes, counting, done = Counter(), threading.Lock(), threading.Event()

    def client(seed):
        rng = np.random.default_rng(seed)
        while not done.is_set():
            tokens, length = random_request(rng)
            body = {"prompt": tokens, "max_tokens": length, "ignore_eos": True}
            code, text = server.call("POST", "/v1/completions", body, BEARER)
            is_right = code == 200 and json.loads(text)["choices"][0]["text"] == "x" * length
            with counting:
                outcomes["right" if is_right else "failed"] += 1

    with ThreadPoolExecutor(16) as threads:
        clients = [threads.submit(client, seed) for seed in range(16)]
        try:
            yield outcomes
        finally:
            done.set()
        for each in clients:
            with suppress(*(OSError, HTTPException) * may_stop):
                each.result()


def after_more(outcomes, count=60):
    wanted = outcomes["right"] + count
    eventually(lambda: outcomes["right"] >= wanted)


def mode_of(server):
    status = server.control()
    return status["mode"], status["settings"]["mode"]["source"]


def test_it_starts_as_its_file_says_and_names_a_stray_variable(server):
    assert mode_of(server) == ("observing", "file")
    assert server.control()["settings"]["arms"]["source"] == "environment"
    assert "WAKMAN_SELECTER; the nearest is WAKMAN_SELECTOR" in server.log.read_text()


def test_each_scrape_under_load_agrees_with_itself(server):
    def gaps():
        found = {name: sum(values.values()) for name, values in server.metrics().items()}
        return tuple(  # The first scrape may be from before there was a tenant.
            found[f"wakman_{name}_total"] - found.get(f"wakman_{kind}_{name}_total", 0)
            for name in ("prompt_tokens", "hit_tokens")
            for kind in ("compared", "type", "tenant")
        )

    with under_load(server) as outcomes:
        assert {after_more(outcomes, 5) or gaps() for _ in range(15)} == {(0,) * 6}


def test_it_goes_through_every_mode_by_route_and_by_file_with_no_failed_request(server):
    steps = [
        ("manage", "managing"),
        ("off", "off"),
        ("manage", "managing"),
        ("observe", "observing"),
    ]
    with under_load(server) as outcomes:
        for mode, state in steps:
            after_more(outcomes)
            server.control(mode=mode)
            assert mode_of(server) == (state, "route")
        for mode, state in steps:
            after_more(outcomes)
            changes = server.log.read_text().count(f"is now {state}")
            server.edit(f"mode: {mode}\n")
            # To ask the route would hurry it.
            eventually(lambda: server.log.read_text().count(f"is now {state}") > changes)  # noqa: B023
            assert mode_of(server) == (state, "file")
        server.edit("mode: mange\n")
        problem = eventually(lambda: server.control()["settings_file"]["problem"])
        assert "line 1: unknown mode 'mange'" in problem and problem in server.log.read_text()
        assert mode_of(server) == ("observing", "file")
        server.edit("mode: manage\n")
        assert server.control(mode="off")["mode"] == "off"
        after_more(outcomes)
        assert server.control(mode="manage")["fallbacks"] == 0
    assert outcomes["right"] > 500 and not outcomes["failed"]
    eventually(lambda: server.control()["free_blocks"] == CAPACITY)


def test_prometheus_scrapes_it_and_alerts_fire_and_fall_quiet(server, tmp_path):
    hurried = re.sub(r"for: \w+", "for: 2s", ALERTS.read_text())
    dashboard = (ROOT / "docs" / "monitoring" / "grafana.json").read_text()
    with scraping(server.port, hurried, tmp_path) as ask:

        def alerts(state):
            return {labels["alertname"] for labels, _ in ask(f'ALERTS{{alertstate=~"{state}"}}')}

        counted = f"wakman_requests_total == {server.control()['requests']}"
        ((labels, _),) = eventually(lambda: ask(counted))
        assert labels["model_name"] == "weightless"
        assert ask("wakman_requests_total * vllm:num_requests_running")
        assert ask('wakman_hit_tokens_total{engine="0"} / wakman_prompt_tokens_total')
        server.edit("mode: manage\npolicy: lru\n")
        eventually(lambda: server.control()["pinned"])
        server.edit("mode: [")
        eventually(lambda: alerts("firing") == {"WakmanPinned", "WakmanSettingsFileBad"})
        server.edit("mode: manage\n")
        eventually(lambda: alerts(".*") == set())
        for panel in json.loads(dashboard)["panels"]:
            for target in panel.get("targets", ()):
                ask(re.sub(r"\$\w+", ".*", re.sub(r"\$__\w+", "1m", target["expr"])))


def test_sigterm_loses_no_answered_request_of_a_recording_that_rotates(server):
    def recorded():
        (replica,) = read_traffic(server.log.with_name("rec")).replicas
        return len(replica.trace)

    eventually(lambda: (now := server.control())["recording"]["requests"] == now["requests"])
    before = recorded()
    with under_load(server, may_stop=True) as outcomes:
        after_more(outcomes, 200)
        server.process.terminate()
        eventually(lambda: "engine client stopped" in server.log.read_text())
        server.process.kill()  # vLLM would wait for the clients whose requests it has dropped.
    assert recorded() - before >= outcomes["right"] >= 200
    assert len(list(server.log.with_name("rec").iterdir())) > 2
