"""The controller and its guard, as a comparison, the environment and a server run them."""

import re
from dataclasses import replace

import newest_first  # noqa: F401
import numpy as np
import pytest
from newest_first import BAD, PAIRS, POOL
from support import SERIAL, spec_of, tangled_trace, trace_of

from wakman import WakmanError, api
from wakman.cache.events import ADMIT, EVENT
from wakman.control.controller import MAX_QUIET_STEPS, OperatorCommand
from wakman.control.guard import Guard
from wakman.control.live import LiveControl
from wakman.control.samples import Sample, Visit
from wakman.engines.sim_engine import SimEngine
from wakman.envs import PolicySwitchEnv, Timing
from wakman.experiments.evaluation import evaluate
from wakman.policies import Arm
from wakman.policies.registry import parse_arms
from wakman.selection import Auto, Heuristic, LearnedSelector, Selector, save_selector
from wakman.selection.learned import Layer, Normalisation


def always(arm, step_seconds=30.0):
    """Return a learned selector that takes this arm whatever it sees."""
    scale = Normalisation(np.zeros(1, np.float32), np.ones(1, np.float32), 1.0)
    layer = Layer(np.zeros((2, 1), np.float32), np.array([0, 1], np.float32))
    arms = parse_arms(["lru", arm])
    return LearnedSelector(arms, ("warmth.v1",), scale, (layer,), step_seconds=step_seconds)


class Counting(Selector):
    def __init__(self, step_seconds=30.0):
        self.arms, self.step_seconds, self.choices, self.seen = (
            parse_arms("paper"),
            step_seconds,
            0,
            [],
        )

    def observe(self, events):
        self.seen.append(events)

    def choose(self, monitor):
        self.choices, self.last = self.choices + 1, monitor.observation()
        return 0


def hit_seconds(agent, **options):
    """Return when requests hit, once the pool has filled."""
    found = api.replay(PAIRS, agent, POOL, timing="serial", **options)
    return PAIRS.arrival[(found == 16) & (PAIRS.arrival > 40)]


@pytest.mark.parametrize(("mean", "trips"), [(0, False), (100, False), (-100, True)])
def test_the_guard_tells_a_loss_from_noise(mean, trips):
    rng, guard = np.random.default_rng(0), Guard(120)
    for second in range(0, 7200, 2):
        guard.next_time(second)
        if not guard.holds(second):
            guard.note(rng.normal(mean, 500, 4), 4 * 4000)
        guard.judge(second + 2)
    assert (guard.trips > 0) == trips and guard.trips < 5


def send(guard, now, gap, prompt_tokens):
    """Have a request miss what LRU hits. Return whether the guard trips before the next comes."""
    records = np.zeros(1, EVENT)
    records["kind"], records["prompt_tokens"] = ADMIT, prompt_tokens
    guard.next_time(now)
    guard.follow(records)
    guard.note(np.array([-prompt_tokens / 2]), prompt_tokens)
    return not guard.holds(now) and guard.judge(now + gap)


@pytest.mark.parametrize(
    ("gap", "prompt_tokens", "seconds"),
    [(10, 100_000, 600), (900, 10_000, 180_000)],
    ids=["overloaded", "quiet"],
)
def test_a_hold_lasts_as_long_as_it_says(gap, prompt_tokens, seconds):
    guard, now = Guard(None, 10**6), 0
    while not send(guard, now, gap, prompt_tokens):
        now += gap
    assert re.search(r"for (\d+) s", guard.reason)[1] == str(seconds)
    assert guard.holds(now + gap + seconds - 1) and not guard.holds(now + gap + seconds + 1)


def test_a_quiet_servers_long_hold_ends_when_a_crowd_comes():
    guard, now = Guard(None, 10**6), 0
    while not send(guard, now, 900, 10_000):
        now += 900
    assert "or less if traffic picks up" in guard.reason
    for _ in range(20):
        send(guard, now + 900, 0, 100_000)
    assert guard.holds(now + 900 + 599) and not guard.holds(now + 900 + 600)


def test_the_guard_holds_a_learned_selector_to_lru_for_five_times_its_patience():
    seconds = hit_seconds(always(BAD))
    # It is behind from its first judgement with evictions, at 30 s, and holds from 120 s later.
    assert (seconds[0], seconds[seconds < 900][-1]) == (151, 751)
    assert not len(hit_seconds(always(BAD), guard_seconds=0))


