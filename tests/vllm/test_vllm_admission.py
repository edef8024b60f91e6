"""Admission in a real, weightless vLLM, with the plugin attached as a server would have it."""

import asyncio
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from hold_all import HoldAll
from plugged import (
    CROWD,
    HOLD,
    Clock,
    assert_all_blocks_are_free,
    command,
    holding_one,
    logged,
    plugged,
    prompt,
    random_request,
    run_for,
    serve,
    start,
)
from served import API_KEY, TOKEN, served
from stepping import strangers
from support import ADMITTING, spec_of, tangled_trace

from wakman.cache.events import ADMIT
from wakman.engines.settings import make_engine
from wakman.envs import EngineSettings, Timing
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate
from wakman.selection import Auto
from wakman.traffic.costs import Costs, costs_json
from wakman.vllm import metrics

pytestmark = pytest.mark.vllm


def wait_for(plugin, is_there):
    deadline = time.monotonic() + 60
    while not is_there(status := command(plugin)):
        assert time.monotonic() < deadline and status["mode"] == "managing", status["reason"]
        time.sleep(0.01)
    return status


class TestInOrderOfArrival:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with start() as vllm:
            yield vllm

    def test_unless_an_arm_names_a_policy_the_scheduler_is_untouched(self, vllm):
        with plugged(vllm) as plugin:
            assert not {"add_request", "_next_waiting_queue"} & vars(vllm.scheduler).keys()
            assert command(plugin)["admission"] is None

    def test_a_selector_that_only_reads_the_load_sees_it_and_reorders_nothing(self, vllm):
        rule = {"pair": ["lru", "arc"], "feature": "queue_length.now.v1", "cut": 0.1}
        chosen = {"selector": "threshold", "arms": ["lru", "arc"]}
        with plugged(vllm, clock := Clock(), **chosen, parameters={"threshold": rule}) as plugin:
            names = [vllm.submit(prompt(n, 30 - n), [1]) for n in range(6)]
            assert run_for(vllm, 20) == names
            clock.now = 31
            status = wait_for(plugin, lambda status: status["policy"] == "arc")
            assert 1001 ** status["features"]["queue_length.now.v1"] == pytest.approx(3.5, 0.01)

    @pytest.mark.parametrize("selector", ["ppo", "wakman"])
    def test_a_selector_for_serving_keeps_choosing(self, vllm, selector):
        with plugged(vllm, clock := Clock(), selector=selector, arms="serving") as plugin:
            serve(vllm, prompt(1), prompt(2), prompt(1, 6))
            clock.now = 901
            status = wait_for(plugin, lambda status: status["features"].get("warmth.v1"))
            assert status["selector"] == selector and status["fallbacks"] == 0

    def test_a_held_request_is_waiting_to_vllm_and_shows_in_the_metrics(self, vllm):
        with plugged(vllm, clock := Clock(), selector=HOLD, max_hold=40.0) as plugin:
            name, clock.now = holding_one(vllm), 39
            assert run_for(vllm) == [] and vllm.scheduler.get_request_counts() == (1, 1)
            text = metrics.render([command(plugin)]).decode()
            assert 'wakman_holding_requests{engine="0"} 1.0' in text
            assert 'wakman_longest_hold_seconds{engine="0"} 39.0' in text
            assert 'wakman_holds{engine="0",reason="room"} 1.0' in text
            plugin.worker.catch_up()  # The one request that has started did not wait.
            assert command(plugin)["load"].items() >= {"wait_seconds": 39, "overloaded": 1}.items()
            clock.now = 40
            assert run_for(vllm) == [name]
            expected = {"max_hold": 40, "bound_seconds": 40, "holding": 0, "holding_tokens": 0}
            expected |= {"held_requests": 1, "held_seconds": 40, "overdue_requests": 1}
            assert command(plugin)["admission"].items() >= expected.items()
            text = metrics.render([command(plugin)]).decode()
            assert 'wakman_hold_seconds_bucket{engine="0",le="20.0"} 0.0' in text
            assert 'wakman_hold_seconds_bucket{engine="0",le="40.0"} 1.0' in text
            assert 'wakman_hold_seconds_sum{engine="0"} 40.0' in text

    @pytest.mark.parametrize("cause", ["pin", "fault", "shutdown", "hint"])
    def test_a_held_request_is_let_go(self, vllm, cause, monkeypatch):
        with plugged(vllm, clock := Clock(), selector=HOLD) as plugin:
            name = holding_one(vllm)
            if cause == "pin":
                command(plugin, policy="lru")
            elif cause == "fault":
                monkeypatch.setattr(HoldAll, "pick", lambda *_: {}[0])
                clock.now = 1
            elif cause == "shutdown":
                plugin.close()
            else:
                vllm.cache_manager.block_pool.deprioritize_blocks([])
            assert run_for(vllm, 1) == [name]
            assert (plugin.mode == "fallback") == (cause == "fault")

    def test_a_held_request_can_be_aborted_and_its_retry_keeps_its_wait(self, vllm):
        with plugged(vllm, clock := Clock(), selector=HOLD, max_hold=40.0) as plugin:
            name, clock.now = holding_one(vllm), 30
            vllm.abort([name])
            assert command(plugin)["admission"]["holding"] == 0
            vllm.submit(prompt(3), [1])
            name, clock.now = vllm.submit(prompt(2), [1]), 40
            assert run_for(vllm) == [name]

    def test_a_session_id_joins_a_rewritten_turn_and_parts_two_sessions(self, vllm):
        turns = [(prompt(1), "a"), (prompt(1, 5), "b"), (prompt(2), "a"), (prompt(2, 5), None)]
        with plugged(vllm, selector="lru+watcher"):
            HoldAll.seen.clear()
            for tokens, session in turns:
                vllm.submit(tokens, [1], session_id=session)
                vllm.step()
        assert [waiting["turn"][0] for waiting, _ in HoldAll.seen] == [0, 0, 1, 2]

    def test_a_request_that_vllm_skips_holds_up_no_other_and_keeps_its_turn(
        self, vllm, monkeypatch
    ):
        with plugged(vllm, clock := Clock(), arms=["lru+newest(patience=-1)"]) as plugin:
            names = [vllm.submit(prompt(number, 1), [1]) for number in range(4)]
            monkeypatch.setattr(
                vllm.scheduler,
                "_handle_blocked_waiting_request",
                lambda request: clock.now or vllm.name_of(request) == names[1],
            )
            assert run_for(vllm) == [names[1]]
            command(plugin, policy="lru")
            clock.now = 1
            assert run_for(vllm, 1) == [names[0], *names[2:]]
            assert plugin.mode == "managing"

    def test_a_switch_within_a_step_that_has_skipped_a_request(self, vllm, monkeypatch):
        with plugged(vllm, selector="lru", arms=["lru+least_work"]) as plugin:
            names = [vllm.submit(prompt(number, 1), [1]) for number in range(3)]

            def is_ready(request):
                if vllm.name_of(request) == names[1]:
                    command(plugin, policy="lru+least_work")
                return vllm.name_of(request) != names[0]

            monkeypatch.setattr(vllm.scheduler, "_handle_blocked_waiting_request", is_ready)
            assert run_for(vllm) == names[1:] and plugin.mode == "managing"

    def test_many_skips_let_nothing_pass_an_overdue_request(self, vllm, monkeypatch):
        with plugged(vllm, clock := Clock(), selector="lru+newest(patience=-1)", max_hold=9.0):
            names = [vllm.submit(prompt(number, 1), [1]) for number in range(42)]
            monkeypatch.setattr(
                vllm.scheduler,
                "_handle_blocked_waiting_request",
                lambda request: clock.now and vllm.name_of(request) in names[-2:],
            )
            assert run_for(vllm) == []
            clock.now = 10
            assert run_for(vllm, 1) == names[-2:]

    @pytest.mark.parametrize(("tenant", "tenants"), [("auto", 1), ("salt", 2)])
    def test_a_salt_gains_no_place_unless_the_operator_has_chosen_it(self, vllm, tenant, tenants):
        with plugged(vllm, selector=HOLD, tenant=tenant) as plugin:
            holding_one(vllm)
            salted = {"type": "token", "prompt_token_ids": prompt(3), "cache_salt": "new"}
            vllm.llm.llm_engine.add_request(
                "salted", salted, vllm.llm.get_default_sampling_params()
            )
            assert np.count_nonzero(plugin.admission_hooks.gate.compiled.tenants.weights) == tenants
            vllm.abort(["salted"])

    def test_a_policy_that_cannot_work_is_named_at_the_start(self, vllm):
        with pytest.raises(WakmanError, match=r"failed in a trial run: Says\.pick must"):
            plugged(vllm, selector="lru+says(answer=7)").__enter__()

    @pytest.mark.parametrize(
        ("settings", "remedy"),
        [
            ({"mode": "observe"}, "set admission to true, or start with WAKMAN_ARMS=serving"),
            ({"mode": "observe", "arms": "serving"}, "set the mode to manage"),
            ({"selector": "lru+fcfs"}, "Admission is on. Raise max_hold, or add capacity"),
        ],
    )
    def test_overload_is_named_with_what_admission_would_do(self, vllm, settings, remedy):
        def load_after(waited, names):
            clock.now += 3000
            for name in [*names] * (100 // len(names)):
                vllm.submit(prompt(name), [1], arrival_time=time.time() - waited)
                vllm.step()
            clock.now += 30
            plugin.worker.catch_up()
            return command(plugin)["load"]

        with plugged(vllm, clock := Clock(), **settings) as plugin, logged() as lines:
            calm = load_after(0, range(20))
            assert not (calm["overloaded"] or calm["thrashing"] or calm["advice"] or lines)
            thrashing = load_after(30, range(20))
            assert thrashing["thrashing"] and thrashing["recomputed_prefill_share"] > 0.95
            assert "overloaded: requests wait 30 s" in lines[0] and lines[0].endswith(f"{remedy}.")
            full = load_after(30, range(100, 200))
            assert full["overloaded"] and not full["thrashing"]
            assert "and 0% of the prefill" in full["advice"] and "dd capacity" in full["advice"]

    def test_an_idle_server_gives_a_true_reason_for_its_first_switch(self, vllm):
        with plugged(vllm, clock := Clock(), arms="serving") as plugin:
            command(plugin, policy="lru")
            command(plugin, selector="auto")
            clock.now = 60
            status = wait_for(plugin, lambda status: "reserve" in status["policy"])
        assert status["recent_switches"][-1]["reason"].startswith("no load has been measured yet")


class TestByPriority:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with start(scheduling_policy="priority", async_scheduling=True) as vllm:
            yield vllm

    def test_an_urgent_request_is_not_held_for_the_sake_of_others(self, vllm):
        with plugged(vllm, selector=HOLD):
            holding_one(vllm)
            name = vllm.submit(prompt(3), [1], priority=-1)
            assert run_for(vllm, 6) == [name]

    @pytest.mark.parametrize("breaks", [False, True])
    def test_a_crowd_has_none_failed_lost_or_held_too_long(self, vllm, breaks, monkeypatch):
        rng, clock, max_hold = np.random.default_rng(0), Clock(), 1.0
        arms, replies, unstarted, counts = [HOLD, "lru", *ADMITTING], {}, {}, Counter()
        wrongs, turns = [], cycle(arms)

        def on_start(kind, request, hit_tokens):
            if kind == ADMIT:
                priority, number, _ = unstarted.pop(vllm.name_of(request))
                for other, earlier, sent in unstarted.values():
                    is_passed = other == priority and earlier < number
                    counts["passed"] += is_passed
                    if other < priority or (is_passed and clock.now >= sent + max_hold):
                        wrongs.append((number, earlier))

        with plugged(vllm, clock, arms=arms, max_hold=max_hold) as plugin, logged() as lines:
            plugin.request_hooks.listeners.append(on_start)
            while counts["sent"] < CROWD or replies:
                clock.now += 0.05
                while counts["sent"] < CROWD and len(replies) < 40:
                    tokens, length = random_request(rng)
                    reply, priority = (
                        rng.integers(1000, size=3 * length).tolist(),
                        int(rng.random() < 0.8),
                    )
                    replies[name := vllm.submit(tokens, reply, priority=priority)] = reply
                    unstarted[name] = priority, counts["sent"], clock.now
                    counts["sent"] += 1
                if rng.random() < 0.1:
                    vllm.abort([name := list(replies)[rng.integers(len(replies))]])
                    del replies[name]
                    unstarted.pop(name, None)
                    counts["aborted"] += 1
                if rng.random() < 0.05:
                    command(plugin, policy=next(turns))
                if breaks and counts["sent"] > CROWD // 2:
                    monkeypatch.setattr(HoldAll, "pick", lambda *_: {}[0])
                for output in vllm.step():
                    counts["right"] += output.outputs[0].token_ids == replies.pop(output.request_id)
                counts["preempted"] += any(each.num_preemptions for each in vllm.scheduler.running)
            run_for(vllm, 2)
            assert_all_blocks_are_free(vllm, plugin)
            status, hooks = command(plugin), plugin.admission_hooks
            assert breaks or not (hooks._slots or hooks._preempted)
        assert counts["right"] + counts["aborted"] == CROWD and wrongs == []
        assert min(counts[kind] for kind in ("passed", "preempted", "aborted")) > 10
        assert (status["mode"], len(lines)) == (("fallback", 1) if breaks else ("managing", 0))
        assert breaks or status["admission"]["overdue_requests"] > 10


def test_behind_a_connector_nothing_is_held():
    connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    with (
        start(kv_transfer_config=connector) as vllm,
        logged() as lines,
        plugged(vllm, selector=HOLD) as plugin,
    ):
        vllm.submit(prompt(1), [1] * 200)
        name = vllm.submit(prompt(2), [1])
        assert plugin.admission_hooks.may_be_held() == []  # A shutdown would let these drain.
        assert run_for(vllm) == [name] and "holds none behind this KV connector" in lines[-1]
        vllm.clear()
        assert serve(vllm, prompt(3)) == [4]


def test_over_http_32_conversations_get_more_turns_from_auto(tmp_path, monkeypatch):
    """Nearly all of the time is the steps' modelled one, and each side gets the same seconds."""
    from openai import AsyncOpenAI

    async def converse(client, name, until, usages):
        text = f"{name:<1500}"
        while time.monotonic() < until:
            answer = await client.completions.create(model="weightless", prompt=text, max_tokens=4)
            usages += [answer.usage] * (time.monotonic() < until)
            text += answer.choices[0].text + "and so on"
            await asyncio.sleep(0.3)

    async def crowd(url, name):
        usages, until = [], time.monotonic() + 24
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0) as client:
            users = [converse(client, f"{name} {user}", until, usages) for user in range(32)]
            await asyncio.gather(*users)
        hits = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
        return len(usages), hits / sum(usage.prompt_tokens for usage in usages)

    (tmp_path / "costs.json").write_text(costs_json(Costs(0.02, 0, 2e-4, 0, 0)))
    options = ["--weightless", "--costs", tmp_path / "costs.json", "--max-num-batched-tokens", 512]
    options += ["--num-gpu-blocks-override", 1200, "--parameters", '{"auto": {"step_seconds": 2}}']
    variables = {"WAKMAN_ADMIN_TOKEN": TOKEN, "WAKMAN_ARMS": "serving", "WAKMAN_MAX_HOLD": "20"}
    with served("wakman", options, tmp_path, **variables) as server:
        turns, hit_rate = asyncio.run(crowd(server.url, "ours"))
        assert "reserve" in server.control()["policy"]
        assert server.metrics()["wakman_held_requests_total"]["0",] > 10
        server.control(policy="lru")
        stock_turns, stock_hit_rate = asyncio.run(crowd(server.url, "stock"))

        # As a client, `auto` reads the server's gate.
        monkeypatch.setenv("WAKMAN_ADMIN_TOKEN", TOKEN)
        monkeypatch.setenv("VLLM_API_KEY", API_KEY)
        with closing(make_engine(EngineSettings("server", url=server.url))) as engine:
            run = Auto("serving"), engine, tangled_trace(0, 5, gap=0.01)
            pool = engine.pool()[0], Timing("batched")
            with pytest.raises(WakmanError, match="the server's max_hold is 20"):
                evaluate(*run, spec_of(*pool))
            evaluate(*run, spec_of(*pool, max_hold=20))
            assert engine.stats().started == 5
            rewritten = strangers([0, 0, 0], [20] * 3, [1] * 3, previous=[-1, 0, 1], size=16)
            evaluate(*run[:2], replace(rewritten, sessions=[4, 4, 4]), spec_of(*pool, max_hold=20))
            assert engine.stats().returns == 2
    print(f"{turns} turns at {hit_rate:.0%}, against stock's {stock_turns} at {stock_hit_rate:.0%}")
    assert turns > 1.5 * stock_turns and hit_rate > 0.5 > 0.2 > stock_hit_rate
