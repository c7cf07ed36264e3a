"""Transforms, centres and scales targets, so that float32 can represent any magnitude."""

import warnings
from collections.abc import Callable
from typing import Self

import numpy as np
from jaxtyping import Float, Float32, Real, Shaped

from jaxcp.data.arrays import RowFloats
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

TARGET_SAMPLE_SIZE = 4096
UNIT_QUANTILE = 0.9  # of the absolute deviations; larger ones may be outliers
MAX_NORMALIZED_TARGET = 2.0**24  # standard errors need its fourth power to fit in float32
# Over the targets' range. If that spans a factor of e^10, a logarithm has an error of 3e-6.
SEGMENT_COUNT = 2048
MAX_KNOT_VALUE = 1e30


class PiecewiseLinearTransform(Module):
    """A tabulated target transformation, which can be compiled, exported and saved.

    It is increasing, so interpolation error does not affect coverage.
    """

    targets: Float[Tensor, " knots"]
    transformed: Float[Tensor, " knots"]
    slopes: Float[Tensor, "2"]
    """The slopes of the inverse below the first knot and above the last."""

    @classmethod
    def from_inverse(cls, inverse: Callable, transformed: RowFloats) -> Self | None:
        """Tabulate `inverse` on the range of `transformed`; None unless it increases there.

        The table extends by up to that range on each side, as far as `inverse` keeps increasing.
        """
        width = np.ptp(transformed)
        if not 0 < width < np.inf:
            return None
        first, last = SEGMENT_COUNT, 2 * SEGMENT_COUNT  # the knots at the ends of the range
        knots = transformed.min() + width * np.arange(-first, last + 1) / SEGMENT_COUNT
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            targets = np.asarray(inverse(knots[:, None]), float).ravel()
            is_in_range = abs(targets[1:]) + abs(targets[:-1]) < MAX_KNOT_VALUE
            is_rising = (np.diff(targets) >= 0) & is_in_range
        if not is_rising[first:last].all() or targets[first] == targets[last]:
            return None
        breaks = np.flatnonzero(~is_rising)
        start = breaks[breaks < first].max(initial=-1) + 1
        stop = breaks[breaks > first].min(initial=len(is_rising)) + 1
        targets, knots = targets[start:stop], knots[start:stop]
        slopes = np.diff(targets)[[0, -1]] * SEGMENT_COUNT / width
        mean_slope = np.ptp(targets) / np.ptp(knots)
        return cls(targets, knots, np.where(slopes > 1 / MAX_KNOT_VALUE, slopes, mean_slope))

    def forward(self, targets: Real[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        return _interpolate(targets, self.targets, self.transformed, 1 / self.slopes)

    def inverse(self, transformed: Real[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        return _interpolate(transformed, self.transformed, self.targets, self.slopes)


def _interpolate(values: Tensor, knots: Tensor, knot_values: Tensor, slopes: Tensor) -> Tensor:
    xp = get_namespace(values, knots)
    below, above = xp.minimum(values - knots[0], 0), xp.maximum(values - knots[-1], 0)
    return xp.asarray(xp.interp(values, knots, knot_values) + slopes[0] * below + slopes[1] * above)


class TargetScale(Module):
    """Maps a target to the normalized scale, `(target - origin) / unit`.

    The fields are NumPy float64, so NumPy arrays are denormalized in float64. Under `jit` they
    become float32. They are scalars, or have one entry per output.
    """

    origin: Float[Tensor, " *outputs"]
    unit: Float[Tensor, " *outputs"]
    """A power of two, so that division is exact."""
    transform: PiecewiseLinearTransform | None = None
    """The user's target transformation, applied before normalization."""

    @classmethod
    def from_targets(
        cls,
        targets: Real[np.ndarray, "rows *outputs"],
        transform: PiecewiseLinearTransform | None = None,
    ) -> Self:
        """Estimate `origin` and `unit` from quantiles, which are robust to outliers."""
        targets = targets if transform is None else transform.forward(targets)
        columns = targets.reshape(len(targets), -1).T
        origins, units = map(np.array, zip(*map(_estimate_origin_and_unit, columns), strict=True))
        shape = () if len(columns) == 1 else (len(columns),)
        return cls(origins.reshape(shape), units.reshape(shape), transform)

    @classmethod
    def identity(cls) -> Self:
        return cls(np.asarray(0.0), np.asarray(1.0))

    @property
    def without_transform(self) -> Self:
        return self if self.transform is None else type(self)(self.origin, self.unit)

    def relative_to(self, outer: Self) -> Self:
        """Return the scale from these normalized values to those of `outer` (same transform)."""
        origin, unit = (self.origin - outer.origin) / outer.unit, self.unit / outer.unit
        return type(self)(np.asarray(origin), np.asarray(unit))

    def apply_transform(self, targets: Shaped[Tensor, " *shape"]) -> Shaped[Tensor, " *shape"]:
        return targets if self.transform is None else self.transform.forward(targets)

    def normalize(self, targets: Real[Tensor, " *shape"]) -> Float32[Tensor, " *shape"]:
        targets = self.apply_transform(targets)
        normalized = (targets - _align(self.origin, targets)) / _align(self.unit, targets)
        return normalized.astype(np.float32)

    def normalize_difference(self, values: Float[Tensor, " *shape"]) -> Float32[Tensor, " *shape"]:
        """Normalize differences of targets, to which `origin` does not apply."""
        return (values / _align(self.unit, values)).astype(np.float32)

    def denormalize(self, values: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        restored = values * _align(self.unit, values) + _align(self.origin, values)
        return restored if self.transform is None else self.transform.inverse(restored)

    def denormalize_difference(self, values: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        """Denormalize differences of targets, to which `origin` does not apply."""
        if self.transform is not None:
            raise ValueError(
                "The model has a transformed target, so this result has no single unit. Transform "
                "y yourself, and pass the regressor without its TransformedTargetRegressor."
            )
        return values * _align(self.unit, values)

    def denormalize_bounds(self, bounds: Float[Tensor, "*shape 2"]) -> Float[Tensor, "*shape 2"]:
        """Denormalize lower and upper bounds, rounding outwards."""
        restored = self.without_transform.denormalize(bounds)
        xp = get_namespace(restored)
        outwards = 4 * xp.finfo(restored.dtype).eps * xp.asarray([-1, 1], restored.dtype)
        restored = restored + _align(outwards * xp.abs(self.origin), bounds)
        if self.transform is None:
            return restored
        restored = self.transform.inverse(restored)
        return restored * (1 + _align(outwards, bounds) * xp.sign(restored))


def _align(field: Tensor, values: Tensor) -> Tensor:
    return field.reshape((1,) * (values.ndim - 1) + field.shape) if field.ndim else field


def _estimate_origin_and_unit(targets: np.ndarray) -> tuple[float, float]:
    sample = targets[:: len(targets) // TARGET_SAMPLE_SIZE + 1]
    origin = np.float64(np.quantile(sample, 0.5, method="lower"))
    distances = np.abs(sample - origin)
    radius = max(targets.max() - origin, origin - targets.min())
    if distances.any():
        quantile = np.quantile(distances[distances > 0], UNIT_QUANTILE, method="lower")
        radius = max(quantile, radius / MAX_NORMALIZED_TARGET)
    return origin, float(2.0 ** np.frexp(radius or abs(origin) or 1.0)[1])
