"""The gate's settings. They stand apart from it, since a server reads them before numba loads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from wakman.errors import WakmanError, require_positive, unknown

AUTO = "auto"
ANY_TOKENS = 2**30
"""No prompt or reply has more tokens, so this stands for no limit."""
KEEP_ALIVE_SECONDS = 5.0
"""With admission on, no stream is silent for longer than this."""
HOLD_BUCKETS = (1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 60.0, 120.0, 300.0, 600.0, 1200.0, 2400.0)
"""The upper bounds of the histogram of holds, in seconds. One more bucket has the rest."""


@dataclass(frozen=True, kw_only=True)
class AdmissionConfig:
    """The settings of admission, which reach the gate whole.

    Each field is also a key of the command line, a keyword of the environment, and a `WAKMAN_`
    variable of a server.
    """

    max_hold: Any = AUTO
    """No policy may hold a request, or let later ones pass it, for more seconds than this. With
    `auto`, each request has its own bound: about twice its wait under stock vLLM, or 5 s."""
    tenant_weights: Any = field(default=None, hash=False)
    """By a tenant's name, its share of an overloaded engine. A tenant that is not named has 1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_hold", max_hold_of(self.max_hold))
        object.__setattr__(self, "tenant_weights", _checked_weights(self.tenant_weights) or None)

    def weights_of(self, tenants: Sequence[str]) -> list[float]:
        """Return the weights of these tenants, among which must be all that have one."""
        weights = self.tenant_weights or {}
        for name in weights.keys() - set(tenants):
            raise unknown("tenant in tenant_weights", name, [each for each in tenants if each])
        return [weights.get(name, 1.0) for name in tenants]


def _checked_weights(given: Any) -> dict[str, float]:
    """Return the weights by name, from a mapping or its JSON."""
    try:
        items = (json.loads(given) if isinstance(given, str) else given or {}).items()
        weights = {str(name): float(weight) for name, weight in items}
    except (AttributeError, TypeError, ValueError):
        # The names may be secrets, so the message leaves them out.
        raise WakmanError('tenant_weights must give numbers by name, as {"a": 3} does') from None
    for weight in weights.values():
        require_positive("each of tenant_weights", weight)
    return weights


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
