"""Turning admission on and off, and changing its bound, while a real vLLM runs."""

import time

import drip  # noqa: F401
import numpy as np
import pytest
from plugged import (
    HOLD,
    Clock,
    assert_all_blocks_are_free,
    command,
    crowd,
    holding_one,
    logged,
    plugged,
    prompt,
    run_for,
    serve,
    start,
)

from wakman.vllm import metrics
from wakman.vllm.internals import ADMISSION, CONTRACT

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    with start() as vllm:
        yield vllm


def hooks_on(vllm):
    own = vars(vllm.scheduler)
    wrapped = {name for name in own if callable(getattr(type(vllm.scheduler), name, None))}
    return wrapped | {"split"} if own["need_mamba_block_aligned_split"] else wrapped


def policy_after(plugin, **body):
    command(plugin, **body)
    plugin.worker.catch_up()
    return command(plugin)["policy"]


@pytest.mark.parametrize(
    ("settings", "eviction"), [({}, "return_time"), ({"selector": "arc", "arms": ["arc"]}, "arc")]
)
def test_any_server_can_turn_it_on_and_keeps_its_eviction(vllm, settings, eviction):
    with plugged(vllm, **settings) as plugin:
        serve(vllm, prompt(1))
        assert not hooks_on(vllm)
        assert policy_after(plugin, admission="true") == f"{eviction}+reserve(seconds=30)"
        assert serve(vllm, prompt(1)) == [4] and "split" in hooks_on(vllm)
        status = command(plugin)
        assert status["admission"]["tallies"]["started"] == 1
        assert status["settings"]["admission"]["source"] == "route"
        text = metrics.render([status]).decode()
        assert f'policy="{eviction}+reserve(seconds=30)"}} 1.0' in text
        assert 'wakman_admission_on{engine="0"} 1.0' in text
        assert policy_after(plugin, admission="false") == eviction
        assert not hooks_on(vllm) and command(plugin)["admission"] is None


def test_off_lets_the_held_go_and_on_holds_again(vllm):
    with plugged(vllm, selector=HOLD) as plugin:
        name = holding_one(vllm)
        assert command(plugin, admission="false")["policy"] == "lru"
        assert run_for(vllm, 1) == [name] and not hooks_on(vllm)
        assert policy_after(plugin, admission="true") == HOLD
        vllm.submit(prompt(3), [1])
        assert run_for(vllm) == []


def test_a_new_bound_holds_for_the_requests_that_wait(vllm):
    with plugged(vllm, clock := Clock(), selector=HOLD) as plugin:
        name = holding_one(vllm)
        admission = command(plugin)["admission"]
        assert (admission["max_hold"], admission["bound_seconds"]) == ("auto", 5)
        assert command(plugin, max_hold="60")["admission"]["bound_seconds"] == 60
        clock.now = 30
        assert run_for(vllm) == []
        command(plugin, max_hold="auto")
        assert run_for(vllm, 1) == [name]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"admission": "maybe"}, "admission must be true or false, not 'maybe'"),
        ({"admission": "true", "max_hold": "soon"}, "max_hold must be auto or a number"),
        ({"max_hold": "-1"}, "max_hold must be 0 or more"),
        ({"max_hold": "NaN"}, "max_hold must be"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(vllm, body, words):
    with plugged(vllm) as plugin:
        refusal = command(plugin, **body)
        assert refusal["code"] == 400 and words in refusal["error"]
        assert command(plugin)["admission"] is None


def test_a_vllm_that_lacks_a_name_for_it_still_evicts_and_says_why(vllm, monkeypatch):
    monkeypatch.setitem(CONTRACT[ADMISSION], "v1.request.Request", "no_such_name")
    with plugged(vllm) as plugin:
        refusal = command(plugin, admission="true")
        assert refusal["code"] == 409 and "has no Request.no_such_name" in refusal["error"]
        assert command(plugin)["mode"] == "managing" and not hooks_on(vllm)


def test_no_request_is_lost_however_often_it_is_switched(vllm):
    rng = np.random.default_rng(0)

    def switch(outcomes):
        if rng.random() < 0.2:
            word, bound = rng.choice(["true", "false"]), rng.choice(["auto", "0", "9"])
            command(plugin, admission=str(word), max_hold=str(bound))
            command(plugin, policy="lru+drip")
            outcomes[word] += 1

    with plugged(vllm, arms=["lru", "lru+drip"]) as plugin, logged() as warnings:
        outcomes = crowd(vllm, 600, switch, resets=False)
        assert outcomes["right"] + outcomes["aborted"] == 600 and warnings == []
        assert min(outcomes["true"], outcomes["false"]) > 5 and plugin.mode == "managing"
        assert_all_blocks_are_free(vllm, plugin)


def test_the_settings_file_does_the_same(vllm, tmp_path):
    (path := tmp_path / "settings.yaml").write_text("admission: true\nmax_hold: 45\n")
    with plugged(vllm, settings_file=str(path)) as plugin:
        assert command(plugin)["admission"]["max_hold"] == 45
        path.write_text("mode: manage\n")
        deadline = time.monotonic() + 30
        while plugin.admission_hooks and time.monotonic() < deadline:
            serve(vllm, prompt(1))
        assert command(plugin)["settings"]["max_hold"]["value"] == "auto"
        assert command(plugin)["admission"] is None
