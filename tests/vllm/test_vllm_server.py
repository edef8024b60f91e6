"""A real `vllm serve`: its route and metrics, and the path from a recording to a selector."""

import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest
from logs import lines, save
from plugged import BLOCK, CROWD, prompt, random_request
from served import ADMIN, API_KEY, BEARER, TOKEN, WEIGHTLESS_OPTIONS, eventually, served
from small_model import small_model
from support import ROOT, SERIAL, hit_rate, hits, read_csv, tangled_trace

from wakman.engines.settings import make_engine
from wakman.envs import EngineSettings, PolicySwitchEnv
from wakman.rig.in_process import WEIGHTLESS_MODEL
from wakman.scripts.main import main
from wakman.selection import load_selector
from wakman.traffic.reading.recordings import read_recording

pytestmark = pytest.mark.vllm

CAPACITY = 96
POOL = ["--num-gpu-blocks-override", CAPACITY + 1]


def start(model, folder):
    options = [*model, *POOL, "--record", folder / "traffic.rec"]
    return served("wakman", options, folder, WAKMAN_ADMIN_TOKEN=TOKEN, VLLM_SERVER_DEV_MODE="1")


@pytest.fixture
def credentials(monkeypatch):
    monkeypatch.setenv("WAKMAN_ADMIN_TOKEN", TOKEN)
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)


def settled(server):
    """The status, once the worker has seen every request. The metrics then have it too."""

    def check():
        status = server.control()
        seen = {status["recording"]["requests"], status["counted"]["requests"]}
        return seen == {status["requests"]} and status

    return eventually(check)


class TestServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        with start(["--weightless"], tmp_path_factory.mktemp("served")) as server:
            yield server

    @pytest.mark.parametrize("method", ["GET", "PUT"])
    @pytest.mark.parametrize(
        "headers", [BEARER, {"X-Wakman-Token": TOKEN}, {**BEARER, "X-Wakman-Token": "é"}]
    )
    def test_the_route_needs_both_secrets(self, server, method, headers):
        assert server.call(method, "/v1/wakman", {"policy": "s3fifo"}, headers)[0] == 401
        assert not server.control()["pinned"]

    @pytest.mark.parametrize(
        "body",
        [
            *(b"", b"{", b"[]", b"\xff", b"[" * 4000, b" " * 5000, b'{"policy": "\\ud800"}'),
            *({}, {"policy": 1}, {"policy": "belady"}, {"policy": "lru", "warm": "no"}),
            *({"policy": "lru", "selector": "auto"}, {"selector": "auto", "reset": True}),
            {"selector": str(ROOT / "tests" / "samples" / "selector-v1.safetensors")},
        ],
        ids=lambda body: str(body)[:20],
    )
    def test_a_bad_body_is_refused_and_changes_nothing(self, server, body):
        code, text = server.call("PUT", "/v1/wakman", body)
        assert code in (400, 413) and json.loads(text)["error"]["message"]
        status = server.control()
        assert (status["mode"], status["selector"], status["pinned"]) == ("managing", "auto", False)

    def test_a_pin_shows_in_the_status_the_log_and_the_metrics(self, server):
        status = server.control(policy="s3fifo")
        assert (status["policy"], status["pinned"]) == ("s3fifo", True)
        assert status["recent_switches"][-1]["reason"] == "pinned" and status["features"]
        assert server.metrics()["wakman_policy"]["0", "s3fifo"] == 1
        assert not server.control(selector="wakman")["pinned"]
        eventually(lambda: server.control()["policy"] == "lru")
        assert server.control(selector="auto")["selector"] == "auto"
        log = server.log.read_text()
        assert "to s3fifo: pinned" in log and "handed control to wakman" in log

    def test_counters_are_cumulative_and_show_the_tokens_saved(self, server):
        server.control(policy="s3fifo_drain", reset=True)
        before, scans = settled(server) and server.metrics(), iter(range(1000, 2000))
        for _ in range(3):
            for name in [1, 1, *(next(scans) for _ in range(30))]:
                server.complete(prompt(name))
        after = settled(server) and server.metrics()
        server.control(selector="auto")

        def grown(name):
            return after[f"wakman_{name}"]["0",] - before[f"wakman_{name}"]["0",]

        assert (grown("hit_tokens_total"), grown("lru_hit_tokens_total")) == (5 * 64, 3 * 64)
        assert (grown("tokens_saved"), grown("requests_total")) == (2 * 64, 96)
        assert "vllm:prefix_cache_hits_total" in after
        shipped = "".join(path.read_text() for path in (ROOT / "docs" / "monitoring").iterdir())
        declared = re.findall(r"# TYPE (\w+)", server.call("GET", "/metrics")[1])
        assert (
            set(re.findall(r"wakman_\w+", shipped.replace("_bucket", ""))) - set(declared) == set()
        )
        manual = (ROOT / "docs" / "monitoring.md").read_text()
        assert [name for name in declared if name[:7] == "wakman_" and name not in manual] == []

    def test_nothing_that_we_tell_or_store_gives_a_prompt_away(self, server):
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils

        marker, ids = "zebra-marker-7391", [*range(40_101, 40_101 + 2 * BLOCK), 5]
        kv_cache_utils.init_none_hash(sha256)
        first = kv_cache_utils.hash_block_tokens(sha256, None, ids[:BLOCK], None)
        digests = [first, kv_cache_utils.hash_block_tokens(sha256, first, ids[BLOCK:-1], None)]
        for more in ({}, {}, {"cache_salt": marker, "user": marker, "request_id": marker}):
            server.complete(ids, **more)
        status = settled(server)
        told = server.log.read_text() + json.dumps(status)
        told += server.call("GET", "/metrics", headers={})[1]
        stored = (server.log.parent / "traffic.rec").read_bytes()

        words = [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]
        keys = [*words, *(word >> 2 for word in words)]
        texts = [marker, "40101, 40102", "40101,40102", *map(str, keys), first.hex()[:16]]
        packed = [np.array(ids[:2], kind).tobytes() for kind in ("<u2", "<i4", "<i8")]
        packed += [marker.encode(), *(np.int64(key).tobytes() for key in keys)]
        assert not [text for text in texts if text in told]
        assert not [part for part in packed if part in stored]
        assert read_recording(server.log.parent / "traffic.rec").hit_tokens[-3:].tolist() == [
            0,
            32,
            0,
        ]

    @pytest.mark.parametrize("agent", ["s3fifo_drain", "wakman_tuned"])
    def test_as_an_engine_it_gives_the_simulators_hits(self, server, agent, credentials):
        trace, engine = tangled_trace(0, count=200, gap=4), make_engine(as_engine(server))
        found = hits(agent, trace, CAPACITY * BLOCK, SERIAL, engine).tolist()
        engine.close()
        assert found == hits(agent, trace, CAPACITY * BLOCK).tolist()
        assert np.all(engine.first_token_seconds > 0) and not server.control()["pinned"]

    def test_the_environment_drives_it_paced_with_replies_intact(self, server, credentials):
        trace = tangled_trace(1, count=60, gap=5)
        envs = [
            PolicySwitchEnv(trace, "paper", CAPACITY * BLOCK, engine=engine)
            for engine in (as_engine(server, time_scale=30), "sim")
        ]
        rates = []
        for env in envs:
            rewards, truncated, _ = [], False, env.reset()
            while not truncated:
                _, reward, _, truncated, info = env.step(len(rewards) % 2)
                rewards.append(reward)
            env.close()
            rates.append(sum(rewards))
            assert ("ttft_mean" in info) == (env is envs[0])
        assert rates[0] == pytest.approx(rates[1], abs=0.05)

    def test_its_recording_replays_with_its_hit_rate(self, server):
        def client(seed):
            rng, histories = np.random.default_rng(seed), [[], []]
            for _ in range(30):
                history = histories[rng.integers(2)]
                if len(history) > 250:
                    history.clear()
                history += rng.integers(1, 1000, rng.integers(5, 40)).tolist()
                reply = server.complete(history, int(rng.integers(16, 48)), return_token_ids=True)
                history += reply["choices"][0]["token_ids"]

        def counters():
            found = settled(server) and server.metrics()
            names = ("vllm:prompt_tokens_cached_total", "vllm:prompt_tokens_total")
            return np.array([sum(found[name].values()) for name in names])

        server.control(policy="lru", reset=True)
        before = counters()
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(client, range(6)))
        hit_tokens, prompt_tokens = counters() - before
        server.control(selector="auto")

        recording = read_recording(server.log.parent / "traffic.rec")
        trace = recording.trace.select(np.arange(len(recording.trace))[::-1] < 6 * 30)
        replayed, unlimited, rewritten = (
            hit_rate(agent, each, recording.cache_tokens)
            for agent, each in (
                ("lru", trace),
                ("infinite", trace),
                ("lru", trace.with_replies_rewritten()),
            )
        )
        overlapping = np.mean(np.diff(trace.arrival) < trace.hold_seconds[:-1])
        print(f"Served {hit_tokens / prompt_tokens:.2%}, and replayed {replayed:.2%}")
        assert trace.prompt_tokens.sum() == prompt_tokens
        assert replayed == pytest.approx(hit_tokens / prompt_tokens, abs=0.01)
        assert overlapping > 0.3 and rewritten + 0.05 < replayed < unlimited - 0.02

    def test_a_trace_of_large_blocks_runs_on_its_small_ones(
        self, server, credentials, tmp_path, capsys
    ):
        rows = [
            {
                "timestamp": 0.5 * turn,
                "input_length": 520,
                "output_length": 1,
                "hash_ids": [1, turn],
            }
            for turn in range(2, 5)
        ]
        trace, engine = save(tmp_path / "log", lines(rows)), f"engine.url={server.url}"
        arguments = ["agents=[lru]", "arms=[lru]", "timing=serial", f"out={tmp_path}"]
        assert main(["compare", f"trace={trace}", "engine=server", engine, *arguments]) == 0
        told = capsys.readouterr().err
        assert re.search(r"block_size=512 .* time_unit=s .* in blocks of 16", told, re.DOTALL)
        assert read_csv(tmp_path / "results.csv")[0]["hit_tokens"] == "1024"

    def test_a_crowd_over_http_loses_no_request_or_block(self, server):
        outcomes, done = Counter(), threading.Event()

        def client(seed):
            rng, mine = np.random.default_rng(seed), Counter()
            for turn in range(CROWD // 64 + (seed < CROWD % 64)):
                tokens, length = random_request(rng)
                length += 200 * (turn == 0)  # Together these outgrow the pool, and some must yield.
                if rng.random() < 0.02:
                    body = {"prompt": tokens, "max_tokens": 900, "stream": True, "ignore_eos": True}
                    with server.connect() as connection:
                        connection.request("POST", "/v1/completions", json.dumps(body), BEARER)
                        mine["aborted"] += connection.getresponse().readline().startswith(b"data")
                else:
                    usage = server.complete(tokens, length)["usage"]
                    mine["right"] += usage["completion_tokens"] == length
            return mine

        def meddle():
            for turn, policy in enumerate(cycle(server.control()["policies"])):
                started = time.monotonic()
                server.control(policy=policy)
                if turn % 50 == 0:
                    path = "/reset_prefix_cache?reset_running_requests=true"
                    outcomes["reset"] += server.call("POST", path, headers=ADMIN)[0] == 200
                if done.wait(0.05 - (time.monotonic() - started)):
                    return

        with ThreadPoolExecutor(65) as threads:
            meddler = threads.submit(meddle)
            try:
                counts = sum(threads.map(client, range(64)), Counter())
            finally:
                done.set()
            meddler.result()
        assert counts["right"] + counts["aborted"] == CROWD and outcomes["reset"] > 1
        eventually(lambda: server.control()["free_blocks"] == CAPACITY)
        assert settled(server)["mode"] == "managing" and server.control()["switches"] > 20
        assert sum(server.metrics()["vllm:num_preemptions_total"].values()) > 0
        server.control(selector="auto")


@pytest.mark.gpu
class TestServerOnGpu(TestServer):
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory, gpu):
        model = [small_model(), "--max-model-len", CAPACITY * BLOCK]
        model += ["--block-size", BLOCK, "--enable-prompt-tokens-details"]
        with start(model, tmp_path_factory.mktemp("served")) as server:
            yield server


