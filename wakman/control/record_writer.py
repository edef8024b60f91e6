"""The thread that writes each finished request to the recording at once, behind a bounded queue.

vLLM may kill its engine just after SIGTERM, so a request must not wait for the shadows' next round.
"""

import threading
from collections import deque

from wakman.control.log import describe, logger
from wakman.control.samples import Sample, to_events
from wakman.traffic.recording.recorder import Recorder, Timeline

_QUEUE_BLOCKS, _SAMPLE_BLOCKS = 4_000_000, 100
_STOP_SECONDS = 3.0


class RecordWriter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._queue: deque[Sample] = deque()
        self._put_blocks = self._taken_blocks = self._dropped = self._shed = 0
        self._stopping = False
        self._wake, self._writing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="wakman-recorder", daemon=True)
        self._thread.start()

    def put(self, sample: Sample, shed: int) -> None:
        """`shed` counts the requests that never came here."""
        self._shed = shed
        if self._recorder.stopped:
            return
        if self._put_blocks - self._taken_blocks > _QUEUE_BLOCKS:  # The disk has stalled.
            self._dropped += 1
            return
        self._put_blocks += len(sample.keys) + _SAMPLE_BLOCKS
        self._queue.append(sample)
        self._wake.set()

    def flush(self) -> None:
        with self._writing:
            ended = [self._queue.popleft() for _ in range(len(self._queue))]
            if ended and not self._recorder.stopped:
                self._write(ended)
            self._taken_blocks += sum(len(sample.keys) + _SAMPLE_BLOCKS for sample in ended)

    def stop(self, wait: bool) -> None:
        """What is queued is still written."""
        self._stopping = True
        self._wake.set()
        if wait:
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while not self._stopping:
            self._wake.wait()
            self._wake.clear()
            self.flush()
        self.flush()
        with self._writing:
            self._recorder.close("wakman stopped")

    def _write(self, ended: list[Sample]) -> None:
        recorder = self._recorder
        try:
            timelines = [
                Timeline(
                    *(visit.arrived, visit.admitted, visit.hit_tokens, resets),
                    *(visit.first_token, visit.preemptions, visit.priority, visit.aborted),
                    visit.tenant,
                )
                for _, _, visit, resets, *_ in ended
            ]
            recorder.write(to_events(ended), timelines, self._shed + self._dropped)
        except Exception as error:
            recorder.close(describe(error))
        if recorder.stopped:
            logger.warning("wakman stopped recording to %s: %s.", recorder.path, recorder.stopped)
