"""Simulated data sets and baseline quantile models for the CRPS comparison."""

import numpy as np

from benchmarks.paper.models import get_forest_parameters
from benchmarks.paper.protocol import Dataset, Fold

QUANTILE_LEVELS = np.arange(1, 20) / 20
SIMULATED_ROW_COUNT = 6000


def make_simulated_datasets() -> list[Dataset]:
    generator = np.random.default_rng(1)
    X = generator.random((SIMULATED_ROW_COUNT, 6))
    a, b, c = X[:, :3].T
    noise, uniform = generator.normal(size=len(X)), generator.random(len(X))
    targets = {
        "skewed": np.exp(np.sin(3 * a) + b + (0.5 + 0.5 * c) * noise),
        "mostly zero": (uniform < 0.02 + 0.3 * a * b) * np.exp(5 + 2 * c + noise),
        "two modes": 2 * a + np.where(uniform < 0.2 + 0.6 * b, 1, -1) * (1 + c) + 0.25 * noise,
    }
    return [Dataset(name, X, y) for name, y in targets.items()]


def run_quantile_forest(fold: Fold) -> np.ndarray:
    from quantile_forest import RandomForestQuantileRegressor

    parameters = get_forest_parameters(fold) | {"min_samples_leaf": 5, "max_samples_leaf": None}
    model = RandomForestQuantileRegressor(**parameters).fit(fold.X, fold.y)
    return model.predict(fold.X_test, QUANTILE_LEVELS.tolist(), weighted_leaves=True)


def run_catboost(fold: Fold) -> np.ndarray:
    from catboost import CatBoostRegressor

    loss = "MultiQuantile:alpha=" + ",".join(map(str, QUANTILE_LEVELS))
    options = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    model = CatBoostRegressor(loss_function=loss, random_seed=fold.seed, **options)
    return np.sort(model.fit(fold.X, fold.y).predict(fold.X_test), axis=1)


BASELINES = {"quantile-forest": run_quantile_forest, "CatBoost": run_catboost}
