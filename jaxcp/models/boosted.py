"""Boosted trees as a pytree of dense arrays."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int32
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from jaxcp.data.arrays import CastingPolicy, HostFeatures, RowFloats, mask_infinities, to_features
from jaxcp.data.frames import Table, take_rows
from jaxcp.data.target_scale import TargetScale
from jaxcp.kernels import boosting
from jaxcp.kernels.boosting.cpu import find_bins_on_host, sum_leaves_on_host
from jaxcp.models.base import MemberMask, Model, ModelInputs, ModelOutputs
from jaxcp.models.external import Estimator
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.batching.batches import LazyRows, is_traced, map_rows
from jaxcp.runtime.devices import to_device
from jaxcp.runtime.host import can_run_on_host, map_on_host
from jaxcp.trees.boosted_packing import UnpaddedBinEdges, pack_booster
from jaxcp.trees.booster import Booster, InputSignature
from jaxcp.trees.readers import gradient_boosting_reader
from jaxcp.trees.readers.registry import find_reader, load_booster_file, read_booster
from jaxcp.trees.table import ExportError

MAX_TEST_ROW_COUNT = 256
MAX_TEST_VALUE_COUNT = 2**21  # limits the number of test rows for very wide models
TEST_MISSING_RATE = 0.1
KEEP_INFINITY = CastingPolicy(infinity="keep")

Sums: TypeAlias = Float[Tensor, "rows _sums"]
MAX_EXPONENT = 88.0  # exp of this still fits in float32


class BoostedTrees(Model):
    """An immutable pytree that routes every row to the same leaves as the original library.

    NumPy arrays, sparse matrices and data frames give NumPy results in float64. JAX arrays are read
    as float32 and give float32 JAX arrays, also under `jit` and `vmap`.
    """

    bin_edges: boosting.BinEdges
    ensemble: boosting.PackedEnsemble
    sum_scale: Float[Tensor, ""]
    """The link function is applied to `bias + sum_scale * sums`."""
    bias: Float[Tensor, " sums"]
    target_scale: TargetScale
    """Folded into `sum_scale` and `bias` for an equivariant link. Otherwise its origin is 0."""
    link: str = eqx.field(static=True)
    signature: InputSignature = eqx.field(static=True)
    classes: tuple[Hashable, ...] | None = eqx.field(static=True)
    """A classifier's labels, in the order of its outputs."""
    gives_quantiles: bool = eqx.field(static=True)

    @classmethod
    def from_model(cls, model: Estimator | str | os.PathLike) -> Self:
        """Export a boosted model to arrays, and verify them against the model's predictions.

        Args:
            model: a fitted model of XGBoost, LightGBM or CatBoost, as a scikit-learn wrapper, a
                native booster or the path of the library's model file; or a fitted GradientBoosting
                or HistGradientBoosting model.

        Returns:
            The same trees, on the default device.

        Raises:
            ValueError: the model cannot be exported exactly, or its file is damaged.

        Example:
            >>> from sklearn.ensemble import GradientBoostingRegressor
            >>> model = GradientBoostingRegressor().fit([[0], [1]], [10, 20])
            >>> BoostedTrees.from_model(model).predict([[0.2], [0.9]]).round(2)
            array([10., 20.])
        """
        if isinstance(model, str | os.PathLike):
            model = load_booster_file(model)
        model = model.estimator if isinstance(model, FrozenEstimator) else model
        if find_reader(model) and not is_fitted_or_native(model):
            raise ValueError(f"This {type(model).__name__} is not fitted. Call its fit first.")
        return cls.from_booster(read_booster(model)).to_device()

    @classmethod
    def from_booster(cls, booster: Booster) -> Self:
        """Pack `booster` on the host. Raise `ExportError` unless it matches the library."""
        shape = len(booster.bias), booster.signature.n_features
        bin_edges, ensemble, offsets, unit = pack_booster(booster.tables, booster.groups, *shape)
        bias, sum_scale, scale = booster.bias + offsets, unit, TargetScale.identity()
        if booster.link in EQUIVARIANT_LINKS:
            # Sorting permutes the outputs, so quantiles must share one origin.
            origin = bias if len(bias) > 1 and not booster.gives_quantiles else np.asarray(bias[0])
            scale = TargetScale(origin, np.full(origin.shape, unit))
            bias, sum_scale = (bias - origin) / unit, 1.0
        trees = cls(
            bin_edges=bin_edges.pad(),
            ensemble=ensemble.pad(bin_edges),
            sum_scale=np.asarray(sum_scale, np.float32),
            bias=bias.astype(np.float32),
            target_scale=scale,
            link=booster.link,
            signature=booster.signature,
            classes=booster.classes,
            gives_quantiles=booster.gives_quantiles,
        )
        _check_against_library(trees, booster, _make_test_rows(bin_edges, booster))
        return trees

    @property
    def n_features(self) -> int:
        return self.signature.n_features

    @property
    def is_classifier(self) -> bool:
        return self.classes is not None

    @property
    def n_outputs(self) -> int:
        return self.ensemble.n_sums + (self.link == "binary")

    def predict(self, X: Table) -> Float[Tensor, "rows *outputs"]:
        """Return the library's `predict_proba(X)` for a classifier, otherwise its `predict(X)`."""
        X, width = self.signature.select(X), 2 * self.n_outputs
        if isinstance(X, jax.Array) or is_traced(self.bin_edges):
            inputs = self.inputs_from_arrays(X, None)
            return map_rows(_predict_denormalized, self, inputs, values_per_row=width)
        if X.shape[0] and can_run_on_host():
            return map_on_host(self._predict_on_host, self._encode_rows(X))
        bins, postprocess = self.inputs_from_arrays(X, None).bin_indices, self._denormalize
        return map_rows(_evaluate_bins, self, bins, values_per_row=width, postprocess=postprocess)

    def drop_variance(self) -> Self:
        """Return the model of the mean if the outputs are a mean and a variance, else `self`."""
        if self.link != "mean_and_variance":
            return self
        ensemble = dataclasses.replace(self.ensemble, leaf_values=self.ensemble.leaf_values[:1])
        return dataclasses.replace(self, ensemble=ensemble, bias=self.bias[:1], link="identity")

    def rescale_to_targets(self, targets: RowFloats) -> Self:
        """Return a copy of a single-output model whose `target_scale` is fitted to `targets`."""
        old_scale, new_scale = self.target_scale, TargetScale.from_targets(targets)
        if self.link not in EQUIVARIANT_LINKS:
            scale = TargetScale(old_scale.origin, new_scale.unit)
            return dataclasses.replace(self, target_scale=scale)
        sum_scale = np.asarray(self.sum_scale * old_scale.unit / new_scale.unit, np.float32)
        bias = new_scale.normalize(old_scale.denormalize(np.asarray(self.bias, float)))
        return dataclasses.replace(self, sum_scale=sum_scale, bias=bias, target_scale=new_scale)

    def inputs_from_table(self, table: Table, features: HostFeatures) -> ModelInputs:
        bins = find_bins_on_host(self.bin_edges, features)
        return ModelInputs(mask_infinities(features), bin_indices=bins)

    def inputs_from_arrays(self, X: Table, prediction: Table | None) -> ModelInputs:
        if prediction is not None:
            return self.inputs_from_prediction(X, prediction)
        X = self.signature.select(X)
        if isinstance(X, jax.Array):
            return ModelInputs(X.astype(jnp.float32))
        encoded = self._encode_rows(X)
        features = LazyRows(X.shape, lambda rows: to_features(encoded[rows], casting=KEEP_INFINITY))
        if is_traced(self.bin_edges):
            return ModelInputs(features)
        bins = LazyRows(X.shape, lambda rows: find_bins_on_host(self.bin_edges, encoded[rows]))
        return ModelInputs(features, bin_indices=bins)

    def evaluate(self, inputs: ModelInputs, allowed: MemberMask | None = None) -> ModelOutputs:
        if inputs.outputs is not None:
            return ModelOutputs(inputs.outputs, None)
        if inputs.bin_indices is None:
            sums = boosting.sum_leaves_for_rows(self.bin_edges, self.ensemble, inputs.features)
            return ModelOutputs(self._apply_link(sums), None)
        return ModelOutputs(_evaluate_bins(self, inputs.bin_indices), None)

    def to_device(self) -> Self:
        return dataclasses.replace(self, ensemble=to_device(self.ensemble))

    def _apply_link(self, sums: Float[Tensor, "rows sums"]) -> Float[Tensor, "rows outputs"]:
        outputs = LINKS[self.link](self.bias[None] + self.sum_scale * sums)
        if self.link in EQUIVARIANT_LINKS:
            return outputs
        return self.target_scale.normalize_difference(outputs)

    def _encode_rows(self, X: Table) -> LazyRows:
        """Lazily encode the selected columns `X`, in the precision that the library uses."""
        encoding = self.signature.make_encoding(X)
        return LazyRows(X.shape, lambda rows: encoding.encode(take_rows(X, rows)))

    def _predict_on_host(self, X: HostFeatures) -> np.ndarray:
        sums = sum_leaves_on_host(self.bin_edges, self.ensemble, X)
        return self._denormalize(self._apply_link(sums))

    def _denormalize(self, values: Float[Tensor, "rows outputs"]) -> Tensor:
        values = self.target_scale.denormalize(values)
        return values if self.n_outputs > 1 else values[:, 0]


