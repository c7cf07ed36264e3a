"""Packs tree tables into the node layout of `jaxcp.kernels.routing.nodes`, and unpacks them.

This module uses only NumPy, and does not initialize JAX.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Float64, Int, Int32, UInt32

from jaxcp.kernels.routing.nodes import LINK_BITS, Trees, keys_to_floats, to_floor_keys
from jaxcp.runtime.arrays import Tensor, pad_rows, round_up_size
from jaxcp.runtime.cpu import compile_kernel
from jaxcp.runtime.threads import get_thread_count, run_parallel
from jaxcp.trees.table import NO_CHILD, TreeTable, check_feature_indices, require

MAX_FEATURES = 2**20 - 1
MAX_NODES = 2**31 - 1
MAX_OUTPUTS = 4096

MAX_PADDING_NODES = 2**16  # padding is never visited, so it costs only memory
# The assumed depth of a fully grown tree, relative to a balanced one. A larger value lets more
# forests share a compiled program, but adds steps to pure-JAX routing on an accelerator.
TYPICAL_IMBALANCE = 3
TYPICAL_SIZE_EXCESS = 7  # largest tree size minus the mean, in units of sqrt(mean)

Nodes: TypeAlias = UInt32[np.ndarray, "nodes 2"]


class PackedTrees(NamedTuple):
    """Leaves are indexed in tree order. Indices from `n_leaves` on are padding."""

    trees: Trees
    leaf_values: Float64[np.ndarray, "leaves outputs"]
    """The padding repeats the first leaf, so it does not widen the range of values."""
    leaf_nodes: Int32[np.ndarray, " leaves"]
    """Each leaf's node index in its `TreeTable`."""
    leaf_sizes: Int32[np.ndarray, " leaves"]
    """The number of distinct training rows in each leaf, and 0 in the padding."""
    n_leaves: int


