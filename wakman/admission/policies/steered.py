"""`steered`: `reserve`, with settings that a controller moves, and a scorer that may overrule it.

The scorer sees a *slate* of the waiting requests, and gives each a weighted sum of its features.
The highest sum starts, unless holding them all scores higher. The rule's own choice has a head
start of 1, so weights of 0 make a copy of the rule. A third sum stretches the rule's chunk.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wakman.admission.policies.reserve import Reserve, seconds_of
from wakman.admission.policy import CompiledAdmissionPolicy, Server
from wakman.arrays import NONE, Float32s, Floats, Records
from wakman.jit import jitable, subroutine
from wakman.jit.calls import call_python

SLATE = 16
"""The slate has the oldest requests, the newest, and the rule's choice."""
_OLDEST, _NEWEST = 8, 7
_GRAIN = 16
_STRETCH, _MAX_STRETCH = 3.0, 9.0  # In powers of e: for a sum of 1, and at most.


class Settings(NamedTuple):
    """The parameters of `Reserve`."""

    seconds: float
    fill: float
    idle: float
    small: float
    warm: float
    share: float
    slo: float


class RequestFeatures(NamedTuple):
    """docs/environment.md defines these and the next, each of which lies from -1 to 1."""

    rules_choice: float
    size: float
    cached_share: float
    lost_share: float
    short_prefill: float
    long_prefill: float
    is_first_turn: float
    turn: float
    wait: float
    urgency: float
    fits_room: float
    spare_room: float
    pause: float
    fits_pool: float
    stock_wait: float


class EngineFeatures(NamedTuple):
    rule_holds: float
    constant: float
    is_pacing: float
    prefilling: float
    busy_share: float
    returning_size: float
    queue_length: float
    reuse: float
    running: float
    token_time: float


class PaceFeatures(NamedTuple):
    constant: float
    prefill_left: float
    queue_length: float
    busy_share: float
    running: float
    is_unpaced: float
    prefilling: float
    size: float


_PARTS: dict[str, Any] = {"request": RequestFeatures, "hold": EngineFeatures, "pace": PaceFeatures}
WEIGHTS = tuple(f"{part}.{name}.v1" for part, kind in _PARTS.items() for name in kind._fields)
"""The names of the scorer's weights, in order."""
_HOLD = len(RequestFeatures._fields)
_PACE = _HOLD + len(EngineFeatures._fields)


class Steering(NamedTuple):
    """What a controller tells `Steered` for one step."""

    settings: Settings
    weights: Floats | None = None


_DEFAULTS = Steering(Settings._make(getattr(Reserve(), name) for name in Settings._fields))


class Steered(CompiledAdmissionPolicy):
    """Until it is steered, this policy acts as `reserve` does with its defaults."""

    def __init__(self) -> None:
        self.rule, self.weights = Reserve(), np.zeros(len(WEIGHTS))
        self.settings = np.array(_DEFAULTS.settings)
        self.seconds, self.scores = self.rule.seconds, np.zeros(1, bool)
        self.slate = np.zeros((SLATE, _HOLD), np.float32)
        self.engine, self.places = np.zeros(_PACE - _HOLD, np.float32), np.zeros(SLATE, np.int64)
        """The features of the last `describe`, and the place in the queue of each row."""

    def steer(self, steering: Steering | None) -> None:
        """Take a controller's settings and weights, or with None go back to the defaults."""
        steering = steering or _DEFAULTS
        self.seconds, self.settings[:] = steering.settings.seconds, steering.settings
        self.weights[:] = 0.0 if steering.weights is None else steering.weights
        self.scores[0] = steering.weights is not None

    def pick(self, waiting: Records, server: Server) -> int:
        choice = self.rules_pick(waiting, server)
        if not self.scores[0]:
            return choice
        rows = self.describe(choice, waiting, server)
        best, highest = NONE, _sum(self.weights[_HOLD:], self.engine) + (choice == NONE)
        for row in range(rows):
            score = _sum(self.weights, self.slate[row]) + (self.places[row] == choice)
            if score > highest:
                best, highest = self.places[row], score
        return best

    def chunk(self, request: Any, waiting: Records, server: Server) -> int:
        self._set_rule()
        tokens = self.rule.chunk(request, waiting, server)
        if not self.scores[0]:
            return tokens
        features, stretch = _of_pace(request, tokens, len(waiting), server), 0.0
        for index in range(len(features)):
            stretch += self.weights[_PACE + index] * features[index]
        stretch = _MAX_STRETCH * _clipped(stretch * _STRETCH / _MAX_STRETCH)
        wanted = (tokens or server.step_tokens) * math.exp(stretch)
        return 0 if wanted >= server.step_tokens else _GRAIN * max(round(wanted / _GRAIN), 1)

    @subroutine
    def rules_pick(self, waiting: Records, server: Server) -> int:
        self._set_rule()
        return self.rule.pick(waiting, server)

    @subroutine
    def describe(self, choice: int, waiting: Records, server: Server) -> int:
        """Write the features, given the rule's choice. Return how many requests the slate has."""
        count, rows, room = len(waiting), 0, self.rule.room(waiting, server)
        skipped = max(count - _OLDEST - _NEWEST, 0)
        for row in range(count - skipped):
            self.places[row], rows = row + skipped * (row >= _OLDEST), rows + 1
        if _OLDEST <= choice < _OLDEST + skipped:
            self.places[rows], rows = choice, rows + 1
        for row in range(rows):
            place = self.places[row]
            _write(_of_request(waiting[place], place == choice, room, server), self.slate[row])
        _write(_of_engine(choice == NONE, count, server), self.engine)
        return rows

    def _set_rule(self) -> None:
        """Compiled code must do this, since it never sees Python's writes to a number."""
        rule, settings = self.rule, self.settings
        rule.fill, rule.idle, rule.small = settings[1], settings[2], settings[3]
        rule.warm, rule.share, rule.slo = settings[4], settings[5], settings[6]


