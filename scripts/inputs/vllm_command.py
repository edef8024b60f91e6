"""Turns the arguments of `serve` and `doctor` into those of `vllm serve`."""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, NoReturn

from wakman.control.settings import OBSERVE, Settings, given_settings, parse_settings, variable_of
from wakman.errors import WakmanError, require_extra, require_positive
from wakman.models.plan import Plan
from wakman.names import CPU_PLATFORM_VARIABLE, DEFAULT_CACHE_TOKENS, STEP_TOKENS
from wakman.rig.in_process import (
    LOOPBACK,
    NO_TELEMETRY,
    WEIGHTLESS_COSTS,
    WEIGHTLESS_GROUPS,
    WEIGHTLESS_MODEL,
)
from wakman.vllm.entry_points import (
    CPU_WORKER,
    SCHEDULER,
    WEIGHTLESS_EXECUTOR,
    add_routes,
    with_config,
)
from wakman.vllm.platforms import OURS, is_on_cpu, only_our_platform

_MAX_STEP_SECONDS = 3600

# These options are added unless given. None marks one that takes no value.
_WITHOUT_KERNELS = {
    "--enforce-eager": None,
    "--dtype": "float32",
    "--block-size": "16",
    "--max-model-len": "-1",  # vLLM takes as much as fits.
}
_WEIGHTLESS = _WITHOUT_KERNELS | {
    "--served-model-name": "weightless",
    "--host": "127.0.0.1",
    "--distributed-executor-backend": WEIGHTLESS_EXECUTOR,
    "--num-gpu-blocks-override": str(DEFAULT_CACHE_TOKENS // 16 + 1),
    "--enable-prompt-tokens-details": None,
}
_MODEL_ON_CPU = _WITHOUT_KERNELS | {
    "--worker-cls": CPU_WORKER,
    "--compilation-config": '{"custom_ops": ["none"]}',
    "--kv-cache-memory-bytes": str(2**30),
    "--max-num-batched-tokens": "2048",
    "--max-num-seqs": "64",
}
_OF_THE_MODEL = (
    *(("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp")),
    *(("--kv-cache-dtype",), ("--dtype",), ("--block-size",), ("--speculative-config", "-sc")),
)


class Launch(NamedTuple):
    weightless: bool
    vllm_options: list[str]
    """The options for vLLM, which begin with the model if one was named."""
    pace: str | None = None
    """A phrase for the time that steps take, if costs give it."""
    likeness: Sequence[str] = ()
    """The model whose cache a weightless engine copies, and the options that shape that cache."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WakmanError(message)


def read_arguments(arguments: Sequence[str]) -> Launch:
    """Put our own options into the environment, and check them before vLLM takes time to load."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--weightless", action="store_true")
    parser.add_argument("--time-scale", type=float)
    modes = parser.add_mutually_exclusive_group()
    for field in fields(Settings):
        flag = "--" + field.name.replace("_", "-")
        (modes if field.name == "mode" else parser).add_argument(flag)
    modes.add_argument("--observe", dest="mode", action="store_const", const=OBSERVE)
    ours, theirs = parser.parse_known_args(arguments)
    for field in fields(Settings):
        if (value := getattr(ours, field.name)) is not None:
            os.environ[variable_of(field.name)] = value
    likeness: list[str] = []
    if ours.weightless and theirs and not theirs[0].startswith("-"):
        likeness, theirs = _split_likeness(theirs)
    pace = _set_pace(ours.weightless, ours.costs, ours.time_scale)
    given = given_settings({})
    may_say_more = _gives(theirs, "--additional-config") or _gives(theirs, "--config")
    if given.get("on_error") != "stock" and not may_say_more:
        # Imported late, so that a server which may serve stock can start without numba.
        from wakman.control.registry import Registry

        Registry(parse_settings(given))
    return Launch(ours.weightless, theirs, pace, likeness)


