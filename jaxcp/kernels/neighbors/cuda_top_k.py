"""A sorted buffer of a query's nearest references, which a warp keeps in global memory.

An entry is a distance's bits above an id, so entries order by distance and then by id. A buffer
consists of rows of 32 entries. Each lane accesses only one column, so lanes need no
synchronization.
"""

import numpy as np
from jaxtyping import Int64
from numba import cuda
from numpy import float32, int32, int64, uint32

from jaxcp.kernels.cuda import warp
from jaxcp.kernels.cuda.ptx import register_device_function
from jaxcp.kernels.cuda.warp import LANE_BITS, LANES

EMPTY = int64(0x7F800000 << 32)  # infinite distance, id 0
MIN_ENTRIES_TO_SORT = 8  # from this many candidates, one sort is faster than inserting each


@register_device_function
def to_bits(distance: float32) -> int32:
    """Non-negative floats have the same order as their bits."""
    return float32(distance).view(int32)


@register_device_function
def pack_entry(distance: float32, index: int) -> int64:
    return int64(to_bits(distance)) << 32 | int64(index)


@register_device_function
def get_distance(entry: int64) -> float32:
    return int32(entry >> 32).view(float32)


@register_device_function
def clear(buffers: Int64[np.ndarray, " entries"], start: int, k: int) -> None:
    for first in range(start, start + k, LANES):
        buffers[first + warp.get_lane()] = EMPTY


@register_device_function
def get_worst(buffers: Int64[np.ndarray, " entries"], start: int, k: int) -> int64:
    """The k-th entry."""
    last_row = start + ((k - 1) & -LANES)
    return warp.read_lane(buffers[last_row + warp.get_lane()], (k - 1) & (LANES - 1))


@register_device_function
def insert(
    buffers: Int64[np.ndarray, " entries"], start: int, k: int, entry: int64, worst: int64
) -> int64:
    """Insert each lane's `entry` if it is below `worst`, and return the new k-th entry."""
    if not warp.get_ballot(entry < worst):
        return worst
    entry = entry if entry < worst else EMPTY
    for first in range(start, start + k, LANES):  # evicted entries move on to the next row
        stored = buffers[first + warp.get_lane()]
        candidates = uint32(warp.get_ballot(entry < warp.read_lane(stored, LANES - 1)))
        if cuda.popc(candidates) >= MIN_ENTRIES_TO_SORT:
            stored, entry = _merge(stored, entry)
        else:
            stored, entry = _insert_each(stored, entry, candidates)
        buffers[first + warp.get_lane()] = stored
    return get_worst(buffers, start, k)


@register_device_function
def _merge(stored: int64, entry: int64) -> tuple[int64, int64]:
    """Return the smaller half of both rows, sorted, and the larger half."""
    entry = warp.sort_descending(entry)
    return warp.sort_bitonic(min(stored, entry), LANE_BITS, True), max(stored, entry)


@register_device_function
def _insert_each(stored: int64, entry: int64, candidates: uint32) -> tuple[int64, int64]:
    """Like `_merge`, but inserts only the entries of the lanes in the mask `candidates`."""
    lane = warp.get_lane()
    while candidates:
        source = cuda.ffs(candidates) - 1
        new = warp.read_lane(entry, source)
        last = warp.read_lane(stored, LANES - 1)
        before = warp.read_previous_lane(stored)
        if new < stored:
            stored = max(new, before) if lane > 0 else new
        if lane == source:
            entry = max(new, last)
        candidates = uint32(candidates & (candidates - uint32(1)))
    return stored, entry
