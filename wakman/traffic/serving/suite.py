"""The frozen suite, `workload=serving`. Nothing here may change: a new suite gets a new version."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from wakman.cache.layout import Group, plan_layout
from wakman.traffic.costs import REFERENCE, Costs
from wakman.traffic.generating.blends import Blend, Stream
from wakman.traffic.generating.workload import Workload
from wakman.traffic.load import Load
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

HYBRID = plan_layout([*[Group("state", 768, checkpoints=True)] * 3, Group("full", 768)])
"""Three groups of states beside one with full attention, as in Qwen3.5."""

BLOCK_SIZE = 256

_SMALL, _LARGE = 2**19, 2**20
_HOUR, _PHASE = 3600.0, 2400.0


def serving_suite() -> list[Scenario]:
    """Return the 30 frozen scenarios of the serving benchmark, version 2.

    Each scenario has a `name`, and its own server, clients and traffic. An environment in batched
    timing takes one of them, or a list, as `traffic`.
    """
    crowd, impatient = (_agents(20), _mix("30-30-40", 0.3)), Load(timeout=120.0, stream=False)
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
        _steady("heavy-agents", _LARGE, REFERENCE, _agents(64)),
        _steady("heavy-mix", _SMALL, REFERENCE, _mix("30-30-40", 1.8)),
        _steady("tier-agents", _LARGE, REFERENCE, _agents(48))._replace(cpu_tokens=2 * _LARGE),
        _steady("tier-blend", _SMALL, REFERENCE, *crowd)._replace(cpu_tokens=_LARGE),
        _steady("hybrid-agents", _SMALL, REFERENCE, _agents(32))._replace(layout=HYBRID),
        _steady("rollouts", _SMALL, REFERENCE, rollouts(8)),
        _steady("rollouts-fast", _LARGE, FAST, rollouts(24)),
        _steady("tenants-agents", _LARGE, REFERENCE, *as_tenants(_agents(30), _agents(2))),
        _steady("tenants-blend", _LARGE, REFERENCE, *as_tenants(*crowd)),
        _steady("timeouts-agents", _LARGE, REFERENCE, _agents(24))._replace(load=impatient),
        _steady("timeouts-blend", _LARGE, REFERENCE, *crowd)._replace(load=impatient),
    ]


def _agents(count: int) -> Stream:
    return Stream(Workload("coding-agents", block_size=BLOCK_SIZE), count)


def rollouts(workers: int, length_scale: float = 1.0) -> Stream:
    workload = Workload(block_size=BLOCK_SIZE, length_scale=length_scale)
    return Stream(workload, workers, are_rollouts=True)


def as_tenants(*streams: Stream) -> list[Stream]:
    return [stream._replace(tenant=tenant) for tenant, stream in enumerate(streams)]


def _mix(name: str, load: float) -> Stream:
    """Return a mix at `load` times the paper's rate."""
    return Stream(Workload(name, rate=load * Workload.rate, block_size=BLOCK_SIZE))


def _steady(name: str, cache_tokens: int, costs: Costs, *streams: Stream) -> Scenario:
    blend = Blend(streams, _HOUR)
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
    return Blend(tuple(streams), times[-1])
