"""Loads the traffic that a verb's settings name."""

import math
from dataclasses import fields, replace
from functools import reduce
from pathlib import Path
from typing import Any

from wakman.admission_config import AdmissionConfig
from wakman.cache.layout import Layout, PlannedLayout
from wakman.cache.size import pool_blocks, replayed_block_size
from wakman.conf.schema import PolicyRunSettings
from wakman.conf.traffic_schema import ModelSettings, TraceSettings, TrafficSettings
from wakman.engines.server_engine import ServerEngine
from wakman.errors import WakmanError
from wakman.experiments.runs.invocation import Invocation
from wakman.inputs.context import check_workload, within_context
from wakman.inputs.pool import is_pool_given, model_plan, settle_pool, with_pool
from wakman.inputs.telling import tell
from wakman.names import ARM_SETS
from wakman.simulator.load import USER_GAP_SECONDS
from wakman.traffic import Trace, Workload, generate
from wakman.traffic.load import USERS_SECONDS, Load
from wakman.traffic.reading.reader import LoadedTraffic, ReadOptions, read_traffic
from wakman.traffic.reading.replicas import APART, ReplicaTrace, rerouted
from wakman.traffic.recording.recorder import StepLimits
from wakman.traffic.serving import check_suite_run
from wakman.traffic.timing import STEP_LIMITS, Timing

_WORKLOAD_OPTIONS = ("block_size", "replies")
_OF_A_SUITE = (
    *("cache.tokens", "cache_spread", "pool_factors", "timing.costs", "warm_up", "workload."),
    *("cache.gib", "cache.blocks", "gpu", "max_model_len"),
    *_WORKLOAD_OPTIONS,
)
_OF_THE_TASK = (
    "arms",
    *(field.name for field in fields(AdmissionConfig)),
    *("slo.ttft", "cache", "load.timeout"),
    *(f"timing.{name}" for name in STEP_LIMITS),
    "fleet.replicas",
)
_OPEN_CLOCKS = {
    "time_unit": "the unit of the log's times, so set time_unit",
    "start_gap": "how far apart the conversations start, so set start_gap",
}


def chosen_traffic(invocation: Invocation[Any]) -> tuple[Invocation[Any], LoadedTraffic | Workload]:
    """Return the call with its pool settled, and its trace or workload.

    A server or a recording gives the default pool.
    """
    plan = model_plan(invocation)
    traffic: LoadedTraffic | Workload
    if invocation.settings.trace is None:
        traffic = _workload(invocation.settings)
    else:
        invocation, traffic = chosen_trace(invocation)
    settings: TrafficSettings = invocation.settings
    is_told = isinstance(traffic, LoadedTraffic) and bool(traffic.replicas[0].cache_tokens)
    if isinstance(settings, PolicyRunSettings) and settings.engine.url:
        is_told = True
        tokens, block_size, layout = ServerEngine(settings.engine.url, 1).pool()
        invocation = with_pool(invocation, tokens, layout)
        tell(f"The server has a pool of {tokens:,} tokens, in blocks of {block_size}")
    if suite_of(settings):
        _check_suite(invocation)
    elif isinstance(traffic, Workload):
        check_workload(traffic, settings)
    if isinstance(settings, PolicyRunSettings):
        _warn_of_late_users(settings.load, traffic, USER_GAP_SECONDS / settings.fleet.replicas)
    block_size = (
        traffic if isinstance(traffic, Workload) else traffic.replicas[0].trace
    ).block_size
    invocation = settle_pool(invocation, plan, block_size, is_told)
    cache = invocation.settings.cache
    if isinstance(traffic, LoadedTraffic):
        sizes = {replica.cache_tokens for replica in traffic.replicas}
        if len(sizes) > 1 and not is_pool_given(invocation):
            tell(f"Their pools differ, and all are replayed with {cache.tokens:,} tokens")
    check_pool(cache.tokens, block_size, cache.layout())
    return invocation, traffic


def suite_of(settings: TrafficSettings) -> str | None:
    """Return the suite's name and version, and any settings that make its task another."""
    if settings.trace or not (suite := settings.workload.suite):
        return None
    assert isinstance(settings, PolicyRunSettings)
    usual = PolicyRunSettings(timing=Timing("batched"), arms=list(ARM_SETS["serving"]))
    changed = [
        key
        for key in _OF_THE_TASK
        if reduce(getattr, key.split("."), settings) != reduce(getattr, key.split("."), usual)
    ]
    return f"{suite}, but with other {' and '.join(changed)}" if changed else suite


def first_trace(invocation: Invocation[TrafficSettings]) -> Trace:
    """Return the first replica's trace, or generate the workload's first scenario with seed 0."""
    _, traffic = chosen_traffic(invocation)
    if isinstance(traffic, Workload):
        workload, mix = next(iter(traffic.scenarios().values()))
        return generate(workload, 0, mix)
    return traffic.replicas[0].trace


