"""Calls from compiled code to functions that are chosen at run time, with errors passed on."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.extending import intrinsic

from wakman.jit import cached_dispatcher


@cache
def function_address(function: Callable[..., None], argument_types: tuple[Any, ...]) -> int:
    """Compile a function for these types, and return an address for `call_compiled`."""
    dispatcher = cached_dispatcher(function, forceinline=False, no_cpython_wrapper=True)
    dispatcher.compile(argument_types)
    result = dispatcher.overloads[argument_types]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@intrinsic
def call_compiled(_: Any, address: Any, values: Any) -> Any:
    """Call a function that returns nothing, with a tuple of numbers and addresses."""
    kinds = [types.unliteral(kind) for kind in values]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention = context.call_conv
        pointer = convention.get_function_type(types.none, kinds).as_pointer()
        callee = builder.inttoptr(arguments[0], pointer)
        passed = [builder.extract_value(arguments[1], index) for index in range(len(kinds))]
        status, _ = convention.call_function(builder, callee, types.none, kinds, passed)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64, values), generate


@intrinsic
def call_python(_: Any, function_id: Any, values: Any) -> Any:
    """Take the GIL, and call the Python object that has this `id` with a tuple of numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        passed = [
            python.from_native_value(kind, builder.extract_value(arguments[1], index))
            for index, kind in enumerate(values)
        ]
        result = python.call_function_objargs(builder.inttoptr(arguments[0], python.pyobj), passed)
        for value in (*passed, result):
            python.decref(value)
        python.gil_release(gil)
        with builder.if_then(builder.icmp_unsigned("==", result, result.type(None)), likely=False):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.int64, values), generate
