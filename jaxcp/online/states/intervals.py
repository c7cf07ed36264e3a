"""Online intervals: a bias correction, an error scale, and a tracked threshold on each side."""

import dataclasses
import math
import statistics
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcp.conformal.band import RELATIVE_TOLERANCE
from jaxcp.online.states.base import OnlineState
from jaxcp.online.states.forecasters import BiasForecast, BiasForecaster, ScaleForecaster
from jaxcp.online.states.learners import Scalar
from jaxcp.online.states.quantile_tracker import QuantileTracker
from jaxcp.runtime.arrays import Tensor

MAX_NORMALIZED_TARGET = 1e12  # the tracker's integral term can reach this value
SIDE_SIGNS = np.array([-1, 1], np.float32)
EPSILON = float(np.finfo(np.float32).eps)


class IntervalSettings(NamedTuple):
    min_score_count: int = 50  # with fewer calibration scores, errors are assumed to be normal
    max_residual: float = 4.0  # in error scales; outliers are clipped for the regressions
    staleness_window: float = 64.0  # in rows


class ModelIntervals(NamedTuple):
    """The model's outputs, in normalized target units."""

    prediction: Float[Tensor, " *rows"]
    bounds: Float[Tensor, "*rows 2"]
    """Possibly infinite, and not clipped to the target's limits."""
    features: Float[Tensor, "*rows features"]
    final_bounds: Float[Tensor, "*rows 2"]
    """The bounds that the model returns, after clipping."""


class _RowForecast(NamedTuple):
    """One row's output, and the intermediate values that the update needs."""

    model_scale: Scalar
    expert_scales: Float[Array, " experts"]
    bias: BiasForecast
    applied_shift: Scalar
    asymmetry: Scalar
    """The midpoint of the model's interval minus its prediction, in error scales."""
    output: Float[Array, "3"]


