"""Fleets: the routers, replicas that share a load, and a controller for each."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import PACED, SERIAL, read_csv, spec_of, tangled_trace, trace_of, with_random_turns

from wakman.admission.gate_handle import Gate
from wakman.cache.events import ADMIT
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Costs, CpuTier, Fleet, Load, PolicySwitchEnv, Timing
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.policies.registry import parse_arms
from wakman.scripts.main import main
from wakman.selection import Selector
from wakman.simulator.router import Router
from wakman.traffic import Turns, Workload, generate
from wakman.traffic.conversations import with_turns
from wakman.traffic.fleet import ROUTERS

POOL = 48 * 16
COSTS = Costs(0.002, 0.004, 4e-4, 1e-6, 1e-5, per_loaded=1e-4, latency=0.01)
BATCHED = Timing("batched", costs=COSTS, max_num_seqs=6, max_num_batched_tokens=70)


def run(agent, trace, timing, fleet=None, tokens=POOL, **more):
    engine = SimEngine()
    agent = make_agent(agent, parse_arms("paper")) if isinstance(agent, str) else agent
    evaluate(agent, engine, trace, spec_of(tokens, timing, fleet=fleet, **more))
    return engine


def chats(seed, count=400):
    trace = with_random_turns(tangled_trace(seed, count, gap=0.1), seed)
    # Replies end in another order in a fleet than the one in which their steps begin.
    return replace(trace, turns=Turns(*trace.turns[:2], np.full(count, -1)))


@pytest.mark.parametrize("agent", ["lru", "return_time", "wakman"])
@pytest.mark.parametrize("tier", [None, CpuTier(3 * POOL)], ids=["alone", "tier"])
@pytest.mark.parametrize("timing", [SERIAL, PACED, BATCHED], ids=lambda timing: timing.name)
def test_each_replica_serves_its_share_as_it_would_alone(timing, tier, agent):
    trace = chats(0)
    fleet = run(agent, trace, timing, Fleet(3, "sticky"), tier=tier)
    for replica in range(3):
        share = fleet.replica_of == replica
        alone = run(agent, trace.select(share), timing, tier=tier)
        assert share.sum() > 50 and alone.hit_tokens.tolist() == fleet.hit_tokens[share].tolist()
        assert alone.cpu_hit_tokens.tolist() == fleet.cpu_hit_tokens[share].tolist()
        if timing.batched:
            assert alone.waiting.progress.tolist() == fleet.waiting.progress[share].tolist()


def test_round_robin_takes_turns_and_sticky_keeps_a_conversation_at_home():
    trace = chats(1)
    in_turn = run("lru", trace, PACED, Fleet(4, "round_robin")).replica_of
    assert in_turn.tolist() == [number % 4 for number in range(len(trace))]
    homes = run("lru", trace, BATCHED, Fleet(4, "sticky")).replica_of
    assert np.array_equal(homes, homes[trace.turns.first_turns()]) and len(set(homes)) == 4


def test_sticky_least_loaded_deals_conversations_out_evenly():
    trace = chats(1)
    homes, firsts = (
        run("lru", trace, BATCHED, Fleet(4, "sticky_least_loaded")).replica_of,
        trace.turns.first_turns(),
    )
    assert np.array_equal(homes, homes[firsts])
    assert np.ptp(np.bincount(homes[np.unique(firsts)], minlength=4)) <= 1


def test_idle_replicas_take_new_prompts_in_turn_unless_ties_are_fixed():
    trace = trace_of("ab", "cd", "ef", "gh", "cdx", "ij", gap=100)
    assert run("lru", trace, PACED, Fleet(3)).replica_of.tolist() == [0, 1, 2, 0, 1, 2]
    assert not run("lru", trace, PACED, Fleet(3, "cache_aware_fixed_ties")).replica_of.any()


@pytest.mark.parametrize(
    ("replicas", "ending", "name"),
    [(2, 0.1, "cache_aware"), (70, 0.5, "cache_aware")]
    + [(5, 0.9, name) for name in ("cache_aware", "cache_aware_fixed_ties")],
)
def test_cache_aware_follows_the_rule_as_plainly_written(replicas, ending, name):
    trace, rng = with_turns(tangled_trace(replicas, 1500)), np.random.default_rng(0)
    router, last = Router(trace, Fleet(replicas, name)), [-1] * replicas
    seen, running, reasons = [set() for _ in range(replicas)], [], set()
    for id_, tokens in enumerate(trace.prompt_tokens):
        prompt = set(trace.hashes[trace.offsets[id_] :][: tokens // 16].tolist())
        loads = [sum(place == own for _, own in running) for place in range(replicas)]
        rates = [16 * len(prompt & own) / tokens for own in seen]
        is_balanced = max(loads) - min(loads) <= 64 or max(loads) <= 1.5 * min(loads)
        follows = is_balanced and max(rates) > 0.3
        wanted = min(range(replicas), key=lambda at: (-rates[at] * follows, loads[at], last[at]))
        with np.errstate(over="ignore"):
            assert router.route(id_) == wanted
        seen[wanted] |= prompt
        last[wanted] = id_ if name == "cache_aware" else -1
        running.append((id_, wanted))
        reasons.add((is_balanced, follows))
        if rng.random() < ending:
            router.finish(running.pop(rng.integers(len(running)))[0])
    assert len(reasons) == 3 or replicas == 5


@pytest.mark.parametrize("router", ROUTERS)
def test_with_users_and_timeouts_the_router_loses_track_of_no_request(router):
    load = Load(timeout=0.6, retries=1, scale=8)
    engine = run("lru+least_work", chats(2), BATCHED, Fleet(3, router), load=load)
    assert engine.waiting.progress["timeouts"].any() and not engine.router.unfinished.any()
    assert not any(parts.pool.table.refs.any() for parts in engine.replicas)
    users = run("lru", chats(2), BATCHED, Fleet(5, router), load=Load(users=10, seconds=20))
    assert len(set(users.waiting.progress["user"][users.waiting.progress["sent"] < 20])) == 10


@pytest.mark.parametrize("seed", range(4))
def test_gates_that_share_their_slots_serve_as_they_do_with_their_own(seed, monkeypatch):
    def served():
        load = Load(timeout=(0.6, 4.0)[seed % 2], retries=2, scale=12)  # A retry moves on.
        return run("lru+reserve", chats(seed), BATCHED, Fleet(3, "round_robin"), load=load)

    shared = served()
    first, _, last = (parts.gate.compiled for parts in shared.replicas)
    assert first.queue.tickets is last.queue.tickets and shared.waiting.progress["timeouts"].any()
    assert first.stages is not last.stages  # The gauge of demand counts a gate's own.
    monkeypatch.setattr(Gate, "share_slots", lambda *_: None)
    assert served().waiting.progress.tobytes() == shared.waiting.progress.tobytes()


def test_separate_pools_hit_less_than_their_sum_and_the_router_decides_by_how_much():
    trace = generate(Workload("0-30-70", seconds=900, length_scale=0.1), 0)
    rates = [
        run("lru", trace, PACED, Fleet(8, router), 16_384).hit_tokens.sum() for router in ROUTERS
    ]
    assert 1.3 * rates[0] < min(rates[1:])
    assert max(rates) < run("lru", trace, PACED, tokens=8 * 16_384).hit_tokens.sum()


class Counting(Selector):
    """Changes its arm once its own replica has admitted 20 requests."""

    def __init__(self):
        self.arms, self.step_seconds, self.requests = parse_arms(["lru", "arc"]), 1.0, 0

    def observe(self, events):
        self.requests += np.count_nonzero(events.records["kind"] == ADMIT)

    def choose(self, monitor):
        return int(self.requests >= 20)


def test_each_replica_has_a_selector_of_its_own():
    prompts = ["abcd"] * 30 + ["wxyz"] + ["abcd"] * 5
    trace = trace_of(*prompts, output_tokens=100)
    engine = run(selector := Counting(), trace, PACED, Fleet(2), 4096)
    assert np.bincount(engine.replica_of).tolist() == [35, 1] and selector.requests == 0
    assert [type(each.pool.policy).__name__ for each in engine.replicas] == ["Arc", "Lru"]


def test_a_lull_of_weeks_takes_no_time():
    trace = trace_of("ab", "cd", "ab", "cd", gap=2e6)
    assert run("auto", trace, BATCHED, Fleet(2, "round_robin"), 16).hit_tokens.sum() == 16


def test_the_environment_takes_an_action_for_each_replica():
    trace, fleet = chats(3), Fleet(3, "sticky")
    env = PolicySwitchEnv(trace, ["lru", "arc"], POOL, BATCHED, fleet=fleet)
    check_env(env, skip_render_check=True)
    observation, rewards, is_over = env.reset(seed=0)[0], 0.0, False
    assert observation.shape == (3, len(env.feature_names))
    while not is_over:
        observation, reward, _, is_over, info = env.step([0, 1, 0])
        rewards += reward
    by_arm = [run(arm, trace, BATCHED, fleet).hit_tokens for arm in ("lru", "arc")]
    expected = np.where(env.engine.replica_of == 1, by_arm[1], by_arm[0])
    assert env.engine.hit_tokens.tolist() == expected.tolist() != by_arm[0].tolist()
    assert info["hit_tokens"] == expected.sum() and rewards == pytest.approx(info["hit_rate"])
    assert not np.array_equal(observation[0], observation[1])
    with pytest.raises(WakmanError, match="each of the 3 replicas"):
        env.step(0)


def test_compare_runs_a_fleet(tmp_path):
    words = ["workload=small", "agents=[lru,auto]", "seeds=[0]", "workers=1", "pool_factors=[]"]
    assert main(["compare", *words, "fleet.replicas=3", f"out={tmp_path}"]) == 0
    assert {row["replicas"] for row in read_csv(tmp_path / "results.csv")} == {"3"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("compare fleet.router=random", "round_robin, sticky, cache_aware"),
        ("compare fleet.replicas=0", "from 1 to"),
        ("compare fleet.replicas=2 agents=[belady]", "no fleet"),
        ("compare fleet.replicas=2 engine=vllm", "needs engine=sim"),
        ("train fleet.replicas=2", "governs one replica"),
    ],
)
def test_a_fleet_that_cannot_be_is_refused_with_the_cause(words, cause, tmp_path, capsys):
    assert main([*words.split(), "workload=small", f"out={tmp_path / 'run'}"]) == 2
    assert cause in capsys.readouterr().err
