"""Coverage of rows with a missing value in a column that was complete in calibration."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxcp
from jaxcp import evaluation

ROW_COUNT = 1000


def make_data(seed, feature_count=4):
    """Features 0, 1 and 2 have coefficients 60, 20 and 15; the others are irrelevant."""
    generator = np.random.default_rng(seed)
    X = generator.random((ROW_COUNT, feature_count))
    return X, X[:, :3] @ [60, 20, 15] + generator.normal(size=ROW_COUNT)


def mask_columns(X, columns):
    return np.where(np.isin(np.arange(X.shape[1]), columns), np.nan, X)


def fit_regressor(estimator, X, y, method="absolute", **parameters):
    return jaxcp.ConformalRegressor(estimator, method=method, random_state=0, **parameters).fit(
        X, y
    )


@pytest.fixture(scope="module")
def default_model():
    return fit_regressor(RandomForestRegressor(40), *make_data(0), method="adaptive")


@pytest.mark.slow
@pytest.mark.parametrize("columns", [[0], [1], [3], [1, 2], [0, 3], [0, 1, 2, 3]], ids=str)
def test_default_intervals_cover_each_missing_pattern(default_model, columns):
    X, y = make_data(1)
    intervals = default_model.predict_interval(mask_columns(X, columns))
    assert 0.87 < evaluation.coverage(y, intervals) < 0.995


def test_width_increases_with_importance_of_missing_feature(default_model):
    X, _ = make_data(1)
    complete, irrelevant, minor, major = (
        evaluation.mean_width(default_model.predict_interval(mask_columns(X, columns)))
        for columns in ([], [3], [1], [0])
    )
    assert complete < irrelevant < minor / 2 < major / 4


def test_complete_rows_in_mixed_batch_keep_their_intervals(default_model):
    X, _ = make_data(1)
    mixed = np.vstack([X[:500], mask_columns(X[500:], [0])])
    np.testing.assert_array_equal(
        default_model.predict_interval(mixed)[:500], default_model.predict_interval(X)[:500]
    )


@pytest.mark.slow
def test_all_outputs_are_consistent_on_incomplete_rows(default_model, tmp_path):
    X, y = make_data(1)
    X = mask_columns(X, [0])
    lower, upper = (intervals := default_model.predict_interval(X)).T
    is_covered = (lower <= y) & (y <= upper)
    np.testing.assert_array_equal(default_model.predict_p_values(X, y) > 0.1, is_covered)

    low, high = default_model.predict_quantiles(X, [0.1, 0.9]).T
    assert 0.07 < np.mean(y < low) < 0.13 and 0.07 < np.mean(y > high) < 0.13
    np.testing.assert_allclose(default_model.predict_cdf(X, high), 0.9, atol=0.003)
    samples = default_model.predict_samples(X, 20, random_state=0)
    assert np.mean(samples < low[:, None]) == pytest.approx(0.1, abs=0.01)

    compiled = jax.jit(lambda predictor, X: predictor.interval(X))(default_model.predictor_, X)
    np.testing.assert_allclose(compiled, intervals, atol=1e-3)
    default_model.save(tmp_path / "model.jaxcp")
    np.testing.assert_array_equal(
        jaxcp.load(tmp_path / "model.jaxcp").predict_interval(X), intervals
    )
    assert not default_model.select(X, above=40).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "parameters"),
    [
        (LGBMRegressor(n_estimators=30, learning_rate=0.3, verbose=-1), {"calibration": 3}),
        (make_pipeline(SimpleImputer(), LinearRegression()), {}),
        (make_pipeline(SimpleImputer(), RandomForestRegressor(40)), {}),
        (RandomForestRegressor(40), {"method": "jackknife+"}),
    ],
    ids=["booster", "imputer and linear model", "imputer and forest", "jackknife+"],
)
def test_other_estimators_cover_with_missing_feature(estimator, parameters):
    model, (X, y) = fit_regressor(estimator, *make_data(0), **parameters), make_data(1)
    assert 0.87 < evaluation.coverage(y, model.predict_interval(mask_columns(X, [0]))) < 0.94
    assert evaluation.mean_width(model.predict_interval(X)) < 12


@pytest.mark.slow
def test_wide_table_is_masked_in_blocks():
    model = fit_regressor(RandomForestRegressor(20, max_features=0.3), *make_data(0, 70))
    X, y = make_data(1, 70)
    assert 0.87 < evaluation.coverage(y, model.predict_interval(mask_columns(X, [0]))) < 0.99


@pytest.mark.slow
def test_recalibrate_recomputes_masked_scores():
    model, (X, y) = fit_regressor(RandomForestRegressor(40), *make_data(0)), make_data(2)
    noise = np.random.default_rng(3).normal(100, 30, (2, ROW_COUNT))
    model.recalibrate(X, y + noise[0])
    X, y = make_data(1)
    intervals = model.predict_interval(mask_columns(X, [0]))
    assert 0.87 < evaluation.coverage(y + noise[1], intervals) < 0.94


@pytest.mark.slow_except("False-DataFrame0")
@pytest.mark.filterwarnings("ignore:Column 'town'")
@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("has_pipeline", [False, True])
def test_unseen_label_is_covered(make_frame, has_pipeline):
    """The new town's effect is drawn from those of the known towns."""
    generator = np.random.default_rng(0)
    towns, x = generator.integers(8, size=2 * ROW_COUNT), generator.random(2 * ROW_COUNT)
    y = 10 * towns + x + generator.normal(size=len(x))
    names = np.where(np.arange(len(x)) < ROW_COUNT, np.array(list("abcdefgh"))[towns], "new")
    X, estimator = make_frame({"town": names.tolist(), "x": x}), RandomForestRegressor(40)
    if has_pipeline:
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        steps = make_column_transformer((encoder, [0]), remainder="passthrough")
        estimator = make_pipeline(steps, LinearRegression())
    model = fit_regressor(estimator, X[:ROW_COUNT], y[:ROW_COUNT])
    assert 0.87 < evaluation.coverage(y[ROW_COUNT:], model.predict_interval(X[ROW_COUNT:])) < 0.94


