"""The CUDA kernels for any forest: a thread routes one row through trees in global memory."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32, UInt64
from numba import cuda
from numpy import float32, int32, int64, uint32, uint64

from jaxcp.kernels.cuda import tree_walks as walks
from jaxcp.kernels.cuda.launch import GridShape, launch_kernel
from jaxcp.kernels.cuda.ptx import define_kernel, register_device_function
from jaxcp.kernels.routing.nodes import (
    LeafValues,
    PartSums,
    RowOrder,
    Rows,
    Trees,
    compute_step,
    to_order_keys,
)

MAX_CACHED_TREES = 16  # if nothing is summed, all threads read this few trees at a time


def find_leaves(trees: Trees, X: Rows) -> Int32[Array, "trees rows"]:
    parts = walks.TreePartition.create(trees.n_trees, len(X), max_size=MAX_CACHED_TREES)
    return launch_kernel(
        _forest_leaves(trees.n_features),
        GridShape.from_thread_count(len(X), parts.part_count),
        sizes=[len(X), trees.n_trees, parts.part_size],
        inputs=[trees.nodes, trees.roots, to_order_keys(X)],
        output=jax.ShapeDtypeStruct((trees.n_trees, len(X)), int32),
    )


def sum_offsets(trees: Trees, values: LeafValues, X: Rows, order: RowOrder) -> PartSums:
    parts = walks.TreePartition.create(trees.n_trees, len(X))
    by_part = launch_kernel(
        _forest_offsets(trees.n_features),
        GridShape.from_thread_count(len(X), parts.part_count),
        sizes=[len(X), trees.n_trees, parts.part_size],
        inputs=[trees.nodes, trees.roots, values, to_order_keys(X), order],
        output=jax.ShapeDtypeStruct((parts.part_count, len(X), 3), float32),
    )
    return PartSums(by_part, parts.part_size)


def sum_leaves(
    trees: Trees, values: LeafValues, X: Rows, order: RowOrder
) -> Float32[Array, "rows outputs"]:
    outputs = values.shape[1]
    tiles = walks.count_output_tiles(outputs)
    parts = walks.TreePartition.create(trees.n_trees, len(X) * tiles)
    by_part = launch_kernel(
        _forest_sums(trees.n_features, outputs),
        GridShape.from_thread_count(len(X), parts.part_count, tiles),
        sizes=[len(X), trees.n_trees, parts.part_size],
        inputs=[trees.nodes, trees.roots, values, to_order_keys(X), order],
        output=jax.ShapeDtypeStruct((parts.part_count, len(X), outputs), float32),
    )
    return by_part.sum(axis=0)


@functools.cache
def _make_leaf_finder(features: int) -> Callable:
    bits = features.bit_length()
    nan_bit, column_mask, shift = uint32(1 << bits), uint32((1 << bits) - 1), uint32(bits + 1)

    @register_device_function
    def find_leaf(
        nodes: UInt64[np.ndarray, " nodes"],
        index: uint32,
        staged: UInt32[np.ndarray, " staged"],
        keys: UInt32[np.ndarray, " rows*features"],
        row: int,
    ) -> uint32:
        while True:
            node = nodes[index]  # one load for both words
            threshold, link = uint32(node), uint32(node >> uint64(32))
            if link == 0:
                return threshold
            feature = uint32((link & column_mask) - uint32(1))
            key = walks.read_column(staged, keys, row, features, feature)
            index = uint32(index + compute_step(threshold, link, key, shift, nan_bit))

    return find_leaf


@define_kernel
def _forest_leaves(features: int) -> Callable:
    find_leaf, stage_size = _make_leaf_finder(features), walks.get_stage_size(features)

    def run(
        sizes: Int32[np.ndarray, " 3"],
        nodes: UInt64[np.ndarray, " nodes"],
        roots: UInt32[np.ndarray, " trees"],
        keys: UInt32[np.ndarray, " rows*features"],
        leaves: Int32[np.ndarray, " trees*rows"],
    ) -> None:
        rows, trees, part_size = sizes[0], sizes[1], sizes[2]
        row = cuda.grid(1)
        if row >= rows:
            return
        staged = cuda.shared.array(stage_size, uint32)
        walks.stage_row(staged, keys, row, features)
        for tree in walks.get_tree_range(trees, part_size):
            leaves[tree * rows + row] = find_leaf(nodes, roots[tree], staged, keys, row)

    return run


@define_kernel
def _forest_offsets(features: int) -> Callable:
    find_leaf, stage_size = _make_leaf_finder(features), walks.get_stage_size(features)

    def run(
        sizes: Int32[np.ndarray, " 3"],
        nodes: UInt64[np.ndarray, " nodes"],
        roots: UInt32[np.ndarray, " trees"],
        values: Float32[np.ndarray, " leaves"],
        keys: UInt32[np.ndarray, " rows*features"],
        order: Int32[np.ndarray, " rows"],
        sums: Float32[np.ndarray, " parts*rows*3"],
    ) -> None:
        rows, trees, part_size = sizes[0], sizes[1], sizes[2]
        if cuda.grid(1) >= rows:
            return
        row = int64(order[cuda.grid(1)])
        staged = cuda.shared.array(stage_size, uint32)
        walks.stage_row(staged, keys, row, features)
        first = offsets = squares = float32(0)
        for tree in walks.get_tree_range(trees, part_size):
            value = values[find_leaf(nodes, roots[tree], staged, keys, row)]
            first = value if tree == cuda.blockIdx.y * part_size else first
            offset = value - first
            offsets += offset
            squares += offset * offset
        start = 3 * (int64(cuda.blockIdx.y) * rows + row)
        sums[start], sums[start + 1], sums[start + 2] = first, offsets, squares

    return run


@define_kernel
def _forest_sums(features: int, outputs: int) -> Callable:
    find_leaf, stage_size = _make_leaf_finder(features), walks.get_stage_size(features)
    tile_size = min(outputs, walks.OUTPUT_TILE_SIZE)

    def run(
        sizes: Int32[np.ndarray, " 3"],
        nodes: UInt64[np.ndarray, " nodes"],
        roots: UInt32[np.ndarray, " trees"],
        values: Float32[np.ndarray, " leaves*outputs"],
        keys: UInt32[np.ndarray, " rows*features"],
        order: Int32[np.ndarray, " rows"],
        sums: Float32[np.ndarray, " parts*rows*outputs"],
    ) -> None:
        rows, trees, part_size = sizes[0], sizes[1], sizes[2]
        if cuda.grid(1) >= rows:
            return
        row = int64(order[cuda.grid(1)])
        first_output = cuda.blockIdx.z * tile_size if outputs > tile_size else 0
        staged = cuda.shared.array(stage_size, uint32)
        walks.stage_row(staged, keys, row, features)
        totals = cuda.local.array(tile_size, float32)
        walks.clear_totals(totals)
        for tree in walks.get_tree_range(trees, part_size):
            leaf = find_leaf(nodes, roots[tree], staged, keys, row)
            walks.add_leaf(totals, values, leaf, outputs, first_output)
        walks.store_totals(totals, sums, int64(cuda.blockIdx.y) * rows + row, outputs, first_output)

    return run
