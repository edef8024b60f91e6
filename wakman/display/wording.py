"""Formats durations, sizes, numbers and model names for the advisor's text."""

from pathlib import Path

import numpy as np

_HOUR = 3600


def duration(seconds: float) -> str:
    if seconds >= 2 * _HOUR:
        return f"{seconds / _HOUR:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 180 else f"{figure(seconds, 2)} s"


def figure(value: float, digits: int = 3) -> str:
    if value >= 10**digits:
        return f"{value:,.0f}"
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def size(tokens: int, token_bytes: float | None) -> str:
    memory = f" ({figure(tokens * token_bytes / 2**30)} GiB)" if token_bytes else ""
    return f"{tokens:,} tokens{memory}"


def served_name(model: str | None) -> str:
    """Return the model's name for the command to paste. A config alone does not tell it."""
    if model is None or Path(model).suffix.lower() == ".json":
        return "MODEL"
    return f"./{model}" if model.startswith("-") else model
