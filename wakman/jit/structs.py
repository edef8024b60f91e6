"""Hands a tree of named tuples to compiled code as one pointer.

numba would pass every array of a tuple by value, seven words each, in every call. A block table
has some twenty arrays, and copying them costs more than a request's work. Through a `Struct`,
compiled code reads the same attributes and loads only those that it uses. Its arrays are spans.
"""

import hashlib
from functools import cache
from typing import Any, NoReturn

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from wakman.jit.spans import Span, make_span

_WORD = ir.IntType(64)


class Struct:
    """Of a named tuple or a plain object, whose fields are arrays, numbers and named tuples.

    A field that is itself a `Struct` reads as its address.
    """

    def __init__(self, source: Any) -> None:
        words: list[int] = []
        self.source, self._numba_type_ = source, _lay_out(source, words)
        self._words = np.array(words, np.int64)
        self.address: int = self._words.ctypes.data

    def __reduce__(self) -> NoReturn:
        raise TypeError("a running simulation cannot be copied or pickled; do so before its reset")

    def __index__(self) -> int:
        return self.address


class StructType(types.Type):
    def __init__(self, owner: type, members: tuple[tuple[str, Any, int, int], ...]) -> None:
        """A member has a name, a type, an offset in words and, if an array, a stride in bytes."""
        self.owner = owner
        self.members = {name: rest for name, *rest in members}
        digest = hashlib.sha256(f"{owner.__module__}{members}".encode()).hexdigest()
        super().__init__(f"{owner.__name__}_{digest[:12]}")


_struct_type: Any = cache(StructType)


@cache
def _span_type(dtype: np.dtype[Any], ndim: int, is_contiguous: bool) -> Span:
    return Span(numba.from_dtype(dtype), ndim, "C" if is_contiguous else "A")


def _lay_out(source: Any, words: list[int]) -> StructType:
    """Append each field's words: an array's address and shape, or a number's bits."""
    owner, start, members = type(source), len(words), []
    for name, value in (source._asdict() if hasattr(source, "_asdict") else vars(source)).items():
        offset, stride = len(words) - start, 0
        if isinstance(value, np.ndarray):
            if value.ndim > 1 and not value.flags.c_contiguous:
                raise TypeError(f"{owner.__name__}.{name} must be contiguous")
            stride = value.strides[0] if value.ndim == 1 and value.size else value.itemsize
            kind = _span_type(value.dtype, value.ndim, stride == value.itemsize)
            words += (value.ctypes.data, *value.shape)
        elif isinstance(value, tuple):
            kind = _lay_out(value, words)
        elif isinstance(value, float):
            kind = types.float64
            words.append(int(np.float64(value).view(np.int64)))
        else:
            kind = types.boolean if isinstance(value, bool) else types.int64
            words.append(value.__index__())
        members.append((name, kind, offset, stride))
    return _struct_type(owner, tuple(members))


register_model(StructType)(models.OpaqueModel)


@unbox(StructType)
def _unbox(kind: StructType, struct: Any, unboxer: Any) -> Any:
    address = unboxer.pyapi.number_long(struct)
    pointer = unboxer.pyapi.long_as_voidptr(address)
    unboxer.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Members(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return struct.members[name][0] if name in struct.members else None


@lower_getattr_generic(StructType)
def _load_member(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    kind, offset, stride = struct.members[name]

    def place(index: int) -> Any:
        words = builder.bitcast(pointer, _WORD.as_pointer())
        return builder.gep(words, [_WORD(offset + index)], inbounds=True)

    def load(index: int, stored: Any = _WORD) -> Any:
        value = builder.load(builder.bitcast(place(index), stored.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(kind, StructType):
        return builder.bitcast(place(0), pointer.type)
    if isinstance(kind, Span):
        shape = [load(1 + axis) for axis in range(kind.ndim)]
        return make_span(context, builder, kind, load(0, pointer.type), shape, stride)
    if kind == types.float64:
        return load(0, ir.DoubleType())
    return context.cast(builder, load(0), types.int64, kind)
