"""S3FIFO and ARC for a flat run of ids, each with a switch for our adaptations to vLLM."""

from collections import OrderedDict


def s3fifo_misses(ids, size, adapted):
    small, main, ghost = OrderedDict(), OrderedDict(), OrderedDict()
    small_size = size // 10
    misses, has_evicted = 0, False

    def evict():
        while small and len(small) >= small_size:
            while small:
                oldest, count = small.popitem(last=False)
                if count < 2:
                    ghost[oldest] = None
                    if len(ghost) > size - small_size:
                        ghost.popitem(last=False)
                    return
                main[oldest] = 0
        oldest, count = main.popitem(last=False)
        while count:
            main[oldest] = count - 1
            oldest, count = main.popitem(last=False)

    for item in ids:
        if queue := small if item in small else main if item in main else None:
            queue[item] = min(queue[item] + 1, 3)
            if adapted:  # A block leaves its queue while in use, and joins the back.
                queue.move_to_end(item)
            continue
        misses += 1
        returned = not adapted and ghost.pop(item, False) is None
        if len(small) + len(main) == size:
            has_evicted = True
            evict()
        if adapted:  # The victim goes before the newcomer's hash is known.
            returned = ghost.pop(item, False) is None
        filling = not has_evicted and len(small) >= small_size
        (main if returned or filling else small)[item] = 0
    return misses


def arc_misses(ids, size, adapted):
    recent, frequent, recent_ghost, frequent_ghost = (OrderedDict() for _ in range(4))
    misses, target = 0, 0.0

    def evict(wins_ties=False):
        if len(recent) + len(frequent) < size:
            return
        over = len(recent) > target or (wins_ties and len(recent) == target)
        if recent and (over or not frequent):
            recent_ghost[recent.popitem(last=False)[0]] = None
        else:
            frequent_ghost[frequent.popitem(last=False)[0]] = None

    for item in ids:
        if item in recent or item in frequent:
            del (recent if item in recent else frequent)[item]
            frequent[item] = None
            continue
        misses += 1
        if adapted:  # The victim goes before the newcomer's hash is known.
            evict()
        was_recent, was_frequent = item in recent_ghost, item in frequent_ghost
        if was_recent:
            target = min(target + max(len(frequent_ghost) / len(recent_ghost), 1), size)
            del recent_ghost[item]
        elif was_frequent:
            target = max(target - max(len(recent_ghost) / len(frequent_ghost), 1), 0)
            del frequent_ghost[item]
        evict(wins_ties=was_frequent)
        (frequent if was_recent or was_frequent else recent)[item] = None
        if len(recent) + len(recent_ghost) > size:
            recent_ghost.popitem(last=False)
        if len(recent) + len(frequent) + len(recent_ghost) + len(frequent_ghost) > 2 * size:
            frequent_ghost.popitem(last=False)
    return misses
