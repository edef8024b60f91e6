"""Reads the recordings of several engines, each with a pool of its own."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Floats, Int64s, offsets_of
from wakman.cache.layout import Layout
from wakman.cache.ragged import gather
from wakman.errors import WakmanError
from wakman.traffic.conversations import renumbered, with_turns
from wakman.traffic.reading import limits
from wakman.traffic.reading.chains import check_blocks
from wakman.traffic.reading.recordings import Recording, files_by_recording, read_recording
from wakman.traffic.recording.recorder import StepLimits
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns, shifted

REPLICAS = ("apart", "merged")
APART = "is replayed on its own pool"


class ReplicaTrace(NamedTuple):
    """The requests that one pool serves. Only a recording gives the optional fields."""

    name: str
    trace: Trace
    cache_tokens: int | None = None
    layout: Layout | None = None
    key_id: str | None = None
    """Recordings with an equal key have hashes that can be compared."""
    started: float = 0.0
    """The trace's time 0, in seconds since the epoch."""
    step_limits: StepLimits | None = None
    hit_tokens: int | None = None
    """The server itself found this many tokens cached."""
    tenants: Int64s | None = None


def read_replicas(
    path: Path, files: Sequence[Path], merged: bool, findings: list[str]
) -> list[ReplicaTrace]:
    replicas: list[ReplicaTrace] = []
    for parts in files_by_recording(files):
        file, *later = parts.values()
        recording = read_recording(file, len(files) > 1, later)
        if len(recording.trace):
            name = file.name if file == path else str(file.relative_to(path))
            replicas.append(_replica(name, file, recording))
            check_blocks(sum(len(replica.trace.hashes) for replica in replicas))
        findings += _describe(file, recording) + _describe_parts(list(parts), file == path)
    if not replicas:
        raise WakmanError(f"{path} holds no requests: the servers had finished none")
    for replica in replicas[1:]:
        first = replicas[0]
        if (replica.trace.block_size, replica.layout) != (first.trace.block_size, first.layout):
            raise WakmanError(
                f"{path}: {first.name} and {replica.name} differ in block size or layout, as "
                "different models do; give each a folder of its own"
            )
    if len(replicas) == 1:
        return replicas
    if not merged:
        findings.append(f"Each of the {len(replicas)} recordings {APART}")
        return replicas
    tokens = max(sum(each.cache_tokens or 0 for each in group) for group in _side_by_side(replicas))
    findings.append(f"The {len(replicas)} recordings are merged, on a pool of {tokens:,} tokens")
    return [_joined(path, replicas)._replace(cache_tokens=tokens)]


def rerouted(path: Path, replicas: Sequence[ReplicaTrace]) -> tuple[ReplicaTrace, int]:
    """Return the traffic that their router got, with the first's pool, and how many ran at once."""
    return _joined(path, replicas), max(map(len, _side_by_side(replicas)))


def _joined(path: Path, replicas: Sequence[ReplicaTrace]) -> ReplicaTrace:
    first = replicas[0]
    for replica in replicas[1:]:
        if replica.key_id != first.key_id or not first.key_id:
            raise WakmanError(
                f"{path}: {first.name} and {replica.name} have different keys, so their hashes "
                "cannot be merged; record with the same WAKMAN_RECORD_KEY"
            )
    trace, order = merge(replicas)
    tenants = tenants_of(replicas)[order]
    return first._replace(name=path.absolute().name, trace=trace, hit_tokens=None, tenants=tenants)


def tenants_of(replicas: Sequence[ReplicaTrace]) -> Int64s:
    return np.concatenate([each.tenants for each in replicas if each.tenants is not None])


def merge(replicas: Sequence[ReplicaTrace]) -> tuple[Trace, Int64s]:
    """Return one trace on the wall clock, and each request's index in the concatenated traces.

    The traces share no session.
    """
    if len(replicas) == 1:
        return replicas[0].trace, np.arange(len(replicas[0].trace))
    origin = min(replica.started for replica in replicas)
    traces = [replica.trace for replica in replicas]
    arrival = np.concatenate([one.trace.arrival + (one.started - origin) for one in replicas])
    if arrival.max() > limits.MAX_SECONDS:
        raise WakmanError(f"{replicas[0].name} and the other recordings span more than a year")
    order = np.argsort(arrival, kind="stable")
    prompts, outputs = (
        np.concatenate([getattr(trace, name) for trace in traces])[order]
        for name in ("prompt_tokens", "output_tokens")
    )
    holds, waits = (_durations(traces, name, order) for name in ("hold_seconds", "waited_seconds"))
    turns = _merged_turns(traces, order)
    counts = np.concatenate([np.diff(trace.offsets) for trace in traces])
    hashes = np.concatenate([trace.hashes for trace in traces])
    hashes = gather(hashes, offsets_of(counts)[order], counts[order])[1]
    sessions = _labels(traces, "sessions", NONE, order)
    if sessions is not None:
        sources = np.repeat(np.arange(len(traces)), list(map(len, traces)))
        sessions = renumbered(sessions, sources[order])
    columns = arrival[order], prompts, outputs, hashes, traces[0].block_size, holds, turns, waits
    priorities = _labels(traces, "priorities", 0, order)
    names = {number: name for trace in traces for number, name in trace.tenant_names.items()}
    tenants = _labels(traces, "tenants", NONE, order)
    trace = Trace(
        *columns, sessions=sessions, priorities=priorities, tenants=tenants, tenant_names=names
    )
    return trace, order


