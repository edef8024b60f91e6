"""What the API server reads from a call's headers, and how an engine then names its tenant."""

import hmac
import math
from hashlib import sha256
from types import SimpleNamespace

import pytest

from wakman.control.settings import parse_settings
from wakman.errors import WakmanError
from wakman.traffic.recording.tenants import tenant_name
from wakman.vllm.calls import tenant_in, timeout_in
from wakman.vllm.labels import Labels
from wakman.vllm.tenancy import Tenancy

HEADERS = [(b"x-team", b"blue"), (b"authorization", b"Bearer sk-1")]
HEADERS += [(b"x-team", b"red"), (b"authorization", b"Bearer sk-2")]  # A client has added these.


def test_the_least_of_the_timeouts_counts():
    headers = [
        (b"x-stainless-read-timeout", b"600.0"),
        (b"x-envoy-expected-rq-timeout-ms", b"15000"),
    ]
    assert [timeout_in(headers, default) for default in (None, 60, 9)] == [15, 15, 9]
    assert timeout_in([(b"x-stainless-timeout", b"7")], None) == 7 and timeout_in([], 60) == 60


@pytest.mark.parametrize(
    "text", [b"", b"soon", b"NOT_GIVEN", b"nan", b"-3", b"0", b"1e999", b"\xff"]
)
def test_a_malformed_timeout_is_ignored(text):
    assert timeout_in([(b"x-stainless-timeout", text)], None) == math.inf


@pytest.mark.parametrize(
    ("source", "plain", "keyed"),
    [
        ("salt", "pepper", "salt:pepper"),
        ("adapter", "sql", "adapter:sql"),
        ("header:X-Team", "blue", "header:blue"),
        ("api_key", "sk-1", f"api_key:{sha256(b'sk-1').hexdigest()}"),
    ],
)
def test_a_tenant_has_a_keyed_name_and_takes_its_weight_by_either_name(source, plain, keyed):
    labels = Labels(tenant=tenant_in(HEADERS, source)).as_headers()
    adapter = SimpleNamespace(lora_name="sql")
    request = SimpleNamespace(trace_headers=labels, cache_salt="pepper", lora_request=adapter)
    name = hmac.digest(b"a secret", keyed.encode(), "sha256")[:6].hex()
    assert "sk-1" not in str(labels)
    for weights, weight in ({plain: 3}, 3), ({name: 2}, 2), ({"other": 3}, 1):
        tenancy = Tenancy("a secret", source, weights)
        assert tenant_name(tenant := tenancy.tenant_of(request)) == name
        assert tenancy.weight_of(tenant) == weight


def test_a_call_without_the_chosen_name_has_no_tenant():
    request = SimpleNamespace(trace_headers=None, cache_salt="pepper", lora_request=None)
    assert tenant_in([], "api_key") == tenant_in(HEADERS, "header:X-User") == ""
    assert tenant_name(Tenancy("a secret", "header:X-User", {}).tenant_of(request)) == "none"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tenant": "X-Team"}, "header:NAME"),
        ({"tenant_weights": '{"blue": 3}'}, "needs tenant"),
        ({"deadline": "0"}, "deadline"),
        ({"tenant_weights": "blue=3"}, "numbers by name"),
        ({"tenant": "salt", "max_tenants": "0"}, "tells no tenants apart"),
    ],
)
def test_a_bad_setting_names_its_cause(given, message):
    with pytest.raises(WakmanError, match=message):
        parse_settings(given)
