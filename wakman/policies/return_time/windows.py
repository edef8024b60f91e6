"""Sliding windows, which have no forecast of their own: each is worth the chain that it unlocks.

A recurrent layer's state counts as a window of one block.

A window's *anchor* is the block of the first group that has the same hash as its last block.
"""

import math

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache import history
from wakman.cache.policy import Request
from wakman.cache.specs import CHUNKED
from wakman.cache.table import BlockTable, cached_block, index_of, part_of, tag_of
from wakman.jit import jitable, subroutine
from wakman.policies.return_time.ranking import Ranking
from wakman.predictor.segments import Lineage

_SPARE, _FORK, _SHARED, _LAST, _REPLY = range(5)
"""The parts of a chain's windows. A hit ends at a spare window only when it falls short."""

_SLIDING_REQUESTS = 8192
_SPARE_CHANCE = 0.007  # The chance that a returning chain's hit ends at a given spare window.
_OUTLASTING = 1.05
_COST_SHARE = 0.5  # The share of its last window that a chain is charged for; 1 tuned no better.


class Windows:
    """Cuts the window groups' blocks into runs. A run has the same stretch of every such group."""

    def __init__(self, table: BlockTable, runs: int) -> None:
        full, windows = np.split(table.specs, [table.layout.full_groups])
        self.blocks = int(-(-windows["reach"].max(initial=0) // table.block_size))
        """The positions that the longest window spans."""
        self.lanes = int(full["parts"].sum())
        self.cost = _COST_SHARE * int(windows["need"].sum()) / self.lanes
        self.align = math.lcm(*table.specs["size"].tolist())
        self.needed_until = np.zeros(runs, np.int32)
        """By run: the anchor's use count above which the conversation no longer needs the run."""
        self.sliding = np.zeros((len(table.specs), _SLIDING_REQUESTS), np.int32)
        """The last block that each request has released, by group."""

    def chain_share(self, blocks: int) -> float:
        """Return the share of a segment's memory that its own blocks take, beside its window."""
        return 1 / (1 + self.cost / max(blocks, self.blocks, 1))

    def is_needed(self, table: BlockTable, run: int, anchor: int) -> bool:
        return table.uses(anchor) <= self.needed_until[run]

    def share(self, table: BlockTable, ranking: Ranking, run: int, anchor: int) -> float:
        """Return a run's hit density over its anchor's. A needed run just outlasts the anchor."""
        if self.is_needed(table, run, anchor):
            return _OUTLASTING
        chain = self.lanes * (table.position[anchor] + 1)
        return min(_SPARE_CHANCE * chain / ranking.blocks.size(run), _OUTLASTING)

    @subroutine
    def run_at(
        self, table: BlockTable, ranking: Ranking, blocks: Int32s, request: Request, where: Lineage
    ) -> tuple[int, int]:
        """Return the run that the first of these blocks belongs to, and how many in a row do."""
        tail, count, lead = blocks[0], 1, table.specs[table.group[blocks[0]]]["lead"]
        while count < len(blocks) and self._precedes(
            table, blocks[count], blocks[count - 1], request, where
        ):
            count += 1
        neighbour = NONE
        if table.group[tail] > lead:
            neighbour = twin_of(table, tail, tag_of(lead, part_of(table, tail)))
        elif request.number != NONE:  # A window lets go of one block at a time.
            last = self.sliding[lead, request.number % _SLIDING_REQUESTS]
            if self._precedes(table, last, blocks[count - 1], request, where):
                neighbour = last
            self.sliding[lead, request.number % _SLIDING_REQUESTS] = tail
        run = NONE if neighbour == NONE else ranking.blocks.queue_of(neighbour)
        if run < ranking.fixed:
            run, part = ranking.borrow(), self._part_of(table, tail, request, where)
            anchor = twin_of(table, tail, 0)
            uses = 0 if part == _SPARE or anchor == NONE else table.uses(anchor)
            self.needed_until[run] = history.MAX_USES if part in (_FORK, _SHARED) else uses
        return run, count

    @subroutine
    def _precedes(
        self, table: BlockTable, block: int, other: int, request: Request, where: Lineage
    ) -> bool:
        """Tell whether a block comes just before another, in the same part of a chain."""
        return (
            table.group[block] == table.group[other]
            and index_of(table, block) == index_of(table, other) - 1
            and table.uses(block) <= table.uses(other) + 2
            and self._part_of(table, block, request, where)
            == self._part_of(table, other, request, where)
        )

    def _part_of(self, table: BlockTable, block: int, request: Request, where: Lineage) -> int:
        position, size = table.position[block], table.block_size
        spec = table.specs[table.group[block]]
        is_dense = table.layout.dense or spec["kind"] == CHUNKED
        # `reach` is the end of the longest hit that needs the block.
        reach = (index_of(table, block) + spec["need"]) * spec["size"]
        if spec["kind"] == CHUNKED:
            reach -= reach % (spec["reach"] + 1) + 1
        is_last = reach >= (request.prompt_tokens - 1) // self.align * self.align
        if position < where.fork:
            is_at_fork = not is_dense or reach >= where.fork * size
            return _FORK if is_last or is_at_fork else _SPARE
        if is_last:
            return _LAST if position < request.prompt_tokens // size else _REPLY
        return _SHARED if not is_dense and table.uses(block) > where.turn + 1 else _SPARE


@jitable
def hash_of(table: BlockTable, block: int) -> int:
    """Return a block's hash. `key_of` is an XOR, so applying it to a key undoes it."""
    tag = tag_of(table.group[block], part_of(table, block))
    return history.key_of(table.history.key[table.content[block]], tag)


@jitable
def twin_of(table: BlockTable, block: int, tag: int) -> int:
    """Return the block of another group that has the same hash, or NONE."""
    return cached_block(table, hash_of(table, block), tag)
