"""Tests from a forest's trees whether given rows, targets and weights are its training data.

A classifier's targets are indices into its `classes_`, with -1 for an unseen label. A regressor's
targets are those that its trees were fitted on, after any transformation.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Float64, Int, Real, UInt

from jaxcp.data.arrays import Vector
from jaxcp.data.frames import Table
from jaxcp.data.row_hashes import FALSE_ALARM_RATE, hash_rows
from jaxcp.models.external import Estimator
from jaxcp.models.forest import Forest
from jaxcp.runtime.batching.batches import map_rows

OVERLAP_TEST_TREE_COUNT = 64  # one bit per tree in a uint64
EXACT_TEST_TREE_COUNT = 16  # every leaf must match exactly, so few trees suffice
TEST_ROW_COUNT = 512
RESAMPLE_COUNT = 50
MIN_LOG_ODDS = 10  # held-out rows match the leaf sizes with odds below exp(-10)
WEIGHT_TEST_TREE_COUNT = 32  # each costs a pass over the rows
WEIGHT_TOLERANCE = 1e-6  # allows for weights rounded to float32

Targets = Real[np.ndarray, " rows"]
Weights = Float64[np.ndarray, " rows"]
TreeIndices = Int[np.ndarray, " trees"]
LeafIndices = Int[np.ndarray, "trees rows"]


class _RoutedRows(NamedTuple):
    """The leaves that some rows reach in a sample of the trees."""

    forest: Forest
    trees: TreeIndices
    leaves: LeafIndices
    all_leaves: Int[np.ndarray, " leaves"]

    @classmethod
    def from_forest(cls, forest: Forest, features: Table, tree_count: int) -> Self:
        trees = _select_spaced_trees(forest, tree_count)
        leaves = find_leaves_on_host(forest, features, trees)
        # A tree has one leaf more than it has splits.
        starts = (np.asarray(forest.trees.roots, np.int64) + np.arange(forest.n_trees)) // 2
        starts = np.append(starts, np.count_nonzero(np.asarray(forest.leaf_sizes)))
        all_leaves = np.concatenate([np.arange(starts[tree], starts[tree + 1]) for tree in trees])
        return cls(forest, trees, leaves, all_leaves)

    @property
    def sizes(self) -> Int[np.ndarray, " leaves"]:
        return np.asarray(self.forest.leaf_sizes)[self.all_leaves]

    def count_rows(self, leaves: Int[np.ndarray, " *shape"]) -> Int[np.ndarray, " leaves"]:
        return np.bincount(leaves.ravel(), minlength=self.all_leaves[-1] + 1)[self.all_leaves]

    def fills_leaves_exactly(self) -> bool:
        """Whether row counts equal leaf sizes. A tree behind a sampler counts each duplicate."""
        in_bag = self.forest.get_bootstrap_counts()[self.trees].ravel()
        candidates = self.leaves.ravel()[in_bag > 0], self.leaves.ravel().repeat(in_bag)
        return any(np.array_equal(self.count_rows(leaves), self.sizes) for leaves in candidates)

    def matches_targets(self, y: Targets) -> Bool[np.ndarray, "trees rows"]:
        """Whether each row's leaf contains its class, or has its target as its value."""
        values = np.asarray(self.forest.leaf_values)
        if self.forest.is_classifier:
            return (values[self.leaves, y] > 0) & (y >= 0)
        targets = self.forest.target_scale.without_transform.normalize(y)
        return np.isclose(values[self.leaves, 0], targets, rtol=1e-6, atol=1e-9)


def check_training_rows(forest: Forest, model: Estimator, features: Table, y: Targets) -> None:
    """Raise ValueError unless `model` was fitted on `features` and `y`, in this order."""
    in_bag = forest.get_bootstrap_counts()
    hint = (
        "Pass exactly the rows and targets it was fitted on, in the same order, "
        "or calibrate on held-out rows with calibration='split'."
    )
    if len(y) != in_bag.shape[1]:
        raise ValueError(f"The forest was fitted on {in_bag.shape[1]} rows, not {len(y)}. {hint}")
    routed = _RoutedRows.from_forest(forest, features, EXACT_TEST_TREE_COUNT)
    if not routed.fills_leaves_exactly():
        raise ValueError(f"These are not the forest's training rows. {hint}")
    if forest.is_classifier:
        matches = routed.matches_targets(y)[in_bag[routed.trees] > 0].all()
    else:
        matches = all(_matches_root_value(model.estimators_[i], in_bag[i], y) for i in routed.trees)
    if not matches:
        raise ValueError(f"These are not the targets the forest was fitted on. {hint}")


