"""Reads an arm as its name writes it, such as `return_time+reserve(seconds=30)`."""

import ast
import re
from contextlib import suppress
from typing import Any

from wakman.errors import WakmanError

_PART = r"(\w+)\s*(?:\(([^()]*)\))?"
_ARM = re.compile(rf"\s*{_PART}\s*(?:\+\s*{_PART}\s*)?", re.ASCII)

Part = tuple[str, dict[str, Any]]


def parts_of(name: str) -> list[Part]:
    """Return the eviction policy and any admission policy, each with its parameters."""
    if not (match := _ARM.fullmatch(name)):
        raise WakmanError(
            f"cannot read the arm {name!r}; write EVICTION or EVICTION+ADMISSION, as in "
            "return_time+reserve(seconds=30)"
        )
    pairs = (match.group(1, 2), match.group(3, 4))
    return [(policy, _parameters(text or "", name)) for policy, text in pairs if policy]


def _parameters(text: str, name: str) -> dict[str, Any]:
    parameters = {}
    for setting in filter(str.strip, text.split(",")):
        key, is_set, value = map(str.strip, setting.partition("="))
        if not (is_set and key.isidentifier() and value) or key in parameters:
            raise WakmanError(f"in the arm {name!r}, give each parameter once, as KEY=VALUE")
        parameters[key] = {"true": True, "false": False}.get(value, value)
        with suppress(ValueError, TypeError, SyntaxError):  # Any other value stays text.
            parameters[key] = ast.literal_eval(value)
    return parameters
