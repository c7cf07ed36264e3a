"""Scales intervals by the neighbours' errors (RFok of Johansson et al., without its leakage)."""

import dataclasses
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.conformal.band import Band
from jaxcp.conformal.ranks import compute_conformal_rank
from jaxcp.data.arrays import RowMask
from jaxcp.kernels.neighbors import MAX_NEIGHBORS
from jaxcp.methods.base import (
    FOLD_COUNT,
    Method,
    Rule,
    RuleWithBeta,
    RuleWithFeatureWeights,
    Sample,
    normalize_beta,
)
from jaxcp.methods.cross_fitting import CrossFitResult, RowIndices, cross_fit, map_parallel
from jaxcp.methods.fitting.neighborhood import Neighborhood, PairResiduals
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor, get_namespace, safe_sqrt
from jaxcp.runtime.batching.tiles import map_tiles

MAX_TUNED_K = 45  # as in the paper
TUNING_CONFIDENCE = Fraction(19, 20)
PARTNER_COUNT = 8  # k may be 1, so each error must have low variance
DISTANCE_OFFSET = 1e-6  # keeps the weight of an identical row finite


@dataclasses.dataclass(frozen=True)
class KNN(Method):
    """Scale by the distance-weighted mean error of the `k` nearest rows, plus `beta`.

    Args:
        k: None tunes it from 1 to 45 for the minimum mean width at 95%.
        beta: a fraction of the target's range.
        feature_weights: multiply the standardised features in the distance.
    """

    k: int | None = None
    beta: float = 0.01
    feature_weights: Sequence[float] | Tensor | None = None

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        features, beta = sample.rows.features, normalize_beta(self.beta, sample)
        if self.k is not None and self.k not in range(1, MAX_NEIGHBORS + 1):
            raise ValueError(f"k is {self.k!r}. Pass None or an integer from 1 to {MAX_NEIGHBORS}.")
        max_k = int(self.k or MAX_TUNED_K)
        feature_weights = self._get_feature_weights(features.shape[1])
        standardizer = Standardizer.from_features(features, feature_weights)
        all_indices = np.arange(len(features))
        neighborhood = Neighborhood.from_sample(sample, all_indices, standardizer)
        pairs = PairResiduals(sample, all_indices, neighborhood)
        neighbors = neighborhood.find_sample_neighbors(sample, max_k)
        errors = np.abs(pairs.compute_neighbor_residuals(neighbors.ids))
        weights = 1 / (np.sqrt(neighbors.squared_distances) + DISTANCE_OFFSET)
        if self.k is None:
            tuned = _cross_fit_k(_compute_weighted_mean(errors, weights, np.cumsum) + beta, sample)
            choice, scale = tuned.model, tuned.held_out
        else:
            choice, scale = _TunedK(max_k, 1.0), _compute_weighted_mean(errors, weights) + beta
        rule = KNNRule(
            neighborhood=neighborhood,
            errors=neighborhood.pad_to_capacity(pairs.compute_reference_errors(PARTNER_COUNT)),
            beta=beta,
            target_range=np.asarray(sample.target_range, np.float32),
            factor=np.asarray(choice.factor, np.float32),
            k=np.asarray(choice.k, np.int32),
            max_k=max_k,
            distance_offset=DISTANCE_OFFSET,
        )
        return rule, Band.around(sample.rows.prediction, scale)

    def _get_feature_weights(self, feature_count: int) -> Float[np.ndarray, " features"]:
        provided = self.feature_weights
        weights = np.asarray(np.ones(feature_count) if provided is None else provided, float)
        if weights.shape != (feature_count,) or not np.isfinite(weights).all():
            raise ValueError(
                f"feature_weights must hold {feature_count} finite numbers, one for each feature."
            )
        return weights


class KNNRule(RuleWithBeta, RuleWithFeatureWeights):
    neighborhood: Neighborhood
    errors: Float[Tensor, " capacity"]
    """NaN for a reference whose error is unknown."""
    beta: Float[Tensor, ""]
    target_range: Float[Tensor, ""]
    factor: Float[Tensor, ""]
    """Makes the scales of different k comparable; see `_cross_fit_k`."""
    k: Int[Tensor, ""]
    """At most `max_k`. It is an array, so that another value does not cause recompilation."""
    max_k: int = eqx.field(static=True)
    distance_offset: float = eqx.field(static=True)

    def __call__(self, rows: Rows) -> Band:
        def compute_local_error(features: Float[Array, "tile features"]) -> Float[Tensor, " tile"]:
            coordinates = self.neighborhood.compute_coordinates(features)
            neighbors = self.neighborhood.find_neighbors(coordinates, self.max_k, self.k)
            weights = 1 / (safe_sqrt(neighbors.squared_distances) + self.distance_offset)
            return _compute_weighted_mean(self.errors[neighbors.ids], weights)

        errors = map_tiles(compute_local_error, rows.features, row_bytes=8 * self.max_k)
        return Band.around(rows.prediction, self.factor * (errors + self.beta))

    def with_feature_weights(self, weights: Float[Array, " features"]) -> Self:
        neighborhood = dataclasses.replace(self.neighborhood, coordinate_weights=weights)
        return dataclasses.replace(self, neighborhood=neighborhood)


class _TunedK(NamedTuple):
    k: int
    factor: float


def _compute_weighted_mean(
    errors: Float[Tensor, "rows k"], weights: Float[Tensor, "rows k"], accumulate: Callable = np.sum
) -> Float[Tensor, "rows *every_k"]:
    """Average the errors that are not NaN. With `np.cumsum`, return the mean for every k."""
    xp = get_namespace(errors)
    is_unknown = xp.isnan(errors)
    weights = xp.where(is_unknown, 0, weights)
    total = accumulate(xp.where(is_unknown, 0, errors) * weights, axis=1)
    return total / (accumulate(weights, axis=1) + 1e-30)


def _cross_fit_k(scales: Float[np.ndarray, "rows k"], sample: Sample) -> CrossFitResult:
    """Select k, and compute each row's scale at the k selected on the other folds.

    Folds may select different k, whose scores differ in magnitude. Each scale is therefore
    multiplied by its threshold on the tuning rows, which makes the folds' scores comparable. The
    threshold is relative to the maximum k's, since in a heavy tail it depends on the row count.
    """
    by_k = np.ascontiguousarray(scales.T)
    scores = np.abs(sample.residuals) / by_k

    def select_k(mask: RowMask) -> _TunedK:
        row_count = int(mask.sum())
        if row_count == 0:
            return _TunedK(len(by_k), 1.0)
        rank = min(compute_conformal_rank(row_count, TUNING_CONFIDENCE), row_count) - 1
        thresholds = np.partition(scores.compress(mask, axis=1), rank)[:, rank]
        best = int(np.argmin(thresholds * (by_k @ mask)))
        ratio = thresholds[best] / thresholds[-1] if thresholds[-1] else 1.0
        return _TunedK(best + 1, float(np.clip(ratio, 0.1, 10)))

    def predict_scale(choice: _TunedK, indices: RowIndices) -> Float[np.ndarray, " selected"]:
        return choice.factor * by_k[choice.k - 1, indices]

    return cross_fit(sample.folds(), FOLD_COUNT, map_parallel(select_k), predict_scale)
