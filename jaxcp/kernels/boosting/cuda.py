"""The CUDA kernels of boosted trees: a thread routes one row through some trees of one group."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32, Integer, UInt32
from numba import cuda
from numpy import float32, int32, int64, uint32

from jaxcp.kernels.boosting.layout import FEATURE, HIGH, LOW, MIDDLE, STOP, PackedEnsemble
from jaxcp.kernels.cuda import tree_walks as walks
from jaxcp.kernels.cuda.launch import GridShape, launch_kernel
from jaxcp.kernels.cuda.ptx import define_kernel, register_device_function

SPLIT_WORDS = STOP + 1


def find_bins(
    edges: UInt32[Array, " bins"],
    starts: Int32[Array, " used_and_one"],
    keys: UInt32[Array, "rows used"],
) -> Int32[Array, "rows used"]:
    output = jax.ShapeDtypeStruct(keys.shape, int32)
    blocks = GridShape.from_thread_count(keys.size)
    return launch_kernel(_boosted_bins(), blocks, keys.shape, [edges, starts, keys], output)


def sum_leaves(
    ensemble: PackedEnsemble, bins: Int32[Array, "rows used"]
) -> Float32[Array, "rows sums"]:
    rows, used = bins.shape
    width, trees = len(ensemble.leaf_values), ensemble.n_trees // ensemble.groups
    tiles = ensemble.groups * walks.count_output_tiles(width)
    parts = walks.TreePartition.create(trees, rows * tiles)
    structure = ensemble.splits, ensemble.tree_starts, ensemble.boundaries, ensemble.set_starts
    by_part = launch_kernel(
        _boosted_sums(used, width),
        GridShape.from_thread_count(rows, parts.part_count, tiles),
        sizes=[rows, ensemble.groups, trees, parts.part_size],
        inputs=[*structure, ensemble.leaf_values.T, bins],
        output=jax.ShapeDtypeStruct((parts.part_count, rows, ensemble.n_sums), float32),
    )
    return by_part.sum(axis=0)


@register_device_function
def _search_sorted(
    ascending: Integer[np.ndarray, " values"], low: int32, high: int32, value: int
) -> int32:
    """The first index from `low` whose entry is at least `value`, or else `high`."""
    while low < high:
        middle = int32(low + (high - low) // 2)
        if ascending[middle] < value:
            low = int32(middle + 1)
        else:
            high = middle
    return low


@register_device_function
def _goes_right(
    boundaries: Int32[np.ndarray, " boundaries"],
    set_starts: Int32[np.ndarray, " sets_and_one"],
    low: int32,
    high: int32,
    bin_index: int32,
) -> bool:
    if low <= high:
        return bool((low <= bin_index) & (bin_index < high))
    first, stop = set_starts[low - high - 1], set_starts[low - high]
    passed = _search_sorted(boundaries, first, stop, bin_index + 1) - first
    return passed % 2 == 1


@define_kernel
def _boosted_bins() -> Callable:
    def run(
        sizes: Int32[np.ndarray, " 2"],
        edges: UInt32[np.ndarray, " bins"],
        starts: Int32[np.ndarray, " used_and_one"],
        keys: UInt32[np.ndarray, " rows*used"],
        bins: Int32[np.ndarray, " rows*used"],
    ) -> None:
        rows, used = int64(sizes[0]), int64(sizes[1])
        entry = cuda.grid(1)
        if entry < rows * used:
            feature = entry % used
            last = int32(starts[feature + 1] - 1)
            bins[entry] = _search_sorted(edges, starts[feature], last, keys[entry])

    return run


@define_kernel
def _boosted_sums(used: int, width: int) -> Callable:
    stage_size = walks.get_stage_size(used)
    tile_size, tiles = min(width, walks.OUTPUT_TILE_SIZE), walks.count_output_tiles(width)

    def run(
        sizes: Int32[np.ndarray, " 4"],
        splits: Int32[np.ndarray, " splits*6"],
        tree_starts: Int32[np.ndarray, " trees_and_one"],
        boundaries: Int32[np.ndarray, " boundaries"],
        set_starts: Int32[np.ndarray, " sets_and_one"],
        values: Float32[np.ndarray, " leaves*width"],
        bins: UInt32[np.ndarray, " rows*used"],
        sums: Float32[np.ndarray, " parts*rows*groups*width"],
    ) -> None:
        rows, groups, trees, part_size = sizes[0], sizes[1], sizes[2], sizes[3]
        row = cuda.grid(1)
        if row >= rows:
            return
        group, first_output = cuda.blockIdx.z // tiles, cuda.blockIdx.z % tiles * tile_size
        staged = cuda.shared.array(stage_size, uint32)
        walks.stage_row(staged, bins, row, used)
        totals = cuda.local.array(tile_size, float32)
        walks.clear_totals(totals)
        for member in walks.get_tree_range(trees, part_size):
            tree = group * trees + member
            root = split = tree_starts[tree]
            first, stop = int32(0), int32(tree_starts[tree + 1] - root + 1)
            while int32(stop - first) > 1:
                words = int64(split) * SPLIT_WORDS
                middle, feature = splits[words + MIDDLE], uint32(splits[words + FEATURE])
                bin_index = int32(walks.read_column(staged, bins, row, used, feature))
                low, high = splits[words + LOW], splits[words + HIGH]
                if _goes_right(boundaries, set_starts, low, high, bin_index):
                    split, first = int32(split + middle - first), middle
                else:
                    split, stop = int32(split + 1), middle
            walks.add_leaf(totals, values, root + tree + first, width, first_output)
        output_row = (int64(cuda.blockIdx.y) * rows + row) * groups + group
        walks.store_totals(totals, sums, output_row, width, first_output)

    return run
