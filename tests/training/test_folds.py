"""Cross-calibration: fold assignment, independence of the scores, and coverage."""

import threading

import jax
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor
from jaxcp.methods.fitting.neighborhood import Neighborhood, PairResiduals
from jaxcp.methods.fitting.standardizer import Standardizer
from tests.support.boosters import make_hist_boosting, make_lightgbm, make_shop_frame, make_xgboost
from tests.support.regression import (
    assert_coverage,
    capture_sample,
    is_covered,
    make_forest,
    make_regression_data,
)

X, y = make_regression_data(200)
X_new, y_new = make_regression_data(200, seed=1)


def make_regressor(estimator, **settings):
    return ConformalRegressor(estimator, **{"method": "absolute", "random_state": 0} | settings)


def test_intervals_use_median_prediction_and_out_of_fold_scores():
    splitter = KFold(5, shuffle=True, random_state=0)
    model = make_regressor(Ridge(), calibration=splitter).fit(X, y)
    reference_models = [
        Ridge().fit(X[training_indices], y[training_indices])
        for training_indices, _ in splitter.split(X)
    ]
    errors = [
        abs(y - reference.predict(X))[test_indices]
        for reference, (_, test_indices) in zip(reference_models, splitter.split(X), strict=True)
    ]
    center = np.median([reference.predict(X_new) for reference in reference_models], axis=0)
    margin = np.sort(np.concatenate(errors))[180]
    np.testing.assert_allclose(
        model.predict_interval(X_new).T, [center - margin, center + margin], atol=1e-4
    )
    np.testing.assert_allclose(
        [fold_model.coef_ for fold_model in model.estimators_],
        [reference.coef_ for reference in reference_models],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "uses_folds"),
    [
        (make_forest(), False),
        (make_pipeline(StandardScaler(), make_forest()), False),
        (ExtraTreesRegressor(5), True),
        (make_pipeline(TargetEncoder(), make_forest(5)), True),
        (make_lightgbm(), True),
    ],
    ids=["forest", "scaled forest", "no bootstrap", "encoded by the target", "boosted"],
)
def test_default_calibration_is_oob_if_valid_else_cross(estimator, uses_folds):
    model = make_regressor(estimator).fit(X.round(1), y)
    assert hasattr(model, "estimators_") == uses_folds != hasattr(model, "oob_predictions_")
    assert 0.83 < is_covered(model.predict_interval(X_new.round(1)), y_new).mean() < 0.98


@pytest.mark.parametrize(
    ("calibration", "expected_count"),
    [
        (3, 200),
        (RepeatedKFold(n_splits=2, n_repeats=2, random_state=0), 200),
        (TimeSeriesSplit(3), 150),
        (ShuffleSplit(1, test_size=0.3), 60),
        ([(np.arange(50), np.arange(50, 120))], 70),
        (0.4, 80),
    ],
    ids=str,
)
def test_splitter_or_fraction_scores_each_test_row_once(calibration, expected_count):
    model = make_regressor(Ridge(), calibration=calibration).fit(X, y)
    assert model.predictor_.calibrator.get_sample_sizes().counts.tolist() == [expected_count]


