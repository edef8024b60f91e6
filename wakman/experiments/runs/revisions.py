"""Refuses to add to a run whose rows were made under rules that have changed since."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from wakman.errors import WakmanError
from wakman.experiments.runs.record import CONFIG, record_in
from wakman.traffic.fleet import SPREAD_TIES

REVISION = 1
"""A record has this number of the rules that made its run. Those from before it have none."""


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
    is_split = verb == "train" and config["trace"] and config["hold_out"] and config["judge_seeds"]
    return "what training holds out" if is_split and config["timing"]["name"] == "batched" else ""
