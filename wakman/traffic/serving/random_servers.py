"""Draws a whole server in batched timing: its costs, layout, pool, tier, clients and load.

The ranges are far wider than any one server's, since the point is to find where admission harms.
"""

import math
from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int64s
from wakman.cache.layout import FULL, Group, Layout, group_count, plan_layout
from wakman.traffic.costs import Costs, load_costs, preset_names
from wakman.traffic.load import Load
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import turns_of

Range = tuple[float, float]


class _Kind(NamedTuple):
    """A kind of client. A server draws each value from its range. Lengths are medians."""

    first_input: Range
    new_input: Range
    output: Range
    turns: Range
    pause: Range
    arrivals: tuple[str, ...]
    """`open` clients come at a rate, `closed` ones are users, and a `burst` comes all at once."""
    siblings: Range = (1, 1)
    """This many conversations start from one prompt."""
    tail: Range = (1, 1)
    """The tokens at the end of each prompt, which the next turn drops."""


KINDS = {
    "agents": _Kind((15e3, 70e3), (300, 2500), (100, 700), (10, 40), (2, 30), ("closed", "open")),
    "chats": _Kind((150, 3000), (40, 400), (100, 600), (2, 8), (10, 90), ("open",)),
    "jobs": _Kind((500, 30e3), (1, 1), (30, 2500), (1, 1), (1, 1), ("open", "closed", "burst")),
    "rollouts": _Kind(
        (2e3, 20e3), (200, 2000), (300, 4000), (1, 12), (0.5, 8), ("burst",), siblings=(4, 16)
    ),
    "tails": _Kind(
        (8e3, 40e3), (300, 2500), (100, 500), (5, 20), (3, 30), ("closed",), tail=(3e3, 30e3)
    ),
}
LOADS = (0.15, 4.0)
"""The range of the load, where 1 just fills the engine's time or its pool."""

_STATES = plan_layout([*[Group("state", 768, checkpoints=True)] * 3, Group("full", 768)])
_LAYOUTS = {
    "full": FULL,
    "short windows": Layout(1, 1, 128),
    "long windows": Layout(1, 5, 1024),
    "states": _STATES,
}
_LAYOUT_SHARES, _KIND_SHARES = (0.55, 0.15, 0.15, 0.15), (0.35, 0.2, 0.2, 0.13, 0.12)
_POOLS, _TIERS, _TIER_SHARE = (260e3, 2e6), (1.5, 5), 0.3
_BLOCK_SIZE, _MAX_CONTEXT, _MAX_USERS = 256, 128_000, 2000
_REQUESTS, _SECONDS = (2500, 20_000), (600, 5400)
_ID_BITS = 16  # A chain's hashes count up from its id, shifted by this.


class RandomServer(NamedTuple):
    trace: Trace
    kinds: np.ndarray
    """The name of each request's kind."""
    cache_tokens: int
    cpu_tokens: int
    layout: Layout
    timing: Timing
    load: Load
    description: dict[str, str | float]


class _Clients(NamedTuple):
    name: str
    first_input: float
    new_input: float
    output: float
    turns: float
    pause: float
    siblings: int
    tail: int
    arrivals: str
    sigma: float
    system: Int64s
    """The hashes of the prompt with which all of them begin."""
    has_sessions: bool


class _Request(NamedTuple):
    arrival: float
    prompt_tokens: int
    output_tokens: int
    previous: int
    pause: float
    session: int
    kind: str
    hashes: Int64s


def draw_server(seed: int, repeat: int = 0) -> RandomServer:
    """Draw a server with one to three kinds of client, from idle to overloaded.

    Each `repeat` has other requests, from the same clients of the same server.
    """
    rng = np.random.default_rng([seed, 2])
    costs_name = str(rng.choice(["reference", *preset_names()]))
    costs, pool = load_costs(costs_name), _between(rng, _POOLS)
    layout_name = str(rng.choice(list(_LAYOUTS), p=_LAYOUT_SHARES))
    layout, has_tier = _LAYOUTS[layout_name], rng.random() < _TIER_SHARE
    pool = max(pool, 1.1 * _MAX_CONTEXT * group_count(layout))  # Every request must fit.
    tier = round(pool * _between(rng, _TIERS)) * has_tier
    writer = _Writer(rng, getattr(layout, "block_size", _BLOCK_SIZE))
    names = rng.choice(list(KINDS), rng.choice([1, 1, 2, 2, 3]), replace=False, p=_KIND_SHARES)
    clients = [writer.draw_clients(str(name)) for name in names]
    load, shares = _between(rng, LOADS), rng.dirichlet(np.full(len(clients), 2.0))
    used, lasts = np.transpose([_use_of(each, costs, pool, max(pool, tier)) for each in clients])
    turns_a_second = shares / used @ [each.turns for each in clients]
    fewest, most = np.divide(_REQUESTS, [turns_a_second, load * turns_a_second])
    seconds = float(np.clip(min(max(fewest, 4 * lasts.max()), most), *_SECONDS).round())
    writer.rng = np.random.default_rng([seed, 3, repeat])
    for each, rate, lifetime in zip(clients, load * shares / used, lasts, strict=True):
        writer.write(each, rate, lifetime, seconds, load)
    has_end = any(each.arrivals != "burst" for each in clients)
    description: dict[str, str | float] = {
        "costs": costs_name,
        "layout": layout_name,
        "clients": " + ".join(f"{each.arrivals} {each.name}" for each in clients),
        "load": round(load, 2),
    }
    return RandomServer(
        *writer.trace(),
        cache_tokens=round(pool / group_count(layout)),
        cpu_tokens=tier // group_count(layout),
        layout=layout,
        timing=Timing("batched", costs=costs_name),
        load=Load(seconds=seconds if has_end else None),
        description=description,
    )


