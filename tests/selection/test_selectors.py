import re
import shlex
import subprocess

import numpy as np
import pytest
from support import (
    PACED,
    PAPER,
    ROOT,
    SERIAL,
    SHORT,
    SHORT_POOL,
    hit_rate,
    hits,
    spec_of,
    switch_at_random,
    tangled_trace,
)

from wakman.cache.events import ADMIT, no_events
from wakman.cache.pool import Pool
from wakman.engines.settings import make_engine
from wakman.envs import PolicySwitchEnv
from wakman.experiments.evaluation import evaluate
from wakman.policies import Arm
from wakman.policies.registry import parse_arms
from wakman.selection import Auto, Heuristic, Monitor
from wakman.selection.feed import Feeder
from wakman.selection.registry import make_selector
from wakman.selection.shadow import Shadows
from wakman.traffic import Workload, generate

POOL = 524_288


def hour(mix, seed=100):
    return generate(Workload(block_size=128), seed, mix)


def shadow_hits(shadow, stride, steps):
    found, feeder = [], Feeder(stride)
    for events in steps:
        (lookups,) = shadow.follow(feeder.feed(events))
        found += lookups["hit_tokens"][events.records["kind"] == ADMIT].tolist()
    return found


@pytest.mark.parametrize("name", [arm.name for arm in parse_arms("classic")])
def test_an_unthinned_shadow_gets_the_hits_of_its_policy(name):
    trace = tangled_trace(2)
    # With no partial blocks, a shadow holds just what the live pool would.
    trace = trace.select(trace.prompt_tokens % 16 == 0)
    steps = switch_at_random(make_engine(), trace, 768, SERIAL, 0, PAPER)
    assert (
        shadow_hits(Shadows(Pool(48, 16, Arm(name))), 1, steps) == hits(name, trace, 768).tolist()
    )


