"""Device functions of the forest and boosting kernels, in which a thread routes one row.

The grid indexes rows along x, parts of the trees along y, and tiles of outputs along z.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, UInt32
from numba import cuda
from numpy import float32, int64, uint32

from jaxcp.kernels.cuda.ptx import THREADS, register_device_function

SATURATING_THREAD_COUNT = 2**19  # with fewer rows than this, each row is split over several threads
MIN_TREES_PER_THREAD = 2  # so that a self-test on a few rows also repeats the loop
MAX_PART_COUNT = 2**16 - 1  # CUDA's limit along y
MAX_STAGED_COLUMNS = 32  # more shared memory would reduce the occupancy
OUTPUT_TILE_SIZE = 32  # held in registers; the trees are traversed again for each tile


class TreePartition(NamedTuple):
    """A partition of the trees among threads. The last part may be smaller."""

    part_count: int
    part_size: int

    @classmethod
    def create(cls, trees: int, threads: int, max_size: int | None = None) -> "TreePartition":
        """The fewest parts that saturate a GPU, at `threads` threads and `max_size` trees each."""
        part_count = max(1, SATURATING_THREAD_COUNT // max(threads, 1))
        part_size = min(-(-trees // part_count), max_size or trees)
        part_size = max(part_size, MIN_TREES_PER_THREAD, -(-trees // MAX_PART_COUNT))
        return cls(-(-trees // part_size), part_size)


def count_output_tiles(outputs: int) -> int:
    return -(-outputs // OUTPUT_TILE_SIZE)


def get_stage_size(columns: int) -> int:
    """The number of shared-memory entries that a block needs for `stage_row`."""
    return columns * THREADS if columns <= MAX_STAGED_COLUMNS else 1


@register_device_function
def get_tree_range(trees: int, part_size: int) -> range:
    first = cuda.blockIdx.y * part_size
    return range(first, min(first + part_size, trees))


@register_device_function
def stage_row(
    staged: UInt32[np.ndarray, " staged"],
    table: UInt32[np.ndarray, " rows*columns"],
    row: int,
    columns: int,
) -> None:
    """Copy a narrow row to shared memory, where no two threads of a warp share a bank."""
    if columns <= MAX_STAGED_COLUMNS:
        for column in range(columns):
            staged[uint32(column * THREADS + cuda.threadIdx.x)] = table[row * columns + column]


@register_device_function
def read_column(
    staged: UInt32[np.ndarray, " staged"],
    table: UInt32[np.ndarray, " rows*columns"],
    row: int,
    columns: int,
    column: uint32,
) -> uint32:
    """Read one column of the row that this thread passed to `stage_row`."""
    if columns <= MAX_STAGED_COLUMNS:
        return staged[uint32(column * uint32(THREADS) + uint32(cuda.threadIdx.x))]
    return table[row * columns + int64(column)]


@register_device_function
def clear_totals(totals: Float32[np.ndarray, " tile"]) -> None:
    for index in range(len(totals)):
        totals[index] = float32(0)


@register_device_function
def add_leaf(
    totals: Float32[np.ndarray, " tile"],
    values: Float32[np.ndarray, " leaves*outputs"],
    leaf: int,
    outputs: int,
    first_output: int,
) -> None:
    for index in range(len(totals)):
        totals[index] += values[int64(leaf) * outputs + min(first_output + index, outputs - 1)]


@register_device_function
def store_totals(
    totals: Float32[np.ndarray, " tile"],
    sums: Float32[np.ndarray, " rows*outputs"],
    output_row: int,
    outputs: int,
    first_output: int,
) -> None:
    for index in range(len(totals)):
        if first_output + index < outputs:
            sums[output_row * outputs + first_output + index] = totals[index]
