"""`return_time`, and the default selector on patterns that defeat other caches."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from chats import chats
from support import PACED, SERIAL, hit_rate, hits, renamed, spec_of, tangled_trace, trace_of

from wakman.cache.layout import Layout
from wakman.engines.settings import make_engine
from wakman.policies import Arm
from wakman.predictor.features import FEATURE_GROUPS
from wakman.selection import Auto
from wakman.traffic import Workload, generate, read_trace

POOL = 524_288
MIX = Workload(block_size=128)
GAPS = pytest.mark.parametrize("gap", [0.02, 1.0, 20.0])


def prompts(names):
    return [[(name, place) for place in range(8)] for name in names]


def served(agent, names, gap):
    """The share of each prompt that was hit, in a pool of 40 prompts."""
    return hits(agent, trace_of(*prompts(names), gap=gap), 40 * 8 * 4 + 4) / 32


@GAPS
def test_the_default_keeps_hot_prompts_through_scans(gap):
    scans = count(100)
    names = np.array([n for _ in range(20) for n in [*range(8), *(next(scans) for _ in range(60))]])
    late = (names < 8) & (np.arange(len(names)) > len(names) // 2)
    assert served("lru", names, gap)[late].mean() == 0
    assert served(Auto(), names, gap)[late].mean() > 0.95


@GAPS
def test_the_default_keeps_part_of_a_loop_that_is_too_large(gap):
    names = list(range(48)) * 30
    assert not served("lru", names, gap).any()
    assert served(Auto(), names, gap)[-480:].mean() > 0.6


@GAPS
def test_later_traffic_displaces_a_burst_that_never_returns(gap):
    rng = np.random.default_rng(0)
    names = [*rng.integers(35, size=1000), *rng.integers(100, 135, size=1000)]
    assert served(Auto(), names, gap)[-600:].mean() > 0.95


@pytest.mark.parametrize("seed", [0, 1, 3, 4])
def test_at_a_cold_start_it_evicts_just_as_lru_does(seed):
    trace = tangled_trace(seed, 14)
    found = hits("return_time", trace, 320).tolist()
    assert found == hits("lru", trace, 320).tolist() != hits("infinite", trace, 320).tolist()


@pytest.mark.parametrize("pause", [1, 60, 2 * 86_400])
def test_it_gains_alike_at_every_scale_of_time(pause):
    trace = chats(0, (40 * pause, 120 / pause, pause))
    tight, roomy = (
        [hit_rate(name, trace, tokens, SERIAL) for name in ("lru", "return_time")]
        for tokens in (400_000, 1_000_000)
    )
    assert tight[1] > tight[0] + 0.25 and roomy[1] > roomy[0] - 0.005


def rates_after_a_change(trace, tokens):
    later = trace.arrival > 1200
    found = (hits(name, trace, tokens)[later].sum() for name in ("lru", "return_time"))
    return [each / trace.prompt_tokens[later].sum() for each in found]


def test_it_keeps_up_with_lru_when_pauses_grow():
    trace = chats(0, (1200, 3, 4), (500, 3, 180), turns=4, spread=0.3)
    lru, ours = rates_after_a_change(trace, 800_000)
    assert ours > lru - 0.01 > 0.3


def test_it_turns_to_lru_when_pauses_shrink_and_its_forecasts_lose():
    lru, ours = rates_after_a_change(chats(0, (1200, 3, 150), (50, 3, 10)), 250_000)
    assert ours > lru - 0.08 > 0.1


@pytest.mark.parametrize(
    "layout", [Layout(1, 1, 128), Layout(2, 1, 4096), Layout(1, 5, 1024, True)]
)
def test_it_keeps_a_chain_and_its_last_window_together(layout):
    trace = chats(0, (1500, 2, 30))
    lru, ours = (hit_rate(name, trace, 150_000, layout=layout) for name in ("lru", "return_time"))
    assert ours > lru + 0.1


def test_it_keeps_up_with_lru_on_coding_agents_with_short_windows(public_traces):
    trace, layout = read_trace(public_traces / "weka" / "sessions"), Layout(1, 1, 128)
    lru, ours = (hit_rate(name, trace, 291_271, layout=layout) for name in ("lru", Auto()))
    assert ours > lru - 0.01


def test_blocks_that_outlive_their_segments_go_first():
    names = [1000, 1001, *[0, 1] * 9000, 1002, 1003, 0, 1, 1001]
    found = hits("return_time", trace_of(*prompts(names)), 4 * 8 * 4 + 4)
    assert found[-3:].tolist() == [32, 32, 0]


@pytest.mark.parametrize("replies", ["rewritten", "intact"])
def test_it_beats_the_known_policies_on_a_mix_whatever_the_hashes(replies):
    trace = generate(replace(MIX, replies=replies), 100, "40-30-30")
    known = max(hit_rate(name, trace, POOL) for name in ("lru", "s3fifo_drain", "arc", "lirs"))
    assert hit_rate("return_time", trace, POOL) > known + 0.02
    found = hits("return_time", trace, POOL, PACED).tolist()
    assert found == hits("return_time", renamed(trace), POOL, PACED).tolist()


def test_each_group_of_features_can_be_hidden():
    trace = generate(replace(MIX, seconds=900), 100, "40-30-30")
    arms = [Arm("return_time", {"without": group}) for group in ("", *FEATURE_GROUPS)]
    assert len({hit_rate(arm, trace, POOL) for arm in arms}) == len(arms)


def test_it_learns_while_another_policy_governs_unless_the_switch_is_cold():
    trace = generate(MIX, 100, "40-30-30")

    def hits_after(away_seconds, warm=True):
        engine = make_engine()
        engine.reset(trace, spec_of(POOL, PACED))
        engine.switch(Arm("return_time"))
        if away_seconds:
            engine.advance(1800 - away_seconds)
            engine.switch(Arm("lru"))
            engine.advance(1800)
            engine.switch(Arm("return_time"), warm)
        engine.advance(2400)
        later = (trace.arrival > 1800) & (trace.arrival < 2400)
        return engine.hit_tokens[later].sum() / trace.prompt_tokens[later].sum()

    assert hits_after(0) - 0.01 < hits_after(1800) > hits_after(1800, warm=False) + 0.02


def test_equal_timestamps_do_it_no_harm():
    trace = generate(replace(MIX, seconds=1200), 100, "40-30-30")
    trace = replace(trace, arrival=np.zeros(len(trace)))
    rates = [hit_rate(name, trace, POOL // 2, SERIAL) for name in ("lru", "return_time")]
    assert rates[1] > rates[0] - 0.01
