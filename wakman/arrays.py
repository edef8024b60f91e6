"""Names for the array types that cross into compiled code."""

import numpy as np
from numpy.typing import NDArray

Int8s = NDArray[np.int8]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]
Float32s = NDArray[np.float32]
Bools = NDArray[np.bool_]
Records = NDArray[np.void]

NONE = -1
"""In place of an id: no such block, content or queue."""


def offsets_of(counts: Int64s) -> Int64s:
    """Where runs of these lengths start when laid end to end, and where the last one ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets
