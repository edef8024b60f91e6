"""The predictor: its model, its scores and its file."""

import gzip
import math
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from chats import chats
from interpreted import compiled_model
from safetensors import safe_open
from support import (
    HYBRIDS,
    PACED,
    ROOT,
    SERIAL,
    hit_rate,
    renamed,
    spec_of,
    tangled_trace,
    trace_of,
)

from wakman import WakmanError
from wakman.arrays import NONE
from wakman.cache.layout import FULL
from wakman.cache.policy import Request
from wakman.cache.table import evictable_blocks
from wakman.control.predictor_keeper import PredictorKeeper
from wakman.engines.sim_engine import SimEngine
from wakman.experiments.evaluation import evaluate
from wakman.jit import kernel
from wakman.policies import Arm
from wakman.policies.registry import LRU, POLICIES
from wakman.predictor import hazard
from wakman.predictor.file import predictor_bytes, releases_in, save_predictor
from wakman.predictor.scores import summarize
from wakman.selection import Auto
from wakman.traffic import Workload, generate

POOL, MIX = 524_288, Workload(block_size=128)
RETURN_TIME = Arm("return_time")


def listening(trace, tokens=POOL, governing=RETURN_TIME, timing=PACED, layout=FULL):
    """Serve the trace, and return the engine and its predictor."""
    engine = SimEngine()
    engine.reset(trace, spec_of(tokens, timing, layout))
    engine.switch(RETURN_TIME)
    engine.switch(governing)
    engine.finish()
    return engine, engine.pool.listeners[0]


@pytest.fixture(scope="module")
def saved():
    return predictor_bytes(listening(generate(MIX, 101, "30-40-30"))[1])


def trained_model():
    """Three descriptions: one returns at an age of 4, one at 60, and one never."""
    model, rng = compiled_model(hazard.HazardModel(12)), np.random.default_rng(0)
    kinds = [np.array([place], np.float32) for place in (0, 5, 10)]
    bins = [int(hazard.bin_of(math.log2(age))) for age in (4, 60, 2**20)]
    for kind in rng.integers(3, size=3000):
        model.train_step(kinds[kind], 25, bins[kind], float(kind < 2))
    return model, kinds


def densities(model, features):
    model.score(features, out := np.empty(hazard.BINS, np.float32))
    return out


def test_the_model_learns_a_return_time_for_each_description():
    model, kinds = trained_model()
    soon, late, never = (densities(model, features) for features in kinds)
    young, waited, due = (int(hazard.bin_of(math.log2(age))) for age in (2, 16, 50))
    assert soon[young] > 5 * late[young] and late[waited] > 5 * never[waited]
    assert late[due] > 2 * late[waited]


@pytest.mark.parametrize("octaves", [-2, 1])
def test_a_new_unit_of_age_keeps_what_it_has_learned(octaves):
    model, kinds = trained_model()
    before = densities(model, kinds[1])
    model.shift(octaves)
    after = densities(model, kinds[1])
    assert after.argmax() == before.argmax() - 2 * octaves
    assert after.max() == pytest.approx(before.max() * 2.0**octaves, rel=0.25)


def test_untrained_it_ranks_by_age():
    density = densities(compiled_model(hazard.HazardModel(2)), np.zeros(1, np.float32))
    assert np.all(np.diff(density[1:]) < 0)


@pytest.mark.parametrize("governing", ["return_time", "lru", "arc"])
def test_it_learns_and_is_calibrated_whichever_policy_governs(governing):
    predictor = listening(generate(MIX, 100, "40-30-30"), governing=Arm(governing))[1]
    scores = summarize(predictor.scores.sums)
    assert scores["log_loss"] < 0.65 * scores["constant_log_loss"]
    assert scores["calibration_error"] < 0.03 and len(scores["calibration"]) == 10


def test_the_scores_are_those_of_the_forecasts():
    sums = np.zeros((10, 4))
    assert summarize(sums) == {"segments": 0}
    sums[1], sums[8] = (30, 3, 6, 12), (10, 8, 4, 8)
    assert summarize(sums) == {
        "segments": 40,
        "log_loss": 0.5,
        "constant_log_loss": pytest.approx(0.5623, abs=1e-4),
        "calibration_error": 0.175,
        "calibration": [
            {"segments": 30, "forecast": 0.1, "returned": 0.2},
            {"segments": 10, "forecast": 0.8, "returned": 0.4},
        ],
    }


