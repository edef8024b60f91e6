"""The frozen suite, `workload=serving`. Nothing here may change: a new suite gets a new version."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from wakman.traffic.costs import REFERENCE, Costs
from wakman.traffic.generating.blends import Blend, Stream
from wakman.traffic.generating.workload import Workload
from wakman.traffic.scenario import Scenario

FAST = Costs(
    step=4.4e-4,
    weights=2.85e-3,
    per_token=1.5e-5,
    per_pair=2e-10,
    per_context=1.5e-9,
    experts=7.2e-3,
    expert_share=0.025,
    latency=0.023,
)
"""The preset for gpt-oss-120b on four H100s, rounded, and kept here so that no refit moves it."""

BLOCK_SIZE = 256
WARM_UP_SECONDS = 600.0

_SMALL, _LARGE = 2**19, 2**20
_HOUR, _PHASE = 3600.0, 2400.0


def serving_suite() -> list[Scenario]:
    """Return the 19 frozen scenarios of the serving benchmark, version 1.

    Each scenario has a `name`, and its own pool, costs and traffic. An environment in batched
    timing takes one of them, or a list, as `traffic`.
    """
    return [
        _steady("agents-8", _LARGE, REFERENCE, _agents(8)),
        _steady("agents-16", _LARGE, REFERENCE, _agents(16)),
        _steady("agents-24", _LARGE, REFERENCE, _agents(24)),
        _steady("agents-32", _LARGE, REFERENCE, _agents(32)),
        _steady("agents-24-fast", _LARGE, FAST, _agents(24)),
        _steady("agents-40-fast", _LARGE, FAST, _agents(40)),
        _steady("mix-light", _SMALL, REFERENCE, _mix("50-0-50", 0.5)),
        _steady("mix-agentic", _SMALL, REFERENCE, _mix("0-30-70", 0.7)),
        _steady("mix-even", _SMALL, REFERENCE, _mix("30-30-40", 1.2)),
        _steady("mix-single", _SMALL, REFERENCE, _mix("70-30-0", 1.3)),
        _steady("mix-chat", _SMALL, REFERENCE, _mix("0-100-0", 1)),
        _steady("mix-even-fast", _SMALL, FAST, _mix("30-30-40", 4)),
        _steady("mix-chat-fast", _SMALL, FAST, _mix("0-100-0", 3.8)),
        _steady("blend-light", _LARGE, REFERENCE, _agents(8), _mix("30-30-40", 0.4)),
        _steady("blend-crowded", _LARGE, REFERENCE, _agents(16), _mix("30-30-40", 0.4)),
        _steady("blend-fast", _LARGE, FAST, _agents(24), _mix("30-30-40", 2)),
        _drifting(
            "drift-agents",
            _LARGE,
            REFERENCE,
            [_agents(24)],
            [_agents(8), _mix("30-30-40", 0.4)],
            [_agents(32)],
        ),
        _drifting(
            "drift-mixed",
            _LARGE,
            REFERENCE,
            [_mix("70-30-0", 1.3)],
            [_agents(24)],
            [_mix("0-100-0", 1)],
        ),
        _drifting(
            "drift-fast",
            _LARGE,
            FAST,
            [_agents(40)],
            [_agents(24), _mix("30-30-40", 2)],
            [_mix("30-30-40", 4)],
        ),
    ]


def _agents(count: int) -> Stream:
    return Stream(Workload("coding-agents", block_size=BLOCK_SIZE), count)


def _mix(name: str, load: float) -> Stream:
    """Return a mix at `load` times the paper's rate."""
    return Stream(Workload(name, rate=load * Workload.rate, block_size=BLOCK_SIZE))


def _steady(name: str, cache_tokens: int, costs: Costs, *streams: Stream) -> Scenario:
    blend = Blend(streams, _HOUR, WARM_UP_SECONDS)
    return Scenario(name, blend, cache_tokens=cache_tokens, costs=costs)


def _drifting(name: str, cache_tokens: int, costs: Costs, *phases: list[Stream]) -> Scenario:
    blend = in_phases(phases, [_PHASE] * len(phases))
    return Scenario(name, blend, cache_tokens=cache_tokens, costs=costs)


def in_phases(phases: Sequence[Sequence[Stream]], lengths: Sequence[float]) -> Blend:
    """Return the blend in which each phase's streams follow those of the last."""
    times = [0.0, *accumulate(lengths)]
    streams = (
        stream._replace(start=start, end=end)
        for phase, (start, end) in zip(phases, pairwise(times), strict=True)
        for stream in phase
    )
    return Blend(tuple(streams), times[-1], WARM_UP_SECONDS)
