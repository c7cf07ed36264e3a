"""`ConformalRegressor`: option combinations, input validation and estimator state."""

import copy
import itertools
import subprocess
import sys

import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxcp import Bins, ConformalRegressor
from jaxcp.methods import KNN, METHODS
from tests.support.regression import (
    calibrate_forest,
    count_in_bag,
    is_covered,
    make_forest,
    make_regression_data,
)

X, y = make_regression_data(300)
X_new, y_new = make_regression_data(1000, seed=1)
FOREST = make_forest(oob_score=True).fit(X, y)


@pytest.fixture(scope="module")
def fitted_model():
    return ConformalRegressor(make_forest(), method="absolute").fit(X, y)


OPTIONS = {
    "plain": ({}, {}),
    "split": ({"calibration": "split"}, {}),
    "frozen split": ({"calibration": "split", "estimator": FrozenEstimator(FOREST)}, {}),
    "other model": ({"calibration": "split", "estimator": Ridge()}, {}),
    "no bootstrap": ({"calibration": "split", "estimator": ExtraTreesRegressor(20)}, {}),
    "difficulty bins": ({"bins": Bins(2, "difficulty")}, {}),
    "everything": (
        {
            "bins": 2,
            "limits": (-20, 20),
            "estimator": make_pipeline(StandardScaler(), make_forest()),
        },
        {
            "sample_weight": np.arange(800) % 3,
            "groups": np.arange(800) // 2,
            "categories": np.arange(800) % 2,
        },
    ),
}
EXPECTED_ERRORS = {
    ("absolute", "difficulty bins"): "equally difficult",
    ("jackknife+", "difficulty bins"): "equally difficult",
    ("quantile", "frozen split"): "needs the training rows",
    **{("jackknife+", option): "'oob'" for option in ("split", "frozen split", "no bootstrap")},
    **{(method, "other model"): "Pass a forest" for method in ("spread", "quantile")},
    ("jackknife+", "other model"): "'oob' or 'cross'",
}


@pytest.mark.slow_except("knn-plain")
@pytest.mark.parametrize("method, option", list(itertools.product(METHODS, OPTIONS)))
def test_method_and_option_combination_covers_or_raises_in_fit(method, option):
    settings, arguments = OPTIONS[option]
    model = ConformalRegressor(make_forest(), method=method, random_state=0).set_params(**settings)
    training_data = make_regression_data(800, seed=2)
    if (method, option) in EXPECTED_ERRORS:
        with pytest.raises(ValueError, match=EXPECTED_ERRORS[method, option]):
            model.fit(*training_data, **arguments)
        return
    model.fit(*training_data, **arguments)
    categories = np.arange(1000) % 2 if "categories" in arguments else None
    intervals = model.predict_interval(X_new, [0.5, 0.9], categories=categories)
    assert intervals.shape == (2, 1000, 2)
    assert (intervals[..., 0] <= intervals[..., 1]).all()
    # Three standard errors, for the minimum of 100 calibration rows and 1,000 test rows.
    assert (abs(is_covered(intervals, y_new).mean(axis=1) - [0.5, 0.9]) < [0.16, 0.095]).all()
    if option in ("plain", "everything"):
        p_values = model.predict_p_values(X_new, y_new, categories=categories)
        assert np.mean((p_values > 0.1) == is_covered(intervals[1], y_new)) > 0.995
        quantiles = model.predict_quantiles(X_new, [0.1, 0.49, 0.5, 0.9], categories=categories)
        assert (np.diff(quantiles) >= 0).all()
        cdf = model.predict_cdf(X_new, quantiles[:, 3], categories=categories)
        np.testing.assert_allclose(cdf, 0.9, atol=0.02)
        np.testing.assert_allclose(
            np.mean(y_new <= quantiles.T, 1), [0.1, 0.49, 0.5, 0.9], atol=0.07
        )


