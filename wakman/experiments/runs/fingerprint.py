"""Digests a run's settings and input files, so that the same command can resume it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from wakman.files import expand_home
from wakman.traffic.costs import costs_file
from wakman.traffic.generating.coding_settings import Coding

NEUTRAL_KEYS = ("out", "overwrite", "workers", "wandb", "report", "hydra", "hydra/launcher")
"""These keys change no result."""

ADDED_KEYS: dict[str, Any] = {
    **{f"cache.{key}": None for key in ("gib", "gib_per_gpu", "blocks", "dtype", "groups")},
    **{f"cache.{kind}_parallel_size": None for kind in ("tensor", "pipeline")},
    **{f"cache.cpu_{key}": None for key in ("tokens", "gib", "policy")},
    "fleet.replicas": 1,
    "fleet.router": "cache_aware",
    **dict.fromkeys(("model", "gpu", "max_model_len", "pause")),
    "guard_seconds": None,
    "timing.costs": "reference",
    "timing.max_num_seqs": 256,
    "timing.max_num_batched_tokens": 8192,
    "load.users": None,
    "load.scale": 1.0,
    "load.seconds": None,
    "load.warm_up_seconds": 0.0,
    "load.timeout": None,
    "load.retries": 2,
    "max_hold": 300.0,
    "reward": None,
    "skip_bad_rows": None,
    "slo.ttft": 5.0,
    "subagent_clock": None,
    "workload.coding": asdict(Coding()),
    "workload.suite": None,
}
"""These keys are newer than the first release. Each is left out while it has the value here, so
that a run from before the key can still be resumed. An inner key is written as `cache.key`."""

_INPUT_KEYS = ("trace", "init", "agents", "extensions")


def fingerprint(values: Mapping[str, Any]) -> str:
    """Return a digest that is equal for equal settings and equal bytes in the files they name."""
    settings = {key: value for key, value in values.items() if key not in NEUTRAL_KEYS}
    text = json.dumps(_without_added_defaults(settings), sort_keys=True, default=str)
    digest = hashlib.sha256(text.encode())
    for path in _input_files(values):
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:  # Whatever reads it will say why it cannot.
            continue
    return digest.hexdigest()[:32]


def _without_added_defaults(values: Mapping[str, Any], outer: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        key = f"{outer}{name}"
        if key in ADDED_KEYS and value == ADDED_KEYS[key]:
            continue
        if isinstance(value, Mapping) and value:
            value = _without_added_defaults(value, f"{key}.")
            if not value:  # The whole group is new.
                continue
        kept[name] = value
    return kept


def _input_files(values: Mapping[str, Any]) -> Iterator[Path]:
    costs = values.get("timing", {}).get("costs")
    if isinstance(costs, str) and costs != "reference":
        yield costs_file(costs)
    arms, parameters = values.get("arms"), values.get("parameters") or {}
    for given in (*parameters.values(), *(arms if isinstance(arms, list) else ())):
        if isinstance(given, Mapping) and given.get("predictor"):
            yield Path(expand_home(str(given["predictor"])))
    for key in _INPUT_KEYS:
        names = values.get(key) or []
        for path in map(Path, [names] if isinstance(names, str) else names):
            pattern = {"trace": "**/*", "init": "checkpoint.*"}.get(key)
            inner = sorted(path.glob(pattern)) if pattern and path.is_dir() else []
            yield from (file for file in [path, *inner] if file.is_file())
