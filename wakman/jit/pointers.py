"""Indirect calls and prefetches, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload


@intrinsic
def call(_: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address with numbers and structs. It must return nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        passed = [builder.extract_value(arguments[1], index) for index in range(len(values))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), passed)
        return context.get_dummy_value()

    return types.none(types.int64, values), generate


def prefetch(array: Any, index: Any) -> None:
    """Start to bring an item into the processor's cache, if compiled. No index can be wrong."""


@overload(prefetch, jit_options={"forceinline": True})
def _compiled_prefetch(array: Any, index: Any) -> Any:
    def implementation(array: Any, index: Any) -> Any:
        _prefetch(array, index)

    return implementation


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        items = context.make_array(array)(context, builder, arguments[0])
        row = context.cast(builder, arguments[1], index, types.intp)
        place = cgutils.get_item_pointer(context, builder, array, items, [row])
        _hint(builder, builder.bitcast(place, cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.none(array, index), generate


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _hint(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.none(types.intp), generate


def _hint(builder: Any, place: Any) -> None:
    number = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [place.type, number, number, number])
    for_reading, to_keep, of_data = number(0), number(3), number(1)
    hint = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
    builder.call(hint, [place, for_reading, to_keep, of_data])
