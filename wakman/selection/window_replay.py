"""Serves a window of past requests again in batched timing, which can value an admission policy."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from wakman.admission.gate_handle import Gate
from wakman.arrays import Floats, Int64s
from wakman.cache.events import ADMIT, FINISH, Events
from wakman.cache.layout import group_count
from wakman.cache.pool import Pool
from wakman.cache.size import Shape, ample_blocks
from wakman.policies.registry import Arm
from wakman.selection.monitor import Monitor
from wakman.simulator.load import WaitingLoad
from wakman.simulator.parts import ReplicaParts
from wakman.simulator.simulation import Simulator
from wakman.traffic.conversations import with_turns
from wakman.traffic.costs import load_costs
from wakman.traffic.trace import Trace

MAX_HASHES = 2**24  # 128 MB. A busier window keeps its latest requests.


class Window:
    """The requests that have ended since the last `take`, each as a recording would have it."""

    def __init__(self) -> None:
        self._starts: dict[int, tuple[float, float]] = {}
        """When each running request was admitted, and how long it had waited."""
        self._earlier: dict[int, tuple[float, float]] = {}
        """The same times, for requests that were admitted in the previous window."""
        self._ended: deque[tuple[tuple[float, int, int, float, float], Int64s]] = deque()
        self._hashes = 0

    def follow(self, events: Events, waits: Floats) -> None:
        columns = ["time", "kind", "request", "prompt_tokens", "computed_tokens"]
        for index, (time, kind, number, prompt, computed) in enumerate(
            events.records[columns].tolist()
        ):
            if kind == ADMIT:
                self._starts[number] = time, waits[index]
            elif kind == FINISH and (
                start := self._starts.pop(number, None) or self._earlier.get(number)
            ):
                admitted, waited = start
                chain = events.hashes[events.offsets[index] : events.offsets[index + 1]].copy()
                row = admitted, prompt, computed - prompt, max(time - admitted, 0), waited
                self._ended.append((row, chain))
                self._hashes += len(chain)
        while self._hashes > MAX_HASHES and len(self._ended) > 1:
            self._hashes -= len(self._ended.popleft()[1])

    def take(self, block_size: int) -> Trace | None:
        """Return the window as a trace that starts at 0, and begin the next."""
        ended = [
            (row, chain)
            for row, chain in sorted(self._ended, key=lambda request: request[0])
            if row[2] >= 0 and len(chain) == (row[1] + row[2]) // block_size
        ]
        self._ended, self._hashes = deque(), 0
        # A server tells of no end if a preempted request is aborted, so old starts must go.
        self._earlier, self._starts = self._starts, {}
        if not ended:
            return None
        rows, chains = zip(*ended, strict=True)
        admitted, prompts, outputs, held, waited = map(np.array, zip(*rows, strict=True))
        arrival, waited = admitted - (admitted - waited.clip(0)).min(), waited.clip(0)
        hashes = np.concatenate(chains)
        trace = Trace(
            arrival, prompts, outputs, hashes, block_size, hold_seconds=held, waited_seconds=waited
        )
        # A reply's last token is never computed, so no event counts it.
        return with_turns(trace).with_outputs(outputs + 1)


def good_shares(trace: Trace, arms: Sequence[Arm], monitor: Monitor, slo_ttft: float) -> Floats:
    """Return the share of a trace that an empty engine starts within the SLO under each arm.

    Each arm gets as long as the live engine took, and a later turn waits for the reply before it.
    """
    assert monitor.model and trace.hold_seconds is not None
    (timing, admission), shares = monitor.model, np.zeros(len(arms))
    end = float((trace.arrival + trace.hold_seconds).max())
    layout, size = monitor.layout, trace.block_size
    ample = ample_blocks(layout, size, trace.ample_blocks, len(trace))
    blocks = min(monitor.capacity, 4 * ample) * group_count(layout)
    longest = Shape(blocks, size, layout).longest_request(timing.max_num_batched_tokens)
    fits = trace.prompt_tokens + trace.output_tokens <= longest - size * (not layout.window_groups)
    for index, arm in enumerate(arms):
        pool = Pool(blocks, size, arm.eviction, layout=layout)
        gate = Gate(pool.compiled, len(trace), admission, timing.max_num_batched_tokens)
        gate.switch(arm.admission)
        load = WaitingLoad(trace, fits, 0, load_costs(timing.costs).latency)
        Simulator(trace, [ReplicaParts(pool, gate=gate)], timing, load).advance(end)
        answered = load.progress[load.progress["first_token"] <= end]
        shares[index] = np.count_nonzero(answered["first_token"] - answered["sent"] <= slo_ttft)
    return shares / len(trace)
