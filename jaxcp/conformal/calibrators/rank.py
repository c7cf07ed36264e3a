"""The default calibrator, whose threshold is an order statistic of the scores.

Each score has an integer weight, and a test row has weight `unit`. Without groups, all weights are
1. With groups, each group's weights sum to `unit`, so that ranks count groups (Lee, Barber and
Willett 2023).
"""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self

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
from jaxcp.conformal.calibrators.pooling import CategoryThresholds, Pools, get_pool_indices
from jaxcp.conformal.ranks import (
    MAX_SCORE_COUNT,
    Levels,
    compute_assured_ranks,
    compute_ceil_products,
)
from jaxcp.conformal.scorers import Candidates, Categories, Scores
from jaxcp.data.arrays import RowFloats
from jaxcp.kernels.order_statistics import bisect
from jaxcp.runtime.arrays import Tensor, get_namespace, round_up_size
from jaxcp.runtime.batching.batches import is_traced

# Padding adds one or two bisection steps, and lets most calibrations share a compiled program.
MIN_SLOT_COUNT = 2**10
MAX_PADDING_SLOTS = 2**16


class SortedScores(NamedTuple):
    """Scores sorted by category, then ascending."""

    scores: Float[np.ndarray, "bands rows"]
    weights: Int[np.ndarray, "bands rows"]
    counts: Int[np.ndarray, " categories"]
    unit: int
    cross_fitted: bool = False
    pools: Int[np.ndarray, " categories"] | None = None


