import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
from gymnasium import wrappers
from stable_baselines3 import A2C
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from support import SHORT, SHORT_POOL, hit_rate, read_csv

from wakman.agents.bandits import LinUcbSettings, ThompsonSettings
from wakman.agents.dqn import DqnSettings
from wakman.agents.learner import Stage
from wakman.agents.ppo import PpoSettings
from wakman.agents.sb3 import selector_of
from wakman.agents.training import Training
from wakman.agents.wrappers import check_wrappers
from wakman.envs import PolicySwitchEnv
from wakman.errors import WakmanError
from wakman.scripts.main import main
from wakman.selection import load_selector, save_selector
from wakman.selection.file import load_checkpoint
from wakman.traffic import Workload, generate

BRIEF = ["workload=small", "cache.tokens=2048", "steps=64", "report=false", "workers=1"]
SETTINGS = [
    LinUcbSettings(hold_steps=10),
    PpoSettings(envs=4, rollout_steps=256),
    ThompsonSettings(hold_steps=10),
]
DQN = DqnSettings(envs=4, batch_size=16, target_steps=20)


def short_env():
    return PolicySwitchEnv(SHORT, "paper", cache_tokens=SHORT_POOL, reward="lead")


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings.name)
def test_a_learner_finds_the_arm_that_each_traffic_needs(settings, tmp_path):
    workload = Workload(mixes=["0-100-0", "0-0-100"], seconds=900, rate=0.75, block_size=512)

    def make_env():
        return PolicySwitchEnv(workload, "paper", cache_tokens=262_144, reward="lead")

    Training(settings, make_env, 4096, 0, {}).run(tmp_path / "checkpoint")
    selector = load_selector(tmp_path / "checkpoint")
    traces = [generate(workload, seed, mix) for mix in workload.mixes for seed in range(4)]
    learned, *fixed = (
        np.mean([hit_rate(agent, trace, 262_144) for trace in traces])
        for agent in (selector, *selector.arms)
    )
    assert learned > max(fixed) + 0.005


def assert_acts_as(selector, model):
    observations = np.random.default_rng(0).uniform(-1, 1, (10_000, len(selector.features)))
    observations, scaling = observations.astype(np.float32), model.get_vec_normalize_env()
    seen = scaling.normalize_obs(observations) if scaling else observations
    expected = model.predict(seen, deterministic=True)[0].tolist()
    assert [selector.act(observation) for observation in observations] == expected
    assert set(expected) == {0, 1}


@pytest.mark.parametrize("settings", [SETTINGS[1], DQN], ids=lambda settings: settings.name)
def test_the_exported_network_takes_the_actions_of_sb3(settings, tmp_path):
    training = Training(settings, short_env, 256, 0, {})
    training.run(tmp_path / "checkpoint")
    assert main(["export", f"run={tmp_path / 'checkpoint'}", f"out={tmp_path / 'file'}"]) == 0
    assert_acts_as(load_selector(tmp_path / "file"), training.learner.model)


def test_ppo_starts_out_favouring_the_one_arm_that_learns():
    env = PolicySwitchEnv(SHORT, "all", SHORT_POOL)
    model = PpoSettings(head_start=3).build([env], Stage(0, 64, 64, 0)).model
    assert model.policy.action_net.bias.tolist() == [0, 0, 0, 0, 3]


def test_a_model_that_sb3_alone_trained_is_exported_or_refused_by_name(tmp_path):
    import torch

    model = A2C("MlpPolicy", short_env(), seed=0).learn(20)
    save_selector(selector_of(model), tmp_path / "file")
    assert_acts_as(load_selector(tmp_path / "file"), model)
    with pytest.raises(WakmanError, match="Tanh or ReLU"):
        selector_of(A2C("MlpPolicy", short_env(), policy_kwargs={"activation_fn": torch.nn.ELU}))


class Shifted(gymnasium.Wrapper):
    def step(self, action):
        return super().step(1 - action)


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (wrappers.NormalizeObservation, "changes its observations"),
        (lambda env: wrappers.FrameStackObservation(env, 2), "changes its observations"),
        (lambda env: wrappers.TransformAction(env, lambda a: 1 - a, None), "its actions"),
        (lambda env: wrappers.MaxAndSkipObservation(env, 2), "its actions"),
        (Shifted, "its actions"),
        (lambda env: VecFrameStack(DummyVecEnv([lambda: env]), 1), "VecFrameStack"),
    ],
)
def test_a_model_whose_wrappers_change_its_policy_is_not_exported(wrap, cause):
    with pytest.raises(WakmanError, match=cause):
        selector_of(A2C("MlpPolicy", wrap(short_env())))


def test_wrappers_in_another_process_must_be_known_to_be_harmless():
    def check(wrap):
        with closing(
            SubprocVecEnv([lambda: wrap(gymnasium.make("PolicySwitch-v0"))], "fork")
        ) as env:
            check_wrappers(env)

    check(wrappers.FlattenObservation)
    with pytest.raises(WakmanError, match="Shifted may change"):
        check(Shifted)


def test_other_wrappers_pass_and_their_episode_goes_on_as_it_would_have(tmp_path):
    monitored = Monitor(short_env(), str(tmp_path), allow_early_resets=False)
    env = wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(monitored), stats_key="ours")
    model = A2C("MlpPolicy", wrappers.FlattenObservation(env), seed=0).learn(5)
    before = env.unwrapped.observation(), env.episode_returns
    assert_acts_as(selector_of(model), model)
    np.testing.assert_equal((env.unwrapped.observation(), env.episode_returns), before)
    assert len((tmp_path / "monitor.csv").read_text().splitlines()) == 2


