"""Kernel ridge regression on a few hundred centres, for smooth trends that a forest misses.

Its second output predicts its centred log absolute error. Both outputs use the same kernel
features, so the second costs almost nothing at prediction time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float
from scipy.spatial.distance import cdist

from jaxcp.data.row_hashes import hash_rows
from jaxcp.methods.adaptive.projection import (
    SUBSAMPLE_CENTRE_COUNT,
    SUBSAMPLE_SIZE,
    compute_kernel_features,
    learn_projection,
)
from jaxcp.methods.cross_fitting import (
    CrossFitResult,
    FitIndices,
    Folds,
    Masks,
    RowIndices,
    cross_fit,
)
from jaxcp.runtime.arrays import Tensor, pad_rows
from jaxcp.runtime.batching.tiles import map_tiles
from jaxcp.runtime.pytrees import Module
from jaxcp.runtime.threads import get_thread_count, run_parallel

# Tuned on half of the paper's data sets.
CENTRE_COUNT = 384
SLOPE_PENALTY = 5.0
OFFSET_PENALTY = 1e-3
ERROR_STRENGTH = 0.5  # the penalty's multiplier for the second output
ERROR_OFFSET = 0.3  # a fraction of the RMS error, added before taking the logarithm

JITTER = 1e-5  # keeps the penalty positive definite
WEIGHT_PENALTY = 1e-11  # per row; keeps the weights small enough to sum in float32
STRENGTHS = np.logspace(-6, 3, 19)  # from nearly interpolating to nearly constant
CHUNK_ROW_COUNT = 256  # fits in the CPU cache


class KernelRidge(Module):
    """offset + z . slopes + the sum of weights / (1 + |z - centre|^2), where z = x @ projection."""

    projection: Float[Tensor, "features directions"]
    centres: Float[Tensor, "directions centres"]
    weights: Float[Tensor, "centres outputs"]
    """Zero for padding centres."""
    slopes: Float[Tensor, "directions outputs"]
    offset: Float[Tensor, " outputs"]

    def __call__(self, X: Float[Array, "rows features"]) -> Float[Array, "rows outputs"]:
        return map_tiles(self._predict, X, row_bytes=4 * len(self.weights))

    def _predict(self, X: Float[Array, "rows features"]) -> Float[Array, "rows outputs"]:
        dot = functools.partial(jnp.dot, precision="highest")
        z = dot(X, self.projection)
        kernel_features = compute_kernel_features(z, self.centres)
        return dot(kernel_features, self.weights) + dot(z, self.slopes) + self.offset[None]


class KernelRidgeFit(NamedTuple):
    ridge: KernelRidge
    prediction: Float[np.ndarray, " rows"]
    """For all rows of the sample, including those not fitted on."""
    predict_log_errors: Callable[[RowIndices], Float[np.ndarray, " selected"]]
    """Returns the second output for the provided row indices."""


def fit_kernel_ridge(
    X: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, " rows"],
    folds: Folds,
    fit_indices: FitIndices,
) -> CrossFitResult:
    """Cross-fit a `KernelRidgeFit` on the rows `fit_indices`.

    The projection and the penalty also depend on the targets, so those of the even folds are tuned
    on the odd folds, and vice versa.
    """
    span = _compute_row_span(X[fit_indices[:SUBSAMPLE_SIZE]])
    X = X if span is None else X @ span
    X_fit, y_fit, fit_folds = X[fit_indices].astype(float), y[fit_indices], folds[fit_indices]
    fold_count = int(folds.max()) + 1
    is_fit_row = np.isin(np.arange(len(y)), fit_indices)
    candidates = X_fit[:SUBSAMPLE_SIZE]
    _, unique = np.unique(hash_rows(candidates, np.zeros(len(candidates))), return_index=True)
    candidates = candidates[np.sort(unique)]

    @functools.cache
    def tune_without_parity(parity: int | None) -> tuple[_Basis, float, np.ndarray]:
        """Return the basis, the penalty's strength and each fold's moments."""
        is_tuning = fit_folds % 2 != parity
        projection = learn_projection(X_fit[is_tuning], y_fit[is_tuning], candidates)
        basis = _Basis(projection, candidates[:CENTRE_COUNT])
        fold_masks = [fit_folds == fold for fold in range(fold_count)]
        moments = np.array([basis.compute_moments(X_fit[rows], y_fit[rows]) for rows in fold_masks])
        tuning_moments = moments[np.unique(fit_folds[is_tuning])].sum(axis=0)
        return basis, basis.select_strength(tuning_moments, int(is_tuning.sum())), moments

    def fit_on_basis(parity: int | None, masks: Masks) -> list[KernelRidgeFit]:
        """Fit all models that have the same basis in one pass over the rows."""
        basis, strength, fold_moments = tune_without_parity(parity)
        has_fold = [np.isin(range(fold_count), folds[mask]) for mask in masks]
        moments = np.tensordot(has_fold, fold_moments, 1)
        weights = np.array(
            [basis.solve_weights(gram[:-1, :-1], gram[-1, :-1], strength) for gram in moments]
        )
        rms = _compute_rms_errors(moments, weights)
        predictions, error_products = basis.compute_errors(X, y, masks & is_fit_row, weights, rms)

        def build_fit(index: int) -> KernelRidgeFit:
            basis_gram, products = moments[index, :-1, :-1], error_products[index]
            # Centre the log errors: their pattern generalises, but their in-sample mean does not.
            centred = products - basis_gram[-1] * products[-1] / basis_gram[-1, -1]
            error_weights = basis.solve_weights(basis_gram, centred, ERROR_STRENGTH)
            return KernelRidgeFit(
                ridge=basis.to_model(np.column_stack([weights[index], error_weights]), span),
                prediction=predictions[index],
                predict_log_errors=lambda rows: basis.predict(X[rows], error_weights),
            )

        return [build_fit(index) for index in range(len(masks))]

    def fit(masks: Masks) -> list[KernelRidgeFit]:
        parities = [None if mask.all() else round(np.mean(folds[~mask] % 2)) for mask in masks]
        fits = {}

        def fit_parity(parity: int | None) -> None:
            fits[parity] = fit_on_basis(parity, masks[[other == parity for other in parities]])

        run_parallel(fit_parity, list(dict.fromkeys(reversed(parities))), get_thread_count())
        return [fits[parity].pop(0) for parity in parities]

    def predict(fitted: KernelRidgeFit, rows: np.ndarray) -> Float[np.ndarray, "selected 2"]:
        return np.column_stack([fitted.prediction[rows], fitted.predict_log_errors(rows)])

    return cross_fit(folds, fold_count, fit, predict)


class _Basis:
    """The basis functions: a kernel for each centre, a slope for each direction and a constant."""

    def __init__(
        self,
        projection: Float[np.ndarray, "features directions"],
        centres: Float[np.ndarray, "centres features"],
    ) -> None:
        self.projection = projection
        self.centres = centres @ projection
        self.penalty = scipy.linalg.block_diag(
            self._compute_kernel(self.centres) + JITTER * np.eye(len(centres)),
            SLOPE_PENALTY * np.eye(projection.shape[1]),
            OFFSET_PENALTY,
        )

    def compute_features(
        self, X: Float[np.ndarray, "rows features"]
    ) -> Float[np.ndarray, "rows functions"]:
        z = X @ self.projection
        return np.column_stack([self._compute_kernel(z), z, np.ones(len(z))])

    def compute_moments(
        self, X: Float[np.ndarray, "rows features"], y: Float[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "columns columns"]:
        """Return the Gram matrix of the basis functions and `y`. It is additive over rows."""
        moments = WEIGHT_PENALTY * len(X) * np.eye(len(self.penalty) + 1)
        for chunk in _make_chunk_slices(len(X)):
            columns = np.column_stack([self.compute_features(X[chunk]), y[chunk]])
            moments += columns.T @ columns
        return moments

    def select_strength(
        self, moments: Float[np.ndarray, "columns columns"], row_count: int
    ) -> float:
        """Return the multiplier of the penalty that maximises the marginal likelihood."""
        spectrum, vectors = scipy.linalg.eigh(moments[:-1, :-1], self.penalty)
        damped = np.maximum(spectrum, 0) + STRENGTHS[:, None]
        explained = (np.square(moments[-1, :-1] @ vectors) / damped).sum(axis=1)
        unexplained = np.maximum(moments[-1, -1] - explained, WEIGHT_PENALTY)
        complexity = np.log(damped / STRENGTHS[:, None]).sum(axis=1)
        return float(STRENGTHS[np.argmin(row_count * np.log(unexplained) + complexity)])

    def solve_weights(self, gram: np.ndarray, products: np.ndarray, strength: float) -> np.ndarray:
        return np.linalg.solve(gram + strength * self.penalty, products)

    def predict(
        self, X: Float[np.ndarray, "rows features"], weights: Float[np.ndarray, " functions"]
    ) -> Float[np.ndarray, " rows"]:
        parts = [self.compute_features(X[chunk]) @ weights for chunk in _make_chunk_slices(len(X))]
        return np.concatenate(parts, dtype=np.float32)

    def compute_errors(
        self,
        X: Float[np.ndarray, "rows features"],
        y: Float[np.ndarray, " rows"],
        masks: Masks,
        weights: Float[np.ndarray, "models functions"],
        rms: Float[np.ndarray, " models"],
    ) -> tuple[Float[np.ndarray, "models rows"], Float[np.ndarray, "models functions"]]:
        """Return predictions, and the basis functions' products with the training log errors."""
        predictions, products = np.empty(masks.shape, np.float32), np.zeros_like(weights)
        for chunk in _make_chunk_slices(len(X)):
            functions = self.compute_features(X[chunk])
            predictions[:, chunk] = weights @ functions.T
            errors = np.abs(y[chunk] - predictions[:, chunk]) + ERROR_OFFSET * rms[:, None]
            products += (masks[:, chunk] * np.log(errors)) @ functions
        return predictions, products

    def to_model(
        self,
        weights: Float[np.ndarray, "functions outputs"],
        span: Float[np.ndarray, "features span"] | None,
    ) -> KernelRidge:
        kernel_weights, slopes = np.split(weights[:-1], [len(self.centres)])
        # Padding lets samples of similar size reuse compiled programs.
        padded_count = -(-len(self.centres) // SUBSAMPLE_CENTRE_COUNT) * SUBSAMPLE_CENTRE_COUNT
        return KernelRidge(
            projection=np.float32(self.projection if span is None else span @ self.projection),
            centres=np.ascontiguousarray(pad_rows(self.centres, padded_count).T, np.float32),
            weights=np.float32(pad_rows(kernel_weights, padded_count)),
            slopes=np.float32(slopes),
            offset=np.float32(weights[-1]),
        )

    def _compute_kernel(
        self, z: Float[np.ndarray, "rows directions"]
    ) -> Float[np.ndarray, "rows centres"]:
        return 1 / (1 + cdist(z, self.centres, "sqeuclidean"))


def _compute_rms_errors(
    moments: Float[np.ndarray, "fits columns columns"], weights: Float[np.ndarray, "fits functions"]
) -> Float[np.ndarray, " fits"]:
    """Return each fit's RMS error. The constant function's second moment is the row count."""
    residual_weights = np.column_stack([-weights, np.ones(len(weights))])
    squares = np.einsum("fi,fij,fj->f", residual_weights, moments, residual_weights)
    return np.sqrt(np.maximum(squares / moments[:, -2, -2], WEIGHT_PENALTY))


def _make_chunk_slices(row_count: int) -> list[slice]:
    return [slice(start, start + CHUNK_ROW_COUNT) for start in range(0, row_count, CHUNK_ROW_COUNT)]


def _compute_row_span(
    X: Float[np.ndarray, "rows features"],
) -> Float[np.ndarray, "features rows"] | None:
    """Return an orthonormal basis of the rows of `X`, or None unless features outnumber rows.

    Fitting the projection is cubic in the feature count, and depends only on the span of its rows.
    """
    return np.linalg.qr(X.T)[0] if X.shape[1] > len(X) else None
