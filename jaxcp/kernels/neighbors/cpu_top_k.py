"""Sorted buffers of each query's nearest references, for the CPU kernels."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32, Shaped
from numpy import float32, int32, uint64

from jaxcp.kernels import simd
from jaxcp.kernels.simd import WIDTH, Vector
from jaxcp.runtime.cpu import compile_inline, compile_kernel

INF = float32(np.inf)


class TopKBuffer(NamedTuple):
    """One row per query, sorted by distance and padded to whole vectors."""

    squared: Float32[np.ndarray, "rows width"]
    nearest: Int32[np.ndarray, "rows width"]
    k: int


@compile_kernel
def make_buffer(rows: int, k: int) -> TopKBuffer:
    shape = rows, -(-k // WIDTH) * WIDTH
    return TopKBuffer(np.full(shape, INF), np.zeros(shape, int32), k)


@compile_inline
def get_radius(buffer: TopKBuffer, row: int) -> float32:
    """The k-th smallest squared distance so far. No farther reference can enter the buffer."""
    return buffer.squared[uint64(row), uint64(buffer.k - 1)]


@compile_inline
def insert_candidate(buffer: TopKBuffer, query: int, distance: float32, candidate: int32) -> None:
    """Insert the reference with id `candidate` if it is among the query's `k` nearest."""
    if not distance <= get_radius(buffer, query):
        return
    squared, nearest, k = buffer
    row, width, new_distance = uint64(query), squared.shape[1], simd.splat(distance)
    # It goes after nearer references, and after equally near ones with a lower id.
    index = width
    for start in range(0, width, WIDTH):
        stored = simd.load(squared, query * width + start)
        index -= simd.count_bits(simd.compare_le(new_distance, stored))
    while (
        index < k
        and squared[row, uint64(index)] == distance
        and nearest[row, uint64(index)] < candidate
    ):
        index += 1
    _insert(squared, query, index, new_distance)
    _insert(nearest, query, index, simd.splat(int32(candidate).view(float32)))


@compile_inline
def _insert(buffer: Shaped[np.ndarray, "rows width"], row: int, index: int, value: Vector) -> None:
    before, width = value, buffer.shape[1]
    for start in range(0, width, WIDTH):
        vector = simd.load(buffer, row * width + start)
        simd.store(buffer, row * width + start, simd.insert(before, vector, index - start, value))
        before = vector
