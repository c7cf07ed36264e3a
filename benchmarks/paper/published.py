"""The paper's nine setups as published, including leakage. Each is a model and a sigma."""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.linear_model import LinearRegression

from benchmarks.paper import models
from benchmarks.paper.models import Model
from benchmarks.paper.protocol import (
    DEFAULT_LEVEL,
    LEVELS,
    Fold,
    Setup,
    SetupOutput,
    cache_per_fold,
)
from jaxcp.conformal.ranks import compute_conformal_rank, parse_levels
from jaxcp.methods import Band
from jaxcp.methods.knn import MAX_TUNED_K

EPSILON = 1e-6  # Relative to the target range. Replaces an error or a sigma of zero.
MAX_EXPONENT = 80  # keeps the scores of outlying rows inside float32

ModelFactory = Callable[[Fold], Model]


def run_unnormalised(fit: ModelFactory, fold: Fold) -> SetupOutput:
    model = fit(fold)
    return calibrate(model, np.ones_like(model.prediction))


def run_linear_sigma(fit: ModelFactory, fold: Fold, beta: float | None = None) -> SetupOutput:
    """Use sigma = exp(mu) + beta, where a linear network mu predicts the log of the error."""
    return calibrate(fit(fold), _exp_clipped(_predict_log_error(fold, fit)) + _get_beta(fold, beta))


def run_neighbor_sigma(fold: Fold, beta: float | None = None) -> SetupOutput:
    """Use sigma = beta + the neighbours' out-of-bag error, with k tuned for mean width."""
    model, row_count = models.fit_out_of_bag_forest(fold), len(fold.y)

    def compute_mean_width(sigma: np.ndarray) -> float:
        return _compute_thresholds(model, sigma, DEFAULT_LEVEL).item() * sigma[:row_count].mean()

    return calibrate(
        model, min(_compute_neighbor_errors(fold) + _get_beta(fold, beta), key=compute_mean_width)
    )


def run_distance_sigma(
    fold: Fold, gamma: float | None = None, rho: float | None = None
) -> SetupOutput:
    """Use sigma = exp(gamma lambda) + exp(rho xi), of Papadopoulos, Vovk and Gammerman (2011)."""
    distances, indices = models.find_baseline_neighbors(fold)
    distance = _divide_by_median(fold, distances.sum(axis=1))
    target_std = _divide_by_median(fold, fold.y[indices].std(axis=1))
    gamma = fold.protocol.gamma if gamma is None else gamma
    rho = fold.protocol.rho if rho is None else rho
    return calibrate(
        models.fit_knn(fold), _exp_clipped(gamma * distance) + _exp_clipped(rho * target_std)
    )


PUBLISHED: dict[str, Setup] = {
    "RFi": partial(run_unnormalised, models.fit_split_forest),
    "RFo": partial(run_unnormalised, models.fit_out_of_bag_forest),
    "RFia": partial(run_linear_sigma, models.fit_split_forest),
    "RFoa": partial(run_linear_sigma, models.fit_out_of_bag_forest),
    "RFok": run_neighbor_sigma,
    "ANN": partial(run_unnormalised, models.fit_network),
    "ANNa": partial(run_linear_sigma, models.fit_network),
    "kNN": partial(run_unnormalised, models.fit_knn),
    "kNNc": run_distance_sigma,
}
PLAIN = ["RFi", "RFo", "ANN", "kNN"]
NORMALISED = ["RFia", "RFoa", "RFok", "ANNa", "kNNc"]

BETAS = (0, 0.01, 0.05, 0.1, 0.5, 1)
GAMMAS_AND_RHOS = ((0.1, 0.1), (0.5, 0.5), (1, 1), (2, 2), (0, 1), (1, 0))
SWEEP: dict[str, Setup] = (
    {
        f"{name} beta={beta}": partial(PUBLISHED[name], beta=beta)  # type: ignore[call-arg]
        for name in NORMALISED[:-1]
        for beta in BETAS
    }
    | {
        f"kNNc gamma={gamma} rho={rho}": partial(run_distance_sigma, gamma=gamma, rho=rho)
        for gamma, rho in GAMMAS_AND_RHOS
    }
)


def calibrate(model: Model, sigma: np.ndarray) -> SetupOutput:
    """Return prediction ± q sigma for the test rows, where q is the conformal quantile."""
    test = slice(len(model.errors), None)
    band = Band.around(model.prediction[test], sigma[test])
    return SetupOutput(
        band.prediction, np.stack(band.widen(_compute_thresholds(model, sigma, LEVELS)), axis=-1)
    )


def _compute_thresholds(
    model: Model, sigma: np.ndarray, levels: float | tuple[float, ...]
) -> np.ndarray:
    scores = np.sort(np.float32(model.errors / sigma[: len(model.errors)])[model.calibration_rows])
    ranks = [[compute_conformal_rank(len(scores), level)] for level in parse_levels(levels)]
    return np.append(scores, np.float32(np.inf))[np.array(ranks) - 1]


@cache_per_fold
def _predict_log_error(fold: Fold, fit: ModelFactory) -> np.ndarray:
    """Predict the log error by least squares, which a linear network converges to."""
    model = fit(fold)
    inputs = models.standardize_features(fold, model.fit_rows).astype(float)
    log_errors = np.log(np.maximum(model.errors, EPSILON * np.ptp(fold.y)))
    network = LinearRegression().fit(
        inputs[: len(log_errors)][model.fit_rows], log_errors[model.fit_rows]
    )
    return network.predict(inputs)


@cache_per_fold
def _compute_neighbor_errors(fold: Fold) -> np.ndarray:
    """Return the neighbours' mean errors, of shape (values of k, rows)."""
    distances, indices = models.find_neighbors(fold, slice(None), MAX_TUNED_K)
    return models.compute_weighted_means(
        models.fit_out_of_bag_forest(fold).errors[indices], distances
    ).T.copy()


def _get_beta(fold: Fold, beta: float | None) -> float:
    return (fold.protocol.beta if beta is None else beta) or EPSILON * np.ptp(fold.y)


def _divide_by_median(fold: Fold, values: np.ndarray) -> np.ndarray:
    """Divide by the median, or by the mean if duplicate rows make the median nearly zero."""
    training = values[: len(fold.y)][fold.proper_rows]
    median, mean = np.median(training), training.mean()
    return values / (median if median > EPSILON * mean else mean or 1)


def _exp_clipped(exponent: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(exponent, MAX_EXPONENT))
