"""Writes settings as the words of a command, in Hydra's override grammar."""

import re
from collections.abc import Mapping
from typing import Any

PATHS = (
    *("out", "trace", "log", "model", "run", "runs", "init", "selector"),
    *("engine.model", "engine.url", "wandb.project", "wandb.entity", "wandb.group"),
)
"""The keys that are taken as typed, since the grammar would misread a comma, a bracket or `=`."""

GROUPS = ("experiment", "workload", "cache", "timing", "engine", "arms", "agent", "wandb")

_PLAIN = re.compile(r"(?!(?:null|true|false|inf|nan)$)[a-z/][\w./-]*", re.ASCII | re.IGNORECASE)


class Typed(str):
    """A value as it was typed on a command line, which the grammar has yet to read."""


def words_of(keys: Mapping[str, Any]) -> list[str]:
    """Return a word for each dotted key and its plain value."""
    return [f"{key}={text_of(key, value)}" for key, value in keys.items()]


def text_of(key: str, value: Any) -> str:
    """Write a key's value so that the command line reads it back with the same type."""
    is_verbatim = isinstance(value, Typed) or (isinstance(value, str) and key in (*PATHS, *GROUPS))
    return value if is_verbatim else _literal(uninterpolated(value))


def uninterpolated(value: Any) -> Any:
    """Escape each `${` in a plain value, which OmegaConf would take for an interpolation."""
    if isinstance(value, dict):
        return {key: uninterpolated(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(uninterpolated, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value


def quoted(text: str) -> str:
    """Quote some text. The grammar takes a backslash for an escape only before a quote."""
    return "'" + re.sub(r"(\\+)(?='|$)", r"\1\1", text).replace("'", r"\'") + "'"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else quoted(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    return "null" if value is None else str(value).lower()
