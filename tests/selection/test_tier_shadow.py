"""The shadows of a CPU tier, and the shadows by which the guard knows stock."""

import numpy as np
import pytest
from support import HYBRIDS, PACED, SERIAL, spec_of, tangled_trace, trace_of

from wakman.cache.events import ADMIT
from wakman.cache.integrity import check_integrity
from wakman.cache.layout import FULL, Layout
from wakman.cache.size import shape_of
from wakman.control.stock_shadow import StockShadow
from wakman.engines.fleet import FleetControl
from wakman.engines.sim_engine import SimEngine
from wakman.envs import CpuTier
from wakman.policies import Arm
from wakman.selection import Auto, Monitor
from wakman.selection.tier_shadow import TierShadow


def events_of(trace, spec):
    (engine := SimEngine()).reset(trace, spec)
    return engine.advance(np.inf)


@pytest.mark.parametrize("layout", [FULL, HYBRIDS[1]])
@pytest.mark.parametrize("seed", range(3))
def test_a_tiers_loads_do_not_depend_on_how_the_events_are_split(layout, seed):
    events = events_of(tangled_trace(seed, gap=0.05), spec_of(96 * 16, PACED, layout))
    count, found = len(events.records), []
    for parts in (1, count // 3):
        shadow = TierShadow(shape_of(200 * 16, 16, layout), Arm("arc"))
        split = map(events.select, np.array_split(np.arange(count), parts))
        found.append([n for each in split for n in shadow.follow(each, [0] * len(each.records))])
        check_integrity(shadow.tier.pool.table)
        assert not shadow.tier.pool.table.refs.any()
    assert found[0] == found[1] and sum(found[0]) > 0


def test_a_tiers_shadow_ends_the_oldest_of_too_many_requests_and_all_at_a_reset():
    events = events_of(trace_of(*["ab", "cd"] * 2100), spec_of(64, SERIAL))
    starts = events.select(np.flatnonzero(events.records["kind"] == ADMIT))
    shadow = TierShadow(shape_of(64, 4, FULL))
    assert shadow.follow(starts, np.zeros(4200, int)).tolist() == [0, 0] + [8] * 4198
    shadow.clear(5000.0)
    assert not shadow.tier.pool.table.refs.any()
    assert not shadow.follow(starts.select(np.arange(2)), np.zeros(2, int)).any()


@pytest.mark.parametrize("shadow_tokens", [4, 8])
def test_a_shadow_of_any_grain_leaves_out_the_windows_that_a_load_passes_over(shadow_tokens):
    layout, prompts = Layout(1, 1, 8, dense=True), ["abcdefghijkl", "mnopqrstuvwx", "ABCDEFGHIJKL"]
    trace = trace_of(*prompts, prompts[0], prompts[0][:6])
    events = events_of(trace, spec_of(4 * 28, SERIAL, layout, tier=CpuTier(4 * 200)))
    monitor = Monitor([Arm("lru")], 4 * 28, 4, shadow_tokens, layout=layout, tier_blocks=400)
    for index in range(len(events.records)):
        if index == 6:  # The first prompt is then in the tier alone.
            monitor.shadows.clear(2.5)
        lookups = monitor.follow(events.select(np.array([index])))
        if events.records["kind"][index] == ADMIT:
            last_hit = lookups["hit_tokens"][0, 0]
    assert last_hit == 0


@pytest.mark.parametrize("layout", [FULL, HYBRIDS[1]])
@pytest.mark.parametrize("tier", [None, CpuTier(200 * 16), CpuTier(200 * 16, Arm("lru"))])
def test_the_guard_learns_the_same_from_the_monitor_as_from_a_shadow_of_its_own(layout, tier):
    reports, borrowed = [], []
    for has_its_own in (False, True):
        spec = spec_of(48 * 16, PACED, layout, tier=tier, guard_seconds=None)
        (engine := SimEngine()).reset(tangled_trace(3), spec)
        control = FleetControl(engine, [Auto(["arc", "lru"], step_seconds=5)])
        (controller,) = control.controllers
        borrowed.append(controller.stock is None)
        if has_its_own:
            controller.stock = StockShadow(engine.shape, engine.cpu_blocks)
        control.run(lambda _: None)
        reports.append(controller.savings.report())
    assert reports[0] == reports[1] and reports[0]["compared"]["lru_hit_tokens"] > 0
    assert borrowed[0] == (tier is None or tier.policy is None)
