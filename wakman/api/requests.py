"""Turns a verb's Python keywords, with our own objects among them, into a request."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any

import numpy as np

from wakman.cache.layout import Layout, fields_of
from wakman.cache.tier import CpuTier
from wakman.conf.words import text_of
from wakman.engines.settings import EngineSettings
from wakman.errors import WakmanError, require_type
from wakman.policies import Arm
from wakman.scripts.hydra_bridge.grammar import Request
from wakman.traffic import Trace, Workload
from wakman.traffic.costs import Costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.generating.workload import BUILT_IN_WORKLOADS
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing

_OBJECTS = {
    "workload": Workload,
    "timing": Timing,
    "engine": EngineSettings,
    "load": Load,
    "slo": Slo,
    "fleet": Fleet,
}


def request_of(verb: str, keywords: Mapping[str, Any]) -> Request:
    keys: dict[str, Any] = {}
    objects, sweep, trace = {}, None, None
    for name, value in keywords.items():
        if name == "sweep":
            sweep = {key: _sweep_text(key, each) for key, each in _dotted(value or {})} or None
        elif name == "trace" and isinstance(value, Trace):
            trace = value.snapshot()
            keys[name] = f"<Trace {_digest(trace)}>"
        elif name in ("layout", "tier"):
            keys |= {f"cache.{key}": _plain(item) for key, item in _cache_keys(name, value).items()}
        elif name == "tenant_weights":  # A tenant's name may have a dot.
            keys[name] = _plain(value)
        elif name in _OBJECTS and is_dataclass(value):
            require_type(name, value, _OBJECTS[name])
            objects[name] = _plain(value)
            if choice := _choice_of(value):
                keys[name] = choice
        else:
            keys |= {key: _plain(item, key) for key, item in _dotted({name: value})}
    return Request(verb, keys, sweep, objects=objects, trace=trace)


def _choice_of(value: Any) -> str | None:
    """Return the option of its group that an object starts from, if it belongs to a group."""
    if not isinstance(value, Workload):
        return getattr(value, "name", None)
    value.check_name()
    # Keys can add to a built-in workload's ablations, but cannot take one away.
    is_built_in = value.name in BUILT_IN_WORKLOADS and value.name != "ablations"
    return value.name if is_built_in and value.suite == Workload(value.name).suite else "paper20"


def _cache_keys(name: str, value: Any) -> dict[str, Any]:
    if name == "layout":
        require_type(name, value, Layout)
        keys = fields_of(value)
        return {"groups": keys["groups"], "dense": keys["dense"]} if "groups" in keys else keys
    if value is None:
        return {}
    require_type(name, value, CpuTier)
    if value.policy is None:
        return {"cpu_tokens": value.tokens}
    require_type("a tier's policy", value.policy, Arm)
    return {"cpu_tokens": value.tokens, "cpu_policy": value.policy.name}


def _dotted(keywords: Mapping[str, Any], outer: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in keywords.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{outer}{key}.")
        else:
            yield f"{outer}{key}", value


def _plain(value: Any, key: str = "") -> Any:
    """Return a value as a config holds it: a number, text, or lists and dictionaries of those."""
    if isinstance(value, Arm):
        name = f"{value.policy}+{value.admission.name}" if value.admission else value.policy
        is_spelled = key != "arms" or not value.parameters
        value = value.name if is_spelled else {"policy": name, **value.parameters}
    elif isinstance(value, Costs):
        value = value._asdict()
    elif is_dataclass(value) and not isinstance(value, Trace | type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, Real):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item, key) for item in value]
    raise WakmanError(f"a setting must be a number, text, a path or a list of those, not {value!r}")


def _sweep_text(key: str, values: Any) -> str:
    if isinstance(values, str) and values.endswith(")"):  # Such as Hydra's `interval(0,1)`.
        return values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise WakmanError(f"the sweep must give {key} a list of values, not {values!r}")
    if not (plain := _plain(values, key)):
        raise WakmanError(f"the sweep must give {key} one value or more")
    return ",".join(text_of(key, value) for value in plain)


def _digest(trace: Trace) -> str:
    digest = hashlib.sha256()
    for field in fields(trace):
        value = getattr(trace, field.name)
        if isinstance(value, Mapping):
            value = np.array(repr(sorted(value.items()))) if value else None
        for array in value if isinstance(value, tuple) else () if value is None else [value]:
            digest.update(field.name.encode())
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
