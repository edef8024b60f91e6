"""The prefills that a policy has cut short, and the blocks that they have yet to take.

vLLM reserves nothing for the rest of a prompt. That is safe while a prefill takes the whole budget
of each step, since no other request can start before it ends. A paced one lets others in.
"""

import numpy as np

from wakman.arrays import NONE

_COUNT, _BLOCKS = range(2)


class PacedPrefills:
    def __init__(self, slots: int) -> None:
        self.lacking, self.totals = np.zeros(slots, np.int64), np.zeros(2, np.int64)
        self.cut = NONE
        """The slot of the last request that was given a chunk, if the policy cut that short."""

    def count(self) -> int:
        return self.totals[_COUNT]

    def blocks(self) -> int:
        return self.totals[_BLOCKS]

    def note(self, slot: int, blocks: int) -> bool:
        """A request lacks these blocks, or 0 if it is not paced. Return whether it no longer is."""
        before, self.lacking[slot] = self.lacking[slot], blocks
        self.totals[_COUNT] += int(blocks > 0) - int(before > 0)
        self.totals[_BLOCKS] += blocks - before
        return before > 0 and not blocks
