"""Indirect calls, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def call(_: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address with numbers and structs. It must return nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        passed = [builder.extract_value(arguments[1], index) for index in range(len(values))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), passed)
        return context.get_dummy_value()

    return types.none(types.int64, values), generate
