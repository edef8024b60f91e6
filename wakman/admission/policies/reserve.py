"""`reserve`: keep room for the conversations that will soon be back, and pace the late prefills.

A request is *warm* if little has been evicted of what its conversation can reuse. A cold one would
evict a conversation that then misses in its turn, so it is held until it fits beside those that are
expected back. A request is *late* once it can no longer get its first token within the SLO. Haste
then gains it little, and would stall every decode, so its prefill is paced.

The late requests need some share of the engine's time, if each is to have its first token when it
is due. That share sets the pace. It also starts cold requests early, one by one, so that they do
not fall due in a burst that flushes the pool.
"""

from typing import Any

import numpy as np

from wakman.admission.policies.orders import work_of
from wakman.admission.policy import CompiledAdmissionPolicy, Server
from wakman.admission.stats import LATE_SECONDS
from wakman.arrays import NONE, Records
from wakman.errors import require_positive, require_share
from wakman.jit import jitable, lanes, subroutine

_BINS = 64
_GRAIN = 16  # A chunk is a multiple of this, so that the noise in measured times seldom moves it.


class Reserve(CompiledAdmissionPolicy):
    """The admission policy that `auto` runs on a crowded server.

    Args:
        seconds: Room is kept for a conversation's blocks, times the chance of its return this soon.
        fill: The share of the pool that may be taken or kept. The rest is for turns to grow into.
        idle: While running requests hold less of the pool than this, there is time for a miss.
        small: A request of this share of the pool or less is neither held nor paced.
        warm: A warm request has this share cached of what it can reuse.
        share: The least share of the engine's time that a paced prefill gets.
        slo: A request is late if its first token would take more seconds than this.
    """

    def __init__(
        self,
        seconds: float = 70.0,
        fill: float = 0.85,
        idle: float = 0.33,
        small: float = 0.01,
        warm: float = 0.84,
        share: float = 0.36,
        slo: float = LATE_SECONDS,
    ) -> None:
        require_positive("seconds", seconds, or_zero=True)
        require_positive("fill", fill)
        require_positive("slo", slo)
        for name, value in {"idle": idle, "small": small, "warm": warm, "share": share}.items():
            require_positive(name, value)
            require_share(name, value)
        self.seconds, self.fill, self.idle = float(seconds), float(fill), float(idle)
        self.small, self.warm, self.share = float(small), float(warm), float(share)
        self.slo = float(slo)
        self.work, self.time_left = np.zeros((2, _BINS))
        """Working space, in which late requests are binned by the time until they are due."""

    def pick(self, waiting: Records, server: Server) -> int:
        room, needed = self.room(waiting, server), self._share_needed(0.0, waiting, server)
        prompt = passing = cold = NONE
        first_due = least = 0
        for index in range(len(waiting)):
            request = waiting[index]
            # A request may pass the late ones if the time that they leave is enough for it.
            goes_on = request["turn"] > 0 and self._is_warm(request)
            share = 1.0 if goes_on or request["stock_wait"] < self.slo else 1 - needed
            if self._is_prompt(request, server, share) and self._fits(request, server, room):
                # Where nearly all can be prompt, the oldest must go first, and else the cheapest.
                rank = work_of(request) * (request["stock_wait"] > 2 * self.slo)
                if prompt == NONE or rank < least:
                    prompt, least = index, rank
            elif self._is_small(request, server) or (self._is_warm(request) and not server.paced):
                passing = index if passing == NONE else passing
            elif cold == NONE:
                cold = index
            if request["due"] < waiting[first_due]["due"]:
                first_due = index
        if prompt != NONE:
            return prompt
        if needed > self.share and not server.paced:
            return first_due
        if passing != NONE or server.paced:
            return passing
        return cold if waiting[cold]["blocks"] <= room else NONE

    def chunk(self, request: Any, waiting: Records, server: Server) -> int:
        per_token = server.per_token + server.per_pair * request["cached_tokens"]
        if self._is_prompt(request, server, 1.0) or self._is_small(request, server):
            return 0
        room, queued, is_waiting, has_prompt = self.room(waiting, server), 0, False, False
        for other in waiting:
            is_waiting |= other["slot"] == request["slot"]
            has_prompt |= self._is_prompt(other, server, 1.0) and self._fits(other, server, room)
            queued += other["blocks"]
        left = seconds_of(request, server)
        needed = self._share_needed(left * (not is_waiting), waiting, server)
        share = max(self.share, needed, left / (request["due"] - server.now))
        # Requests that fit, and wait for this prefill alone, lend it their shares.
        ready = min(room, server.free_blocks, queued)
        shares = max(ready / max(request["blocks"], 1) + (not is_waiting), 1.0)
        seconds = shares * server.step_seconds * share / max(1 - share, 1e-3)
        # Those that can still be prompt get half of the step, or more.
        tokens = server.step_tokens / (1 + (has_prompt or server.prefilling > max(server.paced, 1)))
        if seconds < tokens * per_token:
            tokens = seconds / per_token
        return _GRAIN * int(tokens / max(server.paced, 1) / _GRAIN + 1)

    def _fits(self, request: Any, server: Server, room: float) -> bool:
        """Tell whether a prompt request may start. One that stock would answer in time may."""
        if request["blocks"] <= room or request["stock_wait"] < self.slo:
            return True
        return self._is_small(request, server) or self._is_warm(request)

    def _is_small(self, request: Any, server: Server) -> bool:
        return request["blocks"] <= self.small * (server.busy_blocks + server.free_blocks)

    def _is_warm(self, request: Any) -> bool:
        whole = request["reusable_tokens"] if request["turn"] else request["prompt_tokens"]
        return request["cached_tokens"] >= self.warm * whole

    def _is_prompt(self, request: Any, server: Server, share: float) -> bool:
        """Tell whether a request would meet the SLO, with this share of the engine's time."""
        time_left = request["arrived"] + self.slo - server.now
        return time_left > 0 and seconds_of(request, server) <= share * time_left

    @subroutine
    def room(self, waiting: Records, server: Server) -> float:
        """Return the blocks that a cold request may take."""
        kept = server.returning_blocks + (1 - self.fill) * server.capacity
        for request in waiting:
            if request["turn"] and self._is_warm(request):
                kept += request["blocks"] * request["cached_tokens"] / request["prompt_tokens"]
        kept *= server.reuse  # The less is reused, the less a hold can save.
        if kept < 1:
            return float(server.capacity)
        pool = min(server.busy_blocks + server.free_blocks, server.capacity)
        return max(server.capacity - kept, self.idle * pool) - server.busy_blocks

    @subroutine
    def _share_needed(self, ahead: float, waiting: Records, server: Server) -> float:
        """Return the share of time that the late requests need, after `ahead` seconds of work."""
        share = longest = 0.0
        for request in waiting:
            longest = max(longest, request["due"] - server.now)
        for place in range(_BINS):
            self.work[place] = self.time_left[place] = 0.0
        for request in waiting:
            if not self._is_prompt(request, server, 1.0):
                time_left, work = request["due"] - server.now, seconds_of(request, server)
                place = int((_BINS - 1) * lanes.sqrt(time_left / longest))
                self.work[place] += work
                self.time_left[place] = max(self.time_left[place], time_left)
                share = max(share, (ahead + work) / time_left)
        for place in range(_BINS):
            if self.time_left[place]:
                ahead += self.work[place]
                share = max(share, ahead / self.time_left[place])
        return share


@jitable
def seconds_of(request: Any, server: Server) -> float:
    """Return the time to compute what is not cached of a prompt."""
    middle = (request["prompt_tokens"] + request["cached_tokens"]) / 2
    return work_of(request) * (server.per_token + server.per_pair * middle)
