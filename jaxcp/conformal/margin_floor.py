"""Preserves out-of-bag coverage when a few ensemble members are outliers.

A calibration row is predicted by about a third of the members, and a test row by all. More members
usually predict better, but are also likelier to include a rare outlier member: a tree whose leaf
holds an outlier, or one that is wrong where all others are exact. Calibration errors then
understate test errors, so an interval must contain the prediction without a few such members.
"""

from typing import Self

import numpy as np
from jaxtyping import Float

from jaxcp.data.arrays import RowFloats
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

EXACT_TOLERANCE = 1e-6  # float32 rounding error on the normalised target scale
MIN_EXACT_FRACTION = 0.01  # fewer exact rows cannot cost a percentage point of coverage
# A row's out-of-bag members exclude all d outlier members with probability 0.63^d: 16% for d = 4.
OUTLIER_MEMBER_COUNT = 4
OUTLIER_VOTE_COUNT = 2.5  # equivalent to about one of a calibration row's out-of-bag votes


class EnsembleMarginFloor(Module):
    """The minimum half-width of the interval, for rows where outlier members can matter."""

    margin_factor: Float[Tensor, ""]
    """In spreads. With d outliers among B members, the mean moves by sqrt(d / (B - d)) spreads."""
    min_spread: Float[Tensor, ""]
    """Rows with a smaller spread have no floor. Infinite if no row has a floor."""

    @classmethod
    def from_residuals(cls, residuals: RowFloats, spread: RowFloats, member_count: int) -> Self:
        """Fit the floor to an ensemble's out-of-bag residuals and spreads."""
        outlier_count = min(OUTLIER_MEMBER_COUNT, member_count / 2)
        margin_factor = 1.01 * (outlier_count / (member_count - outlier_count)) ** 0.5
        # At this spread, one outlier member moves a prediction by a typical error. Below it the
        # effect is about quadratic, so it is larger out of bag than in the full ensemble.
        min_spread = np.median(np.abs(residuals)) * member_count**0.5
        if np.mean(np.maximum(np.abs(residuals), spread) < EXACT_TOLERANCE) >= MIN_EXACT_FRACTION:
            min_spread = 0.0
        return cls(np.asarray(margin_factor, np.float32), np.asarray(min_spread, np.float32))

    @classmethod
    def make_disabled(cls) -> Self:
        """No floor, for calibration rows that were predicted in the same way as test rows."""
        return cls(np.asarray(0, np.float32), np.asarray(np.inf, np.float32))

    def compute_min_half_width(
        self, spread: Float[Tensor, " rows"] | None, prediction: Float[Tensor, " rows"]
    ) -> Float[Tensor, " rows"]:
        """Each row's minimum half-width, or -inf if it has no floor."""
        xp = get_namespace(prediction)
        spread = xp.zeros_like(prediction) if spread is None else spread
        return xp.where(spread >= self.min_spread, self.margin_factor * spread, -np.inf)


def compute_max_probability(member_count: int) -> float:
    """The upper limit to which out-of-bag probabilities are clipped."""
    return max(1 - OUTLIER_VOTE_COUNT / member_count, 0.5)
