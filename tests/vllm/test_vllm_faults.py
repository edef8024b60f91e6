"""Whatever part of the plugin fails, a real, weightless vLLM goes on as stock."""

import time
from contextlib import closing
from functools import partial
from itertools import cycle

import pytest
from newest_first import NewestFirst
from plugged import (
    BLOCK,
    CAPACITY,
    CROWD,
    Clock,
    assert_all_blocks_are_free,
    command,
    crowd,
    hot_and_scan,
    logged,
    plugged,
    prompt,
    serve,
)
from support import POLICIES

from wakman.policies import Arm, CompiledPolicy, register_policy
from wakman.rig.in_process import InProcessVllm
from wakman.selection import Auto
from wakman.selection.shadow import Shadows

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    with closing(InProcessVllm(None, CAPACITY, BLOCK, {"async_scheduling": True})) as engine:
        assert type(engine.scheduler).__name__ == "AsyncScheduler"
        yield engine


def break_it(monkeypatch, part):
    def fail(*_):
        raise KeyError(987654321)

    owner, name = {
        "policy": (NewestFirst, "evict"),
        "selector": (Auto, "choose"),
        "shadow": (Shadows, "follow"),
    }[part]
    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("part", [None, "policy", "selector", "shadow"])
def test_a_crowd_loses_no_request_or_block_whatever_fails(vllm, part, monkeypatch):
    arms, clock = [*POLICIES, "newest_first"], Clock()
    with plugged(vllm, clock, selector="auto", arms=arms[:-1]) as plugin, logged() as lines:
        plugin._registry.policies["newest_first"] = Arm("newest_first")
        turns, due = cycle(arms), [time.monotonic(), CROWD // 2]

        def between_steps(outcomes):
            clock.now += 0.05
            if time.monotonic() > due[0]:
                due[0] += 0.05
                command(plugin, policy=next(turns))
            if part and outcomes["sent"] > due[1]:
                due[1] = CROWD
                break_it(monkeypatch, part)
                clock.now += Auto().step_seconds  # So that the selector is due.
            if part in ("selector", "shadow") and due[1] == CROWD:
                plugin.worker.hurry()  # On a busy machine it would lag until the crowd has gone.
                plugin.worker._thread.join(1)

        outcomes = crowd(vllm, CROWD, between_steps)
        assert outcomes["right"] + outcomes["aborted"] == CROWD
        assert min(outcomes[kind] for kind in ("preempted", "aborted", "reset")) > 3
        assert_all_blocks_are_free(vllm, plugin)
        status = command(plugin)
    assert status["switches"] > 5
    if part is None:
        assert (status["mode"], status["fallbacks"], lines) == ("managing", 0, [])
        assert outcomes["right"] <= status["requests"] <= CROWD
    else:
        assert (status["mode"], status["policy"], status["fallbacks"]) == ("fallback", "stock", 1)
        assert status["counted"]["requests"] == status["requests"]
        assert len(lines) == 1 and "KeyError" in lines[0] and "987654321" not in lines[0]
        assert "touch" not in vars(vllm.cache_manager.block_pool)
        assert command(plugin, policy="arc")["code"] == 409


@pytest.mark.parametrize("victim", [-1, 0, 10**6])
def test_after_a_policy_names_a_wrong_victim_the_hits_are_stock(vllm, victim, monkeypatch):
    vllm.clear()
    stock = serve(vllm, *hot_and_scan(3))
    with plugged(vllm, selector="newest_first") as plugin:
        monkeypatch.setattr(NewestFirst, "evict", lambda _, table, out, now: out.fill(victim))
        assert serve(vllm, *hot_and_scan(3)) == stock
        assert "distinct free blocks" in plugin.reason
    assert_all_blocks_are_free(vllm)


@register_policy("compiled_raiser")
class CompiledRaiser(CompiledPolicy):
    def evict(self, table, victims, now):
        victims[len(victims)] = 0


@pytest.mark.parametrize("target", ["table", "blocks", "compiled"])
def test_after_a_policy_writes_where_it_may_not_the_hits_are_stock(vllm, target, monkeypatch):
    def overwrite(_, table, blocks, request):
        (table.content if target == "table" else blocks)[:] = 10**9

    vllm.clear()
    stock = serve(vllm, *hot_and_scan(3))
    selector = "compiled_raiser" if target == "compiled" else "newest_first"
    with plugged(vllm, selector="lru", arms=["lru", selector]) as plugin:
        plugin.worker.stop(wait=True)  # Or its shadow might be the first to fail.
        monkeypatch.setattr(NewestFirst, "on_release", overwrite)
        command(plugin, policy=selector)
        assert serve(vllm, *hot_and_scan(3)) == stock
        assert plugin.mode == "fallback"
        assert plugin.reason.startswith("IndexError" if target == "compiled" else "ValueError")
    assert_all_blocks_are_free(vllm)


@pytest.mark.parametrize(
    ("part", "method"),
    [
        *(("manager", name) for name in ("free", "reset_prefix_cache")),
        *(("pool", name) for name in ("touch", "evict_blocks", "reset_prefix_cache")),
        ("queue", "popleft_n"),
    ],
)
def test_an_argument_that_a_later_vllm_adds_brings_a_fallback(vllm, part, method, monkeypatch):
    manager, given = vllm.cache_manager, []
    pool = manager.block_pool
    owner = {"manager": manager, "pool": pool, "queue": pool.free_block_queue}[part]
    stock_method = getattr(type(owner), method)

    def later_method(self, *arguments, urgent=False):
        given.append(urgent)
        return stock_method(self, *arguments)

    def scenario():
        found = serve(vllm, *hot_and_scan(2))
        pool.evict_blocks({1})
        return [*found, manager.reset_prefix_cache(), *serve(vllm, prompt(1), prompt(1))]

    vllm.clear()
    stock = scenario()
    monkeypatch.setattr(type(owner), method, later_method)
    with plugged(vllm, selector="lru") as plugin:
        setattr(owner, method, partial(getattr(owner, method), urgent=True))  # Its later callers.
        try:
            assert scenario() == stock and given[-1]
        finally:
            delattr(owner, method)
        assert plugin.mode == "fallback" and f"gives {method} an argument" in plugin.reason
    assert_all_blocks_are_free(vllm)
