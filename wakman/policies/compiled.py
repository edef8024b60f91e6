"""Runs a policy class under numba, from the same source that Python would run."""

import inspect
from collections import namedtuple
from collections.abc import Callable
from functools import wraps
from typing import Any

from numba import types
from numba.extending import overload_method

from wakman.jit import OPTIONS
from wakman.policies.base import Policy

_HOOKS = (
    Policy.start,
    Policy.on_release,
    Policy.on_claim,
    Policy.on_hit,
    Policy.on_store,
    Policy.evict,
)


class CompiledPolicy(Policy):
    """Declare the state as annotations on the class, and set it in `__init__`.

    Compiled hooks get a named tuple of that state as `self`, so whatever changes must live in an
    array. Subclasses from outside this package run interpreted, because the disk cache would not
    notice their edits.
    """

    def __init_subclass__(cls) -> None:
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, CompiledPolicy)]
        fields = [name for base in bases for name in inspect.get_annotations(base)]
        # numba cannot pass an empty named tuple, so the first field is a filler.
        state: Any = namedtuple(f"{cls.__name__}State", ["filler", *fields])  # type: ignore[misc]
        # The disk cache finds the class again by these names.
        state.__module__, state.__qualname__ = cls.__module__, f"{cls.__qualname__}.State"
        state.policy_class = cls  # type: ignore[attr-defined]
        cls.State = state  # type: ignore[attr-defined]

    def compiled(self) -> Any | None:
        if not type(self).__module__.startswith("wakman."):
            return None
        state = self.State  # type: ignore[attr-defined]
        return state(None, *(getattr(self, field) for field in state._fields[1:]))


def _expose(hook: Callable[..., None]) -> None:
    @wraps(hook)
    def implementation(self: Any, *arguments: Any) -> Any:
        policy_class = getattr(self.instance_class, "policy_class", None)
        return policy_class and getattr(policy_class, hook.__name__)

    overload_method(types.BaseNamedTuple, hook.__name__, jit_options=OPTIONS)(implementation)


for _hook in _HOOKS:
    _expose(_hook)
