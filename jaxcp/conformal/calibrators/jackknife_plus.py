"""The calibrator of jackknife+ and CV+ (Barber, Candès, Ramdas and Tibshirani 2021).

Each calibration row defines an interval: its absolute error around the test row's prediction by the
members for which it is out of bag. The bounds are order statistics of those intervals' ends. In a
category with too few rows, the half-width is at least the threshold of its pool.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxcp.conformal.band import Band, Bounds
from jaxcp.conformal.calibrators.base import (
    CalibrationScores,
    Calibrator,
    CalibratorQuery,
    IntegerRatio,
    SampleSizes,
    Thresholds,
)
from jaxcp.conformal.calibrators.pooling import Pools, get_pool_indices
from jaxcp.conformal.ranks import Levels, compute_ceil_products
from jaxcp.conformal.scorers import Candidates
from jaxcp.data.arrays import RowFloats
from jaxcp.data.groups import sample_per_group
from jaxcp.kernels.order_statistics import select_kth_smallest
from jaxcp.models.base import ModelInputs
from jaxcp.runtime.arrays import Tensor, pad_rows, round_up_size
from jaxcp.runtime.batching.batches import is_traced
from jaxcp.runtime.batching.tiles import map_tiles
from jaxcp.runtime.devices import to_device

TILE_BYTES = 2**25  # exceeds the CPU cache, because each tile reads all members again
MAX_PADDING_ROWS = 2**6  # small, because the cost per test row is linear in the slot count
NO_CATEGORY = -1

OutOfBagMask: TypeAlias = Bool[np.ndarray, "rows members"]


class LeftOutRows(NamedTuple):
    """The calibration rows, without padding."""

    is_out_of_bag: OutOfBagMask
    """Each row is out of bag for at least one member."""
    errors: RowFloats
    categories: Int[np.ndarray, " rows"]
    n_categories: int
    pools: Int[np.ndarray, " categories"] | None


class JackknifePlusCalibrator(Calibrator):
    is_out_of_bag: Bool[Tensor, "slots members"]
    errors: Float[Tensor, " slots"]
    categories: Int[Tensor, " slots"]
    """`NO_CATEGORY` in the padding."""
    counts: Int[Tensor, " categories"]
    pools: Pools | None

    @classmethod
    def from_scores(
        cls, scores: CalibrationScores, errors: RowFloats, is_out_of_bag: OutOfBagMask, seed: int
    ) -> Self:
        """Sample one row per group, so that each group counts once."""
        rows = np.sort(sample_per_group(scores.groups, 1, seed))
        arrays = is_out_of_bag[rows], errors[rows], scores.categories[rows]
        return cls.from_rows(LeftOutRows(*arrays, scores.n_categories, scores.pools))

    @classmethod
    def from_rows(cls, rows: LeftOutRows) -> Self:
        slot_count = round_up_size(len(rows.errors), MAX_PADDING_ROWS)
        counts, pools = np.bincount(rows.categories, minlength=rows.n_categories), None
        if rows.pools is not None:
            errors = rows.errors[np.argsort(rows.categories)][None].astype(np.float32)
            weights = np.ones(errors.shape, np.int32)
            pools = Pools.from_scores(rows.pools, errors, weights, counts, unit=1)
        return cls(
            is_out_of_bag=pad_rows(rows.is_out_of_bag, slot_count, True),
            errors=pad_rows(rows.errors.astype(np.float32), slot_count),
            categories=pad_rows(rows.categories.astype(np.int32), slot_count, NO_CATEGORY),
            counts=counts.astype(np.int32),
            pools=pools,
        )

    def to_rows(self) -> LeftOutRows:
        """The inverse of `from_rows`."""
        row_count = int(np.asarray(self.counts).sum())
        arrays = self.is_out_of_bag, self.errors, self.categories
        mask, errors, categories = (np.asarray(array)[:row_count] for array in arrays)
        return LeftOutRows(mask, errors, categories, len(self.counts), get_pool_indices(self.pools))

    def get_sample_sizes(self) -> SampleSizes | None:
        if is_traced(self.counts):
            return None
        pools = get_pool_indices(self.pools)
        return SampleSizes(np.asarray(self.counts, float), "rows", pools=pools)

    def make_thresholds(self, levels: Levels, bands: Int[np.ndarray, " levels"]) -> Thresholds:
        pooled = None if self.pools is None else self.pools.get_upper_thresholds(levels, band=0)
        return JackknifePlusThresholds(self, compute_ceil_products(self.counts + 1, levels), pooled)

    def compute_p_values(self, query: CalibratorQuery, candidates: Candidates) -> IntegerRatio:
        """Count the calibration rows whose intervals contain each candidate."""

        def count_covering(
            shifts: Array, in_category: Array, residuals: Array, tolerance: Array
        ) -> Int[Array, " tile"]:
            distances = jnp.abs(residuals[:, None] - shifts)
            is_covered = distances <= self.errors[None] + tolerance[:, None]
            return (in_category & is_covered).sum(axis=1, dtype=jnp.int32)

        residuals = candidates - query.rows.prediction
        tolerance = Band.around(query.rows.prediction).compute_tolerance(residuals)
        covering_counts = self.reduce_shifts(count_covering, query, residuals, tolerance)
        p_values = IntegerRatio(covering_counts + 1, jnp.asarray(self.counts)[query.categories] + 1)
        if self.pools is None:
            return p_values
        scores = jnp.abs(residuals) - tolerance
        return self.pools.tighten_p_values(p_values, covering_counts == 0, scores, query.categories)

    def without_pools(self) -> Self:
        return dataclasses.replace(self, pools=None)

    def to_device(self) -> Self:
        mask, errors, categories = to_device((self.is_out_of_bag, self.errors, self.categories))
        return dataclasses.replace(self, is_out_of_bag=mask, errors=errors, categories=categories)

    def reduce_shifts(self, reduce: Callable, query: CalibratorQuery, *columns: Tensor) -> PyTree:
        """Apply `reduce(shifts, in_category, *columns)` per tile. The first two are (rows, slots).

        A shift is the change in a test row's prediction when one calibration row is left out.
        `in_category` marks the calibration rows of the test row's category.
        """
        weights = jnp.float32(self.is_out_of_bag).T
        weights /= weights.sum(axis=0, keepdims=True)

        def reduce_tile(
            inputs: ModelInputs, prediction: Array, categories: Array, *columns: Array
        ) -> PyTree:
            deviations = query.rows.model.predict_members(inputs) - prediction[:, None]
            shifts = jnp.matmul(deviations, weights, precision="highest")
            return reduce(shifts, categories[:, None] == self.categories[None], *columns)

        rows = query.rows.inputs, query.rows.prediction, query.categories, *columns
        return map_tiles(reduce_tile, *rows, row_bytes=8 * sum(weights.shape), cpu_bytes=TILE_BYTES)


class JackknifePlusThresholds(Thresholds):
    calibrator: JackknifePlusCalibrator
    ranks: Int[Tensor, "levels categories"]
    pooled: Float[Tensor, "levels categories"] | None

    def apply(self, query: CalibratorQuery) -> Bounds:
        def compute_margins(shifts: Array, in_category: Array, ranks: Array) -> Bounds:
            errors = self.calibrator.errors[None]
            below = select_kth_smallest(jnp.where(in_category, errors - shifts, jnp.inf), ranks)
            above = select_kth_smallest(jnp.where(in_category, errors + shifts, jnp.inf), ranks)
            return Bounds(below, above)

        ranks = jnp.asarray(self.ranks).T[query.categories]
        if self.pooled is None:
            below, above = self.calibrator.reduce_shifts(compute_margins, query, ranks)
        else:
            counts = jnp.asarray(self.calibrator.counts)[query.categories][:, None]
            clipped_ranks = jnp.minimum(ranks, counts).clip(1)
            ends = self.calibrator.reduce_shifts(compute_margins, query, clipped_ranks)
            floor = jnp.where(ranks > counts, jnp.asarray(self.pooled).T[query.categories], -np.inf)
            below, above = (jnp.where(counts > 0, jnp.maximum(end, floor), floor) for end in ends)
        band = Band.around(query.rows.prediction[None])
        lower = band.low - below.T - band.compute_tolerance(below.T)
        upper = band.high + above.T + band.compute_tolerance(above.T)
        return Bounds(lower, jnp.maximum(lower, upper))
