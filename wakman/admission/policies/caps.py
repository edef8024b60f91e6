"""The admission policies that limit how many conversations are active at once."""

import math

from wakman.admission.policies.orders import is_warm
from wakman.admission.policy import CompiledAdmissionPolicy, Server
from wakman.arrays import NONE, Records
from wakman.errors import WakmanError, require_positive, require_share
from wakman.jit import jitable


class Cap(CompiledAdmissionPolicy):
    """A conversation is active while it runs, or is expected back within `seconds`.

    Its warm turn starts at once. Others start oldest first, while fewer than `limit` are active.
    """

    def __init__(self, limit: float = 9, seconds: float = 70.0) -> None:
        require_positive("limit", limit)
        require_positive("seconds", seconds, or_zero=True)
        self.limit, self.seconds = float(limit), float(seconds)

    def pick(self, waiting: Records, server: Server) -> int:
        return _within(self.limit, waiting, server)


class Aimd(CompiledAdmissionPolicy):
    """As `Cap`, with a limit that moves as CONCUR's does (Chen et al., arXiv 2601.22705).

    Once a `period`, it grows by `increase` if running requests hold under `low` of the pool. It is
    multiplied by `decrease` if they hold over `high`, and the period hit less than `hit_rate`.
    """

    def __init__(
        self,
        increase: float = 2.0,
        decrease: float = 0.5,
        low: float = 0.2,
        high: float = 0.5,
        hit_rate: float = 0.8,
        period: float = 30.0,
        seconds: float = 70.0,
    ) -> None:
        shares = {"decrease": decrease, "low": low, "high": high, "hit_rate": hit_rate}
        for name, share in shares.items():
            require_positive(name, share)
            require_share(name, share)
        if low > high:
            raise WakmanError(f"low must be at most high, but they are {low} and {high}")
        require_positive("increase", increase)
        require_positive("period", period)
        require_positive("seconds", seconds, or_zero=True)
        self.increase, self.decrease, self.period = float(increase), float(decrease), float(period)
        self.low, self.high, self.hit_rate = float(low), float(high), float(hit_rate)
        self.seconds, self.limit, self.moved = float(seconds), math.inf, -math.inf
        self.prompt_tokens = self.hit_tokens = 0

    def pick(self, waiting: Records, server: Server) -> int:
        if server.now >= self.moved + self.period:
            usage, active = server.busy_blocks / server.capacity, server.running + server.returning
            hits = server.hit_tokens - self.hit_tokens
            prompts = server.prompt_tokens - self.prompt_tokens
            if usage > self.high and hits < self.hit_rate * prompts:
                self.limit = max(self.decrease * min(self.limit, active), 1.0)
            elif usage < self.low:
                self.limit += self.increase
            self.moved = server.now
            self.prompt_tokens, self.hit_tokens = server.prompt_tokens, server.hit_tokens
        return _within(self.limit, waiting, server)


class ThunderAgent(CompiledAdmissionPolicy):
    """The rule of ThunderAgent (arXiv 2602.13692), as gateways have ported it.

    A session keeps its place while it runs, and for `seconds` after a reply, and its turns then
    start at once. Of the others the smallest starts, if all would fit in `usage` of the pool.
    """

    def __init__(self, usage: float = 1.0, seconds: float = 30.0) -> None:
        require_positive("usage", usage)
        require_positive("seconds", seconds, or_zero=True)
        self.usage, self.seconds = float(usage), float(seconds)

    def pick(self, waiting: Records, server: Server) -> int:
        smallest = 0
        for index in range(len(waiting)):
            if waiting[index]["turn"] and waiting[index]["pause"] < self.seconds:
                return index
            if waiting[index]["blocks"] < waiting[smallest]["blocks"]:
                smallest = index
        needed = server.busy_blocks + server.recent_blocks + waiting[smallest]["blocks"]
        return smallest if needed <= self.usage * server.capacity else NONE


@jitable
def _within(limit: float, waiting: Records, server: Server) -> int:
    for index in range(len(waiting)):
        if waiting[index]["turn"] and is_warm(waiting[index]):
            return index
    return 0 if server.running + server.returning + 0.5 < limit else NONE
