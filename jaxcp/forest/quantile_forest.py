"""Meinshausen's quantile regression forest (JMLR 2006), from any fitted forest."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Int32, UInt
from sklearn.frozen import FrozenEstimator

from jaxcp.data.arrays import Vector, validate_targets
from jaxcp.data.frames import Table
from jaxcp.forest import training_rows
from jaxcp.forest.training_rows import find_leaves_on_host, recover_leaf_weights
from jaxcp.kernels.order_statistics import LeafContents, find_leaf_quantiles
from jaxcp.kernels.order_statistics.contents import MAX_DRAWS
from jaxcp.models.external import Estimator
from jaxcp.models.forest import Features, Forest
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.batching.batches import LazyRows, map_rows
from jaxcp.runtime.batching.tiles import map_tiles
from jaxcp.runtime.cpu import compile_kernel
from jaxcp.runtime.devices import to_device
from jaxcp.runtime.pytrees import Module

TILE_BYTES = 2**24  # on a CPU; larger tiles reuse each tree more, but exceed the cache

Quantiles = Float[Tensor, "rows levels"]
TreeMask = Bool[Tensor, "rows trees"]


class QuantileForest(Module):
    """Uncalibrated conditional quantiles. For a coverage guarantee, use `method="quantile"`."""

    forest: Forest
    _contents: LeafContents
    _sorted_targets: Float[Tensor, " training_rows"]
    """The target of each rank in `_contents`."""

    def predict(self, X: Table, levels: Vector) -> Quantiles:
        """Quantiles at `levels` from 0 to 1, shape (rows, levels). Each is a training target."""
        return self._predict(self.forest.prepare_features(X), None, levels)

    def predict_out_of_bag(self, X_train: Table, levels: Vector) -> Quantiles:
        """Predict each training row's quantiles with its out-of-bag trees; NaN if it has none."""
        features, tree_mask = self.forest.get_out_of_bag_rows(X_train)
        quantiles = self._predict(features, tree_mask, levels)
        return np.where(tree_mask.any(axis=1, keepdims=True), quantiles, np.nan)

    def _predict(
        self, features: Array | LazyRows, tree_mask: TreeMask | None, levels: Vector
    ) -> Quantiles:
        levels = np.atleast_1d(np.asarray(levels, np.float32))
        if levels.ndim != 1 or not levels.size or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"levels is {levels}. Pass fractions from 0 to 1, such as [0.1, 0.9].")

        def to_targets(ranks: Int[Tensor, "rows levels"]) -> Quantiles:
            return get_namespace(ranks).asarray(self._sorted_targets)[ranks]

        shared = self.forest.strip_training_state(), self._contents, levels
        run = functools.partial(map_rows, values_per_row=len(levels), postprocess=to_targets)
        return run(_compute_ranks, shared, features, tree_mask)


def quantile_forest(
    model: Estimator, X_train: Table, y_train: Vector, *, sample_weight: Vector | None = None
) -> QuantileForest:
    """Build a quantile regression forest from a fitted scikit-learn forest.

    All trees have equal weight. Within a leaf, a row has the same weight as in the leaf's mean: its
    bootstrap count, times its sample weight unless the weights were sampling probabilities.

    Args:
        model: a fitted RandomForest, ExtraTrees or Bagging-of-trees regressor with one output.
        X_train: the rows it was fitted on, in their order.
        y_train: their targets.
        sample_weight: the weights it was fitted with. Needed only if the model does not store
            them, as in scikit-learn 1.8. They cannot reweight an unweighted forest.

    Returns:
        A `QuantileForest`, whose `predict(X, levels)` has shape (rows, levels).

    Example:
        >>> import jaxcp
        >>> from sklearn.ensemble import ExtraTreesRegressor
        >>> X, y, weights = [[0], [0], [0], [1]], [1, 2, 3, 9], [1, 1, 8, 1]
        >>> model = ExtraTreesRegressor(10).fit(X, y, weights)
        >>> quantiles = jaxcp.quantile_forest(model, X, y, sample_weight=weights)
        >>> quantiles.predict([[0], [1]], [0.1, 0.5]).tolist()
        [[1.0, 3.0], [9.0, 9.0]]
    """
    model = model.estimator if isinstance(model, FrozenEstimator) else model
    forest = Forest.from_sklearn(model)
    if forest.is_classifier or forest.n_outputs > 1:
        raise ValueError("Quantiles need one numeric target. Pass a single-output regressor.")
    features = np.asarray(forest.prepare_features(X_train)[:])
    targets = validate_targets(y_train, len(features))
    weights = recover_leaf_weights(model, forest, features, sample_weight)
    if weights is not None:  # The trees ignore rows of zero weight.
        forest = dataclasses.replace(forest, in_bag=forest.get_bootstrap_counts() * (weights > 0))
    training_rows.check_training_rows(forest, model, features, targets)
    contents = build_leaf_contents(forest, features, targets, weights)
    return QuantileForest(forest, to_device(contents), np.sort(targets))


