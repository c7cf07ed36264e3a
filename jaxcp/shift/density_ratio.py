"""Density ratios between the test and the calibration distribution of the features.

An estimated ratio is the odds of a classifier of test rows against calibration rows, which reads no
targets. It is a logistic regression on a piecewise linear basis of each feature, and
cross-validation chooses its regularisation. Regularised odds correct too little, so a second fit
regularises the shifted features less and the others more.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from jaxcp.conformal.calibrators.weighted import DensityRatio
from jaxcp.data.arrays import RowFloats, RowMask
from jaxcp.runtime.arrays import Tensor

MAX_KNOT_COUNT = 32  # a feature with at most this many values has a knot at each
KNOT_QUANTILES = (0, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1)
LINEAR_TERM_SCALE = 4.0  # a mean shift is the likeliest, so its term is regularised least
MAX_Z_SCORE = 4.0
FOLD_COUNT = 3
LOSS_TOLERANCE = 1.0  # the search stops once the held-out loss exceeds its minimum by this
C_GRID = 10.0 ** np.arange(-5, 2)  # scikit-learn's inverse regularisation strength


class AdditiveRatio(DensityRatio):
    """The log ratio is a sum of piecewise linear functions, one per feature, constant outside."""

    knots: Float[Tensor, "features knots"]
    """Ascending, and padded by repeating the last knot."""
    knot_values: Float[Tensor, "features knots"]
    missing_values: Float[Tensor, " features"]
    """The term of each feature where it is NaN."""

    def compute_log_ratio(self, features: Float[Array, "rows features"]) -> Float[Array, " rows"]:
        terms = jax.vmap(jnp.interp, (1, 0, 0), 1)(features, self.knots, self.knot_values)
        return jnp.where(jnp.isnan(features), self.missing_values[None], terms).sum(axis=1)


class CallableRatio(DensityRatio):
    """A user's NumPy function of the encoded features, run through a host callback."""

    function: Callable = eqx.field(static=True)

    def compute_log_ratio(self, features: Float[Array, "rows features"]) -> Float[Array, " rows"]:
        shape = jax.ShapeDtypeStruct(features.shape[:1], np.float32)
        rows = jax.lax.stop_gradient(features)
        return jax.pure_callback(self._call_on_host, shape, rows, vmap_method="sequential")

    def _call_on_host(self, features: Float[Tensor, "rows features"]) -> RowFloats:
        """A NaN or negative weight becomes infinite, which makes the row's output unbounded."""
        weights = np.asarray(self.function(np.array(features)), float).reshape(len(features))
        with np.errstate(divide="ignore"):
            return np.log(np.where(weights >= 0, weights, np.inf)).astype(np.float32)


class FeatureBasis(NamedTuple):
    """One feature's terms: linear, quadratic, a hat function per knot, and a missing indicator."""

    knots: Float[np.ndarray, " knots"]
    knot_values: Float[np.ndarray, "knots terms"]
    """The value at each knot of each term except the missing indicator."""

    @classmethod
    def from_values(cls, values: RowFloats) -> Self:
        observed = values[~np.isnan(values)].astype(float)
        observed = observed if len(observed) else np.zeros(1)
        knots = np.unique(observed)
        if len(knots) > MAX_KNOT_COUNT:
            knots = np.unique(np.quantile(observed, KNOT_QUANTILES, method="nearest"))
        z_scores = (knots - observed.mean()) / (observed.std() or 1)
        z_scores = z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        terms = LINEAR_TERM_SCALE * z_scores, z_scores**2 - 1, np.eye(len(knots))
        return cls(knots, np.column_stack(terms))

    def compute_terms(self, values: RowFloats) -> scipy.sparse.csr_array:
        is_missing, knot_count = np.isnan(values), len(self.knots)
        positions = np.interp(np.nan_to_num(values), self.knots, np.arange(knot_count))
        hats = np.maximum(1 - np.abs(positions[:, None] - np.arange(knot_count)[None]), 0)
        hats[is_missing] = 0
        return scipy.sparse.csr_array(np.column_stack([hats @ self.knot_values, is_missing]))


