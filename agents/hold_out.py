"""Splits a trace into what a selector trains on, and the parts that it is then judged on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Int64s
from wakman.experiments.scenarios import scenarios_of
from wakman.traffic import Trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.load import Load
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.reading.replicas import ReplicaTrace, in_sequence, merge
from wakman.traffic.scenario import Scenario


class Split(NamedTuple):
    training: Trace
    parts: list[list[Scenario]]
    """Each part has a scenario for each replica. No two parts count the same request, so each is
    one trial of an interval."""


def hold_out(
    traffic: LoadedTraffic, share: float, parts: int = 1, load: Load | None = None
) -> Split | None:
    """Hold out the last `share` of the requests, in up to so many `parts`.

    With the `load` of batched timing, whole conversations are held out, and are served without the
    earlier ones. Otherwise the earlier requests fill the pool. Return None if either side is empty.
    """
    replicas = traffic.replicas
    if load:
        replicas = [each._replace(trace=with_turns(each.trace)) for each in replicas]
    groups = [_groups(each.trace, whole=bool(load)) for each in replicas]
    held = _latest(replicas, groups, share)
    if not 0 < sum(map(len, held)) < sum(len(np.unique(each)) for each in groups):
        return None
    earlier = [
        replica._replace(trace=replica.trace.select(seen))
        for replica, group, late in zip(replicas, groups, held, strict=True)
        if (seen := ~np.isin(group, late)).any()
    ]
    scenarios = scenarios_of(replace(traffic, replicas=replicas))
    for count in range(min(parts, max(map(len, held))), 0, -1):
        by_replica = [
            _parts(scenario, group, late, count, alone=bool(load))
            for scenario, group, late in zip(scenarios, groups, held, strict=True)
            if len(late) >= count
        ]
        # Users need conversations, so a part with none but single turns calls for larger parts.
        if not (load and load.users) or all(_has_later_turns(s) for r in by_replica for s in r):
            break
    return Split(in_sequence(earlier), [list(part) for part in zip(*by_replica, strict=True)])


def _groups(trace: Trace, whole: bool) -> Int64s:
    """Return for each request the first of those that it must stay with."""
    return trace.turns.first_turns() if whole and trace.turns else np.arange(len(trace))


def _latest(replicas: list[ReplicaTrace], groups: list[Int64s], share: float) -> list[Int64s]:
    """Return each replica's groups that begin last, which together have `share` of the requests.

    One moment parts all replicas, so that no group in training begins after one that is judged.
    """
    origin = min(replica.started for replica in replicas)
    firsts, sizes = zip(*(np.unique(each, return_counts=True) for each in groups), strict=True)
    times = [
        replica.trace.arrival[first] + (replica.started - origin)
        for replica, first in zip(replicas, firsts, strict=True)
    ]
    order = np.argsort(np.concatenate(times), kind="stable")
    ends = np.append(0, np.concatenate(sizes)[order].cumsum())
    seen = np.abs(ends - round((1 - share) * ends[-1])).argmin()
    owners = np.repeat(np.arange(len(times)), list(map(len, times)))
    counts = np.bincount(owners[order[:seen]], minlength=len(times))
    return [first[count:] for first, count in zip(firsts, counts, strict=True)]


def _parts(
    whole: Scenario, groups: Int64s, held: Int64s, count: int, alone: bool
) -> list[Scenario]:
    assert isinstance(whole.traffic, Trace)
    stretches = np.array_split(held, count)
    if alone:
        period = float(np.ptp(whole.traffic.arrival[held])) / count
        return [_repeated(_only(whole, np.isin(groups, s)), count, period) for s in stretches]
    return [_only(whole, groups <= s[-1])._replace(first_counted=int(s[0])) for s in stretches]


def _only(scenario: Scenario, requests: Bools) -> Scenario:
    assert isinstance(scenario.traffic, Trace)
    kinds = None if scenario.kinds is None else scenario.kinds[requests]
    return scenario._replace(traffic=scenario.traffic.select(requests), kinds=kinds)


def _repeated(part: Scenario, laps: int, period: float) -> Scenario:
    """Repeat a part with new hashes and sessions, to load the engine as all the parts would."""
    trace = part.traffic
    assert isinstance(trace, Trace)
    trace = replace(trace, arrival=trace.arrival - trace.arrival[0])
    copies = [
        ReplicaTrace(
            part.name, replace(trace, hashes=trace.hashes ^ lap << 40), started=lap * period
        )
        for lap in range(laps)
    ]
    repeated, order = merge(copies)
    kinds = None if part.kinds is None else np.tile(part.kinds, laps)[order]
    return part._replace(traffic=repeated, kinds=kinds)


def _has_later_turns(part: Scenario) -> bool:
    assert isinstance(part.traffic, Trace) and part.traffic.turns
    return bool((part.traffic.turns.previous != NONE).any())
