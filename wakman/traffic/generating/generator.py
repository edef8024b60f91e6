"""Generates a trace from a workload and a seed: Poisson starts of conversations, and their turns.

One seed gives the same requests at every block size, whether replies return intact or not.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wakman.arrays import Floats, Int64s, offsets_of
from wakman.errors import WakmanError, require_positive
from wakman.traffic.conversations import previous_in_group
from wakman.traffic.generating.chains import DrawnRequests, first_hashes, trace_of
from wakman.traffic.generating.coding import generate_coding
from wakman.traffic.generating.distribution import Distribution
from wakman.traffic.generating.workload import ADDED_WORKLOADS, Conversations, Workload, mix_shares
from wakman.traffic.kinds import AGENTIC
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import turns_of

_RANDOM_MIX_CONCENTRATION = 0.7  # Below 1, mixes near the triangle's edges are common.


def generate(
    workload: Workload, seed: int, mix: str | None = None, timing: Timing | None = None
) -> Trace:
    """Generate a workload's trace. The same arguments give the same trace.

    Args:
        workload: The traffic to generate.
        seed: A whole number, 0 or more.
        mix: The percentages of single-turn, multi-turn and agentic traffic, such as `70-0-30`. With
            None, the workload draws one of its mixes, or drifts among them.
        timing: The timing that says when each reply ends, by default `paced`. Under `batched`, a
            conversation that starts within the workload's `seconds` is kept whole.

    Returns:
        The requests, in order of arrival.

    Raises:
        WakmanError: If the workload is unknown, is a suite of scenarios or makes no request, or if
            `seed` or `mix` does not suit it.
    """
    return generate_with_kinds(workload, seed, mix, timing)[0]


def generate_with_kinds(
    workload: Workload, seed: int, mix: str | None = None, timing: Timing | None = None
) -> tuple[Trace, Int64s | None]:
    """Return the trace, and each request's index in `KINDS` if known, which no agent may see."""
    return generate_named(workload, seed, mix, timing)[:2]


def generate_named(
    workload: Workload, seed: int, mix: str | None = None, timing: Timing | None = None
) -> tuple[Trace, Int64s | None, str | None]:
    """Return the trace, the requests' kinds, and the name of the mix if the trace stays on one."""
    require_positive("seed", seed, or_zero=True)
    workload.check_name()
    if workload.suite:
        raise WakmanError(
            f"{workload.name} is many scenarios, each with its own pool and costs, and no one "
            "trace; `compare`, `train` and the environment take it"
        )
    percentages = [] if mix is None else np.rint(100 * mix_shares(mix)).astype(int).tolist()
    rng = np.random.default_rng([seed, len(percentages), *percentages])
    if make_trace := ADDED_WORKLOADS.get(workload.name):
        trace = make_trace(workload, rng, **workload.parameters)
        if not (
            isinstance(trace, Trace) and len(trace) and trace.block_size == workload.block_size
        ):
            raise WakmanError(
                f"{workload.name} must return a Trace, in blocks of workload.block_size"
            )
        return trace, None, None
    if workload.jitter:
        workload = _jittered(workload, rng)
    if workload.intact_share and rng.random() < workload.intact_share:
        workload = replace(workload, replies="intact")
    timing = timing or Timing()
    if workload.coding.enabled:
        if mix is not None:
            raise WakmanError(f"a workload of coding agents has no mix, so it cannot take {mix}")
        trace = generate_coding(workload, timing, rng)
        return trace, np.full(len(trace), AGENTIC), None
    times, shares = mix_schedule(workload, rng, mix)
    parts = []
    for index, kind in enumerate((workload.single, workload.multi, workload.agentic)):
        # Starts are a Poisson process at the full rate, thinned to the kind's current share.
        count = rng.poisson(workload.rate / kind.turns.typical() * workload.seconds)
        starts = rng.uniform(0, workload.seconds, count)
        starts = starts[rng.random(count) < np.interp(starts, times, shares[:, index])]
        parts.append(_converse(kind, starts, workload, timing, rng))

    drawn, pauses = zip(*parts, strict=True)
    requests = DrawnRequests._make(map(np.concatenate, zip(*drawn, strict=True)))
    order = np.argsort(requests.arrival, kind="stable")
    requests = requests.take(order)
    turns = turns_of(previous_in_group(requests.conversation_hash), np.concatenate(pauses)[order])
    trace = trace_of(requests, turns, workload, timing)
    kinds = np.repeat(np.arange(len(parts)), [len(part.arrival) for part in drawn])
    stays_on = (name for name in workload.mixes if np.all(shares == mix_shares(name)))
    return trace, kinds[order[: len(trace)]], next(stays_on, mix)