def is_fitted_or_native(model: Estimator) -> bool:
    """Whether `model` is fitted or is a native booster, which has no `fit` method."""
    return not hasattr(model, "fit") or is_fitted(model)


def is_fitted(model: Estimator) -> bool:
    """Whether `model` is fitted. False if that cannot be determined."""
    if hasattr(model, "is_fitted"):  # CatBoost
        return bool(model.is_fitted())
    try:
        check_is_fitted(model)
    except (AttributeError, TypeError):  # NotFittedError is an AttributeError
        return False
    return True


def get_fitted_feature_names(model: Estimator) -> Sequence[str] | None:
    """Return the feature names of a fitted model or pipeline step, or None if it has none."""
    if isinstance(model, BoostedTrees):
        return model.signature.names
    reader = find_reader(model)
    if reader and is_fitted_or_native(model):
        return reader.get_feature_names(model)
    return gradient_boosting_reader.get_feature_names(model)  # scikit-learn's convention


def _evaluate_bins(trees: BoostedTrees, bins: Int32[Tensor, "rows used"]) -> Tensor:
    return trees._apply_link(boosting.sum_leaves_for_bins(trees.ensemble, bins))


def _predict_denormalized(trees: BoostedTrees, inputs: ModelInputs) -> Tensor:
    return trees._denormalize(trees.evaluate(inputs).values)


