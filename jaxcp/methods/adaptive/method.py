"""The adaptive method: a corrected prediction, with a learned distribution around it."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxcp.conformal.band import Band
from jaxcp.data.support import CensoringIntervals
from jaxcp.methods.absolute import Absolute
from jaxcp.methods.adaptive.correction_variance import CorrectionVariance, VarianceSplit
from jaxcp.methods.adaptive.covariates import FEATURES_LABEL, Covariates, PenalizedColumns
from jaxcp.methods.adaptive.extrapolation import TrainingRange
from jaxcp.methods.adaptive.meta_features import (
    ROUNDING_TOLERANCE,
    MetaFeatureFit,
    MetaFeatureModel,
    MetaFeatures,
    fit_meta_features,
)
from jaxcp.methods.adaptive.mixture_regression import (
    CensoredTargets,
    ResidualDistribution,
    fit_mixture_regression,
)
from jaxcp.methods.adaptive.outlier_filter import sample_balanced_rows
from jaxcp.methods.base import (
    FOLD_COUNT,
    Method,
    Rule,
    RuleWithCorrection,
    RuleWithWidthFactors,
    Sample,
    WidthFactors,
)
from jaxcp.methods.cross_fitting import (
    CrossFitResult,
    FitIndices,
    Folds,
    RowMask,
    cross_fit,
    map_parallel,
)
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import take_batch_rows
from jaxcp.runtime.threads import limit_blas

EXPLAINED_LOGIT = float(np.log(0.95 / 0.05))  # not tuned: the explained width is that at 90%
MIN_TRAINING_ROW_COUNT = 30  # three in each fold
FINE_FOLD_COUNT = 2 * FOLD_COUNT  # with more folds, held-out errors are closer to new rows'
# Tuned on half of the paper's data sets.
CORRECTION_PENALTY = 40.0  # in pseudo-rows, so the correction vanishes on small samples
MIN_NOISE_VARIANCE = 0.3  # a row's noise variance is this plus spread / typical_spread


@dataclasses.dataclass(frozen=True)
class Adaptive(Method):
    """Correct the prediction, and learn each row's distribution around it.

    The correction stacks the model with a kernel ridge regression, boosted trees and the nearest
    neighbours. The distribution depends on the trees' spread, the neighbours' errors, the
    prediction and the features.

    Args:
        recenter: whether to correct the prediction. None corrects it unless the model is frozen or
            does not estimate the plain mean, as with monotonic constraints or sample weights.
    """

    recenter: bool | None = None

    learns_support: ClassVar[bool] = True
    most_features: ClassVar[int] = 2**10

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        if self.recenter not in (None, True, False):
            raise ValueError(f"recenter is {self.recenter!r}. Pass True, False or None.")
        is_correctable = not (sample.frozen or sample.constrained)
        recenter = is_correctable if self.recenter is None else bool(self.recenter)
        folds = sample.folds(FINE_FOLD_COUNT)
        fit_indices = sample_balanced_rows(sample.groups, sample.seed)
        if not _can_fit(sample, folds, fit_indices):
            return Absolute().fit(sample)

        # On small matrices, NumPy's and SciPy's BLAS thread pools only contend.
        with limit_blas(1):
            return _fit_rule(sample, folds, fit_indices, recenter)


class AdaptiveRule(RuleWithWidthFactors, RuleWithCorrection):
    meta_feature_model: MetaFeatureModel
    covariates: Covariates
    correction_weights: Float[Tensor, " columns"]
    max_correction: Float[Tensor, ""]
    distribution: ResidualDistribution
    correction_variance: CorrectionVariance | None
    """None unless the rule corrects a forest's prediction."""
    recenter: bool = eqx.field(static=True)
    training_range: TrainingRange

    def __call__(self, rows: Rows) -> Band:
        prediction, inputs, added_scale = self._correct_predictions(rows)
        return self.distribution.predict_band(prediction, inputs.columns, added_scale)

    def compute_width_factors(self, rows: Rows) -> WidthFactors:
        prediction, (columns, _, names), added_scale = self._correct_predictions(rows)
        slopes = self.distribution.compute_width_slopes(columns, EXPLAINED_LOGIT)
        terms = slopes * self.distribution.standardizer(columns)
        by_signal = {name: terms[:, np.equal(names, name)].sum(axis=1) for name in names}
        is_coordinate = np.equal(names, FEATURES_LABEL)
        by_feature, neighborhood = terms[:, is_coordinate], self.meta_feature_model.neighborhood
        if neighborhood.axes is not None:  # Each coordinate is a linear combination of features.
            raw_slopes = (slopes * self.distribution.standardizer.weight[None])[:, is_coordinate]
            feature_slopes = jnp.dot(raw_slopes, neighborhood.axes.T, precision="highest")
            by_feature = neighborhood.standardizer(rows.features) * feature_slopes
        del by_signal[FEATURES_LABEL]
        widened = self.distribution.predict_band(prediction, columns, added_scale)
        original = self.distribution.predict_band(prediction, columns, 0.0)
        by_signal["extrapolation"] = jnp.log(widened.scale / original.scale)
        return WidthFactors(by_signal, by_feature)

    @property
    def standard_error_model(self) -> CorrectionVariance | None:
        return self.correction_variance

    def _correct_predictions(self, rows: Rows) -> tuple[Tensor, PenalizedColumns, Tensor]:
        """Return the prediction, the distribution's inputs and the added scale."""
        extrapolation = self.training_range.measure_extrapolation(rows)
        rows = self.training_range.clip_features(rows)
        meta = self.meta_feature_model(rows)
        terms = self.covariates.compute_correction_inputs(meta) * self.correction_weights[None]
        correction = jnp.clip(terms.sum(axis=1), -self.max_correction, self.max_correction)
        correction *= extrapolation.correction_weight
        prediction = rows.prediction + correction if self.recenter else rows.prediction
        inputs = self.covariates.compute_distribution_inputs(meta, prediction, correction)
        return prediction, inputs, extrapolation.added_scale


