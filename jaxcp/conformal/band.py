"""The uncalibrated band that a method predicts for each row."""

from typing import NamedTuple, Self, TypeAlias

import numpy as np
from jaxtyping import Float, Real

from jaxcp.conformal.mixture import Mixture
from jaxcp.runtime.arrays import Tensor, get_namespace

RELATIVE_TOLERANCE = 8 * float(np.finfo(np.float32).eps)  # exceeds the rounding error of a bound

Factor: TypeAlias = Tensor | np.number | float


class Bounds(NamedTuple):
    lower: Float[Tensor, " *rows"]
    upper: Float[Tensor, " *rows"]


class Band(NamedTuple):
    """A row's uncalibrated interval `[low, high]`, which calibration widens in units of `scale`.

    Each field is a NumPy or JAX array with one entry per row. If the band depends on the
    confidence, `low` and `high` have a leading axis of levels.

    Example:
        >>> band = Band.around(np.array([10.0, 20.0]), scale=np.array([1.0, 4.0]))
        >>> band.score(np.array([12.0, 18.0]))
        array([2. , 0.5])
    """

    prediction: Float[Tensor, " rows"]
    low: Float[Tensor, "*levels rows"]
    high: Float[Tensor, "*levels rows"]
    scale: Float[Tensor, " rows"]
    """Positive."""
    skew: Float[Tensor, " rows"] | float = 0.0
    """In (-1, 1). Multiplies the upper scale by `1 + skew` and the lower scale by `1 - skew`."""
    mixture: Mixture | None = None
    """Each row's predictive distribution. If None, all rows share one residual distribution."""

    @classmethod
    def around(
        cls, prediction: Real[Tensor, " *rows"], scale: Factor = 1.0, skew: Factor = 0.0
    ) -> Self:
        """Create a band of zero width at `prediction`."""
        ones = get_namespace(prediction).ones_like(prediction)
        return cls(prediction, prediction, prediction, scale * ones, skew * ones)

    @classmethod
    def from_mixture(cls, prediction: Float[Tensor, " rows"], mixture: Mixture) -> Self:
        """Create a band that widens along the quantiles of `mixture`. `scale` is only a summary."""
        band = cls.around(prediction, mixture.estimate_mean_distance(prediction))
        return band._replace(mixture=mixture)

    def shift_by(self, shift: Float[Tensor, ""] | float) -> Self:
        prediction, low, high = self.prediction + shift, self.low + shift, self.high + shift
        mixture = self.mixture and self.mixture.shift_by(shift)
        return self._replace(prediction=prediction, low=low, high=high, mixture=mixture)

    def get_side_scales(self) -> Bounds:
        """How far the lower and the upper bound move per unit of threshold."""
        return Bounds(self.scale * (1 - self.skew), self.scale * (1 + self.skew))

    def score(self, targets: Real[Tensor, " *rows"]) -> Float[Tensor, " *bands"]:
        """The nonconformity scores: the smallest threshold at which the band covers each target."""
        lower_scale, upper_scale = self.get_side_scales()
        below = (self.low - targets) / lower_scale
        above = (targets - self.high) / upper_scale
        return get_namespace(below, above).maximum(below, above)

    def widen(self, threshold: Factor) -> Bounds:
        """The interval of targets that score at most `threshold`, or a point if that is empty."""
        xp = get_namespace(self.low, self.scale, threshold)
        lower_scale, upper_scale = self.get_side_scales()
        threshold = xp.maximum(threshold, (self.low - self.high) / (lower_scale + upper_scale))
        # Multiplying by an infinite threshold would give NaN gradients.
        is_finite = threshold < np.inf
        finite = xp.where(is_finite, threshold, 0)
        tolerance = xp.where(is_finite, self.compute_tolerance(2 * finite * self.scale), np.inf)
        lower = self.low - finite * lower_scale - tolerance
        return Bounds(lower, xp.maximum(lower, self.high + finite * upper_scale + tolerance))

    def compute_tolerance(self, margin: Float[Tensor, " *rows"]) -> Float[Tensor, " *bands"]:
        """Bound the float32 rounding error of a bound, so that a tied target stays covered."""
        return RELATIVE_TOLERANCE * (abs(self.low) + abs(self.high) + abs(margin))
