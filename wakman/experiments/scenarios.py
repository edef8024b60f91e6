"""Turns traffic into the scenarios that a comparison reports apart."""

from collections.abc import Sequence

from wakman.arrays import Int64s
from wakman.display.plain_text import printable
from wakman.errors import unknown
from wakman.traffic import Trace, Workload
from wakman.traffic.conversations import with_turns
from wakman.traffic.kinds import kinds_of
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.scenario import Scenario
from wakman.traffic.serving import scenarios_in
from wakman.traffic.timing import Timing

_MAX_BLOCKS_TO_SORT = 20_000_000


def scenarios_of(
    traffic: LoadedTraffic | Workload,
    timing: Timing | None = None,
    names: Sequence[str] | None = None,
) -> list[Scenario]:
    """Return all or the named scenarios. Batched timing infers conversations here, once for all."""
    if isinstance(traffic, Workload):
        return scenarios_in(traffic, names)
    is_batched = timing is not None and timing.batched
    traces = [(printable(name), trace) for name, trace, *_ in traffic.replicas]
    for name in set(names or ()).difference(dict(traces)):
        raise unknown("scenario", name, dict(traces))
    return [
        Scenario(name, with_turns(trace) if is_batched else trace, None, _kinds(trace))
        for name, trace in traces
        if names is None or name in names
    ]


def _kinds(trace: Trace) -> Int64s | None:
    return kinds_of(trace).kinds if len(trace.hashes) <= _MAX_BLOCKS_TO_SORT else None
