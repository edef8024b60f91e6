"""The CPU tier: a second pool, filled as vLLM's `OffloadingConnector` fills it.

Prompts are written through, and replies are left out. The tier keeps no second copy of a block. So
what a request holds there is just a span of positions, and its blocks are found by their hashes.
"""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool, PolicyFactory, Pool
from wakman.cache.table import cached_block
from wakman.jit import gil_kernel
from wakman.jit.structs import Struct


class Positions(NamedTuple):
    """The span of its prompt that a request holds."""

    first: int
    end: int


class _Parts(NamedTuple):
    pool: CompiledPool
    blocks: Int32s
    others: Int32s
    """This and the `blocks` are working space."""


class Tier:
    def __init__(self, capacity: int, block_size: int, policy: PolicyFactory) -> None:
        self.pool = Pool(capacity, block_size, policy, 0)
        blocks, others = np.empty((2, capacity), np.int32)
        self._parts: Any = Struct(_Parts(self.pool.compiled, blocks, others))

    def load(self, hashes: Int64s, hits: int, request: Request) -> Positions:
        """Hold the run of blocks that follows a prompt's `hits` on the GPU."""
        end = _hold(self._parts, hashes[: _reach(self._parts, hashes, hits)], hits, *request)
        # After a load, vLLM does not look at the blocks before it.
        return Positions(hits, end) if end > hits else Positions(0, 0)

    def store(self, span: Positions, hashes: Int64s, request: Request) -> Positions:
        """Hold the rest of a prompt too, as far as there is room."""
        return span._replace(end=_hold(self._parts, hashes, span.end, *request))

    def release(self, span: Positions, hashes: Int64s, request: Request) -> None:
        _release(self._parts, hashes[span.first : span.end], *request)


@gil_kernel
def _reach(parts: _Parts, hashes: Int64s, end: int) -> int:
    while end < len(hashes) and cached_block(parts.pool.table, hashes[end], 0) != NONE:
        end += 1
    return end


@gil_kernel
def _hold(
    parts: _Parts, hashes: Int64s, first: int, number: int, now: float, prompt: int, reply: int
) -> int:
    """Claim the blocks from this position on, and store those that are missing. Return the end."""
    pool, blocks, count, known = parts.pool, parts.blocks, 0, 0
    room, request = pool.table.free_count(), Request(number, now, prompt, reply)
    for block_hash in hashes[first : first + len(blocks)]:
        block = cached_block(pool.table, block_hash, 0)
        room -= block == NONE or pool.table.refs[block] == 0
        if room < 0:
            break
        blocks[count] = parts.others[known] = block
        count, known = count + 1, known + (block != NONE)
    pool.claim(parts.others[:known], True, request)
    new, taken = parts.others[: count - known], 0
    pool.allocate(new, request.now)
    for place in range(count):
        if blocks[place] == NONE:
            pool.store(new[taken : taken + 1], hashes, 0, first + place, request)
            taken += 1
    return first + count


@gil_kernel
def _release(
    parts: _Parts, hashes: Int64s, number: int, now: float, prompt: int, reply: int
) -> None:
    for place in range(len(hashes)):
        parts.blocks[place] = cached_block(parts.pool.table, hashes[place], 0)
    parts.pool.release(parts.blocks[: len(hashes)], Request(number, now, prompt, reply))
