"""The tree readers encode a frame's categories as their libraries do."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp import BoostedTrees
from jaxcp.trees.booster import recover_labels, split_labels
from tests.support.boosters import make_catboost, make_hist_boosting, make_lightgbm, make_xgboost

CITIES = ["Berlin", "Köln", "München", "Ulm", "Zürich"]


def make_frame(categories, ordered=False, has_missing=True):
    generator = np.random.default_rng(0)
    codes = generator.integers(-has_missing, len(categories), size=200)
    X = pd.DataFrame({"size": generator.normal(size=200)})
    X["label"] = pd.Categorical.from_codes(codes, categories, ordered=ordered)
    return X, X["size"].to_numpy() + 3 * np.array([0, 2, 1, 4, 3, -2])[codes]


def assert_predictions_match(trees, X, expected):
    np.testing.assert_allclose(trees.predict(X), expected, atol=1e-4)


@pytest.mark.parametrize(
    "categories", [CITIES, ["Köln", "Ulm"], ["東京", "大阪府", "札", "京都市内"]]
)
def test_xgboost_non_ascii_categories(categories, tmp_path):
    X, y = make_frame(categories)
    model = make_xgboost(enable_categorical=True).fit(X, y)
    model.save_model(tmp_path / "model.ubj")
    trees, expected = BoostedTrees.from_model(tmp_path / "model.ubj"), model.predict(X)
    assert_predictions_match(trees, X, expected)
    strings = X.astype({"label": object})
    assert_predictions_match(trees, strings, expected)
    for index in X.drop_duplicates("label").index:
        assert_predictions_match(trees, strings.iloc[[index]], expected[[index]])


def test_xgboost_non_ascii_categories_from_polars():
    X, y = make_frame(CITIES, has_missing=False)
    X = pl.DataFrame({"label": pl.Series(X["label"].tolist(), dtype=pl.Enum(CITIES))})
    model = make_xgboost(enable_categorical=True).fit(X, y)
    assert_predictions_match(BoostedTrees.from_model(model), X, model.predict(X))


def test_ambiguous_truncated_labels_raise():
    labels = ("東京", "大阪", "京都", "札幌")
    stored_labels = split_labels("".join(labels).encode(), [0, 2, 4, 6, 8])
    assert recover_labels(stored_labels, labels, "city") == labels
    with pytest.raises(ValueError, match=r"column 'city'.*CategoricalDtype of training"):
        recover_labels(stored_labels, labels[::-1], "city")


def test_recovered_labels_encode_dict_rows_after_load(tmp_path):
    X, y = make_frame(CITIES)
    booster = make_xgboost(enable_categorical=True).fit(X, y)
    model = jaxcp.ConformalRegressor(
        FrozenEstimator(booster), method="absolute", calibration="split"
    )
    model.fit(X.assign(size=-X["size"]), y - 2 * X["size"]).save(tmp_path / "model.jaxcp")
    actual = jaxcp.load(tmp_path / "model.jaxcp").predict(X.to_dict("records"))
    np.testing.assert_allclose(actual, booster.predict(X), atol=1e-4)


@pytest.mark.parametrize("store_ids", [[0, 1, 2], [10, 20, 30]])
@pytest.mark.parametrize("ordered", [False, True])
def test_lightgbm_category_with_declared_integer_column(store_ids, ordered, tmp_path):
    X, y = make_frame(["low", "medium", "high"], ordered)
    X.insert(0, "store", np.resize(store_ids, len(X)))
    model = make_lightgbm().fit(
        X, y + 5 * (X["store"] == store_ids[1]), categorical_feature=["store"]
    )
    model.booster_.save_model(tmp_path / "model.txt")
    trees = BoostedTrees.from_model(tmp_path / "model.txt")
    assert_predictions_match(trees, X, model.predict(X))
    assert_predictions_match(trees, X.astype({"label": object}), model.predict(X))


def test_lightgbm_integer_categories_accept_numeric_input():
    X, y = make_frame([30, 10, 20])
    model = make_lightgbm().fit(X, y)
    trees = BoostedTrees.from_model(model)
    assert_predictions_match(trees, X.astype({"label": float}), model.predict(X))


NON_STRING_CATEGORIES = {
    "float32": (np.float32([0.1, 0.3, 0.2]), [make_lightgbm, make_hist_boosting]),
    "boolean": ([True, False], [make_lightgbm, make_hist_boosting]),
    "mixed": ([1, "a", 2.5], [make_lightgbm]),
    "decimal": ([decimal.Decimal("0.1"), decimal.Decimal(2)], [make_hist_boosting]),
    "interval": (pd.interval_range(0, 3), [make_hist_boosting]),
    "period": (pd.period_range("2020-01", periods=3, freq="M"), [make_hist_boosting]),
    "datetime": (pd.date_range("2020", periods=3, unit="ns"), [make_hist_boosting]),
    "time zone": (pd.date_range("2020", periods=3, tz="CET"), [make_hist_boosting]),
    "timedelta": (pd.to_timedelta([1, 2, 3], "D"), [make_hist_boosting]),
}


@pytest.mark.parametrize("name", NON_STRING_CATEGORIES)
def test_non_string_categories(name):
    categories, factories = NON_STRING_CATEGORIES[name]
    X, y = make_frame(categories, has_missing=False)
    for make_model in factories:
        model = make_model().fit(X, y)
        assert_predictions_match(BoostedTrees.from_model(model), X, model.predict(X))


def test_indistinguishable_categories_are_rejected():
    with pytest.raises(ValueError, match="same string representation"):
        BoostedTrees.from_model(make_lightgbm().fit(*make_frame([1, "1"])))
    with pytest.raises(ValueError, match="equal in float64"):
        BoostedTrees.from_model(
            make_hist_boosting().fit(*make_frame([2**60, 2**60 + 1], has_missing=False))
        )
    X, y = make_frame(["a", "b"])
    X["label"] = X["label"].astype(object).where(X["label"].notna(), None)
    with pytest.raises(ValueError, match="reads None as a category"):
        BoostedTrees.from_model(make_hist_boosting(categorical_features=["label"]).fit(X, y))


def test_catboost_mean_is_separated_from_its_variance():
    X, y = make_frame(["a", "b"], has_missing=False)
    model = make_catboost(loss_function="RMSEWithUncertainty").fit(X[["size"]], y)
    trees = BoostedTrees.from_model(model).drop_variance().rescale_to_targets(y)
    assert_predictions_match(trees, X[["size"]], model.predict(X[["size"]])[:, 0])


@pytest.mark.parametrize("cat_features", [None, ["label"]], ids=["array path", "library predict"])
def test_catboost_with_uncertainty_is_calibrated_around_its_mean(cat_features):
    X, y = make_frame(["a", "b"], has_missing=False)
    X = X if cat_features else X[["size"]]
    estimator = make_catboost(loss_function="RMSEWithUncertainty", cat_features=cat_features)
    model = jaxcp.ConformalRegressor(estimator, method="absolute", calibration="split")
    assert model.fit(X, y).predict(X).shape == y.shape
    model.set_params(estimator=FrozenEstimator(estimator.fit(X, y))).fit(X, y)
    assert model.array_path_ == (cat_features is None)
    np.testing.assert_allclose(model.predict(X), estimator.predict(X)[:, 0], atol=1e-4)


def test_interval_categories_with_missing_values():
    """HistGradientBoosting then stores the intervals' integer endpoints as floats."""
    X, y = make_frame(pd.interval_range(0, 3))
    model = make_hist_boosting().fit(X, y)
    assert_predictions_match(BoostedTrees.from_model(model), X, model.predict(X))
