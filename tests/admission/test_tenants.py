"""How tenants share an overloaded engine, in the simulator."""

import json
from dataclasses import replace

import numpy as np
import pytest
from small_collapse import AGENTS, PACEABLE, POOL_TOKENS, USERS
from stepping import served, strangers

from wakman import WakmanError, api
from wakman.admission_config import AdmissionConfig
from wakman.envs import Costs, Timing
from wakman.experiments.runs.tables import read_table
from wakman.experiments.service import service_of, tenants_served
from wakman.traffic import generate
from wakman.traffic.load import Slo

ONE_SEAT = Timing("batched", costs=Costs(0.1, 0, 0.01, 0, 0), max_num_seqs=1)
OLDEST = "lru+cap(limit=99)"


def order_of(tenants, agent=OLDEST, priorities=None, **weights):
    """Return the tenants in the order of their starts. All come while the engine is busy."""
    arrival = [0, 10, 20, *(20.5 + np.arange(len(tenants)) / 100)]
    trace = strangers(arrival, [100, 300, 600] + [200] * len(tenants), [3] * len(arrival))
    names = dict(enumerate("abc"))
    trace = replace(
        trace, tenants=[-1] * 3 + ["abc".index(name) for name in tenants], tenant_names=names
    )
    trace = replace(trace, priorities=priorities and [0] * 3 + priorities)
    admission = AdmissionConfig(max_hold=1000, tenant_weights=weights)
    starts = served(agent, trace, ONE_SEAT, 10**5, admission=admission).waiting.progress["admitted"]
    return "".join(tenants[place] for place in np.argsort(starts[3:]))


def test_the_tenant_with_the_least_service_goes_first():
    assert order_of("a" * 12 + "b" * 3)[:8].count("b") == 3


def test_weights_set_the_shares():
    assert 14 <= order_of("a" * 20 + "b" * 20, b=3)[:20].count("b") <= 16
    assert 4 <= order_of("a" * 20 + "b" * 20, a=3)[:20].count("b") <= 6


@pytest.mark.parametrize("agent", ["lru", "lru+fcfs"])
def test_stock_admission_knows_no_tenants(agent):
    assert order_of("aaaaaabb", agent) == "aaaaaabb"


def test_no_tenant_passes_a_more_urgent_request():
    assert order_of("aaaaaabb", priorities=[0] * 4 + [1] * 4)[:5] == "aaaab"


def test_a_small_tenant_keeps_much_of_its_service_beside_a_large_one():
    def turns(users, tenants=None):
        load = replace(USERS, users=users, tenants=tenants)
        engine = served("auto", trace, PACEABLE, POOL_TOKENS, load=load)
        counted, columns = service_of(engine, load, Slo())
        firsts = np.count_nonzero(counted & (engine.waiting.progress["user"] < 2))
        assert not tenants or next(tenants_served(engine, counted, Slo()))[2]["turns"] == firsts
        return firsts, columns["turns"]

    trace = generate(AGENTS, 0, timing=PACEABLE)
    (_, total), (fair, fair_total) = turns(36), turns(36, [2, 34])
    assert fair > 2 * total * 2 / 36 and fair_total > 0.93 * total


def test_a_logs_tenants_are_served_by_their_names(tmp_path):
    def compare(**weights):
        given = {
            "timing": "batched",
            "agents": [OLDEST],
            "arms": ["lru"],
            "seeds": [0],
            "workers": 1,
        }
        given |= {"block_size": 512, "time_unit": "s", "report": False, "overwrite": True}
        api.compare(
            trace=log,
            cache={"tokens": 40_000},
            **given,
            tenant_weights=weights,
            out=tmp_path / "run",
        )
        return {
            row["tenant"]: row["ttft_max"] for row in read_table(tmp_path / "run" / "tenants.csv")
        }

    rows = [
        {
            "timestamp": number / 2,
            "input_length": 30_720,
            "output_length": 5,
            "tenant": ("007.com", "=b")[number % 2],
        }
        | {"hash_ids": list(range(60 * number, 60 * number + 60))}
        for number in range(60)
    ]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    even, weighted = compare(), compare(**{"007.com": 9})
    assert len(even) == 2 and weighted["007.com"] < 0.6 * even["007.com"]
    with pytest.raises(WakmanError, match="unknown tenant in tenant_weights 'c'"):
        compare(c=2)


@pytest.mark.parametrize("weights", ["a=3", [3], {"a": "much"}, {"a": 0}, {"a": float("nan")}])
def test_a_weight_is_a_positive_number(weights):
    with pytest.raises(WakmanError, match="tenant_weights"):
        AdmissionConfig(tenant_weights=weights)
