"""Scales intervals by a linear model of the log error (RFoa of Johansson et al., cross-fitted)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcp.conformal.band import Band
from jaxcp.methods.base import FOLD_COUNT, Method, Rule, RuleWithBeta, Sample, normalize_beta
from jaxcp.methods.cross_fitting import Masks, cross_fit
from jaxcp.methods.fitting.optimization import minimize_loss, pad_training_rows
from jaxcp.methods.fitting.standardizer import MAX_MODEL_Z_SCORE, Standardizer
from jaxcp.models.base import Rows
from jaxcp.runtime.arrays import Tensor, get_namespace
from jaxcp.runtime.compilation.programs import jit_with_lru_cache

# With these, Adam reaches the ridge solution to within 0.002, which a test checks.
STEP_COUNT = 150
LEARNING_RATE = 0.1
RIDGE_PENALTY = 4.0  # times features / rows; a prior that features explain a fifth of the variance
ERROR_OFFSET = 1e-3  # a fraction of the target's range; avoids log(0)


@dataclasses.dataclass(frozen=True)
class Linear(Method):
    """Scale by `exp(mu) + beta`, where a linear network `mu` predicts the log of the error.

    Args:
        beta: a fraction of the target's range.
    """

    beta: float = 0.01

    def fit(self, sample: Sample) -> tuple[Rule, Band]:
        features = sample.rows.features
        standardizer = Standardizer.from_features(features, limit=MAX_MODEL_Z_SCORE)
        log_errors = np.log(np.abs(sample.residuals) + ERROR_OFFSET * sample.target_range)
        target_range = np.asarray(sample.target_range, np.float32)
        shared = {"beta": normalize_beta(self.beta, sample), "target_range": target_range}

        def fit(masks: Masks) -> list[LinearRule]:
            columns = standardizer(features), log_errors, masks.T
            weights, biases = jax.device_get(train_networks(*map(pad_training_rows, columns)))
            rules = []
            for index, mask in enumerate(masks):
                bias = np.asarray(biases[index])
                max_log_error = np.asarray(log_errors[mask].max(initial=biases[index]))
                network = {
                    "weights": weights[:, index],
                    "bias": bias,
                    "max_log_error": max_log_error,
                }
                rules.append(LinearRule(standardizer=standardizer, **network, **shared))
            return rules

        fitted = cross_fit(
            sample.folds(), FOLD_COUNT, fit, lambda rule, rows: rule.predict_scale(features[rows])
        )
        return fitted.model, Band.around(sample.rows.prediction, fitted.held_out)


class LinearRule(RuleWithBeta):
    standardizer: Standardizer
    weights: Float[Tensor, " features"]
    bias: Float[Tensor, ""]
    max_log_error: Float[Tensor, ""]
    """The maximum log error in training, which keeps the scales of outlying rows finite."""
    beta: Float[Tensor, ""]
    target_range: Float[Tensor, ""]

    def __call__(self, rows: Rows) -> Band:
        return Band.around(rows.prediction, self.predict_scale(rows.features))

    def predict_scale(self, features: Float[Tensor, "rows features"]) -> Float[Tensor, " rows"]:
        xp = get_namespace(features)
        mu = (self.standardizer(features) * self.weights[None]).sum(axis=1) + self.bias
        return xp.exp(xp.minimum(mu, self.max_log_error)) + self.beta


class LinearNetworks(NamedTuple):
    weights: Float[Tensor, "features models"]
    biases: Float[Tensor, " models"]


@jit_with_lru_cache
def train_networks(
    inputs: Float[Tensor, "rows features"],
    targets: Float[Tensor, " rows"],
    masks: Bool[Tensor, "rows models"],
) -> LinearNetworks:
    """Fit a ridge regression for each column of `masks`."""
    row_counts = jnp.maximum(masks.sum(axis=0, dtype=jnp.float32), 1)
    row_weights = jnp.float32(masks) / row_counts[None]

    def compute_loss(networks: LinearNetworks, _batch: None) -> Float[Array, ""]:
        outputs = jnp.matmul(inputs, networks.weights, precision="highest") + networks.biases[None]
        squared_norms = jnp.square(networks.weights).sum(axis=0)
        penalties = RIDGE_PENALTY * inputs.shape[1] / row_counts * squared_norms
        return (row_weights * jnp.square(outputs - targets[:, None])).sum() + penalties.sum()

    zeros = jnp.zeros((inputs.shape[1], masks.shape[1]), jnp.float32)
    means = (row_weights * targets[:, None]).sum(axis=0)
    return minimize_loss(compute_loss, LinearNetworks(zeros, means), STEP_COUNT, LEARNING_RATE)
