"""Traces: generated from a workload, or read from files."""

from wakman.traffic.generator import generate
from wakman.traffic.reading import ReadOptions, Traffic, read_trace, read_traffic
from wakman.traffic.recording_reader import Recording, read_recording
from wakman.traffic.trace import Trace
from wakman.traffic.workload import Workload, register_workload

__all__ = [
    "ReadOptions",
    "Recording",
    "Trace",
    "Traffic",
    "Workload",
    "generate",
    "read_recording",
    "read_trace",
    "read_traffic",
    "register_workload",
]
