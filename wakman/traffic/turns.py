"""Which replies each request waits for. Together these links make a trace's conversations."""

from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Floats, Int64s
from wakman.errors import WakmanError


class Turns(NamedTuple):
    """The conversations of a trace, as links between its requests.

    Each array has an item for each request, and names requests by their places in the trace.
    A later turn is sent `pause` seconds after the last of the replies that it waits for has ended.
    Subagents fork where several requests have one `previous`, and join through `awaited_by`.
    """

    previous: Int64s
    """The earlier request whose reply it follows, or NONE for a conversation's first turn."""
    pause: Floats
    """The seconds that its client takes before it sends the turn."""
    awaited_by: Int64s
    """A later turn of the same conversation that waits for this reply as well, or NONE."""

    def first_turns(self) -> Int64s:
        """Return the request that began each one's conversation."""
        firsts = np.where(self.previous == NONE, np.arange(len(self.previous)), self.previous)
        while not np.array_equal(earlier := firsts[firsts], firsts):
            firsts = earlier
        return firsts

    def select(self, kept: Bools) -> "Turns":
        """Keep these requests. A turn that loses its predecessor follows the one before that."""
        previous, pause = self.previous.copy(), self.pause.copy()
        while len(orphans := np.flatnonzero((previous != NONE) & ~kept[previous])):
            pause[orphans] += pause[previous[orphans]]
            previous[orphans] = previous[previous[orphans]]
        places = np.append(np.where(kept, np.cumsum(kept) - 1, NONE), NONE)
        turns = Turns(places[previous[kept]], pause[kept], places[self.awaited_by[kept]])
        firsts = turns.first_turns()
        turns.awaited_by[firsts != firsts[turns.awaited_by]] = NONE
        return turns

    def reordered(self, order: Int64s) -> "Turns":
        """Return the links of the requests as they are listed in this permutation."""
        places = np.full(len(order) + 1, NONE)
        places[order] = np.arange(len(order))
        return Turns(
            places[self.previous[order]], self.pause[order], places[self.awaited_by[order]]
        )


def shifted(places: Int64s, earlier: int | Int64s) -> Int64s:
    """Return links to requests as they are once this many others stand before those."""
    return np.where(places == NONE, NONE, places + earlier)


def turns_of(previous: Int64s, pause: Floats) -> Turns:
    """Return the links of conversations that have no joins."""
    return Turns(previous, pause, np.full(len(previous), NONE))


def checked_turns(turns: Any, count: int) -> Turns:
    """Return a private copy. Every wait in it ends, since each is for an earlier request."""
    if not isinstance(turns, Turns) or any(np.shape(column) != (count,) for column in turns):
        raise WakmanError("a trace's turns must be a Turns, with an item for each request")
    kinds = [np.asarray(column).dtype.kind for column in turns]
    if count and not (kinds[0] == kinds[2] == "i" and kinds[1] in "iuf"):
        raise WakmanError("a trace's turns need integers for requests, and numbers for pauses")
    previous, awaited_by = (np.array(column, np.int64) for column in turns[::2])
    turns, places = Turns(previous, np.array(turns.pause, float), awaited_by), np.arange(count)
    if not np.all(np.isfinite(turns.pause) & (turns.pause >= 0)):
        raise WakmanError("a turn's pause must be 0 seconds or more")
    if np.any((previous < NONE) | (previous >= places)):
        raise WakmanError("a turn's previous turn must be an earlier request, or -1")
    joins, firsts = np.flatnonzero(awaited_by != NONE), turns.first_turns()
    later = awaited_by[joins]
    if np.any((later <= joins) | (later >= count)) or np.any(firsts[later] != firsts[joins]):
        raise WakmanError("a reply can be awaited by a later turn of its conversation alone")
    return turns
