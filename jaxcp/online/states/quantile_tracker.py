"""Tracks quantiles of a stream's scores, with an integral term that guarantees coverage.

Each side's quantile is tracked as in Angelopoulos, Candès and Tibshirani (2023), but row by row
when the labels arrive, so that late labels cannot make it overshoot. That alone guarantees nothing
about the issued outputs. Their misses in excess of `miss_rate` are the integrated error E, which
adds the integral term `knee * sinh(E / (knee * S))` to every threshold. S is the integral scale.

Guarantee: suppose that no score exceeds the quantile at its prediction by more than B >= 0, and
that at most d other labels arrive between a row's prediction and its label. A row can be missed
only if its integral term was below B, that is, if E < `knee * S * asinh(B / knee)`. Once its label
is applied, E has grown by at most d + 1, and E does not rise before the next miss. After T labels,

    misses - miss_rate * T <= E <= knee * S * asinh(B / knee) + d + 1,

where S grows as sqrt(T). This holds for any sequence.
"""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module


class TrackerSettings(NamedTuple):
    """The first three are scaled by the standard deviation of a miss, to suit any confidence."""

    step_size: float = 0.006  # at 90% confidence, a miss moves a quantile by about 0.01
    min_integral_scale: float = 300.0
    integral_scale_growth: float = 3.0  # per square root of the label count
    min_miss_deviation: float = 0.02
    heavy_tail_quantile: float = 2.0  # in error scales; above it, steps grow with the quantile
    knee: float = 4.0  # the integral term is about linear up to here, and exponential beyond
    anti_windup_limit: float = 0.25  # of S; past overcoverage must not offset a long run of misses
    max_exponent: float = 44.0  # the integral term is finite in float32, yet exceeds any target


class QuantileTracker(Module):
    miss_rate: Float[Tensor, ""]
    """Split equally between the sides."""
    quantiles: Float[Tensor, " sides"]
    integrated_error: Float[Tensor, ""]
    label_count: Int[Tensor, ""]
    max_batch_size: Int[Tensor, ""]
    settings: TrackerSettings = eqx.field(static=True)

    @classmethod
    def create(cls, confidence: float, quantiles: list[float]) -> Self:
        return cls(
            miss_rate=np.asarray(1 - confidence, np.float32),
            quantiles=np.asarray(quantiles, np.float32),
            integrated_error=np.zeros((), np.float32),
            label_count=np.zeros((), np.int32),
            max_batch_size=np.zeros((), np.int32),
            settings=TrackerSettings(),
        )

    def compute_integral_scale(self) -> Float[Array, ""]:
        """Return S, the integrated error that adds one error scale. No batch can add more to E."""
        growth = self.settings.integral_scale_growth * jnp.sqrt(jnp.float32(self.label_count))
        base_scale = self._miss_deviation * (self.settings.min_integral_scale + growth)
        return base_scale + self.max_batch_size

    def compute_thresholds(self) -> Float[Array, " sides"]:
        knee = self.settings.knee
        exponent = self.integrated_error / (knee * self.compute_integral_scale())
        return self.quantiles + knee * jnp.sinh(jnp.minimum(exponent, self.settings.max_exponent))

    def record_batch_size(self, batch_size: Int[Tensor, ""]) -> Self:
        max_batch_size = jnp.maximum(self.max_batch_size, batch_size)
        return dataclasses.replace(self, max_batch_size=max_batch_size)

    def update(self, scores: Float[Array, " sides"], is_missed: Bool[Array, ""]) -> Self:
        """Apply one label. `is_missed` refers to the output that was issued for its row."""
        settings = self.settings
        excess = (scores > self.quantiles) - self.miss_rate / len(scores)
        tail_factors = jnp.maximum(jnp.abs(self.quantiles) / settings.heavy_tail_quantile, 1)
        steps = settings.step_size / self._miss_deviation * tail_factors
        integrated_error = self.integrated_error + is_missed - self.miss_rate
        min_error = -settings.anti_windup_limit * self.compute_integral_scale()
        return dataclasses.replace(
            self,
            quantiles=self.quantiles + steps * excess,
            integrated_error=jnp.maximum(integrated_error, min_error),
            label_count=self.label_count + 1,
        )

    @property
    def _miss_deviation(self) -> Float[Array, ""]:
        deviation = jnp.sqrt(self.miss_rate * (1 - self.miss_rate))
        return deviation.clip(self.settings.min_miss_deviation)
