"""The registry of eviction policies, and the arms that pair one with an admission policy."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, TypeVar

from wakman.admission.registry import Admission
from wakman.cache import table as tables
from wakman.cache.policy import ListeningPolicy, Policy
from wakman.cache.table import BlockTable
from wakman.errors import WakmanError, unknown
from wakman.extensions import claim_name
from wakman.names import ARM_SETS, OTHER_AGENTS, with_parameters
from wakman.policies.arm_names import parts_of

PolicyClass = TypeVar("PolicyClass", bound=type[Policy])

POLICIES: dict[str, type[Policy]] = {
    "lru": resolve_name("wakman.policies.lru:Lru"),
    "s3fifo": resolve_name("wakman.policies.s3fifo:S3Fifo"),
    "s3fifo_drain": resolve_name("wakman.policies.s3fifo_drain:S3FifoDrain"),
    "arc": resolve_name("wakman.policies.arc:Arc"),
    "lfu": resolve_name("wakman.policies.lfu:Lfu"),
    "sieve": resolve_name("wakman.policies.sieve:Sieve"),
    "lirs": resolve_name("wakman.policies.lirs:Lirs"),
    "slru": resolve_name("wakman.policies.slru:Slru"),
    "lhd": resolve_name("wakman.policies.lhd:Lhd"),
    "workload_aware": resolve_name("wakman.policies.workload_aware:WorkloadAware"),
    "tlru": resolve_name("wakman.policies.tlru:TailOptimizedLru"),
    "cost_idle": resolve_name("wakman.policies.cost_idle:CostOverIdle"),
    "return_time": resolve_name("wakman.policies.return_time.policy:ReturnTime"),
}
BUILT_IN_POLICIES = tuple(POLICIES)
BUILT_IN_AGENTS = {*POLICIES, *OTHER_AGENTS}
_RESERVED = BUILT_IN_AGENTS - {"lhd", "workload_aware", "tlru", "cost_idle"}
"""The agents' names that an extension cannot take. It may replace any other built-in policy."""


def claim_agent_name(kind: str, name: str) -> None:
    """Reserve a name for an extension's agent, and drop any built-in policy that it replaces."""
    claim_name(kind, name, _RESERVED)
    POLICIES.pop(name, None)


def register_policy(name: str) -> Callable[[PolicyClass], PolicyClass]:
    """Make a policy available by name, as an agent and in arms.

    Args:
        name: A letter, followed by letters, digits or underscores.

    Returns:
        A decorator for a subclass of `Policy`, which returns the class unchanged.

    Raises:
        WakmanError: From the decorator, if the name is malformed, or is another agent's.
    """

    def register(policy_class: PolicyClass) -> PolicyClass:
        claim_agent_name("policy", name)
        POLICIES[name] = policy_class
        return policy_class

    return register


@dataclass(frozen=True)
class Arm:
    """One choice of a selector: an eviction policy with its parameters, and any admission policy.

    Calling an arm with a `BlockTable` builds its eviction policy.

    Args:
        policy: The name of a built-in or registered eviction policy.
        parameters: The keywords that the policy's `__init__` takes after the table.
        admission: The admission policy. With None, requests start as in stock vLLM.

    Raises:
        WakmanError: If the policy is unknown or refuses the parameters, or `admission` is not an
            `Admission`.
    """

    policy: str
    parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)
    admission: Admission | None = None

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise unknown("policy", self.policy, POLICIES)
        if not isinstance(self.admission, Admission | None):
            raise WakmanError(f"an arm's admission must be an Admission, not {self.admission!r}")
        try:
            self(tables.view_of(tables.create(capacity=16, block_size=16)))
        except TypeError as error:
            known = list(inspect.signature(POLICIES[self.policy]).parameters)[1:]
            raise WakmanError(
                f"cannot build {self.name}: {error}; its parameters: {', '.join(known) or 'none'}"
            ) from error

    @cached_property
    def name(self) -> str:
        """The arm's name in commands and results, such as `return_time+reserve(seconds=30)`."""
        eviction = with_parameters(self.policy, self.parameters)
        return f"{eviction}+{self.admission.name}" if self.admission else eviction

    @cached_property
    def under_lru(self) -> "Arm":
        """The same arm, with LRU for its eviction policy."""
        return Arm("lru", {}, self.admission)

    @cached_property
    def eviction(self) -> "Arm":
        """The same arm, without its admission policy."""
        return Arm(self.policy, self.parameters) if self.admission else self

    def admitting_by(self, admission: Admission | None) -> "Arm":
        """Return the same arm, with this for its admission policy."""
        return Arm(self.policy, self.parameters, admission) if admission else self.eviction

    def __call__(self, table: BlockTable) -> Policy:
        return POLICIES[self.policy](table, **self.parameters)


LRU = Arm("lru")


def listens(arm: Arm) -> bool:
    made_by = POLICIES.get(arm.policy)  # An extension may have registered a function.
    return isinstance(made_by, type) and issubclass(made_by, ListeningPolicy)


def evictions_of(arms: Iterable[Arm]) -> list[Arm]:
    return list(dict.fromkeys(arm.eviction for arm in arms))


def names_admission(arms: Iterable[Arm]) -> bool:
    return any(arm.admission for arm in arms)


def names_an_arm(name: str) -> bool:
    """Tell whether an agent's name starts with a policy's, as the name of an arm does."""
    return re.split(r"\s*[+(]", name)[0] in POLICIES


ArmSpec = str | Arm | Mapping[str, Any]


def parse_arms(arms: str | Sequence[ArmSpec]) -> tuple[Arm, ...]:
    """Read a set's name, or a list of arms' names and `{policy: NAME, PARAMETER: VALUE}`."""
    if isinstance(arms, str) and arms in ARM_SETS:
        arms = ARM_SETS[arms]
    if isinstance(arms, str) or not isinstance(arms, Sequence) or not arms:
        raise unknown("arms", arms, [*ARM_SETS, "or a list of policies such as [lru,arc]"])
    parsed = tuple(parse_arm(arm) for arm in arms)
    names = [arm.name for arm in parsed]
    if len(set(names)) < len(names):
        raise WakmanError(f"arms must differ, but are {', '.join(names)}")
    return parsed


def parse_arm(arm: ArmSpec) -> Arm:
    if isinstance(arm, Arm):
        return arm
    parameters = dict(arm) if isinstance(arm, Mapping) else {"policy": arm}
    name = str(parameters.pop("policy", None))
    if "+" not in name and "(" not in name:
        return Arm(name, parameters)
    (policy, own), *rest = parts_of(name)
    return Arm(policy, own | parameters, Admission(*rest[0]) if rest else None)