@pytest.mark.parametrize("arm", PAPER, ids=lambda arm: arm.name)
def test_a_thinned_shadow_stays_near_its_policy_whatever_the_live_one(arm):
    trace = generate(Workload(seconds=1200), 0, "30-30-40")
    steps = switch_at_random(make_engine(), trace, POOL, PACED, 0, PAPER, 30.0)
    found = sum(shadow_hits(Shadows(Pool(POOL // 128, 128, arm)), 8, steps))
    assert found / trace.prompt_tokens.sum() == pytest.approx(hit_rate(arm, trace, POOL), abs=0.015)


@pytest.mark.parametrize("capacity", [1, 5, 24])
def test_a_shadow_too_small_for_the_load_loses_no_block(capacity):
    engine, shadow = make_engine(), Shadows(Pool(capacity, 32, Arm("s3fifo_drain")))
    steps = list(switch_at_random(engine, tangled_trace(3), 768, PACED, 0, PAPER))
    shadow_hits(shadow, 2, [*steps, engine.advance(np.inf)])
    table = shadow.pools[0].table
    assert table.history.evictions[0] > 0 and not table.refs.any()


def test_wakman_spends_a_window_on_lru_and_then_switches_cold():
    trace, engine = hour("0-100-0"), make_engine()
    assert evaluate(Heuristic(), engine, trace, spec_of(POOL, PACED)) == 1
    by_hand = make_engine()
    by_hand.reset(trace, spec_of(POOL, PACED))
    by_hand.advance(900)
    by_hand.switch(Arm("s3fifo_drain"), warm=False)
    by_hand.advance(np.inf)
    assert np.array_equal(engine.hit_tokens, by_hand.hit_tokens)


@pytest.mark.parametrize(("mix", "margin"), [("0-0-100", 0.01), ("0-100-0", 0.5)])
def test_wakman_stays_on_lru_without_a_lead_of_its_margin(mix, margin):
    assert evaluate(Heuristic(margin=margin), make_engine(), hour(mix), spec_of(POOL, PACED)) == 0


@pytest.mark.parametrize("name", ["auto", "wakman", "wakman_tuned", "linucb", "ppo"])
def test_a_selector_survives_silence_and_starts_afresh(name):
    selector, trace = make_selector(name, PAPER), generate(SHORT, 0, "50-50-0")
    first = hits(selector, trace, SHORT_POOL, PACED)
    monitor = Monitor(PAPER, SHORT_POOL, 16)
    monitor.follow(no_events())
    monitor.end_step(1e6, 0)
    assert selector.choose(monitor) in (0, 1)
    assert np.array_equal(hits(selector, trace, SHORT_POOL, PACED), first)


@pytest.mark.parametrize("name", ["linucb", "ppo"])
def test_a_learned_selector_acts_alike_in_the_environment_and_on_its_own(name):
    selector, trace = make_selector(name, PAPER), hour("30-30-40")
    env = PolicySwitchEnv(trace, PAPER)
    (observation, _), truncated = env.reset(), False
    while not truncated:
        observation, _, _, truncated, info = env.step(selector.act(observation))
    assert info["switches"] > 0
    assert np.array_equal(env.engine.hit_tokens, hits(selector, trace, POOL, PACED))


def test_the_shipped_selectors_beat_wakman_on_unseen_traffic():
    traces = [hour(mix) for mix in ("100-0-0", "0-100-0", "0-0-100", "30-30-40", "10-70-20")]
    rates = {
        name: np.array([hit_rate(name, trace, POOL) for trace in traces])
        for name in ("lru", "s3fifo_drain", "wakman", "linucb", "ppo")
    }
    best = np.maximum(rates["lru"], rates["s3fifo_drain"])
    for name in ("linucb", "ppo"):
        assert np.mean(best - rates[name]) < min(0.0075, np.mean(best - rates["wakman"]))
        assert np.max(best - rates[name]) < min(0.025, np.max(best - rates["wakman"]))


def test_a_step_gives_the_same_observation_whole_or_in_parts():
    trace, engine = generate(SHORT, 0, "30-30-40"), make_engine()
    engine.reset(trace, spec_of(SHORT_POOL, PACED))
    events = engine.advance(300)
    whole, parts = Monitor(PAPER, SHORT_POOL, 16), Monitor(PAPER, SHORT_POOL, 16)
    whole.follow(events)
    for part in np.array_split(np.arange(len(events.records)), 7):
        parts.follow(events.select(part))
    assert np.hstack(whole.end_step(300, 1)) == pytest.approx(np.hstack(parts.end_step(300, 1)))
    np.testing.assert_allclose(whole.observation(), parts.observation(), atol=1e-6)
    assert whole.evidence("slow").lead(1, 0) == parts.evidence("slow").lead(1, 0) != (0, 0)


@pytest.mark.parametrize(("mix", "best"), [("0-100-0", "s3fifo_drain"), ("0-0-100", "lru")])
@pytest.mark.parametrize("arms", [PAPER, PAPER[::-1]], ids=["from lru", "from s3fifo_drain"])
def test_auto_finds_the_better_arm_and_keeps_to_it(mix, best, arms):
    trace, engine = hour(mix), make_engine()
    assert evaluate(Auto(arms), engine, trace, spec_of(POOL, PACED)) <= 4
    assert engine.hit_tokens.sum() / trace.prompt_tokens.sum() > hit_rate(best, trace, POOL) - 0.015


@pytest.mark.parametrize("arms", ["paper", "classic", "all", "serving"])
@pytest.mark.parametrize("name", ["linucb", "thompson", "ppo"])
def test_each_learner_is_shipped_for_each_set_of_arms_by_the_one_recipe(name, arms):
    selector = make_selector(name, parse_arms(arms))
    assert selector.arms == parse_arms(arms) and selector.provenance["learner"] == name
    assert not selector.provenance["commit"].endswith("dirty")
    command = ["make", "--dry-run", "-C", ROOT, "ARGS=", f"runs/shipped/{name}-{arms}.safetensors"]
    recipe = subprocess.check_output([*command, "--always-make"], text=True).replace("\\\n", "")
    (line,) = re.findall(r"wakman train .*(?= out=)", recipe)
    assert shlex.split(line) == shlex.split(selector.provenance["command"])
