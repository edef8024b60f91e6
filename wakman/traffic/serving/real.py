"""The suite's second part, `workload=serving-traces`: real traffic, on which nothing is trained."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from wakman.errors import WakmanError
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import REFERENCE
from wakman.traffic.load import Load
from wakman.traffic.reading.reader import read_trace
from wakman.traffic.scenario import Scenario
from wakman.traffic.serving.suite import FAST
from wakman.traffic.trace import Trace

_SESSIONS, _CHATS = "traces/weka/sessions.jsonl.gz", "traces/mooncake/conversation.jsonl"
_POOL, _SECONDS = 2**20, 7200.0

REAL_SCENARIOS = {
    **{f"sessions-{n}": (_SESSIONS, REFERENCE, Load(n, seconds=_SECONDS)) for n in (8, 16, 24, 48)},
    "sessions-40-fast": (_SESSIONS, FAST, Load(40, seconds=_SECONDS / 2)),
    "sessions-timeouts": (
        *(_SESSIONS, REFERENCE),
        Load(24, seconds=_SECONDS, timeout=120.0, stream=False),
    ),
    "chats-64": (_CHATS, REFERENCE, Load(64, seconds=_SECONDS / 2)),
    "chats-256-fast": (_CHATS, FAST, Load(256, seconds=_SECONDS / 2)),
}
"""Each scenario's file, costs and users. A run's seed shuffles the conversations."""


def real_scenarios(names: Iterable[str] = REAL_SCENARIOS) -> list[Scenario]:
    found = []
    for name in names:
        path, costs, load = REAL_SCENARIOS[name]
        if not Path(path).is_file():
            raise WakmanError(f"{name} needs {path}, which `wakman fetch` downloads")
        trace = _trace_at(Path(path).resolve())
        found.append(Scenario(name, trace, cache_tokens=_POOL, costs=costs, load=load))
    return found


@cache
def _trace_at(path: Path) -> Trace:
    return with_turns(read_trace(path, replies="rewritten"))
