"""Packs boosted trees into the layout of `jaxcp.kernels.boosting.layout`.

This module uses only NumPy, and does not initialize JAX.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int, Int32

from jaxcp.kernels.boosting import layout
from jaxcp.kernels.boosting.layout import TREES_PER_PASS, BinEdges, PackedEnsemble
from jaxcp.kernels.routing.nodes import to_floor_keys
from jaxcp.runtime.arrays import pad_rows, round_up_size
from jaxcp.trees.packing import check_size_limits
from jaxcp.trees.table import NO_CHILD, TreeTable, check_feature_indices, require, traverse_preorder

# Similar models share compiled programs if their padded shapes and depth bounds are equal.
MAX_PADDING_SPLITS = 2**15  # padding is never visited, so it costs only memory
MAX_EXTRA_FEATURES = 16  # tolerated, since an unused feature has only one bin to search
MAX_BALANCED_DEPTH = 10
TYPICAL_DEPTH = 24  # for leaf-wise growth


class UnpaddedBinEdges(NamedTuple):
    features: Int32[np.ndarray, " used"]
    starts: Int32[np.ndarray, " used_and_one"]
    edges: Float64[np.ndarray, " bins"]

    @classmethod
    def from_padded(cls, bin_edges: BinEdges) -> Self:
        starts = np.asarray(bin_edges.starts)
        return cls(np.asarray(bin_edges.features), starts, bin_edges.edges[: starts[-1]])

    def pad(self) -> BinEdges:
        edges = _pad_array(self.edges, np.inf)
        words = edges[:, None].view(np.uint32)
        return BinEdges(self.features, self.starts, words, to_floor_keys(edges))

    def validate(self, n_features: int) -> None:
        """Raise ValueError unless a bin search stays within the arrays."""
        features, starts, edges = self
        check_feature_indices(features, n_features)
        require(len(features), "a split reads a feature that does not exist")
        is_valid = len(starts) == len(features) + 1 and _is_partition(starts.astype(int), edges, 2)
        require(is_valid, "the bins are out of order")
        require(not np.isnan(edges).any(), "a threshold is not a number")


class UnpaddedEnsemble(NamedTuple):
    splits: Int32[np.ndarray, "splits 6"]
    tree_starts: Int32[np.ndarray, " trees_and_one"]
    leaf_values: Float32[np.ndarray, "width leaves"]
    category_boundaries: Int32[np.ndarray, " boundaries"]
    set_starts: Int32[np.ndarray, " sets_and_one"]
    group_count: int

    @classmethod
    def from_padded(cls, ensemble: PackedEnsemble) -> Self:
        tree_starts, set_starts = np.asarray(ensemble.tree_starts), np.asarray(ensemble.set_starts)
        return cls(
            splits=np.asarray(ensemble.splits)[: tree_starts[-1]],
            tree_starts=tree_starts,
            leaf_values=np.asarray(ensemble.leaf_values)[:, : tree_starts[-1] + ensemble.n_trees],
            category_boundaries=np.asarray(ensemble.boundaries)[: set_starts[-1]],
            set_starts=set_starts[: np.searchsorted(set_starts, set_starts[-1]) + 1],
            group_count=ensemble.groups,
        )

    def pad(self, bin_edges: UnpaddedBinEdges) -> PackedEnsemble:
        depth, boundaries = self._compute_depth(), self.category_boundaries
        bound = -(-depth // 2) * 2 if depth <= MAX_BALANCED_DEPTH else max(TYPICAL_DEPTH, depth)
        return PackedEnsemble(
            splits=_pad_array(self.splits),
            tree_starts=self.tree_starts,
            leaf_values=np.ascontiguousarray(_pad_array(self.leaf_values.T).T),
            boundaries=_pad_array(boundaries) if len(boundaries) else np.zeros(1, np.int32),
            set_starts=_pad_array(self.set_starts, len(boundaries)),
            n_bins=np.asarray(len(bin_edges.edges), np.int32),
            groups=self.group_count,
            depth=bound,
        )

    def validate(self, bin_edges: UnpaddedBinEdges) -> None:
        """Raise ValueError unless the kernels stay within the arrays when they evaluate these."""
        splits, starts = self.splits.astype(int), self.tree_starts.astype(int)
        tree_count, bin_count = len(starts) - 1, len(bin_edges.edges)
        is_padded = tree_count > 0 and tree_count % (TREES_PER_PASS * self.group_count) == 0
        require(is_padded and _is_partition(starts, splits, 0), "the trees are out of order")
        width, leaf_count = self.leaf_values.shape
        require(width and leaf_count == len(splits) + tree_count, "a leaf has no value")
        has_valid_sets = _is_partition(self.set_starts.astype(int), self.category_boundaries, 1)
        require(has_valid_sets, "the sets are out of order")
        low, high, feature = splits[:, [layout.LOW, layout.HIGH, layout.FEATURE]].T
        is_range = (low >= 0) & (low <= high) & (high <= bin_count)
        is_set = (high == bin_count) & (low > high) & (low - high < len(self.set_starts))
        is_bin = (self.category_boundaries >= 0) & (self.category_boundaries <= bin_count)
        is_valid = (is_range | is_set).all() and is_bin.all()
        require(is_valid, "a split tests a bin that does not exist")
        check_feature_indices(feature, len(bin_edges.features))
        self._compute_depth()

    def _compute_depth(self) -> int:
        """Return the maximum depth, checking that each split partitions its node's leaves."""
        indices, stop = self.tree_starts[:-1], np.diff(self.tree_starts) + 1
        first, depth = np.zeros_like(indices), 0
        while (is_split := stop - first > 1).any():
            indices, first, stop = indices[is_split], first[is_split], stop[is_split]
            splits, depth = self.splits[indices], depth + 1
            middle = splits[:, layout.MIDDLE]
            matches = (splits[:, layout.FIRST] == first) & (splits[:, layout.STOP] == stop)
            is_valid = matches & (first < middle) & (middle < stop)
            require(is_valid.all(), "a split leads to no node")
            indices = np.concatenate([indices + 1, indices + middle - first])
            first, stop = np.concatenate([first, middle]), np.concatenate([middle, stop])
        return depth


