"""The selector file: one safetensors file of numbers and JSON, from which no code can run.

docs/formats.md describes it. A checkpoint is a selector file with its learner's tensors added.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from wakman.admission.policies.steered import WEIGHTS
from wakman.admission.registry import Admission
from wakman.errors import WakmanError
from wakman.files import write_atomically
from wakman.policies.registry import Arm, names_admission, parse_arms
from wakman.selection.control import ACTIONS, LearnedControl
from wakman.selection.learned import Layer, LearnedSelector, Normalisation
from wakman.versions import check_written_version

FORMAT = "wakman-selector"
FORMAT_VERSION = 3
"""A file has the lowest version that can hold it: 2 for admission, and 3 for a controller."""

Tensors = dict[str, NDArray[Any]]

_LEARNER = "learner."


def save_selector(
    selector: LearnedSelector, path: str | Path, learner: Mapping[str, NDArray[Any]] | None = None
) -> None:
    """Write a trained selector to a safetensors file, whole or not at all.

    Args:
        selector: The selector, as `load_selector` or `selector_of` returns it.
        path: The file to write or replace. Missing folders are made.
        learner: A learner's own tensors, which make the file a checkpoint of training.

    Raises:
        WakmanError: If the file cannot be written.
    """
    tensors = {_LEARNER + name: tensor for name, tensor in (learner or {}).items()}
    for index, layer in enumerate(selector.layers):
        for part, tensor in layer._asdict().items():
            tensors[f"layers.{index}.{part}"] = tensor.astype(np.float32)
    mean, std, clip = selector.normalisation
    fields: dict[str, Any] = {
        "format_version": 2 if names_admission(selector.arms) else 1,
        "arms": [_written(arm) for arm in selector.arms],
        "features": selector.features,
        "normalisation": {"mean": mean.tolist(), "std": std.tolist(), "clip": clip},
        "activation": selector.activation,
        "step_seconds": selector.step_seconds,
        "shadow_tokens": selector.shadow_tokens,
        "provenance": selector.provenance,
    }
    if isinstance(selector, LearnedControl):
        weights = selector.scorer
        scorer = None if weights is None else dict(zip(WEIGHTS, weights.tolist(), strict=True))
        fields |= {"format_version": 3, "actions": ACTIONS, "scorer": scorer}
    metadata = {"format": FORMAT, **{name: json.dumps(value) for name, value in fields.items()}}
    tensors = {name: np.require(tensor, requirements="C") for name, tensor in tensors.items()}
    write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))


def load_selector(path: str | Path) -> LearnedSelector:
    """Read a selector file or a checkpoint. No code in the file can run.

    Args:
        path: A file that `save_selector`, `wakman export` or `wakman train` wrote.

    Returns:
        The selector, with the arms that it was trained on.

    Raises:
        WakmanError: If the file is missing, damaged or from a newer format, or needs a policy or
            feature that is not registered.
    """
    return load_checkpoint(path)[0]


def load_checkpoint(path: str | Path) -> tuple[LearnedSelector, Tensors]:
    """Return a file's selector, and whatever tensors its learner added."""
    if not Path(path).is_file():
        raise WakmanError(f"there is no selector file at {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(metadata)
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        selector = _build(metadata, tensors)
    except WakmanError as error:
        raise WakmanError(f"cannot use {path}: {error}") from None
    except (SafetensorError, OSError) as error:
        raise WakmanError(f"{path} is cut short, or is no selector file: {error}") from None
    except KeyError as error:
        raise WakmanError(f"{path} is a damaged selector file: it has no {error}") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise WakmanError(f"{path} is a damaged selector file: {error}") from None
    learner = {name: tensor for name, tensor in tensors.items() if name.startswith(_LEARNER)}
    return selector, {name.removeprefix(_LEARNER): tensor for name, tensor in learner.items()}


def _written(arm: Arm) -> dict[str, Any]:
    written: dict[str, Any] = {"policy": arm.policy, "parameters": {**arm.parameters}}
    if admission := arm.admission:
        written["admission"] = {"policy": admission.policy, "parameters": {**admission.parameters}}
    return written


def _read_arm(written: Mapping[str, Any]) -> Arm:
    policy, parameters = written["policy"], dict(written["parameters"])
    if admission := written.get("admission"):
        admission = Admission(admission["policy"], dict(admission["parameters"]))
    return Arm(policy, parameters, admission)


def _check_format(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise WakmanError("it is a safetensors file, but no selector from `wakman export`")
    check_written_version(metadata.get("format_version"), FORMAT_VERSION)


def _control(actions: Any, scorer: Any, **parts: Any) -> LearnedControl:
    if tuple(actions) != ACTIONS:
        raise WakmanError(f"its actions are not those of this wakman, {', '.join(ACTIONS)}")
    if scorer is None:
        return LearnedControl(**parts)
    for name in dict(scorer).keys() - WEIGHTS:
        raise WakmanError(f"this wakman's scorer has no weight {name!r}")
    return LearnedControl(**parts, scorer=np.array([float(scorer[name]) for name in WEIGHTS]))


def _build(metadata: Mapping[str, str], tensors: Tensors) -> LearnedSelector:
    def field(name: str) -> Any:
        return json.loads(metadata[name])

    depth = sum(name.startswith("layers.") and name.endswith(".weight") for name in tensors)
    normalisation = field("normalisation")
    is_control = field("format_version") >= 3
    build = partial(_control, field("actions"), field("scorer")) if is_control else LearnedSelector
    return build(
        arms=parse_arms([_read_arm(arm) for arm in field("arms")]),
        features=tuple(field("features")),
        normalisation=Normalisation(
            np.array(normalisation["mean"], np.float32),
            np.array(normalisation["std"], np.float32),
            float(normalisation["clip"]),
        ),
        layers=tuple(
            Layer(*(tensors[f"layers.{index}.{part}"].astype(np.float32) for part in Layer._fields))
            for index in range(depth)
        ),
        activation=field("activation"),
        step_seconds=float(field("step_seconds")),
        shadow_tokens=int(field("shadow_tokens")),
        provenance=dict(field("provenance")),
    )
