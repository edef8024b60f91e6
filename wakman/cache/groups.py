"""A pool's cache groups together: finding a prefix hit, and cutting a prefill into chunks.

The module follows vLLM's `KVCacheCoordinator`. The rules of each kind of group are in specs.py.
"""

import math
from typing import Any

import numpy as np

from wakman.arrays import NONE, Int32s, Int64s
from wakman.cache import specs as rules
from wakman.cache.layout import Layout, PlannedLayout, groups_in, numbering
from wakman.cache.policy import Request
from wakman.cache.specs import CHUNKED, DRAFT_WINDOW, FULL_KIND, NEVER, STATE, blocks_for, specs_of
from wakman.cache.table import BlockTable, cached_at, cached_block
from wakman.jit import jitable, subroutine
from wakman.names import STEP_TOKENS

RequestBlocks = Any


class Groups:
    def __init__(self, layout: Layout, block_size: int) -> None:
        self.specs, self.unit, self.dense = specs_of(layout, block_size), block_size, layout.dense
        self.order = np.argsort(numbering(groups_in(layout, block_size)))
        """Our numbers, in the order in which vLLM goes through its groups."""
        kinds, sizes = self.specs["kind"].tolist(), self.specs["size"].tolist()
        self.total, self.full = len(kinds), kinds.count(FULL_KIND)
        leads = self.specs["lead"]
        first = next((group for group in self.order if group < self.full), self.order[0])
        self.lookups = np.argsort(leads != leads[first], kind="stable")
        self.first_count = int(np.sum(leads == leads[first]))
        """The order in which groups are looked up, and how many at its start match vLLM's first."""
        self.lanes = int(self.specs["parts"].sum())
        self.full_lanes = int(self.specs["parts"][: self.full].sum())
        """The blocks at each position: of all groups, and of the full ones."""
        self.align, self.grain = math.lcm(*sizes), math.gcd(*sizes)
        """Hits end at multiples of `align`, and blocks at multiples of `grain`."""
        self.state = kinds.index(STATE) if STATE in kinds else NONE
        """The first group of states."""
        self.checkpoints = int(self.specs["checkpoints"].sum())
        """The number of groups in which a prefill can save a state in the middle of a chunk."""
        self.all_checkpoint = self.checkpoints == kinds.count(STATE)
        self.is_one_chain = self.total == self.full == 1
        """Whether there is just one full group, as in most models. That case has fast paths."""
        self.is_planned = isinstance(layout, PlannedLayout)
        self.step_tokens = STEP_TOKENS if self.is_planned else NEVER // 2
        """The longest chunk, where no step's budget sets one."""

    def has_windows(self) -> bool:
        """Tell whether any group lets go of blocks early, as windows and states do."""
        return self.total > self.full

    def chain(self, own: RequestBlocks, group: int) -> slice:
        """Return where in the chains a request keeps its blocks of one group."""
        spec = self.specs[group]
        first = own["base"] * self.lanes + spec["lane"] * own["room"]
        return slice(first, first + spec["parts"] * own["room"])

    @subroutine
    def find_hit(
        self, table: BlockTable, hashes: Int64s, tokens: int, chains: Int32s, own: RequestBlocks
    ) -> tuple[int, int]:
        """Write the blocks of a prompt's hit into `chains`, and return its tokens and junction.

        The junction is where the full groups alone would have ended the hit, or 0 if no further.
        """
        hit = min(tokens - 1, len(hashes) * self.unit) // self.align * self.align
        reach, others, agreed, turn = hit, self.total - self.full, 0, 0
        # Full groups are asked once. If another group shortens the hit, the rest are asked again.
        while turn < self.full or agreed < others:
            place = turn if turn < self.total else self.full + (turn - self.full) % others
            group = self.lookups[place]
            found = self._find(table, hashes, tokens, group, hit, chains[self.chain(own, group)])
            hit, agreed = found, (agreed * (found == hit) + 1) * (group >= self.full)
            reach, turn = hit if turn < self.first_count else reach, turn + 1
        return hit, reach if reach > hit else 0

    def _find(
        self, table: BlockTable, hashes: Int64s, tokens: int, group: int, most: int, chain: Int32s
    ) -> int:
        """Return one group's longest hit, of `most` tokens or fewer."""
        spec = self.specs[group]
        size = spec["size"]
        end = index = most // size
        if spec["kind"] == FULL_KIND and size == self.unit:  # The most common lookup.
            for index in range(end):
                chain[index] = block = cached_block(table, hashes[index], group)
                if block == NONE:
                    return index * size // self.align * self.align
            return most
        unread = rules.unread_blocks(spec, most, tokens)
        if unread != NONE:
            for index in range(end):
                chain[index] = NONE if index < unread else cached_at(table, hashes, group, index)
                if index >= unread and chain[index] == NONE:
                    return index * size // self.align * self.align
            return most
        while index > max(end - spec["need"], 0):
            index -= 1
            chain[index] = cached_at(table, hashes, group, index)
            if chain[index] == NONE:
                end = index = index * size // self.align * self.align // size
        return end * size

    def ends_hit(self, table: BlockTable, block_hash: int) -> bool:
        """Tell whether a hit can end at this hash: every group that it needs has the block."""
        for group in range(self.total):
            is_needed = self.specs[group]["kind"] not in (CHUNKED, DRAFT_WINDOW)
            if is_needed and cached_block(table, block_hash, group) == NONE:
                return False
        return True

    def reply_from(self, request: Request) -> int:
        """Return the tokens after which a state is cached only when its request ends."""
        return NEVER if self.dense else request.prompt_tokens

    def next_slide(self, computed: int) -> int:
        soonest = NEVER
        for group in range(self.full, self.total):
            soonest = min(soonest, rules.next_slide(self.specs[group], computed))
        return soonest

    def checkpoint_in(self, start: int, end: int, request: Request) -> int:
        """Return the token at which a chunk saves a checkpoint of its state, or 0 for none.

        A checkpoint is at the last boundary within the prompt or, if dense, within the chunk.
        """
        if not self.checkpoints:
            return 0
        last = ((end if self.dense else request.prompt_tokens) - 1) // self.unit * self.unit
        return last if start % self.unit == 0 and start < last < end else 0

    def has_room(self, free: int, start: int, end: int, request: Request) -> bool:
        """Tell whether `free` blocks are enough for a chunk. A cheap bound mostly settles it."""
        is_plenty = free * self.unit >= (end - start + self.unit) * self.lanes
        return is_plenty or free >= self.blocks_to_grow(start, end, request)

    @subroutine
    def blocks_to_grow(self, start: int, end: int, request: Request) -> int:
        count = self.checkpoints * (self.checkpoint_in(start, end, request) > 0)
        for spec in self.specs:
            count += max(blocks_for(spec, end) - rules.first_new_block(spec, start, end), 0)
        return count

    def blocks_to_admit(self, hit: int, tokens: int, step_tokens: int, request: Request) -> int:
        count = self.checkpoints * (self.checkpoint_in(hit, tokens, request) > 0)
        for spec in self.specs:
            count += rules.blocks_to_admit(spec, hit, tokens, step_tokens)
        return count

    def blocks_to_load(self, hit: int, loaded: int) -> int:
        count = 0
        for spec in self.specs:
            first = max(hit // spec["size"], rules.skipped_blocks(spec, loaded))
            count += blocks_for(spec, loaded) - first
        return count

    @subroutine
    def most_blocks(self, hit: int, tokens: int, step_tokens: int) -> int:
        """Return the most blocks that a request holds at once, beside those of its hit."""
        count = 0
        for spec in self.specs:
            new = blocks_for(spec, tokens) - hit // spec["size"]
            count += min(new, rules.most_blocks(spec, tokens, step_tokens))
        return count

    def is_retained(self, group: int, index: int, junction: int, prompt: int) -> bool:
        """Tell whether a window's block or a state is cached once it is full.

        A layout that is not dense caches only the blocks that end the prompt or the junction.
        """
        spec, align = self.specs[group], self.align
        if spec["kind"] == CHUNKED:
            return True
        if self.dense:
            boundary = (index + 1) * spec["size"] + align - 1
            return spec["kind"] == DRAFT_WINDOW or rules.is_kept_for(spec, index, boundary, align)
        return (
            rules.is_kept_for(spec, index, prompt - 1, align)
            or rules.is_kept_for(spec, index, prompt, align)
            or rules.is_kept_for(spec, index, junction, align)
        )

    def cut_chunk(self, start: int, chunk: int, junction: int, request: Request, most: int) -> int:
        """Shorten a chunk, perhaps to nothing, so that it ends where a state must be saved.

        `most` is the budget of a whole step.
        """
        if self.state == NONE or start >= prefill_end(request):
            return chunk
        return self._chunk_end(start, start + chunk, junction, request, most) - start

    @subroutine
    def _chunk_end(self, start: int, end: int, junction: int, request: Request, most: int) -> int:
        size, tokens = self.unit, request.prompt_tokens + request.generated_tokens
        is_last = end >= prefill_end(request)
        if not is_last and (end // size * size > start or size <= most):
            end = end // size * size
        if not (self.all_checkpoint and is_last and start % size == 0):
            for stop in (blocks_for(self.specs[0], start) * size, (tokens - 1) // size * size):
                end = stop if start < stop < end else end
        return junction if start < junction < end else end


@jitable
def prefill_end(request: Request) -> int:
    """Return where decoding starts. A request that resumes computes its reply so far again."""
    return request.prompt_tokens + max(request.generated_tokens - 1, 0)
