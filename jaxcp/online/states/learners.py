"""The online learners of the forecasters: expert weights, ridge regressions and running means."""

import dataclasses
from typing import NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.pytrees import Module

Scalar: TypeAlias = Float[Array, ""]

INITIAL_LOG_ODDS = 2  # of the preferred expert against each other one


class ExpertSettings(NamedTuple):
    window: float = 500.0  # in rows
    learning_rate: float = 0.05  # far below the Bayesian 1, since consecutive rows are correlated
    max_regret: float = 3.0  # of one row, so that an outlier cannot decide the weights


class ExpertMixture(Module):
    """Combines forecasts with exponential weights, so that no single window has to be chosen."""

    regrets: Float[Tensor, " experts"]
    """The exponentially discounted sum of each expert's loss minus the row's smallest loss."""
    settings: ExpertSettings = eqx.field(static=True)

    @classmethod
    def from_preferred_expert(cls, index: int, expert_count: int) -> Self:
        settings = ExpertSettings()
        initial_regret = INITIAL_LOG_ODDS / settings.learning_rate
        regrets = np.where(np.arange(expert_count) == index, 0, initial_regret)
        return cls(regrets.astype(np.float32), settings)

    def combine_forecasts(self, forecasts: Float[Array, " experts"]) -> Scalar:
        return (jax.nn.softmax(-self.settings.learning_rate * self.regrets) * forecasts).sum()

    def update(self, losses: Float[Array, " experts"]) -> Self:
        regrets = jnp.minimum(losses - losses.min(), self.settings.max_regret)
        return type(self)((1 - 1 / self.settings.window) * self.regrets + regrets, self.settings)


class RidgeBank(Module):
    """Exponentially weighted ridge regressions of one target on shared inputs, one per window."""

    windows: Float[Tensor, " regressions"]
    """In rows, as are the penalties."""
    penalties: Float[Tensor, "regressions inputs"]
    grams: Float[Tensor, "regressions inputs inputs"]
    moments: Float[Tensor, "regressions inputs"]
    coefficients: Float[Tensor, "regressions inputs"]
    """Updated only by `solve_coefficients`."""

    @classmethod
    def create(cls, windows: list[float], penalties: list[list[float]]) -> Self:
        zeros = np.zeros(np.shape(penalties), np.float32)
        return cls(
            windows=np.array(windows, np.float32),
            penalties=np.array(penalties, np.float32),
            grams=zeros[:, :, None] * zeros[:, None],
            moments=zeros,
            coefficients=zeros,
        )

    def predict(self, inputs: Float[Array, " inputs"]) -> Float[Array, " regressions"]:
        return (self.coefficients * inputs[None]).sum(axis=1)

    def update(self, inputs: Float[Array, " inputs"], target: Scalar) -> Self:
        decay = (1 - 1 / self.windows)[:, None]
        return dataclasses.replace(
            self,
            grams=decay[:, None] * self.grams + jnp.outer(inputs, inputs)[None],
            moments=decay * self.moments + target * inputs[None],
        )

    def solve_coefficients(self) -> Self:
        identity = jnp.eye(self.penalties.shape[1], dtype=np.float32)[None]
        matrices = self.grams + self.penalties[:, None] * identity
        coefficients = jnp.linalg.solve(matrices, self.moments[..., None])
        return dataclasses.replace(self, coefficients=coefficients[..., 0])


class StandardizerSettings(NamedTuple):
    window: int = 4096  # in rows
    clip_limit: float = 4.0  # in mean absolute deviations
    max_step: float = 1e30  # keeps the mean finite in float32


class RunningStandardizer(Module):
    mean: Float[Tensor, " columns"]
    deviation: Float[Tensor, " columns"]
    counts: Int[Tensor, " columns"]
    """The number of non-missing values, capped at the window."""
    settings: StandardizerSettings = eqx.field(static=True)

    @classmethod
    def create(cls, column_count: int) -> Self:
        zeros = np.zeros(column_count, np.float32)
        return cls(zeros, zeros, zeros.astype(np.int32), StandardizerSettings())

    def standardize(self, values: Float[Array, " columns"]) -> Float[Array, " columns"]:
        """Missing values, and columns that have been constant so far, become 0."""
        is_valid, limit = (self.deviation > 0) & ~jnp.isnan(values), self.settings.clip_limit
        return jnp.where(is_valid, (values - self.mean) / self.deviation, 0).clip(-limit, limit)

    def update(self, values: Float[Array, " columns"]) -> Self:
        is_present = ~jnp.isnan(values)
        counts = jnp.minimum(self.counts + is_present, self.settings.window)
        # Without a limit, one outlier would inflate the deviation for thousands of rows.
        limit = jnp.where(self.deviation > 0, counts * self.deviation, np.inf)
        limit = jnp.minimum(limit, self.settings.max_step)
        difference = jnp.where(is_present, values - self.mean, 0).clip(-limit, limit)
        rate = is_present / jnp.maximum(counts, 1)
        deviation = self.deviation + rate * ((1 - rate) * jnp.abs(difference) - self.deviation)
        return type(self)(self.mean + rate * difference, deviation, counts, self.settings)
