"""Forecasts a row's signed error (its bias) and its mean absolute error (its error scale).

The bias is a linear trend, plus an autoregressive correction. Time-series errors are autocorrelated
at short lags, and at seasonal lags such as one day. The seasonal part needs no calendar: it is the
recent mean residual in each bin of each column.
"""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcp.online.states.learners import ExpertMixture, RidgeBank, RunningStandardizer, Scalar
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

RIDGE_WINDOW = 4096  # of the autoregression; in rows, as is the penalty
RIDGE_PENALTY = 300
BIN_COUNT = 32
MAX_FEATURE_COUNT = 62  # further features are summed into these, to bound memory and update time

# The window, prediction penalty and feature penalty of each trend, in rows. A short window can
# estimate only an intercept. Tuned on simulated streams and on the elec2 data set.
TRENDS = (8, 1e6, 1e6), (32, 2, 10), (128, 2, 0.5), (512, 2, 0.5), (2048, 10, 5)


class AutoregressionSettings(NamedTuple):
    windows: tuple[float, ...] = (1.5, 24.0)  # in rows, as is `bin_window`
    bin_window: float = 240.0
    bin_range: float = 2.0  # in mean absolute deviations; it spans a uniform column
    max_input: float = 8.0  # in error scales


class ResidualForecast(NamedTuple):
    """One row's forecast, and the intermediate values that the update needs."""

    bin_mask: Bool[Array, "columns bins"]
    inputs: Float[Array, " inputs"]
    residual: Scalar


class AutoregressiveCorrection(Module):
    recent_means: Float[Tensor, " windows"]
    bin_sums: Float[Tensor, "columns bins"]
    """Exponentially discounted sums of the residuals, in error scales."""
    bin_counts: Float[Tensor, "columns bins"]
    ridge: RidgeBank
    """Regresses the residual on the recent means and the bin means."""
    settings: AutoregressionSettings = eqx.field(static=True)

    @classmethod
    def create(cls, column_count: int) -> Self:
        settings = AutoregressionSettings()
        means = np.zeros(len(settings.windows), np.float32)
        zeros = np.zeros((column_count, BIN_COUNT), np.float32)
        ridge = RidgeBank.create([RIDGE_WINDOW], [[RIDGE_PENALTY] * (len(means) + column_count)])
        return cls(means, zeros, zeros, ridge, settings)

    def predict_residual(
        self, standardized: Float[Array, " columns"], scale: Scalar
    ) -> ResidualForecast:
        bin_count, limit = self.bin_sums.shape[1], self.settings.max_input
        indices = jnp.floor((standardized / self.settings.bin_range + 1) * bin_count / 2)
        mask = indices.clip(0, bin_count - 1)[:, None] == np.arange(bin_count, dtype="f4")[None]
        bin_means = (mask * self.bin_sums).sum(axis=1) / ((mask * self.bin_counts).sum(axis=1) + 1)
        inputs = jnp.append(self.recent_means / scale, bin_means).clip(-limit, limit)
        return ResidualForecast(mask, inputs, scale * self.ridge.predict(inputs)[0])

    def update(self, forecast: ResidualForecast, residual: Scalar, scale: Scalar) -> Self:
        limit, decay = self.settings.max_input / 2, 1 - 1 / self.settings.bin_window
        scaled_residual = (residual / scale).clip(-limit, limit)
        windows = np.array(self.settings.windows, np.float32)
        return dataclasses.replace(
            self,
            recent_means=self.recent_means + (residual - self.recent_means) / windows,
            bin_sums=decay * self.bin_sums + forecast.bin_mask * scaled_residual,
            bin_counts=decay * self.bin_counts + forecast.bin_mask,
            ridge=self.ridge.update(forecast.inputs, scaled_residual),
        )

    def solve_coefficients(self) -> Self:
        return dataclasses.replace(self, ridge=self.ridge.solve_coefficients())


class BiasSettings(NamedTuple):
    gain_learning_rate: float = 0.002
    min_gain: float = 0.05  # the gradient vanishes at a gain of 0


class BiasForecast(NamedTuple):
    """One row's forecast, and the intermediate values that the update needs."""

    values: Float[Array, " values"]
    inputs: Float[Array, " inputs"]
    expert_trends: Float[Array, " experts"]
    trend: Scalar
    correction: ResidualForecast
    scale: Scalar
    shift: Scalar


