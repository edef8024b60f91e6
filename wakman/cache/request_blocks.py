"""A request's allocations, stores and releases in a pool, group by group and in vLLM's order.

A request's `REQUEST_BLOCKS` record says where its blocks are in `chains`, an array that many
requests share. The simulator and the shadows both work through these functions.
"""

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache.groups import Groups, RequestBlocks
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool
from wakman.cache.specs import FULL_KIND, STATE, Spec, blocks_for, first_new_block, skipped_blocks
from wakman.jit import jitable, subroutine

REQUEST_BLOCKS = np.dtype(
    [
        ("base", np.int64),  # The request's chains start at this position,
        ("room", np.int64),  # and have this many. The other fields count tokens.
        ("hit", np.int64),
        ("junction", np.int64),  # Where the full groups alone would have ended the hit, or 0.
        ("tokens", np.int64),  # The request has taken blocks for this many.
        ("limit", np.int64),  # The blocks taken could hold this many.
        ("stored", np.int64),
        ("slid", np.int64),  # Blocks that are not needed beyond this many are released.
        ("slides_at", np.int64),
        ("tip", np.int64),  # The end of the last state that the request cached, or 0.
        ("checkpoint", np.int64),  # The end of the state that this step saves in mid-chunk, or 0.
        ("pinned", np.int64),  # The end of the reply's state that is kept to cache later, or 0.
    ]
)


@jitable
def look_up(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, hashes: Int64s, tokens: int
) -> int:
    """Record a prompt's prefix hit in `own`, and return its tokens. `claim` takes the blocks."""
    hit, junction = pool.groups.find_hit(pool.table, hashes, tokens, chains, own)
    begin(pool.groups, own, hit, junction)
    return hit


@jitable
def begin(groups: Groups, own: RequestBlocks, hit: int, junction: int) -> None:
    own["hit"] = own["tokens"] = own["limit"] = own["stored"] = own["slid"] = hit
    own["junction"], own["slides_at"] = junction, groups.next_slide(hit)
    own["tip"] = own["checkpoint"] = own["pinned"] = 0


@jitable
def plan_load(groups: Groups, own: RequestBlocks, loaded: int, junction: int) -> None:
    """Note what a CPU tier adds to a hit, before `claim`. A load passes over windows and states."""
    own["slid"], own["slides_at"] = loaded, groups.next_slide(loaded)
    own["junction"] = max(own["junction"], junction)


@subroutine
def fits(pool: CompiledPool, chains: Int32s, own: RequestBlocks, blocks: int) -> bool:
    """Tell whether this many blocks would still be free once a hit is claimed."""
    spare = pool.table.free_count() - blocks
    if spare >= own["hit"] // pool.groups.unit * pool.groups.lanes:
        return True
    for group in range(pool.groups.total):
        for block in chains[_held(pool, own, group, own["tokens"])]:
            spare -= block != NONE and pool.table.refs[block] == 0
    return spare >= 0


@subroutine
def claim(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, is_hit: bool, request: Request
) -> None:
    for group in pool.groups.order:
        pool.claim(chains[_held(pool, own, group, own["tokens"])], is_hit, request)


@jitable
def extend(
    pool: CompiledPool,
    chains: Int32s,
    own: RequestBlocks,
    hashes: Int64s,
    tokens: int,
    request: Request,
) -> None:
    """Take the blocks for one chunk. Like vLLM, cache them before they are computed.

    If the chunk has a checkpoint, `release_checkpoint` must follow for each group.
    """
    checkpoint = pool.groups.checkpoint_in(own["tokens"], tokens, request)
    grow(pool, chains, own, tokens, request)
    own["checkpoint"] = checkpoint
    if checkpoint:
        _save_checkpoint(pool, chains, own, hashes, request)
    store(pool, chains, own, hashes, tokens, request)


@subroutine
def _save_checkpoint(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, hashes: Int64s, request: Request
) -> None:
    """Cache a checkpoint in a gap of the request's chains. vLLM keeps these blocks apart."""
    groups, index = pool.groups, own["checkpoint"] // pool.groups.unit - 1
    for group in groups.order:
        if groups.specs[group]["checkpoints"]:
            block = chains[groups.chain(own, group)][index : index + 1]
            pool.allocate(block, request.now)
            pool.store(block, hashes, group, index, request)
    own["tip"] = own["checkpoint"]