def build_leaf_contents(
    forest: Forest,
    features: Float32[np.ndarray, "rows features"],
    targets: Float[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"] | None = None,
) -> LeafContents:
    """List each leaf's training rows by target rank. `weights` come from `recover_leaf_weights`."""
    in_bag = forest.get_bootstrap_counts()
    if in_bag.sum() > MAX_DRAWS:
        raise ValueError(
            f"The trees drew {in_bag.sum():,} rows in all, past the limit of {MAX_DRAWS:,} for "
            "quantiles. Grow fewer trees or lower max_samples."
        )
    order = np.argsort(targets, kind="stable")
    leaves = find_leaves_on_host(forest, features[order], np.arange(forest.n_trees))
    n_leaves = int(leaves[-1].max()) + 1  # every leaf holds a training row
    ranks, starts = _sort_into_leaves(leaves, in_bag[:, order], n_leaves)
    if weights is not None:
        weights = weights[order] / weights.max()  # into float32's range
    return LeafContents.from_ranks(ranks, starts, len(targets), weights)


def compute_quantile_ranks(
    forest: Forest,
    contents: LeafContents,
    levels: Float[Tensor, " levels"],
    X: Features,
    tree_mask: TreeMask | None = None,
) -> Int[Array, "rows levels"]:
    """Compute quantiles as indices into the sorted training targets. For use under `jit`."""

    def compute_tile(X: Array, tree_mask: Tensor | None) -> Int[Array, "rows levels"]:
        leaves = forest.find_leaves(X).T
        if tree_mask is not None:
            leaves = jnp.where(tree_mask, leaves, contents.empty_leaf)
        return find_leaf_quantiles(contents, leaves, levels)

    row_bytes = 8 * forest.n_trees
    return map_tiles(compute_tile, X, tree_mask, row_bytes=row_bytes, cpu_bytes=TILE_BYTES)


def _compute_ranks(shared: tuple, X: Features, tree_mask: TreeMask | None) -> Array:
    forest, contents, levels = shared
    return compute_quantile_ranks(forest, contents, levels, X, tree_mask)


@compile_kernel
def _sort_into_leaves(
    leaves: Int[np.ndarray, "trees ranks"], in_bag: UInt[np.ndarray, "trees ranks"], n_leaves: int
) -> tuple[Int32[np.ndarray, " draws"], Int32[np.ndarray, " leaves_and_one"]]:
    """Compute the ranks and starts of `LeafContents` with a stable counting sort."""
    sizes = np.zeros(n_leaves + 2, np.int32)
    for tree in range(len(leaves)):
        for rank in range(leaves.shape[1]):
            sizes[leaves[tree, rank] + 2] += in_bag[tree, rank]
    # Entry i + 1 is the next free slot of leaf i, and so ends as the start of leaf i + 1.
    starts = np.cumsum(sizes).astype(np.int32)
    ranks = np.empty(starts[-1], np.int32)
    for tree in range(len(leaves)):
        for rank in range(leaves.shape[1]):
            for _ in range(in_bag[tree, rank]):
                ranks[starts[leaves[tree, rank] + 1]] = rank
                starts[leaves[tree, rank] + 1] += 1
    return ranks, starts[:-1]
