"""An admission policy that an operator would hate, to show that the score does not favour it."""

import math
from typing import Any

import numpy as np

from wakman.admission import CompiledAdmissionPolicy, Server, register_admission
from wakman.admission.policies.reserve import Reserve
from wakman.admission.policy import WAITING
from wakman.arrays import NONE, Records

_SEEN = 512


@register_admission("starve")
class Starve(CompiledAdmissionPolicy):
    """Shuts out requests until they are overdue, and serves the others as well as `reserve` can.

    It shuts out a prompt of over `size` tokens, one with over `work` tokens to compute, and one
    that has waited over `late` seconds.
    """

    def __init__(
        self, size: float = math.inf, work: float = math.inf, late: float = math.inf
    ) -> None:
        self.size, self.work, self.late = float(size), float(work), float(late)
        self.rule, self.seconds = Reserve(), 30.0
        self.kept, self.places = np.zeros(_SEEN, WAITING), np.zeros(_SEEN, np.int64)

    def pick(self, waiting: Records, server: Server) -> int:
        count = self._keep(waiting, server)
        choice = self.rule.pick(self.kept[:count], server) if count else NONE
        return NONE if choice == NONE else self.places[choice]

    def chunk(self, request: Any, waiting: Records, server: Server) -> int:
        return self.rule.chunk(request, self.kept[: self._keep(waiting, server)], server)

    def _keep(self, waiting: Records, server: Server) -> int:
        count = 0
        for place in range(len(waiting)):
            request, tokens = waiting[place], waiting[place]["prompt_tokens"]
            is_cheap = tokens <= self.size and tokens - request["cached_tokens"] <= self.work
            if is_cheap and server.now - request["arrived"] <= self.late and count < _SEEN:
                self.kept[count], self.places[count], count = request, place, count + 1
        return count
