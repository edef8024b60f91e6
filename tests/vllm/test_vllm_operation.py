"""A plain `vllm serve` that holds requests, started from a config file, scraped and shut down."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml
from served import BEARER, TOKEN, WEIGHTLESS_OPTIONS, eventually, served

from wakman.rig.in_process import WEIGHTLESS_COSTS, WEIGHTLESS_MODEL, prepare_environment
from wakman.traffic.costs import Costs

pytestmark = pytest.mark.vllm

LIMIT = 6
CHAT = [{"role": "user", "content": "Hello."}]
BODIES = {
    "completions": {"prompt": "Hello.", "max_tokens": 2},
    "chat/completions": {"messages": CHAT, "max_tokens": 2},
    "responses": {"input": "Hello.", "max_output_tokens": 16},
    "messages": {"messages": CHAT, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The last test stops this server, which lets one conversation run at a time."""
    prepare_environment(weightless=True)
    from vllm import envs

    folder = tmp_path_factory.mktemp("operation")
    config = {"scheduler-cls": "wakman.vllm.Scheduler", "served-model-name": "weightless"}
    config |= {"shutdown-timeout": 60, "max-num-queued-reqs": LIMIT}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    options = [word for word in WEIGHTLESS_OPTIONS if word != "--skip-tokenizer-init"]
    variables = {"WAKMAN_CPU_PLATFORM": "1", "WAKMAN_ADMIN_TOKEN": TOKEN}
    variables |= {"WAKMAN_SELECTOR": "lru+cap(limit=1)", "WAKMAN_GUARD_SECONDS": "0"}
    variables[WEIGHTLESS_COSTS] = json.dumps(Costs(0.02, 0, 0, 0, 0)._asdict())
    if hasattr(envs, "_use_rust_frontend"):  # The release before takes only 0 or 1.
        variables["VLLM_USE_RUST_FRONTEND"] = "auto"
    arguments = [WEIGHTLESS_MODEL, "--config", folder / "config.yaml", *options]
    with served("vllm", arguments, folder, **variables) as server:
        yield server


def test_a_scheduler_from_a_config_file_has_its_route_and_its_metrics_from_the_start(server):
    assert server.metrics()["wakman_mode"]["0", "managing"] == 1
    assert server.control()["policy"] == "lru+cap(limit=1)"


def test_scrapes_are_answered_while_the_engine_is_not_and_then_catch_up(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = (each for each in children if "EngineCore" in " ".join(each.cmdline()))
    os.kill(engine.pid, signal.SIGSTOP)
    try:
        # Had each waited for the engine, even for a second, they would outlast the deadline.
        scrapes = iter(range(40, -1, -1))
        eventually(lambda: "wakman_mode" in server.metrics() and not next(scrapes), seconds=39)
    finally:
        os.kill(engine.pid, signal.SIGCONT)
    server.complete([1, 2, 3])
    eventually(lambda: server.metrics()["wakman_requests_total"]["0",] == 1)


def test_held_requests_leave_room_in_the_queue_and_sigterm_refuses_them(server):
    def call(api, **more):
        body = {"model": "weightless"} | BODIES[api] | more
        return server.call("POST", f"/v1/{api}", body, BEARER)

    def holds(count):
        return eventually(lambda: server.control()["admission"]["holding"] == count)

    with ThreadPoolExecutor(16) as threads:
        running = threads.submit(call, "completions", prompt="First.", max_tokens=350)
        eventually(lambda: server.control()["requests"] == 2)
        held = {}
        # With the running one, these are more than the limit lets in, until twice as many wait.
        for api, stream in [(api, stream) for api in BODIES for stream in (False, True)]:
            held[api, stream] = threads.submit(call, api, stream=stream)
            holds(len(held))
        for number in range(2 * LIMIT - len(held) - 1):
            held[number, False] = threads.submit(call, "completions")
            holds(len(held))
        assert call("completions")[0] == 503 and not any(each.done() for each in held.values())

        server.process.terminate()
        for (api, stream), answer in held.items():
            code, text = answer.result()
            assert code == (200 if stream else 503), api
            assert "shutting down. Retry" in text and "error" in text, api
        assert not running.done()
        code, text = running.result()
    assert (code, json.loads(text)["usage"]["completion_tokens"]) == (200, 350)
