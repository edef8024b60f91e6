"""A recording that rotates within a total size."""

import shutil

import numpy as np
import pytest
from recorded import SECRET, record

from wakman.cache.size import Shape
from wakman.errors import WakmanError
from wakman.traffic.reading.reader import read_traffic
from wakman.traffic.recording.recorder import Recorder, StepLimits


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_its_parts_read_as_the_one_file_that_they_would_have_been(tmp_path):
    record(tmp_path / "whole", 300, secret=SECRET)
    record(tmp_path / "parts" / "r.rec", 300, 4000, SECRET, total_bytes=2**30)
    (whole,), parts = read_traffic(tmp_path / "whole").replicas, read_traffic(tmp_path / "parts")
    (joined,), count = parts.replicas, len(list((tmp_path / "parts").iterdir()))
    assert count > 11 and f"its parts 1 to {count} are read as one" in parts.findings[-1]
    for name in ("arrival", "prompt_tokens", "hashes", "hold_seconds"):
        assert np.array_equal(getattr(whole.trace, name), getattr(joined.trace, name))


@pytest.mark.parametrize("total", [5000, 20_000, 33_333])
def test_it_keeps_the_latest_requests_within_the_total_across_restarts(tmp_path, total):
    for _ in range(3):
        recorder, _ = record(tmp_path / "r.rec", 400, total_bytes=total)
        assert recorder.report()["requests"] == 400 and total / 2 < size_of(tmp_path) <= total
    (kept,) = read_traffic(tmp_path).replicas
    assert recorder.path.exists() and 0 < len(kept.trace) < 400


def test_it_deletes_nothing_but_its_own_parts(tmp_path):
    record(tmp_path / "r.rec")
    record(tmp_path / "r.rec", engine=1, total_bytes=2**20)
    record(tmp_path / "r.old.rec", total_bytes=2**20)
    (tmp_path / "r.2.rec").write_text("notes")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    record(tmp_path / "r.rec", 400, total_bytes=10_000)
    assert {file: file.read_bytes() for file in before} == before


def test_it_spares_the_part_that_another_server_is_writing(tmp_path):
    quiet = Recorder(tmp_path / "r.rec", 0, Shape(8, 16), 4000, None, 0.0, StepLimits(), 10_000)
    record(tmp_path / "r.rec", 400, total_bytes=10_000)
    assert quiet.path.exists() and not (tmp_path / "r.2.rec").exists()
    quiet.close("done")


def test_engines_and_starts_stay_apart(tmp_path):
    for engine in (0, 1, 0):
        record(tmp_path / "r.rec", 100, 4000, SECRET, engine, total_bytes=2**30)
    assert [len(each.trace) for each in read_traffic(tmp_path).replicas] == [100] * 3


def test_a_lone_a_missing_and_a_doubled_part_are_told(tmp_path):
    record(tmp_path / "r.rec", 100, 4000, total_bytes=2**30)
    assert "part 2 of a recording that rotates" in read_traffic(tmp_path / "r.2.rec").findings[-1]
    (tmp_path / "r.2.rec").unlink()
    assert "1 of those parts are missing" in read_traffic(tmp_path).findings[-1]
    shutil.copy(tmp_path / "r.rec", tmp_path / "copy.rec")
    with pytest.raises(WakmanError, match="are the same part"):
        read_traffic(tmp_path)


def test_a_total_that_holds_no_header_is_refused(tmp_path):
    with pytest.raises(WakmanError, match="100 bytes is too small"):
        record(tmp_path / "r.rec", total_bytes=100)
