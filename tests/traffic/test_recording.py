import gzip
import json
import struct
import zlib

import numpy as np
import pytest
from logs import mutated, save
from recorded import POOL, SECRET, record
from support import PACED, ROOT, hits, spec_of, tangled_trace

from wakman.cache.events import FINISH
from wakman.cache.size import Shape
from wakman.engines.settings import make_engine
from wakman.errors import WakmanError
from wakman.traffic import read_trace
from wakman.traffic.reading.recordings import read_recording
from wakman.traffic.recording.recorder import Recorder, StepLimits, Timeline
from wakman.traffic.recording.rekey import Rekeyer, siphash

SAMPLE = ROOT / "tests" / "samples" / "recording-v1.rec"
SAMPLE_2 = SAMPLE.with_name("recording-v2.rec")


def test_siphash_gives_the_published_value():
    out = np.empty(1, np.uint64)
    key, word = (np.frombuffer(bytes(range(size)), "<u8").copy() for size in (16, 8))
    siphash(key, word, out)
    assert out[0] == 0x93F5F5799A932462


def test_only_a_shared_secret_gives_the_same_keys():
    hashes, keyers = np.arange(100), [Rekeyer(SECRET), Rekeyer(SECRET), Rekeyer(), Rekeyer()]
    assert len({key for rekey in keyers for key in rekey(hashes).tolist()}) == 300
    assert len({rekey.key_id for rekey in keyers}) == 3
    with pytest.raises(WakmanError, match="16 characters"):
        Rekeyer("short")


def test_a_recording_replays_with_the_hits_that_it_recorded(tmp_path):
    recorder, expected = record(tmp_path / "r", count=300, secret=SECRET)
    packed = tmp_path / "r.gz"
    packed.write_bytes(gzip.compress(recorder.path.read_bytes()))
    for recording in map(read_recording, (recorder.path, packed)):
        replayed = hits("lru", recording.trace, recording.cache_tokens, PACED)
        assert sorted(recording.hit_tokens) == sorted(expected) and not recording.cut_short
        assert replayed.sum() == pytest.approx(expected.sum(), rel=0.01)
        np.testing.assert_allclose(recording.waited_seconds, 1)
    assert SECRET.encode() not in recorder.path.read_bytes()
    assert recorder.path.stat().st_mode & 0o077 == 0


def test_nothing_is_hit_across_a_reset(tmp_path):
    recorder, _ = record(tmp_path / "r", resets=lambda number: number)
    assert not hits("infinite", read_recording(recorder.path).trace, POOL).any()


def test_each_engine_and_start_gets_a_file_of_its_own(tmp_path):
    names = [record(tmp_path / "t.rec", engine=engine)[0].path.name for engine in (0, 0, 1, 1)]
    assert names == ["t.rec", "t.2.rec", "t.engine1.rec", "t.engine1.2.rec"]
    for path in (tmp_path, tmp_path / "t.rec" / "below"):
        with pytest.raises(WakmanError, match="cannot record"):
            record(path)


def test_a_recording_stops_whole_at_its_limit(tmp_path):
    recorder, _ = record(tmp_path / "r", max_bytes=3000)
    recording = read_recording(recorder.path)
    assert 2500 < recorder.path.stat().st_size <= 3000 and "limit" in recorder.stopped
    assert len(recording.trace) == recorder.report()["requests"] and not recording.cut_short


@pytest.mark.parametrize("padding", [0, 4096], ids=["a kill", "a power cut"])
def test_a_file_cut_anywhere_keeps_its_whole_requests(tmp_path, padding):
    content, path, counts = record(tmp_path / "r")[0].path.read_bytes(), tmp_path / "cut", []
    for length in range(len(content) - 400, len(content) + 1):
        path.write_bytes(content[:length] + bytes(padding))
        counts.append(len(read_recording(path).trace))
    assert counts == sorted(counts) and 55 <= counts[0] < counts[-2] < counts[-1] == 60


