"""Components of the rules in older model files. `fit` never creates them."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcp.conformal.band import Band
from jaxcp.methods.adaptive.covariates import Covariates, PenalizedColumns
from jaxcp.methods.adaptive.extrapolation import TrainingRange
from jaxcp.methods.adaptive.meta_features import BoostedResidual, MetaFeatureModel, MetaFeatures
from jaxcp.methods.adaptive.mixture_regression import ResidualDistribution
from jaxcp.methods.base import RuleWithWidthFactors
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.methods.quantile import QuantileSmoothing
from jaxcp.runtime.arrays import Tensor


class Version1Margins(ResidualDistribution):
    """Version 1 has no mixture. Its lower and upper margins are log-linear in the inputs."""

    standardizer: Standardizer
    weights: Float[Tensor, "inputs_and_one 2"]
    unit: Float[Tensor, ""]
    min_scale: float = eqx.field(static=True)
    max_exponent: float = eqx.field(static=True)

    def predict_band(
        self,
        prediction: Float[Tensor, " rows"],
        inputs: Float[Tensor, "rows inputs"],
        added_scale: Float[Tensor, " rows"] | float,
    ) -> Band:
        design = jnp.column_stack([self.standardizer(inputs), jnp.ones_like(prediction)])
        exponents = jnp.dot(design, self.weights, precision="highest")
        factors = jnp.exp(jnp.minimum(exponents, self.max_exponent)) + self.min_scale
        below, above = (self.unit * factors).T
        return Band.around(prediction, (below + above) / 2, (above - below) / (below + above))

    def compute_width_slopes(self, inputs: Float[Array, "rows inputs"], logit: float) -> Array:
        raise ValueError(RuleWithWidthFactors.unsupported_message)


class Version1MetaFeatureModel(MetaFeatureModel):
    """Has no residual booster, and its kernel ridge regression has one output."""

    residual_booster: None  # type: ignore[assignment]

    def _predict_boosted_residual(
        self, features: Tensor, neighbor_indices: Int[Tensor, "rows k"], ridge_outputs: Tensor
    ) -> BoostedResidual:
        """Return zeros, which `Version1Covariates` does not read."""
        zeros = jnp.zeros_like(neighbor_indices, jnp.float32)
        return BoostedResidual(zeros[:, 0], zeros, zeros[:, 0])

    def map_reference_arrays(self, transform: Callable[[Tensor], Tensor]) -> Self:
        targets, residuals = transform(self.targets), transform(self.residuals)
        return dataclasses.replace(self, targets=targets, residuals=residuals)


class Version1Covariates(Covariates):
    """The kernel ridge regression is the only base model, and its errors are not an input."""

    base_model_count: ClassVar[int] = 1
    base_model_error_count: ClassVar[int] = 0

    def _get_base_model_predictions(self, meta: MetaFeatures) -> list[Float[Tensor, " rows"]]:
        return [meta.ridge_prediction]

    def _compute_base_model_errors(self, meta: MetaFeatures) -> list[PenalizedColumns]:
        return []


class Version1Smoothing(QuantileSmoothing):
    """Gives the quantile method no mixture, so all rows have one residual distribution."""

    @classmethod
    def create(cls) -> Self:
        """The values are placeholders: `jit` removes the search for the unused knots."""
        return cls(np.zeros((), np.float32), np.zeros(2, np.float32), (0.5,), 0.0, 0.0)

    def build_mixture(self, knots: Tensor) -> None:  # type: ignore[override]
        return None


def make_unbounded_range(feature_count: int) -> TrainingRange:
    """Versions 1 and 2 store no range. This one maps all features to 0, so no row is outside it."""
    zero, zeros = np.zeros((), np.float32), np.zeros((2, feature_count), np.float32)
    standardizer = Standardizer(zeros[0], zeros[0], 1.0)
    return TrainingRange(standardizer, zeros, zeros, zeros[0], zero, zero)
