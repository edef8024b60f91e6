"""Plays the worker of vLLM's two CPU offload connectors, for the weightless executor.

No byte moves. A store is done at the end of its step, and so is a load unless steps are timed.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload import metadata as simple


class _Copy(NamedTuple):
    due: float
    job: int | None
    requests: list[str]
    """The requests that wait for the copy."""


class Copies:
    def __init__(self, block_sizes: Sequence[int]) -> None:
        self._block_sizes = block_sizes
        self._copies: list[_Copy] = []
        self.store_seconds = 0.0
        """A test may have each store take this long."""

    def next_time(self) -> float:
        """Return when the next copy ends."""
        return min((copy.due for copy in self._copies), default=math.inf)

    def hurry(self) -> None:
        """Have every copy end in the next step."""
        self._copies = [copy._replace(due=-math.inf) for copy in self._copies]

    def step(self, metadata: Any, start: float, end: float, per_token: float) -> Any:
        """Take the connector's metadata for a step, and return its worker's output."""
        stored = start + self.store_seconds
        if isinstance(metadata, common.OffloadingConnectorMetadata):
            report: Any = common.OffloadingWorkerMetadata
            self._copies += [_Copy(stored, number, []) for number in metadata.store_jobs]
            for number, job in metadata.load_jobs.items():
                tokens = max(map(mul, job.dst_spec.group_sizes, self._block_sizes))
                due = start + per_token * tokens * (not job.sync)
                self._copies.append(_Copy(due, number, [] if job.sync else [job.req_id]))
        elif isinstance(metadata, simple.SimpleCPUOffloadMetadata):
            report = simple.SimpleCPUOffloadWorkerMetadata
            if metadata.store_event >= 0:
                self._copies.append(_Copy(stored, metadata.store_event, []))
            if metadata.load_event >= 0:
                due = start + per_token * min(self._block_sizes) * len(metadata.load_gpu_blocks)
                self._copies.append(
                    _Copy(due, None, metadata.load_event_to_reqs[metadata.load_event])
                )
        else:
            return None
        awaited = getattr(metadata, "jobs_to_flush", None) or ()  # A worker would wait for these.
        done = [copy for copy in self._copies if copy.due <= end or copy.job in awaited]
        self._copies = [copy for copy in self._copies if copy not in done]
        jobs = {copy.job: 1 for copy in done if copy.job is not None}
        return KVConnectorOutput(
            finished_recving={name for copy in done for name in copy.requests} or None,
            kv_connector_worker_meta=report(jobs) if jobs else None,
        )