def as_engine(server, **more):
    return EngineSettings("server", url=server.url, **more)


def test_record_train_export_and_serve(tmp_path, monkeypatch, credentials):
    monkeypatch.chdir(tmp_path)
    with start(["--weightless"], tmp_path) as server:
        traffic = ["workload=small", "workload.rate=1", "workload.seconds=300", "timing=serial"]
        engine = ["engine=server", f"engine.url={server.url}"]
        arms = ["agents=[lru]", "arms=[lru]"]
        assert main(["compare", *traffic, *engine, *arms, "seeds=[0]", "out=live"]) == 0
        settled(server)
        server.process.kill()
    assert main(["compare", "trace=traffic.rec", *arms, "out=replayed"]) == 0
    (live,), (replayed,) = (
        read_csv(tmp_path / run / "results.csv") for run in ("live", "replayed")
    )
    assert float(live["ttft_p99"]) >= float(live["ttft_p50"]) > 0
    for column in ("cache_tokens", "requests", "hit_tokens"):
        assert live[column] == replayed[column]

    learning = ["agent=ppo", "arms=paper", "steps=256", "step_seconds=0.2"]
    assert main(["train", "trace=traffic.rec", *learning, "out=run"]) == 0
    assert main(["export", "run=run", "out=mine.safetensors"]) == 0
    assert load_selector("mine.safetensors").provenance["steps"] == 256

    # Plain `vllm serve`, with two engines. All that is ours is the flag and the selector's path.
    options = [WEIGHTLESS_MODEL, *WEIGHTLESS_OPTIONS]
    options += ["--data-parallel-size", 2, "--api-server-count", 1]
    options += ["--scheduler-cls", "wakman.vllm.Scheduler"]
    variables = {"WAKMAN_SELECTOR": "mine.safetensors", "WAKMAN_CPU_PLATFORM": "1"}
    with served("vllm", options, tmp_path, WAKMAN_RECORD="traffic.rec", **variables) as server:
        with ThreadPoolExecutor(16) as threads:
            assert len(list(threads.map(server.complete, map(prompt, range(300))))) == 300
        eventually(lambda: sum(server.metrics()["wakman_requests_total"].values()) == 300)
        found = server.metrics()
        assert server.call("GET", "/v1/wakman")[0] == 404
    for engine in "01":
        assert found["wakman_selector"][engine, "mine.safetensors"] == 1
        assert found["wakman_mode"][engine, "managing"] == 1
    recordings = [read_recording(name) for name in ("traffic.2.rec", "traffic.engine1.rec")]
    assert sum(len(recording.trace) for recording in recordings) == 300


def test_where_numba_cannot_be_imported_it_serves_stock_if_asked_to(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    options = ["--weightless", "--on-error", "stock"]
    with served("wakman", options, tmp_path, PYTHONPATH=str(tmp_path)) as server:
        server.complete([1] * 40)
        assert server.complete([1] * 40)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        assert server.metrics()["wakman_mode"]["0", "fallback"] == 1
        assert "needs an older NumPy" in server.log.read_text()
