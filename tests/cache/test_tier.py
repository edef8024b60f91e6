"""The CPU tier in the simulator. test_vllm_tier.py holds it equal to vLLM's."""

import numpy as np
import pytest
from support import (
    ADMITTING,
    HYBRIDS,
    PACED,
    PLANNED,
    POLICIES,
    SERIAL,
    read_csv,
    spec_of,
    tangled_trace,
    trace_of,
    with_random_turns,
)

from wakman.cache.integrity import check_integrity
from wakman.cache.layout import FULL, Group, plan_layout, tier_obstacle
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Costs, CpuTier, Load, PolicySwitchEnv, Slo, Timing
from wakman.errors import WakmanError
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies import Arm
from wakman.policies.registry import parse_arms
from wakman.scripts.main import main
from wakman.selection import Auto, monitor
from wakman.traffic import Workload, generate

BATCHED = Timing("batched", costs=Costs(0.01, 0, 0.001, 0, 0, per_loaded=0.1))


def run(agent, trace, tokens, tier, timing=SERIAL, arms="all", **more):
    engine = SimEngine()
    evaluate(
        make_agent(agent, parse_arms(arms)),
        engine,
        trace,
        spec_of(tokens, timing, tier=tier, **more),
    )
    return engine


@pytest.mark.parametrize("timing", [SERIAL, PACED, BATCHED], ids=lambda timing: timing.name)
def test_what_the_pool_has_evicted_is_loaded_until_the_tier_evicts_it_too(timing):
    trace = trace_of("abc", "de", "abc", "uvw", "xy", "de", gap=10)
    engine = run("lru", trace, 4 * 4, CpuTier(4 * 6), timing)
    assert (engine.hit_tokens // 4).tolist() == [0, 0, 1, 0, 0, 0]
    assert (engine.cpu_hit_tokens // 4).tolist() == [0, 0, 2, 0, 0, 0]


def test_a_reply_is_not_stored():
    trace = tangled_trace(0, 100)
    engine = run("lru", trace, 48 * 16, CpuTier(10**6), PACED)
    prompts = trace.chains(np.arange(100), trace.prompt_tokens // 16)[1]
    table = engine.replicas[0].tier.pool.table
    stored = table.history.key[table.content[table.content >= 0]]
    assert sorted(stored) == sorted(set(prompts)) and set(trace.hashes) > set(prompts)


def test_a_load_takes_its_time_and_holds_up_no_other_request():
    trace = trace_of("abcd", "uvwxy", "abcd", "z", gap=10)
    trace.arrival[3] = 20.1
    engine = run("lru", trace, 4 * 7, CpuTier(4 * 20), BATCHED)
    assert engine.cpu_hit_tokens[2] == 12
    assert engine.first_token_seconds[2:] == pytest.approx([12 * 0.1 + 0.011, 0.015], abs=0.006)


LAYOUTS = [*HYBRIDS, *(layout for layout in PLANNED.values() if not tier_obstacle(layout))]


@pytest.mark.parametrize(("seed", "layout"), list(enumerate([FULL] * 12 + LAYOUTS * 3)))
def test_under_random_switches_every_request_ends_and_no_block_stays_held(seed, layout):
    rng, engine, now = np.random.default_rng(seed), SimEngine(), 0.0
    costs = Costs(0.002, 0.004, 4e-4, 1e-6, 1e-5, per_loaded=rng.choice([0, 1e-4, 1e-2]))
    timing = Timing("batched", costs=costs, max_num_seqs=seed % 6 + 1, max_num_batched_tokens=70)
    trace, arms = (
        with_random_turns(tangled_trace(seed, 150, gap=0.2), seed),
        [*POLICIES, *ADMITTING],
    )
    load, tier = Load(timeout=1.5) if seed % 2 else Load(), CpuTier(16 * rng.integers(24, 200))
    engine.reset(trace, spec_of(48 * 16, timing, layout, load=load, max_hold=2.5, tier=tier))
    while not engine.done:
        engine.switch(parse_arms(arms)[rng.integers(len(arms))], warm=rng.random() < 0.8)
        engine.advance(now := now + 1)
    assert np.isfinite(engine.waiting.progress["finished"]).all()
    assert engine.cpu_hit_tokens.any() or layout != FULL
    assert np.all(engine.hit_tokens + engine.cpu_hit_tokens <= trace.prompt_tokens)
    for table in (engine.pool.table, engine.replicas[0].tier.pool.table):
        check_integrity(table)
        assert not table.refs.any()


@pytest.mark.parametrize(
    ("admission", "overtakes"), [("least_work", True), ("cached_first(usage=0)", False)]
)
def test_admission_sees_both_tiers_but_vllms_own_window_does_not(admission, overtakes):
    trace = trace_of("abcdef", "stuvwxy", "klmnopq", "AB", "abcdef", gap=10, output_tokens=3)
    trace.arrival[3:] = 20.001, 20.002
    timing = Timing("batched", costs=BATCHED.costs, max_num_seqs=1)
    engine = run(f"lru+{admission}", trace, 4 * 8, CpuTier(4 * 40), timing)
    admitted = engine.waiting.progress["admitted"]
    assert (admitted[4] <= admitted[3]) == overtakes
    assert engine.cpu_hit_tokens[4] == 24


def test_past_the_cliff_the_tiers_own_policy_pays():
    timing = Timing("batched", costs={"per_token": 4e-3, "step": 0.05}, max_num_batched_tokens=256)
    trace = generate(Workload("coding-agents", length_scale=0.02, block_size=16), 0, timing=timing)
    load = Load(users=70, seconds=5000, warm_up_seconds=1500)

    def turns(agent, policy=None):
        engine = run(agent, trace, 16_384, CpuTier(3 * 16_384, policy), timing, load=load)
        return service_of(engine, load, Slo()).columns["turns"]

    assert turns("auto") > 1.1 * turns("auto", Arm("lru"))
    assert turns("lru", Arm("return_time")) > 1.2 * turns("lru")


def test_return_time_keeps_the_whole_window_that_a_tier_wants_of_chunked_attention():
    layout = plan_layout([*[Group("chunked", 16, 128)] * 3, Group("full", 16)])
    trace = generate(Workload("coding-agents", length_scale=0.02, block_size=16), 0)
    engine = run("return_time", trace, 4096, CpuTier(6144), layout=layout)
    cached = engine.hit_tokens.sum() + engine.cpu_hit_tokens.sum()
    assert cached > 0.93 * trace.prompt_tokens.sum()  # LRU has 0.82.


def drifting_prompts():
    """A pool of five blocks gets no hit, so only a tier can tell the policies apart."""
    prompts = [f"{n // 40}-{n % 4}-" for n in range(1200)]
    return trace_of(*([name + str(block) for block in range(4)] for name in prompts))


@pytest.mark.parametrize(("policy", "leaves"), [(None, True), (Arm("lfu"), False)])
def test_auto_leaves_an_arm_that_loses_in_a_tier_which_it_governs(policy, leaves):
    spec = spec_of(4 * 5, SERIAL, tier=CpuTier(4 * 20, policy), guard_seconds=0)
    assert evaluate(Auto(["lfu", "lru"]), SimEngine(), drifting_prompts(), spec) == leaves


@pytest.mark.parametrize("arm", ["lru", "s3fifo", "return_time"])
def test_a_shadow_has_the_hits_of_both_tiers_on_the_cliff(arm, monkeypatch):
    monkeypatch.setattr(monitor, "half_lives", lambda *_: 0.0)
    timing = Timing("batched", costs={"per_token": 4e-3, "step": 0.05}, max_num_batched_tokens=256)
    trace = generate(Workload("coding-agents", length_scale=0.02, block_size=16), 0, timing=timing)
    load, tier, seen = Load(users=55, seconds=3000), CpuTier(3 * 16_384), []
    spec = spec_of(16_384, timing, load=load, tier=tier, guard_seconds=0)
    evaluate(Auto([arm]), engine := SimEngine(), trace, spec, lambda *told: seen.append(told[2]))
    evidence = seen[-1].evidence("traffic")
    real = (engine.hit_tokens + engine.cpu_hit_tokens).sum() / evidence.prompt_tokens
    assert evidence.hits[0] / evidence.prompt_tokens == pytest.approx(real, abs=0.03)
    assert engine.cpu_hit_tokens.sum() > 0.2 * evidence.prompt_tokens


def test_the_predictors_model_of_lru_knows_that_a_tier_renews_a_prompt_at_its_end():
    """Were it to overrate LRU, `return_time` would lose its trust and stay with LRU for good."""
    trace = trace_of("abcd", "klmn", "wxyz", "abcd", gap=1)
    trace.output_tokens[0] = 2
    trace.arrival[2:] += 20
    engine = run("return_time", trace, 4 * 10, CpuTier(4 * 8), Timing("paced", 0.1, 2.0))
    (predictor,) = engine.replicas[0].tier.pool.listeners
    assert engine.hit_tokens[3] + engine.cpu_hit_tokens[3] == 16 and predictor.lru.lead() == 0


def test_the_guard_counts_what_is_lost_in_the_tier():
    trace = drifting_prompts()
    lost = run("lfu", trace, 4 * 5, CpuTier(4 * 20))
    guarded = run("auto", trace, 4 * 5, CpuTier(4 * 20), arms=["lfu"], guard_seconds=20)
    assert not lost.hit_tokens.any()
    assert guarded.cpu_hit_tokens.sum() > 1.1 * lost.cpu_hit_tokens.sum()


def test_the_environment_has_the_tier_and_can_be_restored():
    env = PolicySwitchEnv(tangled_trace(1), ["lru", "arc"], 48 * 16, tier=CpuTier(200 * 16))
    env.reset(seed=0)
    env.step(1)
    state, runs = env.save_state(), []
    for _ in range(2):
        env.restore_state(state)
        runs.append([env.step(step % 2)[4]["cpu_hit_tokens"] for step in range(8)])
    assert runs[0] == runs[1] and runs[0][-1] > runs[0][0]


def test_compare_reports_the_tiers_hits_and_counts_them_as_saved_prefill(tmp_path, capsys):
    words = ["compare", "workload=small", "agents=[lru]", "arms=[lru]", "seeds=[0]", "report=false"]
    words, rows = [*words, "cache.tokens=2048"], []
    for name, more in {"none": [], "tier": ["cache.cpu_tokens=1000000"]}.items():
        assert main([*words, *more, f"out={tmp_path / name}"]) == 0
        rows.append(read_csv(tmp_path / name / "results.csv")[0])
    assert "cpu_hit_tokens" not in rows[0] and int(rows[1]["cpu_hit_tokens"]) > 0
    assert float(rows[1]["prefill_seconds"]) < float(rows[0]["prefill_seconds"])
    assert capsys.readouterr().out.count("in the CPU tier") == 2  # A column, and a note.


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("cache.cpu_tokens=64", "CPU tier of 64 tokens is smaller than a request"),
        ("cache.cpu_tokens=-1", "cache.cpu_tokens must be"),
        ("cache.cpu_gib=1", "need model=PATH"),
        ("cache.cpu_gib=1 cache.cpu_tokens=5", "not both"),
        ("cache.cpu_policy=lru", "needs a tier"),
        ("cache.cpu_tokens=999999 cache.cpu_policy=auto", "cache.cpu_policy"),
        ("cache.cpu_tokens=999999 agents=[belady]", "no CPU tier"),
    ],
)
def test_a_tier_that_cannot_be_is_refused_with_the_cause(words, cause, tmp_path, capsys):
    common = ["compare", "workload=small", "seeds=[0]", "workers=1", f"out={tmp_path / 'run'}"]
    assert main([*common, *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_the_environment_refuses_a_tier_that_it_cannot_model():
    for name, cause in {"states alone": "no full attention", "a larger window": "smaller"}.items():
        with pytest.raises(WakmanError, match=cause):
            PolicySwitchEnv(layout=PLANNED[name], tier=CpuTier(10**6))
    with pytest.raises(WakmanError, match="tier must be a CpuTier"):
        PolicySwitchEnv(tier=10**6)
