"""A server tells its hits against LRU's by type of request and by tenant."""

import hmac

import numpy as np
import pytest
from support import PACED, spec_of

from wakman import WakmanError
from wakman.cache.events import ADMIT, FINISH
from wakman.cache.size import Shape
from wakman.control.controller import OperatorCommand
from wakman.control.live import LiveControl
from wakman.control.samples import Sample, Visit
from wakman.control.settings import parse_settings
from wakman.control.turn_types import TurnTypes
from wakman.engines.sim_engine import SimEngine
from wakman.selection import Auto
from wakman.traffic import Workload, generate
from wakman.traffic.kinds import SINGLE, find_predecessors, infer_kinds
from wakman.traffic.recording.tenants import TenantKeyer, tenant_name
from wakman.vllm.metrics import render

BLOCK = 16


class Server:
    """Hands `LiveControl` requests that each take a second."""

    def __init__(self, max_tenants=2):
        self.live = LiveControl(Shape(1000, BLOCK), OperatorCommand(Auto(["lru"])), 0, max_tenants)
        self.now = self.number = 0

    def serve(self, keys, pause=1, hit_blocks=0, tenant=0, waited=0):
        self.now += pause + waited
        visit = Visit(self.number, self.now - waited, self.now, 0, True, tenant=tenant)
        tokens = len(keys) * BLOCK + 1
        samples = [
            Sample((time, kind, self.number, tokens, 0, tokens, hits, 0), np.array(keys), visit, 0)
            for time, kind, hits in [
                (self.now, ADMIT, hit_blocks * BLOCK),
                (self.now + 1, FINISH, 0),
            ]
        ]
        self.now, self.number = self.now + 1, self.number + 1
        self.live.digest(samples, self.now)

    def requests(self, key):
        return {name: sums["requests"] for name, sums in self.live.report()[key].items()}


def test_each_type_has_its_own_hits_and_those_of_lru():
    server = Server()
    for blocks, hit_blocks in [(10, 0), (20, 10), (30, 5)]:
        server.serve(range(100, 100 + blocks), pause=2, hit_blocks=hit_blocks, waited=50)
    for blocks in (10, 40):
        server.serve(range(200, 200 + blocks), pause=60)
    sums = {name: list(each.values()) for name, each in server.live.report()["types"].items()}
    assert sums == {
        "first-turn": [2, 20 * BLOCK + 2, 0, 0],
        "multi-turn": [1, 40 * BLOCK + 1, 0, 10 * BLOCK],
        "agentic": [2, 50 * BLOCK + 2, 15 * BLOCK, 30 * BLOCK],
    }
    text = render([{"engine": 0, **server.live.report()}]).decode()
    assert 'wakman_type_lru_hit_tokens_total{engine="0",type="agentic"} 480.0' in text
    assert 'wakman_tenant_hit_tokens_total{engine="0",tenant="none"} 240.0' in text


def test_a_long_shared_prompt_misleads_just_once():
    server = Server()
    for number in range(20):
        server.serve([*range(1, 200), *range(1000 + 30 * number, 1001 + 31 * number)])
    assert server.requests("types")["first-turn"] == 19


def test_live_types_agree_with_those_inferred_afterwards():
    trace = generate(Workload(seconds=900), 7, "30-30-40")
    engine = SimEngine()
    engine.reset(trace, spec_of(524_288, PACED))
    events = engine.advance(np.inf)
    # A server's hashes are random.
    events = events._replace(hashes=events.hashes * 0x1E3779B97F4A7C15 >> 2)
    types = TurnTypes(engine.shape).follow(
        events, events.records["hit_tokens"].copy(), np.zeros(len(events.records))
    )
    expected = np.where(find_predecessors(trace)[1], infer_kinds(trace).kinds, SINGLE)
    assert np.bincount(expected).min() > 100
    assert np.mean(types[events.records["kind"] == ADMIT] == expected) > 0.95


def test_tenants_that_stay_get_names_until_there_is_no_room():
    server = Server(max_tenants=2)
    for number in range(30):
        for tenant in (1000 + number, 0, 1, 2, 3):
            server.serve([tenant + 1], tenant=tenant)
    named = {"000000000001": 11, "000000000002": 11}
    assert server.requests("tenants") == {"other": 30 + 19 + 19 + 30, "none": 30, **named}


def test_a_tenants_name_is_keyed_as_the_manual_says():
    key = TenantKeyer("a secret")
    assert (
        tenant_name(key("salt", "acme"))
        == hmac.digest(b"a secret", b"salt:acme", "sha256")[:6].hex()
    )
    others = {key("adapter", "acme"), key("salt", "\ud800"), TenantKeyer("another")("salt", "acme")}
    assert len(others | {key("salt", "acme")}) == 4


@pytest.mark.parametrize("value", ["-1", "2.5", "many", True])
def test_the_bound_on_tenants_is_a_whole_number(value):
    assert parse_settings({"max_tenants": "0"}).max_tenants == 0
    with pytest.raises(WakmanError, match="max_tenants must be a whole number"):
        parse_settings({"max_tenants": value})
