"""Setups from other libraries, on the same rows and, where supported, the same fitted forest."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

from benchmarks.paper import models
from benchmarks.paper.protocol import (
    DEFAULT_LEVEL,
    LEVELS,
    Fold,
    Setup,
    SetupOutput,
    cache_per_fold,
)

MAX_BIN_COUNT = 10
MIN_ROWS_PER_BIN = 100  # The minimum that gives finite intervals at 99%


def run_crepes_plain(fold: Fold) -> SetupOutput:
    return _calibrate_crepes(fold)


def run_crepes_normalised(difficulty: str, fold: Fold) -> SetupOutput:
    return _calibrate_crepes(fold, sigmas=_estimate_crepes_sigmas(fold, difficulty))


def run_crepes_mondrian(fold: Fold) -> SetupOutput:
    from crepes.extras import binning

    training, test = _estimate_crepes_sigmas(fold, "variance")
    bin_count = int(np.clip(len(training) // MIN_ROWS_PER_BIN, 1, MAX_BIN_COUNT))
    bins, edges = binning(training, bins=bin_count, seed=fold.seed)
    return _calibrate_crepes(fold, bins=(bins, binning(test, bins=edges, seed=fold.seed)))


def run_mapie_split(fold: Fold) -> SetupOutput:
    from mapie.regression import SplitConformalRegressor

    model = SplitConformalRegressor(models.fit_proper_forest(fold), DEFAULT_LEVEL)
    return _predict_mapie(
        fold, model.conformalize(fold.X[fold.calibration_rows], fold.y[fold.calibration_rows])
    )


def run_mapie_jackknife(fold: Fold) -> SetupOutput:
    """Jackknife+-after-bootstrap over single trees, which is a forest of the same size."""
    from mapie.regression import JackknifeAfterBootstrapRegressor

    parameters = models.get_forest_parameters(fold)
    tree_count = parameters.pop("n_estimators")
    # Clones of a seeded tree would all sample the same features, so use NumPy's global seed.
    tree = DecisionTreeRegressor(**parameters | {"random_state": None})
    model = JackknifeAfterBootstrapRegressor(
        tree, DEFAULT_LEVEL, resampling=tree_count, random_state=fold.seed
    )
    np.random.seed(fold.seed)
    return _predict_mapie(fold, model.fit_conformalize(fold.X, fold.y))


def run_mapie_quantile(fold: Fold) -> SetupOutput:
    """Conformalised quantile regression on scikit-learn's default gradient boosting."""
    from mapie.regression import ConformalizedQuantileRegressor

    booster = HistGradientBoostingRegressor(loss="quantile", random_state=fold.seed)
    model = ConformalizedQuantileRegressor(booster, DEFAULT_LEVEL)
    model.fit(fold.X[fold.proper_rows], fold.y[fold.proper_rows])
    model.conformalize(fold.X[fold.calibration_rows], fold.y[fold.calibration_rows])
    return _predict_mapie(fold, model, symmetric_correction=True)


def run_quantile_forest(fold: Fold) -> SetupOutput:
    """Meinshausen's estimator, which is not calibrated."""
    from quantile_forest import RandomForestQuantileRegressor

    parameters = models.get_forest_parameters(fold) | {
        "min_samples_leaf": 5,
        "max_samples_leaf": None,
    }
    model = RandomForestQuantileRegressor(**parameters).fit(fold.X, fold.y)
    quantile_levels = [(1 + side * level) / 2 for level in LEVELS for side in (-1, 1)]
    quantiles = model.predict(fold.X_test, [0.5, *quantile_levels], weighted_leaves=True)
    return SetupOutput(quantiles[:, 0], quantiles[:, 1:].reshape(-1, len(LEVELS), 2).swapaxes(0, 1))


PEERS: dict[str, Setup] = {
    "crepes plain": run_crepes_plain,
    "crepes knn": partial(run_crepes_normalised, "knn"),
    "crepes variance": partial(run_crepes_normalised, "variance"),
    "crepes mondrian": run_crepes_mondrian,
    "MAPIE split": run_mapie_split,
    "MAPIE jackknife+": run_mapie_jackknife,
    "MAPIE quantile": run_mapie_quantile,
    "quantile-forest": run_quantile_forest,
}


def _calibrate_crepes(
    fold: Fold, sigmas: tuple = (None, None), bins: tuple = (None, None)
) -> SetupOutput:
    """Calibrate out of bag. `sigmas` and `bins` are pairs for the training and the test rows."""
    from crepes import ConformalRegressor

    prediction = models.fit_out_of_bag_forest(fold).prediction[len(fold.y) :]
    model = ConformalRegressor().fit(_compute_residuals(fold), sigmas[0], bins[0])
    bounds = [model.predict_int(prediction, sigmas[1], bins[1], level) for level in LEVELS]
    return SetupOutput(prediction, np.stack(bounds))


@cache_per_fold
def _estimate_crepes_sigmas(fold: Fold, difficulty: str) -> tuple[np.ndarray, np.ndarray]:
    from crepes.extras import DifficultyEstimator

    options = {
        "knn": {"residuals": _compute_residuals(fold)},
        "variance": {"learner": models.fit_full_forest(fold)},
    }
    estimator = DifficultyEstimator().fit(fold.X, scaler=True, oob=True, **options[difficulty])
    return estimator.apply(), estimator.apply(fold.X_test)


def _compute_residuals(fold: Fold) -> np.ndarray:
    return fold.y - models.fit_out_of_bag_forest(fold).prediction[: len(fold.y)]


def _predict_mapie(fold: Fold, model: Any, **options: Any) -> SetupOutput:
    prediction, bounds = model.predict_interval(fold.X_test, **options)
    # Separately fitted quantiles can cross.
    return SetupOutput(prediction, np.sort(np.moveaxis(bounds, -1, 0)), (DEFAULT_LEVEL,))
