"""Names for the array types that cross into compiled code."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike, NDArray

Int8s = NDArray[np.int8]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]
Float32s = NDArray[np.float32]
Bools = NDArray[np.bool_]
Records = NDArray[np.void]

NONE = -1
"""The id that stands for no block, content or queue."""

HASH_FACTOR = 0x2545F4914F6CDD1D
"""The multiplier of multiplicative hashing: odd, and with no pattern in its bits."""

_CACHE_LINE = 64


def offsets_of(counts: Int64s) -> Int64s:
    """Return where runs of these lengths start when laid end to end, and where the last ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Make an array that starts on a cache line."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


class _ReadOnlyArray(np.ndarray):
    """An array that also refuses `add.at` and its kin, which ignore NumPy's read-only flag."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "at" and not inputs[0].flags.writeable:
            raise ValueError("assignment destination is read-only")
        if "out" in keywords:
            keywords["out"] = tuple(map(_plain, keywords["out"]))
        if "where" in keywords:
            keywords["where"] = _plain(keywords["where"])
        return getattr(ufunc, method)(*map(_plain, inputs), **keywords)


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _ReadOnlyArray) else value


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view that cannot be written to, nor made writable again."""
    return as_strided(array, strides=array.strides, writeable=False).view(_ReadOnlyArray)


def columns(rows: int, *dtypes: type) -> list[NDArray[Any]]:
    """Make arrays of zeros whose items lie side by side, so that a row costs one cache miss."""
    fields = [(f"f{index}", dtype) for index, dtype in enumerate(dtypes)]
    records = aligned_zeros((rows,), np.dtype(fields, align=True))
    return [records[name] for name, _ in fields]
