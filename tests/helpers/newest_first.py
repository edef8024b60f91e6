"""A bad policy, for the guard and the fallbacks to deal with."""

import newest_first  # noqa: F401
from support import trace_of

from wakman.policies import Policy, register_policy


@register_policy("newest_first")
class NewestFirst(Policy):
    """Far worse than LRU on prompts that soon return."""

    def __init__(self, table):
        self.free = {}

    def on_release(self, table, blocks, request):
        self.free.update(dict.fromkeys(blocks.tolist()))

    def on_claim(self, table, blocks):
        for block in blocks.tolist():
            del self.free[block]

    def evict(self, table, victims, now):
        victims[:] = [self.free.popitem()[0] for _ in victims]


BAD = "newest_first"


NAMES = [name for first in range(0, 600, 2) for name in (first, first + 1) * 2]


PAIRS = trace_of(*([(name, place) for place in range(4)] for name in NAMES))
"""Two new prompts every four seconds, which return at once. LRU hits half, and `BAD` none."""


POOL = 160
