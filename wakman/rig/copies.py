"""Plays the worker of vLLM's two CPU offload connectors, for the weightless executor.

No byte moves. A store is done at the end of its step, and so is a load unless steps are timed.
"""

import time
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload import metadata as simple


class _Copy(NamedTuple):
    due: float
    job: int | None
    requests: list[str]
    """These wait for it."""


class Copies:
    def __init__(self, seconds_per_block: float) -> None:
        self._seconds_per_block, self._copies = seconds_per_block, list[_Copy]()

    def step(self, orders: Any) -> Any:
        """Take the connector's orders for a step, and return its worker's report on that step."""
        now, pace = time.monotonic(), self._seconds_per_block
        if isinstance(orders, common.OffloadingConnectorMetadata):
            report: Any = common.OffloadingWorkerMetadata
            self._copies += [_Copy(now, number, []) for number in orders.store_jobs]
            for number, job in orders.load_jobs.items():
                due = now + pace * len(job.dst_spec.block_ids) * (not job.sync)
                self._copies.append(_Copy(due, number, [] if job.sync else [job.req_id]))
        elif isinstance(orders, simple.SimpleCPUOffloadMetadata):
            report = simple.SimpleCPUOffloadWorkerMetadata
            if orders.store_event >= 0:
                self._copies.append(_Copy(now, orders.store_event, []))
            if orders.load_event >= 0:
                waiting = orders.load_event_to_reqs[orders.load_event]
                self._copies.append(_Copy(now + pace * len(orders.load_gpu_blocks), None, waiting))
        else:
            return None
        done = [copy for copy in self._copies if copy.due <= now]
        self._copies = [copy for copy in self._copies if copy.due > now]
        jobs = {copy.job: 1 for copy in done if copy.job is not None}
        return KVConnectorOutput(
            finished_recving={name for copy in done for name in copy.requests} or None,
            kv_connector_worker_meta=report(jobs) if jobs else None,
        )