def test_a_short_run_has_a_curve_with_evenly_spaced_points(tmp_path):
    training = Training(PpoSettings(envs=4, rollout_steps=64), short_env, 512, 0, {})
    training.run(tmp_path / "checkpoint")
    steps, leads = zip(*load_selector(tmp_path / "checkpoint").provenance["curve"], strict=True)
    assert steps == tuple(range(64, 513, 64)) and len(set(leads)) > 4
    assert [update.steps // 64 for update in training.updates] == list(range(1, 9))
    assert training.updates[0].entropy == pytest.approx(np.log(2), abs=0.01)


def test_training_for_serving_never_draws_from_the_suite(tmp_path, monkeypatch):
    seen, reset = [], PolicySwitchEnv.reset

    def noting(env, **given):
        seen.append((outcome := reset(env, **given))[1]["scenario"])
        return outcome

    monkeypatch.setattr(PolicySwitchEnv, "reset", noting)
    words = ["agent=linucb", "workload=serving", "steps=12", "judge_seeds=[]", f"out={tmp_path}"]
    assert main(["train", *words]) == 0
    assert seen and all(name.startswith("random-") for name in seen)
    selector = load_selector(tmp_path / "checkpoint.safetensors")
    assert selector.provenance["reward"] == "speed" and selector.reads_load


@pytest.mark.parametrize("settings", [*SETTINGS, DQN], ids=lambda settings: settings.name)
def test_a_seed_fixes_the_run_even_if_it_is_interrupted(settings, tmp_path):
    class Interrupted(PolicySwitchEnv):
        def step(self, action):
            if stopped.steps_taken == 110:
                raise KeyboardInterrupt
            return super().step(action)

    def training(seed, make_env=short_env):
        return Training(settings, make_env, 128, seed, {}, checkpoint_steps=96)

    for name, seed in (("straight", 0), ("other", 1)):
        training(seed).run(tmp_path / name)
    stopped = training(0, lambda: Interrupted(SHORT, "paper", SHORT_POOL, reward="lead"))
    with pytest.raises(KeyboardInterrupt):
        stopped.run(tmp_path / "resumed")
    assert load_selector(tmp_path / "resumed").provenance["steps"] == 96
    resumed = training(0)
    resumed.resume(tmp_path / "resumed")
    resumed.run(tmp_path / "resumed")

    straight, again, other = (
        load_checkpoint(tmp_path / n)[1] for n in ("straight", "resumed", "other")
    )
    np.testing.assert_equal(straight, again)
    assert not all(np.array_equal(straight[name], other[name]) for name in straight)
    later = training(2)
    later.continue_from(tmp_path / "straight")
    for name, tensor in later.learner.state().items():
        assert name.startswith("experience.") or np.array_equal(tensor, straight[name])


def test_all_of_a_long_trace_is_trained_on_and_dqn_keeps_its_target_moving(tmp_path):
    trace = generate(Workload(seconds=9000, rate=0.1, length_scale=0.02), 0, "30-30-40")
    seen = set()

    class Noting(PolicySwitchEnv):
        def step(self, action):
            seen.update(self.engine.trace.hashes.tolist())
            return super().step(action)

    settings = DqnSettings(envs=1, batch_size=16, target_steps=50)
    training = Training(settings, lambda: Noting(trace, "paper", 2048), 400, 0, {}, 40)
    name = "policy.q_net_target.q_net.0.weight"
    before = training.learner.state()[name]
    training.run(tmp_path / "checkpoint")
    assert len(training.episodes) >= 8 and len(seen) > 0.5 * len(set(trace.hashes.tolist()))
    assert not np.array_equal(before, training.learner.state()[name])


@pytest.mark.parametrize("agent", ["linucb", "ppo", "dqn"])
def test_train_continue_export_and_compare(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = ["train", f"agent={agent}", "arms=[arc,lru]", *BRIEF]
    assert main([*train, "out=first"]) == 0
    assert "64/64" in capsys.readouterr().err
    judged = {row["agent"] for row in read_csv(tmp_path / "first" / "results.csv")}
    assert judged == {agent, "auto", "arc", "lru"}
    assert main([*train, "init=first", "seed=1", "out=second"]) == 0
    assert json.loads((tmp_path / "second" / "run.json").read_text())["steps"] == 64
    assert main(["export", "run=second", "out=mine.safetensors"]) == 0

    selector, learner_state = load_checkpoint("mine.safetensors")
    assert not learner_state and [arm.name for arm in selector.arms] == ["arc", "lru"]
    assert (selector.provenance["seed"], selector.provenance["continues"]["seed"]) == (1, 0)
    exported = safetensors.numpy.load_file("mine.safetensors")
    trained = safetensors.numpy.load_file("second/checkpoint.safetensors")
    np.testing.assert_equal(exported, {name: trained[name] for name in exported})

    compare = ["compare", *BRIEF[:2], "agents=[mine.safetensors]", "seeds=0", *BRIEF[3:]]
    assert main([*compare, "out=compared"]) == 0
    (row,) = read_csv(tmp_path / "compared" / "results.csv")
    assert row["agent"] == "mine.safetensors" and float(row["hit_rate"]) > 0.1

    capsys.readouterr()
    other = "ppo" if agent == "linucb" else "linucb"
    for arguments, cause in (
        (["export", "run=second", "out=mine.safetensors"], "overwrite=true"),
        (["export", "run=first", "out=first/checkpoint.safetensors", "overwrite=1"], "checkpoint"),
        ([*train, "out=first"], "overwrite=true"),
        ([*train, "init=mine.safetensors", f"agent={other}"], f"has agent={agent}"),
        ([*train, "init=first", "arms=paper"], "has arms=['arc', 'lru']"),
        ([*train, "init=first", f"agent={other}"], f"has agent={agent}"),
    ):
        assert main(arguments) == 2
        assert cause in capsys.readouterr().err
