"""Raw memory and indirect calls, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def store(_: Any, address: Any, room: Any, value: Any) -> Any:
    """Write a value at an address. For an array, that is its shape and its data's address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = context.get_data_type(value)
        size = context.get_constant(types.int64, context.get_abi_sizeof(stored))
        fits = builder.icmp_signed("<=", size, arguments[1])
        with builder.if_then(fits):
            pointer = builder.inttoptr(arguments[0], stored.as_pointer())
            context.pack_value(builder, value, arguments[2], pointer)
        return fits

    return types.boolean(types.int64, types.int64, value), generate


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.unpack_value(builder, pointer.dtype, arguments[0])

    return pointer.dtype(pointer), generate


@intrinsic
def array_at(_: Any, pointer: Any, count: Any) -> Any:
    """numba's own `carray` needs the reference counting that our kernels do without."""
    kind = types.Array(pointer.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_abi_sizeof(context.get_data_type(pointer.dtype))
        stride = context.get_constant(types.intp, size)
        layout = {"shape": [arguments[1]], "strides": [stride], "itemsize": stride}
        context.populate_array(array, data=arguments[0], meminfo=None, **layout)
        return array._getvalue()

    return kind(pointer, types.intp), generate


@intrinsic
def call(_: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address with a tuple of numbers. It must return nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        passed = [builder.extract_value(arguments[1], index) for index in range(len(values))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), passed)
        return context.get_dummy_value()

    return types.none(types.int64, values), generate
