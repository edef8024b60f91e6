"""Reaches into the values of a logged row, which loggers nest and pack in many ways."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any
from unicodedata import normalize

from wakman.errors import WakmanError
from wakman.traffic.reading import limits
from wakman.traffic.reading.fields import plain_name

Object = dict[str, Any]


def unpacked(value: Any) -> Any:
    """Parse the value if it is JSON within a string, as loggers often keep it."""
    if not isinstance(value, str):
        return value
    brackets = value.count("{") + value.count("[")
    if brackets > limits.MAX_BRACKETS:
        raise WakmanError(f"a field is over the limit of {limits.MAX_BRACKETS:,} objects and lists")
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return value
    if brackets > limits.MAX_NESTING and limits.is_too_deep(parsed):
        raise WakmanError(f"a field is nested beyond the limit of {limits.MAX_NESTING} levels")
    return parsed


def lowered(value: Any) -> Object:
    """Return an object with its keys in lower case. Anything else gives an empty one."""
    found = unpacked(value)
    return {k.strip().lower(): v for k, v in found.items()} if isinstance(found, dict) else {}


def word(value: Any) -> str:
    """Return a name with its case and punctuation taken out, so that spellings of it are equal."""
    return plain_name(normalize("NFKC", str(value or "")[:100]))


def within(outer: Object, keys: Iterable[str]) -> Object:
    """Return the first object under one of these keys, or else the outer one."""
    for key in keys:
        if isinstance(inner := unpacked(outer.get(key)), dict):
            return lowered(inner)
    return outer


def first(values: Object, *keys: str) -> Any:
    """Return the first of these that is given. A table has an empty cell for one that is not."""
    return next((values[key] for key in keys if values.get(key) not in (None, "")), None)


def present(values: Object, *keys: str) -> Object:
    return {key: values[key] for key in keys if values.get(key) is not None}


def objects(value: Any) -> list[Object]:
    """Return a list's objects, for a look at them. Whatever uses the list checks the rest."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def all_objects(name: str, value: Any) -> list[Object]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise WakmanError(f"{name} must be a list of objects")
    return value


def as_text(value: Any) -> str:
    """Return text as it is, and anything else as the JSON that a client would have sent."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def digest_of(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
