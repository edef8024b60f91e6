"""The traffic that a verb's settings name."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from wakman.agents.comparison import Scenario
from wakman.conf.schema import Bench, Compare, Served
from wakman.traffic import Workload, read_mooncake


def chosen_workload(settings: Served) -> Workload:
    """`block_size` and `replies` apply to a workload as they do to a trace."""
    changes: dict[str, Any] = {"block_size": settings.block_size, "replies": settings.replies}
    changes = {name: value for name, value in changes.items() if value is not None}
    return replace(settings.workload, **changes)


def chosen_scenarios(settings: Compare | Bench) -> list[Scenario]:
    if settings.trace is None:
        workload = chosen_workload(settings)
        return [Scenario(name, workload, mix) for name, mix in workload.scenarios().items()]
    replies = settings.replies or "intact"
    trace = read_mooncake(settings.trace, settings.block_size, replies)
    print(
        f"{settings.trace}: {len(trace):,} requests over {trace.arrival[-1]:,.0f} s "
        f"(timestamps read as ms), in blocks of {trace.block_size} tokens, replies {replies}",
        file=sys.stderr,
    )
    return [Scenario(Path(settings.trace).name, trace)]
