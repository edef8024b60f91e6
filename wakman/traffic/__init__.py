"""Traffic: the `Trace` that an engine serves, generated from a `Workload` or read from files."""

from wakman.traffic.generating.generator import generate
from wakman.traffic.generating.workload import Workload, register_workload
from wakman.traffic.reading.reader import read_trace
from wakman.traffic.serving.draws import draw_scenario
from wakman.traffic.serving.suite import serving_suite
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns

__all__ = [
    "Trace",
    "Turns",
    "Workload",
    "draw_scenario",
    "generate",
    "read_trace",
    "register_workload",
    "serving_suite",
]
