"""The calibrator for rows of unequal weight.

A threshold is the score at which the cumulative weight reaches the confidence, with the test row's
weight placed at infinity. The weights are either a density ratio under covariate shift (Tibshirani,
Barber, Candès and Ramdas 2019) or fixed in advance (Barber et al. 2023).
"""

import abc
import dataclasses
import math
from fractions import Fraction
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcp.conformal.calibrators.base import (
    BandIndices,
    CalibrationScores,
    Calibrator,
    CalibratorQuery,
    IntegerRatio,
    SampleSizes,
    Thresholds,
)
from jaxcp.conformal.calibrators.rank import RankCalibrator, SortedScores, fold_levels
from jaxcp.conformal.ranks import MAX_SCORE_COUNT, Levels, compute_ceil_products
from jaxcp.conformal.scorers import Candidates, Categories, Scores
from jaxcp.data.arrays import HostFeatures, RowFloats
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import is_traced, map_rows
from jaxcp.runtime.pytrees import Module
from jaxcp.runtime.user_warnings import warn_at_caller

MAX_TOTAL_WEIGHT = 10**7  # leaves room in int32 for a test row that outweighs all other rows
PERCENTILES = np.arange(1, 101)


class DensityRatio(Module):
    """The density of the test rows divided by that of the calibration rows."""

    @abc.abstractmethod
    def compute_log_ratio(self, features: Float[Array, "rows features"]) -> Float[Array, " rows"]:
        """The log density ratio, up to an additive constant. Runs under `jit`."""


class ConstantRatio(DensityRatio):
    def compute_log_ratio(self, features: Float[Array, "rows features"]) -> Float[Array, " rows"]:
        return jnp.zeros(features.shape[0], np.float32)


class WeightFunction(Module):
    """Gives a test row's weight as a fraction of the unit weight, from its density ratio."""

    ratio: DensityRatio
    unit_log_ratio: Float[Tensor, ""]
    """The log density ratio that corresponds to the unit weight."""
    weight_percentiles: Float[Tensor, " percentiles"]
    """The `PERCENTILES` of the weights of the expected test rows."""


class WeightedCalibrator(Calibrator):
    rank_calibrator: RankCalibrator
    """The weighted scores. No calibration row's weight exceeds its `unit`."""
    weight_function: WeightFunction
    effective_sample_size: Float[Tensor, ""]

    is_weighted: ClassVar[bool] = True

    @classmethod
    def from_scores(
        cls, scores: CalibrationScores, weight_function: WeightFunction | None = None
    ) -> Self:
        """`scores.weights` are fractions of the unit weight, which test rows have by default."""
        assert scores.weights is not None
        weights = scores.weights / np.bincount(scores.groups)[scores.groups]
        unit = 10 ** max(int(math.log10(MAX_TOTAL_WEIGHT / max(weights.sum(), 1))), 0)
        unpooled = scores._replace(pools=None)
        calibrator = RankCalibrator.from_weighted_scores(unpooled, unit * weights, unit)
        sample_size = compute_effective_sample_size(np.bincount(scores.groups, weights))
        if weight_function is None:
            percentiles = np.ones(len(PERCENTILES), np.float32)
            weight_function = WeightFunction(ConstantRatio(), np.zeros((), np.float32), percentiles)
        return cls(calibrator, weight_function, np.asarray(sample_size, np.float32))

    @property
    def band_count(self) -> int:
        return self.rank_calibrator.band_count

    def get_effective_sample_size(self) -> float:
        return float(self.effective_sample_size)

    def compute_relative_weights(self, features: HostFeatures) -> RowFloats:
        log_ratios = compute_log_ratios(self.weight_function.ratio, features)
        return np.exp(log_ratios - self.weight_function.unit_log_ratio)

    def to_rank_calibrator(self) -> RankCalibrator:
        return self.rank_calibrator

    def to_sorted(self) -> SortedScores:
        return self.rank_calibrator.to_sorted()

    def get_sample_sizes(self) -> SampleSizes | None:
        """The sample sizes in units of the median test row weight."""
        if is_traced(self):
            return None
        median_weight = np.median(np.asarray(self.weight_function.weight_percentiles))
        with np.errstate(divide="ignore", invalid="ignore"):
            counts = self._get_total_weights() / median_weight
        return SampleSizes(counts, "rows that weigh as much as a new one")

    def make_thresholds(self, levels: Levels, bands: BandIndices) -> Thresholds:
        self._warn_if_weights_too_large(max(levels))
        return WeightedThresholds(self, bands, np.ones(len(levels), bool), levels)

    def make_assured_thresholds(
        self, levels: Levels, bands: BandIndices, assurance: Fraction
    ) -> Thresholds:
        raise ValueError(
            "assurance needs calibration rows of equal weight. Omit assurance, or call "
            "recalibrate without weights on labelled rows from the new distribution."
        )

    def make_quantile_thresholds(self, levels: Levels) -> Thresholds:
        tails, from_below = fold_levels(levels)
        self._warn_if_weights_too_large(max(tails))
        return WeightedThresholds(self, np.zeros(len(levels), np.int32), from_below, tails)

    def compute_p_values(self, query: CalibratorQuery, candidates: Candidates) -> IntegerRatio:
        scores = query.scorer.compute_min_threshold(candidates)
        denominator = self.get_category_weights(query.categories) + self.compute_test_weights(query)
        numerator = denominator - self.sum_weights_below(scores, query.categories, ties=False)
        return IntegerRatio(numerator, denominator)

    def get_category_weights(self, categories: Categories) -> Int[Array, " *rows"]:
        return self.rank_calibrator.get_category_weights(categories)

    def sum_weights_below(self, scores: Scores, categories: Categories, ties: bool) -> Array:
        return self.rank_calibrator.sum_weights_below(scores, categories, ties)

    def extend_cdf_tails(
        self, cdf: IntegerRatio, scores: Float[Array, "2 rows"], categories: Int[Array, " rows"]
    ) -> IntegerRatio:
        """Weighted categories are not pooled, because the pooling proof assumes equal weights."""
        return cdf

    def compute_test_weights(self, query: CalibratorQuery) -> Int[Array, "rows *classes"]:
        """Each test row's weight, rounded up to an integer."""
        log_ratios = self.weight_function.ratio.compute_log_ratio(query.rows.features)
        relative_weights = jnp.exp(log_ratios - self.weight_function.unit_log_ratio)
        weights = jnp.ceil(relative_weights * self.rank_calibrator.unit)
        integer_weights = weights.clip(1, MAX_SCORE_COUNT - MAX_TOTAL_WEIGHT).astype(jnp.int32)
        by_row = integer_weights.reshape(-1, *[1] * (query.categories.ndim - 1))
        return jnp.broadcast_to(by_row, query.categories.shape)

    def select_band(self, band: int) -> Self:
        return dataclasses.replace(self, rank_calibrator=self.rank_calibrator.select_band(band))

    def _get_total_weights(self) -> Float[np.ndarray, " categories"]:
        """Each category's total weight, in unit weights."""
        sizes = self.rank_calibrator.get_sample_sizes()
        assert sizes is not None
        return sizes.counts

    def _warn_if_weights_too_large(self, confidence: Fraction) -> None:
        if is_traced(self) or isinstance(self.weight_function.ratio, ConstantRatio):
            return
        totals, odds = self._get_total_weights(), float((1 - confidence) / confidence)
        max_weight = totals[totals > 0].min() * odds
        percentiles = np.asarray(self.weight_function.weight_percentiles)
        if percent := np.count_nonzero(percentiles > max_weight):
            warn_at_caller(
                f"Up to {percent}% of rows like those given to reweight are unbounded at "
                f"confidence {float(confidence)}: too few calibration rows resemble them, so each "
                f"weight exceeds {odds:.3g} times the total calibration weight. Lower the "
                "confidence, or label some such rows and call recalibrate."
            )