def chosen_trace(invocation: Invocation[Any]) -> tuple[Invocation[Any], LoadedTraffic]:
    """Return the call with a recording's defaults, and the trace. Say what was inferred."""
    settings: ModelSettings = invocation.settings
    options = _given_options(settings)
    if settings.trace is None:
        raise WakmanError("name a file or a folder of traffic, as trace=PATH")
    if invocation.trace is None:
        traffic = read_traffic(settings.trace, ReadOptions(**options))
    elif options:
        raise WakmanError(f"{min(options)} applies to a file, and not to a Trace")
    elif not len(invocation.trace):
        raise WakmanError("the Trace has no requests")
    else:
        traffic = LoadedTraffic([ReplicaTrace("trace", invocation.trace)], [], tells_replies=True)
    traffic = within_context(traffic, settings)
    if invocation.verb == "plan" or (invocation.verb == "compare" and invocation.fleet_keys):
        invocation, traffic = _to_route(invocation, traffic)
    for finding in traffic.findings:
        tell(finding)
    first = traffic.replicas[0]
    if first.cache_tokens and first.layout:
        invocation = with_pool(invocation, first.cache_tokens, first.layout)
        timing = getattr(settings, "timing", None)
        if timing and timing.batched and first.step_limits:
            invocation = with_step_limits(invocation, first.step_limits)
    elif not (invocation.verb in ("analyze", "plan") or settings.replies or traffic.tells_replies):
        tell("Replies are taken to return intact")
    return invocation, traffic


def open_keys(traffic: LoadedTraffic, users: int | None = None) -> list[str]:
    """Return the keys at which the times are guessed. `users` start conversations themselves."""
    return [key for key in traffic.open_keys if not (users and key == "start_gap")]


def open_clock(traffic: LoadedTraffic, users: int | None = None) -> str:
    """Say what the times depend on, if they are a guess, and how to settle it."""
    if not traffic.has_clock:
        return "the requests' times, which the log lacks"
    return next((_OPEN_CLOCKS[key] for key in open_keys(traffic, users)), "")


def _to_route(
    invocation: Invocation[Any], traffic: LoadedTraffic
) -> tuple[Invocation[Any], LoadedTraffic]:
    """Join the recordings of several replicas, whose number is then the fleet's default."""
    if len(traffic.replicas) == 1:
        return invocation, traffic
    whole, count = rerouted(Path(invocation.settings.trace), traffic.replicas)
    invocation = invocation.with_defaults("fleet", replicas=count)
    fleet = invocation.settings.fleet
    findings = [finding for finding in traffic.findings if not finding.endswith(APART)]
    findings.append(f"The recordings are joined, and routed anew to {fleet.replicas} replicas")
    return invocation, replace(traffic, replicas=[whole], findings=findings)


def with_step_limits(invocation: Invocation[Any], limits: StepLimits) -> Invocation[Any]:
    """Return the call with a server's limits as defaults, even under a typed timing=batched."""
    taken = {}
    for name, limit in limits._asdict().items():
        if limit and f"timing.{name}" not in invocation.given:
            taken[name] = limit
            tell(f"The server had {name}={limit}")
    return invocation.with_values("timing", **taken)


def check_pool(tokens: int, block_size: int, layout: Layout) -> None:
    """Refuse a pool with no block, and warn where the traffic's blocks do not suit the layout."""
    replayed = replayed_block_size(layout, block_size)
    pool_blocks(tokens, replayed)
    own = layout.block_size if isinstance(layout, PlannedLayout) else block_size
    if 0 < 2 * layout.window_tokens <= block_size:
        tell(
            f"Warning: the blocks of {block_size:,} tokens are far larger than the window "
            f"of {layout.window_tokens:,}, so windows take more memory here than on a server, and "
            "the policies may rank differently"
        )
    elif replayed % block_size or (replayed > own and not layout.window_tokens):
        tell(
            f"Warning: the model's blocks of {own:,} tokens are no multiple of the traffic's "
            f"{block_size:,}, so hits are rounded otherwise than on a server"
        )


def _check_suite(invocation: Invocation[Any]) -> None:
    name, settings = invocation.settings.workload.name, invocation.settings
    check_suite_run(name, settings.timing, settings.load)
    if settings.engine.keeps_own_time:
        raise WakmanError(f"{name} has costs of its own, which a real model or server cannot take")
    # Choosing the suite changes some of the workload's keys, so of those only typed ones count.
    for key in invocation.typed | {
        key for key in invocation.given if not key.startswith("workload.")
    }:
        if key.startswith(_OF_A_SUITE) and key != "workload.suite":
            raise WakmanError(f"{name} has its own traffic, pools and costs; leave out {key}")


def _warn_of_late_users(load: Load, traffic: LoadedTraffic | Workload, gap: float) -> None:
    seconds = load.seconds or (traffic.seconds if isinstance(traffic, Workload) else USERS_SECONDS)
    if (starting := math.ceil(seconds / gap)) < (load.users or 0):
        tell(
            f"Warning: users start {gap:.3g} s apart, so only {starting:,} of the "
            f"{load.users:,} start within {seconds:,g} s; raise load.seconds"
        )


def _given_options(settings: TraceSettings) -> dict[str, Any]:
    options = {option.name: getattr(settings, option.name) for option in fields(ReadOptions)}
    return {name: value for name, value in options.items() if value is not None}


def _workload(settings: TrafficSettings) -> Workload:
    options = _given_options(settings)
    for name in options:
        if name not in _WORKLOAD_OPTIONS:
            raise WakmanError(f"{name} applies to a trace, and not to a workload")
    return replace(settings.workload, **options)
