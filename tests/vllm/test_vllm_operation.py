"""A plain `vllm serve` that holds requests: its config file, scrapes, real clients and shutdown."""

import asyncio
import json
import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import aiohttp
import anthropic
import numpy as np
import openai
import psutil
import pytest
import yaml
from nginx import proxied
from plugged import SOAK
from served import API_KEY, BEARER, TOKEN, WEIGHTLESS_OPTIONS, eventually, served

from wakman.rig.in_process import WEIGHTLESS_COSTS, WEIGHTLESS_MODEL, prepare_environment
from wakman.traffic.costs import Costs

pytestmark = pytest.mark.vllm

LIMIT, IDLE_SECONDS, HOLDING = 16, 4, "lru+cap(limit=1)"
APIS = ("completions", "chat/completions", "responses", "messages")
NUMBERS = count()


def body_of(api, text=None, tokens=2, **more):
    """By default the prompt is new, and takes about 0.4 s."""
    text = text or f"{next(NUMBERS):<380}"
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
    own = {
        "completions": {"prompt": text, "max_tokens": tokens},
        "responses": {"input": text, "max_output_tokens": 16},
    }
    return {"model": "weightless", **own.get(api, chat), **more}


def ask(address, api, timeout=IDLE_SECONDS, retries=0, **more):
    """Call through the API's own client. Return the response, and the events of a stream."""
    options = {"timeout": timeout, "max_retries": retries}
    if api == "messages":
        client = anthropic.Anthropic(base_url=address.url, auth_token=API_KEY, **options)
    else:
        client = openai.OpenAI(base_url=f"{address.url}/v1", api_key=API_KEY, **options)
    with client:
        resource = client
        for name in api.split("/"):
            resource = getattr(resource, name)
        response = resource.with_raw_response.create(**body_of(api, **more))
        return response, list(response.parse()) if more.get("stream") else None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The last test stops this server, which lets one conversation run at a time."""
    prepare_environment(weightless=True)
    from vllm import envs

    folder = tmp_path_factory.mktemp("operation")
    config = {"scheduler-cls": "wakman.vllm.Scheduler", "served-model-name": "weightless"}
    config |= {"shutdown-timeout": 60, "max-num-queued-reqs": LIMIT}
    config |= {"enable-server-load-tracking": True, "enable-log-requests": True}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    options = [word for word in WEIGHTLESS_OPTIONS if word != "--skip-tokenizer-init"]
    variables = {"WAKMAN_CPU_PLATFORM": "1", "WAKMAN_ADMIN_TOKEN": TOKEN}
    variables |= {"WAKMAN_SELECTOR": HOLDING, "WAKMAN_GUARD_SECONDS": "0"}
    variables |= {"WAKMAN_TENANT": "header:X-Team", "WAKMAN_MAX_HOLD": "60"}
    variables |= {
        "WAKMAN_TENANT_WEIGHTS": '{"a-secret": 2}',
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    }
    variables[WEIGHTLESS_COSTS] = json.dumps(Costs(0.02, 0, 1e-3, 0, 0)._asdict())
    if hasattr(envs, "_use_rust_frontend"):  # The release before takes only 0 or 1.
        variables["VLLM_USE_RUST_FRONTEND"] = "auto"
    arguments = [WEIGHTLESS_MODEL, "--config", folder / "config.yaml", *options]
    with served("vllm", arguments, folder, **variables) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    with proxied(server, IDLE_SECONDS, tmp_path_factory.mktemp("nginx")) as proxy:
        yield proxy


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3 * LIMIT) as threads:
        yield threads


def admission(server):
    return server.control()["admission"]


def holds(server, requests):
    eventually(lambda: admission(server)["holding"] == requests)


def send(server, api="completions", headers=BEARER, **more):
    """Return the connection of a call that has been sent. To close it is to hang up."""
    connection = server.connect().thing
    connection.request("POST", f"/v1/{api}", json.dumps(body_of(api, **more)), headers)
    return connection


@contextmanager
def occupied(server, waiting=0, tokens=500):
    """Keep one request running, at 50 tokens a second, and some held. They then hang up."""
    before = server.control()["requests"]
    calls = [send(server, text=f"{next(NUMBERS)}.", tokens=tokens)]
    eventually(lambda: server.control()["requests"] > before)
    calls += [send(server) for _ in range(waiting)]
    holds(server, waiting)
    try:
        yield calls
    finally:
        for call in reversed(calls):
            call.close()


def test_a_scheduler_from_a_config_file_has_its_route_and_its_metrics_from_the_start(server):
    assert server.metrics()["wakman_mode"]["0", "managing"] == 1
    assert server.control()["policy"] == HOLDING and "a-secret" not in str(server.control())


def test_scrapes_are_answered_while_the_engine_is_not_and_then_catch_up(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = (each for each in children if "EngineCore" in " ".join(each.cmdline()))
    os.kill(engine.pid, signal.SIGSTOP)
    try:
        # Had each waited for the engine, even for a second, they would outlast the deadline.
        scrapes = iter(range(12, -1, -1))
        eventually(lambda: "wakman_mode" in server.metrics() and not next(scrapes), seconds=11)
    finally:
        os.kill(engine.pid, signal.SIGCONT)
    server.complete([1, 2, 3])
    eventually(lambda: server.metrics()["wakman_requests_total"]["0",] == 1)


def test_held_streams_outlive_the_idle_timeouts_of_a_proxy_and_their_clients(
    server, proxy, threads
):
    with occupied(server):
        streams = [threads.submit(ask, proxy, api, stream=True) for api in APIS]
        bare = send(proxy, stream=True)
        holds(server, len(APIS) + 1)
        time.sleep(1.5 * IDLE_SECONDS)
        assert not any(stream.done() for stream in streams)
        assert json.loads(server.call("GET", "/load")[1]) == {"server_load": len(APIS) + 2}
        assert server.metrics()["wakman_holds"]["0", "room"] == len(APIS) + 1
    for stream in streams:
        assert "'x" in str(stream.result()[1])
    assert re.fullmatch(
        rb"(: [^\n]*\n\n)*: held: room\n\n(: [^\n]*\n\n)*data: .*", bare.getresponse().read(), re.S
    )
    assert ask(server, "completions", stream=True)[0].headers["X-Accel-Buffering"] == "no"
    assert re.search(r"wakman holds request \S+: room", server.log.read_text())


def test_a_call_is_refused_only_if_stock_would_be_late_too_and_its_retry_is_answered(
    server, proxy, threads
):
    with occupied(server):
        assert ask(proxy, "completions", timeout=3.8)[0].elapsed.total_seconds() > 1
    server.control(max_hold=9)
    with occupied(server, waiting=9) as calls:  # Under stock, these would take about 4 s.
        refused = [threads.submit(ask, proxy, api, timeout=2.5) for api in APIS]
        retried = threads.submit(ask, proxy, "chat/completions", timeout=3, retries=1)
        later = ask(proxy, "responses", timeout=2.5, background=True)[0].parse()
        for answer in refused:
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as error:
                answer.result()
            assert "within this call's timeout" in str(error.value)
            assert 6 <= int(error.value.response.headers["Retry-After"]) <= 8
        for call in calls[1:]:
            call.close()
        assert retried.result()[0].retries_taken == 1
    eventually(lambda: '"output_text"' in server.call("GET", f"/v1/responses/{later.id}")[1], 20)
    server.control(max_hold=60)
    found = server.metrics()
    assert found["wakman_refused_requests_total"]["deadline", "0"] == len(APIS) + 1
    assert found["wakman_abandoned_requests_total"]["0",] == 9
    assert " 504 " not in proxy.log.read_text() and "Traceback" not in server.log.read_text()


def test_a_client_that_hangs_up_on_the_proxy_leaves_the_queue(server, proxy):
    before = admission(server)["abandoned_requests"]
    with occupied(server):
        with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=API_KEY) as client:
            stream = client.responses.create(**body_of("responses", stream=True))
            holds(server, 1)
            stream.close()
        holds(server, 0)
        assert admission(server)["abandoned_requests"] == before + 1


def test_a_full_queue_refuses_cold_newcomers_and_takes_a_warm_turn(server, proxy):
    server.complete(history := f"{next(NUMBERS):<200}")
    with occupied(server, waiting=LIMIT - 1):
        for api in APIS:
            for stream in (False, True):
                with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="full"):
                    ask(proxy, api, stream=stream)
        assert ask(proxy, "completions", text=history + "And so on, and on.", stream=True)[1]
        assert admission(server)["refused_requests"]["queue_limit"] == 2 * len(APIS)


def test_a_newcomer_passes_the_requests_of_a_busy_tenant(server, proxy):
    with occupied(server, waiting=8):
        assert ask(
            proxy, "completions", text="New here.", stream=True, extra_headers={"X-Team": "b"}
        )[1]
        assert admission(server)["holding_by_reason"]["tenant"] == 8


def test_nothing_leaks_under_random_aborts_deadlines_and_switches(server):
    rng, outcomes, left = np.random.default_rng(0), Counter(), iter(range(10_000 if SOAK else 800))
    switches = [{"policy": HOLDING}] * 4 + [
        {"policy": "lru"},
        {"admission": False},
        {"mode": "off"},
    ]

    async def client(session):
        for number in left:
            api, stream = APIS[rng.integers(len(APIS))], bool(rng.integers(2))
            timeout = rng.choice(["0.01", "0.1", "2", "nan", "-1", "soon"])
            headers = BEARER | {"X-Stainless-Timeout": timeout, "X-Team": str(rng.integers(400))}
            body = body_of(api, f"{number:<17}", int(rng.integers(1, 4)), stream=stream)
            try:
                async with (
                    asyncio.timeout(rng.choice([0.01, 0.1, 0.3, 60, 60, 60])),
                    session.post(f"{server.url}/v1/{api}", json=body, headers=headers) as response,
                ):
                    await response.read()
                    outcomes[response.status] += 1
                    await asyncio.sleep(0.3 * (response.status == 503))
            except TimeoutError:
                outcomes["hung up"] += 1

    async def crowd():
        async with aiohttp.ClientSession() as session:
            clients = asyncio.gather(*(client(session) for _ in range(2 * LIMIT)))
            while not clients.done():
                for body in {"mode": "manage"}, {"admission": True}, rng.choice(switches):
                    await asyncio.to_thread(server.control, **body)
                await asyncio.wait([clients], timeout=0.7)
            await clients

    asyncio.run(crowd())
    server.control(mode="manage")
    server.control(admission=True)
    print(outcomes, admission(server)["refused_requests"])
    assert outcomes.keys() == {200, 429, 503, "hung up"} and min(outcomes.values()) > 5
    eventually(lambda: json.loads(server.call("GET", "/load")[1]) == {"server_load": 0}, 10)
    eventually(lambda: (status := server.control())["free_blocks"] == status["cache_tokens"] // 16)
    status = server.control(policy=HOLDING)
    assert (status["fallbacks"], status["admission"]["requests"]) == (0, 0)


def test_sigterm_refuses_the_held_and_lets_the_running_end(server, proxy, threads):
    with occupied(server, tokens=250) as (running,):
        held = {
            (api, stream): threads.submit(ask, proxy, api, timeout=60, stream=stream)
            for api in APIS
            for stream in (False, True)
        }
        holds(server, len(held))
        server.process.terminate()
        for (api, stream), answer in held.items():
            with pytest.raises(
                (openai.APIError, anthropic.APIError), match=r"down\. Retry"
            ) as error:
                answer.result()
            assert stream or error.value.status_code == 503, api
        assert json.load(running.getresponse())["usage"]["completion_tokens"] == 250
