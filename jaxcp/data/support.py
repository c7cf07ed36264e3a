"""The support of a target: an optional lower bound, upper bound and grid.

Predictive distributions are continuous, so a target is modelled as a latent continuous value that
was clipped and rounded. Each possible target corresponds to a censoring interval of latent values,
and a predicted bound is snapped to the target whose interval contains it.
"""

import dataclasses
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import scipy.special
from jaxtyping import Bool, Float, Int, Real

from jaxcp.data.arrays import RowFloats, RowIndices
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.pytrees import Module

# An extreme value is a bound if it is significantly more frequent than the neighbouring values.
MIN_POINT_MASS_FRACTION = 0.01
MIN_POINT_MASS_RATIO = 1.5
NEIGHBOR_VALUE_COUNT = 10
MAX_P_VALUE = 0.002
MAX_GRID_STEP_COUNT = 4096  # float32 cannot resolve a finer fractional grid
GRID_TOLERANCE = 1e-3  # in steps, for values rounded by float32 or a text file
UNBOUNDED_THRESHOLD = 1e9  # on the normalized scale, beyond any target
MAX_EXACT_INTEGER = 2.0**24  # float32 represents every integer up to this

Values: TypeAlias = Float[Tensor, " *shape"]
RowMask: TypeAlias = Bool[Tensor, " rows"]


class CensoringIntervals(NamedTuple):
    """The interval of latent values that maps to each target. `low == high` if uncensored."""

    low: Float[Tensor, " *rows"]
    high: Float[Tensor, " *rows"]

    def find_unbounded_ends(self) -> tuple[Bool[Tensor, " *rows"], Bool[Tensor, " *rows"]]:
        """Return masks of the targets at the lower bound and at the upper bound."""
        return self.low < -UNBOUNDED_THRESHOLD, self.high > UNBOUNDED_THRESHOLD


