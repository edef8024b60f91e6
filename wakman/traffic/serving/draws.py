"""The training distribution, `workload=serving-random`: a server and its traffic for each seed.

Costs, pool, lengths, pauses and rates are all drawn from ranges, so no draw is one of the suite's.
Some draws have a CPU tier, a hybrid model, rollouts, tenants or clients that time out.
"""

import math
from dataclasses import replace

import numpy as np

from wakman.errors import require_positive, whole_number
from wakman.traffic.costs import REFERENCE, REQUIRED_TERMS, Costs
from wakman.traffic.generating.blends import Stream
from wakman.traffic.generating.workload import Workload
from wakman.traffic.load import Load
from wakman.traffic.scenario import Scenario
from wakman.traffic.serving.suite import BLOCK_SIZE, FAST, HYBRID, as_tenants, in_phases, rollouts

DRAW_PREFIX = "random-"

_POOLS = (400_000, 2_000_000)
_AGENTS_A_MILLION = (9, 64)  # Agents for each million tokens of pool, on the slowest engine.
_WORKERS_A_MILLION = (8, 24)
_LOADS = (0.65, 1.8)  # Multiples of a rate that the slowest engine can just about serve.
_PHASES, _PHASE_SECONDS = (1, 1, 1, 2, 3), (1500, 2700)
_MIN_SECONDS = 1200
_JITTER = 0.25
_TIERS, _TIMEOUTS = (1.5, 4.0), (60.0, 300.0)  # A tier's size is a multiple of its pool's.
_SPECIAL = 0.08  # The chance of each of a tier, a hybrid, rollouts, tenants and timeouts.
_HYBRID_ROOM = 2.0  # States take little of their groups' share, so a hybrid pool holds more.


def draw_scenario(seed: int) -> Scenario:
    """Draw a scenario of `serving-random`: a pool, an engine's costs and a blend of traffic.

    Args:
        seed: A whole number, 0 or more, which fixes the scenario. Each run draws its own requests.

    Returns:
        The scenario `random-SEED`, which an environment in batched timing takes as `traffic`.

    Raises:
        WakmanError: If the seed is not a whole number of 0 or more.
    """
    require_positive("seed", whole_number("seed", seed), or_zero=True)
    rng = np.random.default_rng([seed, 1])
    costs, cache_tokens = _draw_costs(rng), round(_log_uniform(rng, _POOLS))
    count = int(rng.choice(_PHASES))
    speed = REFERENCE.per_token / costs.per_token
    lengths = rng.uniform(*_PHASE_SECONDS, count) if count > 1 else np.array([3600.0])
    # A fast engine settles sooner, and an hour of it takes far longer to simulate.
    lengths = (lengths / max(speed, 1) ** 0.5).round(-1).clip(_MIN_SECONDS).tolist()
    has_tier, is_hybrid, has_tenants, times_out = (rng.random(4) < _SPECIAL).tolist()
    phases = [_draw_phase(rng, cache_tokens, speed, has_tenants) for _ in lengths]
    scenario = Scenario(f"{DRAW_PREFIX}{seed}", in_phases(phases, lengths), costs=costs)
    if is_hybrid:
        cache_tokens, scenario = (
            round(cache_tokens / _HYBRID_ROOM),
            scenario._replace(layout=HYBRID),
        )
    elif has_tier:
        times = _log_uniform(rng, _TIERS)
        scenario = scenario._replace(cpu_tokens=round(cache_tokens * times**0.5))
        cache_tokens = round(cache_tokens / times**0.5)
    if times_out:
        scenario = scenario._replace(load=Load(timeout=_log_uniform(rng, _TIMEOUTS), stream=False))
    return scenario._replace(cache_tokens=cache_tokens)


def _draw_costs(rng: np.random.Generator) -> Costs:
    """Draw an engine between the suite's two or a little beyond, with the slow ones more often."""
    share = 1.3 * rng.random() ** 1.7 - 0.15
    dense = {
        name: getattr(REFERENCE, name) ** (1 - share) * getattr(FAST, name) ** share
        for name in REQUIRED_TERMS
    }
    terms = {name: value * rng.lognormal(0, _JITTER) for name, value in dense.items()}
    experts = FAST.experts * rng.uniform(0, 1.5) * (share > 0.4)
    terms["per_loaded"] = REFERENCE.per_loaded * rng.lognormal(0, _JITTER)
    return Costs(**terms, experts=experts, expert_share=FAST.expert_share)


def _draw_phase(
    rng: np.random.Generator, cache_tokens: int, speed: float, has_tenants: bool
) -> list[Stream]:
    """Draw rollouts, agents, a mix, or the last two. Together they share the engine."""
    if rng.random() < _SPECIAL:
        workers = cache_tokens / 1e6 * speed**0.25 * _log_uniform(rng, _WORKERS_A_MILLION)
        return [rollouts(math.ceil(workers), min(rng.lognormal(0, _JITTER), 1.5))]
    share = float(rng.choice([1.0, 0.0, rng.uniform(0.3, 0.8)], p=[0.4, 0.35, 0.25]))
    agents = share * cache_tokens / 1e6 * speed**0.25 * _log_uniform(rng, _AGENTS_A_MILLION)
    rate = (1 - share) * Workload.rate * speed**0.8 * _log_uniform(rng, _LOADS)
    streams = [Stream(_draw_agents(rng), math.ceil(agents))] if agents else []
    if rate:
        mixes = Workload("random", rate=rate, jitter=0.6 * _JITTER, block_size=BLOCK_SIZE)
        streams.append(Stream(replace(mixes, drift=Workload().drift)))
    if has_tenants and len(streams) == 1:
        streams.append(Stream(_draw_agents(rng), int(rng.integers(1, 5))))
    return as_tenants(*streams) if has_tenants else streams


def _draw_agents(rng: np.random.Generator) -> Workload:
    workload = Workload("coding-agents", block_size=BLOCK_SIZE, intact_share=0.3)
    lengths, pauses, outputs, inputs, turns = rng.lognormal(0, _JITTER, 5).tolist()
    coding, main = workload.coding, workload.coding.main
    main = replace(
        main,
        tool_pause=main.tool_pause.scaled(pauses),
        output=main.output.scaled(outputs),
        new_input=main.new_input.scaled(inputs),
        turns=main.turns.scaled(turns),
    )
    coding = replace(coding, main=main, human_share=rng.uniform(0.15, 0.55))
    return replace(workload, coding=coding, length_scale=min(lengths, 1.5))


def _log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    return math.exp(rng.uniform(*np.log(bounds)))
