"""Admission policies by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from wakman.admission.policies.caps import Aimd, Cap, ThunderAgent
from wakman.admission.policies.orders import CachedFirst, Fcfs, LeastWork
from wakman.admission.policies.reserve import Reserve
from wakman.admission.policies.steered import Steered
from wakman.admission.policy import AdmissionPolicy
from wakman.errors import WakmanError, unknown
from wakman.extensions import claim_name
from wakman.names import with_parameters

AdmissionClass = TypeVar("AdmissionClass", bound=type[AdmissionPolicy])

ADMISSIONS: dict[str, type[AdmissionPolicy]] = {
    "fcfs": Fcfs,
    "cached_first": CachedFirst,
    "least_work": LeastWork,
    "reserve": Reserve,
    "steered": Steered,
    "cap": Cap,
    "aimd": Aimd,
    "thunder_agent": ThunderAgent,
}
BUILT_IN_ADMISSIONS = tuple(ADMISSIONS)


def register_admission(name: str) -> Callable[[AdmissionClass], AdmissionClass]:
    """Register an admission policy, so that an arm can name it as in `lru+NAME`.

    Args:
        name: The policy's name, which no built-in policy may have.

    Returns:
        A decorator for a subclass of `AdmissionPolicy`.

    Raises:
        WakmanError: If the decorator gets another class, or the name cannot be used.
    """

    def register(policy_class: AdmissionClass) -> AdmissionClass:
        if not (isinstance(policy_class, type) and issubclass(policy_class, AdmissionPolicy)):
            raise WakmanError(f"the admission policy {name} must be a subclass of AdmissionPolicy")
        claim_name("admission policy", name, BUILT_IN_ADMISSIONS)
        ADMISSIONS[name] = policy_class
        return policy_class

    return register


@dataclass(frozen=True)
class Admission:
    """An admission policy with its parameters. Call the instance to build the policy.

    Args:
        policy: The name of a built-in or registered admission policy.
        parameters: The keywords for the policy's class.

    Raises:
        WakmanError: If no policy has that name, or the policy refuses the parameters.
    """

    policy: str
    parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.policy not in ADMISSIONS:
            raise unknown("admission policy", self.policy, ADMISSIONS)
        try:
            self()
        except TypeError as error:
            known = inspect.signature(ADMISSIONS[self.policy]).parameters
            raise WakmanError(
                f"cannot build {self.name}: {error}; its parameters: {', '.join(known) or 'none'}"
            ) from error

    @cached_property
    def name(self) -> str:
        return with_parameters(self.policy, self.parameters)

    def __call__(self) -> AdmissionPolicy:
        return ADMISSIONS[self.policy](**self.parameters)