class PackedBooster(NamedTuple):
    bin_edges: UnpaddedBinEdges
    ensemble: UnpaddedEnsemble
    offsets: Float64[np.ndarray, " sums"]
    """Added to each sum. Leaf values are centred on their tree's median, for float32 precision."""
    unit: float
    """The scale of the leaf values, a power of two."""


class _SplitConditions(NamedTuple):
    """The thresholds of all splits, concatenated in split order."""

    counts: Int[np.ndarray, " splits"]
    thresholds: Float64[np.ndarray, " thresholds"]
    features: Int[np.ndarray, " splits"]
    nan_goes_left: Bool[np.ndarray, " splits"]


def pack_booster(
    tables: Sequence[TreeTable],
    groups: Int[np.ndarray, " trees"],
    n_sums: int,
    n_features: int,
    centre: bool = True,
) -> PackedBooster:
    width = tables[0].value.shape[1] if tables else n_sums
    group_count = n_sums // width
    tables = _order_by_group(tables, groups, group_count, width)
    check_size_limits(n_features, n_sums, sum(table.n_nodes for table in tables))
    orders = [traverse_preorder(table, n_features) for table in tables]
    conditions = map(_read_conditions, tables, (order.splits for order in orders))
    joined = _SplitConditions(*map(np.concatenate, zip(*conditions, strict=True)))
    bin_edges, feature_indices, bins = _build_bin_edges(joined, n_features)
    stops = bin_edges.starts[feature_indices + 1].astype(int)
    low, high, boundaries, set_starts = _encode_splits(joined, bins, stops, len(bin_edges.edges))
    spans = np.concatenate([order.spans for order in orders])

    values = [table.value[order.leaves] for table, order in zip(tables, orders, strict=True)]
    require(all(np.isfinite(leaves).all() for leaves in values), "a leaf's value is not finite")
    centres = centre * np.array([np.sort(leaves, axis=0)[len(leaves) // 2] for leaves in values])
    centred = np.concatenate(list(map(np.subtract, values, centres)))
    unit = float(2.0 ** np.frexp(np.abs(centred).max())[1])
    ensemble = UnpaddedEnsemble(
        splits=np.column_stack([feature_indices, low, high, spans]).astype(np.int32),
        tree_starts=np.cumsum([0, *(len(order.splits) for order in orders)], dtype=np.int32),
        leaf_values=(centred.T / unit).astype(np.float32),
        category_boundaries=boundaries.astype(np.int32),
        set_starts=set_starts.astype(np.int32),
        group_count=group_count,
    )
    offsets = centres.reshape(group_count, -1, width).sum(1).ravel()
    return PackedBooster(bin_edges, ensemble, offsets, unit)


def _pad_array(array: np.ndarray, fill: float = 0) -> np.ndarray:
    min_length = max(len(array) + 1, MAX_PADDING_SPLITS)
    return pad_rows(array, round_up_size(min_length, MAX_PADDING_SPLITS), fill)


def _is_partition(starts: np.ndarray, items: np.ndarray, min_length: int) -> bool:
    """Whether `starts` partitions `items` into segments of at least `min_length`."""
    covers_items = len(starts) and starts[0] == 0 and starts[-1] == len(items)
    return bool(covers_items and (np.diff(starts) >= min_length).all())


def _order_by_group(
    tables: Sequence[TreeTable], groups: np.ndarray, group_count: int, width: int
) -> list[TreeTable]:
    """Order the trees by group, padding the groups to equal size with trees that predict 0."""
    is_valid = len(groups) == len(tables) and ((groups >= 0) & (groups < group_count)).all()
    require(is_valid, "a tree adds to an output that does not exist")
    leaf = np.array([NO_CHILD])
    zero_tree = TreeTable(leaf, leaf, leaf, np.zeros(1), np.ones(1, bool), np.zeros((1, width)))
    group_size = -(-np.bincount(groups).max(initial=1) // TREES_PER_PASS) * TREES_PER_PASS
    members = [list(itertools.compress(tables, groups == group)) for group in range(group_count)]
    return [table for group in members for table in group + [zero_tree] * (group_size - len(group))]


def _read_conditions(table: TreeTable, splits: Int[np.ndarray, " splits"]) -> _SplitConditions:
    # A threshold of -inf sends the value -inf left, but a boundary at -inf is below every value.
    node_thresholds = np.maximum(table.threshold.astype(float), np.finfo(float).min)
    counts, thresholds = np.ones(len(splits), int), node_thresholds[splits]
    if table.category_boundaries and len(splits):
        boundaries, by_node = table.category_boundaries, node_thresholds[:, None]
        per_split = [boundaries.get(node, by_node[node]) for node in splits.tolist()]
        counts = np.array(list(map(len, per_split)))
        thresholds = np.concatenate(per_split, dtype=float)
    require(not np.isnan(thresholds).any(), "a threshold is not a number")
    return _SplitConditions(counts, thresholds, table.feature[splits], table.nan_goes_left[splits])


def _build_bin_edges(
    conditions: _SplitConditions, n_features: int
) -> tuple[UnpaddedBinEdges, Int[np.ndarray, " splits"], Int[np.ndarray, " thresholds"]]:
    """Return the bin edges, each split's feature index, and the bin above each threshold."""
    features = np.unique(conditions.features)
    if n_features <= 2 * len(features) + MAX_EXTRA_FEATURES:
        features = np.arange(n_features)
    elif not len(features):
        features = np.zeros(1, int)
    feature_indices = np.searchsorted(features, conditions.features)
    threshold_features = np.repeat(feature_indices, conditions.counts)
    by_feature = np.argsort(threshold_features, kind="stable")
    bins, edges, starts = np.empty(len(threshold_features), int), [], [0]
    stops = np.bincount(threshold_features, minlength=len(features)).cumsum()
    for indices in np.split(by_feature, stops[:-1]):
        thresholds = conditions.thresholds[indices]
        distinct = np.unique(np.append(thresholds[thresholds > -np.inf], np.inf))
        bins[indices] = starts[-1] + np.searchsorted(distinct, thresholds, "right")
        edges.append(np.append(distinct, np.inf))  # the last bin is for NaN
        starts.append(starts[-1] + len(distinct) + 1)
    arrays = features.astype(np.int32), np.array(starts, np.int32), np.concatenate(edges)
    return UnpaddedBinEdges(*arrays), feature_indices, bins


def _encode_splits(
    conditions: _SplitConditions, bins: np.ndarray, stops: np.ndarray, bin_count: int
) -> tuple[np.ndarray, ...]:
    """Return `LOW`, `HIGH`, set boundaries and set starts. A single threshold needs no set.

    `bins` is the bin above each threshold, and `stops` the end of each split's feature's bins.
    """
    offsets = conditions.counts.cumsum() - conditions.counts
    low, high = np.append(bins, 0)[offsets], stops - conditions.nan_goes_left
    sets: dict[tuple[int, ...], int] = {}
    for split in np.flatnonzero(conditions.counts != 1).tolist():
        boundaries = bins[offsets[split] : offsets[split] + conditions.counts[split]].tolist()
        last_goes_right = len(boundaries) % 2 == 1
        nan_goes_right = not conditions.nan_goes_left[split]
        boundaries += [int(stops[split]) - 1] * (last_goes_right != nan_goes_right)
        boundaries += [int(stops[split])] * (1 if nan_goes_right else 2)  # Even and nonzero count.
        high[split] = bin_count
        low[split] = bin_count + 1 + sets.setdefault(tuple(boundaries), len(sets))
    all_boundaries = np.array([boundary for boundaries in sets for boundary in boundaries], int)
    return low, high, all_boundaries, np.cumsum([0, *map(len, sets)])