def test_it_listens_from_the_start_under_a_selector_that_begins_elsewhere():
    class OnLru(Auto):
        def choose(self, monitor):
            return 0

    trace, engine = tangled_trace(0), SimEngine()
    assert evaluate(OnLru(), engine, trace, spec_of(1024, SERIAL)) == 0
    assert engine.pool.listeners[0].releases() > 0.8 * len(trace)


def test_a_cold_switch_ends_the_listening():
    engine, _ = listening(tangled_trace(0), 1024)
    engine.switch(LRU, warm=False)
    assert engine.pool.listeners == [] and not engine.pool.compiled.policy.targets[1].any()


def test_a_switch_that_fails_leaves_the_pool_as_it_was(saved, tmp_path):
    (path := tmp_path / "learned").write_bytes(saved)
    gone, (engine, predictor) = Arm("return_time", {"predictor": path}), listening(tangled_trace(0))
    path.unlink()
    with pytest.raises(WakmanError):
        engine.switch(gone, warm=False)
    assert engine.pool.listeners == [predictor]


def test_a_policy_that_a_function_makes_can_be_an_arm(monkeypatch):
    monkeypatch.setitem(POLICIES, "made", lambda table: LRU(table))
    assert hit_rate(Auto(["lru", "made"]), tangled_trace(0), 1024) > 0


def test_where_segments_are_soon_forgotten_it_still_judges_and_finds_no_false_lead():
    rng = np.random.default_rng(0)
    names = np.where(rng.random(60_000) < 0.98, 0, rng.integers(1, 2000, 60_000))
    predictor = listening(trace_of(*([name] for name in names)), 8000, LRU, SERIAL)[1]
    assert summarize(predictor.scores.sums)["segments"] > 35_000 and predictor.lru.lead() == 0


def test_a_reset_of_the_cache_is_no_loss_against_lru():
    engine = SimEngine()
    engine.reset(chats(0, (600, 3, 20)), spec_of(2_000_000, SERIAL))
    engine.switch(RETURN_TIME)
    engine.advance(300)
    engine.pool.clear(300)
    engine.finish()
    assert -30 < engine.pool.listeners[0].lru.lead() <= 0


def test_blocks_that_a_connector_holds_for_a_while_stay_in_their_segment():
    engine, predictor = listening(trace_of("abcd"), 64, timing=SERIAL)
    pin, blocks = kernel(_pin), evictable_blocks(engine.pool.table)[::-1].copy()
    pin(engine.pool.struct, blocks)
    assert predictor.segments.newest[0] == 1 and predictor.lru.blocks.sum() == len(blocks) == 4


def _pin(pool, ids):
    blocks = pool.table.empty_blocks[: len(ids)]  # The pool takes spans, and this one is unused.
    for place in range(len(ids)):
        blocks[place] = ids[place]
    pool.claim(blocks, False, Request(NONE, 5.0, 0, 0))
    pool.release(blocks, Request(NONE, 6.0, 0, 0))


def test_a_server_never_replaces_a_file_that_has_seen_more(saved, tmp_path):
    path, (engine, _) = tmp_path / "learned", listening(tangled_trace(0), 1024)
    keeper = PredictorKeeper(str(path), lambda: [engine.pool])
    keeper.load()
    keeper.save()
    assert 0 < releases_in(path) <= 300
    path.write_bytes(saved)
    keeper.save()
    assert path.read_bytes() == saved


def test_a_night_with_no_traffic_leaves_the_scale_of_time_alone():
    day = chats(0, (600, 3, 20))
    night = replace(day, arrival=day.arrival + 36_000 * (day.arrival > 580))
    usual, after = (listening(each, 200_000)[1].turnover.seconds() for each in (day, night))
    assert 20 < usual < after < 2 * usual


