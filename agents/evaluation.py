"""Runs one agent on one trace. An agent is a fixed arm, a selector or a bound."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from enum import Enum
from functools import partial
from typing import Any

from wakman.agents.oracle import Oracle
from wakman.arrays import Int64s
from wakman.cache.layout import FULL, Layout
from wakman.cache.tier import CpuTier
from wakman.envs.engine import Engine, ample_tokens, check_admission
from wakman.envs.fleet import FleetControl
from wakman.envs.sim_engine import SimEngine
from wakman.errors import WakmanError, check_patience, unknown, whole_number
from wakman.names import DEFAULT_ARMS, DEFAULT_CACHE_TOKENS, MAX_HOLD
from wakman.policies.belady import Belady
from wakman.policies.registry import POLICIES, Arm, ArmSpec, names_admission, parse_arms
from wakman.selection.base import Selector, needs_gate
from wakman.selection.monitor import Monitor
from wakman.selection.registry import SELECTORS, Parameters, arm_named, make_selector, names_a_file
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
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
    max_hold: float = MAX_HOLD,
) -> Int64s:
    """Serve a trace in the simulator, and return each request's hit tokens. It writes nothing.

    `agent` may be anything that `compare` takes. `arms` are for a selector that is given by name.
    `guard_seconds` is the patience of the guard over `auto` or a learned selector; 0 turns it off.
    Without it, the guard follows the traffic.
    """
    timing = Timing(timing) if isinstance(timing, str) else timing
    for name, value, kind in (
        ("trace", trace, Trace),
        ("timing", timing, Timing),
        ("layout", layout, Layout),
    ):
        if not isinstance(value, kind):
            raise WakmanError(f"{name} must be a {kind.__name__}, not {value!r}")
    is_made, engine = isinstance(agent, Arm | Selector), SimEngine()
    chosen: Any = agent if is_made else make_agent(str(agent), parse_arms(arms))
    check_patience(guard_seconds)
    tokens = whole_number("cache_tokens", cache_tokens)
    evaluate(
        chosen,
        engine,
        trace,
        tokens,
        timing,
        layout,
        guard_seconds=guard_seconds,
        max_hold=max_hold,
    )
    return engine.hit_tokens


def arms_of(agent: Agent) -> tuple[Arm, ...]:
    return (agent,) if isinstance(agent, Arm) else getattr(agent, "arms", ())


def _is_gated(agent: Agent) -> bool:
    return needs_gate(agent) if isinstance(agent, Selector) else names_admission(arms_of(agent))


def check_agent(
    agent: Agent,
    layout: Layout,
    timing: Timing,
    tier: CpuTier | None = None,
    fleet: Fleet | None = None,
) -> None:
    if agent is Bound.BELADY and (tier or (fleet and fleet.replicas > 1)):
        raise WakmanError("belady is the bound of one pool, with no CPU tier and no fleet")
    if _is_gated(agent):
        check_admission(timing, MAX_HOLD)
    if agent is Bound.BELADY and layout.window_groups:
        raise WakmanError(
            "belady cannot tell which blocks of a sliding window, or which states, a hit will need"
        )
    if agent is Bound.BELADY and timing.batched:
        raise WakmanError(
            "belady needs the order of all requests, which in batched timing its own choices move"
        )


def evaluate(
    agent: Agent,
    engine: Engine,
    trace: Trace,
    cache_tokens: int,
    timing: Timing,
    layout: Layout = FULL,
    on_choice: OnChoice = lambda now, arm, monitor: None,
    guard_seconds: float | None = None,
    load: Load | None = None,
    seed: int = 0,
    max_hold: float = MAX_HOLD,
    slo: Slo | None = None,
    tier: CpuTier | None = None,
    fleet: Fleet | None = None,
) -> int:
    """Serve the whole trace, and return how often the policy changed. The engine has the hits.

    In a fleet, each replica has its own copy of a selector, and `on_choice` follows the first.
    """
    check_agent(agent, layout, timing, tier, fleet)
    if agent is Bound.INFINITE:
        cache_tokens = _ample_tokens(trace.snapshot(), timing, layout, load, seed, fleet)
        tier = None
    start = (
        trace,
        cache_tokens,
        timing,
        layout,
        load,
        seed,
        max_hold if _is_gated(agent) else None,
        tier,
        fleet,
    )
    if isinstance(agent, Oracle):
        simulator = SimEngine()
        simulator.reset(*start)
        agent = agent.search(simulator, load or Load(), slo or Slo())
    engine.reset(*start)
    if isinstance(agent, Selector):
        guard_seconds = guard_seconds if agent.guarded else 0.0
        control = FleetControl(engine, _copies(agent, engine.fleet.replicas), guard_seconds)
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


def _ample_tokens(
    trace: Trace, timing: Timing, layout: Layout, load: Load | None, seed: int, fleet: Fleet | None
) -> int:
    if load and load.users:  # They go through the trace many times, under new hashes.
        probe = SimEngine()
        probe.reset(trace, ample_tokens(trace, FULL), timing, FULL, load, seed, fleet=fleet)
        trace = probe.trace
    return ample_tokens(trace, layout)
