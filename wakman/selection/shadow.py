"""Shadows: simulated pools that follow the live events, each under a policy of its own.

Hashes are chained, so every k-th hash names a block k times as large, and a shadow of such blocks
costs a k-th of the work. A shadow holds a prompt's blocks for as long as the live request does, and
adds the reply's blocks when the request releases them. A shadow never delays or preempts a request,
and caches no more of a chain than an event says is computed.

A load from a CPU tier passes over windows and states, which the pool then lacks. So a shadow asks
its tier how far a load would go. That tier has not yet seen the events of the same feed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s, Records
from wakman.cache import history, request_blocks
from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME
from wakman.cache.groups import Groups, prefill_end
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool, Pool
from wakman.cache.request_blocks import REQUEST_BLOCKS
from wakman.cache.specs import blocks_for
from wakman.cache.table import BlockTable
from wakman.cache.tier import CompiledTier
from wakman.cache.tier_handle import Tier
from wakman.errors import InterruptedRunError
from wakman.jit import jitable, kernel, subroutine
from wakman.jit.structs import Struct
from wakman.selection.feed import CARRIED, EVENTS, OWNERS, Feed
from wakman.simulator.simulation import no_tier

_GROUP = 0

LOOKUP = np.dtype(
    [
        ("hit_tokens", np.int64),
        ("known_tokens", np.int64),  # The leading run that is cached or a ghost.
        ("uses", np.int64),  # The uses of that run's last block, before this request.
        ("idle_seconds", np.float64),  # The time since that block was last used.
    ]
)
"""What a shadow knew of a prompt at its first admission, with 0 for any other event.

