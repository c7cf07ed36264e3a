"""Computes the per-target confidence at which all targets' intervals hold jointly.

A row's joint score is the highest confidence at which any of its targets would be missed. The
conformal quantile of those scores is the level for every target. Without ties or groups, it is the
k-th smallest of the rows' maximum ranks, plus one to account for the test row.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np

from jaxcp.conformal.calibrators.base import CalibrationScores
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.calibrators.weighted import make_calibrator
from jaxcp.conformal.ranks import Levels
from jaxcp.data.arrays import RowFloats, RowIndices

LEVEL_DECIMALS = 8
FLOAT32_ROUNDING = 2.0**-24  # the maximum rounding error of a level in float32


class ScoredTarget(NamedTuple):
    scores: CalibrationScores
    row_indices: RowIndices
    """The indices of the scored rows in the user's input."""
    confidences: Sequence[float]
    """The confidence of each band, if there are several. A level uses the nearest band."""
    n_bins: int


@dataclasses.dataclass(frozen=True, eq=False)
class JointCalibration:
    """Not a pytree, because the levels determine ranks and must be static during tracing."""

    n_targets: int
    calibrator: RankCalibrator | None
    """The joint scores of each label's rows. If None, the Bonferroni level is used."""

    @classmethod
    def from_targets(cls, targets: Sequence[ScoredTarget]) -> Self:
        common_rows = functools.reduce(np.intersect1d, (target.row_indices for target in targets))
        if not len(common_rows):
            return cls(len(targets), None)
        common_indices = [np.searchsorted(target.row_indices, common_rows) for target in targets]
        pairs = zip(targets, common_indices, strict=True)
        missed_levels = [_compute_max_missed_levels(target)[indices] for target, indices in pairs]
        first, rows = targets[0], common_indices[0]
        labels = np.unique(first.scores.categories[rows] // first.n_bins, return_inverse=True)[1]
        joint_scores = CalibrationScores(
            values=np.max(missed_levels, axis=0)[None],
            categories=labels,
            n_categories=int(labels.max()) + 1,
            groups=first.scores.groups[rows],
            weights=None if first.scores.weights is None else first.scores.weights[rows],
        )
        return cls(len(targets), make_calibrator(joint_scores).to_rank_calibrator())

    def compute_target_levels(self, confidences: Levels) -> list[float]:
        """The per-target level for each joint confidence: the maximum over the labels."""
        bonferroni_levels = list(map(self.compute_bonferroni_level, confidences))
        if self.calibrator is None:
            return bonferroni_levels
        thresholds = np.asarray(self.calibrator.compute_threshold_table(confidences), float)
        missed_levels = thresholds.max(axis=1).clip(max=1) + 2 * FLOAT32_ROUNDING
        levels = [_round_level_up(Fraction(level)) for level in missed_levels]
        # The Bonferroni level is always valid, so the minimum of the two is valid too.
        return list(map(min, levels, bonferroni_levels))

    def compute_bonferroni_level(self, level: Fraction) -> float:
        """The level at which the miscoverage rate is divided equally among the targets."""
        exact = 1 - (1 - level) / self.n_targets
        return _round_level_up(exact) if _round_level_up(exact) < 1 else float(exact)


def _compute_max_missed_levels(target: ScoredTarget) -> RowFloats:
    """The highest confidence at which each row could be missed after a test row is added."""
    scores = target.scores
    group_sizes = np.bincount(scores.groups)[scores.groups]
    weights = (1 if scores.weights is None else scores.weights) / group_sizes
    by_band = np.array([_rank_scores(band, scores.categories, weights) for band in scores.values])
    if len(by_band) == 1:
        return by_band[0]
    order = np.argsort(target.confidences)
    grid = np.asarray(target.confidences)[order]
    boundaries = np.concatenate([[0], (grid[:-1] + grid[1:]) / 2, [1]])[:, None]
    clipped = np.minimum(by_band[order], boundaries[1:])
    return np.where(by_band[order] >= boundaries[:-1], clipped, 0).max(axis=0)


def _rank_scores(values: RowFloats, categories: RowIndices, weights: RowFloats) -> RowFloats:
    """Each score's rank in its category as a level, with the test row's weight counted below it."""
    order = np.lexsort((values, categories))
    values, categories, weights = values[order], categories[order], weights[order]
    totals, cumulative = np.bincount(categories, weights), weights.cumsum() - weights
    starts_tie = np.append(True, (values[1:] != values[:-1]) | (categories[1:] != categories[:-1]))
    tie_starts = np.maximum.accumulate(np.arange(len(values)) * starts_tie)
    weight_below = cumulative[tie_starts] - (totals.cumsum() - totals)[categories]
    levels = (weight_below + 1) / (totals[categories] + 1)
    # The next rank would exceed the category's score count, where there is no guarantee.
    levels[weight_below + 1 >= totals[categories]] = 1
    return levels[np.argsort(order)]


def _round_level_up(level: Fraction) -> float:
    return math.ceil(level * 10**LEVEL_DECIMALS) / 10**LEVEL_DECIMALS
