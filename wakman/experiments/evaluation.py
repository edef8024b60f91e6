"""Runs one agent on one trace. An agent is a fixed arm, a selector or a bound."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from enum import Enum
from functools import partial
from typing import Any

from wakman.admission_config import AdmissionConfig
from wakman.arrays import Int64s
from wakman.cache.layout import FULL, Layout
from wakman.engines.base import Engine, ample_tokens
from wakman.engines.fleet import FleetControl
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.errors import WakmanError, require_type, unknown
from wakman.experiments.oracle import Oracle
from wakman.names import DEFAULT_ARMS, DEFAULT_CACHE_TOKENS
from wakman.policies.belady import Belady
from wakman.policies.registry import POLICIES, Arm, ArmSpec, names_admission, parse_arms
from wakman.progress import progress
from wakman.selection.base import Selector, needs_gate
from wakman.selection.monitor import Monitor
from wakman.selection.registry import SELECTORS, Parameters, arm_named, make_selector, names_a_file
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace


class Bound(Enum):
    BELADY = "belady"
    INFINITE = "infinite"


Agent = Arm | Selector | Bound | Oracle
OnChoice = Callable[[float, Arm, Monitor], None]


def make_agent(name: str, arms: tuple[Arm, ...], parameters: Parameters | None = None) -> Agent:
    bounds = [bound.value for bound in Bound]
    if arm := arm_named(name, parameters):
        return arm
    if name in bounds:
        return Bound(name)
    if name == Oracle.name and name not in SELECTORS:
        return Oracle.of(arms, (parameters or {}).get(name, {}))
    if name in SELECTORS or names_a_file(name):
        return make_selector(name, arms, parameters)
    names = [*POLICIES, *SELECTORS, *bounds, Oracle.name]
    raise unknown("agent", name, [*names, "or a selector file's path"])


def replay(
    trace: Trace,
    agent: str | Arm | Selector = "lru",
    cache_tokens: int = DEFAULT_CACHE_TOKENS,
    *,
    timing: Timing | str = "paced",
    layout: Layout = FULL,
    arms: str | Sequence[ArmSpec] = DEFAULT_ARMS,
    guard_seconds: float | None = None,
    **admission: Any,
) -> Int64s:
    """Serve a trace in the simulator, and write nothing.

    Args:
        trace: The requests to serve.
        agent: An arm, a selector, or any name that `compare` takes.
        cache_tokens: The size of the pool, for each cache group.
        timing: A `Timing`, or the name of one.
        layout: The model's cache groups.
        arms: The arms of a selector that is given by name.
        guard_seconds: The patience of the guard over `auto` or a learned selector. 0 turns the
            guard off, and None lets its patience follow the traffic.
        **admission: The settings of admission, such as `max_hold`.

    Returns:
        The hit tokens of each request.

    Raises:
        WakmanError: If an argument is unknown, or does not suit the others.
    """
    require_type("trace", trace, Trace)
    timing = Timing(timing) if isinstance(timing, str) else timing
    replica = ReplicaConfig(
        cache_tokens,
        timing,
        layout,
        admission=AdmissionConfig(**admission),
        guard_seconds=guard_seconds,
    )
    is_made, engine = isinstance(agent, Arm | Selector), SimEngine()
    chosen: Any = agent if is_made else make_agent(str(agent), parse_arms(arms))
    with progress("Replaying"):
        evaluate(chosen, engine, trace, RunSpec(replica))
    return engine.hit_tokens


def arms_of(agent: Agent) -> tuple[Arm, ...]:
    return (agent,) if isinstance(agent, Arm) else getattr(agent, "arms", ())


def spec_for(agent: Agent, spec: RunSpec) -> RunSpec:
    """Return the spec with a gate and a guard only if the agent needs them.

    Raises:
        WakmanError: If the agent cannot run under this spec.
    """
    replica = spec.replica
    if agent is Bound.BELADY and (replica.tier or spec.fleet.replicas > 1):
        raise WakmanError("belady is the bound of one pool, with no CPU tier and no fleet")
    if agent is Bound.BELADY and replica.layout.window_groups:
        raise WakmanError(
            "belady cannot tell which blocks of a sliding window, or which states, a hit will need"
        )
    if agent is Bound.BELADY and replica.timing.batched:
        raise WakmanError(
            "belady needs the order of all requests, which in batched timing its own choices move"
        )
    if isinstance(agent, Selector):
        guard_seconds = replica.guard_seconds if agent.guarded else 0.0
        return spec.with_replica(has_gate=needs_gate(agent), guard_seconds=guard_seconds)
    return spec.with_replica(has_gate=names_admission(arms_of(agent)), guard_seconds=0.0)


def evaluate(
    agent: Agent,
    engine: Engine,
    trace: Trace,
    spec: RunSpec,
    on_choice: OnChoice = lambda now, arm, monitor: None,
) -> int:
    """Serve the whole trace, and return how often the policy changed. The engine has the hits.

    In a fleet, each replica has its own copy of a selector, and `on_choice` follows the first.
    """
    spec = spec_for(agent, spec)
    if agent is Bound.INFINITE:
        spec = spec.with_replica(cache_tokens=_ample_tokens(trace.snapshot(), spec), tier=None)
    if isinstance(agent, Oracle):
        simulator = SimEngine()
        simulator.reset(trace, spec)
        agent = agent.search(simulator)
    engine.reset(trace, spec)
    if isinstance(agent, Selector):
        control = FleetControl(engine, _copies(agent, spec.fleet.replicas))
        control.run(lambda first: on_choice(first.now, first.decision.arm, first.monitor))
        return control.switches
    if agent is Bound.BELADY:
        engine.switch(partial(Belady, trace=engine.served))
    elif isinstance(agent, Arm):
        engine.switch(agent)
    engine.finish()
    return 0


def _copies(selector: Selector, count: int) -> list[Selector]:
    try:
        return [selector] if count == 1 else [deepcopy(selector) for _ in range(count)]
    except TypeError as error:
        name = type(selector).__name__
        raise WakmanError(f"each replica needs a copy of {name}, but {error}") from None


def _ample_tokens(trace: Trace, spec: RunSpec) -> int:
    if spec.load.users:  # Users go through the trace many times, under new hashes.
        probe, tokens = SimEngine(), ample_tokens(trace, FULL)
        probe.reset(trace, spec.with_replica(cache_tokens=tokens, layout=FULL, tier=None))
        trace = probe.trace
    return ample_tokens(trace, spec.replica.layout)
