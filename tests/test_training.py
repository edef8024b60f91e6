import json

import numpy as np
import pytest
import safetensors.numpy
from support import SHORT, SHORT_POOL, hit_rate, read_csv

from wakman.agents.bandits import LinUcbSettings, ThompsonSettings
from wakman.agents.ppo import PpoSettings
from wakman.agents.training import Training
from wakman.envs import PolicySwitchEnv
from wakman.scripts.main import main
from wakman.selection import load_selector
from wakman.selection.file import load_checkpoint
from wakman.traffic import Workload, generate

BRIEF = ["workload=small", "cache.tokens=2048", "steps=64"]
SETTINGS = [
    LinUcbSettings(hold_steps=10),
    PpoSettings(envs=4, rollout_steps=256),
    ThompsonSettings(hold_steps=10),
]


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


def test_the_exported_network_takes_the_actions_of_sb3(tmp_path):
    training = Training(SETTINGS[1], short_env, 256, 0, {})
    training.run(tmp_path / "checkpoint")
    assert main(["export", f"run={tmp_path / 'checkpoint'}", f"out={tmp_path / 'file'}"]) == 0
    selector, model = load_selector(tmp_path / "file"), training.learner.model
    observations = np.random.default_rng(0).uniform(-1, 1, (10_000, len(selector.features)))
    observations = observations.astype(np.float32)
    normalised = model.get_vec_normalize_env().normalize_obs(observations)
    expected = model.predict(normalised, deterministic=True)[0].tolist()
    assert [selector.act(observation) for observation in observations] == expected
    assert set(expected) == {0, 1}


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings.name)
def test_a_seed_fixes_the_run_and_a_later_one_takes_up_its_state(settings, tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        Training(settings, short_env, 64, seed, {}).run(tmp_path / name)
    first, again, other = (load_checkpoint(tmp_path / n)[1] for n in ("first", "again", "other"))
    np.testing.assert_equal(first, again)
    assert not all(np.array_equal(first[name], other[name]) for name in first)
    later = Training(settings, short_env, 64, 2, {})
    later.continue_from(tmp_path / "first")
    np.testing.assert_equal(later.learner.state(), first)


def test_an_interrupted_run_leaves_a_checkpoint(tmp_path):
    class Interrupted(PolicySwitchEnv):
        def step(self, action):
            if training.steps_taken == 30:
                raise KeyboardInterrupt
            return super().step(action)

    training = Training(SETTINGS[0], lambda: Interrupted(SHORT), 100, 0, {})
    with pytest.raises(KeyboardInterrupt):
        training.run(tmp_path / "checkpoint")
    assert load_selector(tmp_path / "checkpoint").provenance["steps"] == 30


@pytest.mark.parametrize("agent", ["linucb", "ppo"])
def test_train_continue_export_and_compare(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = ["train", f"agent={agent}", "arms=[arc,lru]", *BRIEF]
    assert main([*train, "out=first"]) == 0
    assert "64/64" in capsys.readouterr().err
    assert main([*train, "init=first", "seed=1", "out=second"]) == 0
    assert json.loads((tmp_path / "second" / "run.json").read_text())["steps"] == 64
    assert main(["export", "run=second", "out=mine.safetensors"]) == 0

    selector, learner_state = load_checkpoint("mine.safetensors")
    assert not learner_state and [arm.name for arm in selector.arms] == ["arc", "lru"]
    assert (selector.provenance["seed"], selector.provenance["continues"]["seed"]) == (1, 0)
    exported = safetensors.numpy.load_file("mine.safetensors")
    trained = safetensors.numpy.load_file("second/checkpoint.safetensors")
    np.testing.assert_equal(exported, {name: trained[name] for name in exported})

    compare = ["compare", *BRIEF[:2], "agents=[mine.safetensors]", "seeds=0", "workers=1"]
    assert main([*compare, "out=compared"]) == 0
    (row,) = read_csv(tmp_path / "compared" / "results.csv")
    assert row["agent"] == "mine.safetensors" and float(row["hit_rate"]) > 0.1

    capsys.readouterr()
    other = "ppo" if agent == "linucb" else "linucb"
    for arguments, cause in (
        (["export", "run=second", "out=mine.safetensors"], "overwrite=true"),
        (["export", "run=first", "out=first/checkpoint.safetensors", "overwrite=1"], "checkpoint"),
        ([*train, "out=first"], "overwrite=true"),
        ([*train, "init=mine.safetensors"], "is an export"),
        ([*train, "init=first", "arms=paper"], "has arms=['arc', 'lru']"),
        ([*train, "init=first", f"agent={other}"], f"has agent={agent}"),
    ):
        assert main(arguments) == 2
        assert cause in capsys.readouterr().err
