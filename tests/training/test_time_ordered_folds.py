"""A time-ordered splitter calibrates on its folds, and predicts from a fit on all rows."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor
from tests.support.boosters import make_lightgbm
from tests.support.regression import is_covered

generator = np.random.default_rng(0)
DAY = np.arange(1400.0)
X = np.column_stack([DAY, generator.random(1400)])
y = DAY / 120 + 2 * X[:, 1] + generator.normal(size=1400)
TRAINING, FUTURE = slice(1200), slice(1200, None)
SHUFFLED_DAY = generator.permutation(1200)


def split_by_day(*cutoffs):
    return [
        (
            np.flatnonzero(cutoff > SHUFFLED_DAY),
            np.flatnonzero(cutoff // 300 == SHUFFLED_DAY // 300),
        )
        for cutoff in cutoffs
    ]


@pytest.mark.slow_except("absolute")
@pytest.mark.parametrize("method", ["absolute", "jackknife+", "adaptive"])
def test_future_rows_are_covered_and_predictions_match_direct_fit(method, tmp_path):
    booster = make_lightgbm(n_estimators=40, num_leaves=8, min_child_samples=20)
    model = ConformalRegressor(booster, method=method, calibration=TimeSeriesSplit(5))
    model.set_params(random_state=0).fit(X[TRAINING], y[TRAINING])
    expected = booster.fit(X[TRAINING], y[TRAINING]).predict(X[FUTURE])
    np.testing.assert_allclose(model.predict(X[FUTURE]), expected, atol=1e-3)
    np.testing.assert_allclose(model.estimator_.predict(X[FUTURE]), expected)
    intervals = model.predict_interval(X[FUTURE])
    # The default method also widens its intervals beyond the last training day.
    assert 0.82 < is_covered(intervals, y[FUTURE]).mean() < (1 if method == "adaptive" else 0.98)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        jaxcp.load(tmp_path / "model").predict_interval(X[FUTURE]), intervals
    )


@pytest.mark.parametrize(
    ("calibration", "should_refit"),
    [
        (TimeSeriesSplit(3, max_train_size=200, gap=20), True),
        (split_by_day(900, 300, 600), True),
        (split_by_day(900), True),
        ([(np.arange(300, 1200), np.arange(300))], True),
        (KFold(2), False),
        (ShuffleSplit(1, random_state=0), False),
        (ShuffleSplit(2, random_state=0), False),
    ],
    ids=["rolling", "unsorted", "one cutoff", "newest first", "blocks", "random", "random twice"],
)
def test_only_time_ordered_splits_refit(calibration, should_refit):
    model = ConformalRegressor(Ridge(), method="absolute", calibration=calibration)
    model.fit(X[SHUFFLED_DAY], y[SHUFFLED_DAY])
    assert hasattr(model, "estimator_") == should_refit != hasattr(model, "estimators_")


def test_classifier_predicts_class_present_only_in_last_block():
    features = X[TRAINING, 1:]
    labels = np.where(features[:, 0] > 0.5, "high", np.where(DAY[TRAINING] > 1000, "new", "low"))
    model = ConformalClassifier(LogisticRegression(), calibration=TimeSeriesSplit(3))
    expected = LogisticRegression().fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(
        model.fit(features, labels).predict_proba(features), expected, atol=1e-5
    )