def test_on_a_quiet_server_the_guard_adds_up_its_evidence_unless_given_a_patience():
    quiet = replace(PAIRS, arrival=PAIRS.arrival * 900)
    selector = always(BAD, step_seconds=3000)
    found, timed = (
        api.replay(quiet, selector, POOL, timing="serial", guard_seconds=seconds)[40:] == 16
        for seconds in (None, 120)
    )
    assert found.mean() > 0.45 and not timed.any()


@pytest.mark.parametrize("gap", [0.05, 900])
def test_auto_leaves_a_bad_arm_at_any_rate_of_requests(gap):
    trace = replace(PAIRS, arrival=PAIRS.arrival * gap)
    selector = Auto([BAD, "lru"], step_seconds=min(10 * gap, 300))
    assert (api.replay(trace, selector, POOL, timing="serial", guard_seconds=0)[100:]).mean() > 7.9


def test_the_guard_covers_auto_and_leaves_the_others_alone_in_a_comparison():
    class Mine(Selector):
        arms = (Arm(BAD),)

        def choose(self, monitor):
            return 0

    assert len(hit_seconds(Auto([BAD]))) > 200
    for agent in (BAD, Heuristic([BAD]), Mine()):
        assert not len(hit_seconds(agent))


@pytest.mark.parametrize("guard_seconds", [0, 120, 45])
def test_the_environment_guards_only_when_asked_and_then_as_a_comparison_does(guard_seconds):
    options = {"guard_seconds": guard_seconds} if guard_seconds else {}
    env = PolicySwitchEnv(PAIRS, ["lru", BAD], POOL, "serial", **options)
    env.reset()
    while not (outcome := env.step(1))[3]:
        pass
    engine = SimEngine()
    switches = evaluate(
        always(BAD), engine, PAIRS, spec_of(POOL, SERIAL, guard_seconds=guard_seconds)
    )
    assert np.array_equal(env.engine.hit_tokens, engine.hit_tokens)
    assert outcome[4]["switches"] == switches and (switches > 0) == (guard_seconds > 0)


@pytest.mark.parametrize("batch", [1, 7, 10_000])
def test_a_server_trips_at_the_same_moment_however_its_samples_are_batched(batch):
    engine = SimEngine()
    engine.reset(PAIRS, spec_of(POOL, SERIAL))
    engine.switch(Arm(BAD))
    events, visit = engine.advance(200), Visit(0, 0, 0, 0, may_hit=True)
    chains = np.split(events.hashes, events.offsets[1:-1])
    records = [(5000 + time, *rest) for time, *rest in events.records.tolist()]
    samples = [Sample(record, keys, visit, 0) for record, keys in zip(records, chains, strict=True)]
    live = LiveControl(engine.shape, OperatorCommand(always(BAD)), 120)
    for first in range(0, len(samples), batch):
        part = samples[first : first + batch]
        live.digest(part, part[-1].record[0])
    guard = live.controller.guard
    assert (
        live.controller.decision.arm.name == "lru" and guard.holds(749.9) and not guard.holds(750)
    )


def test_compare_takes_the_guards_patience(tmp_path):
    save_selector(always(BAD), tmp_path / "bad.safetensors")
    settings = {"workload": "0-0-100", "workload.seconds": 600, "workload.length_scale": 0.05}
    settings |= {"agents": [tmp_path / "bad.safetensors"], "arms": ["lru"], "seeds": [0]}
    settings |= {"cache.tokens": 16_384, "report": False, "workers": 1}
    guarded = api.compare(**settings, out=tmp_path / "on").table()[0]
    alone = api.compare(**settings, guard_seconds=0, out=tmp_path / "off").table()[0]
    assert guarded["switches"] > 0 == alone["switches"] and guarded["hit_rate"] > alone["hit_rate"]


@pytest.mark.parametrize("agent", ["auto", "wakman_tuned", "ppo"])
def test_times_since_the_epoch_give_what_times_from_zero_give(agent):
    trace = tangled_trace(0, gap=3)
    trace = replace(trace, arrival=trace.arrival.round())
    late = replace(trace, arrival=trace.arrival + 1.8e9)
    assert np.array_equal(*(api.replay(each, agent, 768) for each in (trace, late)))
    env = PolicySwitchEnv(late, cache_tokens=768)
    env.reset()
    assert env.step(0)[1] > 0


