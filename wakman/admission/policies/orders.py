"""The admission policies that only choose an order, and hold nothing back."""

from typing import Any

from wakman.admission.policy import CompiledAdmissionPolicy, Server
from wakman.arrays import Records
from wakman.errors import require_positive, whole_number
from wakman.jit import jitable


class Fcfs(CompiledAdmissionPolicy):
    """The oldest request starts, as in stock vLLM."""

    def pick(self, waiting: Records, server: Server) -> int:
        return 0


class CachedFirst(CompiledAdmissionPolicy):
    """The rule of vLLM's `--cache-aware-admission-window`. While running requests hold `usage` of
    the pool or more, the longest hit on the GPU among the oldest `window` starts."""

    def __init__(self, window: int = 32, usage: float = 0.5) -> None:
        require_positive("window", whole_number("window", window))
        require_positive("usage", usage, or_zero=True)
        self.window, self.usage = int(window), float(usage)

    def pick(self, waiting: Records, server: Server) -> int:
        best, is_crowded = 0, server.busy_blocks >= self.usage * server.capacity
        for index in range(min(len(waiting), self.window) if is_crowded else 0):
            if waiting[index]["gpu_tokens"] > waiting[best]["gpu_tokens"]:
                best = index
        return best


class LeastWork(CompiledAdmissionPolicy):
    """The request with the fewest tokens that neither tier has starts."""

    def pick(self, waiting: Records, server: Server) -> int:
        best = 0
        for index in range(len(waiting)):
            if work_of(waiting[index]) < work_of(waiting[best]):
                best = index
        return best


@jitable
def work_of(request: Any) -> int:
    return request["prompt_tokens"] - request["cached_tokens"]


@jitable
def is_warm(request: Any) -> bool:
    """Tell whether most of a request's prompt is cached."""
    return request["cached_tokens"] >= 0.7 * request["prompt_tokens"]
