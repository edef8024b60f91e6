"""The waiting requests of a batched replica, in the order of vLLM's own queue.

First come, first served, a preempted request goes to the very front. By priority, every request
has its place by its priority and then by its arrival, and a preempted one goes back to that place.
"""

from wakman.cache.indexed_heap import IndexedHeap
from wakman.jit import jitable, subroutine
from wakman.simulator.requests import Requests

_AWAY, _NEW, _PREEMPTED = range(3)


class WaitingRequests:
    def __init__(self, requests: Requests) -> None:
        self.requests, ids = requests, len(requests.records)
        self.new, self.preempted = IndexedHeap(ids), IndexedHeap(ids)
        self.new.places = self.preempted.places = requests.heap_places
        self.count = self.pushes = 0

    def has(self, id_: int) -> bool:
        return self.requests.records[id_]["heap"] != _AWAY

    @subroutine
    def add(self, id_: int, is_preempted: bool) -> None:
        record = self.requests.records[id_]
        self.count, self.pushes = self.count + 1, self.pushes + 1
        if not is_preempted:
            record["arrival"] = self.pushes
        tie = -self.pushes if is_preempted and not self.requests.by_priority else record["arrival"]
        record["heap"] = _PREEMPTED if is_preempted else _NEW
        (self.preempted if is_preempted else self.new).push(id_, record["rank"], tie)

    @subroutine
    def remove(self, id_: int) -> None:
        record = self.requests.records[id_]
        (self.preempted if record["heap"] == _PREEMPTED else self.new).remove(id_)
        record["heap"], self.count = _AWAY, self.count - 1

    def front(self, resumes_first: bool) -> int:
        """Return the first id. With `resumes_first`, the preempted lead their own priority."""
        new, preempted = self.new, self.preempted
        if not (new.size and preempted.size):
            resumes = preempted.size > 0
        elif preempted.priorities[0] == new.priorities[0]:
            resumes = resumes_first or preempted.ties[0] < new.ties[0]
        else:
            resumes = preempted.priorities[0] < new.priorities[0]
        return (preempted if resumes else new).items[0]


@jitable
def is_less_urgent(requests: Requests, id_: int, other: int) -> bool:
    """Compare two requests as vLLM does when it schedules by priority."""
    ours, theirs = requests.records[id_], requests.records[other]
    if ours["priority"] == theirs["priority"]:
        return ours["arrival"] > theirs["arrival"]
    return ours["priority"] > theirs["priority"]
