"""`wakman plan`: its searches, its answers, its page, and the same loads on a real vLLM."""

import json
import shlex

import numpy as np
import pytest
from support import read_csv

from wakman import api
from wakman.agents.trials import PlanTask, _last_true
from wakman.report.plan_text import PlanText
from wakman.runs.capacity import Capacities, Setup, Sizing, Trial
from wakman.scripts.main import main
from wakman.traffic.costs import Costs, costs_json
from wakman.traffic.load import Load, Slo, clock_tick, scaled_times

COSTS = Costs(0.25, 0, 2e-3, 0, 0)


def write_chats(path, conversations=240, tick=0.001):
    """Chats of five turns, whose prompts grow from 640 tokens. A pool of 4,096 holds about five."""
    rng, rows = np.random.default_rng(0), []
    for number, start in enumerate(rng.exponential(20, conversations).cumsum()):
        for turn in range(5):
            ids = [100 * number + block for block in range(10 + turn)]
            seconds = (start + 20 * turn + rng.uniform(0, 8)) // tick * tick
            lengths = {"input_length": 64 * len(ids), "output_length": 4}
            rows.append({"timestamp": round(1000 * seconds), **lengths, "hash_ids": ids})
    rows.sort(key=lambda row: row["timestamp"])
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "costs.json").write_text(costs_json(COSTS, error={"ttft_mean": -0.12, "tpot": None}))
    trace = write_chats(folder / "chats.jsonl")
    return [f"trace={trace}", f"timing.costs={folder / 'costs.json'}", "cache.tokens=4096"]


@pytest.fixture(scope="module")
def planned(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("plan")
    more = ["load.scale=6", "tiers=[8]", "workers=1", "model='<b>org/model</b>'", f"out={out}"]
    assert main(["plan", *words, *more]) == 0
    return api.Run(out)


def ttft_p90(check, out, factor=1.0, *more):
    """Run a plan's own command, at some multiple of its load."""
    words = shlex.split(check)[1:]
    (scale,) = (word for word in words if word.startswith("load.scale="))
    words[words.index(scale)] = f"load.scale={factor * float(scale.partition('=')[2])}"
    assert main([*words, *more, "workers=1", "report=false", f"out={out}"]) == 0
    return float(read_csv(out / "results.csv")[0]["ttft_p90"])


def test_the_command_that_a_plan_gives_repeats_its_trial(planned, tmp_path):
    way = planned.record["recommended"]
    trials = [row for row in planned.table("plan") if row["way"] == way and row["slowdown"] == 1]
    (trial,) = (
        row
        for row in trials
        if (row["cache_tokens"], row["cpu_tokens"], row["replicas"], row["load_scale"])
        == (4096, 0, 1, planned.record["capacity"][way])
    )
    assert ttft_p90(planned.record["check"], tmp_path) == trial["ttft_p90"] <= 5


def test_one_replica_fewer_than_a_plan_names_fails_the_slo(planned):
    today = {"cache_tokens": 4096, "cpu_tokens": 0, "router": "cache_aware", "load_scale": 6}
    for way, needed in planned.record["replicas_needed"].items():
        rows = [
            row for row in planned.table("plan") if (today | {"way": way}).items() <= row.items()
        ]
        meets = {row["replicas"]: row["meets_slo"] for row in rows}
        assert needed > 1 and meets[needed] and not meets[needed - 1]


@pytest.mark.vllm
def test_on_a_real_engine_the_slo_holds_below_the_capacity_and_fails_above(words, tmp_path):
    run = tmp_path / "plan"
    assert main(["plan", *words, "tiers=[]", "workers=1", f"out={run}"]) == 0
    check = f"wakman compare timing=batched {shlex.join(words)} agents=[lru] arms=[lru] load.scale="
    check += str(api.Run(run).record["capacity"]["stock"])
    below, above = (ttft_p90(check, tmp_path / str(x), x, "engine=vllm") for x in (0.9, 1.2))
    assert below <= 5 < above


@pytest.mark.parametrize("width", [375, 1280])
def test_the_page_opens_with_the_answer_and_keeps_a_name_as_text(planned, open_page, width):
    page = open_page(planned.path / "report.html", width)
    assert planned.record["answer"].startswith(page.locator(".answer").inner_text())
    text = page.inner_text("body")
    assert "The model is <b>org/model</b>" in text and not page.locator("b").count()
    assert "their error was up to 12%" in text and "past the cliff" in text
    assert "40 times as fast as a prefill" in text and "--enable-scale-out" in text
    assert page.evaluate(
        "[...document.querySelectorAll('.wide')].every(e => e.scrollWidth <= e.clientWidth)"
    )


def test_the_line_to_paste_starts_the_server_that_was_simulated(planned):
    assert "--max-num-seqs 256 --max-num-batched-tokens 8192" in planned.record["serve"]


def test_a_search_keeps_the_stretch_that_counts_and_lets_every_user_come():
    def load_at(level, **load):
        return PlanTask(None, None, None, Load(**load), 2, Slo(), 90, 300.0).load_at(level, 2)

    assert load_at(4, seconds=800, warm_up_seconds=200) == Load(None, 4, 200, 50)
    assert load_at(400, users=2, seconds=300) == Load(400, 1, 3300, 3000)


def test_users_are_counted_whole(words, tmp_path, capsys):
    more = ["load.users=4", "load.seconds=900", "tiers=[]", "workers=1", f"out={tmp_path}"]
    assert main(["plan", *words, *more]) == 0
    users = api.Run(tmp_path).record["capacity"]["stock"]
    said = " ".join(capsys.readouterr().out.split())
    assert users == int(users) > 4 and f"carries {users} users under stock" in said
    assert f"clear of the cliff, at {4 / users:.0%}" in said and "vllm-router" not in said


def text_of(stock, eviction, admission, tier, ours_with_tier=None, **more):
    today = Setup("stock", 1000, 0, "cache_aware")

    def sizing(load):
        trial = Trial(today, 1, load, True, 4.0, 9.0, 10.0, 9.0, 0.5, 0, 100)
        return Sizing(trial if load else None, False, trial if load else None, (trial,))

    ways = {"stock": sizing(stock), "eviction": sizing(eviction), "admission": sizing(admission)}
    memories = [
        (today._replace(cache_tokens=2000), sizing(stock), sizing(stock)),
        *(
            (today._replace(cpu_tokens=size), sizing(load), sizing(ours_with_tier or load))
            for size, load in ((2**21, (stock + tier) / 2), (2**22, tier), (2**23, 1.02 * tier))
        ),
    ]
    now = sizing(1).most._replace(meets_slo=stock >= 1)
    found = Capacities(now, None, False, ways, memories, [], {}, 0.2)
    return PlanText(found, 5.0, 90, 300.0, "org/model", 2**16, cpu_token_bytes=2**16, **more)


@pytest.mark.parametrize(
    ("loads", "opening", "flags"),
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
    ],
)
def test_the_answer_follows_the_capacities(loads, opening, flags):
    plan = text_of(*loads)
    assert plan.text().startswith(opening[:60]) and plan.answer()[0].startswith(opening)
    line = plan.lines()[0][1]
    assert flags in line and ("wakman" in line) == bool(flags)
    assert ("slowest turns pay" in plan.answer()[0]) == ("admission" in opening)
    assert ("--kv-offloading-size 256" in plan.text()) == (loads[3] > loads[0])


