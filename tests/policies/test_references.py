"""Our counts against those of stock vLLM and libCacheSim, on public traces."""

import json
from functools import partial

import numpy as np
import pytest
from support import hits, read_csv
from textbook import arc_misses, s3fifo_misses

from wakman.cache.events import ADMIT, EVENT, FINISH, Events
from wakman.cache.pool import Pool
from wakman.policies import Arm
from wakman.policies.belady import Belady
from wakman.selection.feed import Feeder
from wakman.selection.shadow import Shadows
from wakman.traffic import Trace, read_trace


def test_lru_gives_every_count_of_stock_vllm(public_traces):
    rows = read_csv(public_traces / "vllm-hits.csv")
    traces = {name: read_trace(public_traces / name) for name in {row["trace"] for row in rows}}
    assert rows
    for row in rows:
        trace = traces[row["trace"]]
        assert trace.block_size == int(row["block_size"])
        assert trace.prompt_tokens.sum() == int(row["prompt_tokens"])
        cache_tokens = int(row["blocks"]) * trace.block_size
        assert hits("lru", trace, cache_tokens).sum() == int(row["hit_tokens"])


class Flat:
    """The conversation trace's ids as one-block requests, each over before the next."""

    def __init__(self, folder):
        lines = (folder / "mooncake" / "conversation.jsonl").read_text().splitlines()
        self.ids = [block for line in lines for block in json.loads(line)["hash_ids"]]
        self.expected = read_csv(folder / "libcachesim-misses.csv")
        count = len(self.ids)
        self.trace = Trace(np.zeros(count), np.full(count, 3), np.zeros(count), self.ids, 2)
        records = np.zeros(2 * count, EVENT)
        records["kind"] = np.tile([ADMIT, FINISH], count)
        records["request"] = np.arange(count).repeat(2)
        records["prompt_tokens"] = records["computed_tokens"] = 3
        events = Events(records, np.arange(2 * count + 1), self.trace.hashes.repeat(2))
        self.feed = Feeder().feed(events)

    def misses(self, policy, size, **memory):
        shadow = Shadows(Pool(size, 2, policy, **memory))
        return len(self.ids) - np.count_nonzero(shadow.follow(self.feed)["hit_tokens"])


@pytest.fixture(scope="module")
def flat(public_traces):
    flat = Flat(public_traces)
    assert len(flat.expected) == 4
    return flat


@pytest.mark.parametrize("name", ["lru", "lfu", "belady"])
def test_misses_equal_libcachesim(flat, name):
    policies = {"lru": Arm("lru"), "lfu": Arm("lfu", {"ageing": False})}
    policy = policies.get(name) or partial(Belady, trace=flat.trace)
    for row in flat.expected:
        assert flat.misses(policy, int(row["blocks"])) == int(row[name])


@pytest.mark.parametrize(("name", "model"), [("s3fifo", s3fifo_misses), ("arc", arc_misses)])
def test_the_documented_adaptations_explain_every_difference(flat, name, model):
    for row in flat.expected:
        size = int(row["blocks"])
        assert model(flat.ids, size, adapted=False) == int(row[name])
        adapted = model(flat.ids, size, adapted=True)
        assert flat.misses(Arm(name), size, ghost_pools=len(flat.ids) // size + 1) == adapted
        # The last adaptation: the table forgets a ghost after eight pools' worth of evictions.
        assert flat.misses(Arm(name), size) == pytest.approx(adapted, rel=0.001)


@pytest.mark.parametrize("name", ["sieve", "lirs"])
def test_misses_are_near_libcachesims(flat, name):
    for row in flat.expected:
        assert flat.misses(Arm(name), int(row["blocks"])) == pytest.approx(int(row[name]), rel=0.04)
