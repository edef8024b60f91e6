"""The CPU tier: a second pool, filled as vLLM's `OffloadingConnector` fills it.

Prompts are written through, replies are left out, and no block has a second copy. A request
*offers* its prompt's blocks as they are computed or loaded, and holds them meanwhile. After a load
the request does not offer its hit on the GPU, so its chain in the tier may have gaps of NONE.

vLLM may evict the blocks of a running request, which matters once a reply outlasts the tier's
turnover. So a request releases its prompt as soon as all of it is offered. When the request ends,
the blocks that are left become the most recent.

All cache groups share the tier's blocks. Of windows and states, a request offers just those that
the pool retains. Its chain has every group's blocks, ordered as vLLM's LRU orders them: by their
last token, and then by vLLM's number for the group.
"""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import specs as rules
from wakman.cache.groups import Groups
from wakman.cache.layout import Layout
from wakman.cache.policy import Request
from wakman.cache.pool import CompiledPool, PolicyFactory
from wakman.cache.specs import CHUNKED, FULL_KIND, STATE, blocks_for
from wakman.cache.table import cached_at, cached_block, tag_of
from wakman.jit import subroutine

_RELEASED = -2  # Marks a block of a chain that the request has released.


class CpuTier(NamedTuple):
    """A replica's second cache tier, in CPU memory, as vLLM's `OffloadingConnector` keeps it.

    Attributes:
        tokens: The size of the tier, for each cache group. It must hold the longest prompt.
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
    """A tier as compiled code sees it.

    A request's `chain` has `lanes` slots for each of the prompt's `hashes`, and starts as all NONE.
    `held` counts the positions that it has offered.
    """

    def __init__(self, pool: CompiledPool, layout: Layout, exists: bool) -> None:
        self.pool, self.exists, self.is_stock = pool, exists, np.ones(1, np.bool_)
        self.blocks, self.stored = np.empty((2, pool.table.capacity), np.int32)
        """Working space. After `take`, these start with the new blocks and their indices."""
        self.groups = Groups(layout, pool.table.block_size)
        specs, order = self.groups.specs, self.groups.order
        groups = np.repeat(np.arange(len(specs)), specs["parts"])
        parts = np.arange(len(groups)) - specs["lane"][groups]
        lanes = np.lexsort((np.argsort(order)[groups], (parts + 1) * specs["size"][groups]))
        self.places = np.argsort(lanes)
        """Where each lane's block stands among those of its position."""
        following = specs["parts"][groups] - 1 - parts
        self.tags = np.array([*map(tag_of, groups, following)], np.int64)[lanes]
        self.needs = -(-(specs["reach"] + (specs["kind"] != STATE)) // specs["size"])
        """The blocks that must end a load. Unlike the pool, the tier wants a whole window."""
        self.lookups = order[np.argsort(-self.needs[order], kind="stable")]

    @subroutine
    def reach(self, hashes: Int64s, hit: int, tokens: int) -> tuple[int, int]:
        """Return where a load after a hit in the pool would end, and its junction.

        The junction is where the full groups alone would have ended the load, or 0 if no further.
        """
        groups, table = self.groups, self.pool.table
        most = min(tokens - groups.has_windows(), len(hashes) * groups.unit)
        if groups.state != NONE:
            most = most // groups.unit * groups.unit
        if most - hit < groups.unit:
            return hit, 0
        for group in range(groups.full):
            end = hit // groups.unit
            while end * groups.unit < most and cached_block(table, hashes[end], group) != NONE:
                end += 1
            most = min(most, end * groups.unit)
        junction, before = most, NONE
        while hit < most != before:  # If a group shortens the load, the rest are asked again.
            before = most
            for group in self.lookups[: groups.total * groups.has_windows()]:
                if group >= groups.full:
                    most = self._last_window(hashes, group, hit, most)
        return most, junction if junction > most else 0

    def _last_window(self, hashes: Int64s, group: int, hit: int, most: int) -> int:
        """Return the end of a group's last run of blocks that is long enough, or joins the hit."""
        spec = self.groups.specs[group]
        end = index = blocks_for(spec, most)
        while index > max(end - self.needs[group], hit // spec["size"]):
            index -= 1
            if cached_at(self.pool.table, hashes, group, index) == NONE:
                end = index
        most = min(most, end * spec["size"])
        return most if most - hit >= spec["size"] else hit

    @subroutine
    def load(
        self, chain: Int32s, hashes: Int64s, held: int, hit: int, loaded: int, request: Request
    ) -> int:
        """Hold the blocks that a load reads. Return the new `held`."""
        groups, reached = self.groups, held
        for group in groups.order:
            spec = groups.specs[group]
            start, first = held, hit // spec["size"]
            if group >= groups.full:
                start = first = max(first, rules.skipped_blocks(spec, loaded))
            end = min(blocks_for(spec, loaded), len(hashes) * spec["parts"])
            end, _ = self.take(chain, hashes, group, start, first, end, request)
            reached = reached if group else end
        return self.settle(chain, reached, request)

    @subroutine
    def offer(
        self,
        chain: Int32s,
        hashes: Int64s,
        held: int,
        start: int,
        end: int,
        junction: int,
        request: Request,
    ) -> int:
        """Offer a prompt as far as the chunk from `start` to `end`. Return the new `held`."""
        groups, reached = self.groups, held
        for turn in range(2 * groups.total):  # vLLM hands over a step's states first.
            group = groups.order[turn % groups.total]
            spec = groups.specs[group]
            if (spec["kind"] == STATE) != (turn < groups.total):
                continue
            last = min(end // spec["size"], len(hashes) * spec["parts"])
            if spec["kind"] == FULL_KIND:
                last, _ = self.take(chain, hashes, group, held, held, last, request)
                reached = reached if group else last
                continue
            first = max(held * spec["parts"], rules.skipped_blocks(spec, start))
            if spec["kind"] == STATE:
                first = start // spec["size"]
            while first < last:
                stop = first
                while stop < last and self._is_kept(group, stop, start, end, junction, request):
                    stop += 1
                if stop > first:
                    self.take(chain, hashes, group, first, first, stop, request)
                first = stop + 1
        return self.settle(chain, reached, request)

    @subroutine
    def offer_rest(
        self, chain: Int32s, hashes: Int64s, held: int, start: int, junction: int, request: Request
    ) -> int:
        """Offer all of a prompt that is computed from `start`, in the chunks that it would have."""
        groups, most, prompt = self.groups, self.groups.step_tokens, request.prompt_tokens
        start = max(min(start, prompt - 1), 0)
        while start < prompt:
            chunk = min(prompt - start, most)
            end = start + (groups.cut_chunk(start, chunk, junction, request, most) or chunk)
            held, start = self.offer(chain, hashes, held, start, end, junction, request), end
        return held

    def _is_kept(
        self, group: int, index: int, start: int, end: int, junction: int, request: Request
    ) -> bool:
        groups = self.groups
        spec = groups.specs[group]
        if spec["kind"] == STATE:  # A chunk leaves a state only at its end, or at a checkpoint.
            checkpoint = spec["checkpoints"] * groups.checkpoint_in(start, end, request)
            if (index + 1) * spec["size"] != end:
                return (index + 1) * spec["size"] == checkpoint
        elif index < rules.first_new_block(spec, start, end) and index >= blocks_for(spec, start):
            return False
        return groups.is_retained(group, index, junction, request.prompt_tokens)

    @subroutine
    def take(
        self,
        chain: Int32s,
        hashes: Int64s,
        group: int,
        start: int,
        first: int,
        end: int,
        request: Request,
    ) -> tuple[int, int]:
        """Hold a group's blocks from the index `start` to `end`, as far as there is room.

        Missing blocks from `first` on are stored. Our policies count the blocks before `first` as
        hits, though vLLM's LRU ignores them. Return the index reached, and the blocks stored.
        """
        table, room = self.pool.table, self.pool.table.free_count()
        if self.groups.specs[group]["kind"] == CHUNKED:  # The next lookup will want these too.
            start = max(first - self.needs[group], 0)
        reached, known, missing = start, 0, 0
        while reached < end:
            slot, is_offered = self._slot(group, reached), reached >= first
            if chain[slot] == NONE and (is_offered or not self.is_stock[0]):
                block = cached_at(table, hashes, group, reached)
                room -= is_offered if block == NONE else table.refs[block] == 0
                if room < 0:
                    break
                if block != NONE:
                    self.blocks[known], known = block, known + 1
                elif is_offered:
                    self.stored[missing], missing = reached, missing + 1
                chain[slot] = block
            reached += 1
        self.pool.claim(self.blocks[:known], True, request)
        self.pool.allocate(self.blocks[:missing], request.now)
        run = 0
        for place in range(missing):
            chain[self._slot(group, self.stored[place])] = self.blocks[place]
            if place + 1 == missing or self.stored[place + 1] != self.stored[place] + 1:
                index: Any = np.int64(self.stored[run])
                self.pool.store(self.blocks[run : place + 1], hashes, group, index, request)
                run = place + 1
        return reached, missing

    def _slot(self, group: int, index: int) -> int:
        spec, lanes = self.groups.specs[group], self.groups.lanes
        if spec["parts"] == 1:
            return index * lanes + self.places[spec["lane"]]
        return index // spec["parts"] * lanes + self.places[spec["lane"] + index % spec["parts"]]

    def settle(self, chain: Int32s, held: int, request: Request) -> int:
        """Release a prompt if all of it is offered. Return `held`."""
        if held == request.prompt_tokens // self.groups.unit:
            self._release_by_group(chain, request)
        return held

    @subroutine
    def release(self, chain: Int32s, hashes: Int64s, request: Request) -> None:
        """End a request, and leave its chain all NONE."""
        count, number, lanes = 0, request.number, self.groups.lanes
        for position in range(len(hashes)):
            for slot in range(position * lanes, (position + 1) * lanes):
                if chain[slot] == _RELEASED:
                    tag = self.tags[slot - position * lanes]
                    chain[slot] = block = cached_block(self.pool.table, hashes[position], tag)
                    number = NONE  # A predictor must not count this as a second use.
                    if block != NONE:
                        self.blocks[count], count = block, count + 1
        self.pool.claim(self.blocks[:count], False, request)
        _, now, prompt_tokens, generated_tokens = request
        request = Request(number, now, prompt_tokens, generated_tokens)
        if self.is_stock[0] and number == NONE:
            self._release_in_order(chain, request)
        else:
            self._release_by_group(chain, request)
        chain[:] = NONE

    @subroutine
    def _release_by_group(self, chain: Int32s, request: Request) -> None:
        groups = self.groups
        for group in groups.order:
            count = 0
            for index in range(len(chain) // groups.lanes * groups.specs[group]["parts"]):
                slot = self._slot(group, index)
                if chain[slot] >= 0:
                    self.blocks[count], count, chain[slot] = chain[slot], count + 1, _RELEASED
            self.pool.release(self.blocks[:count], request)

    @subroutine
    def _release_in_order(self, chain: Int32s, request: Request) -> None:
        """Release a chain from its tail. A policy must get one group's blocks at a time."""
        group, end = self.pool.table.group, 0
        for block in chain:
            if block >= 0:
                self.blocks[end], end = block, end + 1
        for first in range(end - 1, -1, -1):
            if not first or group[self.blocks[first - 1]] != group[self.blocks[first]]:
                self.pool.release(self.blocks[first:end], request)
                end = first
