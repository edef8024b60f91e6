"""The environment and the selectors, where the arms name admission and users wait."""

import math
import random
from collections import OrderedDict, deque
from dataclasses import dataclass, replace

import gymnasium
import numpy as np
import pytest
from support import ROOT, SHORT, SHORT_POOL, hits, renamed, spec_of, tangled_trace

from wakman.cache.events import ADMIT
from wakman.engines.settings import make_engine
from wakman.envs import Load, PolicySwitchEnv, Slo, Timing
from wakman.envs.paired import BASELINE, Paired
from wakman.envs.snapshot import Snapshot
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.oracle import Oracle
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.selection import Heuristic
from wakman.selection.pressure import LOAD_FEATURES, LoadFeatures
from wakman.selection.rules import Dither, Threshold
from wakman.selection.window_replay import Window
from wakman.traffic import Workload, generate, serving_suite

SERVING, PAPER = parse_arms("serving"), parse_arms("paper")
BATCHED, POOL = Timing("batched"), 2**20
CROWD = Load(users=24, seconds=1500)
TRACE = generate(Workload("coding-agents", seconds=9000, block_size=1024), 7, timing=BATCHED)
RESERVE = 5


def crowded_env(trace=TRACE, **options):
    return PolicySwitchEnv(trace, SERVING, POOL, BATCHED, **{"load": CROWD} | options)


def play(env, act, start=True):
    steps, truncated = [], False
    observation = env.reset(seed=0)[0] if start else None
    while not truncated:
        observation, reward, _, truncated, info = env.step(act(len(steps), observation))
        steps.append((observation.tolist(), reward, info))
    return steps


def service(agent, load=CROWD, on_choice=lambda *_: None):
    engine, agent = make_engine(), make_agent(agent, SERVING) if isinstance(agent, str) else agent
    evaluate(agent, engine, TRACE, spec_of(POOL, BATCHED, load=load), on_choice)
    return service_of(engine, load, Slo()).columns


@pytest.mark.parametrize(("reward", "column"), [("goodput", "good_turns"), ("throughput", "turns")])
def test_rewards_sum_to_the_turns_less_the_charge_for_every_wait(reward, column):
    env = crowded_env(reward=reward)
    steps, progress = play(env, lambda *_: RESERVE), env.engine.waiting.progress
    sent = progress[progress["sent"] < 1500]
    late = (sent["first_token"].clip(max=1500) - sent["sent"] - 5).clip(0)
    assert np.any(sent["first_token"] == np.inf)  # Those that never start are charged too.
    expected = service(SERVING[RESERVE])
    assert expected["turns"] > expected["good_turns"] == steps[-1][2]["good_turns"]
    assert sum(step[1] for step in steps) == pytest.approx(expected[column] - late.sum() / 300)


def test_starving_some_users_brings_more_good_turns_and_less_reward():
    load, ends = Load(users=32, seconds=2400), []
    for max_hold in (300, 900, 1e6):
        steps = play(
            crowded_env(load=load, reward="goodput", max_hold=max_hold), lambda *_: RESERVE
        )
        ends.append(steps[-1][2] | {"return": sum(step[1] for step in steps)})
    assert ends[0]["overtakes"] == 0
    for end in ends[1:]:
        assert end["good_turns"] > ends[0]["good_turns"] and end["return"] < ends[0]["return"]


def test_a_wait_is_charged_while_it_lasts():
    env = crowded_env(reward="goodput", wait_charge=1.0, slo=Slo(ttft=2))
    assert all(reward < -30 for _, reward, _ in play(env, lambda *_: RESERVE)[-10:])


def test_the_load_is_observed_in_batched_timing_alone_and_without_content():
    paced, batched = (PolicySwitchEnv(TRACE, "paper", timing=name) for name in ("paced", "batched"))
    assert batched.feature_names == paced.feature_names + LOAD_FEATURES
    with pytest.raises(WakmanError, match="needs timing=batched"):
        PolicySwitchEnv(TRACE, reward="goodput")
    trace = TRACE.select(TRACE.arrival < 2000)
    original, other = (
        play(crowded_env(each, load=Load(scale=20)), lambda step, _: step % 7)
        for each in (trace, replace(trace, hashes=renamed(trace).hashes))
    )
    assert original == other
    page = (ROOT / "docs" / "environment.md").read_text()
    assert [name for name in LoadFeatures._fields if f"`{name}`" not in page] == []


