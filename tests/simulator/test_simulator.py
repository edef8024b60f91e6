from dataclasses import replace

import numpy as np
import pytest
from support import PACED, SERIAL, SHORT, SHORT_POOL, hits, spec_of, tangled_trace, trace_of

from wakman.cache.events import ADMIT, FINISH, PREEMPT, RESUME
from wakman.engines.settings import make_engine
from wakman.envs import Timing
from wakman.traffic import Trace, Turns, generate


def events_of(trace, cache_tokens, timing=PACED):
    engine = make_engine()
    engine.reset(trace, spec_of(cache_tokens, timing))
    return engine.advance(np.inf).records


def test_a_hit_is_the_leading_run_and_stops_one_token_short():
    assert hits("lru", trace_of("abc", "abc", "abx"), 400).tolist() == [0, 12, 8]
    assert hits("lru", trace_of("abc", "abc", extra_tokens=0), 400).tolist() == [0, 8]


def test_a_request_holds_its_blocks_for_the_prefill_and_each_output_token():
    admit, finish = events_of(trace_of("ab", output_tokens=100), 400)
    assert finish["time"] - admit["time"] == pytest.approx(0.2 + 100 * 0.02)
    assert finish["busy_blocks"] == (9 + 99) / 4


def test_a_request_waits_until_its_prompt_fits():
    records = events_of(trace_of("abcd", "wxyz", output_tokens=3, gap=0.01), 8 * 4)
    assert records["kind"].tolist() == [ADMIT, FINISH, ADMIT, FINISH]


def test_the_newest_request_is_preempted_and_its_hits_count_once():
    records = events_of(trace_of("ab", "ab", output_tokens=20, gap=0.01), 10 * 4)
    second = records[records["request"] == 1]
    assert second["kind"].tolist() == [ADMIT, PREEMPT, RESUME, FINISH]
    assert second["hit_tokens"].tolist() == [8, 0, 0, 0]


def test_a_request_too_large_is_counted_and_the_rest_are_served():
    engine = make_engine()
    assert hits("lru", trace_of("ab", "abcdefgh", "ab"), 16, engine=engine).tolist() == [0, 0, 8]
    assert engine.clients.rejected == 1 and engine.done


@pytest.mark.parametrize("agent", ["lru", "belady", "wakman", "ppo"])
def test_a_trace_of_which_nothing_fits_still_ends(agent):
    engine = make_engine()
    assert hits(agent, trace_of("abc", "abc", gap=1000), 4, engine=engine).tolist() == [0, 0]
    assert engine.clients.rejected == 2


@pytest.mark.parametrize("timing", [SERIAL, PACED], ids=lambda timing: timing.name)
def test_the_length_of_a_step_changes_nothing(timing):
    trace, engine = tangled_trace(1, count=3000), make_engine()
    engine.reset(trace, spec_of(768, timing))
    steps = [engine.advance(until).records for until in [*np.arange(0, 500, 0.7), np.inf]]
    assert np.concatenate(steps).tolist() == events_of(trace, 768, timing).tolist()


def test_only_replies_that_return_intact_are_hit():
    def total(replies, timing):
        trace = generate(replace(SHORT, replies=replies), 0, "0-100-0")
        return hits("lru", trace, 10 * SHORT_POOL, timing).sum()

    assert total("intact", PACED) > 1.1 * total("rewritten", PACED)
    assert total("intact", SERIAL) == total("rewritten", SERIAL)


def test_more_preemptions_than_the_log_has_room_for_lose_no_event(monkeypatch):
    trace = tangled_trace(0, gap=0.1)
    whole = events_of(trace, 512)
    monkeypatch.setattr("wakman.simulator.simulation._SPARE_EVENTS", 1)
    assert len(whole) > 2 * len(trace) + 1 and events_of(trace, 512).tolist() == whole.tolist()


def test_a_request_that_is_preempted_before_its_first_token_gains_none():
    # The first needs a third block at 0.3 s, while the second is still in its prefill.
    trace = Trace([0, 0.25], [7, 5], [9, 1], [1, 2, 3, 4, 5], 4)
    records = events_of(trace, 16, Timing("paced", 0.2, 0.05))
    second = records[records["request"] == 1]
    assert second["kind"].tolist() == [ADMIT, PREEMPT, RESUME, FINISH]
    assert second["generated_tokens"].tolist() == [0, 0, 0, 1]
    assert second["computed_tokens"].tolist() == [5, 5, 5, 5]


def test_events_number_requests_by_admission_and_ids_stay_with_their_requests():
    trace = trace_of("a", "ab", "abc")
    trace = replace(
        trace, turns=Turns(np.array([-1, 0, -1]), np.array([0, 5.0, 0]), np.full(3, -1))
    )
    engine = make_engine()
    engine.reset(trace, spec_of(64, Timing("batched")))
    admissions = engine.advance(np.inf).records[::2]
    assert admissions["request"].tolist() == [0, 1, 2]
    assert admissions["prompt_tokens"].tolist() == [5, 13, 9]
    assert engine.hit_tokens.tolist() == [0, 8, 4]
