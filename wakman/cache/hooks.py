"""How compiled code calls the hooks of whichever policy governs.

Each policy is reached through one function: a `CompiledPolicy` has its own, and all that are plain
Python share one. So the simulator, the shadows and the plugin are each compiled just once.
"""

import ctypes
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from wakman.arrays import NONE, Int32s, Int64s, read_only
from wakman.cache.policy import CompiledPolicy, ListeningPolicy, Policy, Request
from wakman.cache.table import BlockTable
from wakman.errors import PolicyError
from wakman.jit import user_code
from wakman.jit.calls import call_compiled, call_python, function_address
from wakman.jit.spans import readonly_array_at, writable_array_at
from wakman.jit.structs import Struct

_START, _RELEASE, _CLAIM, _HIT, _STORE, _DISCARD, _EVICT = range(7)
_NAMES = ("start", "on_release", "on_claim", "on_hit", "on_store", "on_discard", "evict")
# The hook, the address and count of its blocks, and the fields of a request.
_ARGUMENTS = (*[types.int64] * 4, types.float64, types.int64, types.int64)


class Hooks(NamedTuple):
    """A stand-in for the governing policy, which a switch points at another."""

    targets: Int64s
    """The addresses of a function, a state and a view of the table, for each target.

    The first row is the policy's, the listeners' rows follow, and a row of zeros ends them.
    """
    running: Int64s
    """One number: the hook that is running, or NONE."""

    def running_hook(self) -> str | None:
        return None if self.running[0] == NONE else _NAMES[self.running[0]]

    def start(self, evictable: Int32s, now: float) -> None:
        self._call(_START, evictable, Request(NONE, now, 0, 0), 0)

    def on_release(self, blocks: Int32s, request: Request) -> None:
        self._tell_all(_RELEASE, blocks, request)

    def on_claim(self, blocks: Int32s) -> None:
        self._call(_CLAIM, blocks, Request(NONE, 0.0, 0, 0), 0)

    def on_hit(self, blocks: Int32s, request: Request) -> None:
        self._tell_all(_HIT, blocks, request)

    def on_store(self, blocks: Int32s, request: Request) -> None:
        self._tell_all(_STORE, blocks, request)

    def on_discard(self, blocks: Int32s) -> None:
        self._call(_DISCARD, blocks, Request(NONE, 0.0, 0, 0), 0)

    def evict(self, victims: Int32s, now: float) -> None:
        self._call(_EVICT, victims, Request(NONE, now, 0, 0), 0)

    def _tell_all(self, hook: int, blocks: Int32s, request: Request) -> None:
        row = 1
        while self.targets[row, 0]:
            self._call(hook, blocks, request, row)
            row += 1
        self._call(hook, blocks, request, 0)

    def _call(self, hook: int, blocks: Int32s, request: Request, row: int) -> None:
        """Call the target in one row. `blocks` must be contiguous, as it is passed by address."""
        target = self.targets[row]
        places = (target[1], target[2], hook, np.int64(blocks.ctypes.data), len(blocks))
        number, now, prompt, reply = request
        fields = (np.int64(number), float(now), np.int64(prompt), np.int64(reply))
        self.running[0] = hook
        call_compiled(target[0], (*places, *fields))
        self.running[0] = NONE


class BoundPolicy:
    """A policy, with what `Hooks` needs in order to call it on one table."""

    def __init__(self, policy: Policy, view: BlockTable) -> None:
        self.policy, self._view = policy, view
        self.listener: BoundPolicy | None = None
        if isinstance(policy, ListeningPolicy):
            self.listener = BoundPolicy(policy.listener, view)
        self.is_kept = bool(policy.resumes)
        """Whether a switch back to the policy reuses this instance."""
        if isinstance(policy, CompiledPolicy):
            self.is_kept |= bool(policy.is_reusable)
            self.target = self._compile(policy)
        else:
            self._callback = _PythonHooks(policy, view)
            function = function_address(_run_python, (types.int64, types.int64, *_ARGUMENTS))
            self.target = (function, id(self._callback), 0)

    def _compile(self, policy: CompiledPolicy) -> tuple[int, int, int]:
        kind = type(policy)
        spans = user_code.is_library(kind)
        self._state, self._table = Struct(policy, spans), Struct(self._view, spans)
        kinds = (numba.typeof(self._state), numba.typeof(self._table), *_ARGUMENTS)
        with user_code.explaining_errors(partial(_refusal, kind.__name__)):
            function = function_address(_run_compiled, kinds)
        return function, self._state.address, self._table.address


def _refusal(name: str, why: str) -> PolicyError:
    other_way = ". As a subclass of Policy, and not of CompiledPolicy, it would be plain Python"
    return PolicyError(f"cannot compile {name}: {why}{other_way * ('only read' not in why)}")


def _run_compiled(
    policy: Policy,
    table: BlockTable,
    hook: int,
    address: int,
    count: int,
    number: int,
    now: float,
    prompt: int,
    reply: int,
) -> None:
    if hook == _EVICT:
        policy.evict(table, writable_array_at(table.refs, address, count), now)
        return
    blocks, request = (
        readonly_array_at(table.refs, address, count),
        Request(number, now, prompt, reply),
    )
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
        policy.on_discard(table, blocks)


def _run_python(
    callback: int,
    _: int,
    hook: int,
    address: int,
    count: int,
    number: int,
    now: float,
    prompt: int,
    reply: int,
) -> None:
    call_python(callback, (hook, address, count, number, now, prompt, reply))


class _PythonHooks:
    """Calls a plain Python policy with copies of the blocks, so that it cannot corrupt the pool."""

    def __init__(self, policy: Policy, view: BlockTable) -> None:
        self._policy, self._view = policy, view

    def __call__(self, hook: int, address: int, count: int, *fields: Any) -> None:
        policy, table, request = self._policy, self._view, Request(*fields)
        blocks = read_only(np.frombuffer(ctypes.string_at(address, 4 * count), np.int32))
        if hook == _START:
            policy.start(table, blocks, request.now)
        elif hook == _RELEASE:
            policy.on_release(table, blocks, request)
        elif hook == _CLAIM:
            policy.on_claim(table, blocks)
        elif hook == _HIT:
            policy.on_hit(table, blocks, request)
        elif hook == _STORE:
            policy.on_store(table, blocks, request)
        elif hook == _DISCARD:
            policy.on_discard(table, blocks)
        else:
            victims = bytearray(blocks)
            policy.evict(table, np.frombuffer(victims, np.int32), request.now)
            ctypes.memmove(address, bytes(victims), 4 * count)
