"""Built-in names and defaults that are needed where numba may not be loaded."""

from collections.abc import Mapping
from typing import Any

ARM_SETS = {
    "paper": ("lru", "s3fifo_drain"),
    "classic": ("lru", "s3fifo_drain", "s3fifo", "arc"),
    "all": ("lru", "s3fifo_drain", "s3fifo", "arc", "return_time"),
    "serving": (
        *("lru", "return_time", "return_time+least_work"),
        *(f"return_time+reserve(seconds={seconds})" for seconds in (10, 30, 70, 150)),
    ),
}
DEFAULT_ARMS = "all"
GUARD_SECONDS = 120.0
MAX_TENANTS = 64

OTHER_AGENTS = (
    *("auto", "wakman", "wakman_tuned", "linucb", "thompson", "ppo", "dqn"),
    *("belady", "infinite", "stock"),
)
"""The agents' names, other than those of policies, that an extension cannot take.

A built-in agent that is not listed gives way to an extension of the same name.
"""


def with_parameters(name: str, parameters: Mapping[str, Any]) -> str:
    settings = ",".join(f"{key}={value}" for key, value in sorted(parameters.items()))
    return f"{name}({settings})" if settings else name


STEP_TOKENS = 8192
"""The tokens that one step computes at most, as vLLM has it on a large GPU."""

DEFAULT_CACHE_TOKENS = 524_288

CPU_PLATFORM_VARIABLE = "WAKMAN_CPU_PLATFORM"