@subroutine
def release_checkpoint(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, group: int, request: Request
) -> None:
    """Release a group's checkpoint of the last chunk, as vLLM does once a step is scheduled."""
    if own["checkpoint"] and pool.groups.specs[group]["checkpoints"]:
        block = chains[pool.groups.chain(own, group)][own["checkpoint"] // pool.groups.unit - 1 :]
        pool.release(block[:1], request)
        block[0] = NONE


@jitable
def grow(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, tokens: int, request: Request
) -> None:
    """Take the blocks for one chunk, which ends at these tokens."""
    groups = pool.groups
    if tokens > own["room"] * groups.unit:  # A slice would be cut short in silence.
        raise IndexError("a request has more blocks than it has room for")
    if tokens > own["limit"]:
        grains = (tokens + groups.grain - 1) // groups.grain
        if groups.is_one_chain:
            pool.allocate(chains[own["base"] :][own["limit"] // groups.unit : grains], request.now)
        else:
            _grow_each(pool, chains, own, tokens, request)
        own["limit"] = grains * groups.grain
    own["tokens"] = tokens


@subroutine
def _grow_each(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, tokens: int, request: Request
) -> None:
    groups = pool.groups
    for group in groups.order:
        spec, chain = groups.specs[group], chains[groups.chain(own, group)]
        first = max(first_new_block(spec, own["tokens"], tokens), _first_held(pool, own, group))
        for index in range(blocks_for(spec, own["tokens"]), first):
            chain[index] = NONE
        pool.allocate(chain[first : blocks_for(spec, tokens)], request.now)


@jitable
def store(
    pool: CompiledPool,
    chains: Int32s,
    own: RequestBlocks,
    hashes: Int64s,
    tokens: int,
    request: Request,
) -> None:
    """Cache the blocks that these tokens fill, as far as a hit could end there."""
    groups, stored = pool.groups, tokens // pool.groups.align * pool.groups.align
    if stored > own["stored"] and groups.is_one_chain:
        first, chain = own["stored"] // groups.unit, chains[own["base"] :]
        pool.store(chain[first : stored // groups.unit], hashes, 0, first, request)
    elif stored > own["stored"]:
        _store_in_each(pool, chains, own, hashes, tokens, request)
    own["stored"] = max(own["stored"], stored)


@subroutine
def _store_in_each(
    pool: CompiledPool,
    chains: Int32s,
    own: RequestBlocks,
    hashes: Int64s,
    tokens: int,
    request: Request,
) -> None:
    groups, stored = pool.groups, tokens // pool.groups.align * pool.groups.align
    for group in groups.order:
        spec, chain = groups.specs[group], chains[groups.chain(own, group)]
        first, end = own["stored"] // spec["size"], stored // spec["size"]
        if spec["kind"] != FULL_KIND:
            first = max(first, _first_held(pool, own, group))
        while first < end:
            stop = end if spec["kind"] == FULL_KIND else first
            while stop < end and _is_to_cache(pool, chain, own, group, stop, request):
                stop += 1
            pool.store(chain[first:stop], hashes, group, first, request)
            if spec["kind"] == STATE and stop > first:
                own["tip"] = stop * spec["size"]
            first = stop + 1


@jitable
def slide(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, tokens: int, request: Request
) -> None:
    """Release the blocks that are of no more use, now that these tokens are computed."""
    if tokens >= own["slides_at"]:
        _slide_each(pool, chains, own, tokens, request)


@subroutine
def _slide_each(
    pool: CompiledPool, chains: Int32s, own: RequestBlocks, tokens: int, request: Request
) -> None:
    groups, pinned = pool.groups, own["pinned"]
    boundary = tokens // groups.unit
    if groups.state != NONE and boundary > groups.reply_from(request) // groups.unit:
        # A resumed prefill leaves no state at the boundaries that it passes.
        has_state = chains[groups.chain(own, groups.state)][boundary - 1] != NONE
        pinned = boundary * groups.unit if has_state else pinned
    for group in groups.order:
        end = _released_blocks(groups.specs[group], tokens, pinned) * groups.specs[group]["size"]
        pool.release(chains[_held(pool, own, group, min(end, own["limit"]))], request)
    own["slid"], own["slides_at"], own["pinned"] = tokens, groups.next_slide(tokens), pinned


@subroutine
def compute(
    pool: CompiledPool,
    chains: Int32s,
    own: RequestBlocks,
    hashes: Int64s,
    tokens: int,
    request: Request,
) -> bool:
    """Go through all the chunks up to these tokens at once. Return False if the blocks run out."""
    groups, has_room = pool.groups, True
    while has_room and own["tokens"] < tokens:
        start, most = own["tokens"], groups.step_tokens
        slide(pool, chains, own, start, request)
        chunk = min(tokens - start, most)
        end = start + (groups.cut_chunk(start, chunk, own["junction"], request, most) or chunk)
        free = pool.table.free_count()
        has_room = groups.has_room(free, start, end, request)
        if not has_room:
            end = max((start // groups.unit + free // groups.lanes) * groups.unit, start)
        extend(pool, chains, own, hashes, end, request)
        for group in groups.order[: groups.total * (own["checkpoint"] > 0)]:
            release_checkpoint(pool, chains, own, group, request)
    return has_room


@subroutine
def release(
    pool: CompiledPool,
    chains: Int32s,
    own: RequestBlocks,
    hashes: Int64s,
    computed: int,
    is_complete: bool,
    request: Request,
) -> None:
    for group in pool.groups.order:
        if pool.groups.specs[group]["kind"] == STATE:
            _store_reply_state(pool, chains, own, hashes, computed, group, request)
            if is_complete:
                _follow_tip(pool, own, hashes, group)
        pool.release(chains[_held(pool, own, group, own["tokens"])], request)


@jitable
def _store_reply_state(
    pool: CompiledPool,
    chains: Int32s,
    own: RequestBlocks,
    hashes: Int64s,
    computed: int,
    group: int,
    request: Request,
) -> None:
    size, chain = pool.groups.unit, chains[pool.groups.chain(own, group)]
    index = min(computed, own["limit"]) // size - 1
    first = max(pool.groups.reply_from(request) // size, _first_held(pool, own, group))
    is_reply = first <= index < len(hashes)
    if is_reply and chain[index] != NONE and pool.table.content[chain[index]] == NONE:
        pool.store(chain[index : index + 1], hashes, group, index, request)
        own["tip"] = (index + 1) * size


@jitable
def _follow_tip(pool: CompiledPool, own: RequestBlocks, hashes: Int64s, group: int) -> None:
    size, hit, tip = pool.groups.unit, own["hit"], own["tip"]
    if own["junction"]:
        pool.tips.forget(group, hashes[own["junction"] // size - 1])
    if tip and tip != own["junction"]:
        hit_hash = hashes[max(hit // size - 1, 0)]
        pool.demote(pool.tips.follow(pool.table, group, hashes[tip // size - 1], hit > 0, hit_hash))


@jitable
def _is_to_cache(
    pool: CompiledPool, chain: Int32s, own: RequestBlocks, group: int, index: int, request: Request
) -> bool:
    """Tell whether a full block is to be cached now. A checkpoint is cached already."""
    is_new = chain[index] != NONE and pool.table.content[chain[index]] == NONE
    return is_new and pool.groups.is_retained(group, index, own["junction"], request.prompt_tokens)


@jitable
def _held(pool: CompiledPool, own: RequestBlocks, group: int, tokens: int) -> slice:
    """Return the slice of the chains with a group's blocks for these tokens. Some may be NONE."""
    spec, start = pool.groups.specs[group], pool.groups.chain(own, group).start
    return slice(start + _first_held(pool, own, group), start + blocks_for(spec, tokens))


@jitable
def _first_held(pool: CompiledPool, own: RequestBlocks, group: int) -> int:
    return _released_blocks(pool.groups.specs[group], own["slid"], own["pinned"])


@jitable
def _released_blocks(spec: Spec, computed: int, pinned: int) -> int:
    """Return how many leading blocks a request has released, once these tokens are computed."""
    return skipped_blocks(spec, pinned if pinned and spec["kind"] == STATE else computed)