@pytest.mark.parametrize("layout", [FULL, *HYBRIDS])
def test_its_model_of_lru_counts_just_what_it_holds(layout):
    _, predictor = listening(tangled_trace(1, 2000), 1024, layout=layout)
    held = predictor.lru.blocks
    assert held.min() == 0 and 0 < held.sum() == predictor.lru.counts[1]


def test_its_model_of_lru_finds_the_lead_that_a_policy_has():
    trace = generate(replace(MIX, seconds=1800), 100, "40-30-30")
    runs = [
        listening(trace, governing=Arm(name)) for name in ("lru", "s3fifo_drain", "return_time")
    ]
    for engine, predictor in runs:
        lead = (engine.hit_tokens - runs[0][0].hit_tokens).sum()
        assert abs(128 * predictor.lru.lead() - lead) < 0.015 * trace.prompt_tokens.sum()
    assert lead > 0.04 * trace.prompt_tokens.sum()


def test_a_saved_predictor_comes_back_whole_and_starts_warm(saved, tmp_path):
    (path := tmp_path / "learned").write_bytes(saved)
    warm, engine = Arm("return_time", {"predictor": str(path)}), SimEngine()
    trace = generate(replace(MIX, seconds=600), 100, "40-30-30")
    assert hit_rate(warm, trace, POOL) > hit_rate(RETURN_TIME, trace, POOL) + 0.01
    engine.reset(tangled_trace(0), spec_of(1024, SERIAL))  # Any pool will do.
    engine.switch(warm)
    save_predictor(predictor := engine.pool.listeners[0], path)
    before, after = safetensors.numpy.load(saved), safetensors.numpy.load_file(path)
    assert all(np.array_equal(before[name], after[name]) for name in before)
    assert np.array_equal(predictor.model.outputs_by_knot, before["outputs"].T)


def test_a_file_of_version_1_still_helps(tmp_path):
    stored = (ROOT / "tests" / "samples" / "predictor-v1.safetensors.gz").read_bytes()
    (path := tmp_path / "learned").write_bytes(gzip.decompress(stored))
    trace = generate(replace(MIX, seconds=600), 100, "40-30-30")
    warm = Arm("return_time", {"predictor": path})
    assert hit_rate(warm, trace, POOL) > hit_rate(RETURN_TIME, trace, POOL) + 0.01


def test_the_file_is_the_same_whatever_the_hashes():
    trace = tangled_trace(0)
    first, second = (
        safetensors.numpy.load(predictor_bytes(listening(each, 1024)[1]))
        for each in (trace, renamed(trace))
    )
    assert first["outputs"].any() and all(np.array_equal(first[n], second[n]) for n in first)


def rewritten(saved, path, tensors=(), **metadata):
    path.write_bytes(saved)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    return safetensors.numpy.save(safetensors.numpy.load(saved) | dict(tensors), metadata)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved, _: b"", "is cut short, or is no predictor file"),
        (lambda saved, _: saved[:-100], "is cut short"),
        (lambda saved, _: saved[:9000] + bytes(8000) + saved[17_000:], "match their checksum"),
        (lambda saved, path: rewritten(saved, path, format="other"), "but no predictor file"),
        (lambda saved, path: rewritten(saved, path, format_version="x"), "has no format version"),
        (lambda saved, path: rewritten(saved, path, format_version="2"), "version 2.*upgrade"),
        (lambda saved, path: rewritten(saved, path, {"unit": np.array([99])}), "unit is out of"),
        (lambda saved, path: rewritten(saved, path, {"turnover": np.full(2, np.nan)}), "is out of"),
        (lambda saved, path: rewritten(saved, path, {"outputs": np.zeros(3)}), "has no outputs"),
    ],
)
def test_a_damaged_file_is_refused_by_name(saved, damage, cause, tmp_path):
    path = tmp_path / "learned"
    path.write_bytes(damage(saved, path))
    with pytest.raises(WakmanError, match=f"{path}.*{cause}"):
        Arm("return_time", {"predictor": path})


def test_a_missing_file_is_refused_by_name():
    with pytest.raises(WakmanError, match="there is no predictor file at nowhere"):
        Arm("return_time", {"predictor": "nowhere"})