def _can_fit(sample: Sample, folds: Folds, fit_indices: FitIndices) -> bool:
    """Return whether every fold has rows, and the targets and residuals are not degenerate."""
    fold_count = len(np.unique(folds[fit_indices]))
    if len(fit_indices) < MIN_TRAINING_ROW_COUNT or fold_count < FINE_FOLD_COUNT:
        return False
    return bool(min(np.ptp(sample.targets), np.abs(sample.residuals).max()) > ROUNDING_TOLERANCE)


def _fit_rule(
    sample: Sample, folds: Folds, fit_indices: FitIndices, recenter: bool
) -> tuple[Rule, Band]:
    fitted = fit_meta_features(sample, folds, fit_indices)
    meta, inliers = fitted.meta_features, fitted.inliers
    covariates = Covariates.from_meta_features(meta, sample.residuals, inliers)
    correction = _fit_correction(covariates, meta, sample.residuals, folds, inliers)
    prediction = meta.prediction + recenter * correction.held_out

    inputs = covariates.compute_distribution_inputs(meta, prediction, correction.held_out)
    unit = float(np.abs(sample.targets - prediction)[inliers].mean()) + ROUNDING_TOLERANCE
    cells = sample.cells or CensoringIntervals(sample.targets, sample.targets)
    observed = CensoredTargets(prediction, cells, sample.floor_edge)
    distribution = fit_mixture_regression(
        inputs.columns, inputs.penalties, observed, folds % FOLD_COUNT, fit_indices, unit
    )
    band = distribution.model.build_band(prediction, distribution.held_out)

    variance = None
    if recenter and sample.forest is not None:
        split = VarianceSplit.from_folds(folds, fit_indices)
        variance = _estimate_correction_variance(
            fitted, covariates, correction, split, sample.residuals, band.scale
        )
    max_correction = np.asarray(2 * np.abs(correction.held_out).max())
    training_range = TrainingRange.from_sample(sample, inliers)
    components = fitted.model, covariates, correction.model, max_correction, distribution.model
    return AdaptiveRule(*components, variance, recenter, training_range), band


def _estimate_correction_variance(
    fitted: MetaFeatureFit,
    covariates: Covariates,
    correction: CrossFitResult,
    split: VarianceSplit,
    residuals: Float[np.ndarray, " rows"],
    scales: Float[np.ndarray, " rows"],
) -> CorrectionVariance:
    indices = split.validation_indices
    compute_inputs = covariates.compute_correction_inputs
    subset_corrections = [
        compute_inputs(fitted.compute_from_subset(mask, indices)) @ correction.get_model(mask)
        for mask in split.masks
    ]
    return CorrectionVariance.from_errors(
        compute_correction=lambda meta: compute_inputs(meta) @ correction.model,
        meta=take_batch_rows(fitted.meta_features, indices),
        errors=(residuals - correction.held_out)[indices],
        subset_errors=residuals[indices] - subset_corrections,
        scales=scales[indices],
    )


def _fit_correction(
    covariates: Covariates,
    meta: MetaFeatures,
    residuals: Float[np.ndarray, " rows"],
    folds: Folds,
    inliers: Int[np.ndarray, " inliers"],
) -> CrossFitResult:
    """Cross-fit a ridge regression of the residuals, with noisy rows down-weighted."""
    inputs = covariates.compute_correction_inputs(meta)
    noise = np.sqrt(meta.spread[inliers] / covariates.typical_spread + MIN_NOISE_VARIANCE)
    table = np.column_stack([inputs[inliers], residuals[inliers]]) / noise[:, None]

    def solve(mask: RowMask) -> Float[np.ndarray, " columns"]:
        selected = table[mask[inliers]].astype(float)
        moments = selected.T @ selected
        weights = np.zeros(inputs.shape[1])
        for _ in range(2):  # The penalty scales with the previous iteration's noise variance.
            variance = np.mean(np.square(selected[:, -1] - selected[:, :-1] @ weights))
            penalty = CORRECTION_PENALTY * variance + 1e-12
            ridge = moments[:-1, :-1] + penalty * np.eye(len(weights))
            weights = np.linalg.solve(ridge, moments[-1, :-1])
        return weights.astype(np.float32)

    return cross_fit(
        folds, FINE_FOLD_COUNT, map_parallel(solve), lambda weights, rows: inputs[rows] @ weights
    )
