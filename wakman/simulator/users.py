"""Lines up a trace's conversations for users, and repeats them as often as a run could need."""

import math

import numpy as np

from wakman.arrays import HASH_FACTOR, NONE, Bools, Floats, Int64s, offsets_of
from wakman.errors import WakmanError
from wakman.jit import kernel
from wakman.traffic.conversations import renumbered
from wakman.traffic.costs import Costs
from wakman.traffic.reading import limits
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns, shifted


def line_up(
    trace: Trace,
    fits: Bools,
    users: int,
    seconds: float,
    costs: Costs,
    seed: int,
    patience: float = math.inf,
    replicas: int = 1,
) -> tuple[Trace, Int64s]:
    """Return the conversations one after another, and each request's place in `trace`.

    Seed 0 keeps their order. There are more than these users could finish on replicas with these
    costs, even if every prompt hit. A turn may also fail, after `patience`. Each time that they
    repeat, they have new hashes and new sessions.
    """
    assert trace.turns is not None
    if np.all(trace.turns.previous == NONE):
        raise WakmanError(
            "load.users needs conversations, and no request of this traffic follows another: it "
            "has no session ids, and no prompt goes on from an earlier one; use load.scale"
        )
    if trace.leaves_at is not None:
        raise WakmanError("this trace has users of its own, who leave; give it no load.users")
    if not fits.any():
        raise WakmanError("no request fits the pool and the model; raise cache.tokens")
    firsts, conversation = np.unique(trace.turns.first_turns(), return_inverse=True)
    if seed:
        conversation = np.random.default_rng(seed).permutation(len(firsts))[conversation]
    order = np.argsort(conversation, kind="stable")
    starts = offsets_of(np.bincount(conversation))
    laps, rest = divmod(
        _needed(trace, fits, conversation, users, seconds, costs, patience, replicas), len(firsts)
    )
    count = laps * len(trace) + int(starts[rest])
    blocks = np.diff(trace.offsets)
    needed_blocks = laps * len(trace.hashes) + int(blocks[order[: starts[rest]]].sum())
    if count > limits.MAX_REQUESTS or needed_blocks > limits.MAX_BLOCKS:
        raise WakmanError(
            f"these users could send {count:,} requests with {needed_blocks:,} blocks, which is "
            "over the limits of a trace; lower load.seconds or load.users"
        )

    lap, place = np.divmod(np.arange(count), len(trace))
    sources = order[place]
    offsets, hashes = trace.chains(sources, blocks[sources])
    for number in range(1, laps + 1):
        first, end = number * len(trace), min((number + 1) * len(trace), count)
        hashes[offsets[first] : offsets[end]] ^= _salt(number)
    previous, pause, awaited_by = (column[place] for column in trace.turns.reordered(order))
    earlier = lap * len(trace)
    lined_up = Trace(
        np.zeros(count),
        trace.prompt_tokens[sources],
        trace.output_tokens[sources],
        hashes,
        trace.block_size,
        turns=Turns(shifted(previous, earlier), pause, shifted(awaited_by, earlier)),
        sessions=None if trace.sessions is None else renumbered(trace.sessions[sources], lap),
        priorities=None if trace.priorities is None else trace.priorities[sources],
        tenants=None if trace.tenants is None else trace.tenants[sources],
        tenant_names=trace.tenant_names,
    )
    return lined_up, sources


def _needed(
    trace: Trace,
    fits: Bools,
    conversation: Int64s,
    users: int,
    seconds: float,
    costs: Costs,
    patience: float,
    replicas: int,
) -> int:
    """Return how many conversations could be begun. All but one of each user's must have ended,
    which takes the users' time and the engine's."""
    assert trace.turns is not None
    decodes = fits * (trace.output_tokens - 1.0)
    reading = costs.per_context * decodes * trace.prompt_tokens
    ends = fits * (costs.latency + costs.floor(1)) + decodes * costs.floor(1) + reading
    ends = ends.clip(max=patience)
    _add_earlier_turns(trace.turns.previous, trace.turns.pause, ends)
    durations = np.zeros(conversation.max() + 1)
    np.maximum.at(durations, conversation, ends)
    work = np.bincount(conversation, costs.per_token * (decodes + fits) + reading)
    work *= patience == math.inf  # A turn that fails may cost the engine nothing.
    by_users = _outlasting(durations.clip(max=seconds), users, users * seconds)
    by_engines = _outlasting(work.clip(max=replicas * seconds), users, replicas * seconds)
    return int(min(by_users, by_engines, 2**40))


def _outlasting(amounts: Floats, left_out: int, total: float) -> float:
    """Return how many of these amounts, repeated in order, exceed a total with any few left out."""
    if not amounts.any():
        return math.inf
    laps, rest = divmod(total + left_out * amounts.max(), amounts.sum())
    return float(laps * len(amounts) + np.searchsorted(np.cumsum(amounts), rest, "right") + 2)


def _salt(lap: int) -> int:
    """Return what changes a lap's hashes. Consecutive ones stay so, which a pool finds faster."""
    return lap * HASH_FACTOR % 2**62 >> 16 << 16


@kernel
def _add_earlier_turns(previous: Int64s, pause: Floats, seconds: Floats) -> None:
    for id_ in range(len(previous)):
        if previous[id_] != NONE:
            seconds[id_] += seconds[previous[id_]] + pause[id_]
