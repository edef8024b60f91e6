"""Spans: arrays that compiled code indexes with no test for a negative index.

That test is a third of the instructions in a loop that follows links. `span[-1]` is out of bounds,
and NUMBA_BOUNDSCHECK=1 reports it. Nor may a slice have a negative bound.
"""

import operator
from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core.imputils import lower_builtin
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import getitem_arraynd_intp, populate_array, setitem_array


class Span(types.Array):
    def __init__(self, dtype: Any, ndim: int = 1, layout: str = "C") -> None:
        super().__init__(dtype, ndim, layout, name=f"span({dtype}, {ndim}d, {layout})")

    def copy(self, dtype: Any = None, ndim: Any = None, layout: Any = None, **_: Any) -> "Span":
        """numba types a slice by this, so a slice of a span is a span."""
        return Span(dtype or self.dtype, self.ndim if ndim is None else ndim, layout or self.layout)


register_model(Span)(models.ArrayModel)


def make_span(
    context: Any, builder: Any, kind: Span, data: Any, shape: Sequence[Any], stride: int = 0
) -> Any:
    """The code that builds a span. `stride` is that of the last axis, if it has gaps."""
    span, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
    size = context.get_abi_sizeof(item)
    strides = [context.get_constant(types.intp, stride or size)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(data, item.as_pointer())
    populate_array(span, data, shape, strides, itemsize=size, meminfo=None)
    return span._getvalue()


@intrinsic
def span_at(_: Any, pointer: Any, count: Any) -> Any:
    """numba's own `carray` needs the reference counting that our kernels do without."""
    kind = Span(pointer.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return make_span(context, builder, kind, arguments[0], [arguments[1]])

    return kind(pointer, types.intp), generate


@lower_builtin(operator.getitem, Span, types.SliceType)
def _slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, bounds = signature.args
    if kind != Span(kind.dtype) or bounds.has_step:
        return getitem_arraynd_intp(context, builder, signature, arguments)

    def at_most(number: Any, limit: Any) -> Any:
        return builder.select(builder.icmp_unsigned("<", number, limit), number, limit)

    span = context.make_array(kind)(context, builder, arguments[0])
    given = context.make_helper(builder, bounds, arguments[1])
    stop = at_most(given.stop, builder.extract_value(span.shape, 0))
    start = at_most(given.start, stop)
    data = builder.gep(span.data, [start])
    return make_span(context, builder, kind, data, [builder.sub(stop, start)])


def _with_unsigned_index(stock: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        span, index, *value = signature.args
        wide = context.cast(builder, arguments[1], index, types.intp)
        unsigned = signature.return_type(span, types.uintp, *value)
        return stock(context, builder, unsigned, (arguments[0], wide, *arguments[2:]))

    return generate


lower_builtin(operator.getitem, Span, types.Integer)(_with_unsigned_index(getitem_arraynd_intp))
lower_builtin(operator.setitem, Span, types.Integer, types.Any)(_with_unsigned_index(setitem_array))
