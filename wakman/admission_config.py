"""The gate's settings. They stand apart from it, since a server reads them before numba loads."""

from dataclasses import dataclass, fields
from typing import Any

from wakman.errors import require_positive


@dataclass(frozen=True, kw_only=True)
class AdmissionConfig:
    """The settings of admission, which reach the gate whole.

    Each field is also a key of the command line, a keyword of the environment, and a `WAKMAN_`
    variable of a server. Compiled code reads the fields, so each is a number or a boolean.
    """

    max_hold: float = 300.0
    """No policy may hold a request, or let later ones pass it, for more seconds than this."""

    def __post_init__(self) -> None:
        require_positive("max_hold", self.max_hold, or_zero=True)
        for each in fields(AdmissionConfig):
            if each.type is float:  # For an int in its place, the gate would be compiled again.
                object.__setattr__(self, each.name, float(getattr(self, each.name)))


def admission_of(settings: Any) -> AdmissionConfig:
    """Return just the fields of admission, from settings that have others too."""
    return AdmissionConfig(**{f.name: getattr(settings, f.name) for f in fields(AdmissionConfig)})
