"""Admission in the simulator: the gate's rules, the policies, `auto`, the guards and timeouts."""

from dataclasses import replace

import numpy as np
import pytest
from hold_all import HoldAll
from small_collapse import AGENTS, POOL_TOKENS, SLOW, USERS
from stepping import SECOND_A_STEP, SMALL, served, strangers, times
from support import (
    ADMITTING,
    HYBRIDS,
    ROOT,
    invocation_of,
    spec_of,
    tangled_trace,
    trace_of,
    with_random_turns,
)

from wakman import WakmanError, api
from wakman.admission import AdmissionPolicy, CompiledAdmissionPolicy, register_admission
from wakman.cache.layout import FULL, Group, plan_layout
from wakman.control.settings import parse_settings
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Costs, Load, PolicySwitchEnv, Timing
from wakman.experiments.service import patience_of, service_of
from wakman.policies.registry import parse_arm
from wakman.selection import Auto, load_selector, save_selector
from wakman.selection.registry import make_arms
from wakman.traffic import generate
from wakman.traffic.load import Slo
from wakman.traffic.turns import turns_of

TIGHT = Timing(
    "batched", costs=Costs(0.01, 0, 4e-4, 0, 0), max_num_seqs=6, max_num_batched_tokens=70
)
ONE_SEAT = replace(SECOND_A_STEP, max_num_seqs=1)


@register_admission("guesses")
class Guesses(AdmissionPolicy):
    def pick(self, waiting, server):
        return waiting["hit_tokens"].argmax()


@register_admission("overreaches")
class Overreaches(CompiledAdmissionPolicy):
    def pick(self, waiting, server):
        return len(waiting)


@pytest.fixture
def seen():
    HoldAll.seen.clear()
    return HoldAll.seen


def unlinked(trace):
    """No request waits for another's reply."""
    return replace(trace, turns=turns_of(np.full(len(trace), -1), np.zeros(len(trace))))


def crowded(seed):
    return with_random_turns(tangled_trace(seed, 200, gap=0.1), seed)


# The rules above any policy.


def test_a_held_request_starts_at_max_hold_or_as_soon_as_the_engine_is_idle():
    trace = strangers([0, 1, 2, 30, 31], [8] * 5, [20, 2, 2, 3, 2])
    assert times(served("lru+hold_all", trace, max_hold=7), "admitted") == [0, 8, 9, 30, 33]


@pytest.mark.parametrize("arm", [*ADMITTING, "lru+hold_all"])
@pytest.mark.parametrize("seed", range(3))
def test_nothing_passes_an_overdue_request_and_none_is_lost(arm, seed):
    layout, max_hold = [FULL, *HYBRIDS][seed], [0.3, 1.0, 2.0][seed]
    engine = served(arm, crowded(seed), TIGHT, 640, layout=layout, max_hold=max_hold)
    progress = engine.waiting.progress[engine.waiting.fits]
    sent, admitted = progress["sent"], progress["admitted"]
    assert np.isfinite(progress["finished"]).all()
    passes = (sent[:, None] < sent) & (admitted[:, None] > admitted)  # A column passes a row.
    longest_step = TIGHT.costs.floor(70)  # A request reaches the gate between two steps.
    assert np.all((admitted - sent[:, None])[passes] < max_hold + longest_step)
    assert passes.any() == (arm not in ("lru+fcfs", "lru+hold_all", "lru+drip"))


def test_only_the_least_urgent_priority_in_the_engine_is_held():
    trace = replace(strangers([0, 1, 2, 6], [8] * 4, [20, 2, 2, 2]), priorities=[5, 5, -3, 9])
    assert times(served("lru+hold_all", trace, max_hold=99), "admitted") == [0, 6, 2, 20]


def test_fcfs_and_a_max_hold_of_0_are_stock():
    stock = times(served("lru", crowded(0), TIGHT, 640), "finished")
    assert times(served("lru+fcfs", crowded(0), TIGHT, 640), "finished") == stock
    assert times(served("lru+hold_all", crowded(0), TIGHT, 640, max_hold=0), "finished") == stock


def test_a_switch_of_admission_acts_at_once_and_leaves_eviction_running():
    engine = SimEngine()
    engine.reset(strangers([0, 1], [8, 8], [20, 2]), spec_of(4096, SECOND_A_STEP, max_hold=300))
    engine.switch(parse_arm("lhd+hold_all"))
    policy = engine.pool.policy
    engine.advance(5)
    engine.switch(parse_arm("lhd"))
    engine.finish()
    assert times(engine, "admitted") == [0, 5] and engine.pool.policy is policy


# What a policy is told.


