"""The adaptive method's meta-features: from the model, two base models and the neighbours."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcp.methods.adaptive.boosting import fit_boosting
from jaxcp.methods.adaptive.kernel_ridge import KernelRidge, fit_kernel_ridge
from jaxcp.methods.adaptive.outlier_filter import find_outliers
from jaxcp.methods.base import Sample
from jaxcp.methods.cross_fitting import (
    CrossFitResult,
    FitIndices,
    Folds,
    RowIndices,
    RowMask,
    cross_fit,
    map_parallel,
)
from jaxcp.methods.fitting.neighborhood import Neighborhood, PairResiduals
from jaxcp.methods.fitting.standardizer import MAX_MODEL_Z_SCORE, MAX_Z_SCORE, Standardizer
from jaxcp.models.base import ModelInputs, Rows
from jaxcp.models.boosted import BoostedTrees
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.batching.batches import take_batch_rows
from jaxcp.runtime.pytrees import Module

# Tuned on half of the paper's data sets.
NEIGHBOR_COUNT = 20
MAX_COORDINATE_COUNT = 32

MAX_REFERENCE_COUNT = 2**14  # bounds the cost of a new row's search
PCA_SAMPLE_SIZE = 2048  # enough for 32 axes
MIN_VARIANCE_RATIO = 0.8  # on held-out rows; distances then shrink by about a tenth
PARTNER_COUNT = 2  # few are needed, since each meta-feature averages several neighbours
ROUNDING_TOLERANCE = 1e-5  # a spread or error below this is float32 rounding


class BoostedResidual(NamedTuple):
    """Estimates of the kernel ridge regression's residual."""

    boosted: Float[Tensor, " rows"]
    """The boosted trees' prediction of the residual."""
    at_neighbors: Float[Tensor, "rows neighbors"]
    """The residuals of the row's neighbours."""
    log_error: Float[Tensor, " rows"]
    """The predicted log absolute residual, relative to its mean."""


class MetaFeatures(NamedTuple):
    """JAX arrays for new rows. For a sample's rows, NumPy arrays that are cross-fitted."""

    prediction: Float[Tensor, " rows"]
    spread: Float[Tensor, " rows"]
    ridge_prediction: Float[Tensor, " rows"]
    ridge_residual: BoostedResidual
    coordinates: Float[Tensor, "rows coordinates"]
    squared_distances: Float[Tensor, "rows neighbors"]
    targets: Float[Tensor, "rows neighbors"]
    residuals: Float[Tensor, "rows neighbors"]


class ResidualBooster(Module):
    boosted: BoostedTrees
    at_references: Float[Tensor, " capacity"]


