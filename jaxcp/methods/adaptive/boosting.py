"""A small gradient-boosted model, for the steps and interactions that kernel ridge misses.

Cross-fitting trains a dozen of them. scikit-learn spends a millisecond per tree even on few rows,
which would cost more than the forest, so the trees are grown by the kernels here.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, Int32, UInt8

from jaxcp.data.arrays import CastingPolicy
from jaxcp.methods.cross_fitting import (
    CrossFitResult,
    FitIndices,
    Folds,
    RowIndices,
    RowMask,
    cross_fit,
    map_parallel,
)
from jaxcp.models.boosted import BoostedTrees
from jaxcp.runtime.cpu import compile_inline, compile_kernel
from jaxcp.trees.booster import Booster, InputSignature
from jaxcp.trees.table import NO_CHILD, TreeTable

# Tuned on half of the paper's data sets.
TREE_COUNT = 200
DEPTH = 6
LEARNING_RATE = 0.12
LEAF_PENALTY = 5.0  # in pseudo-rows
MAX_SAMPLED_FEATURE_COUNT = 32  # each level of a tree samples half the features, up to this many
BIN_COUNT = 128
BINNING_SAMPLE_SIZE = 2**13

LEAF_COUNT = 2**DEPTH
NO_CUT = 255  # sends every row left


class _CompleteTrees(NamedTuple):
    """Complete trees, in which node n has the children 2n and 2n + 1. The root is node 1."""

    features: Int32[np.ndarray, "trees leaves"]
    cuts: UInt8[np.ndarray, "trees leaves"]
    """A row goes right if its bin index exceeds this."""
    values: Float32[np.ndarray, "trees leaves"]


def fit_boosting(
    X: Float[np.ndarray, "rows features"],
    get_targets: Callable[[RowMask], Float[np.ndarray, " rows"]],
    folds: Folds,
    fit_indices: FitIndices,
) -> CrossFitResult:
    """Cross-fit `BoostedTrees` on the rows `fit_indices`.

    `get_targets(mask)` returns the targets of all rows, for the model fitted on the rows in `mask`.
    """
    edges = [_compute_bin_edges(column) for column in X[fit_indices[:BINNING_SAMPLE_SIZE]].T]

    def compute_bins(rows: np.ndarray) -> UInt8[np.ndarray, "features rows"]:
        imputed = np.where(np.isnan(rows), -np.inf, rows)
        return np.array(list(map(np.searchsorted, edges, imputed.T)), np.uint8)

    bins = compute_bins(X)
    sampled_feature_count = min(-(-len(edges) // 2), MAX_SAMPLED_FEATURE_COUNT)
    sort_keys = np.random.default_rng(0).random((TREE_COUNT, DEPTH, len(edges)))
    candidates = np.ascontiguousarray(sort_keys.argsort()[..., :sampled_feature_count])

    def fit(mask: np.ndarray) -> _CompleteTrees:
        rows = fit_indices[mask[fit_indices]]
        targets = get_targets(mask)[rows].astype(np.float32)
        mean = targets.mean()
        trees = _CompleteTrees(*_grow_trees(bins.take(rows, axis=1), targets - mean, candidates))
        trees.values[0] += mean
        return trees

    def predict(trees: _CompleteTrees, rows: RowIndices) -> np.ndarray:
        return _predict_binned(*trees, bins.take(rows, axis=1))

    fitted = cross_fit(folds, int(folds.max()) + 1, map_parallel(fit), predict)
    trees = fitted.model
    booster = Booster(
        tables=[_build_tree_table(edges, *tree) for tree in zip(*trees, strict=True)],
        groups=np.zeros(TREE_COUNT, int),
        bias=np.zeros(1),
        link="identity",
        signature=InputSignature(X.shape[1], None, CastingPolicy()),
        predict=lambda rows: _predict_binned(*trees, compute_bins(rows)),
    )
    return fitted._replace(model=BoostedTrees.from_booster(booster))


def _compute_bin_edges(column: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " edges"]:
    """Return midpoints between values, at about equal quantiles. NaN sorts lowest."""
    observed = column[~np.isnan(column)].astype(float)
    values = np.unique(observed)
    above = np.arange(1, len(values))
    if len(values) >= BIN_COUNT:
        levels = np.arange(1, BIN_COUNT - 1) / (BIN_COUNT - 1)
        above = np.searchsorted(values, np.quantile(observed, levels, method="lower"), "right")
        above = np.unique(above[above < len(values)])
    nan_edge = [np.finfo(np.float32).min] * (len(observed) < len(column))
    return np.concatenate([nan_edge, (values[above - 1] + values[above]) / 2])


@compile_kernel
def _grow_trees(
    bins: UInt8[np.ndarray, "features rows"],
    residuals: Float32[np.ndarray, " rows"],
    choices: Int[np.ndarray, "trees levels sampled"],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    features = np.zeros((TREE_COUNT, LEAF_COUNT), np.int32)
    cuts = np.full((TREE_COUNT, LEAF_COUNT), NO_CUT, np.uint8)
    values = np.zeros((TREE_COUNT, LEAF_COUNT), np.float32)
    histograms = np.zeros((LEAF_COUNT, BIN_COUNT, 2))
    for tree in range(TREE_COUNT):
        nodes, gains = np.ones(len(residuals), np.uint8), np.zeros(LEAF_COUNT)
        totals = np.zeros((2 * LEAF_COUNT, 2))
        for level in range(DEPTH):
            _accumulate_totals(totals, nodes, residuals)
            for feature in choices[tree, level]:
                for row in range(len(nodes)):
                    histograms[nodes[row], bins[feature, row], 0] += residuals[row]
                    histograms[nodes[row], bins[feature, row], 1] += 1
                for node in range(1 << level, 2 << level):
                    gain, cut = _find_best_cut(histograms[node], totals[node, 0], totals[node, 1])
                    if gain > gains[node]:
                        gains[node], features[tree, node], cuts[tree, node] = gain, feature, cut
            _descend_level(nodes, features[tree], cuts[tree], bins)
        _accumulate_totals(totals, nodes, residuals)
        leaves = totals[LEAF_COUNT:]
        values[tree] = LEARNING_RATE * leaves[:, 0] / (leaves[:, 1] + LEAF_PENALTY)
        for row in range(len(nodes)):
            residuals[row] -= values[tree, nodes[row] % LEAF_COUNT]
    return features, cuts, values


@compile_inline
def _accumulate_totals(
    totals: Float[np.ndarray, "nodes 2"],
    nodes: UInt8[np.ndarray, " rows"],
    residuals: Float32[np.ndarray, " rows"],
) -> None:
    """Accumulate each node's residual sum and row count in `totals`."""
    for row in range(len(nodes)):
        totals[nodes[row], 0] += residuals[row]
        totals[nodes[row], 1] += 1