def mix_schedule(
    workload: Workload, rng: np.random.Generator, mix: str | None = None
) -> tuple[Floats, Floats]:
    """Return times, and the three shares at each. Between two times the shares change linearly."""
    times = [0.0]
    shares = [_draw_mix(workload, rng, None) if mix is None else mix_shares(mix)]
    drift = workload.drift
    if mix is None and rng.random() < drift.share:
        moved_at = rng.uniform(drift.min_seconds, drift.max_seconds)
        while moved_at < workload.seconds:
            period = rng.uniform(drift.min_seconds, drift.max_seconds)
            ramp = period if rng.random() < drift.gradual_share else 0.0
            times += [moved_at, moved_at + ramp]
            shares += [shares[-1], _draw_mix(workload, rng, shares[-1])]
            moved_at += period
    return np.array(times), np.array(shares)


def _draw_mix(workload: Workload, rng: np.random.Generator, current: Floats | None) -> Floats:
    if not workload.mixes:
        return rng.dirichlet([_RANDOM_MIX_CONCENTRATION] * 3)
    mixes = [mix_shares(mix) for mix in workload.mixes]
    others = [mix for mix in mixes if current is None or np.any(mix != current)] or mixes
    return others[rng.integers(len(others))]


def _jittered(workload: Workload, rng: np.random.Generator) -> Workload:
    def vary(kind: Conversations) -> Conversations:
        names = ["system_prompt", "gap", "new_input", "output"]
        if kind.turns.typical() > 1:  # Single-turn traffic must stay so.
            names.append("turns")
        factors = rng.lognormal(0, workload.jitter, len(names))
        return replace(
            kind,
            **{
                name: getattr(kind, name).scaled(factor)
                for name, factor in zip(names, factors, strict=True)
            },
        )

    return replace(
        workload,
        rate=workload.rate * rng.lognormal(0, workload.jitter),
        service_seed=int(rng.integers(2**32, 2**62)),
        single=vary(workload.single),
        multi=vary(workload.multi),
        agentic=vary(workload.agentic),
    )


def _converse(
    kind: Conversations,
    starts: Floats,
    workload: Workload,
    timing: Timing,
    rng: np.random.Generator,
) -> tuple[DrawnRequests, Floats]:
    """Return the requests of conversations that start at these times, and the pause before each."""

    def lengths(distribution: Distribution, count: int, source: np.random.Generator) -> Int64s:
        return distribution.tokens(source, count, workload.length_scale)

    count = len(starts)
    if kind.services:
        weights = (np.arange(1, kind.services + 1) + kind.service_offset) ** -kind.service_exponent
        service = rng.choice(kind.services, count, p=weights / weights.sum())
        service_rng = np.random.default_rng(workload.service_seed)
        system = lengths(kind.system_prompt, kind.services, service_rng)[service]
        service_hash = first_hashes(rng, kind.services)[service]
    else:
        system, service_hash = lengths(kind.system_prompt, count, rng), first_hashes(rng, count)
    system[rng.random(count) < kind.no_system_prompt_share] = 0

    turns = kind.turns.counts(rng, count)
    conversation = np.repeat(np.arange(count), turns)
    first_turn = offsets_of(turns)[conversation]
    new_input = lengths(kind.new_input, len(conversation), rng)
    output = lengths(kind.output, len(conversation), rng)
    turn_seconds = timing.prefill_seconds + timing.seconds_per_token * output
    gaps = kind.gap.draw(rng, len(conversation))
    turn_seconds += gaps

    def before_turn(amounts: NDArray[Any]) -> NDArray[Any]:
        earlier = np.cumsum(amounts) - amounts
        return earlier - earlier[first_turn]

    requests = DrawnRequests(
        arrival=starts[conversation] + before_turn(turn_seconds),
        prompt_tokens=system[conversation] + before_turn(new_input + output) + new_input,
        output_tokens=output,
        shared_tokens=system[conversation],
        service_hash=service_hash[conversation],
        conversation_hash=first_hashes(rng, count)[conversation],
        reply_hash=first_hashes(rng, len(conversation)),
    )
    return requests, np.where(first_turn == np.arange(len(gaps)), 0, np.roll(gaps, 1))
