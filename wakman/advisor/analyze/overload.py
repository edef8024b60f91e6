"""Finds whether a replica keeps up with some traffic, and simulates admission where it does not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from wakman.advisor.analyze.findings import Survey
from wakman.advisor.analyze.overload_findings import COSTS, Backlog, LoadCheck, Served, Stretch
from wakman.advisor.terms import ADMISSION, CLOCK, EVICTION, REPLIES, STOCK
from wakman.arrays import Floats, Int64s, offsets_of
from wakman.cache.layout import Layout
from wakman.control.overload import recomputes_much
from wakman.engines.base import ample_tokens
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import Agent, evaluate
from wakman.experiments.service import service_of
from wakman.policies.registry import LRU
from wakman.selection.auto import Auto
from wakman.selection.monitor import STEP_SECONDS
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import Costs
from wakman.traffic.load import Load, Slo, clock_tick, spread_times
from wakman.traffic.prefill import modelled_prefill
from wakman.traffic.reading.replicas import ReplicaTrace
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

_STRETCH_SECONDS = 300.0
# At half of its capacity an engine queues now and then, but hardly ever for this long.
_STANDING_REQUESTS, _STANDING_SECONDS, _STANDING_WAIT = 30, 10.0, 2.0
_FEWEST_REQUESTS, _LEAST_SHARE = 5, 0.01
_MAX_STEPS = 20_000
_LONGEST_QUEUE = 10_000  # A policy reads the whole queue for each choice, so a longer one is slow.


class ServerSetup(NamedTuple):
    """This set-up is what the load is checked against."""

    pool_tokens: Sequence[int]
    layout: Layout
    timing: Timing
    costs: Costs | None = None
    cost_error: float = 0.0
    is_managed: bool = True
    """A model that wakman leaves stock has no other way to run."""
    is_exact: bool = False
    """Whether to compare the ways on the whole log, however long its queue grows."""


def backlog_of(sent: Floats, started: Floats, requests: int = _STANDING_REQUESTS) -> Backlog | None:
    """Return the standing queues of the requests with these times, or None if they are too few."""
    order = np.argsort(sent, kind="stable")
    sent, waits, emptied = (
        sent[order],
        (started - sent)[order],
        np.maximum.accumulate(started[order]),
    )
    firsts = np.flatnonzero(np.append(True, sent[1:] > emptied[:-1]))
    counts = np.diff(firsts, append=len(sent))
    seconds, waited = emptied[firsts + counts - 1] - sent[firsts], np.add.reduceat(waits, firsts)
    stands = counts >= np.clip(len(sent) // 2, _FEWEST_REQUESTS, requests)
    stands &= (seconds >= _STANDING_SECONDS) & (waited >= _STANDING_WAIT * counts)
    if (count := int(counts[stands].sum())) < _LEAST_SHARE * len(sent):
        return None
    return Backlog(
        count / len(sent), float(waited[stands].sum() / count), float(seconds[stands].max())
    )


def measured_backlog(replica: ReplicaTrace) -> Backlog | None:
    trace = replica.trace
    return None if trace.waited_seconds is None else backlog_of(_sent(trace), trace.arrival)


def check_load(replicas: Sequence[ReplicaTrace], found: Survey, server: ServerSetup) -> LoadCheck:
    """Check the load on the replica whose queue stood longest, or else that prefills most."""
    edges = offsets_of(np.array([len(each.trace) for each in replicas]))[1:-1]
    hits, most = (np.split(found.outcome(name).hits, edges) for name in ("lru", "infinite"))
    are_measured = [
        each.cache_tokens == tokens
        for each, tokens in zip(replicas, server.pool_tokens, strict=True)
    ]
    backlogs = [
        measured_backlog(each) if is_measured else None
        for each, is_measured in zip(replicas, are_measured, strict=True)
    ]

    def pressure(index: int) -> tuple[float, int]:
        backlog, prompts = backlogs[index], replicas[index].trace.prompt_tokens
        return backlog.longest_seconds if backlog else 0.0, int((prompts - hits[index]).sum())

    index = max(range(len(replicas)), key=pressure)
    replica, is_measured = replicas[index], are_measured[index]
    hit_tokens = replica.hit_tokens if is_measured else int(hits[index].sum())
    assert hit_tokens is not None
    prompt_tokens = int(replica.trace.prompt_tokens.sum())
    recomputed = max(int(most[index].sum()) - hit_tokens, 0)
    check = LoadCheck(
        replica.name,
        *_stretches(replica.trace, hits[index], server.costs),
        recomputed / max(prompt_tokens - hit_tokens, 1),
        backlogs[index],
        is_measured,
        recomputes_much(recomputed / prompt_tokens),
    )
    if server.costs is None:
        return check
    limits = replica.step_limits._asdict() if replica.step_limits else {}
    timing = server.timing
    if not timing.batched:
        timing = Timing("batched", **{name: limit for name, limit in limits.items() if limit})
    trace = with_turns(replica.trace).coarsened(found.stride)
    tokens = min(server.pool_tokens[index], 4 * ample_tokens(trace, server.layout))
    trial = _Trial(
        trace.with_replies_rewritten() if found.replies == "rewritten" else trace,
        ReplicaConfig(tokens, replace(timing, costs=server.costs), server.layout),
    )
    stock = trial.run(LRU)
    if check.backlog:
        return _with_ways(check, trial, stock, server)
    # A few users who wait make no long queue, even where the log's pace is out of reach.
    requests = _FEWEST_REQUESTS if check.outruns_costs else _STANDING_REQUESTS
    backlog = _simulated_backlog(stock, requests)
    if is_measured and not backlog:
        return check

    # Each of these unknowns could lighten a load that queues, or add to one that does not.
    unknowns = [COSTS] + [CLOCK] * bool(backlog and clock_tick(trace.arrival))
    other_replies = "intact" if backlog else "rewritten"
    if other_replies in {case.replies for case in found.outcomes} - {found.replies}:
        unknowns.append(REPLIES)

    @cache
    def overturned(*names: str) -> tuple[_Trial, SimEngine] | None:
        other = trial
        if REPLIES in names:
            other = other._replace(trace=trace if backlog else trace.with_replies_rewritten())
        if CLOCK in names:
            other = other._replace(trace=replace(other.trace, arrival=spread_times(trace.arrival)))
        if COSTS in names:
            other = other.slowed((1 + server.cost_error) ** (-1 if backlog else 1))
        engine = other.run(LRU)
        is_same = bool(_simulated_backlog(engine, requests)) == bool(backlog)
        return None if is_same else (other, engine)

    check = replace(check, backlog=backlog, is_measured=False)
    if other_case := overturned(*unknowns):
        alone = [name for name in unknowns if overturned(name)]
        check = replace(check, depends_on=tuple(alone or unknowns))
    queuing = (trial, stock) if backlog else other_case
    return _with_ways(check, *queuing, server) if queuing else check


class _Trial(NamedTuple):
    trace: Trace
    replica: ReplicaConfig

    def slowed(self, factor: float) -> "_Trial":
        timing = self.replica.timing
        slower = replace(timing, costs=timing.costs.scaled(factor))
        return self._replace(replica=replace(self.replica, timing=slower))

    def run(self, agent: Agent) -> SimEngine:
        engine = SimEngine()
        evaluate(agent, engine, self.trace, RunSpec(self.replica))
        return engine


def _with_ways(check: LoadCheck, trial: _Trial, stock: SimEngine, server: ServerSetup) -> LoadCheck:
    """Add what users get from each way to run the server."""
    sent, end = _sent(trial.trace), _time_of_longest_queue(stock)
    if end < sent.max() and not server.is_exact:
        trial = trial._replace(trace=trial.trace.select(sent <= end))
        check, stock = replace(check, served_seconds=end - sent.min()), trial.run(LRU)
    engines, step = {STOCK: stock}, max(STEP_SECONDS, stock.now / _MAX_STEPS)
    if server.is_managed:
        engines[EVICTION] = trial.run(Auto(step_seconds=step))
        engines[ADMISSION] = trial.run(Auto("serving", step_seconds=step))
    return replace(check, served={way: _served(engine) for way, engine in engines.items()})


def _time_of_longest_queue(engine: SimEngine) -> float:
    """Return when more requests first waited than a comparison can afford, or infinity."""
    assert engine.waiting
    progress = engine.waiting.progress[engine.waiting.fits]
    sent, admitted = np.sort(progress["sent"])[_LONGEST_QUEUE:], np.sort(progress["admitted"])
    return float(sent[sent < admitted[: len(sent)]].min(initial=np.inf))


def _served(engine: SimEngine) -> Served:
    row = service_of(engine, Load(), Slo()).columns
    return Served(
        60 * row["turns"] / row["seconds"],
        row["good_turns"] / row["turns"],
        float(engine.hit_tokens.sum() / engine.trace.prompt_tokens.sum()),
        *(row[name] for name in Served._fields[3:]),
    )


def _simulated_backlog(engine: SimEngine, requests: int) -> Backlog | None:
    assert engine.waiting
    progress = engine.waiting.progress[engine.waiting.fits]
    # The queue for admission may empty though the prefills never end.
    return (
        backlog_of(progress["sent"], progress["first_token"], requests) if len(progress) else None
    )


def _sent(trace: Trace) -> Floats:
    return trace.arrival if trace.waited_seconds is None else trace.arrival - trace.waited_seconds


def _stretches(trace: Trace, hits: Int64s, costs: Costs | None) -> tuple[Stretch, Stretch]:
    """Return the whole log, and the five minutes of it that need the most prefill."""
    order = np.argsort(sent := _sent(trace), kind="stable")
    sent, prompts, hits = sent[order], trace.prompt_tokens[order], hits[order]
    sums, span = offsets_of(prompts - hits), max(float(sent[-1] - sent[0]), 1.0)

    def stretch(first: int, end: int, seconds: float) -> Stretch:
        part = slice(first, end)
        prefill = modelled_prefill(costs, prompts[part], hits[part])[0] if costs else None
        return Stretch(seconds, end - first, int(sums[end] - sums[first]), prefill)

    ends = np.searchsorted(sent, sent + _STRETCH_SECONDS)
    first = int(np.argmax(sums[ends] - sums[:-1]))
    return stretch(0, len(sent), span), stretch(
        first, int(ends[first]), min(span, _STRETCH_SECONDS)
    )
