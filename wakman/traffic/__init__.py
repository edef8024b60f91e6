"""Traces: generated from a workload, or read from a file."""

from wakman.traffic.generator import generate
from wakman.traffic.mooncake import read_mooncake
from wakman.traffic.recording_reader import Recording, read_recording
from wakman.traffic.trace import Trace
from wakman.traffic.workload import Workload

__all__ = ["Recording", "Trace", "Workload", "generate", "read_mooncake", "read_recording"]
