"""Decides whether vLLM should run on our CPU platform. It imports vLLM late."""

import os
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path

OURS = "wakman_cpu"

_GROUP = "vllm.platform_plugins"
_DEVICES = Path("/dev")


def finds_a_device() -> bool:
    """Ask vLLM's own platforms, and those of other plugins. vLLM must be half imported or more."""
    allowed = os.environ.get("VLLM_PLUGINS")
    finders = list(sys.modules["vllm.platforms"].builtin_platform_plugins.values())
    for plugin in entry_points(group=_GROUP):
        if plugin.name != OURS and (allowed is None or plugin.name in allowed.split(",")):
            finders.append(lambda plugin=plugin: plugin.load()())
    return any(map(_answers, finders))


def is_on_cpu() -> bool:
    """Tell whether vLLM has chosen our platform. It chooses once, when it is first asked."""
    from vllm.platforms import current_platform

    return type(current_platform).__module__ == "wakman.rig.cpu_platform"


def only_our_platform(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that turn our platform on and the others off, since vLLM takes one."""
    others = {plugin.name for plugin in entry_points(group=_GROUP)} - {OURS}
    if "VLLM_PLUGINS" in environment:
        names = [name for name in environment["VLLM_PLUGINS"].split(",") if name not in others]
    elif others:
        names = ["wakman"]
    else:
        return {}
    return {"VLLM_PLUGINS": ",".join(dict.fromkeys([*names, OURS]))}


def sign_of_a_gpu() -> str:
    """Return what shows that this machine is meant to have a GPU, if anything does."""
    if device := next(iter(sorted([*_DEVICES.glob("nvidia[0-9]*"), *_DEVICES.glob("kfd")])), None):
        return f"it has {device}"
    if os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void", "none"):
        return "NVIDIA_VISIBLE_DEVICES is set"
    return ""


def _answers(find: object) -> bool:
    try:
        return bool(callable(find) and find())
    except Exception:  # vLLM asks it too, and logs the cause.
        return False
