"""Reads vLLM's block hashes, and names what we take for granted about its blocks."""

from collections.abc import Sequence

import numpy as np

from wakman.arrays import Int64s
from wakman.errors import WakmanError
from wakman.jit import gil_kernel
from wakman.vllm.protocols import (
    Block,
)

RESERVED_BLOCKS = 1
"""vLLM never uses its block 0. In a chain, that stands in for the blocks before a window."""
GROUP_BYTES = 4
"""vLLM's key of a block is its hash, and then the number of its group."""


class OutOfStepError(WakmanError):
    """vLLM changed its pool in a way that our hooks did not see."""


def contents_of(blocks: Sequence[Block], groups: Sequence[int]) -> Int64s:
    """Describe the cached ones among vLLM's blocks, as `Mirror.adopt` takes them."""
    cached = [block for block in blocks if block.block_hash is not None]
    hashes = [block.block_hash for block in blocks if block.block_hash is not None]
    contents = np.empty((len(cached), 4), np.int64)
    contents[:, 0] = [block.block_id - RESERVED_BLOCKS for block in cached]
    contents[:, 1] = keys_of([key[:-GROUP_BYTES] for key in hashes])
    contents[:, 2] = [groups[int.from_bytes(key[-GROUP_BYTES:])] for key in hashes]
    contents[:, 3] = [block.block_hash_num_tokens or 0 for block in cached]
    return contents


def keys_of(digests: Sequence[bytes]) -> Int64s:
    """Return 62 bits of each. vLLM finds the hits itself, so a collision cannot cause one."""
    joined, keys = b"".join(digests), np.empty(len(digests), np.int64)
    size = len(digests[0]) if digests else 8
    if not size or size % 8 or len(joined) != size * len(digests):
        raise OutOfStepError("a block's hash is no digest")
    _take_keys(np.frombuffer(joined, np.int64), size // 8, keys)
    return keys


@gil_kernel  # NumPy would let go of the GIL for a long prompt.
def _take_keys(words: Int64s, stride: int, out: Int64s) -> None:
    for index in range(len(out)):
        out[index] = words[index * stride] >> 2
