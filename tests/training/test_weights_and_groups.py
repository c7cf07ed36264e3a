"""All rows are used in calibration regardless of weight; a group or duplicate counts once."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.ensemble import (
    BaggingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor
from tests.support.regression import (
    calibrate_forest,
    capture_sample,
    is_covered,
    make_forest,
    make_regression_data,
)

X, y = make_regression_data(300)
X_new, y_new = make_regression_data(1000, seed=1)
SKEWED_WEIGHTS = np.r_[np.full(10, 99.0), np.zeros(10), np.ones(280)]
requires_weighted_bootstrap = pytest.mark.skipif(
    sklearn.__version__.startswith("1.8"), reason="scikit-learn 1.8 bootstraps uniformly"
)


@pytest.mark.slow_except("absolute-estimator0", "quantile-estimator1")
@pytest.mark.parametrize(
    "estimator", [make_forest(), BaggingRegressor(n_estimators=30, max_features=0.8)]
)
@pytest.mark.parametrize("method", ["absolute", "quantile"])
def test_high_and_zero_weight_rows_are_all_calibrated(estimator, method):
    model = ConformalRegressor(estimator, method=method, random_state=0).fit(
        X, y, sample_weight=SKEWED_WEIGHTS
    )
    assert model.predictor_.calibrator.get_sample_sizes().counts == [300]
    bootstrap_counts = model.forest_.get_bootstrap_counts()
    assert not bootstrap_counts[:, 10:20].any()
    root_sizes = [tree.tree_.n_node_samples[0] for tree in model.estimator_.estimators_]
    np.testing.assert_array_equal(root_sizes, (bootstrap_counts > 0).sum(axis=1))
    np.testing.assert_allclose(model.predict(X_new), model.estimator_.predict(X_new), atol=1e-5)


@pytest.mark.slow
def test_prediction_matches_weighted_mean_with_skewed_weights():
    rows, targets = np.zeros((300, 1)), np.r_[np.ones(10), np.linspace(0, 1e-3, 290)]
    model = ConformalRegressor(make_forest(100), random_state=0).fit(
        rows, targets, sample_weight=SKEWED_WEIGHTS
    )
    assert model.predict(rows[:1]) == pytest.approx(990 / 1270, abs=0.04)


@requires_weighted_bootstrap
def test_frozen_forest_with_high_weight_rows_never_out_of_bag_is_rejected():
    with pytest.raises(ValueError, match=r"10 of 300 rows.*their weights.*unfitted"):
        calibrate_forest(make_forest().fit(X, y, sample_weight=SKEWED_WEIGHTS), X, y)
    labels = np.arange(300) < 10
    frozen = FrozenEstimator(RandomForestClassifier(30, class_weight="balanced").fit(X, labels))
    with pytest.raises(ValueError, match="their weights"):
        ConformalClassifier(frozen).fit(X, labels)


@pytest.mark.slow_except("None-balanced", "groups1-balanced_subsample")
@pytest.mark.parametrize(
    "class_weight", ["balanced", "balanced_subsample", {"rare": 30, "usual": 1}]
)
@pytest.mark.parametrize("groups", [None, np.arange(300) // 2])
def test_class_weights_balance_tree_roots(class_weight, groups):
    labels = np.where(np.arange(300) % 30 == 0, "rare", "usual")
    forest = RandomForestClassifier(50, class_weight=class_weight, max_depth=2)
    model = ConformalClassifier(forest, random_state=0).fit(X, labels, groups=groups)
    assert not np.isnan(model.oob_predictions_).any()
    root_class_fraction = np.mean(
        [tree.tree_.value[0, 0, 0] for tree in model.estimator_.estimators_]
    )
    assert root_class_fraction == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [make_forest(100), BaggingRegressor(n_estimators=100)])
@pytest.mark.parametrize("calibration", ["oob", "split"])
def test_standard_errors_count_groups(estimator, calibration):
    """Ten near-duplicates of each row must not reduce the standard error."""
    groups = np.repeat(np.arange(80), 10)
    rows = X[groups] + np.random.default_rng(0).normal(0, 1e-4, (800, 4))
    model = ConformalRegressor(
        estimator, method="absolute", calibration=calibration, random_state=0
    )
    baseline_error = clone(model).fit(X[:80], y[:80]).predict_standard_error(X_new).mean()
    errors = model.fit(rows, y[groups], groups=groups).predict_standard_error(X_new)
    assert 0.7 < errors.mean() / baseline_error < 1.6  # counting rows gives about 0.2
    assert model.estimator_.bootstrap
    direct = jaxcp.standard_error(model.estimator_, X_new, reference=model.reference_rows_)
    np.testing.assert_allclose(direct, errors, rtol=1e-5)


def test_refit_discards_group_bootstrap_counts():
    forest = (
        ConformalRegressor(make_forest(), method="absolute")
        .fit(X, y, groups=np.arange(300) // 3)
        .estimator_
    )
    assert jaxcp.Forest.from_sklearn(forest.fit(X[:50], y[:50])).get_bootstrap_counts().shape == (
        30,
        50,
    )


def test_duplicate_rows_form_one_group_unless_groups_are_passed():
    row_indices = np.repeat(np.arange(150), 3)
    model = ConformalRegressor(make_forest(), method="absolute", random_state=0)
    with pytest.warns(UserWarning, match="300 of 450 rows are exact copies"):
        model.fit(X[row_indices], y[row_indices])
    assert 0.85 < is_covered(model.predict_interval(X_new), y_new).mean() < 0.96
    with pytest.raises(ValueError, match="trained on"):
        model.recalibrate(X[:40], y[:40])
    model.fit(X[row_indices], y[row_indices], groups=np.arange(450))
    assert is_covered(model.predict_interval(X_new), y_new).mean() < 0.6


def test_oversampled_class_is_detected_with_discrete_features():
    rows, labels = X.round(1), np.arange(300) < 25
    row_indices = np.repeat(np.arange(300), 1 + 9 * labels)
    with pytest.warns(UserWarning, match="exact copies"):
        model = ConformalClassifier(RandomForestClassifier(30), class_conditional=True).fit(
            rows[row_indices], labels[row_indices]
        )
    assert model.predictor_.calibrator.get_sample_sizes().counts[1] == pytest.approx(25)
    frozen = FrozenEstimator(RandomForestClassifier(30).fit(rows[row_indices], labels[row_indices]))
    with (
        pytest.warns(UserWarning, match="exact copies"),
        pytest.raises(ValueError, match="duplicates"),
    ):
        ConformalClassifier(frozen).fit(rows[row_indices], labels[row_indices])


@pytest.mark.filterwarnings("error")
def test_chance_duplicates_are_not_grouped():
    grid = (X * 3).round()
    model = ConformalRegressor(make_forest(), method="absolute").fit(grid, grid.sum(axis=1))
    assert model.predictor_.calibrator.get_sample_sizes()[:2] == ([300], "rows")


def test_label_unique_to_one_group_is_encoded_as_unseen():
    frame = pd.DataFrame({"site": [f"{n // 3:03}" for n in range(300)], "side": ["a", "b"] * 150})
    sample, _ = capture_sample(make_forest(), frame, y, groups=np.arange(300) // 3)
    assert np.isnan(sample.rows.features).all(axis=0).tolist() == [True, False]
    assert not np.isnan(capture_sample(make_forest(), frame, y)[0].rows.features).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "calibration", "weights"),
    [
        (RandomForestRegressor(30, monotonic_cst=[0, 0, 0, 1]), "oob", None),
        (RandomForestRegressor(30, criterion="poisson"), "oob", None),
        (make_forest(), "oob", 1 + (y > 2)),
        (HistGradientBoostingRegressor(max_iter=10, monotonic_cst=[0, 0, 0, 1]), "split", None),
        (HistGradientBoostingRegressor(max_iter=10, loss="quantile", quantile=0.8), "split", None),
        (LinearRegression(positive=True), "split", None),
    ],
)
def test_default_method_preserves_predictions_of_constrained_model(estimator, calibration, weights):
    model = ConformalRegressor(estimator, calibration=calibration, random_state=0)
    model.fit(X, np.exp(y / 2), sample_weight=weights)
    expected = model.estimator_.predict(X_new).clip(0)  # No target is negative.
    np.testing.assert_allclose(model.predict(X_new), expected, atol=1e-4)
    assert np.ptp(np.diff(model.predict_interval(X_new))) > 0.01