class RankCalibrator(Calibrator):
    """Keeps its arrays on the host, where thresholds are looked up before any row is scored."""

    scores: Float[Tensor, "bands slots"]
    """Sorted by category, then ascending, and followed by padding."""
    cumulative_weights: Int[Tensor, "bands slots"]
    """The total weight of all earlier slots. At least one slot follows the last score."""
    starts: Int[Tensor, " categories_and_one"]
    """Category `c` occupies the slots `starts[c]:starts[c + 1]`."""
    unit: Int[Tensor, ""]
    cross_fitted: Bool[Tensor, ""]
    pools: Pools | None = None
    """The fallback for a category that has too few scores for a confidence level."""

    has_threshold_table: ClassVar[bool] = True

    @classmethod
    def from_scores(cls, scores: CalibrationScores) -> Self:
        group_sizes = np.bincount(scores.groups)
        group_count = int(np.count_nonzero(group_sizes))
        if group_count >= MAX_SCORE_COUNT:
            raise ValueError(
                f"There are {group_count:,} calibration rows, but the limit is "
                f"{MAX_SCORE_COUNT - 1:,}. Calibrate on a random subset."
            )
        # A power of ten, so that groups of equal size reach a decimal level exactly.
        exponent = int(math.log10(MAX_SCORE_COUNT / (group_count + 1)))
        unit = 1 if group_count == len(scores.groups) else 10**exponent
        return cls.from_weighted_scores(scores, unit / group_sizes[scores.groups], unit)

    @classmethod
    def from_weighted_scores(
        cls, scores: CalibrationScores, raw_weights: RowFloats, unit: int
    ) -> Self:
        """`raw_weights` are on the scale of `unit`, and are rounded to integers here."""
        if np.isnan(scores.values).any():
            raise ValueError(
                "Some calibration scores are NaN. The model must predict finite values, and the "
                "method must give every row a positive scale."
            )
        order = np.argsort(scores.categories, kind="stable")
        counts = np.bincount(scores.categories, minlength=scores.n_categories)
        category_rows = np.split(order, np.cumsum(counts)[:-1])
        parts = [_sort_scores(scores.values[:, rows], raw_weights[rows]) for rows in category_rows]
        values, weights = (np.concatenate(column, axis=1) for column in zip(*parts, strict=True))
        sorted_scores = SortedScores(values, weights, counts, unit, scores.cross_fitted)
        return cls.from_sorted(sorted_scores._replace(pools=scores.pools))

    @classmethod
    def from_sorted(cls, sorted_scores: SortedScores) -> Self:
        scores, weights, counts, unit, cross_fitted, pool_indices = sorted_scores
        pools = None
        if pool_indices is not None:
            pools = Pools.from_scores(pool_indices, scores, weights, counts, unit)
        padding = compute_slot_count(scores.shape[1]) - scores.shape[1]
        padded_weights = np.pad(weights, ((0, 0), (1, padding - 1)))
        return cls(
            scores=np.pad(scores.astype(np.float32), ((0, 0), (0, padding))),
            cumulative_weights=padded_weights.cumsum(axis=1, dtype=np.int32),
            starts=np.cumsum([0, *counts], dtype=np.int32),
            unit=np.asarray(unit, np.int32),
            cross_fitted=np.asarray(cross_fitted),
            pools=pools,
        )

    def to_sorted(self) -> SortedScores:
        """The inverse of `from_sorted`."""
        starts = np.asarray(self.starts)
        weights = np.diff(np.asarray(self.cumulative_weights), axis=1)[:, : starts[-1]]
        scores = np.asarray(self.scores)[:, : starts[-1]]
        counts, pools = np.diff(starts), get_pool_indices(self.pools)
        return SortedScores(scores, weights, counts, int(self.unit), bool(self.cross_fitted), pools)

    def pad_slots(self, slot_count: int) -> Self:
        """Pad to at least `slot_count` slots, so that shapes do not depend on the score count."""
        padding = (0, 0), (0, max(slot_count - self.scores.shape[1], 0))
        scores = np.pad(self.scores, padding)
        cumulative = np.pad(self.cumulative_weights, padding, mode="edge")
        return dataclasses.replace(self, scores=scores, cumulative_weights=cumulative)

    @property
    def band_count(self) -> int:
        return len(self.scores)

    def get_sample_sizes(self) -> SampleSizes | None:
        if is_traced(self):
            return None
        unit, pools = int(self.unit), get_pool_indices(self.pools)
        totals = np.diff(np.asarray(self.cumulative_weights)[0, np.asarray(self.starts)])
        noun, infinite = "rows" if unit == 1 else "groups", self._sum_infinite_score_weights()
        return SampleSizes(totals / unit, noun, bool(self.cross_fitted), pools, infinite / unit)

    def make_thresholds(self, levels: Levels, bands: BandIndices) -> Thresholds:
        return _make_table(lambda band: self.compute_threshold_table(levels, band), bands)

    def compute_threshold_table(self, levels: Levels, band: int = 0) -> CategoryThresholds:
        return self._compute_thresholds(levels, np.ones(len(levels), bool), band)

    def make_assured_thresholds(
        self, levels: Levels, bands: BandIndices, assurance: Fraction
    ) -> Thresholds:
        sizes = self.get_sample_sizes()
        if sizes is None:
            raise TypeError(
                "assurance needs the score count, which cannot be traced. Let the function "
                "close over the predictor instead of passing it as an argument."
            )
        totals = np.asarray(self._get_total_weights(0), np.int64)
        counts, delta = totals // int(self.unit), sizes.compute_failure_probability(assurance)
        ranks = np.stack([compute_assured_ranks(counts, float(level), delta) for level in levels])
        # Groups that span categories give fractional counts, so scale the ranks to the totals.
        scaled_ranks = -(-ranks * totals // np.maximum(counts, 1))
        weighted_ranks = np.where(ranks > counts, totals + 1, scaled_ranks).astype(np.int32)
        return _make_table(lambda band: self._find_scores(weighted_ranks, band), bands)

    def make_quantile_thresholds(self, levels: Levels) -> Thresholds:
        return ThresholdTable(self._compute_thresholds(*fold_levels(levels), band=0))

    def compute_p_values(self, query: CalibratorQuery, candidates: Candidates) -> IntegerRatio:
        scores = query.scorer.compute_min_threshold(candidates)
        denominator = self.get_category_weights(query.categories) + self.unit
        numerator = denominator - self.sum_weights_below(scores, query.categories, ties=False)
        p_values, is_beyond = IntegerRatio(numerator, denominator), numerator == self.unit
        if self.pools is None:
            return p_values
        return self.pools.tighten_p_values(p_values, is_beyond, scores, query.categories)

    def extend_cdf_tails(
        self, cdf: IntegerRatio, scores: Float[Array, "2 rows"], categories: Int[Array, " rows"]
    ) -> IntegerRatio:
        """Extend `cdf` beyond a category's scores with its pool, consistently with the quantiles.

        `cdf` counts half weights. `scores` holds each candidate's lowest and highest score.
        """
        if self.pools is None:
            return cdf
        upper = self.pools.compute_upper_cdf(scores[0], categories)
        lower = self.pools.compute_lower_cdf(scores[1], categories)
        probability, weight_above = cdf.to_float(), cdf.denominator - cdf.numerator
        is_above = (weight_above == self.unit) & (upper.to_float() > probability)
        is_below = (cdf.numerator == self.unit) & (lower.to_float() < probability)
        return cdf.replace_where(is_above, upper).replace_where(is_below, lower)

    def get_category_weights(self, categories: Categories) -> Int[Array, " *rows"]:
        return jnp.diff(jnp.asarray(self.cumulative_weights)[0, self.starts])[categories]

    def sum_weights_below(self, scores: Scores, categories: Categories, ties: bool) -> Array:
        """The category's weight below each score. `ties` includes the equal scores."""
        values, cumulative = jnp.asarray(self.scores)[0], jnp.asarray(self.cumulative_weights)[0]
        starts = jnp.asarray(self.starts)
        first, stop = starts[categories], starts[categories + 1]
        is_past = jnp.greater if ties else jnp.greater_equal
        end = bisect(lambda slot: is_past(values[slot], scores), first, stop, len(values))
        return cumulative[end] - cumulative[first]

    def compute_test_weights(self, query: CalibratorQuery) -> Int[Tensor, ""]:
        return self.unit

    def select_band(self, band: int) -> Self:
        if self.band_count == 1:
            return self
        scores, cumulative = self.scores[band : band + 1], self.cumulative_weights[band : band + 1]
        pools = None if self.pools is None else self.pools.select_band(band)
        return dataclasses.replace(self, scores=scores, cumulative_weights=cumulative, pools=pools)

    def without_pools(self) -> Self:
        return dataclasses.replace(self, pools=None)

    def to_rank_calibrator(self) -> Self:
        """The calibration scores and weights alone, without pools or test row weights."""
        return self.without_pools()

    def _compute_thresholds(
        self, levels: Levels, from_below: Bool[np.ndarray, " levels"], band: int
    ) -> CategoryThresholds:
        """The score at which the cumulative weight reaches each level, counting the test row."""
        totals = self._get_total_weights(band)
        required = compute_ceil_products(totals + self.unit, levels)
        xp, upwards = get_namespace(required), from_below[:, None]
        ranks = xp.where(upwards, required, totals[None] + 1 - required)
        is_small = required > totals[None]
        if self.pools is None or (xp is np and not is_small.any()):
            return self._find_scores(ranks, band)
        # A small category's threshold is at least as extreme as its most extreme score.
        thresholds = self._find_scores(ranks.clip(1, totals[None]), band)
        if_empty = xp.where(upwards, -np.inf, np.inf).astype(np.float32)
        thresholds = xp.where(totals[None] > 0, thresholds, if_empty)
        upper = xp.maximum(thresholds, self.pools.get_upper_thresholds(levels, band))
        lower = xp.minimum(thresholds, self.pools.get_lower_thresholds(levels))
        return xp.where(is_small, xp.where(upwards, upper, lower), thresholds)

    def _sum_infinite_score_weights(self) -> Float[np.ndarray, " categories"] | float:
        """The total weight of each category's infinite scores, which sort last."""
        scores, starts = np.asarray(self.scores)[0], np.asarray(self.starts)
        if scores[starts[1:] - 1].max() < np.inf:
            return 0.0
        (slots,) = np.nonzero(scores == np.inf)
        weights = np.diff(np.asarray(self.cumulative_weights)[0])[slots]
        return np.bincount(np.searchsorted(starts, slots, "right") - 1, weights, len(starts) - 1)

    def _get_total_weights(self, band: int) -> Int[Tensor, " categories"]:
        xp = get_namespace(self.scores, self.cumulative_weights, self.starts, self.unit)
        edges = xp.asarray(self.cumulative_weights)[band][xp.asarray(self.starts)]
        return edges[1:] - edges[:-1]

    def _find_scores(
        self, ranks: Int[Tensor, "levels categories"], band: int
    ) -> CategoryThresholds:
        """The score at which each category's cumulative weight reaches `ranks`."""
        xp = get_namespace(self.scores, self.cumulative_weights, self.starts, self.unit)
        cumulative = xp.asarray(self.cumulative_weights)[band]
        edges = cumulative[xp.asarray(self.starts)]
        totals = edges[1:] - edges[:-1]
        # The fixed overhead of a compiled loop would dominate single-row latency.
        unrolled = {} if xp is np else {"method": "scan_unrolled"}
        slots = xp.searchsorted(cumulative, edges[None, :-1] + ranks, **unrolled) - 1
        scores = xp.asarray(self.scores)[band][slots]
        return xp.where(ranks > totals[None], np.inf, xp.where(ranks < 1, -np.inf, scores))


class ThresholdTable(Thresholds):
    table: CategoryThresholds

    def apply(self, query: CalibratorQuery) -> PyTree:
        return query.scorer.invert_thresholds(jnp.asarray(self.table)[:, query.categories])


def compute_slot_count(entry_count: int) -> int:
    """A padded length above `entry_count`, so that recalibrating rarely changes array shapes."""
    return round_up_size(max(entry_count + 1, MIN_SLOT_COUNT), MAX_PADDING_SLOTS)


def fold_levels(levels: Levels) -> tuple[Levels, Bool[np.ndarray, " levels"]]:
    """Each quantile level as a level of at least 1/2, and whether it is counted from below.

    Ranks then round away from the median, so that each tail is a valid bound.
    """
    from_below = np.array([2 * level >= 1 for level in levels])
    return tuple(max(level, 1 - level) for level in levels), from_below


def _make_table(compute_table: Callable[[int], Tensor], bands: BandIndices) -> ThresholdTable:
    """Take each level's thresholds from the table of its band."""
    first, *others = set(bands.tolist())
    table = compute_table(first)
    for band in others:
        table = get_namespace(table).where(bands[:, None] == band, compute_table(band), table)
    return ThresholdTable(table)


def _sort_scores(
    scores: Float[np.ndarray, "bands rows"], weights: RowFloats
) -> tuple[Float[np.ndarray, "bands rows"], Int[np.ndarray, "bands rows"]]:
    """Sort the scores, and round the weights without exceeding their cumulative sum."""
    if (weights == 1).all():
        return np.sort(scores, axis=1), np.ones(scores.shape, np.int32)
    order = np.argsort(scores, axis=1)
    cumulative = np.floor(weights[order].cumsum(axis=1) + 1e-3)  # exceeds cumsum's rounding
    return np.take_along_axis(scores, order, 1), np.diff(cumulative, prepend=0).astype(np.int32)
