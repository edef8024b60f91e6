"""The handle by which Python switches a CPU tier's policy, and follows a connector's calls."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache.layout import FULL, Layout, PlannedLayout
from wakman.cache.policy import Policy, Request
from wakman.cache.pool import PolicyFactory, Pool
from wakman.cache.tier import CompiledTier
from wakman.jit import gil_kernel
from wakman.jit.structs import Struct

_GHOST_POOLS = 4


@dataclass(slots=True)
class TierPrompt:
    """A request's prompt in a tier, for callers in Python."""

    hashes: Int64s
    chain: Int32s
    held: int = 0


class Tier:
    """Owns a CPU tier and switches its policy, starting from `stock`, the class of LRU.

    `capacity` counts the blocks of all groups, and 0 stands for no tier. A `pinned` policy stays
    through every switch. The other methods are those of `CompiledTier`.
    """

    def __init__(
        self,
        capacity: int,
        block_size: int,
        stock: type[Policy],
        pinned: PolicyFactory | None = None,
        layout: Layout = FULL,
    ) -> None:
        ghost_pools = 0 if pinned is stock else _GHOST_POOLS
        self.pool = Pool(max(capacity, 1), block_size, stock, ghost_pools, _as_looked_up(layout))
        self.compiled, self._stock = CompiledTier(self.pool.compiled, layout, capacity > 0), stock
        self.struct: Any = Struct(self.compiled)
        self._is_pinned = False
        if pinned:
            self.switch(pinned, 0.0)
        self._is_pinned = pinned is not None

    @property
    def is_stock(self) -> bool:
        return bool(self.compiled.is_stock[0])

    def switch(self, policy: PolicyFactory, now: float, warm: bool = True) -> None:
        if not self._is_pinned:
            self.pool.switch(policy, now, warm)
            self.compiled.is_stock[0] = type(self.pool.policy) is self._stock

    def new_prompt(self, hashes: Int64s) -> TierPrompt:
        return TierPrompt(hashes, np.full(len(hashes) * self.compiled.groups.lanes, NONE, np.int32))

    def take(
        self, own: TierPrompt, group: int, start: int, first: int, end: int, request: Request
    ) -> tuple[int, Int32s, Int32s]:
        """Return the index reached, and the indices and the blocks that were stored."""
        reached, count = self.pool.run(
            _take, self.struct, own.chain, own.hashes, group, start, first, end, *request
        )
        return reached, self.compiled.stored[:count], self.compiled.blocks[:count]

    def settle(self, own: TierPrompt, request: Request) -> None:
        self.pool.run(_settle, self.struct, own.chain, own.held, *request)

    def release(self, own: TierPrompt, request: Request) -> None:
        self.pool.run(_release, self.struct, own.chain, own.hashes, *request)

    def compile(self) -> None:
        """Compile the kernels with empty calls, so that no request waits for the compiler."""
        own, nobody = self.new_prompt(np.empty(0, np.int64)), Request(0, 0.0, 0, 0)
        self.take(own, 0, 0, 0, 0, nobody)
        self.settle(own, nobody)
        self.release(own, nobody)
        self.pool.discard(own.chain)


def _as_looked_up(layout: Layout) -> Layout:
    """Return the layout that a tier's policy sees. There, local chunks are a dense window."""
    if not isinstance(layout, PlannedLayout) or all(g.kind != "chunked" for g in layout.groups):
        return layout
    groups = (g._replace(kind="window") if g.kind == "chunked" else g for g in layout.groups)
    return PlannedLayout(tuple(groups), dense=True)


@gil_kernel
def _take(
    tier: CompiledTier,
    chain: Int32s,
    hashes: Int64s,
    group: int,
    start: int,
    first: int,
    end: int,
    number: int,
    now: float,
    prompt: int,
    reply: int,
) -> tuple[int, int]:
    return tier.take(chain, hashes, group, start, first, end, Request(number, now, prompt, reply))


@gil_kernel
def _settle(
    tier: CompiledTier, chain: Int32s, held: int, number: int, now: float, prompt: int, reply: int
) -> None:
    tier.settle(chain, held, Request(number, now, prompt, reply))


@gil_kernel
def _release(
    tier: CompiledTier,
    chain: Int32s,
    hashes: Int64s,
    number: int,
    now: float,
    prompt: int,
    reply: int,
) -> None:
    tier.release(chain, hashes, Request(number, now, prompt, reply))