def _labels(traces: Sequence[Trace], name: str, unstated: int, order: Int64s) -> Int64s | None:
    """Join a column that some traces may lack, unless all do."""
    if all(getattr(trace, name) is None for trace in traces):
        return None
    columns = (
        np.full(len(trace), unstated) if (column := getattr(trace, name)) is None else column
        for trace in traces
    )
    return np.concatenate(list(columns))[order]


def _durations(traces: Sequence[Trace], name: str, order: Int64s) -> Floats | None:
    columns = [getattr(trace, name) for trace in traces]
    return None if any(column is None for column in columns) else np.concatenate(columns)[order]


def _merged_turns(traces: Sequence[Trace], order: Int64s) -> Turns | None:
    """If no trace tells its turns, they are best inferred later, across the replicas."""
    if all(trace.turns is None for trace in traces):
        return None
    parts, start = [], 0
    for trace in traces:
        turns = with_turns(trace).turns
        assert turns is not None
        previous, pause, awaited_by = turns
        parts.append((shifted(previous, start), pause, shifted(awaited_by, start)))
        start += len(trace)
    return Turns._make(map(np.concatenate, zip(*parts, strict=True))).reordered(order)


def in_sequence(replicas: Sequence[ReplicaTrace]) -> Trace:
    """Return one trace in which the replicas follow each other and share no block or session."""
    moved, started = [], 0.0
    for index, replica in enumerate(replicas):
        trace = replica.trace
        trace = replace(trace, hashes=trace.hashes ^ index << 40) if index else trace
        moved.append(replica._replace(trace=trace, started=started))
        started += trace.arrival[-1] + 1
    return merge(moved)[0]


def _replica(name: str, file: Path, recording: Recording) -> ReplicaTrace:
    try:
        started = datetime.fromisoformat(recording.header["started"]).timestamp()
    except (KeyError, TypeError, ValueError, OverflowError):
        raise WakmanError(f"{file}: its header needs the date on which it was started") from None
    return ReplicaTrace(
        name,
        recording.trace,
        recording.cache_tokens,
        recording.layout,
        str(recording.header.get("key_id") or "") or None,
        started + recording.first_admitted,
        recording.step_limits,
        int(recording.hit_tokens.sum()),
        recording.tenants,
    )


def _describe(file: Path, recording: Recording) -> list[str]:
    if not len(recording.trace):
        return [f"{file} holds no requests"]
    pool = f"a pool of {recording.cache_tokens:,} tokens in blocks of {recording.trace.block_size}"
    findings = [f"{file}: {recording.trace.outline()}, recorded on {pool}"]
    if recording.shed:
        findings.append(f"The server was too busy to record {recording.shed:,} other requests")
    if recording.cut_short:
        findings.append("The file ends within one more request, which is left out")
    return findings


def _describe_parts(parts: list[int], is_named: bool) -> list[str]:
    first, last = parts[0], parts[-1]
    if not first:
        return []
    if is_named:
        return [f"It is part {first:,} of a recording that rotates; name its folder to read all"]
    findings = [f"It rotates, and its parts {first:,} to {last:,} are read as one"]
    if missing := last - first + 1 - len(parts):
        findings.append(f"Warning: {missing:,} of those parts are missing, so it has a gap")
    return findings


def _side_by_side(replicas: Sequence[ReplicaTrace]) -> list[list[ReplicaTrace]]:
    """Return those that ran as each one ended. A restart is no further replica."""
    ends = [replica.started + replica.trace.arrival[-1] for replica in replicas]
    return [
        [each for each, end in zip(replicas, ends, strict=True) if each.started <= moment <= end]
        for moment in ends
    ]
