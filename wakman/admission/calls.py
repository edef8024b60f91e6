"""How the gate calls whichever admission policy governs, compiled or in plain Python."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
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
_PICK, _CHUNK, _POLICY, _BUFFERS = range(4)
STOCK = (0, 0, 0, 0)


class GoverningPolicy(NamedTuple):
    """The gate's way to call the governing policy. A switch points it at another."""

    target: Int64s
    """The addresses of two functions, a policy and its buffers. Any that it lacks is 0."""
    answer: Int64s
    asked: Records
    """The request that `chunk` asks about."""

    def is_stock(self) -> bool:
        return self.target[_PICK] == 0

    def paces(self) -> bool:
        return self.target[_CHUNK] != 0

    def pick(self, count: int, server: Server) -> int:
        """Ask the policy. The call casts nothing, so each field must have its declared type."""
        self._call(_PICK, count, server)
        if not NONE <= self.answer[0] < count:
            raise PolicyError("an admission policy must pick an index into `waiting`, or -1")
        return self.answer[0]

    def chunk(self, count: int, server: Server) -> int:
        self._call(_CHUNK, count, server)
        if self.answer[0] < 0:
            raise PolicyError("an admission policy's chunk must be a whole number, 0 or more")
        return self.answer[0]

    def _call(self, method: int, count: int, server: Server) -> None:
        target = self.target
        call_compiled(target[method], (target[_POLICY], target[_BUFFERS], count, server))


def stock_admission() -> GoverningPolicy:
    return GoverningPolicy(np.array(STOCK, np.int64), np.zeros(1, np.int64), np.zeros(1, WAITING))


class _Buffers(NamedTuple):
    waiting: Records
    asked: Records
    answer: Int64s


class BoundAdmission:
    """A policy, with what `GoverningPolicy` needs in order to call it on one queue."""

    def __init__(self, policy: AdmissionPolicy, waiting: Records, caller: GoverningPolicy) -> None:
        require_positive("an admission policy's seconds", policy.seconds, or_zero=True)
        self.policy = policy
        self._buffers = _Buffers(read_only(waiting), read_only(caller.asked), caller.answer)
        paces = type(policy).chunk is not AdmissionPolicy.chunk
        if isinstance(policy, CompiledAdmissionPolicy):
            spans = user_code.is_library(type(policy))
            self._structs = state, buffers = Struct(policy, spans), Struct(self._buffers, spans)
            kinds = (numba.typeof(state), numba.typeof(buffers), *_ARGUMENTS)
            with user_code.explaining_errors(partial(_refusal, type(policy).__name__)):
                pick = function_address(_pick_compiled, kinds)
                chunk = function_address(_chunk_compiled, kinds) if paces else 0
            self.target = (pick, chunk, state.address, buffers.address)
        else:
            kinds = (types.int64, types.int64, *_ARGUMENTS)
            self.methods = self._pick, self._chunk
            chunk = function_address(_chunk_in_python, kinds) if paces else 0
            pick = function_address(_pick_in_python, kinds)
            self.target = (pick, chunk, id(self.methods[0]), id(self.methods[1]))

    def _pick(self, count: int, server: Server) -> None:
        with _naming_fields():
            index = self.policy.pick(_copied(self._buffers.waiting, count), server)
        if not (_is_whole(index) and NONE <= index < count):
            name = type(self.policy).__name__
            raise PolicyError(f"{name}.pick must return an index below {count}, or -1: {index!r}")
        self._buffers.answer[0] = index

    def _chunk(self, count: int, server: Server) -> None:
        waiting, asked, answer = self._buffers
        with _naming_fields():
            tokens = self.policy.chunk(_copied(asked, 1)[0], _copied(waiting, count), server)
        if not (_is_whole(tokens) and tokens >= 0):
            name = type(self.policy).__name__
            raise PolicyError(f"{name}.chunk must return a whole number, 0 or more: {tokens!r}")
        answer[0] = min(tokens, server.step_tokens)


def _copied(records: Records, count: int) -> Records:
    """Return a copy for a policy in plain Python, so that it cannot reach our memory."""
    return np.frombuffer(ctypes.string_at(records.ctypes.data, count * records.itemsize), WAITING)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@contextmanager
def _naming_fields() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ValueError) as error:  # A field's wrong name raises one of these.
        error.add_note(f"`waiting` has the fields {', '.join(WAITING.names or ())}.")
        error.add_note(f"`server` has the fields {', '.join(Server._fields)}.")
        raise


def _refusal(name: str, why: str) -> PolicyError:
    return PolicyError(f"cannot compile {name}: {why}")


def _pick_compiled(policy: AdmissionPolicy, buffers: _Buffers, count: int, server: Server) -> None:
    index = policy.pick(buffers.waiting[:count], server)
    buffers.answer[0] = index if index == int(index) else count  # A fraction is refused.


def _chunk_compiled(policy: AdmissionPolicy, buffers: _Buffers, count: int, server: Server) -> None:
    tokens = policy.chunk(buffers.asked[0], buffers.waiting[:count], server)
    buffers.answer[0] = tokens if tokens == int(tokens) else NONE


def _pick_in_python(pick: int, _: int, count: int, server: Server) -> None:
    call_python(pick, (count, server))


def _chunk_in_python(_: int, chunk: int, count: int, server: Server) -> None:
    call_python(chunk, (count, server))