def overlaps_forest_training_rows(forest: Forest, features: Table, y: Targets) -> bool:
    """Whether the rows include training rows of the forest, beyond repeats due to chance."""
    routed = _RoutedRows.from_forest(forest, features, OVERLAP_TEST_TREE_COUNT)
    if _contains_all_training_rows(routed, y):
        return True
    is_match = routed.matches_targets(y)
    _, distinct = np.unique(hash_rows(features, y), return_index=True)
    sample = is_match[:, distinct[:TEST_ROW_COUNT]]
    if forest.in_bag is not None and _matches_in_bag(routed, sample):
        return True
    # Single-row leaves show that training rows rarely repeat, so held-out rows should not either.
    duplicate_count = np.count_nonzero(is_match.mean(axis=0) > 0.4)
    single_row_leaves = not forest.is_classifier and (routed.sizes == 1).mean() >= 0.95
    return bool(single_row_leaves and duplicate_count >= max(2 * MIN_LOG_ODDS, len(y) / 2))


def _select_spaced_trees(forest: Forest, tree_count: int) -> TreeIndices:
    """Select evenly spaced trees, so that those added by a warm start are included."""
    indices = np.linspace(0, forest.n_trees - 1, min(tree_count, forest.n_trees))
    return indices.round().astype(np.int32)


def find_leaves_on_host(forest: Forest, features: Table, trees: TreeIndices) -> LeafIndices:
    shared, rows = (forest.strip_training_state(), trees), forest.prepare_features(features)
    leaves = map_rows(_find_leaves, shared, rows, values_per_row=2 * len(trees))
    return np.ascontiguousarray(leaves.T)


def _find_leaves(shared: tuple[Forest, Array], X: Array) -> Int[Array, "rows trees"]:
    forest, trees = shared
    return forest.select_trees(trees).find_leaves(X).T


def _contains_all_training_rows(routed: _RoutedRows, y: Targets) -> bool:
    """Test leaf sizes and targets, since a repeated design with new targets also fills leaves."""
    forest, leaves = routed.forest, routed.leaves
    has_same_count = forest.in_bag is not None and len(y) == forest.in_bag.shape[1]
    has_splits = len(routed.all_leaves) >= 2 * len(routed.trees)
    in_order = has_same_count and has_splits and routed.fills_leaves_exactly()
    if not (in_order or _fills_leaves_improbably(routed)):
        return False
    if forest.is_classifier:
        return bool(np.isin(leaves, leaves[routed.matches_targets(y)]).all())
    targets = forest.target_scale.without_transform.normalize(y)
    gaps, tolerance = targets - np.asarray(forest.leaf_values)[leaves, 0], 1e-6 * np.abs(targets)
    sides = gaps <= tolerance, gaps >= -tolerance
    return min(np.unique(leaves[side]).size for side in sides) >= 0.999 * len(routed.all_leaves)


def _fills_leaves_improbably(routed: _RoutedRows) -> bool:
    """Whether the rows fill every leaf to its training size, as held-out rows rarely would."""

    def count_underfilled(leaves: LeafIndices) -> int:
        return int((routed.count_rows(leaves) < routed.sizes).sum())

    if count_underfilled(routed.leaves):
        return False
    generator, row_count = np.random.default_rng(0), routed.leaves.shape[1]
    resamples = (generator.choice(routed.leaves, row_count, axis=1) for _ in range(RESAMPLE_COUNT))
    deficits = list(map(count_underfilled, resamples))
    # Deficits are correlated across trees, so use the effective count, mean^2 / variance.
    return bool(np.mean(deficits) ** 2 > MIN_LOG_ODDS * np.var(deficits))