class Support(Module):
    """Bounds and grid in target units. The fields are NumPy float64, or float32 under `jit`."""

    minimum: Float[Tensor, ""]
    maximum: Float[Tensor, ""]
    origin: Float[Tensor, ""]
    step: Float[Tensor, ""]
    """The spacing of the grid through `origin`, or 0 if there is no grid."""
    tolerance: Float[Tensor, ""]
    """The maximum distance from a target to its grid point."""

    @classmethod
    def from_bounds(cls, minimum: float = -np.inf, maximum: float = np.inf) -> Self:
        return cls(*(np.asarray(field, float) for field in (minimum, maximum, 0, 0, 0)))

    @classmethod
    def infer_from_targets(cls, targets: RowFloats, groups: RowIndices) -> Self:
        """Infer constraints that at most one group violates. See also `relax_to_include`."""
        # Targets far from zero give no reason to assume a bound at zero.
        is_near_zero = targets.min() <= np.ptp(targets)
        sign_bound = 0 if is_near_zero and _is_single_group(groups[targets < 0]) else -np.inf
        minimum = max(_find_point_mass(targets, groups), sign_bound)
        fields = minimum, -_find_point_mass(-targets, groups), *_infer_grid(targets, groups)
        return cls(*(np.asarray(field, float) for field in fields))

    def relax_to_include(self, targets: RowFloats) -> Self:
        """Drop each constraint that any of `targets` violates."""
        too_low, too_high, off_grid = map(np.any, self._find_violations(targets))
        minimum = np.where(too_low, 0 if targets.min() >= 0 else -np.inf, self.minimum)
        maximum, step = np.where(too_high, np.inf, self.maximum), np.where(off_grid, 0, self.step)
        return dataclasses.replace(self, minimum=minimum, maximum=maximum, step=step)

    def find_out_of_support(self, targets: RowFloats, groups: RowIndices) -> RowMask:
        """Mask the rows that violate a constraint which no other group violates."""
        violations = self._find_violations(targets)
        return np.logical_or.reduce([rows & _is_single_group(groups[rows]) for rows in violations])

    def replace_bounds(self, minimum: float | None, maximum: float | None) -> Self:
        """Override the bounds that are not None. Two infinite bounds also remove the grid."""
        if (minimum, maximum) == (-np.inf, np.inf):
            return self.from_bounds()
        low = np.asarray(self.minimum if minimum is None else minimum, float)
        high = np.asarray(self.maximum if maximum is None else maximum, float)
        return dataclasses.replace(self, minimum=low, maximum=high)

    def get_censoring_intervals(self, targets: Real[Tensor, " *rows"]) -> CensoringIntervals:
        """An upper bound >= `low` covers the target, and so does a lower bound <= `high`."""
        xp = get_namespace(targets, self.step)
        steps, tolerance = self._to_grid_steps(targets), self.tolerance / self._nonzero_step
        low = self.origin + self._nonzero_step * (xp.ceil(steps - tolerance) - 0.5)
        high = self.origin + self._nonzero_step * (xp.floor(steps + tolerance) + 0.5)
        low, high = (xp.where(self.step > 0, end, targets) for end in (low, high))
        low = xp.where(targets <= self.minimum, -np.inf, low)
        high = xp.where(targets >= self.maximum, np.inf, high)
        too_low, too_high = targets < self.minimum, targets > self.maximum
        return CensoringIntervals(xp.where(too_high, np.inf, low), xp.where(too_low, -np.inf, high))

    def remove_bounds(self) -> Self:
        return dataclasses.replace(self, minimum=np.asarray(-np.inf), maximum=np.asarray(np.inf))

    def clip(self, values: Values, is_exempt: RowMask | None) -> Values:
        """Clip `values` to the bounds, except in the rows (first axis) where `is_exempt`."""
        clipped = values.clip(self.minimum, self.maximum)
        if is_exempt is None:
            return clipped
        is_exempt = is_exempt.reshape(is_exempt.shape + (1,) * (values.ndim - 1))
        return get_namespace(clipped).where(is_exempt, values, clipped)

    def snap(
        self, values: Values, side: Tensor | int = 0, is_exempt: RowMask | None = None
    ) -> Tensor:
        """Round `values` to the support. `side` is -1 for lower bounds and 1 for upper bounds.

        Infinite values stay infinite: too few rows for a finite interval cannot justify a bound.
        """
        xp = get_namespace(values, self.step)
        is_unbounded = xp.isinf(values)
        snapped = xp.where(is_unbounded, 0, values)
        if xp is not np or self.step > 0:  # a traced step cannot be tested
            on_grid = self.origin + self.step * xp.round(self._to_grid_steps(snapped))
            rounding = 4 * xp.finfo(on_grid.dtype).eps * (abs(on_grid) + abs(self.origin))
            on_grid = on_grid + side * xp.where(self.tolerance > 0, self.tolerance + rounding, 0)
            snapped = xp.where(self.step > 0, on_grid, snapped)
        return xp.where(is_unbounded, values, self.clip(snapped, is_exempt))

    @property
    def _nonzero_step(self) -> Float[Tensor, ""]:
        return get_namespace(self.step).where(self.step > 0, self.step, 1)

    def _to_grid_steps(self, values: Real[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        return (values - self.origin) / self._nonzero_step

    def _find_violations(self, targets: RowFloats) -> Bool[np.ndarray, "3 rows"]:
        distances = _compute_grid_distances(targets, self.origin, self._nonzero_step)
        off_grid = (self.step > 0) & (distances > self.tolerance)
        return np.stack([targets < self.minimum, targets > self.maximum, off_grid])


def _is_single_group(groups: Int[np.ndarray, " chosen"]) -> bool:
    return bool((groups == groups[:1]).all())


def _find_point_mass(targets: RowFloats, groups: RowIndices) -> float:
    """Return the minimum if it is a point mass (with or without its group), else -inf."""
    for rows in (slice(None), groups != groups[targets.argmin()]):
        subset, subset_groups = targets[rows], groups[rows]
        values = np.unique(subset)[: 1 + NEIGHBOR_VALUE_COUNT]
        counts = [len(np.unique(subset_groups[subset == value])) for value in values]
        if len(counts) > 1 and _is_point_mass(counts, len(np.unique(subset_groups))):
            return values[0]
    return -np.inf


def _is_point_mass(counts: list[int], total_count: int) -> bool:
    """Whether the first count exceeds the next ones by more than chance explains."""
    mass_count, *neighbor_counts = counts
    p_value = scipy.special.bdtrc(mass_count - 1, sum(counts), 1 / len(counts))
    # Runs of equal values in a time series vary more than the binomial test allows.
    min_count = max(MIN_POINT_MASS_RATIO * neighbor_counts[0], *neighbor_counts)
    is_large = mass_count >= max(min_count, MIN_POINT_MASS_FRACTION * total_count)
    return bool(is_large and p_value < MAX_P_VALUE)


def _infer_grid(targets: RowFloats, groups: RowIndices) -> tuple[float, float, float]:
    """The origin, step and tolerance of the coarsest grid that at most one group violates."""
    values, counts = np.unique(targets, return_counts=True)
    repeated, grids = values[counts > 1], []
    if 2 * len(values) <= len(targets) and len(repeated) > 2:  # Any two values lie on a grid.
        span = repeated[-1] - repeated[0]
        step_count = np.round(span / np.quantile(np.diff(repeated), 0.25, method="lower"))
        if step_count <= MAX_GRID_STEP_COUNT:
            origin, step = repeated[0], span / step_count
            is_exact = origin % 1 == step % 1 == 0 and abs(values).max() <= MAX_EXACT_INTEGER
            grids.append((origin, step, 0 if is_exact else GRID_TOLERANCE * step))
    if abs(values).max() <= MAX_EXACT_INTEGER:
        grids.append((0, 1, 0))
    for origin, step, tolerance in grids:
        is_off = _compute_grid_distances(targets, origin, step) > tolerance
        if _is_single_group(groups[is_off]) and len(np.unique(targets[~is_off])) > 1:
            return origin, step, tolerance
    return 0, 0, 0


def _compute_grid_distances(targets: RowFloats, origin: Any, step: Any) -> RowFloats:
    return np.abs(targets - (origin + step * np.round((targets - origin) / step)))
