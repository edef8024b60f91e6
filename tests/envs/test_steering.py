"""`ServingControl-v0` and `Admission-v0`, the paired reward, and the function that scores them."""

import gc
import math
import threading
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from controllers import CROWD, always_holding, drawn_controller, giving_nan
from gymnasium.utils.env_checker import check_env
from support import ROOT, renamed

from wakman import api
from wakman.admission.policies import steered
from wakman.engines.sim_engine import SimEngine
from wakman.engines.speed import speed_of
from wakman.envs import AdmissionEnv, Load, Paired, PolicySwitchEnv, ServingControlEnv, Timing
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate
from wakman.policies.registry import parse_arm
from wakman.selection import load_selector, save_selector
from wakman.selection.control import settings_for, the_rule
from wakman.selection.pressure import Pressure
from wakman.traffic import Workload, draw_scenario

IDS = ["wakman.envs:ServingControl-v0", "wakman.envs:Admission-v0"]
ZERO = np.zeros(7, np.float32)


def play(env, act, seed=0):
    (observation, info), steps, is_over = env.reset(seed=seed), [], False
    while not is_over:
        observation, reward, terminated, is_over, info = env.step(act(observation, info))
        assert observation in env.observation_space and not terminated
        steps.append((observation.tolist(), reward, info))
    return steps


def compared(agent, env):
    """Run an agent as a comparison with no guards does, on the environment's episode."""
    _, trace, _, spec = env.unwrapped.episode
    evaluate(agent, engine := SimEngine(), trace, spec.with_replica(guard_seconds=0))
    return engine


def is_same_run(engine, env):
    return engine.waiting.progress.tobytes() == env.unwrapped.engine.waiting.progress.tobytes()


def as_the_rule(observation, info):
    return info.get("rules_action", ZERO)


