"""Spans: arrays without negative indices, for compiled code.

One comparison checks an index into a span, where numba's arrays need three, and an id of NONE is an
error rather than the last item. A slice may not have a negative bound either. A user's code gets
ordinary arrays.
"""

import operator
from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import (
    getitem_arraynd_intp,
    load_item,
    populate_array,
    setitem_array,
    store_item,
)


class Span(types.Array):
    def __init__(
        self, dtype: Any, ndim: int = 1, layout: str = "C", readonly: bool = False
    ) -> None:
        name = f"{'readonly ' * readonly}span({dtype}, {ndim}d, {layout})"
        super().__init__(dtype, ndim, layout, readonly, name)

    def copy(self, dtype: Any = None, ndim: Any = None, layout: Any = None, **_: Any) -> "Span":
        """Keep the span type in a copy, by which numba types a slice."""
        ndim = self.ndim if ndim is None else ndim
        return Span(dtype or self.dtype, ndim, layout or self.layout, not self.mutable)


register_model(Span)(models.ArrayModel)


def make_array(
    context: Any, builder: Any, kind: Any, data: Any, shape: Sequence[Any], stride: int = 0
) -> Any:
    """Generate the code that builds an array. `stride` is that of the last axis, if it has gaps."""
    array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
    size = context.get_abi_sizeof(item)
    strides = [context.get_constant(types.intp, stride or size)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(data, item.as_pointer())
    populate_array(array, data, shape, strides, itemsize=size, meminfo=None)
    return array._getvalue()


def _array_at(readonly: bool) -> Any:
    @intrinsic
    def array_at(_: Any, model: Any, address: Any, count: Any) -> Any:
        """Make an array at an address, with the item type and the array class of `model`."""
        kind = type(model)(model.dtype, 1, "C", readonly)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = builder.inttoptr(arguments[1], cgutils.voidptr_t)
            return make_array(context, builder, kind, data, [arguments[2]])

        return kind(model, types.intp, types.intp), generate

    return array_at


readonly_array_at, writable_array_at = _array_at(True), _array_at(False)


@lower_builtin(operator.getitem, Span, types.SliceType)
def _slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, bounds = signature.args
    if kind.ndim > 1 or kind.layout != "C" or bounds.has_step:
        return getitem_arraynd_intp(context, builder, signature, arguments)

    def at_most(number: Any, limit: Any) -> Any:
        return builder.select(builder.icmp_unsigned("<", number, limit), number, limit)

    span = context.make_array(kind)(context, builder, arguments[0])
    given = context.make_helper(builder, bounds, arguments[1])
    stop = at_most(given.stop, builder.extract_value(span.shape, 0))
    start = at_most(given.start, stop)
    data = builder.gep(span.data, [start])
    return make_array(context, builder, kind, data, [builder.sub(stop, start)])


def _checked_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, index = signature.args[:2]
    span = context.make_array(kind)(context, builder, arguments[0])
    place = context.cast(builder, arguments[1], index, types.intp)
    is_outside = builder.icmp_unsigned(">=", place, builder.extract_value(span.shape, 0))
    with builder.if_then(is_outside, likely=False):
        context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    return cgutils.get_item_pointer(context, builder, kind, span, [place])


@lower_builtin(operator.getitem, Span, types.Integer)
def _get(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    if kind.ndim > 1:
        return getitem_arraynd_intp(context, builder, signature, arguments)
    return load_item(
        context, builder, kind, _checked_pointer(context, builder, signature, arguments)
    )


@lower_builtin(operator.setitem, Span, types.Integer, types.Any)
def _set(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, _, given = signature.args
    if kind.ndim > 1:
        return setitem_array(context, builder, signature, arguments)
    value = context.cast(builder, arguments[2], given, kind.dtype)
    store_item(
        context, builder, kind, value, _checked_pointer(context, builder, signature, arguments)
    )
    return context.get_dummy_value()
