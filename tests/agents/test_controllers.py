"""Training controllers: by evolution and by PPO, from nothing and from another selector."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from controllers import CROWD, drawn_controller
from safetensors import safe_open
from safetensors.numpy import save_file
from support import ROOT, invocation_of

from wakman import api
from wakman.agents import evolution
from wakman.envs import Load, Timing
from wakman.envs.episodes import Episodes
from wakman.errors import WakmanError
from wakman.scripts.main import main
from wakman.selection import load_selector, save_selector
from wakman.selection.registry import SHIPPED

QUICK = ["agent.population=4", "agent.episodes=1", "judge_seeds=[]"]


@pytest.fixture(autouse=True)
def on_a_small_crowd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("wakman.envs.episodes", "wakman.traffic.serving"):
        monkeypatch.setattr(f"{module}.draw_scenario", lambda n: CROWD._replace(name=f"random-{n}"))


def numbers_in(path):
    selector = load_selector(Path(path) / "checkpoint.safetensors" if Path(path).is_dir() else path)
    arrays = [array for layer in selector.layers for array in layer]
    scorer = getattr(selector, "scorer", None)
    return np.concatenate([*map(np.ravel, arrays), [] if scorer is None else scorer])


@pytest.mark.parametrize(("agent", "size"), [("tuned", 7), ("cma", 49), ("scorer", 40)])
def test_a_resumed_run_on_two_workers_ends_as_an_unbroken_one(agent, size, monkeypatch):
    words = ["train", f"agent={agent}", "steps=16", *QUICK]
    assert main([*words, "workers=1", "out=whole"]) == 0
    runs, real = [], evolution.log_speed_under

    def stopping(*arguments):
        runs.append(None)
        if len(runs) == 10:
            raise WakmanError("stopped")
        return real(*arguments)

    monkeypatch.setattr(evolution, "log_speed_under", stopping)
    assert main([*words, "workers=1", "out=broken"]) == 2
    assert main([*words, "workers=2", "out=broken"]) == 0
    assert len(runs) == 10 + 8
    assert np.count_nonzero(numbers_in("whole")) == size
    assert np.array_equal(numbers_in("whole"), numbers_in("broken"))
    assert Path("whole/episodes.csv").read_text() == Path("broken/episodes.csv").read_text()


def test_a_run_whose_time_was_up_trains_no_more_when_it_resumes():
    words = ["train", "agent=tuned", "steps=16", "agent.minutes=1e-9", *QUICK, "out=run"]
    for _ in range(2):
        assert main(words) == 0
        record = json.loads((path := Path("run/run.json")).read_text())
        assert record["steps"] == 4
        path.write_text(json.dumps(record | {"finished": False}))


def test_evolution_climbs_the_score_on_episodes_of_its_own(monkeypatch):
    target, seeds = np.linspace(-0.5, 0.5, 7), set()

    def hill(controller, episode):
        seeds.add(episode.spec.seed)
        return -np.sum((controller.layers[-1].bias - target) ** 2)

    monkeypatch.setattr(evolution, "log_speed_under", hill)
    monkeypatch.setattr("wakman.agents.held_out_curve._MOST_EPISODES", 0)
    words = ["agent=tuned", "steps=640", "agent.episodes=1", "judge_seeds=[]", "workers=1"]
    assert main(["train", *words, "out=run"]) == 0
    assert numbers_in("run") == pytest.approx(target, abs=0.05)
    assert len(seeds) == 40 and min(seeds) >= 2**32


def test_the_held_out_curve_is_the_lead_on_the_rule_and_reaches_the_report(monkeypatch):
    monkeypatch.setattr("wakman.agents.held_out_curve._RUNS_AN_EPISODE", 8)
    settings = {"agent": "scorer", "agent.population": 4, "agent.episodes": 1, "steps": 8}
    run = api.train(**settings, judge_seeds=[20_000], scenarios=["random-1"], workers=1, out="run")
    points = [(row["steps"], row["held_out"]) for row in run.table("curves")]
    rule = api.score(
        lambda _: np.zeros(7), workload="serving-random", scenarios=["1"], seeds=[20_000]
    )
    (speed,) = (row["speed"] for row in run.table() if row["agent"] == "scorer")
    assert [steps for steps, _ in points] == [4, 8]
    assert points[-1][1] == pytest.approx(100 * (speed / rule.score - 1), abs=0.001)
    assert "held out" in Path("run/figures/curves.svg").read_text()


def test_a_users_trace_goes_on_from_learned_and_is_judged_on_other_conversations(
    monkeypatch, capsys
):
    trace, seen, draw = CROWD.draw(0, Timing("batched"), Load()).trace, set(), Episodes.draw

    def noting(self, *arguments):
        episode = draw(self, *arguments)
        seen.update(episode.trace.prompt_tokens[episode.trace.turns.previous == -1].tolist())
        return episode

    monkeypatch.setattr(Episodes, "draw", noting)
    firsts = trace.turns.previous == -1
    settings = {"agent.population": 4, "agent.episodes": 1, "agent.minutes": 1e-9, "workers": 1}
    run = api.train(
        trace=replace(trace, leaves_at=None), init="learned", cache={"tokens": 16_384},
        judge_seeds=[0, 1], report=False, out="run", **settings,
    )  # fmt: skip
    assert run.record["steps"] == 4 and run.record["learner"] == "scorer"
    assert {row["agent"] for row in run.table("scores")} == {"scorer", "init", "auto", "lru"}
    assert seen and seen < set(trace.prompt_tokens[firsts].tolist())
    printed = capsys.readouterr().out
    assert "By score on traffic that it did not train on" in printed and "Keep auto" in printed
    assert "wakman export" not in printed
    moved = numbers_in("run") - numbers_in(SHIPPED / "learned.safetensors")
    assert 0 < np.abs(moved).max() < 0.6


def test_ppo_steers_and_goes_on_from_an_export():
    quick = ["steps=16", "agent.envs=2", "agent.hidden_sizes=[8]", "judge_seeds=[]"]
    assert main(["train", "agent=ppo", "env=ServingControl-v0", *quick, "out=first"]) == 0
    exported = api.export("first")
    assert (
        main(
            ["train", f"init={exported}", "agent.learning_rate=1e-9", "seed=1", *quick, "out=next"]
        )
        == 0
    )
    assert len(load_selector(exported).features) == 42
    assert numbers_in("next") == pytest.approx(numbers_in(exported), abs=1e-6)


def test_ppo_goes_on_from_a_shipped_selector():
    words = ["init=ppo-paper", "arms=paper", "workload=small", "steps=4", "agent.envs=1"]
    assert main(["train", *words, "agent.learning_rate=1e-9", "judge_seeds=[]", "out=run"]) == 0
    assert numbers_in("run") == pytest.approx(
        numbers_in(SHIPPED / "ppo-paper.safetensors"), abs=1e-6
    )


def test_a_controller_implies_its_learner_its_timing_and_its_traffic():
    Path("mine.yaml").write_text("defaults: [scorer]")
    for words in (["init=learned"], ["agent=scorer"], ["agent=mine.yaml"]):
        settings = invocation_of("train", words).settings
        assert (settings.agent.name, settings.steps, settings.timing.name) == (
            "scorer",
            4096,
            "batched",
        )
        assert settings.workload.is_drawn and "return_time+least_work" in settings.arms


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["agent=linucb", "env=ServingControl-v0"], "linucb learns in PolicySwitch-v0"),
        (["env=Admission-v0"], "ppo learns in PolicySwitch-v0 or ServingControl-v0"),
        (["env=Pong"], "unknown env"),
        (["agent=cma", "reward=goodput"], "reward=speed alone"),
        (["agent=cma", "engine=vllm"], "needs engine=sim"),
        (["agent=cma", "agent.population=5"], "must be even"),
        (["agent=cma", "init=ppo-serving"], "switches policies"),
        (["init=learned", "step_seconds=10"], "has step_seconds=60"),
        (["init=learnt"], "learned"),
        (["init=learned", "agent=ppo"], "agent=scorer"),
        (["agent=linucb", "init=linucb-all"], "lacks a bandit's evidence"),
    ],
)
def test_bad_settings_are_named(words, cause, capsys):
    assert main(["train", *words, "out=run"]) == 2
    assert cause in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("scorer", lambda weights: weights | {"hold.reuse.v1": float("nan")}, "weights, of"),
        ("scorer", lambda weights: weights | {"hold.reuse.v1": 1e300}, "weights, of"),
        ("scorer", lambda weights: weights | {"hold.reuse.v1": "much"}, "damaged"),
        ("scorer", lambda weights: weights | {"hold.mood.v1": 1}, "no weight 'hold.mood.v1'"),
        ("scorer", lambda weights: dict(list(weights.items())[1:]), "it has no 'request"),
        ("scorer", lambda weights: 3, "damaged"),
        ("actions", lambda names: names[::-1], "its actions are not"),
        ("arms", lambda arms: [{"policy": "lru", "parameters": {}}], "only arm"),
        ("features", lambda names: ["hit_rate.fast.v1", *names[1:]], "features of the load"),
        ("format_version", lambda version: 4, "4"),
    ],
)
def test_a_damaged_controller_is_refused(key, change, cause):
    save_selector(drawn_controller(), "file")
    with safe_open("file", "numpy") as file:
        metadata, tensors = (
            file.metadata(),
            {name: file.get_tensor(name) for name in list(file.keys())},
        )
    save_file(tensors, "file", metadata | {key: json.dumps(change(json.loads(metadata[key])))})
    with pytest.raises(WakmanError, match=cause):
        load_selector("file")


def test_the_sample_of_version_3_acts_as_it_did():
    stored, made = load_selector(ROOT / "tests/samples/selector-v3.safetensors"), drawn_controller()
    observation = np.linspace(-1, 1, 42, dtype=np.float32)
    assert stored.act(observation) == pytest.approx(made.act(observation))
    assert np.array_equal(stored.scorer, made.scorer)
