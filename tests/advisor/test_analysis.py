import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from analyses import LLAMA_8B, analyzed
from logs import ROWS, changed, lines, save
from recorded import POOL, SECRET, record
from support import PACED, SERIAL, hit_rate, hits, read_csv, trace_of

from wakman.advisor.analyze import analysis
from wakman.advisor.analyze.findings import Case, CaseResult
from wakman.advisor.analyze.recommendation import overturns, worst_regrets
from wakman.agents.hold_out import hold_out
from wakman.api import Run
from wakman.cache.layout import FULL
from wakman.envs import PolicySwitchEnv
from wakman.experiments.evaluation import make_agent
from wakman.policies.registry import Arm, parse_arms
from wakman.scripts.main import main
from wakman.traffic import Workload, generate, read_trace
from wakman.traffic.generating.generator import generate_with_kinds
from wakman.traffic.kinds import AGENTIC, MULTI, SINGLE, infer_kinds
from wakman.traffic.prefill import Prefill
from wakman.traffic.reading.reader import LoadedTraffic, ReadOptions, read_traffic
from wakman.traffic.reading.replicas import ReplicaTrace, in_sequence

HOSTILE = "<script>\x1b[2J=1"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hot_and_scan():
    """Hot prompts return, and between their visits a scan outgrows the pool of 1,024 tokens."""
    rows = []
    for index in range(400):
        is_hot = index % 5 == 0
        first = 4 * (index // 5 % 6 if is_hot else 100 + index)
        row = {"timestamp": 2000 * index, "input_length": 65, "output_length": 20}
        row |= {"hash_ids": list(range(first, first + 4))}
        rows.append(row | {"tenant": "hot" if is_hot else HOSTILE})
    return save(Path("log.jsonl"), lines(rows))


def test_it_says_what_to_run_and_what_that_saves(capsys):
    trace = read_trace(hot_and_scan())
    save(Path("my model/config.json"), json.dumps(LLAMA_8B))
    pool = ["model=my model", "cache.gib=0.125", "prefill_rate=0.5"]
    printed, found = analyzed(capsys, "trace=log.jsonl", *pool)
    record = json.loads(Path("run/run.json").read_text())
    best = record["recommended"]

    for name in ("lru", best, "auto", "belady", "infinite"):
        agent = make_agent(name, parse_arms("all"))
        assert found[name, 1024, "intact"] == hits(agent, trace, 1024, PACED).sum()
    saved = found[best, 1024, "intact"] - found["lru", 1024, "intact"]
    assert saved > 3000 and f"Run {best}." in printed and f"saves {saved:,} tokens" in printed
    assert f"{saved / 0.5 / 3600:.3g} GPU-hours" in printed
    assert record["serve"] in printed and "run `wakman plan`" in printed
    words = ["vllm", "serve", "my model", "--scheduler-cls", "wakman.vllm.Scheduler"]
    assert shlex.split(record["serve"]) == [f"WAKMAN_SELECTOR={best}"] * (best != "auto") + words

    needed = int(re.search(r"times the pool: ([\d,]+) tokens", printed)[1].replace(",", ""))
    lru = [hits("lru", trace, round(share * needed), PACED).sum() for share in (0.97, 1)]
    assert lru[0] < found[best, 1024, "intact"] <= lru[1]

    page = Path("run/report.html").read_text()
    assert r'By tenant, "<script>\x1b[2J=1" fares worst' in printed
    assert "&lt;script&gt;" in page and "<script" not in page and "\x1b" not in page + printed
    assert page.count("<img") == 3 and f"saves {saved:,} tokens" in page


def test_it_says_where_lru_is_as_good_and_where_nothing_is_shared(capsys):
    pool = ["model=org/name", "cache.tokens=65536"]
    printed, _ = analyzed(capsys, f"trace={save(Path('log'), lines(ROWS))}", *pool)
    assert "Keep LRU: it is already as good" in printed and "vllm serve org/name Wrote" in printed
    printed, _ = analyzed(capsys, f"trace={save(Path('log'), lines(ROWS[:1]))}", *pool)
    assert "share next to nothing: 0.0% of" in printed and "already as good" not in printed


def test_with_no_pool_there_is_the_curve_and_no_verdict(capsys):
    trace = read_trace(hot_and_scan())
    save(Path("model/config.json"), json.dumps(LLAMA_8B))
    save(Path("run/predictor.safetensors"), "an earlier run's")
    printed, found = analyzed(capsys, "trace=log.jsonl", "model=model", "replies=intact")
    sizes = sorted({tokens for _, tokens, _ in found})
    assert sizes == [128, 256, 512, 1024, 2048, 4096]
    for tokens in sizes:
        assert found["lru", tokens, "intact"] == hits("lru", trace, tokens, PACED).sum()
    assert found["lru", 2048, "intact"] < found["lru", 4096, "intact"] == (80 - 6) * 64
    page, record = Path("run/report.html").read_text(), Run("run").record
    for text in (printed, page):
        assert "4,096 tokens (0.5 GiB)" in text and "pool as cache.tokens=N" in text
        assert not re.search(r"Run |Keep LRU|points|yours|vllm serve| \*", text)
    assert record["recommended"] is record["serve"] is record["cache_tokens"] is None
    assert "524288" not in Path("run/config.yaml").read_text()
    assert not Path("run/predictor.safetensors").exists()


def test_a_logs_own_sessions_are_believed_where_each_turn_changes_its_tail(capsys):
    rows = [
        {"timestamp": 1000 * session + 40_000 * turn, "session_id": session, "output_length": 5}
        | {"input_length": 16 * (20 + turn), "time_unit": "ms"}
        | {"hash_ids": [session] * 8 + [100 + turn] * (12 + turn)}
        for session in range(3)
        for turn in range(4)
    ]
    trace = read_trace(save(Path("log"), lines(rows)), turns="whole")
    assert infer_kinds(trace).kinds.tolist() == [SINGLE] * 12
    printed, _ = analyzed(capsys, "trace=log", "turns=whole")
    assert "The log states 3 conversations of 4 turns." in printed
    assert "single-turn 0% " in printed and "multi-turn 100% " in printed


@pytest.mark.parametrize(
    ("shared", "cache", "rate", "cause"),
    [
        (30, "qwen3.5", "0.0%", "the 480 shared tokens are under one block of 832"),
        (100, "qwen3.5", "31.8%", "a hit is rounded down to whole blocks of 832 tokens"),
        (30, "gpt-oss", "0.0%", "of the model's layout"),
    ],
)
def test_a_block_or_a_layout_that_loses_the_reuse_is_named(shared, cache, rate, cause, capsys):
    # A window or a state is kept once a second request has parted there, so the third hits first.
    rows = [
        {"timestamp": 2000 * index, "input_length": 16 * (shared + 9), "output_length": 5}
        | {"hash_ids": [*range(shared), *[1000 + index] * 9], "time_unit": "ms"}
        for index in range(2 if cache == "gpt-oss" else 6)
    ]
    save(Path("log"), lines(rows))
    printed, _ = analyzed(capsys, "trace=log", f"cache={cache}", "cache.blocks=400")
    assert f"LRU hits {rate}, and" in printed and f"more than {rate}, because {cause}" in printed
    assert "already as good" not in printed


def test_advice_that_rests_on_a_made_up_pace_is_withheld(capsys):
    """At the usual pace the running replies fill the pool, and at a faster one they leave room."""
    rows = map(json.loads, hot_and_scan().read_text().splitlines())
    save(Path("log"), lines(row | {"timestamp": row["timestamp"] // 30} for row in rows))
    words = ["trace=log", "cache.tokens=512", "replies=rewritten", "time_unit=ms"]
    printed, _ = analyzed(capsys, *words)
    assert "points with timing.seconds_per_token=0.005. For a verdict, give" in printed
    assert Run("run").record["recommended"] is None and "vllm serve" not in printed
    assert "Keep LRU" in analyzed(capsys, *words, "timing.seconds_per_token=0.02")[0]


@pytest.mark.parametrize(
    ("gain", "other", "expected"),
    [(0.03, 0.0, False), (0.03, -0.01, True), (0.004, 0.006, False), (0.0, 0.02, True)],
)
def test_only_a_clear_difference_overturns_the_advice(gain, other, expected):
    assert overturns(other, gain) is expected


def test_the_smaller_gain_is_quoted_where_replies_may_not_return():
    trace = generate(Workload(seconds=300, block_size=64, replies="intact"), 0, "0-50-50")
    traffic, ways = LoadedTraffic([ReplicaTrace("log", trace)], []), ["intact", "rewritten"]
    found = analysis.analyze(traffic, [150_000], ways, PACED, FULL)
    contender = make_agent(found.contender, parse_arms("all"))
    gains = [
        hit_rate(contender, each, 150_000) - hit_rate("lru", each, 150_000)
        for each in (trace, trace.with_replies_rewritten())
    ]
    assert abs(gains[0] - gains[1]) > 0.001 and found.gain() == pytest.approx(min(gains))


def test_a_choice_is_judged_by_its_worst_case():
    table = {"steady": (50, 70), "erratic": (58, 40), "lru": (45, 72)}
    outcomes = {
        Case(agent, scale, "intact"): CaseResult(0, tokens, 0, 0, np.empty(0), Prefill(0, 0))
        for agent, row in table.items()
        for scale, tokens in zip((1, 2), row, strict=True)
    }
    assert worst_regrets(outcomes, 100) == {"steady": 0.08, "erratic": 0.32, "lru": 0.13}


def test_coarser_blocks_are_those_of_the_same_requests():
    workload = Workload(seconds=120, replies="intact")
    coarse, direct = (
        generate(workload, 0).coarsened(4),
        generate(replace(workload, block_size=64), 0),
    )
    assert (
        hits("lru", coarse, 50_000, PACED).tolist() == hits("lru", direct, 50_000, PACED).tolist()
    )


def test_a_long_trace_is_replayed_coarsely_unless_asked(monkeypatch):
    trace = generate(Workload(seconds=60), 0, "30-30-40")
    monkeypatch.setattr(analysis, "_QUICK_BLOCKS", 1000)
    monkeypatch.setattr(analysis, "_QUICK_STEPS", 1)
    traffic = LoadedTraffic([ReplicaTrace("log", replace(trace, arrival=30 * trace.arrival))], [])
    quick, exact = (
        analysis.analyze(traffic, [65_536], ["intact"], SERIAL, FULL, exact=exact)
        for exact in (False, True)
    )
    assert quick.stride > 1 and quick.long_step and (exact.stride, exact.long_step) == (1, None)
    assert exact.rate("lru") == hit_rate("lru", trace, 65_536, SERIAL)
    assert quick.rate("lru") == pytest.approx(exact.rate("lru"), abs=0.01)


def test_inferred_types_match_the_generators():
    workload = Workload(block_size=256)
    for mix in workload.mixes:
        trace, kinds = generate_with_kinds(workload, 0, mix)
        assert np.mean(infer_kinds(trace).kinds == kinds) > 0.85, mix


@pytest.mark.parametrize(("gap", "kind"), [(2, AGENTIC), (50, MULTI)])
def test_a_shared_prompt_makes_no_conversation(gap, kind):
    found = infer_kinds(trace_of("s", "sa", "sb", "sc", "sd", "sde", "sdef", "x", gap=gap))
    assert found.kinds.tolist() == [SINGLE] * 4 + [kind] * 3 + [SINGLE]
    np.testing.assert_equal(found.return_seconds, [np.nan, *[gap] * 6, np.nan])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cache.gib=4", "need model=PATH"),
        ("cache.gib=4 cache.tokens=99", "not both"),
        ("model=gone.json", "cannot read gone.json"),
        ("model=log", "log is not valid JSON"),
        ("prefill_rate=0", "prefill_rate must be above 0"),
        ("time_unit=days", "unknown time_unit 'days'; choose from: s, ms"),
        ("turns=new", "needs session_id"),
        ("replicas=merged", "applies to recordings"),
        ("trace=\x1b[2J", r"cannot read \\x1b"),
    ],
)
def test_bad_settings_get_one_line(arguments, words, capsys):
    save(Path("log"), lines(ROWS))
    assert main(["analyze", "trace=log", *arguments.split()]) == 2
    assert re.fullmatch(f"wakman: .*{words}.*\n", capsys.readouterr().err)
    assert not Path("runs").exists()


def test_each_replica_is_replayed_on_its_own_pool(capsys):
    paths = [record(Path("pods/r.rec"), secret=SECRET, engine=n)[0].path for n in range(2)]
    record(Path("pods/idle.rec"), max_bytes=300)
    printed, found = analyzed(capsys, "trace=pods")
    alone = sum(hits("lru", read_trace(path), POOL, PACED).sum() for path in paths)
    assert found["lru", 2 * POOL, "recorded"] == alone and "The server itself hit" in printed
    assert main(["compare", "trace=pods", "agents=[lru]", "arms=[lru]", "workers=1", "out=c"]) == 0
    assert sum(int(row["hit_tokens"]) for row in read_csv(Path("c/results.csv"))) == alone


def test_with_a_fleet_key_the_recordings_are_routed_anew(capsys):
    for engine in range(2):
        record(Path("pods/r.rec"), secret=SECRET, engine=engine)
    words, runs = ["trace=pods", "agents=[lru]", "arms=[lru]", "workers=1", "report=false"], []
    for out, keys in enumerate([[], ["fleet.router=cache_aware"], ["fleet.replicas=1"]]):
        assert main(["compare", *words, *keys, f"out=run{out}"]) == 0
        runs.append(Run(f"run{out}"))
    assert "routed anew to 2 replicas" in capsys.readouterr().err
    apart, routed, _ = (sum(row["hit_tokens"] for row in run.table("results")) for run in runs)
    assert routed > 1.05 * apart and runs[1].table("results")[0]["requests"] == 120
    assert len({run.record["fingerprint"] for run in runs}) == 3
    assert main(["train", "trace=pods", "agent=linucb", "fleet.router=sticky"]) == 2
    assert "governs one replica" in capsys.readouterr().err


def test_replicas_are_merged_only_where_they_share_a_key(capsys):
    paths = [record(Path("pods/r.rec"), secret=SECRET, engine=n)[0].path for n in range(2)]
    (merged,) = read_traffic("pods", ReadOptions(replicas="merged")).replicas
    alone = sum(hits("infinite", read_trace(path), POOL).sum() for path in paths)
    assert (len(merged.trace), merged.cache_tokens) == (120, 2 * POOL)
    assert hits("infinite", merged.trace, POOL).sum() > 1.1 * alone
    printed, _ = analyzed(capsys, "trace=pods", "replicas=merged")
    assert "so leave out replicas=merged" in printed and Run("run").record["overloaded"] is None
    record(Path("pods/r.rec"), engine=2)
    assert main(["analyze", "trace=pods", "replicas=merged"]) == 2
    assert "r.engine2.rec have different keys" in capsys.readouterr().err


def test_training_sees_the_earlier_part_and_is_judged_on_the_later(capsys):
    trace = read_trace(hot_and_scan())
    arguments = ["trace=log.jsonl", "agent=linucb", "arms=paper", "cache.tokens=1024", "steps=60"]
    earlier, _ = hold_out(read_traffic("log.jsonl"), 0.3)
    assert earlier.arrival.tolist() == trace.arrival[:280].tolist()
    assert main(["train", *arguments, "workers=1", "out=run"]) == 0
    episodes = read_csv(Path("run/episodes.csv"))
    assert {int(row["prompt_tokens"]) for row in episodes} == {280 * 65}
    assert "judging on the last 120" in capsys.readouterr().err


def test_training_takes_replicas_in_turn_and_shares_no_block_among_them():
    paths = [record(Path("pods/r.rec"), secret=SECRET, engine=n)[0].path for n in range(2)]
    trace = in_sequence(read_traffic("pods").replicas)
    alone = np.concatenate([hits("infinite", read_trace(path), POOL) for path in paths])
    assert hits("infinite", trace, POOL).tolist() == alone.tolist()


def test_many_equal_timestamps_leave_every_feature_finite():
    trace = read_trace(save(Path("log"), lines(changed(timestamp=lambda ms: ms // 10**5 * 10**5))))
    env, truncated = PolicySwitchEnv(trace, "paper", 1024, "serial"), False
    observations = [env.reset(seed=0)[0]]
    while not truncated:
        observation, _, _, truncated, _ = env.step(0)
        observations.append(observation)
    assert len(observations) > 9 and np.isfinite(observations).all()


def test_an_analysis_scores_the_forecasts_and_saves_its_predictor():
    assert main(["analyze", f"trace={hot_and_scan()}", "cache.tokens=4096", "out=out"]) == 0
    scores = json.loads(Path("out/run.json").read_text())["forecasts"]
    assert sum(each["segments"] for each in scores["calibration"]) == scores["segments"] > 300
    assert 0 < scores["log_loss"] < 0.5
    page = Path("out/report.html").read_text()
    assert f"{scores['log_loss']:.3f}" in page and "mean forecast" in page
    trace, warm = read_trace("log.jsonl"), {"predictor": "out/predictor.safetensors"}
    assert hit_rate(Arm("return_time", warm), trace, 1024) > hit_rate("return_time", trace, 1024)
