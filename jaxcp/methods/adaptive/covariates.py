"""Converts meta-features to the inputs of the adaptive method's correction and distribution."""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jaxcp.methods.adaptive.meta_features import ROUNDING_TOLERANCE, MetaFeatures
from jaxcp.runtime.arrays import Tensor, get_namespace, safe_sqrt
from jaxcp.runtime.pytrees import Module

# These and the defaults of `CovariateOffsets` were tuned on half of the paper's data sets.
# Penalties are in pseudo-rows, so the width tends to a constant on small samples.
NEAR_NEIGHBOR_COUNT = 5
SEGMENT_COUNT = 6
ERROR_PENALTY = 250.0
RIDGE_ERROR_PENALTY = 100.0
PREDICTION_PENALTY = 600.0
COORDINATE_PENALTY = 100.0  # multiplied by max(10, number of coordinates)

FEATURES_LABEL = "features"


class CovariateOffsets(NamedTuple):
    """Constants added to a quantity before dividing by it or taking its logarithm."""

    squared_distance: float = 1e-6
    distance: float = 1e-3
    closeness: float = 0.1
    error: float = 0.05
    """A fraction of `typical_error`, as is `disagreement`."""
    disagreement: float = 0.5
    spread: float = 0.1
    """A fraction of `typical_spread`."""


class PenalizedColumns(NamedTuple):
    columns: Float[Tensor, "rows columns"]
    penalties: Float[np.ndarray, " columns"]
    names: tuple[str, ...]
    """Each column's label in the explanation of widths."""


def _make_block(name: str, columns: Tensor, penalty: float) -> PenalizedColumns:
    return PenalizedColumns(columns, np.full(columns.shape[1], penalty), (name,) * columns.shape[1])


