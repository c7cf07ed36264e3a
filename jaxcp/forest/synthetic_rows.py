"""Generates synthetic rows that a forest treats like test rows.

Training rows are unsuitable, because each influences its own prediction.
"""

import warnings
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int
from sklearn.preprocessing import scale

from jaxcp.kernels.neighbors import NeighborIndex, search_neighbors
from jaxcp.models.forest import Forest
from jaxcp.runtime.batching.batches import map_rows
from jaxcp.runtime.cpu import compile_kernel
from jaxcp.trees.packing import unpack_tree
from jaxcp.trees.table import NO_CHILD

UNBOUNDED = np.finfo(np.float32).max

Features = Float32[np.ndarray, "rows features"]


class _NodeArrays(NamedTuple):
    """The concatenated nodes of several trees. Child indices are relative to their tree's root."""

    left: Int[np.ndarray, " nodes"]
    right: Int[np.ndarray, " nodes"]
    feature: Int[np.ndarray, " nodes"]
    threshold: Float[np.ndarray, " nodes"]
    row_counts: Int[np.ndarray, " nodes"]


def interpolate_rows(
    reference: Float[np.ndarray, "references features"], row_count: int, neighbor_count: int
) -> Features:
    """Generate midpoints between reference rows and one of their nearest neighbours."""
    rows = reference.astype(float)
    with warnings.catch_warnings(action="ignore"):  # for constant or all-missing columns
        standardized = np.nan_to_num(scale(rows)).astype(np.float32)
    k = min(1 + neighbor_count, len(rows))
    nearest = map_rows(search_neighbors, NeighborIndex.build(standardized), standardized, k=k).ids
    neighbors = nearest[:, 1:] if len(rows) > 1 else nearest
    sources = np.arange(row_count) % len(rows)
    choices = np.random.default_rng(0).integers(neighbors.shape[1], size=row_count)
    endpoints = rows[neighbors[sources, choices]]
    midpoints = (rows[sources] + endpoints) / 2
    return np.where(np.isnan(endpoints), rows[sources], midpoints).astype(np.float32)


def sample_rows_from_leaves(forest: Forest, row_count: int, tree_count: int) -> Features:
    """Generate rows that take each branch of the first trees as often as the training rows did."""
    indices = range(min(tree_count, forest.n_trees))
    tables = [unpack_tree(forest.trees, forest.leaf_values, forest.leaf_sizes, i) for i in indices]
    roots = np.cumsum([0] + [table.n_nodes for table in tables[:-1]])
    splits = [(table.left, table.right, table.feature, table.threshold) for table in tables]
    sizes = [_compute_subtree_sizes(table.left, table.right, table.row_counts) for table in tables]
    nodes = _NodeArrays(*map(np.concatenate, [*zip(*splits, strict=True), sizes]))

    shape = row_count, forest.n_features
    lows, highs = np.full(shape, -UNBOUNDED), np.full(shape, UNBOUNDED)
    _narrow_boxes(lows, highs, nodes, roots, np.random.default_rng(0))
    # An unbounded side would put the centre of the box far outside the data.
    has_low, has_high = lows != -UNBOUNDED, highs != UNBOUNDED
    return np.where(has_low, lows, highs) / 2 + np.where(has_high, highs, lows) / 2


@compile_kernel
def _compute_subtree_sizes(
    left: Int[np.ndarray, " nodes"], right: Int[np.ndarray, " nodes"], leaf_sizes: np.ndarray
) -> Int[np.ndarray, " nodes"]:
    sizes = leaf_sizes.astype(np.int64)
    for node in range(len(sizes) - 1, -1, -1):
        if left[node] != NO_CHILD:
            sizes[node] = sizes[left[node]] + sizes[right[node]]
    return sizes


@compile_kernel
def _narrow_boxes(
    lows: Features, highs: Features, nodes: _NodeArrays, roots: np.ndarray, rng: np.random.Generator
) -> None:
    """Shrink each row's box, bounds included, until it lies within one leaf of every tree."""
    for row in range(len(lows)):
        for offset in range(len(roots)):
            node = root = roots[(row + offset) % len(roots)]
            while nodes.left[node] != NO_CHILD:
                left, right = root + nodes.left[node], root + nodes.right[node]
                entry, threshold = (row, nodes.feature[node]), nodes.threshold[node]
                if lows[entry] <= threshold < highs[entry]:
                    if rng.random() * nodes.row_counts[node] < nodes.row_counts[left]:
                        highs[entry] = threshold
                    else:
                        lows[entry] = np.nextafter(threshold, UNBOUNDED)
                node = right if lows[entry] > threshold else left
