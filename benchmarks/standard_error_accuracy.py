"""Compare estimated and true variances of a forest's predictions over independent training sets.

    python benchmarks/standard_error_accuracy.py [--sets 40]

The true variance of a row's prediction is its variance over the training sets. Needs forestci.
"""

import argparse
import collections
from collections.abc import Callable

import forestci
import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1
from sklearn.ensemble import BaggingRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import jaxcp

TRAINING_ROW_COUNT = 300
TEST_ROW_COUNT = 200


def make_friedman_data(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    return make_friedman1(row_count, 8, noise=1, random_state=seed)


def make_correlated_data(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample five features with one latent factor, and noise that increases with it."""
    generator = np.random.default_rng(seed)
    latent = generator.normal(size=row_count)
    X = latent[:, None] + 0.4 * generator.normal(size=(row_count, 5))
    return X, np.sin(2 * latent) + 0.4 * np.exp(latent / 2) * generator.normal(size=row_count)


def make_bootstrap_forest(tree_count: int, seed: int) -> RandomForestRegressor:
    return RandomForestRegressor(tree_count, max_features=1 / 3, random_state=seed)


def make_subsample_forest(tree_count: int, seed: int) -> BaggingRegressor:
    tree = DecisionTreeRegressor(max_features=1 / 3)
    return BaggingRegressor(tree, tree_count, max_samples=0.2, bootstrap=False, random_state=seed)


def estimate_variances(model, X_train: np.ndarray, X: np.ndarray) -> dict[str, np.ndarray]:
    forest = jaxcp.Forest.from_sklearn(model)
    methods = ["infinitesimal", "jackknife"] + ([] if model.bootstrap else ["u-statistic"])
    variances = {
        name: jaxcp.standard_error(forest, X, method=name, reference=X_train) ** 2
        for name in methods
    }
    variances["infinitesimal, no reference"] = jaxcp.standard_error(forest, X) ** 2
    if model.bootstrap and model.n_estimators == 100:
        for name, calibrate in (("forestci", False), ("forestci, calibrated", True)):
            variances[name] = forestci.random_forest_error(
                model, X_train.shape, X, calibrate=calibrate
            )
    return variances


def evaluate_estimators(
    make_data: Callable, make_ensemble: Callable, tree_count: int, set_count: int
) -> pd.DataFrame:
    X, _ = make_data(TEST_ROW_COUNT, set_count)
    predictions, estimates = [], collections.defaultdict(list)
    for seed in range(set_count):
        X_train, y_train = make_data(TRAINING_ROW_COUNT, seed)
        model = make_ensemble(tree_count, seed).fit(X_train, y_train)
        predictions.append(model.predict(X))
        for name, variances in estimate_variances(model, X_train, X).items():
            estimates[name].append(variances)
    true_variance = np.var(predictions, axis=0, ddof=1)
    scores = {
        name: {
            "estimated / true": np.mean(variances) / true_variance.mean(),
            "MSE / true^2": np.mean(np.square(variances - true_variance))
            / true_variance.mean() ** 2,
        }
        for name, variances in estimates.items()
    }
    return pd.DataFrame(scores).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=40, help="number of training sets")
    set_count = parser.parse_args().sets
    np.random.seed(0)  # forestci's calibration draws from the global generator
    for kind, make_ensemble, tree_count in (
        ("bootstrapped", make_bootstrap_forest, 100),
        ("bootstrapped", make_bootstrap_forest, 1000),
        ("subsampled", make_subsample_forest, 1000),
    ):
        for name, make_data in (
            ("friedman", make_friedman_data),
            ("correlated", make_correlated_data),
        ):
            print(f"\n{name}, {tree_count} {kind} trees", flush=True)
            scores = evaluate_estimators(make_data, make_ensemble, tree_count, set_count)
            print(scores.round(2), flush=True)
