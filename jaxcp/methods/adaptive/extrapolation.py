"""Measures how far a row lies outside the feature range on which the correction was fitted."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import scipy.stats
from jaxtyping import Array, Bool, Float, Int

from jaxcp.methods.base import Sample
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

# A feature's tail length is the mean excess of its most extreme rows. An exchangeable row exceeds
# the training range by two tail lengths with probability about 0.14 / row count at each end.
TAIL_FRACTION = 0.02
MIN_TAIL_ROW_COUNT = 3
MIN_TAIL_LENGTH = 0.03  # standard deviations, for a feature whose extremes are tied
MARGIN_TAIL_LENGTHS = 2.0
FADE_TAIL_LENGTHS = 4.0

MAX_SAMPLE_SIZE = 4096
BIN_COUNT = 8
MAX_P_VALUE = 1e-3


class Extrapolation(NamedTuple):
    correction_weight: Float[Tensor, " rows"]
    """Falls from 1 within the training range to 0 beyond it."""
    added_scale: Float[Tensor, " rows"]
    """The expected extrapolation error. It is 0 within the training range."""


class TrainingRange(Module):
    """A feature with no detectable effect, such as a row ID, is clipped and causes no fading."""

    standardizer: Standardizer
    bounds: Float[Tensor, "2 features"]
    """The lowest and the highest standardised value, with a margin."""
    fade_rates: Float[Tensor, "2 features"]
    """The decrease in `correction_weight` per standard deviation past a bound; 0 if clipped."""
    slopes: Float[Tensor, " features"]
    """With `intercept`, the linear trend of the target in the standardised features."""
    intercept: Float[Tensor, ""]
    model_error: Float[Tensor, ""]
    """The mean absolute error without the correction."""

    @classmethod
    def from_sample(cls, sample: Sample, inliers: Int[np.ndarray, " inliers"]) -> Self:
        standardizer = Standardizer.from_features(sample.rows.features[inliers])
        features = np.asarray(standardizer(sample.rows.features))
        extremes, tail_lengths = np.stack([_measure_tail(side * features) for side in (-1, 1)], 1)
        bounds = [[-1], [1]] * (extremes + MARGIN_TAIL_LENGTHS * tail_lengths)

        indices = inliers[:MAX_SAMPLE_SIZE]
        design = np.column_stack([np.ones(len(indices)), features[indices]])
        gram, targets = design.T @ design + np.eye(design.shape[1]), sample.targets[indices]
        coefficients = np.linalg.solve(gram, design.T @ targets)
        linear_terms = design[:, 1:] * coefficients[1:]
        partial_residuals = (targets - design @ coefficients)[:, None] + linear_terms
        model_residuals = sample.residuals[indices, None]
        has_effect = _test_dependence(features[indices], partial_residuals, model_residuals)
        fields = (
            bounds,
            has_effect / (FADE_TAIL_LENGTHS * tail_lengths),
            has_effect * coefficients[1:],
            coefficients[0],
            np.abs(sample.residuals[inliers]).mean(),
        )
        return cls(standardizer, *(np.asarray(field, np.float32) for field in fields))

    def clip_features(self, rows: Rows) -> Rows:
        standardized, scaling = self.standardizer(rows.features), self.standardizer
        clipped = standardized.clip(self.bounds[:1], self.bounds[1:])
        is_clipped = (clipped != standardized) & (self.fade_rates[:1] == 0)
        unit = 1 / jnp.where(scaling.weight > 0, scaling.weight, 1)
        restored = scaling.mean[None] + clipped * unit[None]
        return rows._replace(features=jnp.where(is_clipped, restored, rows.features))

    def measure_extrapolation(self, rows: Rows) -> Extrapolation:
        standardized = self.standardizer(rows.features)
        excess = standardized - standardized.clip(self.bounds[:1], self.bounds[1:])
        fades = jnp.maximum(-excess * self.fade_rates[:1], excess * self.fade_rates[1:])
        fade = jnp.minimum(fades.max(axis=1), 1)

        def apply_slopes(values: Float[Tensor, "rows features"]) -> Float[Array, " rows"]:
            return jnp.dot(values, self.slopes, precision="highest")

        # Trees are constant where the trend continues. The term is 0 for a model that extrapolates.
        distance_from_trend = self.intercept + apply_slopes(standardized) - rows.prediction
        missed_trend = jnp.minimum(abs(apply_slopes(excess)), abs(distance_from_trend))
        return Extrapolation(1 - fade, fade * self.model_error + missed_trend)


def _measure_tail(features: Float[np.ndarray, "rows features"]) -> Float[np.ndarray, "2 features"]:
    """Return each feature's maximum and the length of its upper tail."""
    tail_size = max(MIN_TAIL_ROW_COUNT, int(TAIL_FRACTION * len(features)))
    tail = np.partition(features, -tail_size - 1, axis=0)[-tail_size - 1 :]
    lengths = np.maximum(tail[1:].mean(axis=0) - tail[0], MIN_TAIL_LENGTH)
    return np.stack([tail.max(axis=0), lengths])


def _test_dependence(
    features: Float[np.ndarray, "rows features"], *responses: Float[np.ndarray, "rows _"]
) -> Bool[np.ndarray, " features"]:
    """Test whether any response differs between a feature's quantile bins (Kruskal-Wallis)."""
    row_count, feature_count = features.shape
    bins = (scipy.stats.rankdata(features, "min", axis=0) - 1) * BIN_COUNT // row_count
    indices = (bins.astype(int) + BIN_COUNT * np.arange(feature_count)).ravel()

    def sum_by_bin(values: np.ndarray) -> Float[np.ndarray, "features bins"]:
        weights = np.broadcast_to(values, features.shape).ravel()
        return np.bincount(indices, weights, BIN_COUNT * feature_count).reshape(-1, BIN_COUNT)

    counts, statistics = sum_by_bin(np.ones(1)), []
    for response in responses:
        centred_ranks = scipy.stats.rankdata(response, axis=0) - (row_count + 1) / 2
        between_bins = (sum_by_bin(centred_ranks) ** 2 / np.maximum(counts, 1)).sum(axis=1)
        statistics.append(between_bins / np.maximum(centred_ranks.var(axis=0), 1))
    return np.max(statistics, axis=0) > scipy.stats.chi2.isf(MAX_P_VALUE, BIN_COUNT - 1)
