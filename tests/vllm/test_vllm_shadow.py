"""With `lru` pinned, a real vLLM saves nothing on its shadow of LRU, however it is set up."""

from contextlib import closing

import numpy as np
import pytest
from plugged import BLOCK, command, plugged
from support import PLANNED

from wakman.cache.layout import FULL, make_layout
from wakman.rig.in_process import InProcessVllm

pytestmark = pytest.mark.vllm

CHUNKS = {"max_num_batched_tokens": 256, "max_num_seqs": 8, "long_prefill_token_threshold": 64}
ENGINES = {
    "chunks": (0, FULL),
    "hash lookahead": (3, FULL),
    "windows": (0, make_layout(1, 1, 48, False)),
    "states": (0, PLANNED["states"]),
    "states with hash lookahead": (3, PLANNED["states"]),
    "smaller windows": (0, PLANNED["smaller windows"]),
    "smaller windows with hash lookahead": (1, PLANNED["smaller windows"]),
}


@pytest.fixture(scope="module", params=ENGINES)
def vllm(request):
    from vllm.config import VllmConfig

    lookahead, layout = ENGINES[request.param]
    with pytest.MonkeyPatch.context() as patch:
        if lookahead:  # EAGLE and MTP set this, and would need a model's weights.
            patch.setattr(VllmConfig, "_resolve_num_hash_lookahead_tokens", lambda _: lookahead)
        options = {"async_scheduling": True, **CHUNKS}
        with closing(InProcessVllm(None, 2000, BLOCK, options, layout)) as engine:
            yield engine


def words(rng, count):
    return rng.integers(1, 50_000, count).tolist()


def finish(vllm):
    while vllm.busy:
        vllm.step()


def long_replies(vllm, rng):
    """The first prompts end at each place within a block."""
    for first in range(3 * BLOCK, 4 * BLOCK):
        tokens = words(rng, first)
        for _ in range(3):
            vllm.submit(tokens, reply := words(rng, 40))
            finish(vllm)
            tokens = tokens + reply + words(rng, 24)


def equal_prompts(vllm, rng):
    for _ in range(5):
        tokens = words(rng, 600)
        for _ in range(4):
            vllm.submit(tokens, words(rng, 4))
            if rng.random() < 0.5:
                vllm.step()
        finish(vllm)


def aborts(vllm, rng):
    for steps in range(1, 6):
        name = vllm.submit(tokens := words(rng, 600), words(rng, 4))
        for _ in range(steps):
            vllm.step()
        vllm.abort([name])
        for _ in range(2):
            vllm.submit(tokens, words(rng, 4))
            finish(vllm)


@pytest.mark.parametrize("traffic", [long_replies, equal_prompts, aborts])
def test_lru_saves_nothing_on_lru(vllm, traffic):
    with plugged(vllm, selector="lru") as plugin:
        traffic(vllm, np.random.default_rng(0))
        plugin.worker.catch_up()
        status = command(plugin)
    assert status["mode"] == "managing"
    # A hash that waits for later tokens can cost a reply its last state, and the shadow keeps it.
    is_late = (
        getattr(vllm.cache_manager.block_pool, "num_hash_lookahead_tokens", 0)
        and status["groups"][1:]
    )
    slack = 0.05 * status["hit_tokens"] * bool(is_late)
    assert 0 <= status["compared"]["lru_hit_tokens"] - status["hit_tokens"] <= slack
    assert status["hit_tokens"] > 0 or vllm.geometry[2] != FULL
