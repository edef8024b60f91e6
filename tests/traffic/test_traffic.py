from dataclasses import replace

import numpy as np
import pytest
from support import SHORT, invocation_of, renamed, tangled_trace

from wakman.errors import WakmanError
from wakman.traffic import Trace, Workload, generate
from wakman.traffic.converting.tokens import VOCABULARY, TokenScript
from wakman.traffic.generating.generator import mix_schedule
from wakman.traffic.generating.workload import (
    ADDED_WORKLOADS,
    BUILT_IN_WORKLOADS,
    PAPER_MIXES,
    mix_shares,
)

PUBLISHED = {
    "100-0-0": (5408, 4234, 523),
    "0-100-0": (7100, 5246, 769),
    "0-0-100": (7380, 9845, 334),
}


@pytest.mark.parametrize("mix", PUBLISHED)
def test_the_pure_workloads_match_the_published_runs(mix):
    traces = [generate(Workload(block_size=512), seed, mix) for seed in range(20)]
    requests, mean_input, mean_output = PUBLISHED[mix]
    assert np.mean([len(trace) for trace in traces]) == pytest.approx(requests, rel=0.10)
    assert np.mean([t.prompt_tokens.mean() for t in traces]) == pytest.approx(mean_input, rel=0.05)
    assert np.mean([t.output_tokens.mean() for t in traces]) == pytest.approx(mean_output, rel=0.05)


def test_a_seed_fixes_the_requests_whatever_the_block_size_and_replies():
    trace = generate(SHORT, 3, "30-30-40")
    assert np.array_equal(trace.hashes, generate(SHORT, 3, "30-30-40").hashes)
    coarse = generate(replace(SHORT, block_size=64, replies="intact"), 3, "30-30-40")
    assert np.array_equal(trace.arrival, coarse.arrival)
    assert np.array_equal(trace.prompt_tokens, coarse.prompt_tokens)
    assert trace.arrival[0] != generate(SHORT, 4, "30-30-40").arrival[0]


@pytest.mark.parametrize("replies", ["intact", "rewritten"])
def test_an_equal_hash_means_an_equal_prefix(replies):
    trace, parents = generate(replace(SHORT, replies=replies, jitter=0.3), 0), {}
    for chain in np.split(trace.hashes, trace.offsets[1:-1]):
        for parent, block in zip([None, *chain.tolist()], chain.tolist(), strict=False):
            assert parents.setdefault(block, parent) == parent
    assert len(parents) < 0.8 * len(trace.hashes)


def test_drift_moves_among_the_20_mixes_at_once_or_gradually():
    workload = invocation_of("compare", ["workload=drift"]).settings.workload
    known, ramps = {tuple(mix_shares(mix)) for mix in PAPER_MIXES}, []
    for seed in range(5):
        times, shares = mix_schedule(workload, np.random.default_rng(seed))
        periods = np.diff(times[1::2], prepend=0)
        assert len(periods) >= 5 and np.all((periods >= 1200) & (periods <= 2400))
        assert set(map(tuple, shares)) <= known
        assert np.all(np.any(shares[1::2] != shares[2::2], axis=1))
        ramps += (times[2::2] - times[1::2]).tolist()
    assert 0 in ramps and max(ramps) >= 1200


def test_the_traffic_follows_its_drift():
    workload = invocation_of(
        "compare", ["workload=drift", "workload.block_size=512"]
    ).settings.workload
    workload.mixes, workload.drift.gradual_share = ["0-100-0", "0-0-100"], 0
    workload.drift.min_seconds = workload.drift.max_seconds = 7200
    trace = generate(workload, 0)
    halves = [
        trace.output_tokens[half].mean() for half in (trace.arrival < 7200, trace.arrival > 8000)
    ]
    assert sorted(halves) == pytest.approx([334, 769], rel=0.1)


def test_scripted_tokens_share_exactly_the_prefixes_that_the_hashes_do():
    trace = tangled_trace(0, count=600, block_size=2)
    script, prefixes = TokenScript(trace), {}
    for index in range(len(trace)):
        prompt, reply = script.request(index)
        assert (len(prompt), len(reply)) == (trace.prompt_tokens[index], trace.output_tokens[index])
        assert max(prompt + reply) < VOCABULARY
        for place, block in enumerate(
            trace.hashes[trace.offsets[index] : trace.offsets[index + 1]]
        ):
            prefix = tuple((prompt + reply)[: 2 * place + 2])
            assert prefixes.setdefault(block, prefix) == prefix
    assert len(set(prefixes.values())) == len(prefixes) > VOCABULARY