def _use_of(clients: _Clients, costs: Costs, pool: float, memory: float) -> tuple[float, float]:
    """Return roughly the seconds for which a conversation takes all of an engine, and lasts."""
    growth = (clients.turns - 1) * (clients.new_input + clients.output)
    size = min(clients.first_input + clients.tail + growth / 2, _MAX_CONTEXT)
    computed = clients.first_input / clients.siblings + growth + clients.turns * clients.tail
    prefill = computed * (costs.per_token + costs.per_pair * size / 2)
    batch = int(min(pool / (size + clients.output), Timing.max_num_seqs))
    step = costs.floor(batch) + costs.per_context * batch * size
    outputs = clients.turns * clients.output
    lifetime = prefill + outputs * step + (clients.turns - 1) * clients.pause
    return max(prefill + outputs * step / batch, lifetime * size / memory), lifetime


class _Writer:
    """Collects the requests of all of a server's clients."""

    def __init__(self, rng: np.random.Generator, block_size: int) -> None:
        self.rng, self.block_size = rng, block_size
        self.requests: list[_Request] = []

    def draw_clients(self, name: str) -> _Clients:
        kind, rng = KINDS[name], self.rng
        first, new, output, turns, pause = (_between(rng, bounds) for bounds in kind[:5])
        return _Clients(
            *(name, first, new, output, turns, pause),
            siblings=round(_between(rng, kind.siblings)),
            tail=round(_between(rng, kind.tail)) - 1,
            arrivals=str(rng.choice(kind.arrivals)),
            sigma=rng.uniform(0.2, 1.0),
            system=self._grown(np.empty(0, np.int64), int(first * rng.uniform(0, 0.3))),
            has_sessions=rng.random() < 0.5,
        )

    def write(
        self, clients: _Clients, rate: float, lifetime: float, seconds: float, load: float
    ) -> None:
        """Add clients that would start `rate` conversations a second, if nothing held them up."""
        rng = self.rng
        if clients.arrivals == "closed":
            users = min(math.ceil(rate * lifetime), _MAX_USERS)
            for start in rng.uniform(0, seconds / 10, users):
                previous = NONE
                # `lifetime` is that on a full engine, and an idle one is several times as fast.
                for _ in range(math.ceil(3 * seconds / lifetime / max(load, 1))):
                    previous = self._converse(clients, self._task(clients), start, previous)
            return
        is_open = clients.arrivals == "open"
        count = max(rng.poisson(rate * seconds / clients.siblings / (1 if is_open else 4)), 1)
        for start in rng.uniform(0, seconds * is_open, count):
            task = self._task(clients)
            for _ in range(clients.siblings):
                self._converse(clients, task, start, NONE)

    def trace(self) -> tuple[Trace, np.ndarray]:
        columns = map(np.array, zip(*(each[:-1] for each in self.requests), strict=True))
        arrival, prompts, outputs, previous, pause, sessions, kinds = columns
        order = np.argsort(arrival, kind="stable")
        trace = Trace(
            *(arrival[order], prompts[order], outputs[order]),
            np.concatenate([self.requests[place].hashes for place in order]),
            self.block_size,
            turns=turns_of(previous, pause).reordered(order),
            sessions=sessions[order],
        )
        return trace, kinds[order]

    def _task(self, clients: _Clients) -> tuple[Int64s, int]:
        """Return the hashes and the tokens of a first prompt."""
        own = self._lengths(clients.first_input, clients.sigma / (1 + (clients.turns > 1)), 1)
        tokens = min(len(clients.system) * self.block_size + int(own[0]), _MAX_CONTEXT // 2)
        return self._grown(clients.system, tokens), tokens

    def _converse(self, clients: _Clients, task: tuple[Int64s, int], now: float, after: int) -> int:
        """Add a conversation that starts at `now`, or `after` a request. Return its last turn."""
        (chain, tokens), count = task, 1 + self.rng.poisson(clients.turns - 1)
        session = len(self.requests) if clients.has_sessions else NONE
        outputs = np.minimum(self._lengths(clients.output, clients.sigma, count), 16_000)
        inputs = self._lengths(clients.new_input, clients.sigma, count)
        pauses = self._lengths(1000 * clients.pause, 1.0, count) / 1000
        for output, new, pause in zip(outputs.tolist(), inputs.tolist(), pauses, strict=True):
            prompt = tokens + clients.tail
            if prompt + output > _MAX_CONTEXT:
                break
            hashes = self._grown(chain, prompt + output)
            self.requests.append(
                _Request(now, prompt, output, after, pause, session, clients.name, hashes)
            )
            after, tokens = len(self.requests) - 1, tokens + output + new
            chain = self._grown(chain if clients.tail else hashes, tokens)
        return after

    def _lengths(self, median: float, sigma: float, count: int) -> Int64s:
        return np.ceil(median * self.rng.lognormal(0, sigma, count)).astype(np.int64)

    def _grown(self, chain: Int64s, tokens: int) -> Int64s:
        """Return the hashes of a prompt of this length, which has new text after a chain."""
        first = int(self.rng.integers(1 << 40)) << _ID_BITS
        return np.append(chain, first + np.arange(len(chain), tokens // self.block_size))


def _between(rng: np.random.Generator, bounds: Range) -> float:
    return math.exp(rng.uniform(*np.log(bounds)))