class Asking(Steered):
    """Leaves each pick to `ask`, which its caller must keep alive.

    `ask` gets the rows of the slate, the running requests and the time. It may replace the rule's
    choice in `answered`.
    """

    def __init__(self, ask: Callable[[int, int, float], None]) -> None:
        super().__init__()
        self.ask, self.answered = id(ask), np.zeros(1, np.int64)

    def pick(self, waiting: Records, server: Server) -> int:
        self.answered[0] = choice = self.rules_pick(waiting, server)
        rows = self.describe(choice, waiting, server)
        call_python(self.ask, (rows, server.running, server.now))
        return self.answered[0]


@jitable
def _of_request(request: Any, is_chosen: bool, room: float, server: Server) -> RequestFeatures:
    tokens, blocks, seconds = (
        request["prompt_tokens"],
        request["blocks"],
        seconds_of(request, server),
    )
    waited = server.now - request["arrived"]
    return RequestFeatures(
        rules_choice=1.0 * is_chosen,
        size=_squashed(blocks / server.capacity, 0.02),
        cached_share=2 * request["cached_tokens"] / tokens - 1,
        lost_share=(request["reusable_tokens"] - request["cached_tokens"]) / tokens,
        short_prefill=_squashed(seconds, 0.3),
        long_prefill=_squashed(seconds, 4.0),
        is_first_turn=1.0 * (request["turn"] == 0),
        turn=_squashed(request["turn"], 5.0),
        wait=_squashed(waited, 10.0),
        urgency=2 * waited / (request["due"] - request["arrived"]) - 1,
        fits_room=1.0 * (blocks <= room),
        spare_room=3 * (room - blocks) / server.capacity,
        pause=_squashed(request["pause"], 20.0),
        fits_pool=1.0 * (blocks <= server.free_blocks),
        stock_wait=_squashed(request["stock_wait"], 20.0),
    )


@jitable
def _of_engine(rule_holds: bool, waiting: int, server: Server) -> EngineFeatures:
    return EngineFeatures(
        rule_holds=1.0 * rule_holds,
        constant=1.0,
        is_pacing=1.0 * (server.paced > 0),
        prefilling=_squashed(server.prefilling, 1.0),
        busy_share=2 * server.busy_blocks / server.capacity - 1,
        returning_size=_squashed(server.returning_blocks / server.capacity, 0.3),
        queue_length=_squashed(waiting, 8.0),
        reuse=2 * server.reuse - 1,
        running=_squashed(server.running, 16.0),
        token_time=_squashed(server.per_token, 4e-5),
    )


@jitable
def _of_pace(request: Any, tokens: int, waiting: int, server: Server) -> PaceFeatures:
    return PaceFeatures(
        constant=1.0,
        prefill_left=_squashed(seconds_of(request, server), 2.0),
        queue_length=_squashed(waiting, 8.0),
        busy_share=_clipped(2 * server.busy_blocks / server.capacity - 1),
        running=_squashed(server.running, 16.0),
        is_unpaced=1.0 * (tokens == 0),
        prefilling=_squashed(server.prefilling, 2.0),
        size=_squashed(request["blocks"] / server.capacity, 0.02),
    )


@jitable
def _squashed(value: float, middle: float) -> float:
    """Map 0 to -1, `middle` to 0 and infinity to 1, which is far cheaper than a logarithm."""
    return (value - middle) / (value + middle)


@jitable
def _clipped(value: float) -> float:
    """Cut a value off at -1 and 1. NaN becomes -1."""
    return min(value, 1.0) if value > -1 else -1.0


@jitable
def _write(features: Any, out: Float32s) -> None:
    for index in range(len(features)):
        out[index] = _clipped(features[index])


@jitable
def _sum(weights: Floats, features: Float32s) -> float:
    total = 0.0
    for index in range(len(features)):
        total += weights[index] * features[index]
    return total