class DomainData(NamedTuple):
    """The design matrix and labels for classifying calibration rows against test rows."""

    terms: scipy.sparse.csr_array
    feature_indices: Int[np.ndarray, " terms"]
    """The feature index of each term."""
    is_test: RowMask
    weights: RowFloats

    def take(self, rows: RowMask) -> Self:
        terms, is_test, weights = self.terms[rows], self.is_test[rows], self.weights[rows]
        return self._replace(terms=terms, is_test=is_test, weights=weights)

    def scale_terms(self, factors: Float[np.ndarray, " terms"]) -> Self:
        return self._replace(terms=self.terms @ scipy.sparse.diags_array(factors))

    def fit(self, C: float) -> LogisticRegression:
        return LogisticRegression(C=C).fit(self.terms, self.is_test, self.weights)

    def compute_loss(self, classifier: LogisticRegression) -> float:
        logits = classifier.decision_function(self.terms)
        return float(self.weights @ np.logaddexp(0, np.where(self.is_test, -logits, logits)))

    def compute_importances(self, C: float) -> Float[np.ndarray, " terms"]:
        """The standard deviation of the logit from each term's feature, relative to the largest."""
        coordinates = np.arange(len(self.feature_indices)), self.feature_indices
        by_feature = self.terms @ scipy.sparse.csr_array((self.fit(C).coef_[0], coordinates))
        importances = by_feature.toarray().std(axis=0)
        return importances[self.feature_indices] / (importances.max() or 1)


def estimate_density_ratio(
    calibration_features: Float[np.ndarray, "calibration features"],
    calibration_weights: Float[np.ndarray, " calibration"],
    test_features: Float[np.ndarray, "test features"],
) -> AdditiveRatio:
    features = np.concatenate([calibration_features, test_features])
    bases = [FeatureBasis.from_values(column) for column in features.T]
    blocks = [basis.compute_terms(column) for basis, column in zip(bases, features.T, strict=True)]
    term_counts = [block.shape[1] for block in blocks]
    data = DomainData(
        terms=scipy.sparse.hstack(blocks, format="csr"),
        feature_indices=np.repeat(np.arange(len(blocks)), term_counts),
        is_test=np.arange(len(features)) >= len(calibration_features),
        weights=np.append(calibration_weights, np.ones(len(test_features))),
    )
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        coefficients = np.split(_fit_coefficients(data), np.cumsum(term_counts)[:-1])
    knot_values = [
        basis.knot_values @ values[:-1] for basis, values in zip(bases, coefficients, strict=True)
    ]
    return AdditiveRatio(
        knots=_pad_knots([basis.knots for basis in bases]),
        knot_values=_pad_knots(knot_values),
        missing_values=np.array([values[-1] for values in coefficients], np.float32),
    )


def _fit_coefficients(data: DomainData) -> Float[np.ndarray, " terms"]:
    fold_indices = np.arange(len(data.is_test)) % FOLD_COUNT
    folds = [
        (data.take(fold_indices != index), data.take(fold_indices == index))
        for index in range(FOLD_COUNT)
    ]
    first_C = _choose_regularization(folds)
    for index, (training, held_out) in enumerate(folds):
        importances = training.compute_importances(first_C)
        folds[index] = training.scale_terms(importances), held_out.scale_terms(importances)
    second_C = _choose_regularization(folds)
    importances = data.compute_importances(first_C)
    return importances * data.scale_terms(importances).fit(second_C).coef_[0]


def _choose_regularization(folds: list[tuple[DomainData, DomainData]]) -> float:
    """Increase C while the held-out loss improves."""
    best_C, min_loss = C_GRID[0], np.inf
    for C in C_GRID:
        loss = sum(held_out.compute_loss(training.fit(C)) for training, held_out in folds)
        if loss > min_loss + LOSS_TOLERANCE:
            break
        if loss < min_loss:
            best_C, min_loss = C, loss
    return float(best_C)


def _pad_knots(rows: list[np.ndarray]) -> Float[np.ndarray, "features knots"]:
    padded = [np.pad(row, (0, MAX_KNOT_COUNT - len(row)), "edge") for row in rows]
    return np.array(padded, np.float32)
