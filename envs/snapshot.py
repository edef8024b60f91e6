"""Saves the state of a tree of objects, and later puts it back in place.

Compiled code holds the addresses of its arrays, so a copy of a simulation could not run. Instead
each array gets its old bytes back, and each object its old attributes.
"""

import random
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher

from wakman.policies.registry import Arm

_CONSTANT = (
    *(int, float, str, bytes, type(None), np.generic, np.dtype, type, Enum, ModuleType),
    *(BuiltinFunctionType, types.Type, Dispatcher, Arm),
)


class Snapshot:
    """The state of all that `root` leads to, except `constants`, to be restored many times.

    A snapshot does not cover globals, the order of a set, or state that C code keeps.
    """

    def __init__(self, root: object, constants: Iterable[object] = ()) -> None:
        self.root = root
        self._undo: list[Callable[[], Any]] = []
        seen = {id(each): each for each in map(_whole, constants)}
        pending = [root]
        while pending:
            item = _whole(pending.pop())
            if not isinstance(item, _CONSTANT) and id(item) not in seen:
                seen[id(item)] = item
                pending += self._save(item)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, item: Any) -> list[Any]:
        """Note how to restore one object, and return those that it refers to."""
        inner: list[Any] = []
        if isinstance(item, np.ndarray):
            if item.flags.writeable and item.size:
                raw = _bytes_of(item)
                self._undo.append(partial(np.copyto, raw, raw.copy()))
            return item.ravel().tolist() if item.dtype == object else []
        if isinstance(item, np.random.Generator):
            source = item.bit_generator
            self._undo.append(partial(setattr, source, "state", source.state))
        elif isinstance(item, random.Random):
            self._undo.append(partial(item.setstate, item.getstate()))
        elif isinstance(item, np.random.RandomState):
            self._undo.append(partial(item.set_state, item.get_state()))
        elif isinstance(item, bytearray | array):
            self._undo.append(partial(item.__setitem__, slice(None), item[:]))
        elif isinstance(item, dict):
            self._undo.append(partial(_refill, item, item.update, dict(item.items())))
            inner = [*item, *item.values()]
        elif isinstance(item, list | deque | set):
            inner, add = list(item), item.update if isinstance(item, set) else item.extend
            self._undo.append(partial(_refill, item, add, tuple(inner)))
        elif isinstance(item, tuple | frozenset):
            inner = list(item)
        elif isinstance(item, MethodType):
            return [item.__self__]
        elif isinstance(item, FunctionType):
            return list(item.__closure__ or ())
        elif isinstance(item, CellType):
            with suppress(ValueError):  # A cell may be empty.
                inner = [item.cell_contents]
                self._undo.append(partial(setattr, item, "cell_contents", inner[0]))
        for owner in type(item).__mro__:
            for slot in vars(owner).values() if "__slots__" in vars(owner) else ():
                if isinstance(slot, MemberDescriptorType) and hasattr(item, slot.__name__):
                    inner.append(value := slot.__get__(item))
                    self._undo.append(partial(slot.__set__, item, value))
        return [*inner, vars(item)] if hasattr(item, "__dict__") else inner


def _whole(item: Any) -> Any:
    """Return the array that owns a view's memory, so that it is saved just once."""
    while isinstance(item, np.ndarray) and isinstance(item.base, np.ndarray):
        item = item.base
    return item


def _bytes_of(whole: np.ndarray) -> np.ndarray:
    """View records as bytes, which NumPy copies many times as fast as field by field."""
    is_plain = whole.dtype.names and whole.flags.c_contiguous and not whole.dtype.hasobject
    return whole.reshape(-1).view(np.uint8) if is_plain else whole


def _refill(container: Any, add: Callable[[Any], None], items: Any) -> None:
    container.clear()
    add(items)
