"""Quickselect for the CPU kernels."""

import numpy as np
from jaxtyping import Float32, Int32

from jaxcp.runtime.cpu import compile_kernel


@compile_kernel
def partition(
    values: Float32[np.ndarray, " values"], ids: Int32[np.ndarray, " values"] | None, rank: int
) -> None:
    """Branchless quickselect: move the `rank` smallest values and their `ids` to the front.

    NaN ties with every value, so it breaks the order but cannot cause an infinite loop.
    """
    low, high, state = 0, len(values), 1
    while low < rank < high:
        state = state * 48271 % 2147483647  # Lehmer generator, so no input order is slow
        pivot = values[low + state % (high - low)]
        below = _partition_by_pivot(values, ids, low, high, pivot, False)
        if rank <= below:
            high = below
        else:
            low = below if below > low else _partition_by_pivot(values, ids, low, high, pivot, True)


@compile_kernel
def _partition_by_pivot(
    values: Float32[np.ndarray, " values"],
    ids: Int32[np.ndarray, " values"] | None,
    low: int,
    high: int,
    pivot: np.float32,
    with_ties: bool,
) -> np.int64:
    """Move values below `pivot` (or equal, if `with_ties`) to the front; return their end."""
    front = np.uint64(low)
    for slot in range(np.uint64(low), np.uint64(high)):
        value = values[slot]
        values[slot], values[front] = values[front], value
        if ids is not None:
            ids[slot], ids[front] = ids[front], ids[slot]
        front += np.uint64((value < pivot) | (with_ties & (not value > pivot)))
    return np.int64(front)
