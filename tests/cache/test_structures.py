"""The queues and heaps that policies are built from, against plain lists."""

from collections import OrderedDict

import numpy as np
import pytest

from wakman.arrays import NONE
from wakman.cache import table as tables
from wakman.cache.rings import Rings
from wakman.errors import WakmanError
from wakman.policies import Heap, Queues
from wakman.policies.ghosts import GhostLists


@pytest.mark.parametrize("seed", range(3))
def test_queues_act_as_lists_whatever_the_runs(seed):
    rng, ours, lists = np.random.default_rng(seed), Queues(40, 2), [[], []]
    for _ in range(500):
        queue, outside = rng.integers(2), np.setdiff1d(range(40), lists[0] + lists[1]).astype(int)
        homes, added = rng.integers(2, size=40), rng.permutation(outside)[: rng.integers(9)]
        ours.push_each(homes, added[1:])
        for item in added[1:]:
            lists[homes[item]].append(item)
        for item in added[:1]:
            ours.push_front(queue, item)
            lists[queue].insert(0, item)
            assert ours.back(queue) == lists[queue][-1]
        front = np.empty(min(rng.integers(3), len(lists[queue])), np.int32)
        ours.pop_into(queue, front)
        assert front.tolist() == [lists[queue].pop(0) for _ in front]
        taken = [item for item in (lists[0] + lists[1])[::-1] if rng.random() < 0.2]
        ours.remove_all(np.array(taken, np.int32))
        lists = [[item for item in own if item not in taken] for own in lists]
        assert [ours.size(0), ours.size(1)] == [len(own) for own in lists]
        homes = {item: queue for queue in (0, 1) for item in lists[queue]}
        assert [ours.queue_of(item) for item in range(40)] == [homes.get(i, -1) for i in range(40)]


@pytest.mark.parametrize("ids", [1, 2, 8, 100])
def test_a_heap_gives_the_lowest_priority_and_then_the_oldest(ids):
    rng, ours, model = np.random.default_rng(ids), Heap(ids), {}
    priorities = [-np.inf, -2.5, -0.0, 0.0, 1.0, 1.0, 7.0, np.inf]
    for step in range(4000):
        item, draw = int(rng.integers(ids)), rng.random()
        if item not in model:
            priority = -step if step < 300 else rng.choice(priorities) if draw < 0.5 else draw
            ours.push(item, priority)
            model[item] = (priority, step)
        elif draw < 0.3 and step > 300:
            ours.remove(item)
            del model[item]
        elif draw < 0.6 and step > 300:
            first = min(model, key=model.get)
            assert (ours.pop(), ours.priority(first)) == (first, model.pop(first)[0])
        assert len(ours) == len(model) and ours.contains(item) == (item in model)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda heap, queues: heap.push(1, 0.0),
        lambda heap, queues: heap.push(4, 0.0),
        lambda heap, queues: heap.push(-1, 0.0),
        lambda heap, queues: heap.push(2, np.nan),
        lambda heap, queues: heap.remove(2),
        lambda heap, queues: (heap.pop(), heap.pop()),
        lambda heap, queues: queues.push(1, 1),
        lambda heap, queues: queues.push(0, 4),
        lambda heap, queues: queues.push(0, -1),
        lambda heap, queues: queues.push(2, 2),
        lambda heap, queues: queues.push_all(0, np.array([2, 2])),
        lambda heap, queues: queues.remove(2),
        lambda heap, queues: queues.remove_all(np.array([1, 4])),
        lambda heap, queues: queues.pop(1),
        lambda heap, queues: queues.pop_into(0, np.empty(2, int)),
    ],
)
def test_a_mistake_in_using_them_is_an_error(mistake):
    heap, queues = Heap(4), Queues(4, 2)
    heap.push(1, 1.0)
    queues.push(0, 1)
    with pytest.raises(WakmanError):
        mistake(heap, queues)


@pytest.mark.parametrize("ids", [1, 2, 7])
def test_a_ring_acts_as_a_list(ids):
    rng, ours, model = np.random.default_rng(ids), Rings(ids, 1, ids), []
    for _ in range(1000):
        added = rng.permutation(np.setdiff1d(range(ids), model)).astype(np.int32)
        ours.push_all(0, added)
        model += added.tolist()
        front = np.empty(int(rng.random() < 0.1), np.int32)
        ours.pop_into(0, front)
        assert front.tolist() == [model.pop(0) for _ in front]
        taken = [item for item in model[1:] if rng.random() < 0.5]
        ours.remove_all(0, np.array(taken, np.int32))
        model = [item for item in model if item not in taken]
        assert ours.sizes[0] == len(model)


def test_ghosts_stay_in_order_while_their_ring_fills_with_holes():
    rng, table = np.random.default_rng(0), tables.create(4, 16)
    ours, model = GhostLists(table), OrderedDict()
    table.history.uses[:] = 2
    for _ in range(3000):
        content = table.content[0] = int(rng.integers(9))
        if content in model and (content != next(iter(model)) or rng.random() < 0.1):
            assert ours.take(table, 0) == model.pop(content)
        else:
            ours.add(table, 1, [0])
            ours.trim(1, 8)
            model.setdefault(content, 1)
            if len(model) > 8:
                model.popitem(last=False)
        assert set(np.flatnonzero(ours.places != NONE)) == set(model)
