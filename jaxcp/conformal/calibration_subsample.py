"""A subsample of the calibration rows with their features, for drift tests and reweighting."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Float32, Int

from jaxcp.conformal.calibration_outputs import pad_to_slots
from jaxcp.conformal.calibrators.base import CalibrationScores, Calibrator
from jaxcp.data.arrays import RowFloats, RowIndices
from jaxcp.data.groups import sample_per_group
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

MAX_ROW_COUNT = 2**13  # a coverage of 90% then has a standard error of a third of a point
MAX_VALUE_COUNT = 2**22
MIN_ROW_COUNT = 2**8  # if fewer rows fit in MAX_VALUE_COUNT, no subsample is stored
MIN_RELATIVE_WEIGHT = 1e-9  # as a fraction of the largest weight; lighter rows are dropped


class SubsampleArrays(NamedTuple):
    features: Float32[np.ndarray, "rows features"]
    scores: Float[np.ndarray, "rows columns"]
    """The score in each band, followed by a regressor's signed score."""
    categories: RowIndices
    weights: RowFloats
    """Fractions of a test row's weight. They are 1 unless `recalibrate` had `sample_weight`."""

    def to_scores(self, columns: slice, n_categories: int) -> CalibrationScores:
        values, groups = self.scores[:, columns].T, np.arange(len(self.weights))
        return CalibrationScores(values, self.categories, n_categories, groups, self.weights)


class CalibrationSubsample(Module):
    """One random row per group, up to a size limit. The arrays stay on the host.

    In the marginal form, each column of `features` is sorted independently, so that no row can be
    recovered, and `scores`, `categories` and `weights` are None.
    """

    features: Float[Tensor, "slots features"]
    scores: Float[Tensor, "slots columns"] | None
    categories: Int[Tensor, " slots"] | None
    weights: Float[Tensor, " slots"] | None
    row_count: Int[Tensor, ""]
    """The remaining slots are padding."""

    @classmethod
    def from_scores(
        cls, features: Float32[np.ndarray, "rows features"] | None, *scores: CalibrationScores
    ) -> Self | None:
        """All of `scores` must belong to the rows of `features`."""
        if features is None or _get_max_row_count(features.shape[1]) < MIN_ROW_COUNT:
            return None
        first, max_row_count = scores[0], _get_max_row_count(features.shape[1])
        weights = np.ones(len(features)) if first.weights is None else first.weights
        indices = sample_per_group(first.groups, 1, seed=0)
        min_weight = MIN_RELATIVE_WEIGHT * weights[indices].max()
        indices = indices[weights[indices] > min_weight][:max_row_count]
        values = np.concatenate([part.values[:, indices] for part in scores]).T
        arrays = features[indices], values, first.categories[indices], weights[indices]
        return cls.from_rows(SubsampleArrays(*arrays))

    @classmethod
    def from_rows(cls, rows: SubsampleArrays) -> Self:
        row_count, feature_count = rows.features.shape
        max_slot_count = max(_get_max_row_count(feature_count), row_count)
        dtypes = np.float32, np.float32, np.int32, np.float32
        arrays = [array.astype(dtype) for array, dtype in zip(rows, dtypes, strict=True)]
        features, scores, categories, weights = pad_to_slots(arrays, max_slot_count)
        return cls(features, scores, categories, weights, np.asarray(row_count, np.int32))

    @classmethod
    def from_marginals(cls, features: Float32[np.ndarray, "rows features"]) -> Self:
        return cls(features, None, None, None, np.asarray(len(features), np.int32))

    @property
    def is_marginal(self) -> bool:
        return self.scores is None

    def to_marginals(self, calibrator: Calibrator) -> Self:
        """The marginal form of an unweighted sample of the rows that `calibrator` expects."""
        if self.is_marginal:
            return self
        features, _, _, weights = self.to_rows()
        weights = weights * calibrator.compute_relative_weights(features)
        # Rejection sampling: each weight is an acceptance probability.
        is_sampled = np.random.default_rng(0).random(len(weights)) < weights
        return self.from_marginals(np.sort(features[is_sampled], axis=0))

    def to_rows(self) -> SubsampleArrays:
        arrays = self.features, self.scores, self.categories, self.weights
        return SubsampleArrays(*(np.asarray(array)[: int(self.row_count)] for array in arrays))


def _get_max_row_count(feature_count: int) -> int:
    return min(MAX_ROW_COUNT, MAX_VALUE_COUNT // feature_count)