def test_conversations_are_inferred_and_a_shared_prefix_counts_once(seen):
    system = "s" * 20
    prompts = [system + user * (10 + 2 * turn) for turn in range(40) for user in "abc"]
    served("lru+watcher", trace_of(system + "z" * 20, *prompts, gap=3.0), tokens=8192)
    assert [waiting["turn"][0] for waiting, _ in seen[-3:]] == [39] * 3
    waiting, server = seen[-1]
    assert waiting["cached_tokens"][0] == 4 * (20 + 86) and waiting["blocks"][0] == 89
    assert server.returning == pytest.approx(2, abs=0.1)
    assert server.returning_blocks == pytest.approx(20 + 2 * 89, rel=0.05)


@pytest.mark.parametrize(
    ("sessions", "turns"), [(None, [0, 1, 0, 1]), ([0, 1, 0, -1], [0, 0, 1, 2])]
)
def test_a_session_id_joins_a_rewritten_turn_and_parts_two_sessions(seen, sessions, turns):
    trace = trace_of("abcd", "abcde", "wxyz", "wxyzq", gap=3.0)
    served("lru+watcher", replace(trace, sessions=sessions))
    assert [waiting["turn"][0] for waiting, _ in seen] == turns


@pytest.mark.parametrize("step_tokens", [64, 128])
def test_what_windows_take_for_a_step_is_not_there_to_keep(seen, step_tokens):
    layout = plan_layout([Group("window", 4, 8), Group("full", 16)])
    timing = replace(ONE_SEAT, max_num_batched_tokens=step_tokens)
    served("lru+watcher", strangers([0], [40], [1]), timing, 1024, layout=layout)
    assert seen[0][1].capacity == 128 - step_tokens // 4


def test_no_room_is_kept_for_requests_that_never_return(seen):
    served("lru+watcher", strangers(np.arange(400) * 2.0, [40] * 400, [1] * 400), tokens=10**5)
    assert seen[5][1].returning > 5 * 0.25 and seen[-1][1].returning < 399 * 0.01


def test_the_estimate_of_a_hit_follows_evictions(seen):
    trace = trace_of("a" * 32, "b", "a" * 33, gap=2.0).with_outputs(np.array([1, 140, 1]))
    served("lru+hold_all", trace, tokens=48 * 4, max_hold=300)
    estimates = [waiting["cached_tokens"][0] for waiting, _ in seen if len(waiting["due"])][2:]
    assert estimates[0] == 128 and estimates == sorted(estimates, reverse=True)
    assert 128 - 4 * 21 - 12 <= estimates[-1] <= 128 - 4 * 20


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", [1, 2, 3]), ("least_work", [3, 2, 1]), ("cached_first(usage=0)", [2, 1, 3])],
)
def test_the_order_of_each_policy(policy, order):
    trace = trace_of("abcdef", "uvwxyz", "abcdefgh", "q", gap=0.1, output_tokens=3)
    trace = unlinked(trace)
    engine = served(f"lru+{policy}", trace, ONE_SEAT, max_hold=300)
    assert np.argsort(times(engine, "admitted"))[1:].tolist() == order


def test_cached_first_takes_the_longest_hit_in_its_window_once_the_pool_is_busy():
    trace = trace_of("abcdef", "z", "uv", "abq", "abcdefgh", gap=0.1)
    trace = unlinked(trace).with_outputs(np.array([30, 3, 1, 1, 1]))
    timing = replace(SECOND_A_STEP, max_num_seqs=2)
    for window, order in ((32, [4, 3, 1, 2]), (3, [3, 4, 1, 2])):
        engine = served(f"lru+cached_first(usage=0,window={window})", trace, timing, max_hold=300)
        assert np.argsort(times(engine, "admitted"))[1:].tolist() == order


# The collapse, at a fiftieth of its size.


def overloaded(agent, load=USERS, speed=1.0, **more):
    timing = Timing(
        "batched", costs=SLOW.scaled(1 / speed), max_num_seqs=64, max_num_batched_tokens=160
    )
    engine = served(
        agent, generate(AGENTS, 0, timing=timing), timing, POOL_TOKENS, load=load, **more
    )
    counted, columns = service_of(engine, load, Slo())
    return columns | patience_of(engine, counted)


@pytest.mark.parametrize(
    "agent", ["auto", "lru+reserve", "lru+cap", "lru+aimd", "lru+thunder_agent"]
)
def test_holding_cures_the_collapse_and_starves_no_user(agent):
    stock, ours = overloaded("lru"), overloaded(agent)
    assert ours["turns"] > 1.8 * stock["turns"] and ours["fewest_turns"] >= stock["fewest_turns"]
    assert ours["ttft_max"] < 3 * stock["ttft_max"]


