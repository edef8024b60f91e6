"""A model's KV cache as vLLM plans it, and its form in the JSON of `wakman doctor`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from wakman.cache.layout import Group, Layout, group_count, numbering, plan_layout
from wakman.errors import WakmanError
from wakman.versions import check_version

FORMAT, FORMAT_VERSION = "wakman-doctor", 1


class Manager(NamedTuple):
    """The settings that rebuild the manager of one of vLLM's cache groups, with no model."""

    name: str
    block_size: int
    params: dict[str, Any]


class Plan(NamedTuple):
    """The layout and the block size of a model's KV cache, and whether wakman can manage it."""

    groups: tuple[Group, ...]
    """The groups that cache blocks, in vLLM's order, or none if we cannot describe them."""
    block_bytes: int
    """The bytes of one block of the pool, on the GPU where a block is largest."""
    gpus: int = 1
    dense: bool = False
    reason: str = ""
    """The reason for which wakman would leave eviction stock, or an empty string."""
    can_observe: bool = False
    managers: tuple[Manager, ...] = ()
    """The managers of all groups, if vLLM made the plan."""
    connector: str = ""
    """The name of a KV connector whose hits we cannot model, if there is one."""
    is_replicated: bool = False
    """Whether all GPUs hold the same latent cache, of which a CPU tier keeps one copy."""
    max_model_len: int = 0
    """The most tokens that a request may have, or 0 if the answer does not tell."""

    @property
    def layout(self) -> Layout:
        if not self.groups:
            raise WakmanError(f"wakman cannot simulate this model, because {self.reason}")
        return plan_layout(self.groups, self.dense)

    @property
    def block_size(self) -> int:
        return self.groups[numbering(self.groups)[0]].block_size

    @property
    def token_bytes(self) -> float:
        """The bytes that one token of `cache.tokens` takes, over all groups and GPUs."""
        return self.block_bytes * self.gpus * group_count(self.layout) / self.block_size

    @property
    def cpu_token_bytes(self) -> float:
        return self.token_bytes / (self.gpus if self.is_replicated else 1)

    def described(self) -> dict[str, Any]:
        parts = {
            name: [each._asdict() for each in getattr(self, name)]
            for name in ("groups", "managers")
        }
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **self._asdict(), **parts}


def plan_from(described: Mapping[str, Any]) -> Plan:
    """Rebuild a plan from the JSON object that `Plan.described` gives."""
    check_version(described.get("format_version"), FORMAT_VERSION)
    described = {"max_model_len": 0, **described}
    try:
        plan = Plan(*(described[name] for name in Plan._fields))
        groups = tuple(Group(**group) for group in described["groups"])
        managers = tuple(Manager(**manager) for manager in described["managers"])
    except (KeyError, TypeError) as error:
        raise WakmanError(
            f"it is no whole answer of `wakman doctor MODEL --json`: {error}"
        ) from None
    if not all(type(size) is int and size > 0 for size in (plan.block_bytes, plan.gpus)):
        raise WakmanError("it tells of no cache; give `wakman doctor` a model that has one")
    if groups:
        plan_layout(groups)
    return plan._replace(groups=groups, managers=managers, reason=str(plan.reason or ""))