@pytest.mark.parametrize("name", IDS)
def test_it_passes_the_checkers_and_sb3_learns_in_it(name):
    from stable_baselines3 import PPO
    from stable_baselines3.common import env_checker

    env = gymnasium.make(name, traffic=CROWD)
    check_env(env.unwrapped)
    env_checker.check_env(env)
    model = PPO("MlpPolicy", Paired(env), n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(32)
    if "Admission" in name:
        with pytest.raises(WakmanError, match="cannot export"):
            api.selector_of(model)
        return
    play(env, lambda observation, _: model.predict(observation, deterministic=True)[0])
    assert speed_of(compared(api.selector_of(model), env)) == pytest.approx(
        speed_of(env.unwrapped.engine)
    )


@pytest.mark.parametrize("make", [ServingControlEnv, AdmissionEnv])
def test_the_rules_actions_serve_as_the_rule_and_rewards_sum_to_the_log_of_the_score(make):
    steps = play(env := make(CROWD), as_the_rule)
    engine = compared(the_rule(), env)
    assert is_same_run(engine, env) and engine.stats().held > 20
    assert math.exp(sum(reward for _, reward, _ in steps)) == pytest.approx(speed_of(engine))
    assert steps[-1][2]["speed"] == pytest.approx(speed_of(engine))
    assert max(abs(reward) for _, reward, _ in play(Paired(env), as_the_rule)) < 1e-12


@pytest.mark.parametrize(("name", "limit"), [(IDS[0], 3), (IDS[1], 300)])
def test_a_time_limit_costs_the_rule_no_paired_reward(name, limit):
    steps = play(Paired(gymnasium.make(name, traffic=CROWD, max_episode_steps=limit)), as_the_rule)
    assert len(steps) == limit and steps[-1][2]["lead_speed"] == pytest.approx(0, abs=1e-9)


def test_an_action_of_zero_has_the_defaults_of_reserve_and_each_other_moves_the_run():
    assert settings_for(ZERO, Pressure()) == pytest.approx((30, 0.85, 0.33, 0.01, 0.84, 0.36, 5))
    env, runs = ServingControlEnv(CROWD), set()
    for action in (ZERO, *np.eye(7)):
        play(env, lambda *_, action=action: action)
        runs.add(env.engine.waiting.progress.tobytes())
    assert len(runs) == 8
    fixed, unsteered = (
        compared(parse_arm(f"return_time+{n}"), env) for n in ("reserve", "steered")
    )
    assert fixed.waiting.progress.tobytes() == unsteered.waiting.progress.tobytes()


@pytest.mark.parametrize("make", [ServingControlEnv, AdmissionEnv, PolicySwitchEnv])
def test_the_paired_rewards_sum_to_the_log_of_the_ratio_to_the_rules_score(make):
    arguments = {"arms": "serving", "timing": "batched", "reward": "speed"}
    env = Paired(make(CROWD, **arguments) if make is PolicySwitchEnv else make(CROWD))
    env.action_space.seed(0)
    steps = play(env, lambda *_: env.action_space.sample())
    lead = math.log(speed_of(env.unwrapped.engine) / speed_of(compared(the_rule(), env)))
    assert sum(reward for _, reward, _ in steps) == pytest.approx(lead) != 0
    assert steps[-1][2]["lead_speed"] == pytest.approx(lead)


@pytest.mark.parametrize("seed", range(3))
def test_a_controllers_file_acts_as_its_network_and_its_scorer_did(seed, tmp_path):
    def through_a_file(controller):
        save_selector(controller, tmp_path / "file")
        return load_selector(tmp_path / "file")

    network, env = drawn_controller(seed, scores=False), ServingControlEnv(CROWD)
    play(env, lambda observation, _: network.act(observation), seed)
    assert is_same_run(compared(through_a_file(network), env), env)

    def by_score(observation, info):
        rows, engine = observation[:240].reshape(16, 15), observation[240:]
        holding = engine @ scorer.scorer[15:25] + engine[0]
        scores = np.where(info["action_mask"][:16], rows @ scorer.scorer[:15] + rows[:, 0], -np.inf)
        picks.append(scores.argmax() if scores.max() > holding else 16)
        return picks[-1] if info["action_mask"][picks[-1]] else 0

    scorer, picks = drawn_controller(seed), []
    steps = play(env := AdmissionEnv(CROWD, controller=scorer), by_score, seed)
    assert is_same_run(compared(through_a_file(scorer), env), env)
    assert any(
        pick != info["rules_action"] for pick, (*_, info) in zip(picks[1:], steps, strict=False)
    )


def test_nan_leaves_the_rule_in_charge_and_no_scorer_holds_beyond_the_bound():
    env = ServingControlEnv(CROWD, max_hold=20.0)
    play(env, lambda *_: np.full(7, np.nan))
    with np.errstate(all="ignore"):
        assert np.isnan(giving_nan()._outputs(env.observation())).all()
    assert is_same_run(compared(the_rule(), env), env) and is_same_run(
        compared(giving_nan(), env), env
    )
    (env := ServingControlEnv(CROWD, max_hold=20.0)).reset(seed=0, options={"cache_tokens": 2**20})
    progress = compared(always_holding(), env).waiting.progress
    waits = (progress["admitted"] - progress["sent"].clip(max=1e9))[progress["sent"] < 100]
    assert 19.9 < waits.max() < 40


@pytest.mark.parametrize("make", [ServingControlEnv, AdmissionEnv])
def test_an_observation_has_no_content(make):
    trace = CROWD.draw(0, Timing("batched"), Load()).trace
    own = CROWD._replace(load=Load(seconds=240))
    original, other = (
        [step[:2] for step in play(make(own._replace(traffic=each)), as_the_rule)]
        for each in (trace, replace(trace, hashes=renamed(trace).hashes))
    )
    assert original == other


def test_the_slate_has_the_oldest_and_the_newest_and_a_masked_action_is_the_rules():
    env, is_full = AdmissionEnv(CROWD, max_hold=1e6), False
    for observation, _, info in play(env, lambda _, info: 16 if info["action_mask"][16] else 0):
        rows, mask = np.reshape(observation[:240], (16, 15)), info["action_mask"]
        assert np.array_equal(rows.any(1), mask[:16]) and mask[info["rules_action"]]
        waits = rows[:15, steered.RequestFeatures._fields.index("wait")][mask[:15]]
        assert np.all(np.diff(waits) <= 0)
        is_full |= mask[:15].all()
    assert is_full
    play(env, lambda _, info: info["rules_action"] if info["action_mask"][15] else 15)
    assert is_same_run(compared(the_rule(), env), env)


def test_no_thread_outlives_its_episode_and_an_error_reaches_the_caller(monkeypatch):
    gc.collect()
    before, env = threading.active_count(), AdmissionEnv(CROWD)
    for seed in range(3):
        env.reset(seed=seed)
        env.step(0)
    assert threading.active_count() == before + 1
    del env
    gc.collect()
    assert threading.active_count() == before
    (env := AdmissionEnv(CROWD)).reset(seed=0)
    monkeypatch.setattr(env.controller, "steering_for", lambda pressure: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        play(env, as_the_rule)
    with pytest.raises(WakmanError, match="reset first"):
        env.step(0)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: ServingControlEnv(timing="paced"), "needs timing=batched"),
        (lambda: ServingControlEnv(cache_tokens=4096), "leave out cache_tokens"),
        (lambda: ServingControlEnv(CROWD).step(ZERO), "reset first"),
        (lambda: play(ServingControlEnv(CROWD), lambda *_: 0), "must be 7 numbers"),
        (lambda: play(AdmissionEnv(CROWD), lambda *_: 17), "unknown action"),
        (lambda: AdmissionEnv(controller="learned"), "controller"),
        (lambda: Paired(PolicySwitchEnv()), "one of the rewards speed"),
        (lambda: api.score(lambda _: ZERO, "CartPole-v1"), "ServingControl-v0"),
        (lambda: api.score("auto"), "must be a function"),
        (lambda: api.score(lambda _: ZERO, scenarios=["agents-9"]), "agents-8.*sessions-24"),
        (lambda: api.score(lambda _: ZERO, scenarios=["sessions-8"]), "wakman fetch"),
        (lambda: api.score(lambda _: ZERO, seeds=[]), "one seed"),
        (lambda: api.score(lambda _: 0, "PolicySwitch-v0", reward="goodput"), "leave out reward"),
    ],
)
def test_bad_input_is_named(act, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WakmanError, match=cause):
        act()