@pytest.mark.parametrize(
    ("users", "speed", "arm"),
    [
        (3, 1, "return_time"),
        (24, 1, "return_time+reserve(seconds=150)"),
        (24, 2, "return_time+reserve(seconds=70)"),
        (40, 16, "return_time+reserve(seconds=10)"),
        (80, 100, "return_time+least_work"),
    ],
)
def test_auto_reserves_further_ahead_the_more_a_miss_costs(users, speed, arm):
    chosen = []
    load = replace(USERS, users=users, seconds=1500)
    overloaded("auto", load, speed, on_choice=lambda now, arm, monitor: chosen.append(arm.name))
    assert set(chosen[-10:]) == {arm}


def test_clients_that_give_up_gain_too():
    load = replace(USERS, timeout=60)
    stock, ours = overloaded("lru", load), overloaded("auto", load, max_hold=165)
    assert ours["turns"] > 1.5 * stock["turns"] and min(ours["timeouts"], stock["timeouts"]) > 50


# The guards.


def steady(count=1500):
    return strangers(np.arange(count) * 2.0, [8] * count, [5] * count)


def test_the_guard_lets_go_while_holds_are_needless_and_changes_admission_alone():
    chosen = []
    engine = served(
        Auto(["arc+hold_all"]),
        steady(),
        tokens=2048,
        max_hold=300,
        on_choice=lambda *seen: chosen.append(seen[:2]),
    )
    released = [now for now, arm in chosen if arm.name == "arc"]
    assert {arm.name for _, arm in chosen} == {"arc", "arc+hold_all"} and released[0] <= 150
    waits = engine.waiting.progress["admitted"] - engine.waiting.progress["sent"]
    assert waits[100:300].max() < 1 and waits.max() > 20
    unguarded = served(Auto(["arc+hold_all"]), steady(), tokens=2048, max_hold=300, guard_seconds=0)
    assert unguarded.stats().overdue > 500


def test_a_trip_of_the_eviction_guard_leaves_admission_alone():
    from newest_first import BAD, PAIRS, POOL

    chosen, quick = set(), Timing("batched", costs=Costs(1e-3, 0, 0, 0, 0))
    agent = Auto([f"{BAD}+least_work"])
    served(agent, PAIRS, quick, POOL, on_choice=lambda now, arm, monitor: chosen.add(arm.name))
    assert chosen == {f"{BAD}+least_work", "lru+least_work"}


# Timeouts.


def test_a_client_sends_again_and_then_goes_on_to_its_next_turn():
    trace = strangers([0, 1, 2], [8] * 3, [30, 2, 2], previous=[-1, -1, 1], pause=[0, 0, 4])
    load = Load(timeout=6, retries=2)
    engine = served("lru", trace, ONE_SEAT, load=load)
    assert times(engine, "timeouts") == [0, 3, 1] and times(engine, "finished") == [30, 19, 32]
    counted, columns = service_of(engine, load, Slo())
    assert (columns["turns"], columns["rejected"], columns["ttft_max"]) == (2, 0, 18)
    assert patience_of(engine, counted) == {"timeouts": 4, "failed_turns": 1}


def test_a_prefill_that_is_hung_up_on_is_not_done_twice_nor_counted_as_a_hit():
    timing = replace(SECOND_A_STEP, max_num_seqs=1, max_num_batched_tokens=8)
    engine = served("lru", strangers([0], [41], [1]), timing, load=Load(timeout=3.5))
    assert (times(engine, "first_token"), engine.hit_tokens.tolist()) == ([6], [0])
    assert times(engine, "scheduled_tokens") == [41]


def test_users_whose_turns_fail_never_run_out_of_conversations():
    slow = Timing("batched", costs={"step": 0.3, "per_token": 0.05}, max_num_seqs=4)
    load = Load(users=64, seconds=900, timeout=5)
    pairs = [place - 1 if place % 2 else -1 for place in range(40)]
    engine = served("lru", strangers([0] * 40, [40] * 40, [30] * 40, pairs), slow, load=load)
    assert patience_of(engine, service_of(engine, load, Slo()).counted)["failed_turns"] > 1000


def test_a_retry_keeps_the_wait_of_its_first_attempt():
    trace = strangers([0, 1], [8, 9], [40, 2])
    engine = served("lru+hold_all", trace, load=Load(timeout=6), max_hold=15)
    assert times(engine, "admitted") == [0, 16] and times(engine, "timeouts") == [0, 2]


# Names, settings and files.


@pytest.mark.parametrize(
    "spec",
    [
        "lirs(hir_share=0.2)+cap(limit=3,seconds=9.5)",
        " lirs (hir_share = 0.2) + cap(seconds=9.5, limit=3)",
        {"policy": "lirs+cap(limit=3,seconds=9.5)", "hir_share": 0.2},
    ],
)
def test_an_arm_is_read_as_its_name_writes_it(spec):
    assert parse_arm(spec).name == "lirs(hir_share=0.2)+cap(limit=3,seconds=9.5)"


