"""Traces: generated from a workload, or read from files."""

from wakman.traffic.generator import generate
from wakman.traffic.reading import read_trace
from wakman.traffic.trace import Trace
from wakman.traffic.workload import Workload, register_workload

__all__ = ["Trace", "Workload", "generate", "read_trace", "register_workload"]
