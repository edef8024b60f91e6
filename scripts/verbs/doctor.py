"""wakman doctor [MODEL] [OPTION ...]: say what `wakman serve` would do with the same arguments.

vLLM plans the model's cache from its config alone, as it would on an H100. That needs no weights
or GPU, and runs none of the model's own code. The exit status is 0 unless the server would refuse
to start.

--json                print the verdict as JSON, which other verbs take as model=FILE
--require-managed     exit with the status 1 unless wakman would manage the model
"""

import json
import math
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from wakman import __version__
from wakman.admission_config import hold_in_words
from wakman.cache.layout import Group
from wakman.control.live_settings import LiveSettings
from wakman.control.prefill_account import PrefillAccount
from wakman.control.registry import Registry
from wakman.control.settings import (
    ADMIN_TOKEN_VARIABLE,
    MANAGE,
    OBSERVE,
    OFF,
    RECORD_KEY_VARIABLE,
    Settings,
    given_settings,
    parse_settings,
    stray_variables,
)
from wakman.errors import FailedCheckError, UnplannedError, WakmanError
from wakman.files import expand_home
from wakman.models.plan import Plan
from wakman.names import GUARD_SECONDS
from wakman.rig.ask import plan_served
from wakman.rig.serve_options import engine_config, parse_serve_options
from wakman.scripts.inputs.vllm_command import Launch, copy_cache, load_vllm, read_arguments
from wakman.traffic.recording.destination import check_destination
from wakman.traffic.recording.rekey import Rekeyer
from wakman.vllm.connectors import doubt_about, unknown_connector
from wakman.vllm.contract import TESTED, differences, require
from wakman.vllm.internals import ADMISSION, CONTRACT, EVICTION
from wakman.vllm.state import STATES
from wakman.vllm.support import config_obstacle, hits_obstacle

_JSON, _REQUIRE = "--json", "--require-managed"

_EVICTIONS = {MANAGE: "managed by wakman", OBSERVE: "stock, and observed", OFF: "stock, and off"}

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
        cause = verdict["reason"] or f"its mode is {verdict['mode']}"
        verb = "might" if verdict["mode"] == "unknown" else "would"
        raise FailedCheckError(f"the model {verb} not be managed, because {cause}")


def _examine(launch: Launch, say: Say) -> dict[str, Any]:
    """Return the plan, with the `mode` and `reason` that the route would have."""
    plan = copy_cache(launch)
    load_vllm(launch, plan)
    import vllm

    say("wakman", __version__)
    say("vLLM", f"{vllm.__version__} (tested: {TESTED})")
    differing = _check_internals(say)
    options = (
        parse_serve_options(sys.argv[2:]) if launch.weightless or launch.vllm_options else None
    )
    doubt = None
    try:
        if options and launch.weightless:
            plan = _weightless_plan(options, launch, plan, say)
        elif options:
            plan = plan_served(options.model, launch.vllm_options)
    except UnplannedError as error:
        doubt = str(error)
    verdict = (plan or Plan((), 0)).described() | {"differences": differing}
    given = given_settings(options.additional_config if options else {})
    try:
        require(EVICTION)
        settings = parse_settings(given)
        mode = _describe(settings, registry := Registry(settings), say)
        if registry.has_gate and mode == MANAGE:
            require(ADMISSION)
    except WakmanError as error:
        if given.get("on_error") != "stock":
            raise
        say("eviction", f"stock, because wakman cannot start: {error}")
        return verdict | {"mode": "stock", "reason": f"wakman cannot start: {error}"}
    if doubt:
        say("eviction", f"unknown until the server starts, and logs it: {doubt}")
        return verdict | {"mode": "unknown", "reason": doubt}
    if plan is None:
        say("eviction", "name a model, and any options of vllm serve, to learn this")
        return verdict | {"mode": None}
    if plan.groups:
        say("groups", _groups_text(plan))
    if plan.block_bytes:
        say("a block", f"takes {plan.block_bytes:,} bytes on each GPU")
    if plan.connector:
        say("savings", f"wakman {doubt_about(plan.connector)}")
    if plan.reason:
        say(
            "eviction",
            f"stock, because {plan.reason}{'; the shadows still run' * plan.can_observe}",
        )
        return verdict | {"mode": "observing" if plan.can_observe else "stock"}
    say("eviction", _EVICTIONS[mode])
    return verdict | {"mode": STATES[mode].value}