def test_the_features_of_the_load_have_the_values_that_the_requests_show():
    env = crowded_env(load=Load(users=24, seconds=600), step_seconds=600)
    seen = dict(zip(env.feature_names, play(env, lambda *_: 0)[0][0], strict=True))
    every, outputs = env.engine.waiting.progress, env.engine.trace.output_tokens
    sent, admitted, first, finished = (every[name] for name in every.dtype.names[:4])
    arrivals, ended = sent[sent < 600, None], (finished < 600) & (outputs > 1)
    running = ((admitted < arrivals) & (arrivals < finished)).sum(1).mean()
    queued = ((sent < arrivals) & (arrivals <= admitted)).sum(1).mean()
    step = (finished[ended] - first[ended]).sum() / (outputs[ended] - 1).sum()
    assert 257 ** seen["running_count.slow.v1"] - 1 == pytest.approx(running, rel=0.05)
    assert 1001 ** seen["queue_length.slow.v1"] - 1 == pytest.approx(queued, rel=0.05)
    assert 0.03 * 100 ** seen["step_time.slow.v1"] == pytest.approx(step, rel=0.02)
    late = np.mean(first[first < 600] - sent[first < 600] > 5)
    assert seen["late_share.slow.v1"] == pytest.approx(late, abs=0.02) and queued > 0.5


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: crowded_env(reward="goodput", guard_seconds=None),
        lambda: PolicySwitchEnv(SHORT, ["arc", "fewest_uses", "return_time"], SHORT_POOL),
    ],
    ids=["serving", "a policy in Python"],
)
def test_a_restored_state_has_the_same_future_whatever_came_between(make_env):
    def act(step, _):
        return step // 2 % len(env.arms)

    env = make_env()
    env.reset(seed=0)
    last = [env.step(act(step, None)) for step in range(9)][-1]
    state = env.save_state()
    expected, next_episode = play(env, act, start=False), env.reset()[1]
    for _ in range(2):
        observation, info = env.restore_state(state)
        assert np.array_equal(observation, last[0]) and info == last[4]
        assert play(env, lambda *_: 0, start=False) != expected
        env.restore_state(state)
        assert play(env, act, start=False) == expected and env.reset()[1] == next_episode
    with pytest.raises(WakmanError, match="only into the environment that saved it"):
        make_env().restore_state(state)


def test_a_snapshot_covers_what_a_users_policy_may_keep():
    @dataclass(slots=True)
    class Slotted:
        count: int

    def count():
        nonlocal calls
        return (calls := calls + 1)

    calls = 0
    parts = [OrderedDict(a=1, b=2), deque([1], 2), {1}, Slotted(1), np.arange(6)[::2]]
    sources = [random.Random(0), np.random.default_rng(0)]
    state, before = Snapshot([parts, sources, count]), repr(parts)
    draws = [source.random() for source in sources]
    parts[0].move_to_end("a"), parts[1].extend([2, 3]), parts[2].clear(), parts[4].fill(9)
    parts[3].count = count() + 1
    state.restore()
    assert count() == 1
    assert repr(parts) == before and [source.random() for source in sources] == draws


def test_reset_takes_a_scenario_and_info_names_it():
    traces = [tangled_trace(0), tangled_trace(1, count=100)]
    env = PolicySwitchEnv(traces, "paper", 768)
    assert {env.reset(seed=seed)[1]["scenario"] for seed in range(8)} == {"trace-0", "trace-1"}
    for wanted in ("trace-1", 1):
        assert env.reset(options={"scenario": wanted})[1]["scenario"] == "trace-1"
        assert len(env.engine.trace) == 100
    for wanted in ("trace-2", 2, -1, True, []):
        with pytest.raises(WakmanError, match="trace-0, trace-1"):
            env.reset(options={"scenario": wanted})

    env = PolicySwitchEnv(Workload(mixes=["100-0-0", "0-0-100"], seconds=60), "paper")
    for options in [None] * 4 + [{"scenario": "0-0-100"}, {"scenario": "100-0-0"}]:
        name = env.reset(seed=None if options else 3, options=options)[1]["scenario"]
        assert np.all(env.engine.trace.turns.previous == -1) == (name == "100-0-0")
        assert name == (options or {"scenario": name})["scenario"] in env.scenarios


def test_the_suite_and_the_training_distribution_are_taken_by_name():
    options = {"arms": "serving", "timing": "batched", "reward": "goodput"}
    env = gymnasium.make("wakman.envs:PolicySwitch-v0", traffic=Workload("serving"), **options)
    assert env.unwrapped.scenarios == [scenario.name for scenario in serving_suite()]
    info = env.reset(seed=0, options={"scenario": "agents-8"})[1]
    assert (info["scenario"], info["cache_tokens"]) == ("agents-8", 2**20)
    env = PolicySwitchEnv(Workload("serving-random"), **options)
    info = env.reset(seed=0)[1]
    assert int(info["scenario"].removeprefix("random-")) >= 2**32
    assert env.reset(options={"scenario": info["scenario"]})[1] == info