@pytest.mark.slow
@pytest.mark.parametrize("class_conditional", [False, True])
def test_sets_cover_with_missing_feature(class_conditional, tmp_path):
    (X, y), (X_new, y_new) = make_data(0), make_data(1)
    labels, new_labels = np.digitize([y, y_new], [35, 50, 65])
    model = jaxcp.ConformalClassifier(
        RandomForestClassifier(100), class_conditional=class_conditional, random_state=0
    ).fit(X, labels)
    assert model.predict_set(X_new).sum(axis=1).mean() < 1.2
    X_new = mask_columns(X_new, [0])
    sets = model.predict_set(X_new)
    is_covered = sets[np.arange(ROW_COUNT), new_labels]
    assert 0.87 < is_covered.mean() < 0.98
    if class_conditional:
        assert pd.Series(is_covered).groupby(new_labels).mean().min() > 0.84
    np.testing.assert_array_equal(model.predict_p_values(X_new) > 0.1, sets)
    assert model.predict_set(X_new, random_state=0)[np.arange(ROW_COUNT), new_labels].mean() > 0.87
    assert model.decide(X, max_error=0.2).accepted.mean() > 0.8
    assert not model.decide(X_new, max_error=0.2).accepted.any()
    assert not model.select(X_new, 3).any()
    model.save(tmp_path / "model.jaxcp")
    np.testing.assert_array_equal(jaxcp.load(tmp_path / "model.jaxcp").predict_set(X_new), sets)


@pytest.mark.slow
def test_overconfident_classifier_covers_with_several_missing_features():
    """With all columns masked, the prediction is constant and the scores are short-tailed."""
    (X, y), (X_new, y_new) = make_data(0), make_data(1)
    labels, new_labels = np.digitize([y, y_new], [40, 55])
    booster = LGBMClassifier(n_estimators=30, learning_rate=0.3, verbose=-1)
    model = jaxcp.ConformalClassifier(booster, calibration=0.5, random_state=0)
    sets = model.fit(X - 0.5, labels).predict_set(mask_columns(X_new - 0.5, [0, 1]), 0.95)
    assert sets[np.arange(ROW_COUNT), new_labels].mean() > 0.93
    assert model.predict_set(X_new - 0.5, 0.95).sum(axis=1).mean() < 1.2
