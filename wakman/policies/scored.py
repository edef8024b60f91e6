"""The base of the policies that score blocks, and evict the lowest of a random sample.

A block is of no use without those before it, so only a *tail* is a candidate: an evictable block
that no cached block follows. In a sliding-window group every evictable block is a tail.
"""

import math

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache.policy import CompiledPolicy, Request
from wakman.cache.queues import Queues
from wakman.cache.table import BlockTable
from wakman.jit import subroutine

REQUESTS = 8192
"""Notes on running requests are kept by their numbers, in a ring of this length."""

_SAMPLE = 64


class ScoredPolicy(CompiledPolicy):
    """A subclass defines `score`, and may define `note_use`, `note_release` and `note_eviction`."""

    def __init__(self, table: BlockTable) -> None:
        self.evictable = Queues(table.capacity)
        self.tails, self.tail_count = np.zeros(table.capacity, np.int32), 0
        self.place = np.full(table.capacity, NONE, np.int32)
        """Each block's index in `tails`."""
        self.parent = np.full(table.capacity, NONE, np.int32)
        self.children = np.zeros(table.capacity, np.int32)
        self.drops, self.parent_drops = np.zeros((2, table.capacity), np.int64)
        """How often each block has lost its content, and its parent's count at the link."""
        self.latest = np.zeros((REQUESTS, table.layout.full_groups), np.int32)
        """The last block of each request's chain so far, by group."""
        self.seed = 1

    def score(self, table: BlockTable, block: int, now: float) -> float:
        raise NotImplementedError

    def note_use(self, table: BlockTable, blocks: Int32s, request: Request, is_hit: bool) -> None:
        """Note that a request hit or stored `blocks`."""

    def note_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Note that `blocks` became evictable, or already were when the policy took over."""

    def note_eviction(self, table: BlockTable, block: int) -> None:
        """Note that `block` is about to lose its content."""

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self._follow(table, blocks, request, True)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self._follow(table, blocks, request, False)

    @subroutine
    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self.evictable.push_all(0, blocks)
        for index in range(len(blocks)):
            if index + 1 < len(blocks):  # Link blocks that another policy saw stored.
                self._link(table, blocks[index], blocks[index + 1])
            self._add_if_tail(blocks[index])
        self.note_release(table, blocks, request)

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        self.evictable.remove_all(blocks)
        for block in blocks:
            self._remove_if_tail(block)

    def on_discard(self, table: BlockTable, blocks: Int32s) -> None:
        for block in blocks:
            self._unlink(block)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        """Go up a chain for as long as it scores no higher than the sample's runner-up."""
        block, runner_up = NONE, math.inf
        for index in range(len(victims)):
            is_tail = block != NONE and self.place[block] != NONE
            if not (is_tail and self.score(table, block, now) <= runner_up):
                block, runner_up = self._lowest(table, now)
            victims[index] = block
            self.note_eviction(table, block)
            self.evictable.remove(block)
            self._remove_if_tail(block)
            block = self._unlink(block)

    def random(self) -> float:
        """Draw from 0 to 1 with a private Park-Miller generator, so that runs repeat."""
        self.seed = self.seed * 48_271 % 2_147_483_647
        return self.seed / 2_147_483_647

    @subroutine
    def _lowest(self, table: BlockTable, now: float) -> tuple[int, float]:
        """Return the lowest of a sample of tails, and the runner-up's score.

        Second copies of contents can leave no tail, and then the oldest block is returned.
        """
        best, lowest, runner_up = int(self.evictable.front(0)), math.inf, math.inf
        for draw in range(min(self.tail_count, _SAMPLE)):
            place = draw if self.tail_count <= _SAMPLE else int(self.random() * self.tail_count)
            block = int(self.tails[place])
            score = self.score(table, block, now)
            is_older = table.release_number[block] < table.release_number[best]
            if not draw or score < lowest or (score == lowest and is_older):
                best, lowest, runner_up = block, score, lowest
            elif block != best:
                runner_up = min(runner_up, score)
        return best, runner_up

    @subroutine
    def _follow(self, table: BlockTable, blocks: Int32s, request: Request, is_hit: bool) -> None:
        group = table.group[blocks[0]]
        if group < table.layout.full_groups:
            latest = self.latest[request.number % REQUESTS]
            for block in blocks:
                if table.refs[latest[group]]:
                    self._link(table, block, latest[group])
                latest[group] = block
        self.note_use(table, blocks, request, is_hit)

    def _link(self, table: BlockTable, block: int, parent: int) -> None:
        is_next = table.position[parent] + 1 == table.position[block]
        is_chained = table.group[parent] == table.group[block] < table.layout.full_groups
        if is_next and is_chained and table.content[parent] != NONE and self.parent[block] == NONE:
            self.parent[block], self.parent_drops[block] = parent, self.drops[parent]
            self.children[parent] += 1
            self._remove_if_tail(parent)

    def _unlink(self, block: int) -> int:
        """Detach a block that loses its content, and return its parent or NONE."""
        parent = int(self.parent[block])
        self.parent[block], self.children[block] = NONE, 0
        self.drops[block] += 1
        if parent == NONE or self.drops[parent] != self.parent_drops[block]:
            return NONE
        self.children[parent] -= 1
        self._add_if_tail(parent)
        return parent

    def _add_if_tail(self, block: int) -> None:
        if not self.children[block] and self.evictable.queue_of(block) != NONE:
            self.tails[self.tail_count], self.place[block] = block, self.tail_count
            self.tail_count += 1

    def _remove_if_tail(self, block: int) -> None:
        if self.place[block] != NONE:
            self.tail_count -= 1
            last = self.tails[self.tail_count]
            self.tails[self.place[block]], self.place[last] = last, self.place[block]
            self.place[block] = NONE
