"""How the gate calls whichever admission policy governs, compiled or in plain Python."""

import ctypes
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from wakman.admission.policy import WAITING, AdmissionPolicy, CompiledAdmissionPolicy, Server
from wakman.arrays import NONE, Int64s, Records, read_only
from wakman.errors import PolicyError, require_positive
from wakman.jit import user_code
from wakman.jit.calls import call_compiled, call_python, function_address
from wakman.jit.structs import Struct

SERVER_OF_ONES = Server._make(kind(1) for kind in Server.__annotations__.values())
"""A made-up state, in which each field has its declared type."""

_ARGUMENTS = (types.int64, numba.typeof(SERVER_OF_ONES))  # How many requests wait, and the state.


class GoverningPolicy(NamedTuple):
    """The gate's way to call the governing policy. A switch points it at another."""

    target: Int64s
    """The addresses of a function, a policy and its buffers. With zeros, admission is stock."""
    answer: Int64s

    def is_stock(self) -> bool:
        return self.target[0] == 0

    def pick(self, count: int, server: Server) -> int:
        """Ask the policy. The call casts nothing, so each field must have its declared type."""
        call_compiled(self.target[0], (self.target[1], self.target[2], count, server))
        if not NONE <= self.answer[0] < count:
            raise PolicyError("an admission policy must pick an index into `waiting`, or -1")
        return self.answer[0]


class _Buffers(NamedTuple):
    waiting: Records
    answer: Int64s


class BoundAdmission:
    """A policy, with what `GoverningPolicy` needs in order to call it on one queue."""

    def __init__(self, policy: AdmissionPolicy, waiting: Records, answer: Int64s) -> None:
        require_positive("an admission policy's seconds", policy.seconds, or_zero=True)
        self.policy, self._buffers = policy, _Buffers(read_only(waiting), answer)
        if isinstance(policy, CompiledAdmissionPolicy):
            spans = user_code.is_library(type(policy))
            self._structs = state, buffers = Struct(policy, spans), Struct(self._buffers, spans)
            kinds = (numba.typeof(state), numba.typeof(buffers), *_ARGUMENTS)
            with user_code.explaining_errors(partial(_refusal, type(policy).__name__)):
                function = function_address(_run_compiled, kinds)
            self.target = (function, state.address, buffers.address)
        else:
            function = function_address(_run_python, (types.int64, types.int64, *_ARGUMENTS))
            self.target = (function, id(self), 0)

    def __call__(self, count: int, server: Server) -> None:
        """Ask a policy in plain Python, which gets a copy so that it cannot reach our memory."""
        records, answer = self._buffers
        copied = ctypes.string_at(records.ctypes.data, count * records.itemsize)
        try:
            index = self.policy.pick(np.frombuffer(copied, WAITING), server)
        except (AttributeError, ValueError) as error:  # A field's wrong name raises one of these.
            error.add_note(f"`waiting` has the fields {', '.join(WAITING.names or ())}.")
            error.add_note(f"`server` has the fields {', '.join(Server._fields)}.")
            raise
        if isinstance(index, bool) or not (isinstance(index, Integral) and NONE <= index < count):
            name = type(self.policy).__name__
            raise PolicyError(f"{name}.pick must return an index below {count}, or -1: {index!r}")
        answer[0] = index


def _refusal(name: str, why: str) -> PolicyError:
    return PolicyError(f"cannot compile {name}: {why}")


def _run_compiled(policy: AdmissionPolicy, buffers: _Buffers, count: int, server: Server) -> None:
    index = policy.pick(buffers.waiting[:count], server)
    buffers.answer[0] = index if index == int(index) else count  # A fraction is refused.


def _run_python(callback: int, _: int, count: int, server: Server) -> None:
    call_python(callback, (count, server))