class BiasForecaster(Module):
    standardizer: RunningStandardizer
    trends: RidgeBank
    mixture: ExpertMixture
    """Expert 0 forecasts no trend. The others are `trends`."""
    autoregression: AutoregressiveCorrection
    gain: Float[Tensor, ""]
    """The fraction of the forecast that is applied. It falls if late labels make it stale."""
    settings: BiasSettings = eqx.field(static=True)

    @classmethod
    def create(cls, feature_count: int) -> Self:
        folded_count = min(feature_count, MAX_FEATURE_COUNT)
        penalties = [
            [1, prediction_penalty, *[(2 + folded_count) * feature_penalty] * folded_count]
            for _, prediction_penalty, feature_penalty in TRENDS
        ]
        return cls(
            standardizer=RunningStandardizer.create(1 + feature_count),
            trends=RidgeBank.create([window for window, *_ in TRENDS], penalties),
            mixture=ExpertMixture.from_preferred_expert(0, 1 + len(TRENDS)),
            autoregression=AutoregressiveCorrection.create(1 + folded_count),
            gain=np.ones((), np.float32),
            settings=BiasSettings(),
        )

    def predict_bias(self, values: Float[Array, " values"], scale: Scalar) -> BiasForecast:
        """`values` holds a row's prediction and then its features. `scale` is its error scale."""
        inputs = self._compute_inputs(values)
        expert_trends = jnp.pad(self.trends.predict(inputs), (1, 0))
        trend = self.mixture.combine_forecasts(expert_trends)
        correction = self.autoregression.predict_residual(inputs[1:], scale)
        shift = self.gain * (trend + correction.residual)
        return BiasForecast(values, inputs, expert_trends, trend, correction, scale, shift)

    def update(self, forecast: BiasForecast, residual: Scalar, issued_shift: Scalar) -> Self:
        scale, trend_residual = forecast.scale, residual - forecast.trend
        # One clipped gradient step on the error of the issued prediction.
        direction = (issued_shift / scale).clip(-1, 1)
        error = ((residual - issued_shift) / scale).clip(-2, 2)
        gain = self.gain + self.settings.gain_learning_rate * direction * error
        return dataclasses.replace(
            self,
            standardizer=self.standardizer.update(forecast.values),
            trends=self.trends.update(forecast.inputs, residual),
            mixture=self.mixture.update(jnp.abs(residual - forecast.expert_trends) / scale),
            autoregression=self.autoregression.update(forecast.correction, trend_residual, scale),
            gain=gain.clip(self.settings.min_gain, 1),
        )

    def solve_coefficients(self) -> Self:
        autoregression = self.autoregression.solve_coefficients()
        return dataclasses.replace(
            self, trends=self.trends.solve_coefficients(), autoregression=autoregression
        )

    def _compute_inputs(self, values: Float[Array, " values"]) -> Float[Array, " inputs"]:
        """Return a constant, the prediction, and the features summed into the remaining inputs."""
        standardized = self.standardizer.standardize(values)
        features, folded_count = standardized[1:], self.trends.moments.shape[1] - 2
        blocks = jnp.pad(features, (0, -len(features) % folded_count)).reshape(-1, folded_count)
        folded = blocks.sum(axis=0) / len(blocks) ** 0.5
        return jnp.concatenate([jnp.ones(1, standardized.dtype), standardized[:1], folded])


class ScaleSettings(NamedTuple):
    windows: tuple[float, ...] = (16.0, 128.0, 1024.0)  # in rows, ascending
    prior_row_count: int = 50  # the initial weight of the model's width
    max_error: float = 6.0  # in error scales; it clips an outlier, but a run of them compounds
    min_scale: float = 1e-6  # in normalized target units, as is `max_scale`
    max_scale: float = 1e13


class ScaleForecaster(Module):
    """Has experts with and without `model_scale`, since drift may make the model's widths useless.

    `model_scale` is the error scale that the width of the model's interval implies.
    """

    ratios: Float[Tensor, " windows"]
    """Running means of the absolute error divided by `model_scale`."""
    errors: Float[Tensor, " windows"]
    """Running means of the absolute error, or 0 before the first label."""
    mixture: ExpertMixture
    """Its experts are `ratios` and then `errors`."""
    settings: ScaleSettings = eqx.field(static=True)

    @classmethod
    def create(cls) -> Self:
        settings = ScaleSettings()
        ones = np.ones(len(settings.windows), np.float32)
        mixture = ExpertMixture.from_preferred_expert(len(ones) - 1, 2 * len(ones))
        return cls(ones, np.zeros_like(ones), mixture, settings)

    def predict_scales(self, model_scale: Scalar) -> Float[Array, " experts"]:
        forecasts = jnp.concatenate([self.ratios * model_scale, self._get_errors(model_scale)])
        return forecasts.clip(self.settings.min_scale, self.settings.max_scale)

    def get_recent_error(self, model_scale: Scalar) -> Scalar:
        """Return the mean absolute error over the shortest window."""
        return self._get_errors(model_scale)[0]

    def update(
        self,
        model_scale: Scalar,
        forecasts: Float[Array, " experts"],
        error: Scalar,
        label_count: Int[Array, ""],
    ) -> Self:
        """Apply the absolute `error` of one row, which follows `label_count` earlier labels."""
        settings, errors = self.settings, self._get_errors(model_scale)
        windows = np.array(settings.windows, np.float32)
        rates = jnp.maximum(1 / windows, 1 / (label_count + settings.prior_row_count))
        scale = self.mixture.combine_forecasts(forecasts)
        error = jnp.minimum(error, settings.max_error * jnp.maximum(scale, errors[0]))
        ratio = jnp.minimum(error / model_scale, settings.max_error * self.ratios.max())
        laplace_losses = jnp.log(forecasts) + error / forecasts
        return dataclasses.replace(
            self,
            ratios=jnp.maximum(self.ratios + rates * (ratio - self.ratios), settings.min_scale),
            errors=jnp.maximum(errors + rates * (error - errors), settings.min_scale),
            mixture=self.mixture.update(laplace_losses),
        )

    def estimate_stationary_scale(self, errors: Float[np.ndarray, " rows"]) -> float:
        """Return the scale that `update` converges to on a stationary stream of these errors."""
        scale = np.median(errors)
        for _ in range(20):
            scale = np.minimum(errors, self.settings.max_error * scale).mean()
        return float(scale)

    def _get_errors(self, model_scale: Scalar) -> Float[Array, " windows"]:
        return jnp.where(self.errors > 0, self.errors, model_scale)
