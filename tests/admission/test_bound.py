"""`max_hold=auto`, which follows the wait that a request would have under stock vLLM."""

from dataclasses import replace

import hold_all  # noqa: F401
import numpy as np
import pytest
from small_collapse import AGENTS, PACEABLE, POOL_TOKENS, USERS
from stepping import served, strangers, times

from wakman.admission_config import AdmissionConfig
from wakman.experiments.service import service_of
from wakman.scripts.research.studies import harm
from wakman.traffic import generate
from wakman.traffic.load import Slo


def service(agent, users, **more):
    load = replace(USERS, users=users, seconds=7200)
    trace = generate(AGENTS, 0, timing=PACEABLE)
    engine = served(agent, trace, PACEABLE, POOL_TOKENS, load=load, **more)
    return service_of(engine, load, Slo()).columns, engine.gate and engine.stats()


@pytest.mark.parametrize("users", [24, 48, 96])
def test_the_gain_and_the_tail_hold_at_any_load_and_few_requests_fall_due(users):
    (stock, _), (ours, stats) = service("lru", users), service("auto", users)
    assert ours["turns"] > 2.2 * stock["turns"]
    assert 1.5 < ours["ttft_p99"] / stock["ttft_p99"] < 2.7
    assert stats.overdue < 0.05 * stats.held


def test_a_fixed_bound_that_is_shorter_than_stocks_queue_gains_nothing():
    assert service("auto", 96, max_hold=100)[0]["turns"] < 1.1 * service("lru", 96)[0]["turns"]


def test_on_a_quiet_server_the_bound_is_five_seconds():
    trace = strangers([0, 9], [8, 8], [40, 2])
    assert times(served("lru+hold_all", trace), "admitted") == [0, 14]


def test_the_oldest_wait_keeps_its_scale_of_five_minutes():
    trace = strangers([0, 1, 4], [8] * 3, [40, 2, 2])
    assert served("lru+hold_all", trace).stats().oldest_share == pytest.approx(3 / 300)


@pytest.mark.parametrize(("given", "kept"), [("auto", "auto"), (" AUTO", "auto"), ("45", 45.0)])
def test_max_hold_is_auto_or_a_number(given, kept):
    assert AdmissionConfig(max_hold=given).max_hold == kept


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_admission_harms_no_server_of_a_small_random_sample(seed):
    row = harm.run(seed)
    assert np.isfinite(row["work"]) and not harm.is_harmed(row), row