def test_an_arm_needs_no_quotes_on_the_command_line():
    words = ["agents=[lru+cap(limit=3,seconds=9),auto]", "arms=[lirs(hir_share=0.2),lru+reserve]"]
    settings = invocation_of("compare", words).settings
    assert settings.agents == ["lru+cap(limit=3,seconds=9)", "auto"]
    assert settings.arms == ["lirs(hir_share=0.2)", "lru+reserve"]


def test_parameters_reach_an_admission_policy_from_every_place():
    arms = make_arms(["lru+cap", "arc+cap(limit=2)"], {"cap": {"limit": 5}}, [])
    assert [arm.name for arm in arms] == ["lru+cap(limit=5)", "arc+cap(limit=2)"]
    settings = parse_settings({"arms": "lru, arc+cap(limit=2,seconds=3)", "max_hold": "45"})
    assert (settings.arms, settings.max_hold) == (["lru", "arc+cap(limit=2,seconds=3)"], 45)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"agents": ["lru+reserv"]}, "unknown admission policy 'reserv'; choose from: fcfs"),
        ({"agents": ["lru+"]}, "write EVICTION or EVICTION\\+ADMISSION"),
        ({"agents": ["lru+cap+aimd"]}, "cannot read the arm"),
        ({"agents": ["reserve"]}, "is an admission policy.*return_time\\+reserve"),
        ({"agents": ["lru+cap(3)"]}, "KEY=VALUE"),
        ({"agents": ["lru+cap(size=3)"]}, "its parameters: limit, seconds"),
        ({"agents": ["lru+reserve(seconds=-1)"]}, "seconds must be 0 or more"),
        ({"agents": ["lru+reserve"], "timing": "paced"}, "needs timing=batched"),
        ({"arms": "serving", "timing": "paced"}, "needs timing=batched"),
        ({"agents": ["lru+cached_first(usage=abc)"]}, "usage must be a number"),
        ({"agents": ["lru+aimd(low=0.9,high=0.1)"]}, "low must be at most high"),
        ({"arms": "serving", "parameters": {"reserve": {"seconds": 5}}}, "gives its own seconds"),
        ({"agents": ["lru+says(answer=false)"]}, "Says.pick must return an index"),
        ({"max_hold": "long"}, "max_hold must be auto or a number of seconds"),
        ({"agents": ["lru+reserve(share=2)"]}, "share must be between 0 and 1"),
        ({"max_hold": -1}, "max_hold must be 0 or more"),
        ({"load": {"timeout": 0}}, "load.timeout must be above 0"),
        ({"load": {"retries": 5}}, "load.retries needs load.timeout"),
        ({"agents": ["lru+says(answer=None)"]}, "Says.pick must return an index below 1"),
        ({"agents": ["lru+says(answer=-2)"]}, "Says.pick must return an index"),
        ({"agents": ["lru+overreaches"]}, "must pick an index into `waiting`"),
    ],
)
def test_a_mistake_is_named(settings, words, tmp_path):
    with pytest.raises(WakmanError, match=words):
        api.compare(out=tmp_path, **SMALL | {"timing": "batched"} | settings)


def test_a_policy_that_guesses_at_a_field_is_told_the_fields(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)hit_tokens.*cached_tokens.*busy_blocks, running"):
        api.compare(out=tmp_path, **SMALL | {"timing": "batched", "agents": ["lru+guesses"]})


def test_an_engine_without_a_gate_refuses_to_reorder():
    engine = SimEngine()
    engine.reset(crowded(0), spec_of(640, TIGHT))
    with pytest.raises(WakmanError, match="needs a gate"):
        engine.switch(parse_arm("lru+least_work"))


def test_a_selector_file_keeps_its_admission_policies_under_a_new_version(tmp_path):
    from safetensors import safe_open

    plain, paired = (load_selector(ROOT / f"tests/samples/selector-v{n}.safetensors") for n in "12")
    assert paired.arms[1].name == "s3fifo(small_share=0.2)+cap(limit=3)"
    for selector, version in ((plain, "1"), (paired, "2")):
        save_selector(selector, tmp_path / version)
        assert load_selector(tmp_path / version).arms == selector.arms
        with safe_open(tmp_path / version, "numpy") as file:
            assert file.metadata()["format_version"] == version


def test_an_action_of_the_environment_switches_admission():
    trace = strangers([0, 1], [8, 8], [90, 2])
    env = PolicySwitchEnv(trace, ["lru", "lru+hold_all"], 4096, SECOND_A_STEP, max_hold=99)
    env.reset()
    assert [env.step(action)[4]["turns"] for action in (1, 0)] == [0, 1]
    assert times(env.engine, "admitted") == [0, 30]
