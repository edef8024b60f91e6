"""Traces: generated from a workload, or read from a file."""

from wakman.traffic.generator import generate
from wakman.traffic.mooncake import read_mooncake
from wakman.traffic.trace import Trace
from wakman.traffic.workload import Workload

__all__ = ["Trace", "Workload", "generate", "read_mooncake"]