def _check_internals(say: Say) -> dict[str, list[str]]:
    """Return what differs in this vLLM, for each feature that relies on it."""
    differing = {feature: found for feature in CONTRACT if (found := differences(feature))}
    lines = [f"for {feature}, vLLM {', and '.join(found)}" for feature, found in differing.items()]
    say("internals", "; ".join(lines) or "every name that wakman relies on is as it expects")
    return differing


def _weightless_plan(options: Namespace, launch: Launch, likeness: Plan | None, say: Say) -> Plan:
    config = engine_config(options)
    if launch.pace:
        limits = config.scheduler_config
        most = f"{limits.max_num_seqs:,} requests and {limits.max_num_batched_tokens:,} tokens"
        say("a step", f"has at most {most}, and takes {launch.pace}")
    cache = config.cache_config
    plan = likeness or Plan((Group("full", cache.block_size),), 0)
    if plan.reason:
        return plan
    plan = plan._replace(connector=unknown_connector(config, plan.layout))
    unit = cache.prefix_match_unit or math.inf
    is_partial = any(group.kind == "state" and unit < group.block_size for group in plan.groups)
    interval = cache.prefix_cache_retention_interval
    obstacle = hits_obstacle(plan.layout, is_partial, interval) or config_obstacle(config)
    return plan._replace(**obstacle._asdict() if obstacle else {}, dense=interval is None)


def _groups_text(plan: Plan) -> str:
    return ", ".join(
        f"{count} {group.kind}{f' of {group.window_tokens:,}' * bool(group.window_tokens)} "
        f"in blocks of {group.block_size:,} tokens"
        for group, count in Counter(plan.groups).items()
    )


def _describe(settings: Settings, registry: Registry, say: Say) -> str:
    """Return the mode in which a server would start."""
    for stray in stray_variables():
        print(f"Warning: {stray}", file=sys.stderr)
    live = LiveSettings(settings, registry, {})
    if live.file:
        live.file.close()
        say("settings", live.file.problem or f"follow {live.file.path}")
    arms = registry.selectors[live["selector"]].arms
    say("selector", f"{live['selector']}, over {', '.join(arm.name for arm in arms)}")
    seconds = GUARD_SECONDS if settings.guard_seconds is None else settings.guard_seconds
    pace = ", and forgets at the traffic's pace" * (settings.guard_seconds is None)
    say("guard", f"returns to LRU after {seconds:g} s behind it{pace}" if seconds else "off")
    holds = f"may be reordered and paced, and each held for {hold_in_words(live['max_hold'])}"
    is_gated = live["admission"] and live["mode"] == MANAGE
    say("requests", holds if is_gated else "start in vLLM's own order")
    prefill = PrefillAccount(settings.costs)
    cause = prefill.problem or "WAKMAN_COSTS is not set"
    modelled = f"modelled with the costs {prefill.name}"
    say("prefill", modelled if prefill.costs else f"counted in tokens alone, because {cause}")
    has_token = os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip()
    say("/v1/wakman", "on" if has_token else f"off, since {ADMIN_TOKEN_VARIABLE} is not set")
    if settings.record:
        Rekeyer(os.environ.get(RECORD_KEY_VARIABLE) or None)
        check_destination(Path(expand_home(settings.record)))
        most, rotates = settings.record_total_mib, ", and then over its oldest part"
        size = f"{most or settings.record_mib:g} MiB{rotates * bool(most)}"
        say("recording", f"to {settings.record}, up to {size}")
    return str(live["mode"])


def _say(subject: str, finding: str) -> None:
    print(f"{subject:12}{finding}")