def test_invalid_calibration_settings_raise_with_hint():
    frozen, groups = FrozenEstimator(Ridge().fit(X_new, y_new)), np.arange(200) % 40
    encoder = FrozenEstimator(TargetEncoder().fit(X.round(1), y))
    for model, arguments, message in [
        (make_regressor(frozen), {}, "calibration='split', and pass rows"),
        (make_regressor(frozen, calibration="cross"), {}, "it is frozen"),
        (make_regressor(frozen, calibration="split"), {"verbose": 1}, "'verbose' has no effect"),
        (make_regressor(Ridge(), calibration="oob"), {}, "calibration='cross'"),
        (make_regressor(Ridge(), calibration=1.5), {}, "a fraction to hold out"),
        (make_regressor(Ridge(), calibration=KFold()), {"groups": groups}, "GroupKFold"),
        (make_regressor(Ridge(), calibration=[(np.arange(9), np.arange(5))]), {}, "the same row"),
        (make_regressor(make_pipeline(encoder, Ridge())), {}, "needs the target"),
        (make_regressor(ExtraTreesRegressor(3), method="spread"), {}, "folds give several"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, y, **arguments)


class RecordingRidge(Ridge):
    """Record each row's first feature, and the other arguments of `fit`."""

    def fit(self, X, y, sample_weight=None, **fit_parameters):
        self.rows_, self.weights_, self.fit_parameters_ = X[:, 0], sample_weight, fit_parameters
        if barrier := fit_parameters.get("barrier"):
            barrier.wait(20)
        return super().fit(X, y)


@pytest.mark.parametrize("calibration", ["cross", GroupKFold(4)], ids=str)
def test_folds_preserve_groups_and_slice_per_row_parameters(calibration):
    X_indexed, groups = np.c_[np.arange(200), X[:, 1:]], np.arange(200) % 40
    model = make_regressor(RecordingRidge(), calibration=calibration)
    model.fit(
        X_indexed,
        y,
        sample_weight=np.arange(200) + 1,
        groups=groups,
        offsets=-np.arange(200),
        note="all",
    )
    for fold_model in model.estimators_:
        assert set(np.bincount(fold_model.rows_.astype(int) % 40)) == {0, 5}
        np.testing.assert_array_equal(fold_model.weights_, fold_model.rows_ + 1)
        np.testing.assert_array_equal(fold_model.fit_parameters_["offsets"], -fold_model.rows_)
        assert fold_model.fit_parameters_["note"] == "all"


def test_folds_train_concurrently():
    if jaxcp.runtime.threads.get_thread_count() < 2:
        pytest.skip("needs two cores")
    model = make_regressor(RecordingRidge(), calibration=2).fit(X, y, barrier=threading.Barrier(2))
    assert not model.estimators_[0].fit_parameters_["barrier"].broken


def test_folds_are_stratified_and_may_lack_class():
    labels = np.where(y > 2, "high", "low").astype(object)
    labels[:5], labels[5] = "rare", "a single one"
    model = ConformalClassifier(make_xgboost(xgboost.XGBClassifier), random_state=0).fit(X, labels)
    assert sorted(fold_model.n_classes_ for fold_model in model.estimators_) == [3, 4, 4, 4, 4]
    assert model.array_path_
    assert np.mean(model.predict(X_new) == np.where(y_new > 2, "high", "low")) > 0.75


def test_early_stopping_is_independent_per_fold():
    callbacks = [lightgbm.early_stopping(2, verbose=False)]
    model = make_regressor(make_lightgbm(n_estimators=200)).fit(
        X, y, eval_set=[(X_new, y_new)], callbacks=callbacks
    )
    assert all(5 < fold_model.best_iteration_ < 100 for fold_model in model.estimators_)


def test_neighbor_residuals_are_independent_of_query_target():
    def compute_neighbor_residuals(targets):
        sample, unit = capture_sample(make_lightgbm(), X, targets)
        row_indices = np.arange(200)
        neighborhood = Neighborhood.from_sample(
            sample, row_indices, Standardizer.from_features(sample.rows.features)
        )
        ids = neighborhood.find_sample_neighbors(sample, 20).ids
        return unit * PairResiduals(sample, row_indices, neighborhood).compute_neighbor_residuals(
            ids
        )

    before, after = (
        compute_neighbor_residuals(y),
        compute_neighbor_residuals(y + 30 * (np.arange(200) == 0)),
    )
    np.testing.assert_allclose(before[0], after[0], atol=1e-5)
    assert np.abs(before - after).max() > 1


def test_cv_plus_matches_mapie():
    regression = pytest.importorskip("mapie.regression")
    splitter = KFold(5, shuffle=True, random_state=0)
    for estimator in make_lightgbm(), make_pipeline(StandardScaler(), KNeighborsRegressor()):
        reference = regression.CrossConformalRegressor(estimator, 0.9, method="plus", cv=splitter)
        expected = reference.fit_conformalize(X, y).predict_interval(X_new)[1][..., 0]
        model = make_regressor(estimator, method="jackknife+", calibration=splitter).fit(X, y)
        np.testing.assert_allclose(model.predict_interval(X_new), expected, atol=1e-4)


def make_high_dimensional_problem(generator):
    """100 features on 100 rows: a fit on all rows is far worse than any fold's model."""
    X = generator.normal(size=(300, 100))
    return LinearRegression(), X, X[:, 0] + generator.normal(size=300)


def make_step_function_problem(generator):
    """Most fold models are exact at most rows, while their mean rarely is."""
    X = generator.random((300, 4))
    return DecisionTreeRegressor(max_features=2), X, (X[:, :2] > 0.5) @ [1.0, 2.0]


def make_outlier_problem(generator):
    X, y = make_regression_data(300, seed=generator.integers(2**31))
    y[0] = 1e4
    return KNeighborsRegressor(), X, y


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_problem", "max_overcoverage"),
    [
        (make_high_dimensional_problem, 0.12),
        (make_step_function_problem, 0.5),
        (make_outlier_problem, 0.03),
    ],
)
@pytest.mark.usefixtures("unchecked")
def test_cross_calibration_reaches_nominal_coverage(make_problem, max_overcoverage):
    levels, miscoverage_rates = [0.5, 0.8, 0.9], []
    for seed in range(30):
        estimator, X, y = make_problem(np.random.default_rng(seed))
        model = make_regressor(estimator, random_state=seed, n_jobs=1).fit(X[:100], y[:100])
        miscoverage_rates.append(
            1 - is_covered(model.predict_interval(X[100:], levels), y[100:]).mean(axis=1)
        )
    for level, level_rates in zip(levels, np.transpose(miscoverage_rates), strict=True):
        assert_coverage(level_rates, level, max_overcoverage)


