"""Standardises features for distances and error models."""

from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Real

from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

MAX_Z_SCORE = 1e6  # squares of z-scores, and their sums, stay finite in float32
# The z-score of a row that was fitted on is bounded, but a new row's is not. A model would
# extrapolate only for new rows, so its inputs are clipped to this limit.
MAX_MODEL_Z_SCORE = 6.0


class Standardizer(Module):
    """Subtracts the mean and divides by the standard deviation. A missing value becomes 0."""

    mean: Float[Tensor, " features"]
    weight: Float[Tensor, " features"]
    """The feature's weight divided by its standard deviation; 0 for a constant feature."""
    limit: float = eqx.field(static=True)
    """The maximum absolute value of an output."""

    @classmethod
    def from_features(
        cls,
        features: Float[np.ndarray, "rows features"],
        weights: Real[np.ndarray, " features"] | float = 1.0,
        limit: float = MAX_Z_SCORE,
    ) -> Self:
        is_observed = ~np.isnan(features)
        observed_count = np.maximum(is_observed.sum(axis=0), 1)
        mean = features.sum(axis=0, where=is_observed, dtype=float) / observed_count
        squares = np.square(features - mean).sum(axis=0, where=is_observed)
        deviation = np.sqrt(squares / observed_count)
        weight = weights / np.where(deviation > 1e-30, deviation, np.inf)
        return cls(mean.astype(np.float32), weight.astype(np.float32), limit)

    def __call__(self, features: Float[Tensor, "rows features"]) -> Float[Tensor, "rows features"]:
        """Standardise NumPy or JAX rows. The result has the same array type."""
        xp = get_namespace(features)
        with np.errstate(over="ignore", invalid="ignore"):
            centred = features - xp.asarray(self.mean)[None]
            # Replacing NaN before the product keeps gradients in the weights finite.
            scaled = xp.nan_to_num(centred) * xp.asarray(self.weight)[None]
        return xp.clip(scaled, -self.limit, self.limit)
