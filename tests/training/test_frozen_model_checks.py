"""Checks of a frozen model for training-row leakage and for a mismatched target scale."""

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxcp import ConformalClassifier, ConformalRegressor, StoredPredictions
from jaxcp.training.leakage_checks import _booster_was_trained_on
from jaxcp.training.target_scale_check import check_target_scale
from tests.support.boosters import (
    make_catboost,
    make_gradient_boosting,
    make_hist_boosting,
    make_lightgbm,
    make_shop_frame,
    make_xgboost,
)

generator = np.random.default_rng(0)
X = generator.random((800, 3))
SIGNAL = 3 * X[:, 0] + np.sin(7 * X[:, 1])
NOISE, RESAMPLED_NOISE = generator.normal(size=(2, 800))
y = SIGNAL + NOISE
TRAINING, HELD_OUT = slice(400), slice(400, None)
TARGET_TRANSFORMS = {
    "continuous": lambda y: y,
    "counts": lambda y: np.exp(y / 2).round(),
    "binary": lambda y: np.int64(y > 2),
    "three classes": lambda y: np.digitize(y, [1, 2.5]),
}


def make_regressor(estimator):
    return ConformalRegressor(estimator, method="absolute", calibration="split")


@pytest.mark.parametrize(
    ("booster", "kind"),
    [
        (make_xgboost(reg_lambda=5, reg_alpha=0.5), "continuous"),
        (make_xgboost(objective="reg:tweedie"), "counts"),
        (make_xgboost(xgboost.XGBClassifier, scale_pos_weight=3), "binary"),
        (make_xgboost(xgboost.XGBClassifier), "three classes"),
        (make_lightgbm(), "continuous"),
        (make_lightgbm(objective="quantile", alpha=0.8, n_estimators=20), "continuous"),
        (make_lightgbm(objective="huber", n_estimators=50), "continuous"),
        (make_lightgbm(lightgbm.LGBMClassifier, class_weight="balanced"), "three classes"),
        (make_catboost(grow_policy="Depthwise"), "continuous"),
        (make_catboost(catboost.CatBoostClassifier), "three classes"),
        (make_hist_boosting(loss="poisson"), "counts"),
        (make_hist_boosting(ensemble.HistGradientBoostingClassifier), "binary"),
        (make_gradient_boosting(n_estimators=20), "continuous"),
        (make_gradient_boosting(ensemble.GradientBoostingClassifier), "three classes"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_booster_check_distinguishes_training_rows_from_new_rows_and_targets(booster, kind):
    targets, resampled = (
        TARGET_TRANSFORMS[kind](y),
        TARGET_TRANSFORMS[kind](SIGNAL + RESAMPLED_NOISE),
    )
    booster.fit(X[TRAINING], targets[TRAINING])
    assert _booster_was_trained_on(booster, X[TRAINING][::-1], targets[TRAINING][::-1])
    assert not _booster_was_trained_on(booster, X[HELD_OUT], targets[HELD_OUT])
    assert not _booster_was_trained_on(booster, X[TRAINING], resampled[TRAINING])


def test_booster_check_detects_subset_and_superset_of_training_rows():
    booster = make_xgboost(n_estimators=30, max_depth=5).fit(X[TRAINING], y[TRAINING])
    for rows in (slice(320), slice(520)):
        assert _booster_was_trained_on(booster, X[rows], y[rows])


@pytest.mark.parametrize("level_count", [2, 5])
@pytest.mark.parametrize("noise_scale", [0, 1])
def test_booster_check_accepts_chance_duplicates_of_training_rows(level_count, noise_scale):
    rows = np.floor(X * level_count)
    targets = np.round(rows[:, 0] * rows[:, 1] - rows[:, 2] + noise_scale * NOISE)
    booster = make_xgboost(n_estimators=30).fit(rows[TRAINING], targets[TRAINING])
    assert not _booster_was_trained_on(booster, rows[HELD_OUT], targets[HELD_OUT])


def test_training_rows_are_rejected_through_wrappers_files_and_lists(tmp_path):
    def fit_and_freeze(estimator):
        return FrozenEstimator(estimator.fit(X[TRAINING], y[TRAINING]))

    fit_and_freeze(make_xgboost(learning_rate=0.1, reg_lambda=4)).get_booster().save_model(
        tmp_path / "model.json"
    )
    for estimator in [
        tmp_path / "model.json",
        fit_and_freeze(make_lightgbm()).booster_,
        fit_and_freeze(GridSearchCV(make_pipeline(StandardScaler(), make_lightgbm()), {}, cv=2)),
        fit_and_freeze(TransformedTargetRegressor(make_lightgbm(), transformer=StandardScaler())),
        fit_and_freeze(
            ensemble.VotingRegressor([("booster", make_lightgbm()), ("linear", Ridge())])
        ),
        [
            fit_and_freeze(make_lightgbm(objective="quantile", alpha=alpha, n_estimators=20))
            for alpha in (0.2, 0.8)
        ],
    ]:
        with pytest.raises(ValueError, match="trained on"):
            make_regressor(estimator).fit(X[TRAINING], y[TRAINING])


def test_classifier_with_categorical_features_rejects_training_rows():
    frame, targets = make_shop_frame(800)
    labels = np.where(targets + 2 * NOISE > 2, "late", "early")
    booster = make_lightgbm(lightgbm.LGBMClassifier).fit(frame[TRAINING], labels[TRAINING])
    model = ConformalClassifier(FrozenEstimator(booster), calibration="split")
    with pytest.raises(ValueError, match="trained on"):
        model.fit(frame[TRAINING], labels[TRAINING])
    model.fit(frame[HELD_OUT], labels[HELD_OUT])
    with pytest.raises(ValueError, match="trained on"):
        model.recalibrate(frame[TRAINING], labels[TRAINING])


MEAN = np.exp(4 + SIGNAL)
PRICE = MEAN * np.exp(0.3 * NOISE)
EXPONENTIAL = MEAN * generator.exponential(size=800)
MISMATCHED_SCALE_CASES = {
    "log": (np.log(MEAN), PRICE),
    "log of noisy targets": (np.log(MEAN), MEAN * np.exp(NOISE)),
    "log of small targets": (SIGNAL - 1, np.exp(SIGNAL - 1 + 0.3 * NOISE)),
    "square root": (np.sqrt(MEAN), PRICE),
    "standardised": ((SIGNAL - y.mean()) / y.std(), 50 + 3 * y),
    "thousands": (MEAN / 1000, PRICE),
    "percent": (100 * (SIGNAL - 1.5), y - 1.5),
}
MATCHING_SCALE_CASES = {
    "constant": (np.zeros(800), PRICE),
    "shrunk": ((SIGNAL - 1.5) / 100, y - 1.5),
    "noisy": (SIGNAL + 100 * RESAMPLED_NOISE, y),
    "biased": (MEAN / 3, PRICE),
    "shifted": (SIGNAL, y + 1000),
    "1% quantile": (MEAN / 100, EXPONENTIAL),
    "99.9% quantile": (MEAN * np.exp(3.09 * 1.5), MEAN * np.exp(1.5 * NOISE)),
    "heavy tails": (MEAN * np.exp(4.5), MEAN * np.exp(3 * NOISE)),
    "mostly zeros": (MEAN / 20, PRICE * (X[:, 2] < 0.05)),
    "few rows": (np.log(MEAN[:8]), PRICE[:8]),
}


@pytest.mark.parametrize("name", MISMATCHED_SCALE_CASES)
def test_scale_check_rejects_mismatched_scale(name):
    with pytest.raises(ValueError, match="TransformedTargetRegressor"):
        check_target_scale(*MISMATCHED_SCALE_CASES[name])


@pytest.mark.parametrize("name", MATCHING_SCALE_CASES)
def test_scale_check_accepts_inaccurate_predictions_on_same_scale(name):
    check_target_scale(*MATCHING_SCALE_CASES[name])


def test_fit_rejects_log_scale_model_and_accepts_transformed_target_regressor():
    revenue = 1e8 * PRICE
    booster = make_lightgbm().fit(X[TRAINING], np.log(revenue[TRAINING]))
    for estimator, rows in [
        (FrozenEstimator(booster), X),
        (StoredPredictions(), booster.predict(X)),
    ]:
        with pytest.raises(ValueError, match="TransformedTargetRegressor"):
            make_regressor(estimator).fit(rows[HELD_OUT], revenue[HELD_OUT])
    wrapper = TransformedTargetRegressor(make_lightgbm(), func=np.log, inverse_func=np.exp)
    wrapper.fit(X[TRAINING], revenue[TRAINING])
    model = make_regressor(FrozenEstimator(wrapper)).fit(X[HELD_OUT], revenue[HELD_OUT])
    np.testing.assert_allclose(model.predict(X), wrapper.predict(X), rtol=1e-3)
