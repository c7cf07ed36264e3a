"""Infinite features are passed to models that accept them; methods treat them as missing."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

import jaxcp
from jaxcp import BoostedTrees
from tests.support.boosters import (
    make_catboost,
    make_gradient_boosting,
    make_hist_boosting,
    make_lightgbm,
    make_xgboost,
)

EXTREME_VALUES = [np.inf, -np.inf, 1e39, -1e39, 1e305, -1e305, 3e38, -3e38, np.nan]


def make_dataset(row_count, seed):
    """Feature 0 is inf in 10% of rows and -inf in 10%, with a different mean target for each."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(row_count, 3)).astype(np.float32).astype(float)
    X[::10, 0], X[1::10, 0] = np.inf, -np.inf
    X[2::10, 1] = np.nan
    return X, X[:, 0].clip(-8, 8) + X[:, 2] + 0.3 * generator.normal(size=row_count)


X, y = make_dataset(300, 0)
FINITE_X = X.clip(-8, 8)
MODEL_FACTORIES = {
    "xgboost": lambda: make_xgboost().fit(FINITE_X, y),
    "xgboost missing=inf": lambda: make_xgboost(missing=np.inf).fit(X.clip(-8, None), y),
    "lightgbm": lambda: make_lightgbm().fit(X, y),
    "lightgbm categories": lambda: make_lightgbm().fit(abs(FINITE_X), y, categorical_feature=[0]),
    "catboost": lambda: make_catboost().fit(X, y),
    "catboost nan_mode=Max": lambda: make_catboost(nan_mode="Max").fit(X, y),
    "catboost lossguide": lambda: make_catboost(grow_policy="Lossguide", ignored_features=[1]).fit(
        X, y
    ),
    "hist": lambda: make_hist_boosting().fit(X, y),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_boosted_trees_route_infinity_like_source_library(name):
    model = MODEL_FACTORIES[name]()
    trees = BoostedTrees.from_model(model)
    rows = np.array([[a, b, 0.5] for a in EXTREME_VALUES for b in EXTREME_VALUES])
    np.testing.assert_allclose(trees.predict(rows), model.predict(rows), atol=1e-5)
    rows = rows.astype(np.float32)
    np.testing.assert_allclose(trees.predict(rows), model.predict(rows), atol=1e-5)
    if name == "hist":
        for backend in "auto", "jax":
            with jaxcp.backend(backend):
                actual = jax.jit(BoostedTrees.predict)(trees, rows)
            np.testing.assert_allclose(actual, model.predict(rows), atol=1e-5)


def test_gradient_boosting_rejects_infinity_like_sklearn():
    trees = BoostedTrees.from_model(make_gradient_boosting().fit(np.nan_to_num(FINITE_X), y))
    with pytest.raises(ValueError, match="Feature 0 of X holds infinity"):
        trees.predict(X)


def test_stored_predictions_require_only_prediction_column_to_be_finite():
    table = np.column_stack([y + 1, X])
    model = jaxcp.ConformalRegressor(
        jaxcp.StoredPredictions(0), method="absolute", calibration="split"
    ).fit(table, y)
    np.testing.assert_allclose(model.predict(table), y + 1, atol=1e-5)
    with pytest.raises(ValueError, match="missing or infinite, first in row 0"):
        model.predict(table[:, ::-1] * np.inf)


def make_frame(row_count, seed):
    X, y = make_dataset(row_count, seed)
    return pd.DataFrame(X, columns=["ratio", "age", "size"]), y


@pytest.mark.slow_except("absolute")
@pytest.mark.parametrize("method", ["absolute", "linear", "knn", "adaptive"])
def test_frozen_booster_intervals_match_across_code_paths(method, tmp_path):
    booster, (X_new, y_new) = make_lightgbm().fit(*make_frame(300, 0)), make_frame(300, 2)
    model = jaxcp.ConformalRegressor(
        FrozenEstimator(booster), method=method, calibration="split", random_state=0
    ).fit(*make_frame(400, 1))
    np.testing.assert_allclose(model.predict(X_new), booster.predict(X_new), atol=1e-4)
    intervals = model.predict_interval(X_new, 0.9)
    assert np.isfinite(intervals).all()
    assert 0.8 < jaxcp.evaluation.coverage(y_new, intervals) < 0.98

    model.save(tmp_path / "model.jaxcp")
    loaded = jaxcp.load(tmp_path / "model.jaxcp")
    np.testing.assert_allclose(loaded.predict_interval(X_new, 0.9), intervals, atol=1e-4)
    for index in 0, 1:
        record = X_new.iloc[index].to_dict()
        np.testing.assert_allclose(model.predict_interval(record, 0.9)[0], intervals[index], 1e-4)
    jitted = jax.jit(lambda features: model.predictor_.interval(features, 0.9))
    np.testing.assert_allclose(jitted(model.encode(X_new)), intervals, atol=1e-3)


def test_external_model_determines_whether_infinity_is_valid():
    booster, (X_holdout, y_holdout) = make_lightgbm().fit(X, y), make_dataset(400, 1)
    external = FrozenEstimator(VotingRegressor([("booster", booster)]).fit(X, y))
    model = jaxcp.ConformalRegressor(external, method="linear", calibration="split")
    intervals = model.fit(X_holdout, y_holdout).predict_interval(X, 0.9)
    assert not model.array_path_ and np.isfinite(intervals).all()
    actual = model.predictor_.interval(X, 0.9, prediction=booster.predict(X))
    np.testing.assert_allclose(actual, intervals, atol=1e-3)
    with pytest.raises(ValueError, match="infinity"):
        jaxcp.ConformalRegressor(Ridge(), calibration="split").fit(X[:, ::2], y)


def test_predict_file_passes_infinity_to_a_model_that_accepts_it(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = jaxcp.ConformalRegressor(make_lightgbm(), method="absolute", calibration="split").fit(
        frame, y
    )
    frame.to_csv(tmp_path / "new.csv", index=False)
    jaxcp.batch.predict_file(model, tmp_path / "new.csv", tmp_path / "output.parquet")
    actual = pd.read_parquet(tmp_path / "output.parquet")["prediction"]
    np.testing.assert_allclose(actual, model.predict(frame), atol=1e-5)
