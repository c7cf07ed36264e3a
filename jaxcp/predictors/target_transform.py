"""Converts between the normalised scale and the target's units, applying limits and support."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from jaxcp.conformal.mixture import Mixture
from jaxcp.data.support import CensoringIntervals, Support
from jaxcp.data.target_scale import TargetScale
from jaxcp.runtime.arrays import Tensor, get_namespace

CLIP_LIMIT = 1e30  # normalised; dividing it by a scale must not give NaN


class TargetTransform(NamedTuple):
    scale: TargetScale
    limits: Float[Tensor, "2"]
    """The user's limits. They apply to every output, including unbounded intervals."""
    support: Support
    is_exempt: Bool[Tensor, " rows"] | None = None
    """The rows of a batch that the support's floor and cap do not apply to."""

    def denormalize(self, values: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        """Convert predictions. They are means, so they are not rounded to the support's grid."""
        return self.support.clip(self.scale.denormalize(values), self.is_exempt).clip(*self.limits)

    def denormalize_targets(self, values: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
        targets = self.scale.denormalize(values)
        return self.support.snap(targets, 0, self.is_exempt).clip(*self.limits)

    def denormalize_bounds(self, bounds: Float[Tensor, "*shape 2"]) -> Float[Tensor, "*shape 2"]:
        sides = np.array([-1, 1], np.int8).reshape(*[1] * (bounds.ndim - 1), 2)
        restored = self.scale.denormalize_bounds(bounds)
        return self.support.snap(restored, sides, self.is_exempt).clip(*self.limits)

    def normalize(self, targets: Real[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        with np.errstate(over="ignore"):
            return self.scale.normalize(targets).clip(-CLIP_LIMIT, CLIP_LIMIT)

    def compute_censoring_intervals(self, targets: Real[Tensor, " rows"]) -> CensoringIntervals:
        intervals = self.support.get_censoring_intervals(targets)
        return CensoringIntervals(*map(self.normalize, intervals))

    def compute_floor_edge(self) -> float:
        """Return the upper end of the lowest possible target's censoring interval."""
        if not np.isfinite(lowest := np.atleast_1d(self.support.minimum)).all():
            return -np.inf
        return float(self.compute_censoring_intervals(lowest).high[0])


class CandidateTargets(NamedTuple):
    """Targets to evaluate. They are compared with the limits before rounding to float32."""

    normalized: Float[Tensor, " rows"]
    cells: CensoringIntervals
    outside_limits: Bool[Tensor, " rows"]
    is_below_min: Bool[Tensor, " rows"]
    is_at_or_above_max: Bool[Tensor, " rows"]
    if_exempt: Any = None
    """The same `CandidateTargets` without the support's floor and cap."""

    @classmethod
    def from_targets(cls, targets: Real[Tensor, " rows"], transform: TargetTransform) -> Self:
        exempt_transform = transform._replace(support=transform.support.remove_bounds())
        if_exempt = cls._from_transform(targets, exempt_transform)
        return cls._from_transform(targets, transform)._replace(if_exempt=if_exempt)

    def select_by_exemption(self, is_exempt: Bool[Tensor, " rows"]) -> Self:
        select = functools.partial(jnp.where, is_exempt)
        return jax.tree.map(select, self.if_exempt, self._replace(if_exempt=None))

    @classmethod
    def _from_transform(cls, targets: Real[Tensor, " rows"], transform: TargetTransform) -> Self:
        (lowest, highest), support = transform.limits, transform.support
        return cls(
            normalized=transform.normalize(targets),
            cells=transform.compute_censoring_intervals(targets),
            outside_limits=(targets < lowest) | (targets > highest),
            is_below_min=(targets < lowest) | (targets < support.minimum) | (targets == -np.inf),
            is_at_or_above_max=(targets >= highest) | (targets >= support.maximum),
        )

    def find_nearest_values(self, prediction: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
        """Return the value in each censoring interval that is nearest to `prediction`."""
        return get_namespace(prediction).clip(prediction, *self.cells)


def sample_latent_targets(
    mixture: Mixture, cells: CensoringIntervals, uniforms: Float[Array, " rows"]
) -> Float[Array, " rows"]:
    """Sample each row's latent target from `mixture`, within its censoring interval.

    The probability integral transforms of tied targets are then uniform, as for continuous ones.
    """
    return jnp.where(cells.low < cells.high, mixture.sample_truncated(cells, uniforms), cells.low)