class IntervalState(OnlineState):
    """Outputs (lower, upper, prediction). Before the first label, these are the model's."""

    tracker: QuantileTracker
    bias: BiasForecaster
    scale: ScaleForecaster
    margin_factor: Float[Tensor, ""]
    """The half-width of the model's interval, in error scales."""
    limits: Float[Tensor, "2"]
    """The range of the outputs. An inferred limit is dropped once a label exceeds it."""
    widest_limits: Float[Tensor, "2"]
    is_limit_attained: Bool[Tensor, "2"]
    """Whether a label has equalled each limit. If not, no shift moves a prediction past it."""
    staleness: Float[Tensor, ""]
    """How far bounds move while their labels are pending, in half-widths and at most 1."""
    settings: IntervalSettings = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        confidence: float,
        scores: Float[np.ndarray, " scores"],
        feature_count: int,
        limits: Float[np.ndarray, "2"],
        widest_limits: Float[np.ndarray, "2"],
    ) -> Self:
        """`scores` are the model's signed calibration scores."""
        scale, settings = ScaleForecaster.create(), IntervalSettings()
        margin_factor = compute_margin_factor(confidence, scores, scale, settings)
        return cls(
            tracker=QuantileTracker.create(confidence, [margin_factor, margin_factor]),
            bias=BiasForecaster.create(feature_count),
            scale=scale,
            margin_factor=np.asarray(margin_factor, np.float32),
            limits=limits,
            widest_limits=widest_limits,
            is_limit_attained=np.zeros(2, bool),
            staleness=np.zeros((), np.float32),
            settings=settings,
        )

    def _predict_row(self, row: ModelIntervals) -> Float[Array, "3"]:
        return self._forecast_row(row).output

    def _forecast_row(self, row: ModelIntervals) -> _RowForecast:
        # An infinite margin becomes 1 normalized unit, which spans most training targets.
        margins = jnp.nan_to_num(row.bounds - row.prediction, posinf=1, neginf=-1)
        model_scale = (margins[1] - margins[0]) / (2 * self.margin_factor)
        model_scale = jnp.maximum(model_scale, self.scale.settings.min_scale)
        expert_scales = self.scale.predict_scales(model_scale)
        # A short window wins in hindsight, but late labels say little about the current rows.
        min_scale = self.staleness * self.scale.errors[-1]
        scale = jnp.maximum(self.scale.mixture.combine_forecasts(expert_scales), min_scale)
        bias = self.bias.predict_bias(jnp.append(row.prediction, row.features), scale)
        asymmetry = (margins.mean() / model_scale).clip(-self.margin_factor, self.margin_factor)

        # An inferred limit applies only to the rows to which the model applies it.
        is_bounded = jnp.isfinite(row.final_bounds)
        is_exempt = is_bounded & _find_exceeded_limits(row.final_bounds, self.limits)
        limits = jnp.where(is_exempt, self.widest_limits, self.limits)
        floor, cap = jnp.where(self.is_limit_attained, np.inf * SIDE_SIGNS, limits)
        prediction = (row.prediction + bias.shift).clip(
            jnp.minimum(floor, row.prediction), jnp.maximum(cap, row.prediction)
        )
        lower, upper = self.tracker.compute_thresholds()
        # If the thresholds have crossed, the interval collapses to its midpoint.
        midpoint = prediction + scale * (asymmetry + (upper - lower) / 2)
        half_width = scale * jnp.maximum((upper + lower) / 2, 0)
        half_width += RELATIVE_TOLERANCE * jnp.abs(midpoint)
        # Rounded outwards, so that a target on a bound stays inside.
        initial_bounds = row.final_bounds + EPSILON * SIDE_SIGNS * jnp.abs(row.final_bounds)
        is_initial = (self.tracker.label_count == 0) & jnp.isfinite(row.bounds).all()
        tracked_bounds = midpoint + half_width * SIDE_SIGNS
        bounds = jnp.where(is_initial, initial_bounds, tracked_bounds).clip(*limits)
        output, shift = jnp.append(bounds, prediction.clip(*bounds)), prediction - row.prediction
        return _RowForecast(model_scale, expert_scales, bias, shift, asymmetry, output)

    def _update_row(
        self, previous: Self, row: ModelIntervals, target: Scalar, issued: Float[Array, " columns"]
    ) -> Self:
        model_scale, scales, bias, applied_shift, asymmetry, output = previous._forecast_row(row)
        # If other labels arrived since the row was predicted, its bounds would differ now.
        residual, bound_changes = target - row.prediction, issued[:2] - output[:2]
        issued_shift = applied_shift + bound_changes.mean()
        error = residual - issued_shift

        recent_error = self.scale.get_recent_error(model_scale)
        radius = self.settings.max_residual * jnp.maximum(bias.scale, recent_error)
        clipped_residual = residual.clip(bias.shift - radius, bias.shift + radius)
        score = error / bias.scale - asymmetry
        is_missed = (target < issued[0]) | (target > issued[1])
        is_exceeded = _find_exceeded_limits(jnp.full(2, target), self.limits)
        width = jnp.maximum(output[1] - output[0], self.scale.settings.min_scale)
        staleness_change = jnp.minimum(jnp.abs(bound_changes).sum() / width, 1) - self.staleness
        return dataclasses.replace(
            self,
            tracker=self.tracker.update(jnp.stack([-score, score]), is_missed),
            bias=self.bias.update(bias, clipped_residual, issued_shift),
            scale=self.scale.update(model_scale, scales, jnp.abs(error), self.tracker.label_count),
            limits=jnp.where(is_exceeded, self.widest_limits, self.limits),
            is_limit_attained=self.is_limit_attained | (target == self.limits),
            staleness=self.staleness + staleness_change / self.settings.staleness_window,
        )

    def _finish_batch(self) -> Self:
        return dataclasses.replace(self, bias=self.bias.solve_coefficients())


def compute_margin_factor(
    confidence: float,
    scores: Float[np.ndarray, " scores"],
    scale: ScaleForecaster,
    settings: IntervalSettings,
) -> float:
    """Return the `confidence` quantile of the absolute calibration scores, in error scales."""
    errors = np.abs(scores[np.isfinite(scores)].astype(float))
    normal = statistics.NormalDist().inv_cdf((1 + confidence) / 2) * math.sqrt(math.pi / 2)
    if len(errors) < settings.min_score_count or np.median(errors) < scale.settings.min_scale:
        return normal
    quantile = float(np.quantile(errors, confidence))
    return max(quantile / scale.estimate_stationary_scale(errors), normal / 4)


def _find_exceeded_limits(
    bounds: Float[Array, "2"], limits: Float[Tensor, "2"]
) -> Bool[Array, "2"]:
    return SIDE_SIGNS * bounds > SIDE_SIGNS * limits
