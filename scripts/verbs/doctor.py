"""wakman doctor [MODEL] [OPTION ...]: say what `wakman serve` would do with the same arguments.

vLLM plans the model's cache from its config alone, as it would on an H100. That needs no weights
or GPU, and runs none of the model's own code. The exit status is 0 unless the server would refuse
to start.

--json                print the verdict as JSON, which other verbs take as model=FILE
--require-managed     exit with the status 1 unless wakman would manage the model
"""

import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from wakman import __version__
from wakman.cache.layout import Group
from wakman.control.prefill_account import PrefillAccount
from wakman.control.registry import Registry
from wakman.control.settings import (
    ADMIN_TOKEN_VARIABLE,
    RECORD_KEY_VARIABLE,
    Settings,
    given_settings,
    parse_settings,
)
from wakman.errors import FailedCheckError, WakmanError, one_line
from wakman.files import expand_home
from wakman.models.plan import Plan
from wakman.names import GUARD_SECONDS
from wakman.policies.registry import names_admission
from wakman.rig.ask import can_ask_vllm, plan_served
from wakman.rig.serve_options import parse_serve_options
from wakman.scripts.inputs.vllm_command import Launch, copy_cache, load_vllm, read_arguments
from wakman.traffic.recording.recorder import check_destination
from wakman.traffic.recording.rekey import Rekeyer
from wakman.vllm.support import SUPPORTED, check_internals, config_obstacle

_JSON, _REQUIRE = "--json", "--require-managed"

Say = Callable[[str, str], None]


def run(arguments: Sequence[str]) -> None:
    launch = read_arguments([word for word in arguments if word not in (_JSON, _REQUIRE)])
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    findings: dict[str, str] = {}
    verdict = _examine(launch, findings.__setitem__ if _JSON in arguments else _say)
    if _JSON in arguments:
        print(json.dumps(verdict | {"findings": findings}, indent=2))
    if _REQUIRE in arguments and verdict["mode"] is None:
        raise WakmanError(f"{_REQUIRE} needs a model")
    if _REQUIRE in arguments and verdict["mode"] != "managing":
        cause = verdict["reason"] or "it was asked to observe"
        raise FailedCheckError(f"the model would not be managed, because {cause}")


def _examine(launch: Launch, say: Say) -> dict[str, Any]:
    """Return the plan, with the `mode` and `reason` that the route would have."""
    plan = copy_cache(launch)
    load_vllm(launch, plan)
    import vllm

    say("wakman", __version__)
    say("vLLM", f"{vllm.__version__} (supported: {SUPPORTED})")
    options = (
        parse_serve_options(sys.argv[2:]) if launch.weightless or launch.vllm_options else None
    )
    if options and (launch.weightless or not can_ask_vllm()):
        plan = _unplanned(options, launch, plan, say)
    elif options:
        own = launch.vllm_options
        is_first = not own[0].startswith("-")
        plan = plan_served(options.model, own[is_first:])
    verdict = (plan or Plan((), 0)).described()
    given = given_settings(options.additional_config if options else {})
    try:
        check_internals()
        settings = parse_settings(given)
        _describe(settings, Registry(settings), say)
    except WakmanError as error:
        if given.get("on_error") != "stock":
            raise
        say("eviction", f"stock, because wakman cannot start: {error}")
        return verdict | {"mode": "stock", "reason": f"wakman cannot start: {error}"}
    if plan is None:
        say("eviction", "name a model, and any options of vllm serve, to learn this")
        return verdict | {"mode": None}
    if plan.groups:
        say("groups", _groups_text(plan))
    if plan.block_bytes:
        say("a block", f"takes {plan.block_bytes:,} bytes on each GPU")
    if plan.reason:
        say(
            "eviction",
            f"stock, because {plan.reason}{'; the shadows still run' * plan.can_observe}",
        )
        return verdict | {"mode": "observing" if plan.can_observe else "stock"}
    say("eviction", "stock, and observed" if settings.observe else "managed by wakman")
    return verdict | {"mode": "observing" if settings.observe else "managing"}


def _unplanned(options: Namespace, launch: Launch, likeness: Plan | None, say: Say) -> Plan:
    """Judge by the config alone: for the weightless engine, or a vLLM too old to be asked."""
    from vllm import AsyncEngineArgs

    try:
        config = AsyncEngineArgs.from_cli_args(options).create_engine_config()
    except Exception as error:  # vLLM, pydantic and the hub each raise kinds of their own.
        raise WakmanError(f"vLLM would refuse to start: {one_line(error)}") from error
    if not launch.weightless and not config_obstacle(config):
        raise WakmanError("only vLLM 0.35 can plan a model's cache; start it, and read its log")
    if launch.pace:
        limits = config.scheduler_config
        most = f"{limits.max_num_seqs:,} requests and {limits.max_num_batched_tokens:,} tokens"
        say("a step", f"has at most {most}, and takes {launch.pace}")
    plan = likeness or Plan((Group("full", config.cache_config.block_size),), 0)
    if (obstacle := config_obstacle(config)) and not plan.reason:
        return plan._replace(reason=obstacle.reason, can_observe=obstacle.can_observe)
    return plan


def _groups_text(plan: Plan) -> str:
    return ", ".join(
        f"{count} {group.kind}{f' of {group.window_tokens:,}' * bool(group.window_tokens)} "
        f"in blocks of {group.block_size:,} tokens"
        for group, count in Counter(plan.groups).items()
    )


def _describe(settings: Settings, registry: Registry, say: Say) -> None:
    arms = registry.selectors[settings.selector].arms
    say("selector", f"{settings.selector}, over {', '.join(arm.name for arm in arms)}")
    seconds = GUARD_SECONDS if settings.guard_seconds is None else settings.guard_seconds
    pace = ", and forgets at the traffic's pace" * (settings.guard_seconds is None)
    say("guard", f"returns to LRU after {seconds:g} s behind it{pace}" if seconds else "off")
    holds = f"may be reordered, and each held for up to {settings.max_hold:g} s"
    is_gated = names_admission(registry.policies.values()) and not settings.observe
    say("requests", holds if is_gated else "start in vLLM's own order")
    prefill = PrefillAccount(settings.costs)
    cause = f", because {prefill.problem}" if prefill.problem else ""
    say("prefill", f"modelled with the costs {prefill.name}{cause}")
    has_token = os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip()
    say("/v1/wakman", "on" if has_token else f"off, since {ADMIN_TOKEN_VARIABLE} is not set")
    if settings.record:
        Rekeyer(os.environ.get(RECORD_KEY_VARIABLE) or None)
        check_destination(Path(expand_home(settings.record)))
        say("recording", f"to {settings.record}, up to {settings.record_mib:g} MiB")


def _say(subject: str, finding: str) -> None:
    print(f"{subject:12}{finding}")
