"""The paper's four models. Each is fitted once per fold and shared between setups."""

from typing import NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestRegressor

import jaxcp
from benchmarks.paper.network import train_network
from benchmarks.paper.protocol import Fold, cache_per_fold
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.methods.knn import DISTANCE_OFFSET

BASELINE_NEIGHBOR_COUNT = 25


class Model(NamedTuple):
    """Predictions of a fold's training rows followed by its test rows."""

    prediction: np.ndarray
    errors: np.ndarray
    """The absolute errors on the training rows."""
    fit_rows: slice
    """The training rows that a model of the error is fitted on."""
    calibration_rows: slice
    """The training rows used for calibration."""

    @classmethod
    def from_prediction(
        cls, fold: Fold, prediction: np.ndarray, out_of_bag: bool = False
    ) -> "Model":
        rows = [slice(None)] * 2 if out_of_bag else [fold.proper_rows, fold.calibration_rows]
        return cls(prediction, np.abs(fold.y - prediction[: len(fold.y)]), *rows)


def get_forest_parameters(fold: Fold) -> dict:
    return {
        "n_estimators": fold.protocol.trees,
        "max_features": 1 / 3,
        "min_samples_leaf": fold.protocol.leaf_size,
        "random_state": fold.seed,
    }


@cache_per_fold
def fit_full_forest(fold: Fold) -> RandomForestRegressor:
    """Fit a scikit-learn forest on all training rows."""
    return RandomForestRegressor(**get_forest_parameters(fold)).fit(fold.X, fold.y)


@cache_per_fold
def fit_proper_forest(fold: Fold) -> RandomForestRegressor:
    """Fit a scikit-learn forest on the proper training rows."""
    model = RandomForestRegressor(**get_forest_parameters(fold))
    return model.fit(fold.X[fold.proper_rows], fold.y[fold.proper_rows])


@cache_per_fold
def fit_out_of_bag_forest(fold: Fold) -> Model:
    forest = jaxcp.Forest.from_sklearn(fit_full_forest(fold))
    prediction = np.append(forest.predict_out_of_bag(fold.X), forest.predict(fold.X_test))
    if np.isnan(prediction).any():
        raise ValueError("Some rows are in every bootstrap sample. Increase --trees.")
    return Model.from_prediction(fold, prediction, out_of_bag=True)


@cache_per_fold
def fit_split_forest(fold: Fold) -> Model:
    forest = jaxcp.Forest.from_sklearn(fit_proper_forest(fold))
    return Model.from_prediction(fold, forest.predict(np.vstack([fold.X, fold.X_test])))


@cache_per_fold
def fit_network(fold: Fold) -> Model:
    inputs = standardize_features(fold, fold.proper_rows)
    predict = train_network(
        inputs[: len(fold.y)][fold.proper_rows], fold.y[fold.proper_rows], fold.seed
    )
    return Model.from_prediction(fold, predict(inputs))


@cache_per_fold
def fit_knn(fold: Fold) -> Model:
    distances, indices = find_baseline_neighbors(fold)
    return Model.from_prediction(fold, compute_weighted_means(fold.y[indices], distances)[:, -1])


@cache_per_fold
def find_baseline_neighbors(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    return find_neighbors(fold, fold.proper_rows, BASELINE_NEIGHBOR_COUNT)


def standardize_features(fold: Fold, fit_rows: slice) -> np.ndarray:
    """Return the training and test rows, standardised with the statistics of `fit_rows`."""
    standardize = Standardizer.from_features(fold.X[fit_rows])
    return standardize(np.vstack([fold.X, fold.X_test])).astype(np.float32)


def find_neighbors(fold: Fold, reference_rows: slice, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return distances and indices of each row's `k` nearest training rows, excluding itself."""
    inputs, candidates = (
        standardize_features(fold, reference_rows),
        np.arange(len(fold.y))[reference_rows],
    )
    k = min(k, len(candidates) - 1)
    distances, positions = jaxcp.nearest_neighbors(inputs[candidates], inputs, k + 1)
    indices = candidates[positions]
    # Among identical rows, the row itself may be at any position, or absent.
    non_self = np.argsort(indices == np.arange(len(indices))[:, None], axis=1, kind="stable")[:, :k]
    distances = np.take_along_axis(distances, non_self, 1).astype(float)
    return distances, np.take_along_axis(indices, non_self, 1)


def compute_weighted_means(values: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the distance-weighted mean of each row's first k values, for every k."""
    weights = 1 / (distances + DISTANCE_OFFSET)
    return np.cumsum(weights * values, axis=1) / np.cumsum(weights, axis=1)