class WeightedThresholds(Thresholds):
    """Thresholds differ by row, because each test row's weight is part of the total."""

    calibrator: WeightedCalibrator
    bands: Int[Tensor, " levels"]
    from_below: Bool[Tensor, " levels"]
    levels: Levels = eqx.field(static=True)

    def apply(self, query: CalibratorQuery) -> PyTree:
        calibrator, categories = self.calibrator.rank_calibrator, query.categories.ravel()
        totals = calibrator.get_category_weights(categories)
        test_weights = self.calibrator.compute_test_weights(query).ravel()
        required = compute_ceil_products(totals + test_weights, self.levels)
        level_ranks = jnp.where(self.from_below[:, None], required, totals[None] + 1 - required)
        first_slots = jnp.asarray(calibrator.starts)[categories]

        def find_scores(band: Int[Array, ""], ranks: Int[Array, " rows"]) -> Float[Array, " rows"]:
            cumulative = jnp.asarray(calibrator.cumulative_weights)[band]
            slots = jnp.searchsorted(cumulative, cumulative[first_slots] + ranks) - 1
            scores = jnp.asarray(calibrator.scores)[band, slots]
            return jnp.where(ranks > totals, np.inf, jnp.where(ranks < 1, -np.inf, scores))

        thresholds = jax.vmap(find_scores)(jnp.asarray(self.bands), level_ranks)
        shape = len(self.levels), *query.categories.shape
        return query.scorer.invert_thresholds(thresholds.reshape(shape))


def compute_log_ratios(ratio: DensityRatio, features: HostFeatures) -> RowFloats:
    compute, width = type(ratio).compute_log_ratio, 8 * features.shape[1]
    return map_rows(compute, ratio, features, values_per_row=width).astype(float)


def make_calibrator(scores: CalibrationScores) -> RankCalibrator | WeightedCalibrator:
    return (RankCalibrator if scores.weights is None else WeightedCalibrator).from_scores(scores)


def compute_effective_sample_size(weights: RowFloats) -> float:
    """Kish's effective sample size: the number of equal weights that gives the same variance."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled**2).sum())


def normalize_weights(weights: RowFloats | None) -> RowFloats | None:
    """Scale fixed weights so that the largest is the unit weight, which test rows have."""
    return None if weights is None else weights / weights.max()
