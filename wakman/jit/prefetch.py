"""A hint to the processor's cache, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload


def prefetch(array: Any, index: Any) -> None:
    """Prefetch an item in compiled code, and do nothing in Python. Any index is safe."""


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
        place, number = builder.bitcast(place, cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [place.type, number, number, number])
        for_reading, to_keep, of_data = number(0), number(3), number(1)
        hint = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
        builder.call(hint, [place, for_reading, to_keep, of_data])
        return context.get_dummy_value()

    return types.none(array, index), generate
