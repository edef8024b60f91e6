"""Tells whether a run that an earlier release stored is the same run, and can be added to."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from wakman.errors import WakmanError
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.record import CONFIG, record_in
from wakman.traffic.fleet import SPREAD_TIES

REVISION = 1
"""The number of the rules that make a run, which its record has. The oldest records have none."""

_ONCE_UNHASHED = re.compile(
    r"(fleet|load|slo)(\.\w+)?|model|gpu|max_model_len|guard_seconds|max_hold|reward|skip_bad_rows"
    r"|subagent_clock|workload\.(coding|suite)|timing\.(costs|max_num_seqs|max_num_batched_tokens)"
    r"|cache\.(gib|gib_per_gpu|blocks|dtype|groups|\w+_parallel_size|cpu_(tokens|gib|policy))"
)
"""The keys that version 0.1.0 stored in a config, but left out of the fingerprint while they had
their defaults. No later key belongs here."""


def is_same_run(invocation: Invocation[Any], fingerprint: object, folder: Path) -> bool:
    """Tell whether a stored fingerprint is that of this call's settings and input files.

    A key that the folder's config lacks is newer than the run. It must be at its default, and the
    fingerprint is computed without it.
    """
    if fingerprint == invocation.fingerprint:
        return True
    try:
        stored = set(_keys(yaml.safe_load((folder / CONFIG).read_bytes())))
    except (OSError, yaml.YAMLError):
        stored = set()

    def is_newer(key: str) -> bool:
        return bool(stored) and key not in stored

    return fingerprint in (
        invocation.fingerprint_without(is_newer),
        invocation.fingerprint_without(lambda key: is_newer(key) or _ONCE_UNHASHED.fullmatch(key)),
    )


def _keys(config: Any) -> Iterator[str]:
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from (key, *(f"{key}.{inner}" for inner in _keys(value)))


def check_revision(folder: Path) -> None:
    """Raise if the folder's run would now come out otherwise, so that the two cannot be joined."""
    record = record_in(folder)
    if not record or "revision" in record or not (folder / CONFIG).exists():
        return
    try:
        change = _change(record.get("verb"), yaml.safe_load((folder / CONFIG).read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise WakmanError(f"{folder / CONFIG} is damaged; add overwrite=true") from None
    if change:
        raise WakmanError(
            f"{folder} holds a run that an earlier release began, and {change} has changed since; "
            "choose another out, or add overwrite=true"
        )


def _change(verb: str | None, config: Mapping[str, Any]) -> str:
    fleet, groups = config.get("fleet", {}), config["cache"].get("groups") or ()
    if fleet.get("replicas", 1) > 1 and fleet["router"] == SPREAD_TIES:
        return f"how {SPREAD_TIES} breaks its ties"
    if any(group["kind"] == "state" for group in groups):
        return "how the simulator caches states"
    if config["timing"]["name"] != "batched":
        return ""
    if verb == "train" and config["trace"] and config["hold_out"] and config["judge_seeds"]:
        return "what training holds out"
    admits = "+" in str([config["arms"], config.get("agents")])
    return "how admission holds and paces requests" if admits else ""