@pytest.mark.slow
def test_cross_calibration_covers_with_zero_one_probabilities():
    miscoverage_rates = []
    for seed in range(30):
        X = np.random.default_rng(seed).random((300, 4))
        labels = X[:, 0] + X[:, 1] > 1
        model = ConformalClassifier(DecisionTreeClassifier(), random_state=seed, n_jobs=1)
        sets = model.fit(X[:100], labels[:100]).predict_set(X[100:], 0.8)
        miscoverage_rates.append(1 - sets[np.arange(200), labels[100:].astype(int)].mean())
    assert_coverage(miscoverage_rates, 0.8, over=0.13)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "method"),
    [(make_lightgbm(), "adaptive"), (make_hist_boosting(), "jackknife+")],
    ids=["lightgbm", "hist"],
)
def test_boosted_folds_on_frame_support_jit_export_and_save(estimator, method, tmp_path):
    frame, target = make_shop_frame(400)
    frame["town"] = np.where(target > 3, "Bath", "York")
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(400) % 50, "D")
    frame.loc[0, "colour"] = "never"  # so that one fold lacks a label
    model = make_regressor(estimator, method=method).fit(frame[:200], target[:200])
    new_frame, bounds = frame[200:], model.predict_interval(frame[200:])
    assert 0.82 < is_covered(bounds, target[200:]).mean() < 0.98

    model.save(tmp_path / "model.jaxcp")
    np.testing.assert_array_equal(
        jaxcp.load(tmp_path / "model.jaxcp").predict_interval(new_frame), bounds
    )
    if method == "adaptive":
        compiled = jaxcp.export(model.predictor_, platforms=["cpu"]).call(model.encode(new_frame))
    else:
        compiled = jax.jit(lambda predictor, X: predictor.interval(X))(
            model.predictor_, model.encode(new_frame)
        )
    np.testing.assert_allclose(compiled, bounds, atol=1e-3)
