"""Differentiable calibration for `jax.grad`, and a method that trains a network with it."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcp.conformal.band import Band
from jaxcp.conformal.calibrators.rank import RankCalibrator
from jaxcp.conformal.smooth import (
    smooth_coverage,
    smooth_interval_score,
    smooth_quantile,
    smooth_width,
)
from jaxcp.data.frames import Table
from jaxcp.estimators.multioutput import check_single_target
from jaxcp.estimators.regressor import ConformalRegressor
from jaxcp.methods.base import RuleWithBeta, RuleWithFeatureWeights
from jaxcp.methods.learned import Learned
from jaxcp.models.forest import Forest
from jaxcp.predictors.band_scoring import BandScoring
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import is_traced
from jaxcp.runtime.pytrees import Module

__all__ = [
    "Band",
    "BandFunction",
    "Learned",
    "smooth_coverage",
    "smooth_interval_score",
    "smooth_quantile",
    "smooth_width",
]


class BandFunction(Module):
    """A pytree that computes uncalibrated bands for new rows, in the target's units.

    The state that the method estimated in `fit`, such as the neighbours' errors, is constant.

    Example:
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(200, random_state=0)
        >>> model = ConformalRegressor(RandomForestRegressor(30), method="spread").fit(X, y)
        >>> bands = BandFunction.of(model)
        >>> slope = jax.grad(lambda beta: bands(X[:5], beta=beta).scale.mean())(0.01)
        >>> bool(np.isclose(slope, np.ptp(y)))
        True
    """

    scoring: BandScoring

    @classmethod
    def of(cls, model: object) -> Self:
        """Create the band function of a fitted `ConformalRegressor`."""
        if not isinstance(model, ConformalRegressor):
            raise TypeError(f"{type(model).__name__} has no bands. Pass a ConformalRegressor.")
        check_single_target(model, "BandFunction")
        predictor = model.predictor_
        if predictor.rule.confidences or not isinstance(predictor.calibrator, RankCalibrator):
            raise ValueError(
                "The quantile and jackknife+ methods have no single band to differentiate. "
                "Fit the model with another method."
            )
        return cls(predictor.scoring)

    def __call__(
        self,
        X: Table,
        *,
        beta: Tensor | np.number | float | None = None,
        feature_weights: Table | None = None,
        leaf_values: Table | None = None,
        prediction: Table | None = None,
    ) -> Band:
        """Compute a `Band` that is differentiable in each parameter. None uses the fitted value.

        Args:
            X: numeric features, as returned by `model.encode`.
            beta: a positive fraction of the target's range, for "knn", "linear" and "spread".
            feature_weights: for "knn", a factor on each feature of the fitted distance.
            leaf_values: a replacement for `model.forest_.leaf_values`.
            prediction: the output of a model that is not a forest.
        """
        model, rule = self.scoring.model, self.scoring.rule
        if beta is not None:
            rule = RuleWithBeta.from_rule(rule).with_beta(beta)
        if feature_weights is not None:
            weights = _check_parameter(feature_weights, jnp.shape(X)[1:], "feature_weights")
            rule = RuleWithFeatureWeights.from_rule(rule).with_feature_weights(weights)
        if leaf_values is not None:
            if not isinstance(model, Forest):
                raise ValueError("The model is not a forest. Leave leaf_values unset.")
            values = _check_parameter(leaf_values, model.leaf_values.shape, "leaf_values")
            model = dataclasses.replace(model, leaf_values=values)

        scoring = dataclasses.replace(self.scoring, model=model, rule=rule)
        inputs, scale = model.inputs_from_arrays(X, prediction), model.target_scale
        band = jax.tree.map(jnp.asarray, scoring.compute_all_bands(inputs))
        centre, low, high = map(scale.denormalize, (band.prediction, band.low, band.high))
        return Band(centre, low, high, scale.denormalize_difference(band.scale), band.skew)


def _check_parameter(array: Table, shape: tuple[int, ...], name: str) -> Float[Array, " *shape"]:
    values = jnp.asarray(array, jnp.float32)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}. Pass an array of shape {shape}.")
    if not is_traced(values) and not np.isfinite(values).all():
        raise ValueError(f"{name} contains NaN or infinity. Pass finite numbers.")
    return values
