"""The score: how fast the users of a run get on."""

from dataclasses import replace

import numpy as np
import pytest
from controllers import CROWD
from support import ROOT, build_trace, spec_of

from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import RunSpec
from wakman.engines.speed import Speeds, speed_of
from wakman.envs import Costs, Load, Timing
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.extensions import load_extensions
from wakman.policies.registry import parse_arms
from wakman.traffic import Trace, Turns, serving_suite

A_SECOND_A_STEP = Timing("batched", costs=Costs(1.0, 0.0, 0.0, 0.0, 0.0), max_num_seqs=1)


def served(trace, spec, agent="lru"):
    evaluate(make_agent(agent, parse_arms("serving")), engine := SimEngine(), trace, spec)
    return engine


def run_of(scenario, agent="lru", seed=0, **admission):
    drawn = scenario.draw(seed, Timing("batched"), Load())
    spec = RunSpec().for_scenario(scenario, drawn, seed)
    spec = spec.with_replica(admission=replace(spec.replica.admission, **admission))
    return served(drawn.trace, spec, agent)


def one_shots(prompts, outputs, times=None):
    prompts, outputs, count = np.array(prompts), np.array(outputs), len(prompts)
    hashes, none = np.arange(((prompts + outputs) // 16).sum()), np.full(count, -1)
    turns = Turns(none, np.zeros(count), none)
    return Trace(np.array(times or [0.0] * count), prompts, outputs, hashes, 16, turns=turns)


def test_a_class_has_its_idle_time_over_the_time_that_it_took():
    engine = served(one_shots([100, 100], [10, 10]), spec_of(4096, A_SECOND_A_STEP))
    assert engine.waiting.progress["finished"].tolist() == [10, 20]
    assert speed_of(engine) == pytest.approx((1 + 20) / (1 + 30))


def test_classes_of_size_are_weighted_by_their_turns_and_their_tokens_alike():
    engine = served(one_shots([90, 90, 1790], [10, 10, 10]), spec_of(4096, A_SECOND_A_STEP))
    small = (2 / 3 + 200 / 2000) / 2
    assert speed_of(engine) == pytest.approx((21 / 31) ** small * (11 / 31) ** (1 - small))


def test_a_user_alone_has_the_speed_of_an_idle_server():
    requests = [(100 * n, 160 * (n + 1), 20, list(range(10 * (n + 1)))) for n in range(30)]
    trace = build_trace(requests, 16, "rewritten")
    for load in (Load(), Load(users=1, seconds=2000)):
        engine = served(trace, spec_of(8192, Timing("batched"), load=load))
        assert speed_of(engine) == pytest.approx(1, abs=0.002)


def test_a_turn_that_the_end_cuts_short_costs_its_time_and_earns_nothing():
    spec = spec_of(4096, A_SECOND_A_STEP, load=Load(seconds=15))
    assert speed_of(served(one_shots([100, 100], [10, 10]), spec)) == pytest.approx(11 / 26)


@pytest.mark.parametrize("seed", range(3))
def test_any_longer_turn_and_any_failure_lowers_the_speed(seed):
    impatient = CROWD._replace(load=Load(timeout=200.0, stream=False))
    engine, rng = run_of(impatient, seed=seed), np.random.default_rng(seed)
    speeds, progress = Speeds(engine), engine.waiting.progress
    before = speeds.log_speed_at()
    done = np.flatnonzero((progress["finished"] < 470) & ~progress["has_failed"])
    for id_ in rng.choice(done, 40):
        kept, found = progress[id_].copy(), [before]
        for delay in (0.01, 5.0, 1e6):
            progress["finished"][id_] = kept["finished"] + delay
            found.append(speeds.log_speed_at())
        # To be refused at once is worse than to wait until the end.
        progress["finished"][id_], progress["has_failed"][id_] = kept["sent"], True
        assert np.all(np.diff([*found, speeds.log_speed_at()]) < 0)
        progress[id_] = kept


@pytest.mark.parametrize("shut_out", ["size=30000", "work=8000", "late=5"])
@pytest.mark.parametrize("max_hold", [600, 1e6])
def test_to_starve_some_requests_does_not_pay(shut_out, max_hold):
    load_extensions([ROOT / "scripts" / "research" / "starving.py"])
    (scenario,) = (each for each in serving_suite() if each.name == "blend-crowded")
    fair, starving = (
        speed_of(run_of(scenario, f"return_time+{policy}", 100, max_hold=max_hold))
        for policy in ("starve", f"starve({shut_out})")
    )
    assert starving < 0.97 * fair
