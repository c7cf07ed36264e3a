"""Exempts a row from a learned floor or cap if the model predicts far beyond it."""

from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from jaxcp.conformal.band import Band
from jaxcp.predictors.target_transform import TargetTransform
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

MARGIN_FACTOR = 1.001  # not tuned: it keeps a point mass in the interval despite rounding


class SupportScope(Module):
    """The predictions for which the inferred support applies, on the normalised scale."""

    prediction_range: Float[Tensor, "2"]
    """The floor and the cap apply to rows whose prediction is in this range."""
    point_masses: Float[Tensor, "2"]
    """The floor and the cap if targets lie on them, and otherwise -inf and inf."""

    @classmethod
    def create_unlimited(cls) -> Self:
        ends = np.array([-np.inf, np.inf], np.float32)
        return cls(ends, ends)

    @classmethod
    def from_calibration(
        cls,
        transform: TargetTransform,
        predictions: Float[np.ndarray, " rows"],
        targets: Float[np.ndarray, " rows"],
    ) -> Self:
        """The range spans the bounds and all `predictions`, extended by the mean absolute error."""
        bounds = np.array([transform.support.minimum, transform.support.maximum])
        unlimited = [-np.inf, np.inf]
        is_learned, normalized = bounds != transform.limits, transform.normalize(bounds)
        error = np.abs(transform.normalize(targets) - predictions).mean()
        lowest = min(normalized[0], predictions.min()) - error
        highest = max(normalized[1], predictions.max()) + error
        has_mass = (targets[:, None] == bounds).any(axis=0)
        return cls(
            np.where(is_learned, [lowest, highest], unlimited).astype(np.float32),
            np.where(is_learned & has_mass, normalized, unlimited).astype(np.float32),
        )

    def is_exempt(self, prediction: Float[Tensor, " rows"]) -> Bool[Tensor, " rows"]:
        return (prediction < self.prediction_range[0]) | (prediction > self.prediction_range[1])

    def compute_min_half_width(self, prediction: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        """An exempt row's interval must still include the point mass, in case the bound is real."""
        xp = get_namespace(prediction)
        distance = xp.maximum(self.point_masses[0] - prediction, prediction - self.point_masses[1])
        return xp.where(self.is_exempt(prediction), MARGIN_FACTOR * distance, -np.inf)

    def remove_thinning(self, band: Band) -> Band:
        """Restore the full mass below the floor in the distributions of exempt rows."""
        if band.mixture is None or (thinning := band.mixture.thinning) is None:
            return band
        xp = get_namespace(band.prediction)
        fraction = xp.where(self.is_exempt(band.prediction), 1, thinning.retained_fraction)
        thinning = thinning._replace(retained_fraction=fraction)
        return band._replace(mixture=band.mixture._replace(thinning=thinning))
