import copy
import subprocess
import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from support import (
    PACED,
    ROOT,
    SERIAL,
    SHORT,
    SHORT_POOL,
    hit_rate,
    renamed,
    tangled_trace,
    trace_of,
)

from wakman.envs import PolicySwitchEnv
from wakman.errors import WakmanError
from wakman.selection.features import TrafficFeatures
from wakman.traffic import Workload, generate

ENV_ID = "wakman.envs:PolicySwitch-v0"
TRACE = generate(SHORT, 0, "30-30-40")


def episode(env, act=lambda step: step // 3 % 2, seed=0):
    observations, rewards, truncated = [env.reset(seed=seed)[0]], [], False
    while not truncated:
        observation, reward, terminated, truncated, info = env.step(act(len(rewards)))
        assert not terminated and observation in env.observation_space
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), np.array(rewards), info


def last_features(traffic, **options):
    env = PolicySwitchEnv(traffic, **options)
    return dict(zip(env.feature_names, episode(env, lambda step: 0)[0][-1].tolist(), strict=True))


@pytest.mark.filterwarnings("error")
def test_gymnasium_and_sb3_accept_the_environment():
    check_env(gymnasium.make(ENV_ID).unwrapped)
    sb3_check_env(gymnasium.make(ENV_ID))


def test_it_is_made_by_name_with_no_import_of_torch_or_vllm():
    code = (
        f"import sys, gymnasium; gymnasium.make({ENV_ID!r}); import wakman.verbs.compare;"
        "print({'torch', 'vllm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("arm", [0, 1])
def test_the_rewards_sum_to_the_hit_rate_of_the_arm(arm):
    env = PolicySwitchEnv(TRACE, cache_tokens=SHORT_POOL)
    _, rewards, info = episode(env, lambda step: arm)
    expected = hit_rate(env.arms[arm], TRACE, SHORT_POOL)
    assert rewards.sum() == pytest.approx(expected) == info["hit_rate"]
    assert (len(rewards), info["switches"]) == (20, 0)


@pytest.mark.parametrize("name", ["lead", "lead_on_best"])
def test_a_lead_differs_from_the_plain_reward_by_what_no_action_changes(name):
    def baseline(act):
        plain, lead = (
            episode(PolicySwitchEnv(TRACE, cache_tokens=SHORT_POOL, reward=reward), act)[1]
            for reward in ("hit_rate", name)
        )
        return plain - lead

    assert baseline(lambda step: 0).sum() > 0.1
    assert baseline(lambda step: 0) == pytest.approx(baseline(lambda step: step % 2))


def test_it_draws_the_episode_so_far():
    env = gymnasium.make(ENV_ID, traffic=SHORT, cache_tokens=SHORT_POOL, render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    for action in (0, 3, 3):
        env.step(action)
    later = env.render()
    assert first.shape == later.shape == (760, 640, 3) and later.dtype == np.uint8
    assert np.mean(first != later) > 0.05


@pytest.mark.parametrize("timing", [SERIAL, PACED], ids=lambda timing: timing.name)
def test_renaming_the_hashes_changes_no_observation(timing):
    original, other = (
        episode(PolicySwitchEnv(trace, "classic", SHORT_POOL, timing), lambda step: step // 2 % 4)
        for trace in (TRACE, renamed(TRACE))
    )
    assert np.array_equal(original[0], other[0]) and np.array_equal(original[1], other[1])
    # All vary but LRU's lead over itself, and the pressure where requests never overlap.
    assert np.count_nonzero(original[0].std(0) == 0) == (4 if timing.serial else 2)


def test_no_observation_depends_on_the_future():
    outputs = TRACE.output_tokens.copy()
    unfinished = TRACE.arrival + 0.2 + 0.02 * outputs > 300
    outputs[unfinished] += 500
    other = TRACE.with_outputs(outputs).select(TRACE.arrival < 330)
    first, second = (
        episode(PolicySwitchEnv(trace, cache_tokens=SHORT_POOL))[0] for trace in (TRACE, other)
    )
    assert np.any(unfinished & (TRACE.arrival < 300))
    assert np.array_equal(first[:11], second[:11]) and not np.array_equal(first[11], second[11])


def test_a_seed_fixes_the_episode_and_its_pool():
    env = PolicySwitchEnv(SHORT, cache_tokens=(10_000, 90_000))
    first, again, other = (episode(env, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first[0], again[0]) and first[2] == again[2]
    assert first[2]["prompt_tokens"] != other[2]["prompt_tokens"]
    assert 10_000 < first[2]["cache_tokens"] != other[2]["cache_tokens"] < 90_000


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vectorised_environments_equal_single_ones(mode):
    options = {"traffic": SHORT, "cache_tokens": SHORT_POOL}
    expected = [episode(PolicySwitchEnv(**options), lambda step: 1, seed)[0][5] for seed in (4, 5)]
    envs = gymnasium.make_vec(ENV_ID, 2, mode, **options)
    envs.reset(seed=4)
    observations = [envs.step(np.ones(2, int))[0] for _ in range(5)]
    envs.close()
    assert np.array_equal(observations[-1], expected)


def test_the_features_tell_the_kinds_of_traffic_apart():
    single, chat, agents = (
        last_features(generate(Workload(seconds=900, block_size=128), 0, mix))
        for mix in ("100-0-0", "0-100-0", "0-0-100")
    )
    assert single["shared_share.fast.v1"] > 0.7 and single["continuing_share.fast.v1"] < 0.1
    assert chat["continuing_share.fast.v1"] > 0.6 and chat["shared_share.fast.v1"] < 0.1
    assert 30 * 100 ** chat["reuse_time.fast.v1"] == pytest.approx(60, rel=0.15)
    assert 30 * 100 ** agents["reuse_time.fast.v1"] < 15
    assert chat["lead[s3fifo_drain].slow.v1"] > 0 > agents["lead[s3fifo_drain].slow.v1"]


def test_the_features_carry_over_to_another_block_size():
    fine, coarse = (
        last_features(generate(Workload(seconds=900, block_size=size), 0, "30-30-40"))
        for size in (16, 128)
    )
    assert fine == pytest.approx(coarse, abs=0.02)


@pytest.mark.parametrize(
    "trace",
    [tangled_trace(0, gap=0), trace_of("a"), trace_of("ab", "ab", gap=20_000)],
    ids=["equal times", "one request", "long lull"],
)
def test_odd_traffic_keeps_every_feature_in_bounds(trace):
    observations, _, info = episode(PolicySwitchEnv(trace, cache_tokens=768, step_seconds=600))
    assert np.all(np.abs(observations) <= 1)
    assert info["prompt_tokens"] == trace.prompt_tokens.sum()


def test_requests_too_large_are_reported():
    env = PolicySwitchEnv(replace(SHORT, seconds=60), cache_tokens=400)
    info = episode(env)[2]
    lengths = env.engine.trace.prompt_tokens + env.engine.trace.output_tokens
    assert info["rejected"] == np.count_nonzero(lengths > 400) > 0


@pytest.mark.parametrize("action", [2, -1, 0.5, "lru"])
def test_an_action_that_is_no_arm_is_refused(action):
    env = PolicySwitchEnv(TRACE, "paper")
    env.reset()
    with pytest.raises(WakmanError, match="choose from: 0, 1"):
        env.step(action)


def test_every_feature_is_documented():
    page = (ROOT / "docs" / "environment.md").read_text()
    assert [name for name in TrafficFeatures._fields if f"`{name}`" not in page] == []


def test_after_a_step_that_was_cut_short_it_asks_for_a_reset(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    env = PolicySwitchEnv(tangled_trace(0), ["lru", "arc"], 768)
    env.reset(seed=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("wakman.selection.shadow.Shadows.follow", interrupted)
        env.step(0)
    with pytest.raises(WakmanError, match="reset first"):
        env.step(0)
    env.reset(seed=0)
    assert env.step(0)[1] > 0
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(env)
