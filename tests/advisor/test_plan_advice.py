"""The advice of `wakman plan` against its figures: on set figures, and on random traffic."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import spec_of

from wakman.advisor.plan.capacity import Capacities, Doubt, Setup, Sizing, Trial
from wakman.advisor.plan.planner import Planner
from wakman.advisor.plan.terms import Terms
from wakman.advisor.plan.text import PlanText
from wakman.advisor.plan.trials import PlanTask, Search
from wakman.advisor.terms import NAMES, WAYS
from wakman.traffic import Trace, Turns
from wakman.traffic.costs import Costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing

TODAY = Setup("stock", 1000, 0, "cache_aware")
TIER = TODAY._replace(cpu_tokens=2**22)
TERMS = Terms(5.0, 90, 300.0, 1.0, False, 2**16, 2**16)


def sizing(load, replicas=4, slowest=9.0):
    trial = Trial(TODAY, 1, load, True, 4.0, slowest, 10.0, 9.0, 0.5, 0, 100)
    most, fewest = (trial, trial._replace(replicas=replicas)) if load else (None, None)
    return Sizing(most, False, fewest, (trial,))


def text_of(stock, eviction, admission, tier=None, ours_with_tier=None, **more):
    """Each figure is a capacity, or the arguments of `sizing`."""
    ways = [sizing(*x) if isinstance(x, tuple) else sizing(x) for x in (stock, eviction, admission)]
    sizings = {TODAY._replace(way=way): each for way, each in zip(WAYS, ways, strict=True)}
    now, tier = ways[0].load, ways[0].load if tier is None else tier
    for way in WAYS:
        sizings[TODAY._replace(way=way, cache_tokens=2000)] = ways[0]
        for size, load in ((2**21, (now + tier) / 2), (2**22, tier), (2**23, 1.02 * tier)):
            load = load if way == "stock" else ours_with_tier or load
            sizings[TODAY._replace(way=way, cpu_tokens=size)] = sizing(
                load, ways[0].fewest.replicas if now else 4
            )
    today = sizing(1).most._replace(meets_slo=now >= 1)
    return PlanText(Capacities(today, TODAY, False, sizings, **more), TERMS, model="org/model")


@pytest.mark.parametrize(
    ("figures", "opening", "flags"),
    [
        (
            (1, 1.02, 1, 2),
            "More memory is the answer, and wakman is not. With a CPU tier of 256",
            "",
        ),
        ((1, 1, 1, 2, 3), "More memory is the answer, and wakman helps only with it", ""),
        ((1, 1, 1, 1, 3), "More memory is the answer, and wakman helps only with it", ""),
        ((1, 1, 1.04, 1), "Neither wakman nor more memory", ""),
        ((1, 1.3, 1.35, 1), "Run wakman: on the same GPUs it carries 1.3 times", "--scheduler-cls"),
        ((1, 1, 2, 1.5), "Run wakman with admission", "WAKMAN_ARMS=serving"),
        ((1, 1.3, 1.3, 3), "More memory does more than wakman", "--scheduler-cls"),
        ((0, 0, 0, 1), "More memory is the answer", ""),
        (((1, 10), (1, 10), (1.2, 11)), "Keep stock vLLM", ""),
        (((1, 10), (1, 10), (1.2, 10)), "Keep stock vLLM", ""),
        (((1, 10), (1.1, 9), (1.3, 11)), "Run wakman: on the same GPUs", "--scheduler-cls"),
        (((1, 4), (1, 4), (1, 3)), "Neither wakman nor more memory", ""),
        (
            ((1, 5), (1, 5), (1, 3)),
            "Run wakman with admission: on the same GPUs it needs 3",
            "=serv",
        ),
    ],
)
def test_the_answer_follows_the_figures(figures, opening, flags):
    plan = text_of(*figures)
    assert plan.text().startswith(opening[:60]) and plan.paragraphs()[0].startswith(opening)
    line = plan.lines()[0][1]
    assert flags in line and ("wakman" in line) == bool(flags)
    has_tier = len(figures) > 3 and max(figures[3:]) > figures[0]
    assert ("--kv-offloading-size" in plan.text()) == has_tier


def test_a_gain_that_takes_more_replicas_is_shown_and_not_advised():
    verdict = text_of((1, 10), (1, 10), (1.2, 11)).paragraphs()[0]
    assert "carries 120% of today's load, to stock's 100%" in verdict
    assert "needs 11 replicas, to stock's 10" in verdict


@pytest.mark.parametrize(("slowest", "is_named"), [(10, False), (13, False), (40, True)])
def test_a_price_is_named_only_where_the_slowest_turns_wait_longer(slowest, is_named):
    verdict = text_of((1, 4, 13), 1, (2, 4, slowest)).paragraphs()[0]
    assert verdict.startswith("Run wakman with admission")
    assert ("wait 40 s or more, against 13 s" in verdict) == ("pay" in verdict) == is_named


@pytest.mark.parametrize(("ours", "doubted", "way"), [(1.3, 1.2, "eviction"), (1.3, 1, "stock")])
def test_a_gain_is_advised_only_if_it_holds_both_ways(ours, doubted, way):
    other = {TODAY: sizing(1), TODAY._replace(way="eviction"): sizing(doubted)}
    plan = text_of(1, ours, 1, doubts={Doubt(name="replies"): other})
    assert plan.found.way == way and ("wakman" in plan.lines()[0][1]) == (way != "stock")
    assert ("Give replies=intact or" in plan.paragraphs()[0]) == (way == "stock")


def test_no_gain_is_denied_that_the_other_way_would_show():
    other = {TODAY: sizing(1), TODAY._replace(way="eviction"): sizing(1.4)}
    verdict = text_of(1, 1, 1, doubts={Doubt(name="replies"): other}).paragraphs()[0]
    assert "Whether wakman pays is open" in verdict and "Neither" not in verdict


def test_a_tier_is_not_advised_on_a_speed_of_loads_that_was_made_up():
    plan = text_of(1, 1, 1, 2, doubts={Doubt(name="loads"): {TODAY: sizing(1), TIER: sizing(1)}})
    assert "Whether a CPU tier of 256 GiB pays is open" in plan.paragraphs()[0]
    assert [line for _, line in plan.lines()] == ["vllm serve org/model"]


@pytest.mark.parametrize(("trusts_costs", "way"), [(True, "eviction"), (False, "stock")])
def test_estimated_costs_may_overturn_the_advice(trusts_costs, way):
    doubts = {Doubt(1.5): {TODAY: sizing(0.6), TODAY._replace(way="eviction"): sizing(0.6)}}
    assert text_of(1, 1.3, 1, doubts=doubts, trusts_costs=trusts_costs).found.way == way


def test_todays_state_is_left_open_where_it_depends_on_a_router_that_was_not_given():
    plan = text_of(1, 1, 1, routers={"cache_aware": sizing(1, 4), "round_robin": sizing(1, 9)})
    found = replace(plan.found, today=plan.found.today._replace(replicas=5))
    unknown = replace(plan, found=found, knows_router=False).paragraphs()[2]
    assert "it does behind cache_aware, and not behind round_robin" in unknown
    assert "cliff" not in unknown and "cliff" in replace(plan, found=found).paragraphs()[2]


def test_the_line_to_paste_has_a_policy_that_spreads_the_load_in_vllm_router():
    counts = {"cache_aware": 4, "cache_aware_fixed_ties": 9, "sticky": 5, "round_robin": 6}
    plan = text_of(0.2, 0.2, 0.2, routers={name: sizing(0.2, n) for name, n in counts.items()})
    purpose, line = plan.lines()[-1]
    assert "stock needs 5" in purpose and "--policy consistent_hash" in line


def test_a_trace_that_shows_no_more_than_todays_load_is_said_to_be_too_short():
    plan = text_of(1, 1, 1)
    plan.found.sizings[TODAY] = plan.found.stock._replace(is_open=True)
    assert "too short to tell" in plan.paragraphs()[0] and "cliff" not in plan.paragraphs()[2]


def test_change_nothing_comes_with_stocks_line_though_a_way_needs_fewer_replicas():
    plan = text_of((3, 8), (3, 8), (3, 5))
    plan.found.sizings[TODAY] = plan.found.stock._replace(is_open=True)
    verdict = plan.paragraphs()[0]
    assert verdict.startswith("Change nothing") and "fleet.replicas=5" in verdict
    assert plan.found.way == "stock" and plan.lines()[0][1] == "vllm serve org/model"


def random_task(seed):
    """Return chats of random sizes, with an opening in common or none, and a pool for a few."""
    rng, rows = np.random.default_rng(seed), []
    opening, first, pause = rng.choice([0, 2]), rng.integers(8, 16), rng.uniform(3, 20)
    for chat in range(80):
        for turn in range(rng.integers(2, 7)):
            own = 1000 * (chat + 1) + np.arange(first + 2 * turn)
            rows.append((np.r_[:opening, own], len(rows) - 1 if turn else -1))
    chains, previous = zip(*rows, strict=True)
    count, prompts = len(rows), np.array([64 * len(chain) for chain in chains])
    turns = Turns(np.array(previous), rng.exponential(pause, count), np.full(count, -1))
    outputs, hashes = rng.integers(2, 12, count), np.concatenate(chains)
    trace = Trace(np.zeros(count), prompts, outputs, hashes, 64, turns=turns)
    timing = Timing(
        "batched", costs=Costs(rng.uniform(0.05, 0.2), 0, rng.uniform(5e-4, 2e-3), 0, 0)
    )
    load = Load(users=int(rng.integers(16, 40)), seconds=450, warm_up_seconds=150)
    pool = int(rng.uniform(2, 5) * prompts.max())
    return PlanTask(trace, spec_of(1, timing, load=load), 90), TODAY._replace(cache_tokens=pool)


@pytest.mark.parametrize("seed", range(12))
def test_more_replicas_never_serve_clearly_fewer_turns(seed):
    task, today = random_task(seed)
    for router in ("cache_aware", "sticky_least_loaded"):
        trials = [
            task.run(today._replace(router=router), n, task.level) for n in (1, 2, 4, 8, 16, 40)
        ]
        turns = np.array([trial.turns_a_minute for trial in trials])
        assert np.all(turns >= 0.93 * np.maximum.accumulate(turns))
        assert trials[-1].meets_slo and trials[-1].hit_rate > trials[0].hit_rate


@pytest.mark.parametrize("seed", range(3))
def test_the_advice_never_contradicts_the_table(seed):
    task, today = random_task(seed)
    found = Planner(task).plan(today, [], knows_router=False)
    plan = PlanText(found, Terms(5.0, 90, 300.0, task.level, True))
    verdict, table = plan.paragraphs()[0], plan.tables()[0]
    users, replicas = {}, {}
    for name, carries, needs, *_ in table.rows:
        users[name] = float(carries.split()[0])
        replicas[name] = int(needs) if needs.isdigit() else math.inf
    stock, advised = NAMES["stock"], NAMES[found.way]
    assert users[advised] >= users[stock] and replicas[advised] <= replicas[stock] < math.inf
    assert (f"un {advised}:" in verdict) == ("wakman" in plan.lines()[0][1]) == (advised != stock)
    better = [
        name
        for name in users
        if users[name] >= 1.08 * users[stock] and replicas[name] < replicas[stock]
    ]
    assert advised != stock or not better
    assert advised == stock or users[advised] > users[stock] or replicas[advised] < replicas[stock]
    print("RATIO", replicas[stock], users[stock], task.level)
    assert 0.4 <= replicas[stock] * users[stock] / task.level <= 2.5


def test_behind_the_default_router_agents_need_about_the_replicas_that_capacity_suggests():
    """Their pools fill while their engines idle, so a router that favours the first fails this."""
    count, rng = 60 * 10, np.random.default_rng(0)
    turn = np.arange(count) % 10
    chains = [1000 * (index // 10) + np.arange(60 + turn[index]) for index in range(count)]
    previous = np.where(turn, np.arange(count) - 1, -1)
    turns = Turns(previous, rng.exponential(60, count), np.full(count, -1))
    columns = np.zeros(count), 64 * (60 + turn), np.full(count, 2), np.concatenate(chains)
    timing = Timing("batched", costs=Costs(0.01, 0, 2e-4, 0, 0))
    load = Load(users=24, seconds=3000, warm_up_seconds=600)
    task = PlanTask(
        Trace(*columns, 64, turns=turns), spec_of(1, timing, load=load, slo=Slo(0.5)), 50
    )
    today = TODAY._replace(cache_tokens=4 * 64 * 70, router=Fleet().router)
    stock = Search(task, today, 1, 24).sizing(4)
    fixed = Search(task, today._replace(router="cache_aware_fixed_ties"), 1, 24).replicas_alone(6)
    print("RATIO", stock.load, stock.replicas, fixed.replicas)
    assert 0.75 <= stock.replicas * stock.load / 24 <= 1.35 and fixed.replicas > 2 * stock.replicas
