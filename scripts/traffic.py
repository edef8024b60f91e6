"""The traffic and the pool that a verb's settings name."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from wakman.agents.comparison import Scenario
from wakman.cache.layout import Layout
from wakman.cache.size import pool_blocks
from wakman.conf.schema import Switched
from wakman.conf.traffic_schema import Served
from wakman.envs.server_engine import ServerEngine
from wakman.errors import WakmanError
from wakman.scripts.invocation import Invocation
from wakman.traffic import Trace, Workload, read_mooncake, read_recording
from wakman.traffic.recording_reader import is_recording


def chosen_traffic(invocation: Invocation) -> Trace | Workload:
    """Unless the cache was given, a server or a recording sets it."""
    settings: Served = invocation.settings
    traffic = _workload(settings) if settings.trace is None else _trace(invocation, settings.trace)
    if isinstance(settings, Switched) and settings.engine.url:
        tokens, block_size, layout = ServerEngine(settings.engine.url, 1).pool()
        _take_pool(invocation, tokens, layout)
        _tell(f"The server has a pool of {tokens:,} tokens, in blocks of {block_size}")
    pool_blocks(settings.cache.tokens, traffic.block_size)
    return traffic


def chosen_scenarios(invocation: Invocation) -> list[Scenario]:
    traffic = chosen_traffic(invocation)
    if isinstance(traffic, Trace):
        return [Scenario(Path(invocation.settings.trace).name, traffic)]
    return [Scenario(name, *scenario) for name, scenario in traffic.scenarios().items()]


def _workload(settings: Served) -> Workload:
    """`block_size` and `replies` apply to a workload as they do to a trace."""
    changes: dict[str, Any] = {"block_size": settings.block_size, "replies": settings.replies}
    changes = {name: value for name, value in changes.items() if value is not None}
    return replace(settings.workload, **changes)


def _trace(invocation: Invocation, path: str) -> Trace:
    settings: Served = invocation.settings
    if not is_recording(Path(path)):
        replies = settings.replies or "intact"
        trace = read_mooncake(path, settings.block_size, replies)
        _tell(f"{_outline(path, trace)} (timestamps read as ms), replies {replies}")
        return trace
    recording = read_recording(path)
    if settings.replies or settings.block_size not in (None, recording.trace.block_size):
        raise WakmanError(f"{path} is a recording, which tells its own replies and block_size")
    _take_pool(invocation, recording.cache_tokens, recording.layout)
    _tell(f"{_outline(path, recording.trace)}, from a pool of {recording.cache_tokens:,} tokens")
    if recording.shed:
        _tell(f"The server was too busy to record {recording.shed:,} other requests")
    if recording.cut_short:
        _tell("The file ends within one more request, which is left out")
    return recording.trace


def _take_pool(invocation: Invocation, tokens: int, layout: Layout) -> None:
    for name, value in {"tokens": tokens, **layout._asdict()}.items():
        if value:
            invocation.set_default(f"cache.{name}", value)


def _outline(path: str, trace: Trace) -> str:
    span = f"{len(trace):,} requests over {trace.arrival[-1]:,.0f} s"
    return f"{path}: {span}, in blocks of {trace.block_size} tokens"


def _tell(finding: str) -> None:
    print(f"{finding}.", file=sys.stderr)