def _decode_links(nodes: Nodes, n_features: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each node's feature (-1 for a leaf), `nan_goes_left`, and offset to its left child (or 0)."""
    links, bits = nodes[:, 1], int(n_features).bit_length()
    column = (links & (1 << bits) - 1).view(np.int32)
    return column - 1, (links >> bits & 1) == 1, (links >> bits + 1).view(np.int32)


def check_size_limits(feature_count: int, output_count: int = 1, node_count: int = 0) -> None:
    for count, limit, noun, hint in (
        (feature_count, MAX_FEATURES, "features", "Select fewer features"),
        (output_count, MAX_OUTPUTS, "classes or outputs", "Merge rare classes, or use a regressor"),
        (node_count, MAX_NODES, "nodes", "Grow fewer trees or raise min_samples_leaf"),
    ):
        if count > limit:
            raise ValueError(f"There are {count:,} {noun}, past the limit of {limit:,}. {hint}.")


def pack_trees(tables: Sequence[TreeTable], n_features: int) -> PackedTrees:
    """Pack and pad trees that have the same features and outputs."""
    roots = np.cumsum([0] + [table.n_nodes for table in tables])
    first_leaves = np.cumsum([0] + [table.n_leaves for table in tables]).tolist()
    n_nodes, n_leaves, output_count = int(roots[-1]), first_leaves[-1], tables[0].value.shape[1]
    check_size_limits(n_features, output_count, n_nodes)

    nodes = np.zeros((round_up_size(n_nodes, MAX_PADDING_NODES), 2), np.uint32)
    values = np.zeros((get_padded_leaf_count(n_leaves), output_count))
    leaf_nodes, leaf_sizes = np.zeros((2, len(values)), np.int32)
    depths, feature_bits = [], int(n_features).bit_length()
    jump_limit = 2 ** (LINK_BITS - feature_bits - 1) - 1

    def pack_tree(index: int) -> None:
        table, leaves = tables[index], slice(*first_leaves[index : index + 2])
        # Rows are float32 and go left on equality, so the threshold must round down.
        keys = to_floor_keys(table.threshold)
        tests = table.feature + 1 + (table.nan_goes_left.astype(np.int64) << feature_bits)
        fields = table.left, table.right, keys, tests, feature_bits + 1, leaves.start
        depth, max_jump = _write_nodes(*fields, nodes[roots[index] : roots[index + 1]])
        if max_jump > jump_limit:
            raise ValueError(
                f"A tree has {max_jump:,} nodes on one level, past the limit of {jump_limit:,} for "
                f"{n_features:,} features. Select fewer features or raise min_samples_leaf."
            )
        depths.append(depth)
        leaf_nodes[leaves] = node_indices = np.flatnonzero(table.left == NO_CHILD)
        leaf_sizes[leaves] = table.row_counts[node_indices]
        values[leaves] = table.value[node_indices]

    run_parallel(pack_tree, range(len(tables)), get_thread_count())
    values[n_leaves:] = values[0]
    trees = _make_trees(nodes, roots[:-1], n_features, max(depths))
    return PackedTrees(trees, values, leaf_nodes, leaf_sizes, n_leaves)


def get_padded_leaf_count(n_leaves: int) -> int:
    return round_up_size(n_leaves, MAX_PADDING_NODES // 2)


def unpack_tree(
    trees: Trees,
    leaf_values: Float[Tensor, "leaves outputs"],
    leaf_sizes: Int[Tensor, " leaves"],
    tree_index: int,
) -> TreeTable:
    """Return the table of one tree, in which every node precedes its children."""
    ends = np.append(np.asarray(trees.roots), len(trees.nodes))
    nodes = np.asarray(trees.nodes)[ends[tree_index] : ends[tree_index + 1]]
    nodes = nodes[: 1 + 2 * np.count_nonzero(nodes[:, 1])]
    feature, nan_goes_left, jump = _decode_links(nodes, trees.n_features)
    left = np.where(jump > 0, np.arange(len(nodes)) + jump, NO_CHILD)
    leaf = np.where(jump > 0, 0, nodes[:, 0])
    value, row_counts = np.asarray(leaf_values)[leaf], np.asarray(leaf_sizes)[leaf]
    threshold = keys_to_floats(nodes[:, 0])
    return TreeTable(left, left + 1, feature, threshold, nan_goes_left, value, row_counts)


def get_unpadded_nodes(trees: Trees) -> Nodes:
    nodes, last_root = np.asarray(trees.nodes), int(np.asarray(trees.roots)[-1])
    return nodes[: last_root + 1 + 2 * np.count_nonzero(nodes[last_root:, 1])]


def count_leaves(trees: Trees) -> int:
    """Count the leaves of all trees. Each tree has one more leaf than splits."""
    return (len(get_unpadded_nodes(trees)) + trees.n_trees) // 2


def make_trees_from_nodes(
    nodes: Nodes, roots: UInt32[np.ndarray, " trees"], n_features: int
) -> Trees:
    """Invert `get_unpadded_nodes`. The nodes must have passed `validate_trees`."""
    _, _, jump = _decode_links(nodes, n_features)
    level, depth = roots.astype(np.int64), 0
    while (splits := level[jump[level] > 0]).size:
        left = splits + jump[splits]
        level, depth = np.column_stack([left, left + 1]).ravel(), depth + 1
    nodes = get_unpadded_nodes(Trees(nodes, roots, n_features, depth, len(nodes)))
    padded = pad_rows(nodes, round_up_size(len(nodes), MAX_PADDING_NODES))
    return _make_trees(padded, roots, n_features, depth)


def validate_trees(nodes: np.ndarray, roots: np.ndarray, n_features: int, n_leaves: int) -> None:
    """Raise ValueError unless routing stays within `nodes`, which may end in padding."""
    is_uint32 = nodes.dtype == roots.dtype == np.uint32
    has_valid_shape = nodes.shape[1:] == (2,) and roots.ndim == 1 and len(nodes) <= MAX_NODES
    require(is_uint32 and has_valid_shape, "the trees' nodes or roots have the wrong type or shape")
    is_in_range = isinstance(n_features, int | np.integer) and 1 <= n_features <= MAX_FEATURES
    require(is_in_range, "the number of features is out of range")
    spans = np.diff(roots.astype(np.int64), append=len(nodes))
    require(len(roots) and roots[0] == 0 and spans.min() > 0, "the trees' roots are out of order")

    is_split = nodes[:, 1] != 0
    splits = np.flatnonzero(is_split)
    feature, _, jump = _decode_links(nodes[splits], n_features)
    check_feature_indices(feature, n_features)
    # A tree's segment starts with its root and two children per split. The rest is padding.
    n_splits = np.add.reduceat(is_split, roots, dtype=np.int64)
    ends = roots + np.minimum(1 + 2 * n_splits, spans)
    left = splits + jump
    require(jump.all() and (left + 1 < ends.repeat(n_splits)).all(), "a split leads to no node")
    require(np.bincount(np.r_[left, left + 1]).max(initial=0) <= 1, "the trees share nodes")
    require((nodes[~is_split, 0] < n_leaves).all(), "a leaf has no value")


def _make_trees(nodes: Nodes, roots: np.ndarray, n_features: int, depth: int) -> Trees:
    """Build `Trees`, rounding the depth and maximum tree size up so that similar forests match."""
    mean_size = len(nodes) // len(roots)
    balanced_depth = mean_size.bit_length()
    typical_depth = balanced_depth * (1 if depth <= balanced_depth else TYPICAL_IMBALANCE)
    depth_bound = -(-max(depth, typical_depth) // 8) * 8
    last_size = 1 + 2 * np.count_nonzero(nodes[roots[-1] :, 1])
    typical_size = mean_size + TYPICAL_SIZE_EXCESS * math.isqrt(mean_size)
    max_size = int(np.diff(roots).max(initial=last_size))
    padded = round_up_size(max_size, MAX_PADDING_NODES // 64)
    max_size = typical_size if max_size <= typical_size else padded
    return Trees(nodes, roots.astype(np.uint32), int(n_features), depth_bound, max_size)


@compile_kernel
def _write_nodes(
    left: Int[np.ndarray, " nodes"],
    right: Int[np.ndarray, " nodes"],
    keys: UInt32[np.ndarray, " nodes"],
    tests: Int[np.ndarray, " nodes"],
    shift: int,
    leaf: int,
    nodes: Nodes,
) -> tuple[int, int]:
    """Write one tree breadth first. Return its depth and its largest offset to a child.

    The loop is branchless, because the sequence of leaves and splits is unpredictable.
    """
    children = np.empty((len(left), 2), np.uint32)
    for node in range(len(left)):
        is_leaf = left[node] == NO_CHILD
        children[node, 0], children[node, 1] = left[node], right[node]
        keys[node] += (leaf - keys[node]) * is_leaf
        tests[node] *= not is_leaf
        leaf += is_leaf
    order = np.zeros(len(left) + 2, np.uint32)
    queue_end = level_end = 1
    depth = max_jump = 0
    for index in range(len(left)):
        if index == level_end:
            depth, level_end = depth + 1, queue_end
        node = order[index]
        is_split = children[node, 0] != np.uint32(NO_CHILD)
        jump = (queue_end - index) * is_split
        nodes[index, 0], nodes[index, 1] = keys[node], jump << shift | tests[node]
        order[queue_end], order[queue_end + 1] = children[node, 0], children[node, 1]
        max_jump = max(max_jump, jump)
        queue_end += 2 * is_split
    return depth, max_jump