def test_bins_give_per_bin_coverage():
    rows, targets = make_regression_data(5000, feature_count=1)
    forest = make_forest(min_samples_leaf=20).fit(rows[:2000], targets[:2000])
    is_high_noise = rows[2000:, 0] > 0.75
    for bins, (min_coverage, max_coverage) in ((None, (0, 0.8)), (4, (0.86, 0.94))):
        model = calibrate_forest(forest, rows[:2000], targets[:2000], bins=bins)
        assert (
            min_coverage
            < is_covered(model.predict_interval(rows[2000:]), targets[2000:])[is_high_noise].mean()
            < max_coverage
        )


@pytest.mark.slow
def test_rows_never_out_of_bag_are_excluded_with_warning():
    rows, targets = X[:100], y[:100] + 100
    forest = make_forest(3).fit(rows, targets)
    is_always_in_bag = (count_in_bag(forest, 100) > 0).all(axis=1)
    for method in METHODS:
        with pytest.warns(
            UserWarning, match=f"{is_always_in_bag.sum()} of 100 rows were drawn by every tree"
        ):
            model = calibrate_forest(forest, rows, targets, method)
        np.testing.assert_array_equal(np.isnan(model.oob_predictions_), is_always_in_bag)
        assert (
            model.predictor_.distribution.get_sample_sizes().counts == 100 - is_always_in_bag.sum()
        )
        assert np.median(np.diff(model.predict_interval(X_new))) < 50
    with pytest.raises(ValueError, match="none is out of bag"):
        ConformalRegressor(make_forest()).fit(X[:1], y[:1])


@pytest.mark.slow
def test_sample_weight_reaches_bootstrap_of_pipeline_forest():
    weights = np.r_[np.zeros(10), 2, np.ones(289)]
    pipeline = make_pipeline(StandardScaler(), make_forest(60))
    model = ConformalRegressor(pipeline).fit(X, y, sample_weight=weights)
    assert not model.forest_.get_bootstrap_counts()[:, :10].any()
    assert model.predictor_.calibrator.get_sample_sizes().counts == [300]
    pipeline.fit(X, y, randomforestregressor__sample_weight=weights)
    np.testing.assert_allclose(model.predict(X_new), pipeline.predict(X_new), atol=1e-5)


def test_oob_calibration_rejects_inconsistent_bootstrap_counts():
    forest = make_forest().fit(X, y).set_params(n_estimators=40, warm_start=True)
    forest.fit(X[:200], y[:200])
    with pytest.raises(ValueError, match="Refit the forest"):
        calibrate_forest(forest, X, y)
    split_model = calibrate_forest(forest, X_new, y_new, calibration="split")
    np.testing.assert_allclose(split_model.predict(X), forest.predict(X), atol=1e-5)


@pytest.mark.slow
def test_recalibrate_is_in_place_and_tracks_shifted_targets():
    for method in ("knn", "quantile", "jackknife+"):
        model = calibrate_forest(FOREST, X, y, method)
        before = model.predict(X_new)
        assert model.recalibrate(X_new[:500], y_new[:500] + 2) is model
        np.testing.assert_allclose(model.predict(X_new), before + 2, atol=0.2)
        assert 0.85 < is_covered(model.predict_interval(X_new[500:]), y_new[500:] + 2).mean() < 0.95
    ridge_model = ConformalRegressor(Ridge(), method="absolute", calibration="split").fit(X, y)
    with pytest.raises(ValueError, match="trained on"):
        ridge_model.recalibrate(X[::-1], y[::-1])


