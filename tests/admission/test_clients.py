"""Clients that stream or not, with their deadlines, refusals and retries, in the simulator."""

from dataclasses import replace

import numpy as np
import pytest
from hold_all import HoldAll
from small_collapse import AGENTS, PACEABLE, POOL_TOKENS, USERS
from stepping import served, strangers, times
from support import ADMITTING, spec_of, switch_at_random, tangled_trace, with_random_turns

from wakman import WakmanError, api
from wakman.admission.readings import Demand
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Costs, Fleet, Load, Timing
from wakman.experiments.runs.tables import read_table
from wakman.experiments.service import patience_of, service_of
from wakman.policies.registry import parse_arms
from wakman.traffic import generate
from wakman.traffic.load import Slo

TIMING = Timing(
    "batched", costs=Costs(0.01, 0, 0.01, 0, 0), max_num_seqs=20, max_num_batched_tokens=50
)
HOLD = "lru+hold_all"


def behind_a_long_reply(cold, **load):
    """The gate has timed some steps. Then come `cold` prompts of ten seconds each, 0.1 s apart."""
    arrival = [0, 10, 20, 30, *(40 + np.arange(cold) / 10)]
    trace = strangers(arrival, [100, 300, 600, 8] + [1000] * cold, [3, 3, 3, 20_000] + [2] * cold)
    return served(HOLD, trace, TIMING, 10**5, load=Load(**load), max_hold=200).waiting.progress[4:]


@pytest.mark.parametrize(("agent", "fails"), [("lru", True), (HOLD, False)])
def test_only_admission_keeps_a_waiting_stream_alive(agent, fails):
    trace, load = strangers([0, 1], [8, 8], [50, 2]), Load(timeout=10, retries=0, stream=True)
    engine = served(
        agent, trace, replace(TIMING, max_num_seqs=1, costs=Costs(1, 0, 0, 0, 0)), load=load
    )
    assert times(engine, "has_failed") == [False, fails]


def test_the_timeout_of_a_call_that_does_not_stream_covers_its_whole_reply():
    trace = strangers([0, 100], [8, 8], [30, 5], previous=[-1, 0])
    timing, load = Timing("batched", costs=Costs(1, 0, 0, 0, 0)), Load(timeout=10, retries=1)
    assert times(served("lru", trace, timing, load=load), "finished") == [30, 35]
    engine = served("lru", trace, timing, load=replace(load, stream=False))
    assert times(engine, "finished") == [20, 25] and times(engine, "timeouts") == [2, 0]
    assert times(engine, "has_failed") == [True, False] and not engine.pool.table.refs.any()


def test_a_call_that_stock_would_answer_in_time_is_held_no_longer_than_that_allows():
    (call,) = behind_a_long_reply(1, timeout=60, stream=False)
    assert (call["refusals"], call["timeouts"]) == (0, 0)
    assert 50 < call["finished"] - call["sent"] < 60


def test_a_call_that_stock_would_fail_too_is_refused_in_time_and_answered_on_its_retry():
    calls = behind_a_long_reply(8, timeout=60, stream=False, retries=1)
    assert calls["refusals"].tolist() == [0] * 5 + [1] * 3
    assert not calls["has_failed"].any() and not calls["timeouts"].any()


def test_no_deadline_makes_a_request_due_before_stock_would_start_it():
    HoldAll.seen.clear()
    for timeout in np.arange(5, 45, 0.5):
        behind_a_long_reply(4, timeout=timeout, stream=False, retries=0)
    cold = np.concatenate([waiting for waiting, _ in HoldAll.seen])
    cold = cold[(cold["prompt_tokens"] == 1000) & (cold["cached_tokens"] == 0)]
    holds = cold["due"] - cold["arrived"]
    beyond = holds - (cold["stock_wait"] - 10.2)  # Its own prefill takes the latter.
    assert beyond.min() == pytest.approx(0, abs=0.1) and holds[beyond.argmin()] > 5


def test_a_request_that_no_policy_holds_is_never_refused():
    trace = strangers([0, 10, 20, *[40] * 10], [100, 300, 600] + [1000] * 10, [3] * 13)
    engine = served("lru+fcfs", trace, TIMING, 10**5, load=Load(timeout=30, stream=False))
    assert sum(times(engine, "timeouts")) > 5 and not any(times(engine, "refusals"))


