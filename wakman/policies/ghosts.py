"""Ghost lists: the contents that a policy has evicted, in order of eviction."""

from wakman.arrays import NONE, Int32s
from wakman.cache.rings import Rings
from wakman.cache.table import BlockTable
from wakman.jit.prefetch import prefetch


class GhostLists(Rings):
    """Two lists, each of two pools' worth at most. A content in neither has the place NONE."""

    def __init__(self, table: BlockTable) -> None:
        super().__init__(len(table.history.key), 2, 2 * table.capacity)

    def add(self, table: BlockTable, queue: int, victims: Int32s) -> None:
        back = self.open_back(queue, len(victims))
        for block in victims:
            content = table.content[block]
            prefetch(table.history.key, content)  # The table is about to make this content a ghost.
            if self.places[content] == NONE:  # A second copy may have been evicted before.
                back = self.put(queue, back, content)
        self.close_back(queue, back)

    def has(self, table: BlockTable, block: int) -> bool:
        return self.places[table.content[block]] != NONE

    def take(self, table: BlockTable, block: int) -> int:
        """Strike off the content just stored in `block`. Return its list, or NONE."""
        content = table.content[block]
        place = self.places[content]
        if place == NONE:
            return NONE
        queue = int(place >= self.length)
        self.slots[place] = self.places[content] = NONE
        self.sizes[queue] -= 1
        # On a first use, the listed id was that of another content, which the table has forgotten.
        return queue if table.history.uses[content] > 1 else NONE

    def trim(self, queue: int, size: int) -> None:
        """Drop a list's oldest until it has `size` at most."""
        front, left = self.fronts[queue], self.sizes[queue]
        while left > max(size, 0):
            content = self.slots[self.slot_at(queue, front)]
            front += 1
            if content != NONE:
                self.places[content] = NONE
                left -= 1
        self.fronts[queue], self.sizes[queue] = front, left

    def inherit(self, table: BlockTable, max_uses: int, size: int) -> None:
        """Start over from the table's last pool's worth of ghosts.

        Ghosts with up to `max_uses` uses go in list 0, and the others in list 1.
        """
        self.clear()
        history = table.history
        count = min(history.evictions[0], table.capacity, len(history.ghosts))
        slot = (history.evictions[0] - count) % len(history.ghosts)
        backs = self.backs
        for _ in range(count):
            content = history.ghosts[slot]
            slot = slot + 1 if slot + 1 < len(history.ghosts) else 0
            if content != NONE:
                queue = int(history.uses[content] > max_uses)
                backs[queue] = self.put(queue, backs[queue], content)
        for queue in range(2):
            self.sizes[queue] = backs[queue]
            self.trim(queue, size)
