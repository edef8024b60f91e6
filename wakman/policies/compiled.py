"""Runs a policy class under numba, from the same source that Python would run.

Each class becomes one C function, which the simulator, the shadows and the seam reach through a
`Handle`. So each of those is compiled once, and not once for every policy.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import overload_method

from wakman import pointers
from wakman.arrays import NONE, Int32s
from wakman.cache.table import BlockTable
from wakman.jit import OPTIONS, c_function, kernel, portable
from wakman.policies.base import Policy, Request

_START, _RELEASE, _CLAIM, _HIT, _STORE, _EVICT = range(6)
_STATE_WORDS = 1024

_functions: dict[type, int] = {}


class CompiledPolicy(Policy):
    """Declare the state as annotations on the class, and set it in `__init__`.

    Compiled hooks get a named tuple of that state as `self`, so whatever changes must live in an
    array, and they cannot raise. Subclasses from outside this package run interpreted, because the
    disk cache would not notice their edits.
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

    def compiled(self, table: BlockTable) -> Any | None:
        if not type(self).__module__.startswith("wakman."):
            return None
        kind = self.State  # type: ignore[attr-defined]
        # The memory points into these arrays, so the policy keeps both for as long as it lives.
        self._pointees = table, kind(False, *(getattr(self, field) for field in kind._fields[1:]))
        if not hasattr(self, "_memory"):  # A policy that resumes keeps its address.
            self._memory = np.empty(_STATE_WORDS, np.int64)
        if not _write(self._memory.ctypes.data, self._memory.nbytes, self._pointees):
            raise TypeError(f"{type(self).__name__} has too many arrays to be compiled")
        if kind not in _functions:
            state, blocks = map(types.CPointer, (numba.typeof(self._pointees), types.int32))
            counts = (types.int64,) * 5
            _functions[kind] = c_function(_run_hook, (state, blocks, *counts, types.float64))
        return Handle(_functions[kind], self._memory.ctypes.data)


class Handle(NamedTuple):
    """The addresses of a policy's function, and of its table and state."""

    function: int
    state: int


class _Forwarding:
    """The hooks of a `Handle`."""

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        _forward(self, _START, evictable, Request(NONE, now, 0, 0))

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        _forward(self, _RELEASE, blocks, request)

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        _forward(self, _CLAIM, blocks, Request(NONE, 0.0, 0, 0))

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        _forward(self, _HIT, blocks, request)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        _forward(self, _STORE, blocks, request)

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        _forward(self, _EVICT, victims, Request(NONE, now, 0, 0))


@portable
def _forward(handle: Any, hook: int, blocks: Int32s, request: Request) -> None:
    """`blocks` must be contiguous."""
    addresses = (handle.state, np.int64(blocks.ctypes.data))
    counts = (np.int64(request.number), request.prompt_tokens, request.generated_tokens)
    pointers.call(handle.function, (*addresses, len(blocks), hook, *counts, float(request.now)))


def _run_hook(
    state: Any, first: Any, count: int, hook: int, number: int, prompt: int, reply: int, now: float
) -> None:
    table, policy = pointers.load(state)
    blocks, request = pointers.array_at(first, count), Request(number, now, prompt, reply)
    if hook == _START:
        policy.start(table, blocks, now)
    elif hook == _RELEASE:
        policy.on_release(table, blocks, request)
    elif hook == _CLAIM:
        policy.on_claim(table, blocks)
    elif hook == _HIT:
        policy.on_hit(table, blocks, request)
    elif hook == _STORE:
        policy.on_store(table, blocks, request)
    else:
        policy.evict(table, blocks, now)


def _write_state(address: int, room: int, value: Any) -> bool:
    return pointers.store(address, room, value)


_write = kernel(_write_state, hold_gil=True)


def _expose(hook: Callable[..., None]) -> None:
    @wraps(hook)
    def implementation(self: Any, *arguments: Any) -> Any:
        kind = self.instance_class
        policy_class = _Forwarding if kind is Handle else getattr(kind, "policy_class", None)
        return policy_class and getattr(policy_class, hook.__name__)

    overload_method(types.BaseNamedTuple, hook.__name__, jit_options=OPTIONS)(implementation)


for _name in ("start", "on_release", "on_claim", "on_hit", "on_store", "evict"):
    _expose(getattr(Policy, _name))