def test_a_router_that_needs_fewer_replicas_is_in_the_answer_and_the_lines():
    plan = text_of(0.2, 0.2, 0.2, 0.2)
    stock, today = plan.found.ways["stock"], plan.found.today.setup
    for router, count in {"cache_aware": 9, "sticky": 5, "round_robin": 6}.items():
        sizing = stock._replace(fewest=stock.most._replace(replicas=count))
        plan.found.routers.append((today._replace(router=router), sizing, sizing))
    plan.found.ways["stock"] = plan.found.routers[0][1]
    assert "Behind sticky it needs 5 under stock" in plan.answer()[1]
    assert "--policy consistent_hash" in plan.lines()[-1][1]


def test_a_trace_that_shows_no_more_than_todays_load_is_said_to_be_too_short():
    plan = text_of(1, 1, 1, 1)
    plan.found.ways["stock"] = plan.found.ways["stock"]._replace(is_open=True)
    assert "too short to tell" in plan.answer()[0] and "cliff" not in plan.answer()[2]


@pytest.mark.parametrize("seed", range(30))
def test_a_search_finds_any_edge_from_any_guess(seed):
    edge, guess = 10 ** np.random.default_rng(seed).uniform(-1, 4, 2)
    whole = _last_true(lambda x: x <= edge, lambda x: min(max(round(x), 1), 1000), guess)
    assert whole is None if edge < 1 else min(int(edge), 1000) / 1.04 <= whole <= edge


def test_slower_traffic_keeps_no_bursts_that_only_a_coarse_clock_made():
    arrival = np.repeat(3.0 * np.arange(200), 10)
    slow = scaled_times(arrival, 0.1)
    assert clock_tick(arrival) == 3 and clock_tick(slow) == 0 and np.diff(slow).max() < 25
    assert np.all(np.abs(slow - 10 * arrival) < 30)
    assert np.array_equal(scaled_times(arrival, 2), arrival / 2)
    assert np.array_equal(scaled_times(slow, 0.5), slow / 0.5)
    assert np.array_equal(scaled_times(200 * arrival, 0.5), 400 * arrival)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("slo.ttft=0.1", "no load can meet this SLO: even on an idle replica"),
        ("cache.cpu_tokens=128", "CPU tier of 128 tokens is smaller than a request"),
        ("fleet.router=fastest", "unknown router"),
        ("load.scale=100", "no steady rate to scale"),
        ("load.timeout=3", "load.timeout must be above slo.ttft"),
        ("cache.tokens=800", "60% of the requests are too large for a pool of 800 tokens"),
        ("percentile=95", "50, 90 or 99"),
        ("timing=paced", "plan needs timing=batched"),
        ("tiers=[-2]", "each of tiers"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_cause(words, more, cause, tmp_path, capsys):
    given = [word for word in words if not word.startswith(more.partition("=")[0])]
    assert main(["plan", *given, more, "workers=1", f"out={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err


def test_a_trace_with_no_clock_to_scale_asks_for_users(tmp_path, capsys):
    trace = write_chats(tmp_path / "chats.jsonl", 5, tick=10**6)
    assert main(["plan", f"trace={trace}", f"out={tmp_path / 'run'}"]) == 2
    assert "give today's load as load.users" in capsys.readouterr().err


def test_admission_is_named_where_it_carries_no_more_but_needs_fewer_replicas():
    plan = text_of(1, 1, 1, 2)
    assert "would do" not in plan.answer()[1]
    for way in ("stock", "eviction"):
        sizing = plan.found.ways[way]
        plan.found.ways[way] = sizing._replace(fewest=sizing.fewest._replace(replicas=3))
    assert "With wakman's admission, 1 would do." in plan.answer()[1]
