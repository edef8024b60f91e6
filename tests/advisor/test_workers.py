"""The workers of `analyze` and `plan`, and the progress that they show."""

import math
import sys
import time
from functools import partial
from threading import Event

import pytest

from wakman import progress
from wakman.advisor.workers import working
from wakman.api import replay
from wakman.traffic import read_trace

KINDS = pytest.mark.parametrize(("count", "in_processes"), [(1, False), (2, False), (2, True)])


@KINDS
def test_results_keep_their_order_and_an_error_waits_until_it_is_asked_for(count, in_processes):
    with working(count, "runs", in_processes) as workers:
        failing = workers.start(partial(math.sqrt, -1))
        found = workers.run({number: partial(math.sqrt, number) for number in (9, 1, 4)})
        assert list(found.items()) == [(9, 3), (1, 1), (4, 2)]
        with pytest.raises(ValueError, match="domain"):
            failing()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_interrupt_ends_the_processes_and_drops_their_backlog():
    with pytest.raises(KeyboardInterrupt), working(2, "runs", in_processes=True) as workers:
        first = workers.start(int)
        for _ in range(20):
            workers.start(partial(time.sleep, 3600))
        first()
        raise KeyboardInterrupt


def test_one_worker_runs_a_job_once_and_only_if_it_is_needed():
    ran = []
    with working(1, "runs") as workers:
        needed, _ = (workers.start(partial(ran.append, name)) for name in ("needed", "spare"))
        needed(), needed()
    assert ran == ["needed"]


def test_the_clock_runs_with_no_terminal_and_while_no_job_ends(monkeypatch):
    drawn = Event()

    class Log:
        def write(self, text):
            if "Simulating: 0 runs done" in text:
                drawn.set()

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr("sys.stderr", Log())
    with working(1, "runs"):
        assert drawn.wait(60)


def test_a_notebook_sees_that_a_long_read_or_replay_goes_on(monkeypatch, tmp_path, capsys):
    path = tmp_path / "log.jsonl"
    path.write_text('{"timestamp": 0, "input_length": 32, "output_length": 1, "hash_ids": [1, 2]}')
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    replay(read_trace(path))
    assert not capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    replay(read_trace(path))
    told = capsys.readouterr().err
    assert "Reading the trace [00:00]" in told and "Replaying [00:00]" in told