class Covariates(Module):
    """Accepts NumPy or JAX arrays."""

    knots: Float[Tensor, " knots"]
    """Quantiles of the prediction. Both models are piecewise linear in it, with these knots."""
    typical_spread: Float[Tensor, ""]
    typical_error: Float[Tensor, ""]
    near_neighbor_count: int = eqx.field(static=True)
    offsets: CovariateOffsets = eqx.field(static=True)

    base_model_count: ClassVar[int] = 4
    base_model_error_count: ClassVar[int] = 2

    @classmethod
    def from_meta_features(
        cls,
        meta: MetaFeatures,
        residuals: Float[np.ndarray, " rows"],
        inliers: Int[np.ndarray, " inliers"],
    ) -> Self:
        knots = np.quantile(meta.prediction[inliers], np.linspace(0, 1, SEGMENT_COUNT + 1))
        spread = meta.spread[inliers].mean() + ROUNDING_TOLERANCE
        error = np.abs(residuals[inliers]).mean() + ROUNDING_TOLERANCE
        knots, spread, error = (np.asarray(value, np.float32) for value in (knots, spread, error))
        return cls(knots, spread, error, NEAR_NEIGHBOR_COUNT, CovariateOffsets())

    def compute_correction_inputs(self, meta: MetaFeatures) -> Float[Tensor, "rows columns"]:
        xp = get_namespace(meta.prediction)
        prediction = meta.prediction[:, None]
        weights = self._compute_weights(meta)
        estimates = [base - meta.prediction for base in self._get_base_model_predictions(meta)]
        estimates += self._compute_local_means(meta.residuals, weights)
        estimates += self._compute_local_means(meta.targets - prediction, weights)
        stacked = xp.column_stack(estimates)
        spread = meta.spread[:, None] / self.typical_spread
        centred_spread = (spread - 1) / (spread + 1)
        constant = self.typical_error * xp.ones_like(prediction)
        columns = (stacked, centred_spread * stacked, self._compute_ramps(prediction), constant)
        # Where the trees agree exactly, as on tied targets, the correction is 0.
        return xp.column_stack(columns) * spread / (spread + self.offsets.spread)

    def compute_distribution_inputs(
        self,
        meta: MetaFeatures,
        prediction: Float[Tensor, " rows"],
        correction: Float[Tensor, " rows"],
    ) -> PenalizedColumns:
        xp = get_namespace(prediction)
        distances = safe_sqrt(meta.squared_distances)
        weights = 1 / (distances + self.offsets.distance)
        residuals, deviations = (abs(meta.residuals), abs(meta.targets - prediction[:, None]))
        closeness = 1 / (distances + self.offsets.closeness)
        closeness = xp.column_stack([closeness[:, 0], closeness.mean(axis=1)])

        errors = {
            "spread of the trees": [meta.spread],
            "errors of the neighbours": self._compute_local_means(residuals, weights),
            "targets of the neighbours": self._compute_local_means(deviations, weights),
        }
        blocks = [
            *(self._make_error_block(name, errors[name], self.offsets.error) for name in errors),
            *self._compute_base_model_errors(meta),
        ]
        corrections = xp.column_stack([correction, abs(correction)])
        coordinate_penalty = COORDINATE_PENALTY * max(10, meta.coordinates.shape[1])
        ramps = self._compute_ramps(prediction[:, None])
        blocks += [
            _make_block("distance to the neighbours", xp.log(closeness), ERROR_PENALTY),
            _make_block("level of the prediction", ramps, PREDICTION_PENALTY),
            _make_block("size of the correction", corrections, PREDICTION_PENALTY),
            _make_block(FEATURES_LABEL, meta.coordinates, coordinate_penalty),
        ]
        columns, penalties, names = zip(*blocks, strict=True)
        return PenalizedColumns(xp.column_stack(columns), np.concatenate(penalties), sum(names, ()))

    def count_correction_inputs(self) -> int:
        """Two columns for each base model and local mean, plus the ramps and a constant."""
        return 2 * (4 + self.base_model_count) + len(self.knots)

    def count_distribution_inputs(self, coordinate_count: int) -> int:
        """Nine columns of errors, closeness and correction, plus those named here."""
        return 9 + self.base_model_error_count + len(self.knots) - 1 + coordinate_count

    def _get_base_model_predictions(self, meta: MetaFeatures) -> list[Float[Tensor, " rows"]]:
        """Return the kernel ridge prediction, alone and plus each estimate of its residual."""
        ridge_residual, weights = meta.ridge_residual, self._compute_weights(meta)
        local_means = self._compute_local_means(ridge_residual.at_neighbors, weights)
        estimates = 0, ridge_residual.boosted, *local_means
        return [meta.ridge_prediction + estimate for estimate in estimates]

    def _compute_base_model_errors(self, meta: MetaFeatures) -> list[PenalizedColumns]:
        predictions = [meta.prediction, *self._get_base_model_predictions(meta)]
        deviation = safe_sqrt(get_namespace(meta.prediction).stack(predictions).var(axis=0))
        log_error, offset = meta.ridge_residual.log_error[:, None], self.offsets.disagreement
        return [
            self._make_error_block("disagreement of the models", [deviation], offset),
            _make_block("errors of the smooth model", log_error, RIDGE_ERROR_PENALTY),
        ]

    def _make_error_block(self, name: str, errors: list[Tensor], offset: float) -> PenalizedColumns:
        xp = get_namespace(*errors)
        log_errors = xp.log(xp.column_stack(errors) + offset * self.typical_error)
        return _make_block(name, log_errors, ERROR_PENALTY)

    def _compute_weights(self, meta: MetaFeatures) -> Float[Tensor, "rows neighbors"]:
        return 1 / (meta.squared_distances + self.offsets.squared_distance)

    def _compute_local_means(
        self, values: Float[Tensor, "rows neighbors"], weights: Float[Tensor, "rows neighbors"]
    ) -> list[Float[Tensor, " rows"]]:
        """Return weighted means over the nearest `near_neighbor_count` and over all neighbours."""
        weighted = values * weights
        ends = self.near_neighbor_count, None
        return [weighted[:, :end].sum(axis=1) / weights[:, :end].sum(axis=1) for end in ends]

    def _compute_ramps(self, prediction: Float[Tensor, "rows 1"]) -> Float[Tensor, "rows segments"]:
        """Return a piecewise-linear basis that is 0 at the median and constant beyond the knots."""
        starts, ends = self.knots[None, :-1], self.knots[None, 1:]
        median = self.knots[len(self.knots) // 2]
        return prediction.clip(starts, ends) - median.clip(starts, ends)
