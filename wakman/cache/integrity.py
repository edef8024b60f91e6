"""Checks the invariants of a block table, in time proportional to the size of the pool."""

import numpy as np

from wakman.arrays import NONE
from wakman.cache.history import FORGOTTEN, FRESH
from wakman.cache.table import EMPTY, EVICTABLE, BlockTable
from wakman.errors import WakmanError


def check_integrity(table: BlockTable) -> None:
    """Raise an error that names the first broken invariant."""

    def require(holds: object, invariant: str) -> None:
        if not np.all(np.asarray(holds)):
            raise WakmanError(f"the pool is corrupt, as it is not true that {invariant}")

    history, is_free, is_cached = table.history, table.refs == 0, table.content != NONE
    require(table.refs >= 0, "no block has fewer than 0 holders")
    require(
        np.array_equal(
            np.sort(table.empty_blocks[: table.counts[EMPTY]]), np.flatnonzero(is_free & ~is_cached)
        ),
        "the empty blocks are the free ones with no content",
    )
    require(table.counts[EVICTABLE] == np.sum(is_free & is_cached), "evictable blocks are counted")

    blocks = np.flatnonzero(is_cached)
    contents, following = table.content[blocks], table.next_copy[blocks]
    require(table.content[following] == contents, "copies hold one content")
    require(table.previous_copy[following] == blocks, "copies are linked both ways")
    require(history.uses[contents] > 0, "a cached content has been used")
    hit = history.block[contents]
    require((hit != NONE) & (table.content[hit] == contents), "a hit gets the right content")

    ghosts = history.ghosts[history.ghosts != NONE]
    require(history.block[ghosts] == NONE, "no ghost is cached")
    require(history.ghosts[history.ghost_slot[ghosts]] == ghosts, "a ghost knows its slot")
    known = np.concatenate([np.unique(contents), ghosts])
    forgotten, fresh = list[int](), history.unused[FRESH]
    content = history.unused[FORGOTTEN]
    while 0 <= content < fresh and len(forgotten) <= fresh:
        forgotten.append(content)
        content = history.link[content]
    require(
        np.array_equal(np.sort(np.concatenate([known, forgotten])), np.arange(fresh)),
        "each content's id is cached, a ghost or unused",
    )
    linked = np.concatenate([history.buckets, history.link[known]])
    require(
        np.array_equal(np.sort(linked[linked != NONE]), np.sort(known)),
        "the hash table links each content once",
    )
    require(len(np.unique(history.key[known])) == len(known), "no key has two contents")
