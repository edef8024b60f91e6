"""The examples of a user's policy, selector, feature and workload, and `wakman check`."""

import subprocess
from pathlib import Path

import pytest
from support import EXAMPLES, RIVALS, WAKMAN, read_csv

from wakman.control.registry import Registry
from wakman.control.settings import parse_settings
from wakman.envs import PolicySwitchEnv
from wakman.errors import WakmanError
from wakman.experiments.evaluation import Bound
from wakman.extensions import load_extensions
from wakman.policies import Policy, register_policy
from wakman.policies.registry import POLICIES
from wakman.scripts.main import main
from wakman.selection import load_selector
from wakman.selection.features import ADDED_FEATURES
from wakman.selection.registry import SELECTORS
from wakman.traffic import Workload

QUICK = ["cache.tokens=2048", "report=false", "workers=1", "arms=paper"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    ADDED_FEATURES.clear()  # Or every later test's environment would observe them.


def test_a_feature_is_checked_observed_trained_on_and_needed_by_its_selector(capsys):
    file = EXAMPLES / "long_prompts.py"
    assert main(["check", str(file)]) == 0
    for pool, share in ((2048, 1), (10**6, 0)):
        env = PolicySwitchEnv(Workload(seconds=60, length_scale=0.05), "paper", pool)
        env.reset(seed=0)
        assert env.step(0)[0][env.feature_names.index("long_share.fast.v1")] == share
    train = ["train", "agent=linucb", "steps=40", "workload=small", f"extensions=[{file}]"]
    assert main([*train, *QUICK, "agent.hold_steps=2", "out=run"]) == 0
    selector = load_selector("run/checkpoint.safetensors")
    assert selector.layers[0].weight[:, selector.features.index("long_share.slow.v1")].any()
    ADDED_FEATURES.clear()
    assert main(["export", "run=run"]) == 2
    assert "no feature 'long_share.fast.v1'" in capsys.readouterr().err


def test_a_selector_and_a_workload_take_parameters_and_run_on_workers():
    files = f"extensions=[{EXAMPLES / 'sticky_leader.py'},{EXAMPLES / 'documents.py'}]"
    traffic = ["workload=documents", "workload.parameters.blocks=20", "workload.seconds=600"]
    compare = ["compare", files, *traffic, "agents=[sticky_leader]", "seeds=[0]", *QUICK]
    assert main([*compare, "workers=2", "out=usual"]) == 0
    assert main([*compare, "parameters.sticky_leader.patience=99", "out=patient"]) == 0
    (usual,), (patient,) = (read_csv(Path(run, "results.csv")) for run in ("usual", "patient"))
    assert (usual["workload"], usual["prompt_tokens"]) == ("documents", str(900 * 321))
    assert int(usual["switches"]) > int(patient["switches"]) == 0


def test_a_server_takes_a_users_selector_and_policy_with_their_parameters():
    given = {
        "extensions": f"{EXAMPLES / 'sticky_leader.py'},{EXAMPLES / 'fewest_uses.py'}",
        "selector": "sticky_leader",
        "arms": "lru,fewest_uses",
        "parameters": '{"sticky_leader": {"patience": 7}, "fewest_uses": {"most_uses": 2}}',
    }
    selector = Registry(parse_settings(given)).selectors["sticky_leader"]
    assert (selector.patience, selector.arms[1].name) == (7, "fewest_uses(most_uses=2)")


@pytest.mark.vllm
def test_the_examples_pass_every_check(capsys):
    names = ("fewest_uses.py", "sticky_leader.py", "documents.py")
    assert main(["check", *(str(EXAMPLES / name) for name in names)]) == 0
    printed = capsys.readouterr().out
    assert printed.count("ok      in the real vLLM") == 2 and "All 10 checks passed." in printed


FAULTS = [
    ("fewest_uses", "queue.pop(block, None)", "pass", "under random switches"),
    ("fewest_uses", "last=False", "last=True", "a long chain"),
    (
        "fewest_uses",
        "uses[table.content[blocks]]",
        "key[table.content[blocks]].__mod__(4)",
        "renaming",
    ),
    ("fewest_uses", "victims[index], _", "victims[index], _, _", "mine.py, line 27: ValueError"),
    ("sticky_leader", "return hits.argmax()", "return 7", "chose arm 7"),
    (
        "sticky_leader",
        "if self.steps_behind < self.patience:",
        "if True:\n            current = __import__('os').urandom(1)[0] % 4",
        "a second run",
    ),
    ("long_prompts", ".sum(), len(prompt_tokens)", ".sum(), 1", "its part and whole"),
    ("documents", "rng.zipf", "np.random.zipf", "the same seed"),
    ("documents", "[:, None] * blocks", "[:, None]", "an equal hash"),
]


@pytest.mark.parametrize(("example", "old", "new", "finding"), FAULTS)
def test_each_check_catches_its_fault(example, old, new, finding, capsys):
    name = f"faulty{FAULTS.index((example, old, new, finding))}"
    source = (EXAMPLES / f"{example}.py").read_text()
    assert old in source
    source = source.replace(old, new).replace('("long_share")', f'("{example}")')
    Path("mine.py").write_text(source.replace(f'("{example}")', f'("{name}")'))
    assert main(["check", "mine.py", "--no-vllm"]) == 2
    assert any(
        "FAILED" in line and finding in line for line in capsys.readouterr().out.splitlines()
    )


def test_a_name_cannot_be_taken_twice(capsys):
    load_extensions([EXAMPLES / "sticky_leader.py"])
    source = (EXAMPLES / "fewest_uses.py").read_text()
    Path("mine.py").write_text(source.replace('"fewest_uses"', '"sticky_leader"'))
    assert main(["check", "mine.py"]) == 2
    assert "already a policy or selector named 'sticky_leader'" in capsys.readouterr().err


@pytest.mark.parametrize(("example", "name"), [("fewest_uses", "lhd"), ("sticky_leader", "tlru")])
def test_an_extension_keeps_a_name_that_a_later_release_has_built_in(example, name, tmp_path):
    def hit_tokens(agent, file):
        words = ["compare", "workload=small", f"agents=[{agent}]", f"extensions=[{file}]", *QUICK]
        subprocess.run([WAKMAN, *words, "seeds=[0]", f"out={agent}"], check=True)
        return read_csv(Path(agent, "results.csv"))[0]["hit_tokens"]

    source = (EXAMPLES / f"{example}.py").read_text()
    Path("mine.py").write_text(source.replace(f'("{example}")', f'("{name}")'))
    assert hit_tokens(name, "mine.py") == hit_tokens(example, EXAMPLES / f"{example}.py")


def test_no_agent_of_the_first_release_can_be_replaced():
    later = (*RIVALS, "dither", "threshold", "tuned", "learned")
    first = [name for name in (*POLICIES, *SELECTORS) if name not in later]
    for name in [*first, *(bound.value for bound in Bound)]:
        with pytest.raises(WakmanError, match="already a policy or selector"):
            register_policy(name)(Policy)


def test_workers_get_a_workload_that_an_earlier_call_loaded():
    load_extensions([EXAMPLES / "documents.py"])
    traffic = ["workload=documents", "workload.parameters.blocks=20", "workload.seconds=60"]
    assert main(["compare", *traffic, "agents=[lru]", *QUICK, "workers=2", "out=run"]) == 0
    assert {row["prompt_tokens"] for row in read_csv(Path("run/results.csv"))} == {str(90 * 321)}


def test_an_edited_extension_is_not_taken_for_the_one_that_was_loaded():
    Path("mine.py").write_text("SHARE = 1")
    load_extensions(["mine.py", "mine.py"])
    Path("mine.py").write_text("SHARE = 2")
    with pytest.raises(WakmanError, match="has changed since it was loaded"):
        load_extensions(["mine.py"])
