"""Differentiable relaxations of the conformal quantile and of interval metrics.

`temperature` is in the units of the scores. As it tends to zero, each function tends to its exact
counterpart. The relaxations have no coverage guarantee, so calibrate exactly afterwards.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Real

from jaxcp.conformal.band import Band
from jaxcp.conformal.ranks import (
    Confidence,
    compute_conformal_rank,
    compute_min_score_count,
    parse_levels,
)
from jaxcp.data.arrays import Vector
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import is_traced

Number: TypeAlias = float | np.number | Real[Tensor, ""]
Scalar: TypeAlias = Float[Array, ""]


def smooth_quantile(scores: Vector, confidence: Confidence, temperature: Number) -> Scalar:
    """The conformal threshold of finite scores, to within `temperature * log(2 * rows)`.

    It is the `q` at which the sum of `sigmoid((q - scores) / temperature)` equals the conformal
    rank minus 1/2. Its gradient is distributed over the nearby scores, and sums to one.

    Args:
        scores: one for each calibration row.
        confidence: one level, which is static under `jit`.
        temperature: positive; a tenth of a typical score is a good start.

    Returns:
        The smooth threshold.

    Example:
        >>> round(float(smooth_quantile(jnp.arange(1.0, 20), 0.9, temperature=0.01)), 2)
        18.0
    """
    scores, level = jnp.asarray(scores) * 1.0, _parse_single_level(confidence)
    _check_temperature(temperature)
    min_count = compute_min_score_count(level)
    if scores.ndim != 1 or len(scores) < min_count:
        raise ValueError(
            f"Confidence {confidence} needs a vector of at least {min_count} scores, "
            f"but their shape is {scores.shape}. Pass more rows or lower the confidence."
        )
    rank, radius = compute_conformal_rank(len(scores), level), math.log(2 * len(scores))
    # Solving for the offset from the exact threshold keeps precision at any temperature.
    exact = jnp.sort(lax.stop_gradient(scores))[rank - 1]
    offsets = (scores - exact) / temperature

    def compute_rank_excess(shift: Array) -> Array:
        return jax.nn.sigmoid(shift - offsets).sum() - (rank - 0.5)

    def solve_by_bisection(function: Callable, start: Array) -> Array:
        def halve_interval(step: Array, shift: Array) -> Array:
            return shift - jnp.sign(function(shift)) * radius * 0.5 ** step.astype(shift.dtype)

        stop = jnp.int32(jnp.finfo(start.dtype).nmant + 2)
        return lax.fori_loop(jnp.int32(1), stop, halve_interval, start)

    def solve_tangent(slope: Callable, y: Array) -> Array:
        return y / slope(jnp.ones_like(y))

    start = jnp.zeros_like(exact)
    shift = lax.custom_root(compute_rank_excess, start, solve_by_bisection, solve_tangent)
    return exact + temperature * shift


def smooth_coverage(band: Band, targets: Vector, threshold: Number, temperature: Number) -> Scalar:
    """The smoothed fraction of `targets` that lie in the band widened to `threshold`."""
    _check_temperature(temperature)
    scores = band.score(_validate_targets(band, targets))
    return jax.nn.sigmoid((threshold - scores) / temperature).mean()


def smooth_width(band: Band, threshold: Number) -> Scalar:
    """The mean width of the widened band, which is differentiable in `threshold`."""
    return jnp.maximum(band.high - band.low + 2 * threshold * band.scale, 0).mean()


def smooth_interval_score(
    band: Band, targets: Vector, threshold: Number, confidence: Confidence, temperature: Number
) -> Scalar:
    """The mean width, plus `2 / (1 - confidence)` times the mean distance outside the interval.

    Unlike the width alone, it cannot be reduced by undercovering the difficult rows.
    """
    _check_temperature(temperature)
    targets, (lower_scale, upper_scale) = _validate_targets(band, targets), band.get_side_scales()

    def compute_miss(distance: Tensor, scale: Tensor) -> Array:
        return scale * temperature * jax.nn.softplus((distance / scale - threshold) / temperature)

    below, above = band.low - targets, targets - band.high
    misses = compute_miss(below, lower_scale) + compute_miss(above, upper_scale)
    penalty = float(2 / (1 - _parse_single_level(confidence)))
    return smooth_width(band, threshold) + penalty * misses.mean()


def _parse_single_level(confidence: Confidence) -> Fraction:
    if np.ndim(confidence):
        raise ValueError(f"confidence is {confidence!r}. Pass one level, such as 0.9.")
    return parse_levels(confidence)[0]


def _check_temperature(temperature: Number) -> None:
    if not is_traced(temperature) and not 0 < float(temperature) < math.inf:
        raise ValueError(
            f"temperature is {temperature}. Pass a positive number, such as a tenth of a typical "
            "score."
        )


def _validate_targets(band: Band, targets: Vector) -> Array:
    targets = jnp.asarray(targets)
    if targets.shape != band.low.shape:
        raise ValueError(
            f"targets has shape {targets.shape}, but band has shape {band.low.shape}. "
            "Pass one target for each row."
        )
    return targets
