import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open
from support import ROOT, SHORT, SHORT_POOL, hits

from wakman.errors import WakmanError
from wakman.policies.registry import parse_arms
from wakman.selection import LearnedSelector, load_selector, save_selector
from wakman.selection.learned import Layer, Normalisation
from wakman.traffic import generate

SAMPLE = ROOT / "tests" / "samples" / "selector-v1.safetensors"


def follow_the_leader():
    """Takes S3FIFO whenever its shadow leads. The stored sample is this selector."""
    return LearnedSelector(
        arms=parse_arms(["lru", {"policy": "s3fifo", "small_share": 0.2}]),
        features=("warmth.v1", "lead[s3fifo(small_share=0.2)].fast.v1"),
        normalisation=Normalisation(np.float32([0.5, 0]), np.float32([1, 0.25]), 5.0),
        layers=(
            Layer(np.float32([[0, 1]]), np.float32([0])),
            Layer(np.float32([[0], [1]]), np.float32([0.01, 0])),
        ),
        activation="relu",
        step_seconds=20.0,
        shadow_tokens=32,
        provenance={"note": "a sample"},
    )


def test_a_file_of_format_1_opens_whole(tmp_path):
    expected, trace = follow_the_leader(), generate(SHORT, 0, "50-50-0")
    save_selector(expected, tmp_path / "new.safetensors")
    for path in (SAMPLE, tmp_path / "new.safetensors"):
        np.testing.assert_equal(vars(load_selector(path)), vars(follow_the_leader()))
        selector = load_selector(path)
        assert [selector.act(np.float32([0, lead])) for lead in (-0.1, 0, 0.1)] == [0, 0, 1]
        assert hits(selector, trace, SHORT_POOL).sum() > hits("lru", trace, SHORT_POOL).sum()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "pt"}, "no selector from"),
        ({"format_version": "4"}, "format version 4.*upgrade"),
        ({"arms": json.dumps([{"policy": "os.system", "parameters": {}}])}, "unknown policy"),
        ({"arms": "7"}, "damaged"),
        ({"features": json.dumps(["warmth.v1", "warmth.v9"])}, "no feature 'warmth.v9'"),
        ({"features": json.dumps(["warmth.v1"])}, "does not suit 1 features"),
        ({"activation": '"eval"'}, "unknown activation"),
        ({"step_seconds": "0"}, "step_seconds must be"),
        ({"normalisation": "{"}, "damaged"),
        ({"normalisation": "{}"}, "has no 'mean'"),
        ({"layers.1.weight": np.zeros((2, 3), np.float32)}, "layer 1 does not take 1 inputs"),
        ({"layers.1.bias": np.float32([np.nan, 0])}, "not finite"),
    ],
)
def test_a_file_that_does_not_hold_together_is_refused(tmp_path, changes, cause):
    with safe_open(SAMPLE, "numpy") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(SAMPLE)
    for name, value in changes.items():
        (metadata if isinstance(value, str) else tensors)[name] = value
    safetensors.numpy.save_file(tensors, tmp_path / "bad", metadata)
    with pytest.raises(WakmanError, match=cause):
        load_selector(tmp_path / "bad")


@pytest.mark.parametrize(
    "content",
    [b"", SAMPLE.read_bytes()[:100], SAMPLE.read_bytes()[:-1], pickle.dumps({"arms": []})],
    ids=["empty", "cut in the header", "cut in the data", "pickle"],
)
def test_a_cut_or_foreign_file_is_refused(tmp_path, content):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(WakmanError, match="cut short, or is no selector file"):
        load_selector(tmp_path / "bad")


def test_what_a_server_needs_imports_no_research_library():
    code = (
        "import sys, wakman.selection.registry, wakman.vllm.pool_hooks;"
        "print({'gymnasium', 'hydra', 'stable_baselines3', 'torch', 'wandb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
