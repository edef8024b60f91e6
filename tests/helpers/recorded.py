"""Writes what the simulator does as a recording."""

import numpy as np
from support import PACED, spec_of, tangled_trace

from wakman.cache.events import ADMIT, FINISH
from wakman.cache.size import Shape
from wakman.engines.settings import make_engine
from wakman.traffic.recording.recorder import Recorder, StepLimits, Timeline

POOL = 4096


SECRET = "a secret that replicas share"


def record(path, count=60, max_bytes=2**20, secret=None, engine=0, resets=lambda number: 0, **more):
    """Record what the simulator does. Return the recorder, and each request's hits."""
    simulator = make_engine()
    simulator.reset(tangled_trace(0, count), spec_of(POOL, PACED))
    events = simulator.advance(np.inf)
    kinds = events.records["kind"]
    ends, starts = events.select(np.flatnonzero(kinds == FINISH)), events.records[kinds == ADMIT]
    fields = ["request", "time", "hit_tokens"]
    timelines = [
        Timeline(
            *(time - 1, time, hit_tokens, resets(number)),
            *(time + 0.125 if number % 5 else np.nan, number % 3, 7 - number, number % 5 == 0),
        )
        for number, time, hit_tokens in starts[ends.records["request"]][fields].tolist()
    ]
    shape, limits = Shape(POOL // 16, 16), StepLimits(64, 2048)
    recorder = Recorder(path, engine, shape, max_bytes, secret, 100.0, limits, **more)
    recorder.write(ends, timelines, shed=0)
    recorder.close("done")
    return recorder, simulator.hit_tokens
