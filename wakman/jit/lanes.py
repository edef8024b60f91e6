"""SIMD vectors of sixteen float32 numbers, for compiled code.

`+`, `-`, `*` and `/` work lane by lane, also with a float32 on the left. Each rounds as the scalar
operation does, so results are the same on every processor.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes("lanes")


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array, start = (
        context.make_array(signature.args[0])(context, builder, arguments[0]),
        arguments[1],
    )
    last = builder.sub(array.nitems, start.type(LANES))
    is_outside = builder.or_(
        builder.icmp_signed("<", start, start.type(0)), builder.icmp_signed(">", start, last)
    )
    with builder.if_then(is_outside, likely=False):
        context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    return builder.bitcast(builder.gep(array.data, [start]), _VECTOR.as_pointer())


@intrinsic
def zeros(_: Any) -> Any:
    return _LANES(), lambda *_: _VECTOR(None)


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Read from a contiguous float32 array, which is taken as flat."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments), align=4)

    return _LANES(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, start: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, _LANES), generate


@intrinsic
def where_positive(_: Any, condition: Any, value: Any) -> Any:
    """Return `value` in the lanes where `condition` is above 0, and 0 in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_positive = builder.fcmp_ordered(">", arguments[0], _VECTOR(None))
        return builder.select(is_positive, arguments[1], _VECTOR(None))

    return _LANES(_LANES, _LANES), generate


@intrinsic
def clip(_: Any, value: Any, limit: Any) -> Any:
    """Clip each lane to the range from `-limit` to `limit`, a float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, top = arguments[0], _spread(builder, arguments[1])
        for beyond, bound in ((">", top), ("<", builder.fneg(top))):
            lanes = builder.select(builder.fcmp_ordered(beyond, lanes, bound), bound, lanes)
        return lanes

    return _LANES(_LANES, types.float32), generate


@intrinsic
def total(_: Any, value: Any) -> Any:
    """Add up the lanes, always in the same order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        for step in (8, 4, 2, 1):
            sums = builder.fadd(sums, _picked(builder, sums, [i ^ step for i in range(LANES)]))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(_LANES), generate


def _shift(step: int) -> Any:
    @intrinsic
    def shifted(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            places = [min(lane + step, LANES - 1) % (LANES + 1) for lane in range(LANES)]
            return _picked(builder, arguments[0], places)

        return _LANES(_LANES), generate

    return shifted


following, preceding = _shift(1), _shift(-1)
"""Shift a vector by one lane. The last lane follows itself, and 0 precedes the first."""


def _picked(builder: Any, vector: Any, places: list[int]) -> Any:
    """Shuffle a vector's lanes. The index after the last lane gives 0."""
    return builder.shuffle_vector(vector, _VECTOR(None), ir.VectorType(_INDEX, LANES)(places))


def _spread(builder: Any, number: Any) -> Any:
    return _picked(builder, builder.insert_element(_VECTOR(None), number, _INDEX(0)), [0] * LANES)


@intrinsic
def sqrt(_: Any, number: Any) -> Any:
    """Take the root of one float64. `math.sqrt` would be a call, which spills every vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        root = builder.module.declare_intrinsic("llvm.sqrt", [ir.DoubleType()])
        return builder.call(root, arguments)

    return types.float64(types.float64), generate


def _define(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            if left == types.float32:
                first = _spread(builder, first)
            return getattr(builder, instruction)(first, second)

        return _LANES(left, right), generate

    def implementation(left: Any, right: Any) -> Any:
        def operate(left: Any, right: Any) -> Any:
            return apply(left, right)

        return operate if right == _LANES and left in (_LANES, types.float32) else None

    for each in operators:
        overload(each, jit_options={"forceinline": True})(implementation)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