@pytest.mark.slow
def test_empty_batch_returns_empty_outputs():
    ridge_model = ConformalRegressor(make_pipeline(StandardScaler(), Ridge()), calibration="split")
    for model in (calibrate_forest(FOREST, X, y, "knn"), ridge_model.fit(X, y)):
        assert model.predict(X[:0]).shape == model.predict_p_values(X[:0], y[:0]).shape == (0,)
        assert model.predict_interval(X[:0], [0.5, 0.8]).shape == (2, 0, 2)
        assert model.predict_table(X[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    "settings, arguments, message",
    [
        ({}, (X, np.where(y > 5, np.nan, y)), "y contains NaN.*Drop"),
        ({}, (X, y[:-1]), "there are 300 rows"),
        ({}, (X, np.c_[y, y][..., None]), "one value for each row"),
        ({}, (X, ["a"] * 300), "ConformalClassifier"),
        ({}, (np.where(X > 0.99, np.inf, X), y), "infinity.*Clip"),
        ({}, (X[:, 0], y), "Reshape"),
        ({}, (X, y, -y), "not negative"),
        ({"estimator": ExtraTreesRegressor(), "calibration": "oob"}, (X, y), "bootstrap=True"),
        ({"estimator": Ridge(), "calibration": "oob"}, (X, y), "Ridge.*calibration='cross'"),
        ({"estimator": RandomForestClassifier()}, (X, y), "ConformalClassifier"),
        ({"method": "best"}, (X, y), "one of"),
        ({"method": KNN(0)}, (X, y), "k is 0"),
        ({"method": KNN(beta=-1)}, (X, y), "beta is -1"),
        ({"calibration": "cv"}, (X, y), "a fraction to hold out"),
        ({"bins": 0}, (X, y), "positive integer"),
        ({"limits": (1, 0)}, (X, y), "lowest, highest"),
    ],
)
def test_invalid_input_raises_and_preserves_previous_fit(
    fitted_model, settings, arguments, message
):
    model = copy.deepcopy(fitted_model)
    before = model.predict_interval(X_new)
    keywords = dict(zip(("X", "y", "sample_weight"), arguments, strict=False))
    with pytest.raises(ValueError, match=message):
        model.set_params(**settings).fit(**keywords)
    np.testing.assert_array_equal(model.predict_interval(X_new), before)


def test_predict_interval_before_fit_raises():
    with pytest.raises(NotFittedError):
        ConformalRegressor().predict_interval(X)


@pytest.mark.slow
def test_random_state_is_reproducible_and_global_state_is_unchanged():
    state = np.random.get_state()[1].copy()
    model = ConformalRegressor(make_forest(random_state=None), method=KNN(3), random_state=5)
    cloned = clone(model.fit(X, y))
    assert cloned.method == KNN(3)
    assert not hasattr(cloned, "predictor_")
    np.testing.assert_array_equal(cloned.fit(X, y).predict_interval(X), model.predict_interval(X))
    for seed in (None, np.random.default_rng(0), np.random.RandomState(0)):
        intervals = (
            cloned.set_params(method="jackknife+", random_state=seed)
            .fit(X, y)
            .predict_interval(X_new)
        )
        assert is_covered(intervals, y_new).mean() > 0.8
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.slow
def test_pickled_model_gives_identical_intervals_in_new_process(tmp_path):
    models = [calibrate_forest(FOREST, X, y, method) for method in METHODS]
    joblib.dump([(model, X, model.predict_interval(X)) for model in models], tmp_path / "models")
    condition = (
        "all((m.predict_interval(X) == expected).all() for m, X, expected in joblib.load('models'))"
    )
    subprocess.run(
        [sys.executable, "-c", f"import joblib; assert {condition}"], cwd=tmp_path, check=True
    )


def test_cached_op_is_invalidated_by_recalibrate_and_warns_on_every_call():
    model = ConformalRegressor(make_forest(), method="absolute").fit(X, y)
    before = model.predict_interval(X_new)
    np.testing.assert_array_equal(model.predict_interval(X_new), before)
    model.recalibrate(X_new[:50], y_new[:50])
    np.testing.assert_array_equal(
        model.predict_interval(X_new), model.predict_interval(X_new, [0.9])[0]
    )
    assert not np.array_equal(model.predict_interval(X_new), before)
    for _ in range(2):
        with pytest.warns(UserWarning, match="needs 99 calibration rows"):
            model.predict_interval(X_new, 0.99)
