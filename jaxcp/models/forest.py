"""A trained forest as a pytree of dense arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Int32, UInt
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator

from jaxcp.data.arrays import HostFeatures, make_lazy_features
from jaxcp.data.frames import Table, is_frame, select_columns
from jaxcp.data.target_scale import TargetScale
from jaxcp.kernels import routing
from jaxcp.kernels.boosting import BinEdges, PackedEnsemble, cpu
from jaxcp.kernels.routing.cpu import compute_means_on_host
from jaxcp.kernels.routing.reference import MIN_SWEEP_ROWS
from jaxcp.models.base import MemberMask, Model, ModelInputs, ModelOutputs
from jaxcp.models.bootstrap_counts import read_bootstrap_counts
from jaxcp.models.external import Estimator
from jaxcp.runtime.arrays import Tensor, safe_sqrt
from jaxcp.runtime.batching.batches import LazyRows, map_rows
from jaxcp.runtime.batching.tiles import map_tiles
from jaxcp.runtime.devices import check_not_forked, to_device
from jaxcp.runtime.host import can_run_on_host, map_on_host
from jaxcp.runtime.pytrees import Module
from jaxcp.trees.boosted_packing import pack_booster
from jaxcp.trees.packing import count_leaves, unpack_tree
from jaxcp.trees.readers.forest_reader import read_forest

MASKED_TILE_BYTES = 2**25  # exceeds the CPU cache, because each tile rereads all trees
MAX_MEAN_LEAF_COUNT = 2**10  # routing is faster from about twice this
MAX_BIN_COUNT = 2**17  # each bin takes 128 bytes per thread
MIN_TREES_PER_FEATURE = 2  # binning one feature costs the time saved on about this many trees

Features: TypeAlias = Float[Array, "rows features"]


class BitvectorForest(Module):
    """A forest's splits in the boosted-tree layout, without leaf values.

    On a CPU, testing a block of rows against every split of a tree with a few hundred leaves is
    several times faster than routing each row. Trees are summed in the same order, so results are
    identical.
    """

    bin_edges: BinEdges
    ensemble: PackedEnsemble
    leaf_ids: Int32[Tensor, " leaves"]
    """For each leaf of `ensemble`, its index in the forest plus one; 0 for padding."""

    @classmethod
    def from_trees(cls, trees: routing.Trees) -> Self | None:
        """Return None if routing would be faster."""
        n_leaves = count_leaves(trees)
        if n_leaves > min(MAX_MEAN_LEAF_COUNT * trees.n_trees, 2**24 - 1):  # exact in float32
            return None
        leaf_ids, sizes = np.arange(1.0, n_leaves + 1)[:, None], np.zeros(n_leaves, int)
        tables = [unpack_tree(trees, leaf_ids, sizes, tree) for tree in range(trees.n_trees)]
        packed = pack_booster(tables, np.zeros(len(tables), int), 1, trees.n_features, centre=False)
        too_wide = MIN_TREES_PER_FEATURE * len(packed.bin_edges.features) > trees.n_trees
        if too_wide or len(packed.bin_edges.edges) > MAX_BIN_COUNT:
            return None
        ensemble = packed.ensemble.pad(packed.bin_edges)
        leaves = (ensemble.leaf_values[0] * packed.unit).astype(np.int32)
        no_values = np.zeros((1, 1), np.float32)
        splits_only = dataclasses.replace(ensemble, leaf_values=no_values, depth=0)
        return cls(packed.bin_edges.pad(), splits_only, leaves)

    def __call__(
        self, values: Float32[Array, "forest_leaves outputs"], X: Float32[Array, "rows features"]
    ) -> Float32[Array, "rows outputs"]:
        """Sum the leaf `values` of each row over the trees, on a CPU."""
        leaf_values = jnp.pad(values, ((1, 0), (0, 0)))[self.leaf_ids].T
        ensemble = dataclasses.replace(self.ensemble, leaf_values=leaf_values)
        return cpu.sum_leaves_for_rows(self.bin_edges, ensemble, X)


class Forest(Model):
    """An immutable pytree that routes every row to the same leaves as scikit-learn.

    NumPy arrays and data frames give NumPy results, with predictions in float64. JAX arrays give
    float32 JAX arrays, also under `jit`, `vmap` and `grad`. Classifiers and multi-output
    regressors add a last axis of class probabilities or outputs.
    """

    trees: routing.Trees
    leaf_values: Float[Tensor, "leaves outputs"]
    """On the normalized scale. Leaves are indexed in tree order, followed by padding."""
    leaf_nodes: Int[Tensor, " leaves"]
    """scikit-learn's node index of each leaf."""
    leaf_sizes: Int[Tensor, " leaves"]
    """The number of distinct training rows in each leaf."""
    in_bag: UInt[Tensor, "trees training_rows"] | None
    """How often each tree sampled each row. None if unknown, or after `strip_training_state`."""
    bootstrap_groups: Int[Tensor, " groups"] | None
    """The index of one training row per group, if the trees sampled whole groups."""
    target_scale: TargetScale
    feature_names: tuple[str, ...] | None = eqx.field(static=True)
    is_classifier: bool = eqx.field(static=True)
    with_replacement: bool = eqx.field(static=True)
    bitvector_forest: BitvectorForest | None = None
    """A faster CPU layout for a classifier with small trees, added by `to_device`."""

    is_bagged: ClassVar[bool] = True

    @classmethod
    def from_sklearn(cls, model: Estimator) -> Self:
        """Export a forest to arrays.

        Args:
            model: a fitted RandomForest, ExtraTrees or Bagging-of-trees model, frozen or not.

        Returns:
            The same trees, on the default device.

        Example:
            >>> from sklearn.ensemble import RandomForestRegressor
            >>> model = RandomForestRegressor(5, bootstrap=False).fit([[0], [1]], [10, 20])
            >>> Forest.from_sklearn(model).predict([[0.2], [0.9]])
            array([10., 20.])
        """
        model = model.estimator if isinstance(model, FrozenEstimator) else model
        packed = read_forest(model)
        scale = TargetScale.identity()
        if not is_classifier(model):
            scale = TargetScale.from_targets(packed.leaf_values[: packed.n_leaves])
        bootstrap = read_bootstrap_counts(model)
        names = getattr(model, "feature_names_in_", None)
        return cls(
            trees=packed.trees,
            leaf_values=scale.normalize(packed.leaf_values),
            leaf_nodes=packed.leaf_nodes,
            leaf_sizes=packed.leaf_sizes,
            in_bag=bootstrap.counts,
            bootstrap_groups=bootstrap.group_rows,
            target_scale=scale,
            feature_names=None if names is None else tuple(names),
            is_classifier=bool(is_classifier(model)),
            with_replacement=bool(model.bootstrap or getattr(model, "replacement", False)),
        ).to_device()

    @property
    def n_trees(self) -> int:
        return self.trees.n_trees

    @property
    def n_features(self) -> int:
        return self.trees.n_features

    @property
    def n_outputs(self) -> int:
        return self.leaf_values.shape[1]

    def predict(self, X: Table) -> Float[Tensor, "rows *outputs"]:
        """Return the mean of the trees for each row of `X`; probabilities for a classifier."""
        features = self.prepare_features(X)
        row_count = features.shape[0]
        is_routed = row_count > 0 and (self.bitvector_forest is None or row_count < MIN_SWEEP_ROWS)
        if isinstance(features, LazyRows) and is_routed and can_run_on_host():
            return map_on_host(self._predict_on_host, features)
        return self._map_values(_compute_mean, features, self.n_outputs)

    def predict_trees(self, X: Table) -> Float[Tensor, "rows trees *outputs"]:
        """Return each tree's prediction for each row of `X`."""
        width = self.n_trees * (1 + self.n_outputs)
        return self._map_values(_compute_tree_values, self.prepare_features(X), width)

    def apply(self, X: Table) -> Int[Tensor, "rows trees"]:
        """Return scikit-learn's node index of the leaf that each row reaches in each tree."""
        forest, features = self.strip_training_state(), self.prepare_features(X)
        return map_rows(_find_leaf_nodes, forest, features, values_per_row=2 * self.n_trees)

    def predict_out_of_bag(self, X_train: Table) -> Float[Tensor, "rows *outputs"]:
        """Predict each training row with its out-of-bag trees; NaN if it has none."""
        rows = self.get_out_of_bag_rows(X_train)
        moments = map_rows(Forest.compute_moments, self.strip_training_state(), *rows)
        return self._denormalize(moments.mean)

    def get_out_of_bag_rows(self, X_train: Table) -> tuple[Features | LazyRows, np.ndarray]:
        """Return the training features and the (rows, trees) mask of the out-of-bag trees."""
        features, allowed = self.prepare_features(X_train), self.get_bootstrap_counts().T == 0
        if features.shape[0] != len(allowed):
            raise ValueError(
                f"The forest was trained on {len(allowed)} rows, not {features.shape[0]}. "
                "Pass its training rows, in their order."
            )
        return features, allowed

    def get_bootstrap_counts(self) -> UInt[np.ndarray, "trees training_rows"]:
        """Return `in_bag` as a NumPy array. Raise ValueError if it is unknown."""
        if self.in_bag is None:
            raise ValueError(
                "The forest's record of the rows each tree drew does not match its trees. That "
                "happens after warm_start, set_params, editing sample_weight in place, or a weight "
                "of zero before scikit-learn 1.9. Refit the forest, without zero-weight rows. "
                "(A predictor_ keeps no such record: use model.forest_.)"
            )
        return np.asarray(self.in_bag)

    def select_trees(self, trees: Int[Tensor, " chosen"] | slice) -> Self:
        """Return a view that routes through the selected `trees` only."""
        selected = dataclasses.replace(self.trees, roots=self.trees.roots[trees])
        return dataclasses.replace(self, trees=selected, bitvector_forest=None)

    def find_leaves(self, X: Float[Tensor, "rows features"]) -> Int[Array, "trees rows"]:
        """Return indices into the leaf arrays, for float32 `X`. For use under `jit`."""
        return routing.find_leaves(self.trees, jnp.asarray(X))

    def compute_moments(
        self, X: Float[Tensor, "rows features"], allowed: Bool[Tensor, "rows trees"] | None = None
    ) -> routing.Moments:
        """Compute the normalized mean and variance of the `allowed` trees, under `jit`."""
        if allowed is None:
            values, X = jnp.asarray(self.leaf_values), jnp.asarray(X)
            return routing.compute_leaf_moments(self.trees, values, X, self.bitvector_forest)

        def compute_tile(X: Array, allowed: Array) -> routing.Moments:
            return routing.compute_tree_moments(self._get_values(X), allowed.T)

        row_bytes = 4 * self.n_trees * (1 + self.n_outputs)
        return map_tiles(compute_tile, X, allowed, row_bytes=row_bytes, cpu_bytes=MASKED_TILE_BYTES)

    def prepare_features(self, X: Table) -> Features | LazyRows:
        """Validate `X` and convert it for `map_rows`. A frame's columns are matched by name."""
        if self.feature_names is not None and is_frame(X):
            X = select_columns(X, self.feature_names)
        return make_lazy_features(X, self.n_features, "Forest")

    def inputs_from_table(self, table: Table, features: HostFeatures) -> ModelInputs:
        return ModelInputs(features)

    def inputs_from_arrays(self, X: Table, prediction: Table | None) -> ModelInputs:
        if prediction is not None:
            raise ValueError("A forest makes its own predictions. Leave prediction= unset.")
        return ModelInputs(self.prepare_features(X))

    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        moments = self.compute_moments(inputs.features, allowed)
        return ModelOutputs(moments.mean, safe_sqrt(moments.variance))

    def predict_members(self, inputs: ModelInputs) -> Float[Array, "rows members"]:
        return jnp.asarray(self.leaf_values)[self.find_leaves(inputs.features), 0].T

    def strip_training_state(self) -> Self:
        if self.in_bag is None and self.bootstrap_groups is None:
            return self
        return dataclasses.replace(self, in_bag=None, bootstrap_groups=None)

    def to_device(self) -> Self:
        check_not_forked()
        bitvector = self.bitvector_forest
        use_bitvector = self.is_classifier and self.n_outputs > 1 and jax.default_backend() == "cpu"
        if use_bitvector and bitvector is None:
            bitvector = BitvectorForest.from_trees(self.trees)
        names = "trees", "leaf_values", "leaf_nodes", "leaf_sizes"
        arrays = to_device({name: getattr(self, name) for name in names})
        return dataclasses.replace(self, bitvector_forest=to_device(bitvector), **arrays)

    def _predict_on_host(self, X: HostFeatures) -> np.ndarray:
        return self._denormalize(compute_means_on_host(self.trees, self.leaf_values, X))

    def _get_values(self, X: Features) -> Float[Array, "trees rows outputs"]:
        return jnp.asarray(self.leaf_values)[self.find_leaves(X)]

    def _map_values(self, compute: Callable, features: Features | LazyRows, width: int) -> Tensor:
        """Map `compute` over the rows. Denormalize host input in float64, JAX input on device."""
        map_forest = functools.partial(map_rows, values_per_row=width)
        forest = self.strip_training_state()
        if isinstance(features, LazyRows):
            return map_forest(compute, forest, features, postprocess=self._denormalize)
        return map_forest(_compute_denormalized, forest, features, compute=compute)

    def _denormalize(self, values: Float[Tensor, "*shape outputs"]) -> Tensor:
        values = self.target_scale.denormalize(values)
        return values if self.is_classifier or self.n_outputs > 1 else values[..., 0]


def _compute_denormalized(forest: Forest, X: Features, compute: Callable) -> Tensor:
    return forest._denormalize(compute(forest, X))


def _compute_mean(forest: Forest, X: Features) -> Float[Array, "rows outputs"]:
    return forest.compute_moments(X).mean


def _compute_tree_values(forest: Forest, X: Features) -> Float[Array, "rows trees outputs"]:
    return forest._get_values(X).swapaxes(0, 1)


def _find_leaf_nodes(forest: Forest, X: Features) -> Int[Array, "rows trees"]:
    return jnp.asarray(forest.leaf_nodes)[forest.find_leaves(X)].T
