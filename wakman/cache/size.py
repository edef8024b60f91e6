"""Converts a pool's size between tokens and blocks, and finds the longest request that fits."""

import math
from bisect import bisect_right
from functools import partial
from typing import NamedTuple

import numpy as np

from wakman.arrays import Records
from wakman.cache import specs as rules
from wakman.cache.layout import FULL, Layout, PlannedLayout, group_count
from wakman.cache.specs import FULL_KIND, specs_of
from wakman.errors import WakmanError
from wakman.names import STEP_TOKENS

_MAX_BLOCKS = 50_000_000  # Content ids are 32-bit, and a pool this large takes over 10 GB.
_BOUNDARIES = 3  # A request caches a window at its junction, and two at its end.


class Shape(NamedTuple):
    """The size and layout of a live pool."""

    capacity: int
    """Usable blocks, of all groups together."""
    block_size: int
    layout: Layout = FULL

    @property
    def cache_tokens(self) -> int:
        """The pool's tokens for each group. `shape_of` turns them back into this shape."""
        if isinstance(self.layout, PlannedLayout):
            return -(-self.capacity * self.block_size // group_count(self.layout))
        return self.capacity // group_count(self.layout) * self.block_size

    def longest_request(self, step_tokens: int = STEP_TOKENS) -> int:
        """Return the most tokens, of prompt and reply, that the pool can serve alone."""
        if not isinstance(self.layout, PlannedLayout):  # vLLM wants a block to spare in a window.
            return self.cache_tokens - self.block_size * bool(self.layout.window_groups)
        blocks = partial(_request_blocks, specs_of(self.layout, self.block_size), step_tokens)
        return bisect_right(range(1, 2**31), self.capacity - self.layout.window_groups, key=blocks)


def _request_blocks(specs: Records, step_tokens: int, tokens: int) -> int:
    """Return a request's most blocks, with its hit, which stays in use if others share it."""
    hit = np.minimum(specs["need"], -(-tokens // specs["size"])).sum()
    return int(hit) + sum(rules.most_blocks(spec, tokens, step_tokens) for spec in specs)


def tokens_to_serve(tokens: int, block_size: int, layout: Layout, step_tokens: int) -> int:
    """Return the `cache_tokens` that a request of this length takes, in traffic of these blocks."""
    if not isinstance(layout, PlannedLayout):
        return tokens
    size = replayed_block_size(layout, block_size)
    blocks = _request_blocks(specs_of(layout, size), step_tokens, tokens) + layout.window_groups
    return max(Shape(blocks, size, layout).cache_tokens, size)


def shape_of(
    cache_tokens: int, block_size: int, layout: Layout, key: str = "cache.tokens"
) -> Shape:
    """Return the pool that has these tokens for each group."""
    blocks, groups = pool_blocks(cache_tokens, block_size, key), group_count(layout)
    if isinstance(layout, PlannedLayout):  # Planned groups take unequal numbers of blocks.
        return Shape(int(cache_tokens * groups // block_size), block_size, layout)
    return Shape(blocks * groups, block_size, layout)


def pool_blocks(cache_tokens: int, block_size: int, key: str = "cache.tokens") -> int:
    """Return the pool's blocks. Tokens that do not make a whole block are left unused."""
    if not block_size <= cache_tokens <= _MAX_BLOCKS * block_size:
        raise WakmanError(
            f"{key} must be from {block_size} (one block) to "
            f"{_MAX_BLOCKS * block_size:,}, not {cache_tokens}"
        )
    return int(cache_tokens // block_size)


def replayed_block_size(layout: Layout, traffic_block_size: int) -> int:
    """Return the anchor group's block size: the model's, or the traffic's where that is larger."""
    if not isinstance(layout, PlannedLayout):
        return traffic_block_size
    parts = math.lcm(*specs_of(layout, layout.block_size)["parts"].tolist())
    return max(layout.block_size, -(-traffic_block_size // parts) * parts)


def ample_blocks(layout: Layout, block_size: int, positions: int, requests: int) -> int:
    """Return the blocks for each group with which a pool never evicts.

    `positions` counts the blocks of all the requests' chains, partial ones included.
    """
    if not isinstance(layout, PlannedLayout):
        return positions
    total = 0
    for spec in specs_of(layout, block_size):
        most = 2 * rules.most_blocks(spec, positions * block_size, STEP_TOKENS)
        every = positions * spec["parts"]
        is_sparse = spec["kind"] != FULL_KIND and not layout.dense
        kept = requests * (_BOUNDARIES + 1) * (spec["need"] + 1) if is_sparse else every
        total += min(every, kept) + most * (spec["kind"] != FULL_KIND) + spec["need"] + 1
    return -(-int(total) // group_count(layout))
