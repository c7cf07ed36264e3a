"""Pooled thresholds for categories that have too few scores for a confidence level.

Confidence c needs N = ceil(c / (1 - c)) scores. A category with fewer ranks its test row among the
scores of all categories with at most N. Counting the test row, these are the categories of at most
N rows, whichever row is the test row. So it is exchangeable with them, and the small categories
have marginal coverage c together. A pool with fewer than N scores adds the next smallest
categories, and then has no guarantee.

Thresholds never decrease with the confidence, so intervals are nested and have p-values. A category
of n scores therefore has coverage of at least n / (n + 1), whatever its pool.
"""

import dataclasses
import math
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.conformal.calibrators.base import NO_POOL, IntegerRatio
from jaxcp.conformal.ranks import Levels
from jaxcp.conformal.scorers import Categories, Scores
from jaxcp.kernels.order_statistics import bisect
from jaxcp.runtime.arrays import Tensor, get_namespace, round_up_size
from jaxcp.runtime.pytrees import Module

DENOMINATOR = 10**8  # levels are stored as integer numerators, exact for eight decimals
MIN_STEP_COUNT = 2**8
MAX_PADDING_STEPS = 2**16
GROWTH_FACTOR = 8


CategoryThresholds: TypeAlias = Float[Tensor, "levels categories"]


class PooledScores(NamedTuple):
    scores: Float[np.ndarray, " rows"]
    weights: Int[np.ndarray, " rows"]
    sizes: Int[np.ndarray, " rows"]
    """The number of rows or groups in each score's category."""

    def select_highest(self, max_size: np.integer, min_weight: int) -> "PooledScores":
        """The highest scores of categories up to `max_size`, ascending. `self` must be descending.

        They weigh at least `min_weight`. That is usually small, so a prefix suffices.
        """
        prefix_length, rows = 1, np.zeros(0, int)
        max_length = len(self.sizes) * GROWTH_FACTOR
        while self.weights[rows].sum() < min_weight and prefix_length < max_length:
            rows = np.flatnonzero(self.sizes[:prefix_length] <= max_size)
            prefix_length *= GROWTH_FACTOR
        return PooledScores(*(column[rows[::-1]] for column in self))


