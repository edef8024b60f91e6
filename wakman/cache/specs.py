"""The rules of one cache group: which blocks a request needs there, and when it releases them.

The rules follow vLLM's `SingleTypeKVCacheManager` of each kind. A group's *spec* is a record of
`SPEC`. An *index* counts the group's own blocks, and a *position* those of the anchor group.
"""

from typing import Any

import numpy as np

from wakman.arrays import NONE, Records
from wakman.cache.layout import KINDS, Layout, groups_in, numbering
from wakman.jit import jitable

FULL_KIND, WINDOW, CHUNKED, DRAFT_WINDOW, STATE = range(len(KINDS))
NEVER = 2**62

SPEC = np.dtype(
    [
        ("kind", np.int64),
        ("size", np.int64),  # The tokens in a block.
        ("parts", np.int64),  # The group's blocks at each position, or 1 if they are larger.
        ("lane", np.int64),  # The sum of the earlier groups' parts.
        ("reach", np.int64),  # How far back a token attends, at most.
        ("need", np.int64),  # The blocks that must end a hit, unless it needs them all.
        ("checkpoints", np.int64),
        ("lead", np.int64),  # The first group with the same rules, which goes just before it.
    ]
)
Spec = Any


def specs_of(layout: Layout, block_size: int) -> Records:
    """Return each group's spec, by our number."""
    groups = groups_in(layout, block_size)
    ours = [groups[place] for place in numbering(groups)]
    specs = np.zeros(len(ours), SPEC)
    specs["kind"] = [KINDS.index(group.kind) for group in ours]
    specs["size"] = [group.block_size for group in ours]
    specs["parts"] = np.maximum(block_size // specs["size"], 1)
    specs["lane"] = specs["parts"].cumsum() - specs["parts"]
    specs["reach"] = [max(group.window_tokens - 1, group.kind == "state") for group in ours]
    specs["need"] = -(-specs["reach"] // specs["size"])
    specs["checkpoints"] = [group.checkpoints for group in ours]
    specs["lead"] = [ours.index(group) for group in ours]
    return specs


@jitable
def blocks_for(spec: Spec, tokens: int) -> int:
    return (tokens + spec["size"] - 1) // spec["size"]


@jitable
def has_gaps(spec: Spec) -> bool:
    """Tell whether a request may lack a block between two that it holds."""
    return spec["kind"] >= DRAFT_WINDOW


@jitable
def skipped_blocks(spec: Spec, computed: int) -> int:
    """Return how many leading blocks a request no longer needs to read."""
    if spec["kind"] == FULL_KIND:
        return 0
    size = spec["size"]
    if spec["kind"] == CHUNKED:
        return (computed - computed % (spec["reach"] + 1)) // size
    return max(computed - spec["reach"], 0) // size


@jitable
def unread_blocks(spec: Spec, most: int, tokens: int) -> int:
    """Return how many leading blocks a hit of up to `most` of a prompt's `tokens` can do without.

    The result is NONE for a group whose hit is searched from the end.
    """
    if spec["kind"] == WINDOW or spec["kind"] == STATE:
        return NONE
    # A drafter reads only the window that ends the whole prompt.
    return skipped_blocks(spec, tokens if spec["kind"] == DRAFT_WINDOW else most)


@jitable
def next_slide(spec: Spec, computed: int) -> int:
    """Return the computed tokens at which a request can next release a block."""
    if spec["kind"] == FULL_KIND:
        return NEVER
    size = spec["size"]
    if spec["kind"] == STATE:
        return computed + 1 if computed % size == 0 else (computed // size + 1) * size
    if spec["kind"] == CHUNKED:
        return (computed // (spec["reach"] + 1) + 1) * (spec["reach"] + 1)
    return (max(computed - spec["reach"], 0) // size + 1) * size + spec["reach"]


@jitable
def first_new_block(spec: Spec, start: int, end: int) -> int:
    """Return the first block that a chunk takes. The chunk takes all from there to its end."""
    first = blocks_for(spec, start)
    if spec["kind"] == STATE:  # A chunk leaves one state, at its end.
        return max(first, blocks_for(spec, end) - 1)
    if spec["kind"] == DRAFT_WINDOW:
        return max(first, (end - spec["reach"] - 1) // spec["size"])
    return first


@jitable
def most_blocks(spec: Spec, tokens: int, step_tokens: int) -> int:
    """Return the most blocks that a request of this length holds at once."""
    blocks = blocks_for(spec, tokens)
    if spec["kind"] == FULL_KIND:
        return blocks
    if spec["kind"] == STATE:
        return 2 + spec["checkpoints"] * (step_tokens > 0)
    if spec["kind"] == CHUNKED:
        return min(blocks, blocks_for(spec, spec["reach"] + 1 + step_tokens))
    most = min(blocks, blocks_for(spec, spec["reach"] + step_tokens) + 1)
    if spec["kind"] == DRAFT_WINDOW:
        return min(most, 2 * (blocks_for(spec, spec["reach"] + 1) + 1))
    return most


@jitable
def blocks_to_admit(spec: Spec, hit: int, tokens: int, step_tokens: int) -> int:
    """Return the free blocks that vLLM wants for a whole prompt, beside its hit and checkpoint."""
    if spec["kind"] == STATE:
        return 1
    most = most_blocks(spec, tokens, step_tokens)
    return most if spec["kind"] == DRAFT_WINDOW else max(most - hit // spec["size"], 0)


@jitable
def is_kept_for(spec: Spec, index: int, boundary: int, align: int) -> bool:
    """Tell whether a hit that ends at the last multiple of `align` up to here needs this block."""
    end = boundary // align * align // spec["size"]
    if spec["kind"] == DRAFT_WINDOW:
        return (boundary + 1 - spec["reach"]) // spec["size"] <= index < end
    return end - spec["need"] <= index < end