def _check_against_library(trees: BoostedTrees, booster: Booster, rows: HostFeatures) -> None:
    sums = sum_leaves_on_host(trees.bin_edges, trees.ensemble, rows)
    actual = trees.target_scale.denormalize(trees._apply_link(sums))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing feature names
        expected = np.asarray(booster.predict(rows), float).reshape(len(rows), -1)
    if booster.link == "binary" and expected.shape[1] == 1:
        actual = actual[:, 1:]
    # XGBoost rounds to float32 after every tree.
    rounding = 4e-7 * len(booster.tables) ** 0.5 * np.abs(expected)
    spread = np.abs(expected - np.median(expected, axis=0)).max()
    tolerance = 1e-4 * (spread + 1e-2 * bool(trees.classes)) + 10 * rounding
    if expected.shape != actual.shape or not (np.abs(actual - expected) <= tolerance).all():
        raise ExportError("This model predicts something other than the sum of its trees")


def _make_test_rows(bin_edges: UnpaddedBinEdges, booster: Booster) -> HostFeatures:
    """Generate rows whose values are on a threshold, just above one, or missing."""
    signature, generator = booster.signature, np.random.default_rng(0)
    precision = np.float64 if signature.casting.keeps_float64 else np.float32
    row_count = int(np.clip(MAX_TEST_VALUE_COUNT // signature.n_features, 16, MAX_TEST_ROW_COUNT))
    finite_bin_counts = np.maximum(np.diff(bin_edges.starts) - 2, 1)
    shape = row_count, len(bin_edges.features)
    bins = bin_edges.starts[:-1] + generator.integers(finite_bin_counts, size=shape)
    values = bin_edges.edges[bins].clip(-1e38, 1e38).astype(precision)
    values = np.where(generator.random(shape) < 0.5, values, np.nextafter(values, np.inf))
    if booster.accepts_nan:
        values[generator.random(shape) < TEST_MISSING_RATE] = np.nan
    rows = np.zeros((row_count, signature.n_features), precision)
    rows[:, bin_edges.features] = values
    return rows


def _exp(sums: Sums) -> Sums:
    xp = get_namespace(sums)
    return xp.exp(xp.minimum(sums, MAX_EXPONENT))


def _sigmoid(sums: Sums) -> Sums:
    return 1 / (1 + _exp(-sums))


def _softmax(sums: Sums) -> Sums:
    odds = _exp(sums - sums.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def _mean_and_variance(sums: Sums) -> Sums:
    return get_namespace(sums).hstack([sums[:, :1], _exp(2 * sums[:, 1:])])


# The inverse link functions, which map a model's sums to its outputs, in NumPy or JAX.
LINKS: dict[str, Callable[[Sums], Sums]] = {
    "identity": lambda sums: sums,
    "sorted": lambda sums: get_namespace(sums).sort(sums, axis=1),
    "exp": _exp,
    "sigmoid": _sigmoid,
    "binary": lambda sums: _sigmoid(get_namespace(sums).hstack([-sums, sums])),
    "softmax": _softmax,
    "softplus": lambda sums: get_namespace(sums).logaddexp(sums, 0),
    "signed_square": lambda sums: sums * abs(sums),
    "mean_and_variance": _mean_and_variance,
}
EQUIVARIANT_LINKS = "identity", "sorted"
"""The links that commute with shifting and scaling the sums."""