def test_damage_is_never_read_as_traffic(tmp_path):
    content, path = record(tmp_path / "r")[0].path.read_bytes(), tmp_path / "bad"
    for place in np.random.default_rng(0).integers(content.index(b"\n"), 5000, 200).tolist():
        path.write_bytes(content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :])
        with pytest.raises(WakmanError, match="damaged"):
            read_recording(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "upgrade"),
        ({"needs": ["states"]}, "states.*upgrade"),
        ({"block_size": 0}, "block_size"),
        ({"max_num_seqs": "many"}, "max_num_seqs"),
        ({"fields": [["number", "uint64"]]}, "no fields"),
        ({"arrays": []}, "no fields"),
        ({"arrays": [["hashes", "int64", "blocks"], ["more", "int8", "arrived"]]}, "no fields"),
        ({}, "no requests"),
    ],
)
def test_a_header_that_will_not_do_is_refused(tmp_path, change, cause):
    header = json.loads(SAMPLE_2.read_bytes().partition(b"\n")[0])
    (tmp_path / "r").write_text(json.dumps(header | change) + "\n")
    with pytest.raises(WakmanError, match=cause):
        read_recording(tmp_path / "r")


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_2], ids=["v1", "v2"])
def test_no_damage_to_a_header_gives_a_traceback(tmp_path, sample):
    header, _, requests = sample.read_bytes().partition(b"\n")
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        try:
            assert len(read_trace(save(tmp_path / "r", mutated(header, rng) + b"\n" + requests)))
        except WakmanError:
            refused += 1
    assert 150 < refused < 300


def test_a_recording_of_version_1_still_opens():
    recording = read_recording(SAMPLE)
    assert (len(recording.trace), recording.cache_tokens) == (20, POOL)
    assert recording.hit_tokens.sum() == 1360
    assert hits("lru", recording.trace, POOL, PACED).sum() == pytest.approx(1360, abs=16)
    assert np.isnan(recording.first_token_seconds).all() and recording.step_limits == (None, None)
    assert not (recording.preemptions.any() or recording.aborted.any())
    np.testing.assert_allclose(recording.trace.waited_seconds, 1)


def test_a_replay_follows_priorities_only_if_the_server_did(tmp_path):
    traces = [
        read_recording(record(tmp_path / name, 3, scheduling_policy=name)[0].path).trace
        for name in ("priority", "fcfs")
    ]
    assert traces[0].priorities.tolist() == [7, 6, 5]
    assert traces[1].priorities is read_recording(SAMPLE_2).trace.priorities is None


@pytest.mark.parametrize("is_new", [False, True], ids=["the sample", "a new one"])
def test_a_recording_of_version_2_opens_whole(tmp_path, is_new):
    recording = read_recording(record(tmp_path / "r", 20)[0].path if is_new else SAMPLE_2)
    numbers = np.arange(20)
    assert (recording.header["format_version"], recording.step_limits) == (2, (64, 2048))
    assert (recording.cache_tokens, recording.hit_tokens.sum()) == (POOL, 1360)
    assert hits("lru", recording.trace, POOL, PACED).sum() == pytest.approx(1360, abs=16)
    np.testing.assert_allclose(recording.first_token_seconds, np.where(numbers % 5, 1.125, np.nan))
    assert recording.preemptions.tolist() == (numbers % 3).tolist()
    assert recording.priorities.tolist() == (7 - numbers).tolist()
    assert recording.aborted.tolist() == (numbers % 5 == 0).tolist()


def test_fields_and_arrays_of_a_later_release_are_skipped(tmp_path):
    header = json.loads(SAMPLE_2.read_bytes().partition(b"\n")[0])
    header["fields"] = [["tenant", "uint64"], ["states", "uint16"], *header["fields"][:10]]
    header["arrays"].insert(0, ["state_hashes", "int32", "states"])
    content = json.dumps(header | {"tiers": [{"name": "cpu"}]}).encode() + b"\n"
    for number, states in enumerate([3, 0, 1]):
        times, counts = (number, number + 2, number + 5), (33, 1, 16 * number, 0, 0, 2)
        entry = struct.pack("<QHQ3d6I", 99, states, number, *times, *counts)
        entry += struct.pack(f"<{states}i2q", *[-1] * states, 7, 8 + number)
        content += entry + struct.pack("<I", zlib.crc32(entry))
    recording = read_recording(save(tmp_path / "r", content))
    assert recording.trace.hashes.tolist() == [7, 8, 7, 9, 7, 10]
    assert recording.hit_tokens.tolist() == [0, 16, 32] and not recording.cut_short
    assert np.isnan(recording.first_token_seconds).all()


def test_a_priority_of_any_size_is_recorded(tmp_path):
    simulator = make_engine()
    simulator.reset(tangled_trace(0, 2), spec_of(POOL, PACED))
    events = simulator.advance(np.inf)
    recorder = Recorder(tmp_path / "r", 0, Shape(POOL // 16, 16), 2**20, None, 0.0, StepLimits())
    timelines = [Timeline(0, 0, 0, 0, 0, 0, priority, False) for priority in (10**30, -(10**30))]
    recorder.write(events.select(np.flatnonzero(events.records["kind"] == FINISH)), timelines, 0)
    recorder.close("done")
    recording = read_recording(recorder.path)
    assert sorted(recording.priorities.tolist()) == [1 - 2**63, 2**63 - 1]
    assert recording.step_limits == (None, None)