@compile_inline
def _find_best_cut(histogram: Float[np.ndarray, "bins 2"], total: float, row_count: float) -> tuple:
    """Return the gain and the cut that minimise a node's squared error. Clears `histogram`."""
    unsplit_score = total * total / (row_count + LEAF_PENALTY)
    best, best_cut = unsplit_score, NO_CUT
    left = left_count = 0.0
    previous = 0
    for bin_index in range(BIN_COUNT):
        if left_count >= row_count:
            break
        if histogram[bin_index, 1] == 0:
            continue
        right, right_count = total - left, row_count - left_count
        score = left * left / (left_count + LEAF_PENALTY)
        score += right * right / (right_count + LEAF_PENALTY)
        if left_count and score > best:
            best, best_cut = score, (previous + bin_index - 1) // 2  # midway across any empty bins
        left += histogram[bin_index, 0]
        left_count += histogram[bin_index, 1]
        histogram[bin_index, 0] = histogram[bin_index, 1] = 0
        previous = bin_index
    return best - unsplit_score, best_cut


@compile_kernel
def _descend_level(
    nodes: UInt8[np.ndarray, " rows"],
    features: Int32[np.ndarray, " nodes"],
    cuts: UInt8[np.ndarray, " nodes"],
    bins: UInt8[np.ndarray, "features rows"],
) -> None:
    for row in range(len(nodes)):
        node = nodes[row]
        nodes[row] = 2 * node + (bins[np.uint32(features[node]), row] > cuts[node])


@compile_kernel
def _predict_binned(
    features: Int32[np.ndarray, "trees leaves"],
    cuts: UInt8[np.ndarray, "trees leaves"],
    values: Float32[np.ndarray, "trees leaves"],
    bins: UInt8[np.ndarray, "features rows"],
) -> Float32[np.ndarray, " rows"]:
    sums = np.zeros(bins.shape[1], np.float32)
    for tree in range(TREE_COUNT):
        nodes = np.ones(len(sums), np.uint8)
        for _ in range(DEPTH):
            _descend_level(nodes, features[tree], cuts[tree], bins)
        for row in range(len(sums)):
            sums[row] += values[tree, nodes[row] % LEAF_COUNT]
    return sums


def _build_tree_table(
    edges: list[np.ndarray],
    features: Int32[np.ndarray, " leaves"],
    cuts: UInt8[np.ndarray, " leaves"],
    values: Float32[np.ndarray, " leaves"],
) -> TreeTable:
    """Convert a complete tree, dropping unsplit and unreachable nodes."""
    nodes, children = [1], []
    for index, node in enumerate(nodes):  # `nodes` grows during iteration.
        while node < LEAF_COUNT and cuts[node] == NO_CUT:
            nodes[index] = node = 2 * node
        children.append(len(nodes) if node < LEAF_COUNT else NO_CHILD)
        nodes += [2 * node, 2 * node + 1] * (node < LEAF_COUNT)
    left, slots = np.array(children), np.array(nodes) % LEAF_COUNT
    thresholds = [edges[features[node]][cuts[node]] if node < LEAF_COUNT else 0.0 for node in nodes]
    return TreeTable(
        left=left,
        right=np.where(left == NO_CHILD, NO_CHILD, left + 1),
        feature=features[slots],
        threshold=np.array(thresholds),
        nan_goes_left=np.ones(len(nodes), bool),
        value=values[slots, None].astype(float),
    )
