"""The CPU tier: a second pool, filled as vLLM's `OffloadingConnector` fills it.

Prompts are written through, replies are left out, and no block has a second copy. A request
*offers* its prompt's blocks as they are computed or loaded, and holds them meanwhile. After a load
the request does not offer its hit on the GPU, so its chain in the tier may have gaps of NONE.

vLLM may evict the blocks of a running request, which matters once a reply outlasts the tier's
turnover. So a request releases its prompt as soon as all of it is offered. When the request ends,
the blocks that are left become the most recent.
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
_RELEASED = -2  # Marks a block of a chain that the request has released.


class CpuTier(NamedTuple):
    """A replica's second cache tier, in CPU memory, as vLLM's `OffloadingConnector` keeps it.

    Attributes:
        tokens: The size of the tier, which must hold the longest prompt.
        policy: The tier's own eviction policy, as an `Arm`. With None, the tier evicts by whichever
            policy governs the GPU's pool.
    """

    tokens: int
    policy: PolicyFactory | None = None


class TierShape(NamedTuple):
    """A CPU tier as a controller knows it. With no blocks, there is no tier."""

    blocks: int = 0
    """The tier's blocks, of all cache groups together."""
    is_governed: bool = False
    """Whether the tier evicts by the policy that governs the pool."""


NO_TIER = TierShape()


class CompiledTier:
    """A tier as compiled code sees it."""

    def __init__(self, pool: CompiledPool, exists: bool) -> None:
        self.pool, self.exists, self.is_stock = pool, exists, np.ones(1, np.bool_)
        self.blocks, self.stored = np.empty((2, pool.table.capacity), np.int32)
        """Working space, and the positions that the last offer stored."""

    def reach(self, hashes: Int64s, end: int) -> int:
        """Return the end of the run of cached blocks that starts at the position `end`."""
        while end < len(hashes) and cached_block(self.pool.table, hashes[end], 0) != NONE:
            end += 1
        return end

    @subroutine
    def offer(
        self, chain: Int32s, hashes: Int64s, held: int, first: int, request: Request
    ) -> tuple[int, int]:
        """Extend a chain of `held` blocks over `hashes`. Return its length, and the blocks stored.

        Missing blocks from `first` on are stored, as far as there is room. Our policies count the
        blocks before `first` as hits, though vLLM's LRU ignores them.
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
            self._release_held(chain[:end], request)
        return end, missing

    @subroutine
    def release(self, chain: Int32s, hashes: Int64s, request: Request) -> None:
        count, number = 0, request.number
        for position in range(len(chain)):
            if chain[position] == _RELEASED:
                chain[position] = block = cached_block(self.pool.table, hashes[position], 0)
                number = NONE  # A predictor must not count this as a second use.
                if block != NONE:
                    self.blocks[count], count = block, count + 1
        self.pool.claim(self.blocks[:count], False, request)
        _, now, prompt_tokens, generated_tokens = request
        self._release_held(chain, Request(number, now, prompt_tokens, generated_tokens))

    @subroutine
    def _release_held(self, chain: Int32s, request: Request) -> None:
        count = 0
        for position in range(len(chain)):
            if chain[position] >= 0:
                self.blocks[count], count, chain[position] = chain[position], count + 1, _RELEASED
        self.pool.release(self.blocks[:count], request)


class Tier:
    """Owns a CPU tier and switches its policy, starting from `stock`, the class of LRU.

    A capacity of 0 stands for no tier. A `pinned` policy stays through every switch.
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
        """Return the block that caches each hash, or NONE."""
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
        """Compile the kernels with empty calls, so that no request waits for the compiler."""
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
