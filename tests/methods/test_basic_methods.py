"""The methods against NumPy reference implementations, and on degenerate data."""

import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

import jaxcp
from jaxcp import ConformalRegressor
from jaxcp.methods import KNN, METHODS
from jaxcp.methods.linear import RIDGE_PENALTY, train_networks
from tests.support.regression import (
    calibrate_forest,
    count_in_bag,
    is_covered,
    make_forest,
    make_regression_data,
    predict_per_tree,
)

X, y = make_regression_data(300)
X_new, y_new = make_regression_data(1000, seed=1)
FOREST = make_forest(oob_score=True).fit(X, y)


def compute_reference_intervals(errors, scales, centers, new_scales, confidence=0.9):
    rank = math.ceil(round((len(errors) + 1) * confidence, 9))
    margin = np.sort(np.abs(errors) / scales)[rank - 1] * new_scales
    return np.c_[centers - margin, centers + margin]


def test_absolute_and_spread_match_reference():
    model, errors = calibrate_forest(FOREST, X, y), y - FOREST.oob_prediction_
    np.testing.assert_allclose(model.oob_predictions_, FOREST.oob_prediction_, atol=1e-5)
    expected = compute_reference_intervals(errors, 1, FOREST.predict(X_new), 1)
    np.testing.assert_allclose(model.predict_interval(X_new), expected, atol=1e-4)

    beta = 0.01 * np.ptp(y)
    spread = np.ma.array(predict_per_tree(FOREST, X), mask=count_in_bag(FOREST, 300)).std(axis=1)
    new_spread = predict_per_tree(FOREST, X_new).std(axis=1)
    expected = compute_reference_intervals(
        errors, spread.data + beta, FOREST.predict(X_new), new_spread + beta
    )
    actual = calibrate_forest(FOREST, X, y, "spread").predict_interval(X_new)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_knn_scale_is_distance_weighted_error_of_standardized_neighbors():
    X_scaled = X * [1e6, 1, 0, 3e4] + [0, 0, 5, 1.7e9]
    X_scaled = np.float32(np.concatenate([X_scaled[:290], X_scaled[:1].repeat(10, axis=0)])).astype(
        float
    )
    model = calibrate_forest(make_forest().fit(X_scaled, y), X_scaled, y, KNN(5, beta=0.02))
    deviations = np.where(X_scaled.std(axis=0) > 0, X_scaled.std(axis=0), np.inf)
    queries = np.float32(
        np.concatenate([X_scaled[:1], 0.7 * X_scaled[1:100] + 0.3 * X_scaled[2:101]])
    )
    distances = cdist(queries / deviations, X_scaled / deviations)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, :5]
    weights = 1 / (np.take_along_axis(distances, nearest, axis=1) + 1e-6)
    errors = np.asarray(model.predictor_.rule.errors) * model.predictor_.target_scale.unit
    scales = np.average(errors[nearest], axis=1, weights=weights) + 0.02 * np.ptp(y)
    ratios = np.diff(model.predict_interval(queries))[:, 0] / scales
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


def test_linear_network_converges_to_ridge_solution():
    inputs = np.float32((X - X.mean(axis=0)) / X.std(axis=0))
    weights, biases = train_networks(inputs, np.float32(y), np.ones((300, 1), bool))
    ridge = Ridge(alpha=RIDGE_PENALTY * 4).fit(inputs, y)
    np.testing.assert_allclose(
        np.r_[weights[:, 0], biases], [*ridge.coef_, ridge.intercept_], atol=2e-3
    )


@pytest.mark.parametrize("method", ["linear", "knn", "spread", "quantile"])
def test_noisier_rows_get_wider_intervals(method):
    widths = np.diff(calibrate_forest(FOREST, X, y, method).predict_interval(X_new))[:, 0]
    assert widths[X_new[:, 0] > 0.7].mean() > 1.2 * widths[X_new[:, 0] < 0.3].mean()


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_method_handles_ties_constants_extreme_scales_and_missing_values(method):
    def fit_and_predict(X, y, rows):
        model = ConformalRegressor(make_forest(), method=method, random_state=0).fit(X, y)
        return model.predict_interval(rows)

    constant = fit_and_predict(X, np.full(300, 2.3), X_new)
    assert np.isfinite(constant).all()
    assert is_covered(constant, 2.3).all()
    grid, new_grid = (X * 1.9).round(), (X_new * 1.9).round()
    tied, new_tied = (
        np.where(features[:, 0] > 0, 2.3, 0.1 + features[:, 1] / 3) for features in (grid, new_grid)
    )
    assert is_covered(fit_and_predict(grid, tied, new_grid), new_tied).mean() >= 0.9
    for shift, scale in ((1e9, 1), (0, 1e-9)):
        intervals = fit_and_predict(X, shift + scale * y, X_new)
        assert 0.86 < is_covered(intervals, shift + scale * y_new).mean() < 0.97
    X_missing, X_new_missing = (np.where(rows % 0.1 < 0.01, np.nan, rows) for rows in (X, X_new))
    assert np.isfinite(
        fit_and_predict(X_missing, y, np.r_[X_new_missing, X_new_missing * 1e30])
    ).all()


def test_custom_method_matches_reference():
    class FirstFeatureRule(jaxcp.methods.Rule):
        def __call__(self, rows):
            return jaxcp.methods.Band.around(rows.prediction, 0.2 + rows.features[:, 0])

    class FirstFeatureMethod(jaxcp.methods.Method):
        def fit(self, sample):
            return FirstFeatureRule(), FirstFeatureRule()(sample.rows)

    errors = y - FOREST.oob_prediction_
    expected = compute_reference_intervals(
        errors, 0.2 + X[:, 0], FOREST.predict(X_new), 0.2 + X_new[:, 0]
    )
    actual = calibrate_forest(FOREST, X, y, FirstFeatureMethod()).predict_interval(X_new)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
