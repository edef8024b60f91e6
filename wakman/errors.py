"""Errors that the user can put right."""

import math
from collections.abc import Iterable
from importlib.util import find_spec
from numbers import Integral


class WakmanError(ValueError):
    """Input that wakman refuses, with a message that names the cause.

    The command line prints the message alone, with no traceback.
    """


class NoRequestError(WakmanError):
    """A draw of a workload has come out empty, which a short one may do by chance."""


class PolicyError(WakmanError):
    """A policy broke its contract."""


class InterruptedRunError(WakmanError):
    """An earlier error left a simulation half changed."""

    def __init__(self) -> None:
        super().__init__("an earlier step was cut short by an error; reset first")


class UnplannedError(WakmanError):
    """A model's cache cannot be planned here, though vLLM may well serve the model."""


class SetupError(WakmanError):
    """What is installed or named cannot do the job, though the input may be sound."""


class FailedCheckError(WakmanError):
    """The input was sound, and the answer to what the user asked is no."""


def unknown(what: str, name: object, choices: Iterable[str]) -> WakmanError:
    return WakmanError(f"unknown {what} {name!r}; choose from: {', '.join(choices)}")


def one_line(error: BaseException) -> str:
    """Return another library's message, made fit to end one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def require_positive(name: str, value: float, *, or_zero: bool = False) -> None:
    if value is None or isinstance(value, str):
        raise WakmanError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not or_zero):
        raise WakmanError(f"{name} must be {'0 or more' if or_zero else 'above 0'}, not {value}")


def check_patience(guard_seconds: float | None) -> None:
    if guard_seconds is not None:
        require_positive("guard_seconds", guard_seconds, or_zero=True)


def whole_number(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise WakmanError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise WakmanError(f"{name} must be a {kind.__name__}, not {value!r}")


def require_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise WakmanError(f"{name} must be between 0 and 1, not {value}")


def require_extra(module: str, extra: str, purpose: str) -> None:
    require_module(module, f"'wakman[{extra}]'", purpose)


def require_module(module: str, requirement: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise WakmanError(f"{purpose} needs {module}; run: pip install {requirement}")