def test_a_longer_reply_gets_hashes_of_its_own():
    trace = renamed(tangled_trace(0))
    longer = trace.with_outputs(trace.output_tokens + trace.block_size)
    assert len(np.unique(longer.hashes)) == len(np.unique(trace.hashes)) + len(trace)


@pytest.mark.parametrize(
    ("arrival", "prompts", "hashes", "cause"),
    [
        ([1, 0], [4, 4], [1, 2], "in order"),
        ([0, np.nan], [4, 4], [1, 2], "finite"),
        ([0, 1], [4, 0], [1], "1 token or more"),
        ([0, 1], [4, 4], [1], "has 1 hashes"),
        ([0], [4, 4], [1, 2], "two lengths"),
    ],
)
def test_a_trace_whose_arrays_disagree_is_refused(arrival, prompts, hashes, cause):
    with pytest.raises(WakmanError, match=cause):
        Trace(arrival, prompts, [0, 0], hashes, 4)


def test_each_ablation_moves_its_own_parameter():
    factors = {name: [2.0] for name in ("turns", "input_length", "gap", "services")}
    scenarios = Workload(mixes=["30-30-40"], ablations=factors).scenarios()
    plain, turns, length, gap, services = (workload for workload, _ in scenarios.values())
    assert list(scenarios)[:2] == ["30-30-40", "30-30-40 turns*2"]
    assert (turns.single, turns.multi.turns.typical()) == (plain.single, 6)
    assert length.single.new_input.typical() == 4096 and gap.multi.gap.typical() == 120
    assert (services.single.services, services.multi) == (200, plain.multi)


@pytest.mark.parametrize("name", BUILT_IN_WORKLOADS)
def test_a_built_in_name_gives_the_workload_that_the_command_line_has(name):
    composed = invocation_of("compare", [f"workload={name}"]).settings.workload
    assert Workload(name) == Workload(name=name) == composed


def test_given_fields_override_a_built_in_workloads_even_with_the_usual_default():
    hour = Workload("drift", seconds=3600.0)
    assert (hour.seconds, hour.drift.share) == (3600, 1)
    assert replace(Workload("drift"), seconds=3600.0) == hour
    assert (
        invocation_of("compare", ["workload=drift", "workload.seconds=3600"]).settings.workload
        == hour
    )
    assert Workload("small", ["0-0-100"]).mixes == ["0-0-100"]
    assert Workload("70-0-30", seconds=60).mixes == ["70-0-30"]
    Workload("small").mixes.clear()
    assert Workload("small").mixes == ["30-30-40"]


def test_an_unknown_name_alone_is_refused():
    for use in (lambda workload: generate(workload, 0), Workload.scenarios):
        with pytest.raises(WakmanError, match=r"unknown workload 'agnets'; choose from: .*drift"):
            use(Workload(name="agnets"))
    with pytest.raises(WakmanError, match="write workload=drift"):
        invocation_of("compare", ["workload.name=drift"])


def test_a_name_of_ones_own_labels_a_workload(tmp_path):
    (tmp_path / "mine.yaml").write_text("name: mine")
    edited = Workload("mine")
    edited.seconds = 60
    for labelled in (
        Workload("mine", seconds=60),
        Workload("mine", rate=Workload().rate),
        replace(Workload("mine"), seconds=60),
        edited,
        invocation_of("compare", [f"workload={tmp_path}/mine.yaml"]).settings.workload,
        invocation_of("train", ["workload.name=mine"]).settings.workload,
    ):
        assert labelled.name == "mine" and labelled.scenarios()
        plain = replace(labelled, name="paper20")
        assert np.array_equal(generate(labelled, 0).arrival, generate(plain, 0).arrival)


def test_a_workload_may_be_named_before_it_is_registered(monkeypatch):
    early, trace = Workload("later"), tangled_trace(0)
    monkeypatch.setitem(ADDED_WORKLOADS, "later", lambda workload, rng: trace)
    assert generate(early, 0) is trace
