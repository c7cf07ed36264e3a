"""The sampling variance of the adaptive method's prediction over training sets.

The forest's term is estimated from its trees. For the correction's term, the correction is fitted
on two disjoint subsets of the rows, and the two fits are compared on validation rows.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcp.methods.adaptive.meta_features import ROUNDING_TOLERANCE, MetaFeatures
from jaxcp.methods.base import StandardErrorModel
from jaxcp.methods.cross_fitting import FitIndices, Folds
from jaxcp.runtime.arrays import Tensor

VALIDATION_FOLD_COUNT = 2  # of ten; the remaining even and odd folds form the two subsets
MAX_VALIDATION_ROW_COUNT = 2048
FINITE_DIFFERENCE_STEP = 0.01  # a fraction of the median scale
# Tuned in simulations of smooth, stepped, noisy and noise-free targets. Going from a subset to all
# rows multiplies the variance by 0.4 for a linear model and by 1 for a neighbour mean. With little
# noise the factor is far smaller, which the decrease in the errors reveals.
VARIANCE_SHRINKAGE = 0.7
CORRELATION = 0.5  # between the sampling errors of the forest and the correction


class VarianceSplit(NamedTuple):
    validation_indices: Int[np.ndarray, " validation"]
    masks: Bool[np.ndarray, "2 rows"]

    @classmethod
    def from_folds(cls, folds: Folds, fit_indices: FitIndices) -> Self:
        indices = fit_indices[folds[fit_indices] < VALIDATION_FOLD_COUNT][:MAX_VALIDATION_ROW_COUNT]
        return cls(indices, (folds >= VALIDATION_FOLD_COUNT) & (folds % 2 == np.arange(2)[:, None]))


class CorrectionVariance(StandardErrorModel):
    forest_sensitivity: Float[Tensor, ""]
    """The derivative of the corrected prediction with respect to the forest's."""
    scale_fraction: Float[Tensor, ""]
    """The correction's standard error, as a fraction of the scale of a row's band."""
    correlation: Float[Tensor, ""]

    @classmethod
    def from_errors(
        cls,
        compute_correction: Callable[[MetaFeatures], Float[np.ndarray, " validation"]],
        meta: MetaFeatures,
        errors: Float[np.ndarray, " validation"],
        subset_errors: Float[np.ndarray, "2 validation"],
        scales: Float[np.ndarray, " validation"],
    ) -> Self:
        """`errors` are the cross-fitted correction's residuals; `subset_errors` each subset's."""
        step = FINITE_DIFFERENCE_STEP * np.median(scales)
        perturbed = meta._replace(prediction=meta.prediction + step)
        sensitivity = 1 + np.mean(compute_correction(perturbed) - compute_correction(meta)) / step
        ratio = np.abs(errors).mean() / (np.abs(subset_errors).mean() + ROUNDING_TOLERANCE)
        subset_variance = subset_errors.var(axis=0, ddof=1).mean()
        variance = VARIANCE_SHRINKAGE * min(ratio, 1) ** 2 * subset_variance
        fields = sensitivity, np.sqrt(variance / np.square(scales).mean()), CORRELATION
        return cls(*(np.asarray(field, np.float32) for field in fields))

    def compute_standard_error(
        self, forest_errors: Float[np.ndarray, " rows"], scales: Float[np.ndarray, " rows"]
    ) -> Float[np.ndarray, " rows"]:
        forest = float(self.forest_sensitivity) * forest_errors
        correction = float(self.scale_fraction) * scales
        covariance_term = 2 * float(self.correlation) * forest * correction
        return np.sqrt(forest**2 + correction**2 + covariance_term)
