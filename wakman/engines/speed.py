"""How fast the users of a run get on, relative to an idle server. docs/benchmark.md has the why.

    a turn's idle time = its pause + its time alone on an engine that has kept its conversation
    a group's speed    = the idle time of its finished turns / all the time that its turns took
    a run's speed      = the weighted geometric mean of its groups' speeds

A *group* is one user, or else the short conversations of one tenant, kind and size. Within a group
each second counts alike, so to write off a late request gains nothing. Between groups the mean is
that of proportional fairness (Kelly, 1997), so to starve one costs more than the others gain.
"""

import math
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Floats, Int64s, Records
from wakman.engines.base import Engine
from wakman.jit import gil_kernel, kernel
from wakman.simulator.load import WaitingLoad
from wakman.traffic.costs import Costs, load_costs
from wakman.traffic.trace import Trace

_USER_TURNS = 20  # A conversation with this many turns is a user, and so a group by itself.
_SLOW_PAUSE = 30.0  # A longer mean pause is taken for a person's, and a shorter one for a tool's.
_SIZE_STEP = 4
_HEAD_START = 1.0  # Each group begins with a second at full speed, so that no speed is 0.


class Standing(NamedTuple):
    """For each group, the two sums of its speed."""

    earned: Floats
    spent: Floats


class Speeds:
    """The speeds in one run, for an engine in batched timing that has just been reset."""

    def __init__(self, engine: Engine) -> None:
        load, trace = engine.waiting, engine.trace
        assert load
        self._load, self._end = load, float(engine.clients.end)
        new_tokens = trace.prompt_tokens - _kept_tokens(trace)
        self._alone = _seconds_alone(trace, new_tokens, load_costs(engine.config.timing.costs))
        if load.users:
            self._groups, weights = load.progress["user"], self._end - load.starts
        else:
            self._groups = _groups_of(trace, load)
            counted = _sent_when_idle(trace, load, self._alone, self._end) & load.fits
            # A group that takes much of the engine must weigh much, or its removal would pay.
            turns, tokens = (
                np.bincount(self._groups, amounts * counted)
                for amounts in (1.0, new_tokens + trace.output_tokens)
            )
            weights = turns / max(turns.sum(), 1) + tokens / max(tokens.sum(), 1)
        self.weights = weights / (weights.sum() or 1)
        """The groups' weights, which no policy can change."""
        # A failed turn is charged its client's patience again, so that to refuse it never pays.
        self._failure = load.timeout * (load.retries + 1) if load.timeout < math.inf else 0.0

    def standing(self, now: float = math.inf) -> Standing:
        """Return the sums at `now`, up to which the engine must have served."""
        load, sums = self._load, Standing(*np.full((2, len(self.weights)), _HEAD_START))
        turns = load.progress, load.fits, self._groups, load.pause, self._alone
        _add_up(*turns, self._failure, float(min(now, self._end)), *sums)
        return sums

    def log_speed(self, standing: Standing) -> float:
        return float(self.weights @ np.log(standing.earned / standing.spent))

    def log_speed_at(self, now: float = math.inf) -> float:
        return self.log_speed(self.standing(now))


def speed_of(engine: Engine) -> float:
    """Return the speed of a finished run, in which 1 is that of an idle server."""
    return math.exp(Speeds(engine).log_speed_at())


def _kept_tokens(trace: Trace) -> Int64s:
    """Return the tokens that each prompt has in common with the turn before it."""
    assert trace.turns
    blocks = (trace.prompt_tokens - 1) // trace.block_size
    _cut_to_common(trace.hashes, trace.offsets, trace.turns.previous, blocks)
    return blocks * trace.block_size


def _seconds_alone(trace: Trace, new_tokens: Int64s, costs: Costs) -> Floats:
    prompts, decodes = trace.prompt_tokens, trace.output_tokens - 1
    prefill = np.maximum(costs.per_token * new_tokens + costs.step, costs.floor(1))
    prefill += costs.per_pair * new_tokens * (prompts - new_tokens / 2)
    step = costs.floor(1) + costs.per_context * (prompts + decodes / 2)
    return costs.latency + prefill + decodes * step


def _groups_of(trace: Trace, load: WaitingLoad) -> Int64s:
    first, count = load.conversation, len(trace)
    turns, longest = np.bincount(first, minlength=count), np.ones(count, np.int64)
    np.maximum.at(longest, first, trace.prompt_tokens)
    is_slow = np.bincount(first, load.pause, count) >= _SLOW_PAUSE * (turns - 1)
    kind, size = (turns > 1) * (1 + is_slow), np.emath.logn(_SIZE_STEP, longest).astype(np.int64)
    classes = (load.progress["tenant"] * 64 + size) * 3 + kind
    names = np.where(turns >= _USER_TURNS, -1 - np.arange(count), classes)
    return np.unique(names[first], return_inverse=True)[1]


def _sent_when_idle(trace: Trace, load: WaitingLoad, alone: Floats, end: float) -> Bools:
    assert trace.turns
    sent = np.zeros(len(trace))
    sent[load.first_turns] = load.starts
    _follow_turns(*trace.turns, alone, sent)
    return sent < np.minimum(load.leaves_at, end)


@kernel
def _cut_to_common(hashes: Int64s, offsets: Int64s, previous: Int64s, blocks: Int64s) -> None:
    for id_ in range(len(blocks)):
        other, common = previous[id_], 0
        most = 0 if other == NONE else min(blocks[id_], offsets[other + 1] - offsets[other])
        while common < most:  # Hashes are chained, so a bisection finds where two chains part.
            middle = (common + most) // 2
            if hashes[offsets[id_] + middle] == hashes[offsets[other] + middle]:
                common = middle + 1
            else:
                most = middle
        blocks[id_] = common


@kernel
def _follow_turns(
    previous: Int64s, pause: Floats, awaited_by: Int64s, alone: Floats, sent: Floats
) -> None:
    for id_ in range(len(sent)):
        if previous[id_] != NONE:
            sent[id_] = max(sent[id_], sent[previous[id_]] + alone[previous[id_]]) + pause[id_]
        if awaited_by[id_] != NONE:
            sent[awaited_by[id_]] = max(sent[awaited_by[id_]], sent[id_] + alone[id_])


@gil_kernel
def _add_up(
    progress: Records,
    fits: Bools,
    groups: Int64s,
    pause: Floats,
    alone: Floats,
    failure: float,
    now: float,
    earned: Floats,
    spent: Floats,
) -> None:
    for id_ in range(len(progress)):
        own, group = progress[id_], groups[id_]
        if own["sent"] < now and fits[id_]:
            has_ended = own["finished"] <= now
            spent[group] += pause[id_] + min(own["finished"], now) - own["sent"]
            if has_ended and own["has_failed"]:
                spent[group] += failure
            else:
                earned[group] += pause[id_] + alone[id_] * has_ended
