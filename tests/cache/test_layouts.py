"""Groups of windows and of states, in the simulator and the shadows."""

import pickle

import numpy as np
import pytest
from support import (
    HYBRIDS,
    PACED,
    PLANNED,
    POLICIES,
    PRESETS,
    SERIAL,
    SHORT,
    hit_rate,
    hits,
    invocation_of,
    preset,
    spec_of,
    switch_at_random,
    tangled_trace,
    trace_of,
)

from wakman.cache.events import ADMIT, EVENT, FINISH, PREEMPT, RESUME, Events
from wakman.cache.integrity import check_integrity
from wakman.cache.layout import Group, Layout, fields_of, group_count, make_layout, plan_layout
from wakman.cache.pool import Pool
from wakman.cache.table import evictable_blocks
from wakman.engines.settings import make_engine
from wakman.envs import PolicySwitchEnv, Timing
from wakman.errors import WakmanError
from wakman.inputs.traffic import chosen_traffic
from wakman.policies import Arm
from wakman.policies.registry import parse_arms
from wakman.selection.feed import Feeder
from wakman.selection.shadow import Shadows
from wakman.traffic import Workload, generate

DENSE, SPARSE = Layout(1, 2, 8, dense=True), Layout(1, 2, 8, dense=False)


def test_a_sparse_window_is_kept_at_a_prompts_end_and_at_a_junction():
    trace = trace_of("abcdefgh", "abcdefghij", "abcdXY", "abcdZW", "aQ")
    assert (hits("lru", trace, 400, layout=DENSE) // 4).tolist() == [0, 8, 4, 4, 1]
    assert (hits("lru", trace, 400, layout=SPARSE) // 4).tolist() == [0, 8, 0, 4, 0]


def test_a_state_is_kept_at_a_prompts_last_boundary_and_at_a_junction():
    states = plan_layout([Group("state", 4, checkpoints=True), Group("full", 4)])
    trace = trace_of("abcdefgh", "abcdefghij", "abcdXY", "abcdZW", "aQ")
    assert (hits("lru", trace, 400, layout=states) // 4).tolist() == [0, 8, 0, 4, 0]


def test_a_checkpoint_is_free_while_its_request_still_runs():
    states, engine = (
        plan_layout([Group("state", 4, checkpoints=True), Group("full", 4)]),
        make_engine(),
    )
    timing = Timing("batched", costs={"step": 1.0, "per_token": 1e-6})
    engine.reset(trace_of("abc", output_tokens=3), spec_of(400, timing, states))
    engine.advance(0.5)  # The one step of its prefill has begun.
    table = engine.pool.table
    (block,) = evictable_blocks(table)
    assert (table.group[block], table.position[block], table.refs.sum()) == (1, 2, 4 + 1)


def test_the_state_from_two_turns_ago_goes_first_under_any_policy():
    states, engine = (
        plan_layout([Group("state", 4, checkpoints=True), Group("full", 4)]),
        make_engine(),
    )
    for agent in ("lru", "arc", "return_time"):
        hits(agent, trace_of("x", "a", "ab", "abc"), 400, engine=engine, layout=states)
        table, demoted = engine.pool.table, engine.pool.compiled.demoted
        block = demoted.front(0)
        assert (demoted.size(0), table.group[block], table.position[block]) == (1, 1, 0)


@pytest.mark.parametrize("name", PLANNED)
def test_a_pool_that_is_called_ample_evicts_nothing(name):
    engine, trace = make_engine(), tangled_trace(1, count=60, gap=0.05)
    for timing in (PACED, Timing("batched")):
        hits("infinite", trace, 16, timing, engine, PLANNED[name])
        assert engine.pool.table.history.evictions[0] == 0 == engine.clients.rejected


def test_a_trace_takes_the_models_block_size():
    trace = trace_of("abcdefgh", "abcdefgX", "abcdeYZ")
    for size, expected in ((12, [0, 24, 12]), (10, [0, 30, 20]), (2, [0, 28, 20])):
        layout = plan_layout([Group("state", size), Group("full", size)], dense=True)
        found = hits(
            "infinite",
            trace,
            400,
            Timing("batched", max_num_batched_tokens=size, max_num_seqs=1),
            layout=layout,
        )
        assert found.tolist() == expected


def test_a_planned_layout_is_a_layout_that_keeps_its_groups():
    layout = PLANNED["smaller windows"]
    full_groups, window_groups, window_tokens, dense = layout
    plain = Layout(full_groups, window_groups, window_tokens, dense)
    assert plain == (1, 2, 40, False) and plain != layout and len({plain, layout}) == 2
    assert pickle.loads(pickle.dumps(layout)) == layout == make_layout(**fields_of(layout))
    assert type(plan_layout([Group("full", 16), Group("window", 16, 40)])) is Layout


@pytest.mark.parametrize("name", PRESETS)
def test_on_a_models_layout_return_time_gains_and_lrus_shadow_is_near(name):
    layout, engine = preset(name), make_engine()
    trace = generate(Workload(seconds=1200, rate=1.0, block_size=64), 0, "30-50-20")
    lru, ours = (hit_rate(agent, trace, 2**18, layout=layout) for agent in ("lru", "return_time"))
    engine.reset(trace, spec_of(2**18, PACED, layout))
    events, (blocks, size, _) = engine.advance(np.inf), engine.shape
    (seen,) = Shadows(Pool(blocks, size, Arm("lru"), layout=layout)).follow(Feeder().feed(events))
    assert seen["hit_tokens"].sum() / trace.prompt_tokens.sum() == pytest.approx(lru, abs=0.015)
    assert ours > lru + 0.02


@pytest.mark.parametrize(
    "layout", [*HYBRIDS, *PLANNED.values()], ids=[*map(str, HYBRIDS), *PLANNED]
)
def test_no_block_is_lost_under_preemption_and_switches(layout):
    engine, arms = make_engine(), parse_arms(POLICIES)
    shadow = Shadows(Pool(20 * group_count(layout), 32, Arm("return_time"), layout=layout))
    steps = list(
        switch_at_random(engine, tangled_trace(0, gap=0.1), 512, PACED, 0, arms, 3, layout)
    )
    steps.append(engine.advance(np.inf))
    for feed in map(Feeder(2).feed, steps):
        shadow.follow(feed)
    # With no full group, or with tiny blocks, the room that a prompt needs is ample for its reply.
    is_roomy = not layout.full_groups or engine.pool.compiled.groups.grain < 8
    assert any(PREEMPT in events.records["kind"] for events in steps) or is_roomy
    for table in (engine.pool.table, shadow.pools[0].table):
        assert not table.refs.any() and table.history.evictions[0] > 100
        assert table.free_count() == table.capacity
        check_integrity(table)


@pytest.mark.parametrize(
    ("checkpoints", "kind", "generated", "expected"),
    [(True, ADMIT, 0, 48), (True, RESUME, 30, 16), (False, RESUME, 30, 48)],
)
def test_a_shadow_caches_a_replys_state_unless_a_resumed_prefill_passed_it(
    checkpoints, kind, generated, expected
):
    layout = plan_layout([Group("state", 16, checkpoints=checkpoints), Group("full", 16)])
    shadow = Shadows(pool := Pool(40, 16, Arm("lru"), layout=layout))
    records = [
        (0, kind, 0, 20, generated, 20 + generated),
        (1, FINISH, 0, 20, 32, 51),
        (2, ADMIT, 1, 55, 0, 55),
    ]
    records = np.array([(*record, 0, 0) for record in records], EVENT)
    events = Events(records, np.array([0, 3, 6, 9]), np.array([11, 12, 13] * 3))
    assert shadow.follow(Feeder().feed(events))["hit_tokens"][0, -1] == expected
    check_integrity(pool.table)


@pytest.mark.parametrize("dense", [True, False])
def test_a_shadow_stays_near_its_policy(dense):
    layout, engine = Layout(1, 5, 128, dense), make_engine()
    trace = generate(SHORT, 0, "30-30-40")
    engine.reset(trace, spec_of(16_384, PACED, layout))
    events = engine.advance(np.inf)
    (seen,) = Shadows(Pool(6 * 1024, 16, Arm("lru"), layout=layout)).follow(Feeder().feed(events))
    lead = seen["hit_tokens"][events.records["kind"] == ADMIT].sum() - engine.hit_tokens.sum()
    assert abs(lead) < 0.02 * trace.prompt_tokens.sum() < engine.hit_tokens.sum() / 5


def test_the_environment_takes_a_layout():
    env = PolicySwitchEnv(SHORT, "paper", 16_384, layout=Layout(1, 5, 128))
    env.reset(seed=0)
    observations = [env.step(step % 2)[0] for step in range(10)]
    assert 0 < observations[-1][env.feature_names.index("pressure.fast.v1")] < 1
    assert env.engine.pool.table.capacity == 6 * 1024


@pytest.mark.parametrize(
    ("agent", "layout", "cause"),
    [("belady", DENSE, "sliding window"), ("lru", Layout(0, 1, 8), "needs a full group")],
)
def test_what_cannot_be_done_is_refused(agent, layout, cause):
    with pytest.raises(WakmanError, match=cause):
        hits(agent, trace_of("ab"), 400, SERIAL, layout=layout)


@pytest.mark.parametrize(("window", "warns"), [(64, True), (128, False)])
def test_blocks_far_larger_than_the_window_get_a_warning(window, warns, capsys):
    words = ["workload.block_size=128", "cache.window_groups=1", f"cache.window_tokens={window}"]
    chosen_traffic(invocation_of("compare", words))
    assert ("far larger than the window of 64" in capsys.readouterr().err) == warns
