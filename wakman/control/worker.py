"""The thread that runs the controller, behind a bounded queue."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wakman.cache.events import ADMIT, FINISH
from wakman.control.controller import Decision, OperatorCommand
from wakman.control.live import LiveControl
from wakman.control.log import logger
from wakman.control.overload import advice_on
from wakman.control.predictor_keeper import PredictorKeeper
from wakman.control.record_writer import RecordWriter
from wakman.control.samples import Counts, Sample
from wakman.traffic.recording.recorder import Recorder

QUEUE_BLOCKS = 1_000_000
"""The most block hashes that may wait. Each sample counts as `_SAMPLE_BLOCKS` more."""

_SAMPLE_BLOCKS = 10
# Each batch costs several turns with the GIL. These bound how long its Python then keeps that.
_BATCH_BLOCKS, _BATCH_SAMPLES = 100_000, 1000
# A round of work has a fixed cost, so it waits for a step's end, a lull or this long.
_ROUND_SECONDS = 30.0
_LULL_SECONDS = 2.0
_JUST_BEGUN_SECONDS = 1.0
_LOG_SECONDS = 600.0
_STOP_SECONDS = 5.0


class Worker:
    """Takes the slow work off the scheduler's thread.

    That thread calls `put`, sets `command`, and reads `decision`, `report` and `failure`. Each of
    those is replaced whole, so neither thread ever waits for the other.
    """

    def __init__(
        self,
        control: LiveControl,
        recorder: Recorder | None,
        clock: Callable[[], float],
        keeper: PredictorKeeper,
        way_to_admit: Callable[[], str] = lambda: "",
    ) -> None:
        self.keeper, self._way_to_admit, self._warn_at = keeper, way_to_admit, -math.inf
        self.control, self.recorder, self._clock = control, recorder, clock
        self.command: OperatorCommand = control.controller.decision.command
        self._writer = RecordWriter(recorder) if recorder else None
        self._counted = self._counts_when_shed = Counts()
        self._has_gap = False
        self.report: dict[str, Any] = self._new_report()
        self.failure: Exception | None = None
        self.shed = 0
        """Requests that the shadows and the recording never saw."""
        self._queue: deque[Sample] = deque()
        self._put_blocks = self._taken_blocks = self._shed_seen = 0
        self._round_at, self._log_at = 0.0, clock() + _LOG_SECONDS
        self._stopping = self._hurried = False
        self._wake, self._working = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="wakman", daemon=True)

    @property
    def decision(self) -> Decision:
        return self.control.controller.decision

    def start(self) -> None:
        self._thread.start()

    def stop(self, wait: bool) -> None:
        """What is queued is still recorded and digested."""
        self._stopping = True
        self._wake.set()
        if self._writer:
            self._writer.stop(wait)
        if wait and self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    def put(self, sample: Sample) -> None:
        """A request is shed whole or not at all, so that no shadow holds its blocks for good."""
        now, kind = sample.record[:2]
        waiting = self._put_blocks - self._taken_blocks
        if kind == ADMIT and waiting >= QUEUE_BLOCKS:
            sample.visit.shed = True
            self.shed += 1
            self._counts_when_shed = sample.visit.counts
        if sample.visit.shed:
            return
        if kind == FINISH and self._writer:
            self._writer.put(sample, self.shed)
        self._put_blocks += len(sample.keys) + _SAMPLE_BLOCKS
        self._queue.append(sample)
        if now >= self._round_at or waiting >= QUEUE_BLOCKS // 8:
            self._wake.set()

    def note_gap(self) -> None:
        """The shadows have missed some traffic, and need a while to be comparable again."""
        self._has_gap = True

    def hurry(self) -> None:
        self._hurried = True
        self._wake.set()

    def catch_up(self, whole: bool = True) -> None:
        """Do all that is due, on the calling thread.

        Unless `whole`, the few samples of a step that has only just begun wait for the next round.
        """
        if self._writer and threading.current_thread() is not self._thread:
            self._writer.flush()
        with self._working:
            now, until = self._clock(), math.inf  # Every earlier sample is in the queue by now.
            if not whole and 0 <= now - self.control.next_choice < _JUST_BEGUN_SECONDS:
                until = self.control.next_choice
            self._round_at = now + _ROUND_SECONDS
            self.control.controller.obey(self.command)
            self._counted = max(self._counted, self._counts_when_shed)
            for batch in self._batches(until):
                shedding, self._shed_seen = self.shed > self._shed_seen, self.shed
                shedding, self._has_gap = shedding or self._has_gap, False
                self.control.digest(batch, batch[-1].record[0], shedding)
                self._counted = max(self._counted, *(sample.visit.counts for sample in batch))
            self.control.digest([], min(now, self._queue[0].record[0]) if self._queue else now)
            self._round_at = min(self._round_at, self.control.next_choice)
            self.report = self._new_report()
            if (advice := self.report["load"]["advice"]) and now >= self._warn_at:
                self._warn_at = now + _LOG_SECONDS
                logger.warning("wakman finds that %s.", advice)
            if now >= self._log_at:
                self._log_at = now + _LOG_SECONDS
                self._log_gains()
                self.keeper.save()

    def _run(self) -> None:
        try:
            while not self._stopping:
                put_blocks = self._put_blocks
                woken = self._wake.wait(_LULL_SECONDS)
                if woken or put_blocks == self._put_blocks:
                    self._wake.clear()
                    hurried, self._hurried = self._hurried, False
                    self.catch_up(whole=hurried or not woken)
            self.catch_up()
            self._log_gains()
            self.keeper.save()
        except Exception as error:
            self.failure = error

    def _new_report(self) -> dict[str, Any]:
        report = self.control.report()
        report["load"]["advice"] = advice_on(report["load"], self._way_to_admit())
        return report | {"predictor": self.keeper.report(), "counted": self._counted._asdict()}

    def _batches(self, until: float) -> Iterator[list[Sample]]:
        def has_more(limit: int) -> bool:
            return self._taken_blocks < limit and bool(queue) and queue[0].record[0] < until

        queue, end = self._queue, self._put_blocks
        while has_more(end):
            batch: list[Sample] = []
            limit = self._taken_blocks + _BATCH_BLOCKS
            while has_more(limit) and len(batch) < _BATCH_SAMPLES:
                batch.append(self._queue.popleft())
                self._taken_blocks += len(batch[-1].keys) + _SAMPLE_BLOCKS
            yield batch
            time.sleep(0)  # Hand the GIL to the scheduler, if it is waiting.

    def _log_gains(self) -> None:
        compared, shadows = self.report["compared"], self.report["shadows"]
        if prompt_tokens := compared["prompt_tokens"]:
            gains = {
                name: 100 * sums["tokens_saved"] / max(sums["prompt_tokens"], 1)
                for name, sums in shadows.items()
                if name != "lru"
            }
            live, lru = 100 * np.array([compared["hit_tokens"], compared["lru_hit_tokens"]])
            logger.info(
                "wakman: the hit rate is %.1f%%, and LRU's would be %.1f%%. "
                "Points that each shadow gains on LRU: %s.",
                live / prompt_tokens,
                lru / prompt_tokens,
                ", ".join(f"{name} {gain:+.1f}" for name, gain in gains.items()) or "none",
            )