def _split_likeness(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the model with the options that only its own engine could take, and the others."""
    if not Path(options[0]).exists():
        raise WakmanError(f"--weightless takes a model's folder or config, not {options[0]!r}")
    parser = _Parser(add_help=False, allow_abbrev=False)
    for names in _OF_THE_MODEL:
        parser.add_argument(*names, dest=names[0])
    shaping, others = parser.parse_known_args(options[1:])
    given = [f"{flag}={value}" for flag, value in vars(shaping).items() if value is not None]
    return [options[0], *given], others


def copy_cache(launch: Launch) -> Plan | None:
    """Leave the groups of the model's cache where the weightless executor finds them."""
    os.environ.pop(WEIGHTLESS_GROUPS, None)
    if not launch.likeness:
        return None
    require_extra("vllm", "vllm", "serving")
    from wakman.rig.ask import plan_served  # It needs numba.

    plan = plan_served(launch.likeness[0], launch.likeness[1:])
    if not plan.managers:
        raise WakmanError(f"{launch.likeness[0]} has no cache to copy")
    os.environ[WEIGHTLESS_GROUPS] = json.dumps(plan.managers)
    return plan


def _set_pace(weightless: bool, source: str | None, time_scale: float | None) -> str | None:
    """Leave the costs of a step where the weightless executor finds them, and describe them."""
    os.environ.pop(WEIGHTLESS_COSTS, None)
    if source is None:
        if time_scale is not None:
            raise WakmanError("--time-scale needs --costs, whose times it divides")
        return None
    if not weightless:  # Then the costs serve the metrics alone.
        if time_scale is not None:
            raise WakmanError("--time-scale needs --weightless: a real model takes its own time")
        return None
    if not source:
        raise WakmanError("--costs needs a name, such as reference, or the path of a costs.json")
    from wakman.traffic.costs import load_costs  # It needs numba.

    time_scale = 1.0 if time_scale is None else time_scale
    require_positive("--time-scale", time_scale)
    costs = load_costs(source).scaled(1 / time_scale)
    if not costs.floor(1) <= _MAX_STEP_SECONDS:
        raise WakmanError(
            f"with these costs every step would take over {_MAX_STEP_SECONDS:,} s; "
            "raise --time-scale"
        )
    os.environ[WEIGHTLESS_COSTS] = json.dumps(costs._asdict())
    return f"the time that the costs {source!r} give, divided by {time_scale:g}"


def load_vllm(launch: Launch, plan: Plan | None = None) -> None:
    """Import vLLM on the right platform, and leave its command in `sys.argv`."""
    require_extra("vllm", "vllm", "serving")
    _set_defaults(NO_TELEMETRY | {CPU_PLATFORM_VARIABLE: "1" if launch.weightless else "auto"})
    if os.environ[CPU_PLATFORM_VARIABLE] == "1":
        os.environ |= only_our_platform(os.environ)
    elif "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += f",{OURS}"
    options, defaults = launch.vllm_options, {}
    if is_on_cpu():
        _set_defaults(LOOPBACK)
        defaults = _MODEL_ON_CPU
    if launch.weightless:
        options, defaults = [str(WEIGHTLESS_MODEL), *options], _WEIGHTLESS
    if launch.weightless and plan:
        defaults = defaults | _pool_like(plan)
    if launch.pace:
        defaults = defaults | _step_limits()
    sys.argv[1:] = ["serve", *options, "--scheduler-cls", SCHEDULER]
    given = with_config(options)
    for flag, theirs in pairwise(given):  # Our flag would displace a scheduler in their config.
        if _gives([flag], "--scheduler-cls"):
            _set_defaults({variable_of("scheduler_cls"): theirs})
    for flag, value in defaults.items():
        if not _gives(given, flag):
            sys.argv += [flag] if value is None else [flag, value]
    add_routes()


def _pool_like(plan: Plan) -> dict[str, str]:
    """Return the options for the default pool in a model's blocks, with a large GPU's steps."""
    sizes = [manager.block_size for manager in plan.managers]
    return {
        "--block-size": str(min(sizes)),
        "--num-gpu-blocks-override": str(DEFAULT_CACHE_TOKENS * len(sizes) // max(sizes) + 1),
        "--max-num-batched-tokens": str(STEP_TOKENS),
    } | ({"--prefix-cache-retention-interval": "None"} if plan.dense else {})


def _step_limits() -> dict[str, str]:
    """Return the limits of `timing=batched`. vLLM's own depend on the device."""
    from wakman.traffic.timing import STEP_LIMITS, Timing

    limits = {name: getattr(Timing, name) for name in STEP_LIMITS}
    return {f"--{name.replace('_', '-')}": str(limit) for name, limit in limits.items() if limit}


def _gives(options: Sequence[str], flag: str) -> bool:
    names = {word.partition("=")[0].partition(".")[0].replace("_", "-") for word in options}
    return flag in names or f"--no-{flag[2:]}" in names


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
