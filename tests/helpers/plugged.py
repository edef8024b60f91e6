"""A real vLLM in this process, with the plugin attached as a server would have it."""

import logging
import os
from collections import Counter
from contextlib import closing, contextmanager

import hold_all  # noqa: F401
import numpy as np

from wakman.arrays import NONE
from wakman.cache.integrity import check_integrity
from wakman.cache.table import EMPTY, evictable_blocks
from wakman.control.log import logger
from wakman.control.registry import Registry
from wakman.control.settings import MODES, Settings
from wakman.rig.in_process import InProcessVllm
from wakman.vllm.plugin import Plugin
from wakman.vllm.state import STATES

BLOCK = 16
CAPACITY = 128
SOAK = bool(os.environ.pop("WAKMAN_SOAK", ""))
"""Set it for the full-length runs, which take about six minutes more."""
CROWD = 20_000 if SOAK else 4000


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@contextmanager
def plugged(vllm, clock=None, **settings):
    vllm.clear()
    plugin, settings = Plugin(clock=clock or Clock()), Settings(**settings)
    try:
        plugin.start(vllm.cache_manager, settings, Registry(settings), scheduler=vllm.scheduler)
        yield plugin
    finally:
        plugin.close()


@contextmanager
def logged(level=logging.WARNING):
    lines, handler, before = [], logging.Handler(level), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def command(plugin, **body):
    return plugin.control(body, reset=lambda: False)


def prompt(name, blocks=4):
    """Its last token is alone in a block, so all of `blocks` can be hit."""
    return [name % 1000, name // 1000, *[0] * (blocks * BLOCK - 1)]


def serve(vllm, *prompts):
    """One at a time. Return the blocks that each hit."""
    hits = []
    for tokens in prompts:
        vllm.submit(tokens, [1])
        while vllm.busy:
            hits += [output.num_cached_tokens // BLOCK for output in vllm.step()]
    return hits


def random_request(rng):
    """Half of these share a prefix with others. Return the prompt, and the reply's length."""
    shared = prompt(int(rng.zipf(1.5)) % 50, int(rng.integers(1, 5)))[:-1] * (rng.random() < 0.5)
    return shared + rng.integers(1000, size=rng.integers(1, 40)).tolist(), int(rng.geometric(0.2))


def crowd(vllm, requests, between_steps, seed=0, clients=64, resets=True, stretch=1):
    """Keep `clients` requests running, and abort and reset now and then. Count the outcomes."""
    rng, engine, scheduler = np.random.default_rng(seed), vllm.llm.llm_engine, vllm.scheduler
    replies, outcomes = {}, Counter()
    while outcomes["sent"] < requests or replies:
        while outcomes["sent"] < requests and len(replies) < clients:
            tokens, length = random_request(rng)
            reply = rng.integers(1000, size=stretch * length).tolist()
            replies[vllm.submit(tokens, reply)] = reply
            outcomes["sent"] += 1
        outcomes["preempted"] += any(request.num_preemptions for request in scheduler.waiting)
        if rng.random() < 0.1:
            name = list(replies)[rng.integers(len(replies))]
            vllm.abort([name])
            del replies[name]
            outcomes["aborted"] += 1
        between_steps(outcomes)
        for output in vllm.step():
            right = output.outputs[0].token_ids == replies.pop(output.request_id)
            outcomes["right" if right else "wrong"] += 1
        if rng.random() < 0.02 * resets:
            outcomes["reset"] += engine.reset_prefix_cache(reset_running_requests=True)
    return outcomes


def crowd_through_modes(vllm, plugin, requests, **options):
    """It is managing at the end, with books that it has taken over from a busy pool."""
    rng = np.random.default_rng(1)

    def change(outcomes):
        is_ending = outcomes["sent"] == requests
        if is_ending or rng.random() < 0.3:
            mode = "manage" if is_ending else rng.choice(MODES)
            assert command(plugin, mode=str(mode))["mode"] == STATES[mode]
            outcomes[mode] += 1

    with logged() as warnings:
        outcomes = crowd(vllm, requests, change, **options)
    assert outcomes["right"] + outcomes["aborted"] == requests and warnings == []
    assert min(outcomes[mode] for mode in MODES) > 3 and plugin.mode == "managing"
    for _ in range(10):  # The last copies to a CPU tier end.
        vllm.step() if vllm.scheduler.has_requests() else None
    assert_all_blocks_are_free(vllm, plugin)


def assert_all_blocks_are_free(vllm, plugin=None):
    pool = vllm.cache_manager.block_pool
    free = pool.free_block_queue.get_all_free_blocks()
    assert sorted(block.block_id for block in free) == list(range(1, pool.num_gpu_blocks))
    assert not any(block.ref_cnt for block in free)
    if plugin and plugin.pool_hooks:
        plugin.pool_hooks.release_copied()
        table = plugin.pool_hooks.pool.table
        check_integrity(table)
        cached = [block.block_id - 1 for block in free if block.block_hash is not None]
        # A chain in mid copy reaches our table once its copy ends, so a tier changes the order.
        arranged = sorted if getattr(plugin, "tier", None) else list
        assert arranged(cached) == arranged(evictable_blocks(table).tolist())
        assert not table.refs.any()
        assert np.count_nonzero(table.content == NONE) == table.counts[EMPTY]


def hot_and_scan(rounds, first_scan=1000):
    hot, scans = [prompt(name) for name in range(8)], iter(range(first_scan, 10**6))
    turns = [[*hot, *hot, *(prompt(next(scans)) for _ in range(32))] for _ in range(rounds)]
    return [tokens for turn in turns for tokens in turn]


HOLD = "lru+hold_all"


def start(**options):
    return closing(InProcessVllm(None, 48, BLOCK, {"max_num_seqs": 16, **options}))


def run_for(vllm, steps=4):
    return [output.request_id for _ in range(steps) for output in vllm.step()]


def holding_one(vllm):
    vllm.submit(prompt(1), [1] * 200)
    vllm.step()
    name = vllm.submit(prompt(2), [1])
    assert run_for(vllm) == []
    return name
