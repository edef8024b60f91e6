"""The gate's settings. They stand apart from it, since a server reads them before numba loads."""

from dataclasses import dataclass, fields
from typing import Any

from wakman.errors import WakmanError, require_positive

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class AdmissionConfig:
    """The settings of admission, which reach the gate whole.

    Each field is also a key of the command line, a keyword of the environment, and a `WAKMAN_`
    variable of a server.
    """

    max_hold: Any = AUTO
    """No policy may hold a request, or let later ones pass it, for more seconds than this. With
    `auto`, each request has its own bound: about twice its wait under stock vLLM, or 5 s."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_hold", max_hold_of(self.max_hold))


def max_hold_of(value: object) -> float | str:
    """Return `auto` or a number of seconds, either of which may be given as text."""
    if str(value).strip().lower() == AUTO:
        return AUTO
    try:
        seconds = float(str(value))
    except ValueError:
        raise WakmanError(f"max_hold must be auto or a number of seconds, not {value!r}") from None
    require_positive("max_hold", seconds, or_zero=True)
    return seconds


def hold_in_words(max_hold: float | str) -> str:
    """Return the words that end "a request may be held for"."""
    return "about twice its wait under stock vLLM" if max_hold == AUTO else f"up to {max_hold:g} s"


def admission_of(settings: Any) -> AdmissionConfig:
    """Return just the fields of admission, from settings that have others too."""
    return AdmissionConfig(**{f.name: getattr(settings, f.name) for f in fields(AdmissionConfig)})