@pytest.mark.parametrize("seed", range(6))
def test_every_turn_ends_and_frees_all_under_random_deadlines_tenants_and_switches(seed):
    rng, engine = np.random.default_rng(seed), SimEngine()
    trace = with_random_turns(tangled_trace(seed, 400, gap=0.02), seed)
    trace = replace(trace, tenants=rng.integers(-1, 300 if seed % 2 else 3, len(trace)))
    timing = Timing(
        "batched", costs=Costs(0.01, 0, 2e-3, 0, 0), max_num_seqs=9, max_num_batched_tokens=70
    )
    load = Load(timeout=rng.uniform(0.5, 4), retries=seed % 3, stream=False)
    arms = parse_arms(["lru", *ADMITTING])
    list(
        switch_at_random(
            engine, trace, 48 * 16, timing, seed, arms, 1.0, load=load, max_hold="auto"
        )
    )
    progress, stats = engine.waiting.progress[engine.waiting.fits], engine.stats()
    attempts = 1 + progress["timeouts"] + progress["refusals"] - progress["has_failed"]
    assert np.all(progress["finished"] < np.inf) and attempts.max() <= load.retries + 1
    assert stats.arrivals == attempts.sum() and stats.refused == progress["refusals"].sum() > 0
    assert not engine.pool.table.refs.any() and not engine.gate.compiled.stages.any()


def test_in_a_collapse_far_fewer_calls_fail_than_under_stock():
    trace, load = generate(AGENTS, 0, timing=PACEABLE), replace(USERS, timeout=200, stream=False)
    outcomes = []
    for agent in ("lru", "auto"):
        engine = served(agent, trace, PACEABLE, POOL_TOKENS, load=load)
        counted, columns = service_of(engine, load, Slo())
        outcomes.append(
            (columns["turns"], patience_of(engine, counted)["failed_turns"] / columns["requests"])
        )
    (stock_turns, stock_failed), (turns, failed) = outcomes
    assert turns > 3 * stock_turns and failed < stock_failed / 2


def test_a_run_in_which_every_turn_fails_is_a_result(tmp_path):
    given = {"agents": ["lru", HOLD], "arms": ["lru", HOLD], "seeds": [0], "workers": 1}
    trace, load = strangers([0, 1], [8, 8], [500, 500]), {"timeout": 1, "stream": False}
    api.compare(trace=trace, **given, timing="batched", load=load, out=tmp_path / "run")
    rows = read_table(tmp_path / "run" / "results.csv")
    assert [(row["turns"], row["failed_turns"]) for row in rows] == [(0, 2)] * 2
    assert "failed turns" in (tmp_path / "run" / "report.html").read_text()


def test_the_gauge_of_demand_follows_the_users_and_not_the_replicas():
    def demand(users, replicas):
        load = replace(USERS, users=users, seconds=1500)
        engine = served(
            "return_time+reserve",
            trace,
            PACEABLE,
            POOL_TOKENS,
            load=load,
            fleet=Fleet(replicas, "sticky_least_loaded"),
        )
        return sum(Demand(64).read(parts.gate, 1500) for parts in engine.replicas)

    trace = generate(AGENTS, 0, timing=PACEABLE)
    assert demand(4, 1) < 0.5 < 1.5 < demand(24, 1) == pytest.approx(demand(24, 4), rel=0.25)
    assert demand(48, 1) == pytest.approx(2 * demand(24, 1), rel=0.25)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"stream": True}, "load.stream needs load.timeout"),
        ({"stream": "no", "timeout": 1}, "load.stream"),
        ({"tenants": [1, 2]}, "load.tenants needs load.users"),
        ({"tenants": [3, 0], "users": 3}, "1 or more"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(load, message):
    with pytest.raises(WakmanError, match=message):
        Load(**load)


def test_admission_that_is_turned_on_ends_a_collapse_in_which_nearly_all_time_out():
    load, engine = replace(USERS, timeout=20, stream=False, warm_up_seconds=0), SimEngine()
    trace = generate(AGENTS, 0, timing=PACEABLE)
    engine.reset(trace, spec_of(POOL_TOKENS, PACEABLE, load=load, max_hold="auto"))
    engine.advance(1800)
    engine.switch(parse_arms(["return_time+reserve"])[0])
    engine.finish()
    ends = engine.waiting.progress["finished"][engine.waiting.served()]
    before, after = np.histogram(ends, [900, 1800, 3600])[0]
    assert before < 30 and after > 450  # A gate that learned only from answers would serve half.