def test_the_paired_reward_is_the_lead_on_the_baselines_run():
    env, baseline = Paired(crowded_env(reward="goodput", wait_charge=0)), service(BASELINE)
    place = [arm.name for arm in SERVING].index(BASELINE)
    assert {reward for _, reward, _ in play(env, lambda *_: place)} == {0}
    lead = service("lru")["good_turns"] / baseline["good_turns"] - 1
    steps = list(play(env, lambda *_: 0))
    assert steps[-1][2]["lead_turns"] / steps[-1][2]["baseline_turns"] == pytest.approx(lead)
    weight = math.sqrt(baseline["good_turns"] * len(steps) / 30) / 60
    assert sum(reward for _, reward, _ in steps) == pytest.approx(lead * weight)
    assert lead < -0.1


def test_the_oracle_plays_what_it_found_and_that_beats_every_arm():
    arms = SERVING[2:6]
    searched, oracle = make_engine(), Oracle(arms, 100)
    searched.reset(TRACE, spec_of(POOL, BATCHED, load=CROWD, max_hold="auto"))
    schedule = oracle.search(searched)
    played = service(schedule)
    assert len(set(schedule.choices)) > 1 and played == service_of(searched, CROWD, Slo()).columns
    assert played["good_turns"] > max(service(arm)["good_turns"] for arm in arms)
    with pytest.raises(WakmanError, match="period_seconds"):
        hits(Oracle(PAPER), tangled_trace(0), 768, Timing(seconds_per_token=1e4))
    workload = Workload(mixes=["0-100-0", "0-0-100"], seconds=1800, rate=0.75, block_size=512)
    workload.drift.share, workload.drift.min_seconds, workload.drift.max_seconds = 1, 900, 900
    workload.drift.gradual_share = 0
    trace = generate(workload, 0)
    found, *fixed = (hits(a, trace, 2**18, Timing()).sum() for a in (Oracle(PAPER), *PAPER))
    assert found > max(fixed)


def test_dither_shares_the_steps_and_threshold_follows_its_feature():
    chosen = []
    pair = SERVING[3], SERVING[RESERVE]
    service(Dither(SERVING, pair, 0.25), on_choice=lambda _, arm, __: chosen.append(arm))
    assert chosen[:8] == [*[pair[0]] * 3, pair[1]] * 2

    def note(_, arm, monitor):
        chosen.append((arm == pair[1], bool(monitor.values(["active_size.now.v1"])[0] > -0.1)))

    chosen.clear()
    service(Threshold(SERVING, pair, "active_size.now.v1", -0.1), on_choice=note)
    assert set(chosen) == {(False, False), (True, True)}
    for make, cause in (
        (lambda: Threshold("paper"), "not among the arms"),
        (lambda: Threshold(feature="speed"), "unknown feature"),
        (lambda: Dither(share=2), "from 0 to 1"),
        (lambda: Dither(["lru"]), "two arms"),
    ):
        with pytest.raises(WakmanError, match=cause):
            make()


def test_wakman_replays_its_window_with_a_queue_and_so_finds_admission():
    load, chosen = Load(users=24, seconds=3000, warm_up_seconds=1800), []
    assert make_agent("wakman", SERVING).arms == SERVING
    ours = service("wakman", load, lambda now, arm, _: chosen.append((now, arm.name)))
    assert chosen[0] == (0, "lru") and chosen[1][0] == 900 and "reserve" in chosen[1][1]
    assert ours["good_turns"] > 3 * service("lru", load)["good_turns"]
    light = []
    service(Heuristic(SERVING), Load(users=3, seconds=1000), lambda _, arm, __: light.append(arm))
    assert light == [SERVING[0]] * 2


def test_the_window_forgets_requests_of_whose_end_it_never_hears():
    engine, window = make_engine(), Window()
    engine.reset(TRACE, spec_of(POOL, BATCHED, load=CROWD))
    events = engine.advance(300)
    is_start = events.records["kind"] == ADMIT
    starts, ends = (events.select(np.flatnonzero(kind)) for kind in (is_start, ~is_start))
    for windows_between, is_known in ((1, True), (2, False)):
        window.follow(starts, engine.waits(starts))
        assert not any(window.take(1024) for _ in range(windows_between))
        window.follow(ends, engine.waits(ends))
        assert bool(window.take(1024)) == is_known


@pytest.mark.parametrize("name", ["linucb", "thompson", "ppo"])
def test_a_shipped_learner_acts_alike_in_the_environment_and_cures_the_collapse(name):
    selector, load = make_agent(name, SERVING), Load(users=24, seconds=3600)
    env = crowded_env(load=load, step_seconds=selector.step_seconds, guard_seconds=None)
    assert selector.features == env.feature_names
    turns = play(env, lambda _, observation: selector.act(observation))[-1][2]["turns"]
    assert turns == service(selector, load)["turns"] > 1.5 * service("lru", load)["turns"]
