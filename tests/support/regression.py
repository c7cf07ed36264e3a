"""Synthetic regression data, small calibrated models, and coverage assertions."""

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.methods import Absolute, Method


def make_regression_data(row_count, feature_count=4, seed=0):
    """Return (X, y) with a linear signal, and noise that grows with the first feature."""
    generator = np.random.default_rng(seed)
    X = generator.random((row_count, feature_count))
    return X, 4 * X[:, -1] + (0.2 + X[:, 0]) * generator.normal(size=row_count)


def make_forest(tree_count=30, **parameters):
    defaults = {"max_features": 0.5, "random_state": 0}
    return RandomForestRegressor(tree_count, **defaults | parameters)


def calibrate_forest(forest, X, y, method="absolute", **parameters):
    """Calibrate a fitted forest out of bag."""
    model = jaxcp.ConformalRegressor(FrozenEstimator(forest), method=method, random_state=0)
    return model.set_params(**parameters).fit(X, y)


def calibrate_on_residuals(residuals, categories=None, groups=None, **parameters):
    """Calibrate a model that predicts zero, so that its scores are `abs(residuals)`."""
    zero = DummyRegressor(strategy="constant", constant=0).fit(np.zeros((1, 1)), [0])
    model = jaxcp.ConformalRegressor(
        FrozenEstimator(zero), method="absolute", calibration="split", **parameters
    )
    return model.fit(np.zeros((len(residuals), 1)), residuals, groups=groups, categories=categories)


def is_covered(intervals, y):
    return (intervals[..., 0] <= y) & (y <= intervals[..., 1])


def assert_coverage(error_rates, confidence, over=0.02):
    """Assert that mean coverage is `confidence` to `confidence + over`, ± 3 standard errors."""
    margin = 3 * np.std(error_rates, ddof=1) / np.sqrt(len(error_rates))
    excess = np.mean(error_rates) - (1 - confidence)
    assert -over - min(margin, 0.03) <= excess <= margin, f"{excess=:+.3f}, {margin=:.3f}"


class SampleSpy(Method):
    """Records the sample that `fit` receives."""

    def fit(self, sample):
        self.sample = sample
        return Absolute().fit(sample)


def capture_sample(estimator, X, y, **arguments):
    """Return the out-of-bag sample that a method receives, and the scale of its targets."""
    spy = SampleSpy()
    model = jaxcp.ConformalRegressor(estimator, method=spy, random_state=0).fit(X, y, **arguments)
    return spy.sample, model.predictor_.target_scale.unit


def predict_per_tree(forest, X):
    return np.stack([tree.predict(X) for tree in forest.estimators_], axis=1)


def count_in_bag(forest, row_count):
    counts = [np.bincount(indices, minlength=row_count) for indices in forest.estimators_samples_]
    return np.stack(counts, axis=1)