class MetaFeatureModel(Module):
    """Computes the meta-features of new rows."""

    neighborhood: Neighborhood
    ridge: KernelRidge
    """Its inputs are the features as `neighborhood` standardises them."""
    residual_booster: ResidualBooster
    targets: Float[Tensor, " capacity"]
    residuals: Float[Tensor, " capacity"]
    k: int = eqx.field(static=True)
    spread_tolerance: float = eqx.field(static=True)

    def __call__(self, rows: Rows) -> MetaFeatures:
        coordinates = self.neighborhood.compute_coordinates(rows.features)
        squared_distances, ids = self.neighborhood.find_neighbors(coordinates, self.k)
        ridge_outputs = self.ridge(self.neighborhood.standardizer(rows.features))
        return MetaFeatures(
            prediction=rows.prediction,
            spread=_compute_spread(rows, self.spread_tolerance),
            ridge_prediction=ridge_outputs[:, 0],
            ridge_residual=self._predict_boosted_residual(rows.features, ids, ridge_outputs),
            coordinates=coordinates,
            squared_distances=squared_distances,
            targets=self.targets[ids],
            residuals=self.residuals[ids],
        )

    def _predict_boosted_residual(
        self, features: Tensor, neighbor_indices: Int[Tensor, "rows k"], ridge_outputs: Tensor
    ) -> BoostedResidual:
        trees, at_references = self.residual_booster.boosted, self.residual_booster.at_references
        boosted = trees.target_scale.denormalize(trees.evaluate(ModelInputs(features)).values[:, 0])
        return BoostedResidual(boosted, at_references[neighbor_indices], ridge_outputs[:, 1])

    def map_reference_arrays(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `transform` applied to each array that is indexed by reference."""
        at_references = transform(self.residual_booster.at_references)
        booster = dataclasses.replace(self.residual_booster, at_references=at_references)
        targets, residuals = transform(self.targets), transform(self.residuals)
        return dataclasses.replace(
            self, residual_booster=booster, targets=targets, residuals=residuals
        )


class MetaFeatureFit(NamedTuple):
    model: MetaFeatureModel
    meta_features: MetaFeatures
    """For all rows of the sample."""
    inliers: Int[np.ndarray, " inliers"]
    """`fit_indices` without the outliers. Meta-features depend on no other row's target."""
    compute_from_subset: Callable[[RowMask, RowIndices], MetaFeatures]
    """Given `(mask, indices)`, recomputes those rows with all but the forest fitted on `mask`."""


def fit_meta_features(sample: Sample, folds: Folds, fit_indices: FitIndices) -> MetaFeatureFit:
    rows = sample.rows
    standardizer = Standardizer.from_features(rows.features[fit_indices], limit=MAX_MODEL_Z_SCORE)
    features = np.asarray(standardizer(rows.features))

    def fit_ridge(mask: Bool[np.ndarray, " fit_rows"]) -> CrossFitResult:
        return fit_kernel_ridge(features, sample.targets, folds, fit_indices[mask])

    # Kernel ridge may be far more accurate than the forest, and so reveal further outliers.
    is_inlier = ~find_outliers(sample.residuals[fit_indices])
    ridge_fit = fit_ridge(is_inlier)
    is_outlier = find_outliers(is_inlier * (sample.targets - ridge_fit.held_out[:, 0])[fit_indices])
    if is_outlier.any():
        is_inlier &= ~is_outlier
        ridge_fit = fit_ridge(is_inlier)
    inliers = fit_indices[is_inlier]

    def compute_ridge_residuals(mask: RowMask) -> Float[np.ndarray, " rows"]:
        """Return the residuals of the kernel ridge regression fitted on the rows in `mask`."""
        return sample.targets - ridge_fit.get_model(mask).prediction

    boosting_fit = fit_boosting(rows.features, compute_ridge_residuals, folds, inliers)

    axes = _select_search_axes(features[fit_indices[:PCA_SAMPLE_SIZE]], sample.seed)
    references = inliers[:MAX_REFERENCE_COUNT]
    neighborhood = Neighborhood.from_sample(sample, references, standardizer, axes)
    pairs = PairResiduals(sample, references, neighborhood)
    targets = sample.targets[references]
    errors = np.nan_to_num(pairs.compute_reference_errors(PARTNER_COUNT))
    booster = ResidualBooster(boosting_fit.model, targets - ridge_fit.model.prediction[references])
    model = MetaFeatureModel(
        neighborhood=neighborhood,
        ridge=ridge_fit.model.ridge,
        residual_booster=booster,
        targets=targets,
        residuals=np.sign(sample.residuals[references]) * errors,
        k=NEIGHBOR_COUNT,
        spread_tolerance=ROUNDING_TOLERANCE,
    ).map_reference_arrays(neighborhood.pad_to_capacity)

    neighbors = neighborhood.find_sample_neighbors(sample, NEIGHBOR_COUNT)
    fit_references = map_parallel(lambda mask: compute_ridge_residuals(mask)[references])
    neighbor_fit = cross_fit(
        folds,
        int(folds.max()) + 1,
        fit_references,
        lambda residuals, indices: residuals[neighbors.ids[indices]],
    )
    ridge_prediction, log_error = ridge_fit.held_out.T
    meta_features = MetaFeatures(
        prediction=rows.prediction,
        spread=_compute_spread(rows, ROUNDING_TOLERANCE),
        ridge_prediction=ridge_prediction,
        ridge_residual=BoostedResidual(boosting_fit.held_out, neighbor_fit.held_out, log_error),
        coordinates=features if axes is None else features @ axes,
        squared_distances=neighbors.squared_distances,
        targets=targets[neighbors.ids],
        residuals=np.nan_to_num(pairs.compute_neighbor_residuals(neighbors.ids)),
    )

    def compute_from_subset(mask: RowMask, indices: RowIndices) -> MetaFeatures:
        selected = take_batch_rows(meta_features, indices)
        is_excluded = ~mask[references[neighbors.ids[indices]]]
        outputs, *estimates = (
            component.predict(component.get_model(mask), indices)
            for component in (ridge_fit, boosting_fit, neighbor_fit)
        )
        return selected._replace(
            ridge_prediction=outputs[:, 0],
            ridge_residual=BoostedResidual._make([*estimates, outputs[:, 1]]),
            squared_distances=selected.squared_distances + np.float32(MAX_Z_SCORE) * is_excluded,
        )

    return MetaFeatureFit(model, meta_features, inliers, compute_from_subset)


def _select_search_axes(
    features: Float[np.ndarray, "rows features"], seed: int
) -> Float[np.ndarray, "features axes"] | None:
    """Return the projection for the neighbour search, or None if the features are few.

    Principal axes fitted to noise stretch only the rows they were fitted on, so calibration rows
    and new rows would not be exchangeable. Random axes treat all rows alike.
    """
    row_count, feature_count = features.shape
    if feature_count <= MAX_COORDINATE_COUNT:
        return None
    first_half, second_half = features[: row_count // 2], features[row_count // 2 :]
    candidate_axes = _compute_principal_axes(first_half)
    held_out_variance = np.square(second_half @ candidate_axes).mean()
    if held_out_variance >= MIN_VARIANCE_RATIO * np.square(first_half @ candidate_axes).mean():
        return _compute_principal_axes(features)
    directions = np.random.default_rng([seed, 2]).normal(size=(feature_count, MAX_COORDINATE_COUNT))
    return np.linalg.qr(directions)[0].astype(np.float32)


def _compute_principal_axes(
    features: Float[np.ndarray, "rows features"],
) -> Float[np.ndarray, "features axes"]:
    axes = np.linalg.svd(features, full_matrices=False)[2]
    return np.ascontiguousarray(axes[:MAX_COORDINATE_COUNT].T)


def _compute_spread(rows: Rows, tolerance: float) -> Float[Tensor, " rows"]:
    """A model without trees has a constant spread, which the regressions then ignore."""
    xp = get_namespace(rows.prediction)
    if rows.spread is None:
        return xp.ones_like(rows.prediction)
    return xp.maximum(rows.spread - tolerance, 0)