def test_a_callable_gets_the_score_that_compare_gives_the_same_policy(tmp_path):
    names, seeds = ["timeouts-agents", "hybrid-agents", "tier-blend"], [0, 3]
    run = api.compare(
        workload="serving", scenarios=names, seeds=seeds, agents=["tuned", "lru"], arms=["lru"],
        guard_seconds=0, workers=1, report=False, out=tmp_path,
    )  # fmt: skip
    tuned = load_selector(ROOT / "wakman" / "selection" / "shipped" / "tuned.safetensors")
    found = {
        "tuned": api.score(lambda _: tuned.act(ZERO[:0]), scenarios=names, seeds=seeds),
        "lru": api.score(
            lambda _: 0, "PolicySwitch-v0", scenarios=names, seeds=seeds, arms=["lru"]
        ),
    }
    for row in run.table("results"):
        speeds = found[row["agent"]].speeds[row["workload"]]
        assert row["speed"] == pytest.approx(speeds[seeds.index(row["seed"])], rel=1e-12)
        assert bool(row["cpu_tokens"]) == (row["workload"] == "tier-blend")
        assert bool(row["timeouts"] or row["refusals"]) == (row["workload"] == "timeouts-agents")
    for row in run.table("scores"):
        assert list(row) == ["agent", "score", "low", "high", "worst"]
        assert list(row.values())[1:] == pytest.approx(found[row["agent"]][:4], abs=1e-6)


def test_a_seed_gives_the_episode_of_a_comparison_on_any_workload(tmp_path):
    workload = Workload("30-30-40", seconds=120, length_scale=0.1)
    run = api.compare(
        workers=1,
        workload=workload,
        seeds=[4],
        agents=["lru"],
        arms=["lru"],
        out=tmp_path,
        report=False,
    )
    steps = play(PolicySwitchEnv(workload, ["lru"]), lambda *_: 0, seed=4)
    assert steps[-1][2]["hit_tokens"] == run.table()[0]["hit_tokens"] > 0


def test_training_draws_every_kind_of_scenario_that_the_suite_has():
    drawn = [draw_scenario(seed) for seed in range(60)]
    streams = [stream for each in drawn for stream in each.traffic.streams]
    assert all(
        any(getattr(each, part) for each in drawn) for part in ("layout", "cpu_tokens", "load")
    )
    assert any(each.are_rollouts for each in streams) and any(each.tenant > 0 for each in streams)


def test_the_manual_defines_each_feature_and_action():
    page = (ROOT / "docs" / "environment.md").read_text()
    kinds = (
        steered.RequestFeatures,
        steered.EngineFeatures,
        steered.PaceFeatures,
        steered.Settings,
    )
    assert [name for kind in kinds for name in kind._fields if f"`{name}`" not in page] == []