def test_a_lull_of_years_costs_no_more_choices_than_one_of_hours_and_leaves_the_same_features():
    def after(gap):
        selector = Counting()
        api.replay(trace_of("ab", "ab", "abc", "abcd", gap=1), selector, 400)
        trace = trace_of("ab", "ab", "abc", "abcd")
        api.replay(
            replace(trace, arrival=[0, gap, gap + 40, gap + 80]), selector := Counting(), 400
        )
        return selector

    hours, years = after(30 * 900), after(30 * 10**7)
    assert years.choices < MAX_QUIET_STEPS + 10
    differing = np.flatnonzero(np.abs(hours.last - years.last) > 1e-3)
    assert len(differing) <= 2  # The time for which the prefix lay idle, in each window.


def test_a_step_too_short_to_matter_costs_work_only_at_events(tmp_path):
    save_selector(always("arc", step_seconds=1e-9), tmp_path / "hasty.safetensors")
    trace = tangled_trace(0, count=40)
    found = api.replay(trace, str(tmp_path / "hasty.safetensors"), 768)
    assert found.tolist() == api.replay(trace, "arc", 768).tolist()


@pytest.mark.parametrize("step_seconds", [0, -1, np.nan])
def test_a_selectors_step_must_be_a_length_of_time(step_seconds):
    with pytest.raises(WakmanError, match="step_seconds"):
        api.replay(PAIRS, Counting(step_seconds), POOL)


@pytest.mark.parametrize(("step_seconds", "choices"), [(np.inf, 1), (0.01, 201)])
def test_a_selector_is_asked_at_each_of_its_steps(step_seconds, choices):
    api.replay(trace_of("ab", "ab", "ab"), selector := Counting(step_seconds), 400)
    assert selector.choices == choices


def test_a_server_asks_as_often_in_a_lull_as_a_replay_does():
    trace, engine = trace_of("ab", "ab", gap=43_210), SimEngine()
    evaluate(replayed := Counting(), engine, trace, spec_of(400, SERIAL))
    live = LiveControl(engine.shape, OperatorCommand(served := Counting()), 0)
    visit = Visit(0, 0, 0, 0, may_hit=True)
    for number, now in enumerate(trace.arrival):
        live.digest([Sample((now, ADMIT, number, 9, 0, 9, 0, 0), np.arange(2), visit, 0)], now)
        for second in range(0, 43_200 * (1 - number), 20):
            live.digest([], second)
    assert served.choices == replayed.choices < 1010


def test_a_pace_at_which_no_reply_ends_is_refused():
    trace = trace_of("abc", "xyz", output_tokens=3)
    with pytest.raises(WakmanError, match="never ends"):
        api.replay(trace, "auto", 16, timing=Timing("paced", 0.2, 1e308))


def test_shadows_take_memory_for_the_traffic_and_not_for_a_pool_that_dwarfs_it():
    sizes = []

    def note(now, arm, monitor):
        sizes.append(monitor.shadows.pools[0].table.capacity)

    evaluate(Auto(), engine := SimEngine(), trace_of("ab", "ab"), spec_of(10**8, SERIAL), note)
    assert sizes[0] < 100 and engine.hit_tokens.tolist() == [0, 8]


def test_a_selector_can_tell_equal_hashes_and_nothing_else_about_them():
    trace, selector = tangled_trace(0, gap=2), Counting()
    api.replay(trace, selector, 10_000, timing="serial")
    prompts = [
        events.select(np.flatnonzero(events.records["kind"] == ADMIT)) for events in selector.seen
    ]
    seen = np.concatenate([events.hashes for events in prompts])
    true = trace.chains(np.arange(len(trace)), trace.prompt_tokens // 16)[1]
    assert len(set(zip(seen, true, strict=True))) == len(set(seen)) == len(set(true))
    assert (
        abs(np.corrcoef(np.unique(true), seen[np.unique(true, return_index=True)[1]])[0, 1]) < 0.15
    )


def test_a_selector_that_overwrites_its_events_harms_nothing():
    class Vandal(Auto):
        def observe(self, events):
            events.offsets[:] = events.records["computed_tokens"][:1].sum() + 10**9
            events.records["request"] = events.hashes[:1] = -7

    trace = tangled_trace(0, gap=2)
    assert np.array_equal(api.replay(trace, Vandal(), 768), api.replay(trace, Auto(), 768))
