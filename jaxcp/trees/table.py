"""A library-independent decision tree, stored as one array per node attribute."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcp.runtime.cpu import compile_kernel

NO_CHILD = -1


class ExportError(ValueError):
    """The model is valid, but its array form would not reproduce its predictions exactly."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"{self.reason}, so it cannot be exported. ConformalRegressor and ConformalClassifier "
            "can still use it, through its predict method."
        )


class TreeTable(NamedTuple):
    """Arrays with one entry per node. The root is node 0, and every split has two children.

    `value` and `row_counts` apply only to leaves; the other fields, except `left`, only to splits.
    """

    left: Int[np.ndarray, " nodes"]
    """`NO_CHILD` marks a leaf."""
    right: Int[np.ndarray, " nodes"]
    feature: Int[np.ndarray, " nodes"]
    threshold: Float[np.ndarray, " nodes"]
    """A row goes left if `feature <= threshold`."""
    nan_goes_left: Bool[np.ndarray, " nodes"]
    value: Float[np.ndarray, "nodes outputs"]
    row_counts: Int[np.ndarray, " nodes"] = np.zeros(0, int)
    """The number of distinct training rows in a leaf. Empty for a boosted tree."""
    category_boundaries: Mapping[int, Float[np.ndarray, " boundaries"]] = MappingProxyType({})
    """Ascending thresholds that replace `threshold` in some splits of a boosted tree.

    A row goes right if its feature exceeds an odd number of them, which can encode any set.
    """

    @property
    def n_nodes(self) -> int:
        return len(self.left)

    @property
    def n_leaves(self) -> int:
        return (self.n_nodes + 1) // 2

    def treat_as_missing(self, low: float, high: float, splits: Bool[np.ndarray, " nodes"]) -> Self:
        """Return a copy in which `splits` route the values in `(low, high]` like NaN.

        No threshold may lie in that interval.
        """
        boundaries = dict(self.category_boundaries)
        for node in np.flatnonzero(splits & (self.left != NO_CHILD)).tolist():
            thresholds = boundaries.get(node, self.threshold[node : node + 1])
            goes_left = np.count_nonzero(thresholds < high) % 2 == 0
            if goes_left != self.nan_goes_left[node]:
                boundaries[node] = np.sort(np.append(thresholds, [low, high]))
        return self._replace(category_boundaries=boundaries)


def get_previous_float(values: Float[np.ndarray, " *shape"]) -> Float[np.ndarray, " *shape"]:
    """Return the next lower floats, so that `x <= result` is equivalent to `x < values`."""
    return np.asarray(np.nextafter(values, -np.inf))


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_feature_indices(features: np.ndarray, feature_count: int) -> None:
    is_valid = (features >= 0) & (features < feature_count)
    require(is_valid.all(), "a split reads a feature that does not exist")


class Preorder(NamedTuple):
    """The reachable nodes in preorder: each split, then its left and its right subtree."""

    splits: Int[np.ndarray, " splits"]
    spans: Int[np.ndarray, "splits 3"]
    """Leaf indices, left to right: each split's start, its right child's start, and its stop."""
    leaves: Int[np.ndarray, " leaves"]


def traverse_preorder(table: TreeTable, n_features: int) -> Preorder:
    """Raise ValueError unless `table` is a valid tree over `n_features` features."""
    columns = table.right, table.feature, table.threshold, table.nan_goes_left, table.value
    require({len(column) for column in columns} == {table.n_nodes} != {0}, "a tree is incomplete")
    order = Preorder(*_traverse_nodes(table.left.astype(np.int64), table.right.astype(np.int64)))
    require(len(order.leaves), "a split leads to no node")
    check_feature_indices(table.feature[order.splits], n_features)
    return order


@compile_kernel
def _traverse_nodes(
    left: Int[np.ndarray, " nodes"], right: Int[np.ndarray, " nodes"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `Preorder`, empty if a node is out of range or reached twice."""
    node_count = len(left)
    splits, leaves = np.empty(node_count, np.int64), np.empty(node_count, np.int64)
    spans, reached = np.empty((node_count, 3), np.int64), np.zeros(node_count, np.bool_)
    path, visits = np.empty(node_count, np.int64), np.empty(node_count, np.int64)
    node = n_splits = n_leaves = depth = 0
    while 0 <= node < node_count and not reached[node]:
        reached[node] = True
        if left[node] != NO_CHILD:
            splits[n_splits], spans[n_splits, 0] = node, n_leaves
            path[depth], visits[depth] = n_splits, 1
            node, n_splits, depth = left[node], n_splits + 1, depth + 1
            continue
        leaves[n_leaves] = node
        n_leaves += 1
        while depth and visits[depth - 1] == 2:
            depth -= 1
            spans[path[depth], 2] = n_leaves
        if not depth:
            return splits[:n_splits], spans[:n_splits], leaves[:n_leaves]
        spans[path[depth - 1], 1], visits[depth - 1] = n_leaves, 2
        node = right[splits[path[depth - 1]]]
    return splits[:0], spans[:0], leaves[:0]