class ThresholdSteps(NamedTuple):
    scores: Float[Tensor, "*pools steps"]
    """Ascending. The last is infinite."""
    levels: Int[Tensor, "*pools steps"]
    """Score `i` is the threshold for levels in `(levels[i], levels[i + 1]]`."""

    @classmethod
    def from_pool(cls, pool: PooledScores, unit: int, min_level: int) -> Self:
        """No category needs the pool at or below `min_level`."""
        order = np.argsort(-pool.scores)
        descending = PooledScores(*(column[order] for column in pool))
        sizes, size_indices = np.unique(pool.sizes, return_inverse=True)
        totals = np.bincount(size_indices, pool.weights).cumsum().astype(np.int64)
        # Categories of n rows join the pool at levels above (n - 1) / n.
        max_levels = [*((sizes[1:] - 1) * DENOMINATOR // sizes[1:]), DENOMINATOR]
        thresholds, levels = [pool.scores[:0]], [np.zeros(1, np.int64)]
        for size, total, max_level in zip(sizes, totals, max_levels, strict=False):
            skipped_weight = min_level * (total + unit) // DENOMINATOR
            if max_level <= min_level or skipped_weight >= total:
                continue
            scores, weights, _ = descending.select_highest(size, int(total - skipped_weight))
            cumulative = total - weights.sum() + weights.cumsum()
            score_levels = (cumulative * DENOMINATOR // (total + unit)).clip(min_level, max_level)
            is_step = np.diff(score_levels, prepend=min_level) > 0
            thresholds.append(scores[is_step])
            levels.append(score_levels[is_step])
            min_level = score_levels[-1]
        ascending = np.maximum.accumulate(np.concatenate(thresholds))
        return cls(np.append(ascending, np.inf), np.concatenate(levels))

    @classmethod
    def stack_bands(cls, bands: list[list[Self]]) -> Self:
        """Stack and pad the steps, so that recalibrating rarely changes array shapes."""
        max_length = max(len(steps.scores) for pools in bands for steps in pools)
        slot_count = round_up_size(max(max_length, MIN_STEP_COUNT), MAX_PADDING_STEPS)
        padded = np.array([[steps.pad(slot_count) for steps in pools] for pools in bands])
        return cls(padded[:, :, 0].astype(np.float32), padded[:, :, 1].astype(np.int32))

    def pad(self, slot_count: int) -> Float[np.ndarray, "2 slots"]:
        return np.pad(self, ((0, 0), (0, slot_count - len(self.scores))), "edge")


class Pools(Module):
    pool_indices: Int[Tensor, " categories"]
    """Each category's pool index, or `NO_POOL`."""
    upper: ThresholdSteps
    """The steps of each band and pool."""
    lower: ThresholdSteps
    """The steps of the first band's negated scores, for the lower tail of a distribution."""

    @classmethod
    def from_scores(
        cls,
        pool_indices: Int[np.ndarray, " categories"],
        scores: Float[np.ndarray, "bands rows"],
        weights: Int[np.ndarray, "bands rows"],
        counts: Int[np.ndarray, " categories"],
        unit: int,
    ) -> Self:
        """`scores` must be sorted by category."""
        categories = np.repeat(np.arange(len(counts)), counts)
        totals = np.bincount(categories, weights[0], len(counts)).astype(np.int64)
        sizes = np.maximum(-(-totals // unit), 1)[categories]
        unpooled_levels = totals * DENOMINATOR // (totals + unit)

        def make_steps(values: np.ndarray, row_weights: np.ndarray, pool: int) -> ThresholdSteps:
            rows = pool_indices[categories] == pool
            min_level = int(unpooled_levels[pool_indices == pool].min(initial=DENOMINATOR))
            pooled = PooledScores(values[rows], row_weights[rows], sizes[rows])
            return ThresholdSteps.from_pool(pooled, unit, min_level)

        pools, bands = range(pool_indices.max() + 1), zip(scores, weights, strict=True)
        upper = [[make_steps(*band, pool) for pool in pools] for band in bands]
        lower = [[make_steps(-scores[0], weights[0], pool) for pool in pools]]
        stack = ThresholdSteps.stack_bands
        return cls(pool_indices.astype(np.int32), stack(upper), stack(lower))

    def select_band(self, band: int) -> Self:
        upper = ThresholdSteps(*(array[band : band + 1] for array in self.upper))
        return dataclasses.replace(self, upper=upper)

    def get_upper_thresholds(self, levels: Levels, band: int) -> CategoryThresholds:
        return self._look_up_thresholds(self.upper, levels, band)

    def get_lower_thresholds(self, levels: Levels) -> CategoryThresholds:
        return -self._look_up_thresholds(self.lower, levels, band=0)

    def tighten_p_values(
        self, p_values: IntegerRatio, is_beyond: Array, scores: Scores, categories: Categories
    ) -> IntegerRatio:
        """Reduce `p_values` to the pooled ones where a score exceeds all scores of its category."""
        levels = self._find_level(self.upper, scores, categories, ties=False)
        pooled = _make_level_ratio(DENOMINATOR - levels)
        return p_values.replace_where(is_beyond & (pooled.to_float() < p_values.to_float()), pooled)

    def compute_upper_cdf(self, scores: Scores, categories: Categories) -> IntegerRatio:
        return _make_level_ratio(self._find_level(self.upper, scores, categories, ties=True))

    def compute_lower_cdf(self, scores: Scores, categories: Categories) -> IntegerRatio:
        levels = self._find_level(self.lower, -scores, categories, ties=False)
        return _make_level_ratio(DENOMINATOR - levels)

    def _look_up_thresholds(self, steps: ThresholdSteps, levels: Levels, band: int) -> Tensor:
        xp = get_namespace(*steps, self.pool_indices)
        numerators = np.array([math.ceil(level * DENOMINATOR) for level in levels], np.int32)
        step_indices = (steps.levels[band][None] < numerators[:, None, None]).sum(axis=2) - 1
        by_pool = xp.take_along_axis(xp.asarray(steps.scores)[band], step_indices.T, axis=1).T
        return xp.where(self.pool_indices[None] == NO_POOL, np.inf, by_pool[:, self.pool_indices])

    def _find_level(
        self, steps: ThresholdSteps, scores: Scores, categories: Categories, ties: bool
    ) -> Int[Array, " *rows"]:
        """The highest level whose threshold is below each score. `ties` includes equal ones."""
        thresholds, levels = (jnp.asarray(array)[0] for array in steps)
        pools, last = jnp.asarray(self.pool_indices)[categories], thresholds.shape[1] - 1
        is_past = jnp.greater if ties else jnp.greater_equal
        first = jnp.zeros_like(pools)
        step = bisect(lambda i: is_past(thresholds[pools, i], scores), first, first + last, last)
        return jnp.where(pools == NO_POOL, 0, levels[pools, step])


def get_pool_indices(pools: Pools | None) -> Int[np.ndarray, " categories"] | None:
    return None if pools is None else np.asarray(pools.pool_indices)


def _make_level_ratio(numerator: Int[Array, " *rows"]) -> IntegerRatio:
    return IntegerRatio(numerator, jnp.full_like(numerator, DENOMINATOR))
