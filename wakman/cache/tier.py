"""The CPU tier: a second pool, filled as vLLM's `OffloadingConnector` fills it.

Prompts are written through, and replies are left out. The tier keeps no second copy of a block. A
request *offers* its prompt's blocks as they are computed or loaded, and holds them meanwhile.
After a load it offers nothing of its hit on the GPU, so its chain here may have gaps of NONE.

vLLM may evict the blocks of a request that still runs, which matters once a reply takes as long as
the tier to turn over. So a request lets go of its prompt when it has offered all of it, and at its
end makes what is left the most recent.
"""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache.policy import Policy, Request
from wakman.cache.pool import CompiledPool, PolicyFactory, Pool
from wakman.cache.table import cached_block
from wakman.jit import gil_kernel, subroutine
from wakman.jit.structs import Struct

_GHOST_POOLS = 4
_LET_GO = -2  # In a chain, in place of a block.


class CpuTier(NamedTuple):
    """The size of a replica's CPU tier. With no `policy` of its own, it evicts as the pool does."""

    tokens: int
    policy: PolicyFactory | None = None


class CompiledTier:
    """A tier as compiled code sees it."""

    def __init__(self, pool: CompiledPool, exists: bool) -> None:
        self.pool, self.exists, self.is_stock = pool, exists, np.ones(1, np.bool_)
        self.blocks, self.stored = np.empty((2, pool.table.capacity), np.int32)
        """Working space, and the positions that the last offer stored."""

    def reach(self, hashes: Int64s, end: int) -> int:
        """Return where the run of cached blocks ends that starts at this position."""
        while end < len(hashes) and cached_block(self.pool.table, hashes[end], 0) != NONE:
            end += 1
        return end

    @subroutine
    def offer(
        self, chain: Int32s, hashes: Int64s, held: int, first: int, request: Request
    ) -> tuple[int, int]:
        """Extend a chain of `held` blocks over these hashes, and store those that are missing from
        `first` on, as far as there is room. Return its new length, and how many were stored.

        vLLM's LRU takes no notice of the blocks before `first`. To our policies they are hits.
        """
        table, room = self.pool.table, self.pool.table.free_count()
        end, known, missing = held, 0, 0
        while end < len(hashes):
            is_offered, block = end >= first, NONE
            if is_offered or not self.is_stock[0]:
                block = cached_block(table, hashes[end], 0)
            room -= is_offered if block == NONE else table.refs[block] == 0
            if room < 0:
                break
            if block != NONE:
                self.blocks[known], known = block, known + 1
            elif is_offered:
                self.stored[missing], missing = end, missing + 1
            chain[end], end = block, end + 1
        self.pool.claim(self.blocks[:known], True, request)
        self.pool.allocate(self.blocks[:missing], request.now)
        start = 0
        for index in range(missing):
            chain[self.stored[index]] = self.blocks[index]
            if index + 1 == missing or self.stored[index + 1] != self.stored[index] + 1:
                position: Any = np.int64(self.stored[start])
                self.pool.store(self.blocks[start : index + 1], hashes, 0, position, request)
                start = index + 1
        if held < end == request.prompt_tokens // table.block_size:
            self._let_go(chain[:end], request)
        return end, missing

    @subroutine
    def release(self, chain: Int32s, hashes: Int64s, request: Request) -> None:
        count, number = 0, request.number
        for position in range(len(chain)):
            if chain[position] == _LET_GO:
                chain[position] = block = cached_block(self.pool.table, hashes[position], 0)
                number = NONE  # To a predictor, this is no second use.
                if block != NONE:
                    self.blocks[count], count = block, count + 1
        self.pool.claim(self.blocks[:count], False, request)
        _, now, prompt_tokens, generated_tokens = request
        self._let_go(chain, Request(number, now, prompt_tokens, generated_tokens))

    @subroutine
    def _let_go(self, chain: Int32s, request: Request) -> None:
        count = 0
        for position in range(len(chain)):
            if chain[position] >= 0:
                self.blocks[count], count, chain[position] = chain[position], count + 1, _LET_GO
        self.pool.release(self.blocks[:count], request)


class Tier:
    """Owns a tier and switches its policy. It starts on `stock`, which is the class of LRU.

    With a capacity of 0 it stands in for none. A `pinned` policy stays through every switch.
    """

    def __init__(
        self,
        capacity: int,
        block_size: int,
        stock: type[Policy],
        pinned: PolicyFactory | None = None,
    ) -> None:
        ghost_pools = 0 if pinned is stock else _GHOST_POOLS
        self.pool = Pool(max(capacity, 1), block_size, stock, ghost_pools)
        self.compiled, self._stock = CompiledTier(self.pool.compiled, capacity > 0), stock
        self._struct: Any = Struct(self.compiled)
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

    def reach(self, hashes: Int64s, end: int) -> int:
        return _reach(self._struct, hashes, end)

    def find(self, hashes: Int64s) -> Int32s:
        """Return the block that has each of these, or NONE."""
        _find(self._struct, hashes, blocks := np.empty(len(hashes), np.int32))
        return blocks

    def offer(
        self, chain: Int32s, hashes: Int64s, held: int, first: int, request: Request
    ) -> tuple[int, Int32s]:
        """Return the chain's new length, and the positions that were stored."""
        end, count = self.pool.run(_offer, self._struct, chain, hashes, held, first, *request)
        return end, self.compiled.stored[:count]

    def release(self, chain: Int32s, hashes: Int64s, request: Request) -> None:
        self.pool.run(_release, self._struct, chain, hashes, *request)

    def compile(self) -> None:
        """See to it that no request waits for the compiler. These calls change nothing."""
        chain, hashes, nobody = np.empty(0, np.int32), np.empty(0, np.int64), Request(0, 0.0, 0, 0)
        self.offer(chain, hashes, 0, self.reach(hashes, 0), nobody)
        self.release(chain, hashes, nobody)
        self.pool.discard(self.find(hashes))


@gil_kernel
def _reach(tier: CompiledTier, hashes: Int64s, end: int) -> int:
    return tier.reach(hashes, end)


@gil_kernel
def _find(tier: CompiledTier, hashes: Int64s, out: Int32s) -> None:
    for index in range(len(hashes)):
        out[index] = cached_block(tier.pool.table, hashes[index], 0)


@gil_kernel
def _offer(
    tier: CompiledTier,
    chain: Int32s,
    hashes: Int64s,
    held: int,
    first: int,
    number: int,
    now: float,
    prompt: int,
    reply: int,
) -> tuple[int, int]:
    return tier.offer(chain, hashes, held, first, Request(number, now, prompt, reply))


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