def _matches_in_bag(routed: _RoutedRows, is_match: Bool[np.ndarray, "trees rows"]) -> bool:
    """Whether the pattern of trees that match each row follows the bootstrap samples.

    A training row matches every tree that sampled it. A held-out row follows the samples of each
    training row that it nearly repeats. The number of those is about Poisson, so if many rows have
    exactly one, some must have none.
    """
    bags = _pack_bits(routed.forest.get_bootstrap_counts()[routed.trees] > 0)
    candidate_rows = [np.flatnonzero(bags & misses == 0)[:2] for misses in _pack_bits(~is_match)]
    use_counts = np.bincount([rows[0] for rows in candidate_rows if len(rows) == 1], minlength=1)
    matched_count = np.count_nonzero(use_counts == 1)
    unmatched_count = sum(not len(rows) for rows in candidate_rows)
    unmatched_count += int(np.count_nonzero(use_counts > 1))
    if not matched_count:
        return False
    # The largest Poisson mean at which this fraction of the rows has exactly one match.
    fraction = min(matched_count / len(candidate_rows), 0.99 / math.e)
    mean = -scipy.special.lambertw(-fraction, k=-1).real
    p_value = scipy.special.bdtr(unmatched_count, unmatched_count + matched_count, 1 / (1 + mean))
    return bool(p_value < FALSE_ALARM_RATE)


def _pack_bits(mask: Bool[np.ndarray, "trees rows"]) -> UInt[np.ndarray, " rows"]:
    bits = np.uint64(1) << np.arange(len(mask), dtype=np.uint64)
    return np.bitwise_or.reduce(mask * bits[:, None], axis=0)


def _matches_root_value(tree: Estimator, counts: UInt[np.ndarray, " rows"], y: Targets) -> bool:
    total = counts.sum()
    if tree.tree_.weighted_n_node_samples[0] != total:
        return True  # The tree used weights other than the counts.
    value, tolerance = tree.tree_.value[0, 0, 0], 1e-6 * np.ptp(y) + 1e-12 * np.abs(y).max()
    if tree.criterion == "absolute_error":
        sides = y < value - tolerance, y > value + tolerance
        return all(2 * counts[side].sum() <= total for side in sides)
    return bool(abs(counts @ (y - value) / total) <= tolerance)


def recover_leaf_weights(
    model: Estimator, forest: Forest, features: np.ndarray, sample_weight: Vector | None
) -> Weights | None:
    """Recover each training row's weight within its leaf, or None if all are equal.

    If weights are sampling probabilities (a bootstrap in scikit-learn 1.9 or later), a tree weights
    a row by its count alone, and otherwise by its count times its sample weight. `sample_weight`
    defaults to the model's. Raise ValueError if neither matches the leaves.
    """
    in_bag = forest.get_bootstrap_counts()
    provided = getattr(model, "_sample_weight", None) if sample_weight is None else sample_weight
    row_count, candidates = in_bag.shape[1], [np.ones(len(features))]
    if provided is not None:
        weights = np.asarray(provided, float)
        is_valid = (np.isfinite(weights) & (weights >= 0)).all()
        if weights.shape not in ((), (row_count,)) or not is_valid:
            raise ValueError(
                f"sample_weight must be {row_count} finite numbers that are not negative. "
                "Pass the weights that the forest was fitted with."
            )
        candidates.insert(0, np.full(row_count, weights))
    if len(features) == row_count:
        tree_indices = _select_spaced_trees(forest, WEIGHT_TEST_TREE_COUNT)
        nodes = np.asarray(forest.leaf_nodes)[find_leaves_on_host(forest, features, tree_indices)]
        for weights in candidates:
            if all(
                _matches_leaf_weights(model.estimators_[tree], tree_nodes, in_bag[tree] * weights)
                for tree, tree_nodes in zip(tree_indices, nodes, strict=True)
            ):
                return weights if np.ptp(weights) else None
    raise ValueError(
        "These are not the forest's training rows, or not the weights that its trees gave them. "
        "Pass exactly the rows it was fitted on, in the same order, and the same sample_weight."
    )


def _matches_leaf_weights(member: Estimator, nodes: np.ndarray, weights: Weights) -> bool:
    """Whether the `weights` of the rows in `nodes` sum to each leaf's recorded weight."""
    tree = member.tree_
    totals, is_leaf = np.bincount(nodes, weights, tree.node_count), tree.children_left < 0
    expected = tree.weighted_n_node_samples[is_leaf]
    return np.allclose(totals[is_leaf], expected, WEIGHT_TOLERANCE, atol=0)