Only the first of the `Shadows` fills in more than `hit_tokens`.
"""


class _Memory(NamedTuple):
    """The blocks that each shadow holds for each owner in a feed."""

    chains: Int32s
    blocks_of: Records


class Shadows:
    """Shadow pools of one layout, which must follow every feed of one `Feeder`, in order."""

    def __init__(self, *pools: Pool, tiers: Sequence[Tier] = ()) -> None:
        self.pools, self._tiers, self._followed = pools, tiers, 0
        self._memory, self._spare = self._new_memory(0, 0), self._new_memory(0, 0)

    def follow(self, feed: Any) -> Records:
        """Apply a feed's events, and return a `LOOKUP` for each shadow and event."""
        number, events, owners, _ = feed.source.counts.tolist()
        if number != self._followed + 1:
            raise InterruptedRunError
        length, (chains, records) = feed.source.bases[owners], self._spare.source
        if (
            length * self.pools[0].compiled.groups.lanes > chains.shape[1]
            or owners > records.shape[1]
        ):
            self._spare = self._new_memory(length * 3 // 2, owners * 3 // 2)
        self._memory, self._spare = self._spare, self._memory
        lookups = np.zeros((len(self.pools), events), LOOKUP)
        for shadow, pool in enumerate(self.pools):
            tier = (self._tiers[shadow] if self._tiers else no_tier()).struct
            pool.run(_follow, pool.struct, tier, feed, self._spare, self._memory, shadow, lookups)
        self._followed = number
        return lookups

    def clear(self, now: float) -> None:
        for pool in self.pools:
            pool.clear(now)

    def _new_memory(self, blocks: int, owners: int) -> Any:
        """Return a `Struct`, which compiled code takes for a `_Memory`."""
        shadows, lanes = len(self.pools), self.pools[0].compiled.groups.lanes
        chains = np.empty((shadows, lanes * blocks), np.int32)
        return Struct(_Memory(chains, np.zeros((shadows, owners), REQUEST_BLOCKS)))


@kernel
def _follow(
    pool: CompiledPool,
    tier: CompiledTier,
    feed: Feed,
    earlier: _Memory,
    memory: _Memory,
    shadow: int,
    lookups: Records,
) -> None:
    chains, blocks_of, size = memory.chains[shadow], memory.blocks_of[shadow], pool.table.block_size
    old_chains, old_blocks_of = earlier.chains[shadow], earlier.blocks_of[shadow]
    _carry_over(pool.groups, feed, old_chains, old_blocks_of, chains, blocks_of)
    for index in range(feed.counts[EVENTS]):
        event, own = feed.records[index], blocks_of[feed.owner[index]]
        hashes = feed.hashes[feed.offsets[index] : feed.offsets[index + 1]]
        request = Request(
            event["request"], event["time"], event["prompt_tokens"], event["generated_tokens"]
        )
        is_new, computed = event["kind"] == ADMIT, event["computed_tokens"]
        if is_new or event["kind"] == RESUME:
            tokens = max(computed, request.prompt_tokens + request.generated_tokens)
            hit = request_blocks.look_up(pool, chains, own, hashes, tokens)
            if is_new:
                lookups[shadow, index]["hit_tokens"] = hit
            if is_new and shadow == 0:
                prompt = hashes[: (tokens - 1) // size]
                _find_known(pool.table, prompt, hit // size, request.now, lookups[shadow, index])
            loaded = hit
            if tier.exists and pool.groups.has_windows():
                loaded = _plan_load(pool, tier, chains, own, hashes, tokens)
            request_blocks.claim(pool, chains, own, is_new, request)
            if loaded > hit:
                request_blocks.grow(pool, chains, own, loaded, request)
                request_blocks.store(pool, chains, own, hashes, loaded, request)

        end = min(computed, (len(hashes) + 1) * size - 1)
        # A prompt's last chunk decides which states and windows are cached, so it stays whole.
        if not pool.groups.is_planned or computed < prefill_end(request):
            end = end // size * size
        releases = event["kind"] == FINISH or event["kind"] == PREEMPT
        if releases and pool.groups.checkpoints and end // size > request.prompt_tokens // size:
            # A reply is decoded, so it has a state at its last boundary, which a chunk would pass.
            request_blocks.compute(pool, chains, own, hashes, end // size * size, request)
        has_room = request_blocks.compute(pool, chains, own, hashes, end, request)
        behind = computed if has_room and not pool.groups.is_planned else own["tokens"]
        behind = min(behind, own["limit"] + size - 1)
        request_blocks.slide(pool, chains, own, behind, request)
        # A reply's first tokens let go of a window's oldest block, and so decide its age in LRU.
        # A resumed reply's state has to stay, since it is cached only if the request ends there.
        has_state = pool.groups.state != NONE and behind // size > request.prompt_tokens // size
        if (
            pool.groups.is_planned
            and behind >= prefill_end(request)
            and not (releases or has_state)
        ):
            request_blocks.slide(
                pool, chains, own, min(own["slides_at"], behind + size - 1), request
            )
        if releases:
            request_blocks.release(
                pool, chains, own, hashes, behind, event["kind"] == FINISH, request
            )


@subroutine
def _plan_load(
    pool: CompiledPool, tier: CompiledTier, chains: Int32s, own: Any, hashes: Int64s, tokens: int
) -> int:
    """Return where a hit would end with a load from the tier, if the pool has room for that."""
    hit = own["hit"]
    loaded, junction = tier.reach(hashes, hit, tokens)
    if not request_blocks.fits(pool, chains, own, pool.groups.blocks_to_load(hit, loaded)):
        return hit
    request_blocks.plan_load(pool.groups, own, loaded, junction)
    return loaded


@jitable
def _carry_over(
    groups: Groups,
    feed: Feed,
    old_chains: Int32s,
    old_blocks_of: Records,
    chains: Int32s,
    blocks_of: Records,
) -> None:
    """Lay out the blocks of this feed's owners, and copy in those that are carried over."""
    for index in range(feed.counts[OWNERS]):
        own, is_carried = blocks_of[index], index < feed.counts[CARRIED]
        if is_carried:
            blocks_of[index] = old_blocks_of[feed.former[index]]
        else:
            request_blocks.begin(groups, own, 0, 0)
        own["base"], own["room"] = feed.bases[index], feed.bases[index + 1] - feed.bases[index]
        for group in range(groups.total * is_carried):
            source = old_chains[groups.chain(old_blocks_of[feed.former[index]], group)]
            target = chains[groups.chain(own, group)]
            for place in range(blocks_for(groups.specs[group], own["tokens"])):
                target[place] = source[place]


@subroutine
def _find_known(table: BlockTable, hashes: Int64s, hits: int, now: float, out: Any) -> None:
    first, last = max(hits - 1, 0), NONE
    history.fetch(table.history, hashes[first:], _GROUP)
    for position in range(first, len(hashes)):
        content = history.find(table.history, history.key_of(hashes[position], _GROUP))
        if content == NONE:
            break
        out["known_tokens"], last = (position + 1) * table.block_size, content
    if last != NONE:
        out["uses"] = table.history.uses[last]
        out["idle_seconds"] = now - table.history.used_at[last]
