"""Inputs of `fit`: validation sets, metadata, column names and column dtypes."""

import json
import warnings

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
import xgboost
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor
from tests.support.boosters import (
    make_catboost,
    make_gradient_boosting,
    make_hist_boosting,
    make_lightgbm,
    make_xgboost,
)
from tests.support.regression import make_forest, make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")

X, y = make_regression_data(200)
X_val, y_val = make_regression_data(200, seed=1)
WEIGHTS = 1 + 9 * (X[:, 0] > 0.5)


def make_regressor(estimator, calibration="split"):
    return ConformalRegressor(estimator, method="absolute", calibration=calibration, random_state=0)


def make_shop_data(seed):
    generator = np.random.default_rng(seed)
    area, codes = generator.uniform(0, 5, 200), generator.integers(3, size=200)
    frame = pd.DataFrame({"area": area, "town": np.array(["Köln", "Bonn", "Ulm"])[codes]})
    return frame, 5 + area + 4 * (codes == 1) + 0.2 * generator.normal(size=200)


SHOPS, SALES = make_shop_data(0)
NEW_SHOPS, NEW_SALES = make_shop_data(1)


def compute_rmse(model, rows=NEW_SHOPS, targets=NEW_SALES):
    return np.sqrt(np.mean((model.predict(rows) - targets) ** 2))


class Recorder(Ridge):
    def fit(self, X, y, sample_weight=None, **fit_parameters):
        self.weights_, self.fit_parameters_ = sample_weight, fit_parameters
        return super().fit(X, y, sample_weight)


@pytest.mark.parametrize(
    ("parameters", "get_validation_set"),
    [
        ({"eval_set": [(X_val, y_val)]}, lambda fit_parameters: fit_parameters["eval_set"][0]),
        ({"eval_set": (X_val, y_val)}, lambda fit_parameters: fit_parameters["eval_set"][0]),
        (
            {"eval_X": (X_val,), "eval_y": (y_val,)},
            lambda fit_parameters: next(zip(*fit_parameters.values(), strict=True)),
        ),
        (
            {"recorder__X_val": X_val, "recorder__y_val": y_val},
            lambda fit_parameters: fit_parameters.values(),
        ),
    ],
)
def test_validation_set_is_transformed_like_training_data(parameters, get_validation_set):
    pipeline = make_pipeline(StandardScaler(), Recorder())
    wrapper = TransformedTargetRegressor(pipeline, func=np.arcsinh, inverse_func=np.sinh)
    scaler, recorder = make_regressor(wrapper).fit(X, y, **parameters).estimator_.regressor_
    rows, targets = get_validation_set(recorder.fit_parameters_)
    np.testing.assert_allclose(rows, scaler.transform(X_val))
    np.testing.assert_allclose(targets, np.arcsinh(y_val))


def test_each_target_receives_its_validation_column():
    targets = np.column_stack([y_val, -y_val])
    model = make_regressor(Recorder()).fit(X, np.column_stack([y, -y]), eval_set=[(X_val, targets)])
    received = [
        regressor.estimator_.fit_parameters_["eval_set"][0][1] for regressor in model.regressors_
    ]
    np.testing.assert_array_equal(np.transpose(received), targets)


def test_validation_columns_are_encoded_like_training_columns():
    rows, parameters = SHOPS.astype({"town": "category"}), {"y_val": NEW_SALES}
    booster = make_hist_boosting(max_iter=60, early_stopping=True)
    model = make_regressor(booster).fit(rows, SALES, X_val=NEW_SHOPS.iloc[:, ::-1], **parameters)
    assert model.estimator_.validation_score_[-1] > -0.1
    assert model.array_path_ and compute_rmse(model) < 0.5


def test_validation_labels_are_encoded_when_fold_lacks_class():
    labels, valid_labels = np.where(y > 2, 7, 5), np.where(y_val > 2, 7, 5)
    labels[0] = valid_labels[0] = 6
    model = ConformalClassifier(make_xgboost(xgboost.XGBClassifier), calibration=2, random_state=0)
    weights = [np.ones(200)]
    model.fit(
        X, labels, eval_set=[(X_val, valid_labels)], sample_weight_eval_set=weights, verbose=0
    )
    assert sorted(fold_model.n_classes_ for fold_model in model.estimators_) == [2, 3]
    assert all(
        min(*fold_model.evals_result_["validation_0"].values()) < 0.7
        for fold_model in model.estimators_
    )


@pytest.mark.parametrize(
    ("estimator", "parameters", "message"),
    [
        (make_xgboost(), {"base_margin": y}, "'base_margin' trains the model with an offset"),
        (make_xgboost(), {"base_margin_eval_set": [y]}, "'base_margin_eval_set'"),
        (
            make_pipeline(make_lightgbm()),
            {"lgbmregressor__init_score": y},
            "'lgbmregressor__init_score'",
        ),
        (make_catboost(), {"baseline": y}, "'baseline'"),
        (make_lightgbm(), {"eval_set": [(X[:, :2], y)]}, "In eval_set.* has 2 features"),
        (
            make_pipeline(StandardScaler(), make_catboost()),
            {"eval_set": catboost.Pool(X, y)},
            "A Pool",
        ),
        (
            GridSearchCV(make_pipeline(StandardScaler(), make_lightgbm()), {}),
            {"lgbmregressor__eval_set": [(X, y)]},
            "would skip the transformers",
        ),
    ],
)
def test_unsupported_fit_parameter_is_rejected(estimator, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_regressor(estimator).fit(X, y, **parameters)


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_search_receives_groups_weights_and_parameters(is_routing_enabled):
    with sklearn.config_context(enable_metadata_routing=is_routing_enabled):
        recorder = Recorder()
        if is_routing_enabled:
            recorder.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = GridSearchCV(make_pipeline(recorder), {"recorder__alpha": [1]}, cv=GroupKFold(2))
        parameters = {} if is_routing_enabled else {"recorder__note": "passed"}
        model = make_regressor(search, 2).fit(
            X, y, sample_weight=WEIGHTS, groups=np.arange(200) // 5, **parameters
        )
    for search in model.estimators_:
        fitted = search.best_estimator_[-1]
        assert len(fitted.weights_) == 100 and set(fitted.weights_) == {1, 10}
        assert is_routing_enabled or fitted.fit_parameters_ == {"note": "passed"}


def test_metadata_requests_of_steps_and_model_are_applied():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        forest = make_forest(random_state=0).set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, forest)
        model = make_regressor(pipeline, "auto").fit(X, y, sample_weight=WEIGHTS)
        pipeline.fit(X, y, sample_weight=WEIGHTS)
        np.testing.assert_allclose(model.estimator_[0].mean_, scaler.mean_)
        np.testing.assert_allclose(model.predict(X_val), pipeline.predict(X_val), atol=1e-5)

        aliased = make_pipeline(scaler, Recorder().set_fit_request(sample_weight="importance"))
        model = make_regressor(aliased).fit(X, y, importance=WEIGHTS)
        assert (
            set(model.estimator_[-1].weights_) == {1, 10}
            and not model.estimator_[-1].fit_parameters_
        )


def test_forest_accepts_step_prefixed_sample_weight():
    pipeline = make_pipeline(StandardScaler(), make_forest(random_state=0))
    prefixed = make_regressor(pipeline).fit(X, y, randomforestregressor__sample_weight=WEIGHTS)
    expected = make_regressor(pipeline).fit(X, y, sample_weight=WEIGHTS).predict(X_val)
    np.testing.assert_array_equal(prefixed.predict(X_val), expected)


@pytest.mark.parametrize(
    "booster",
    [
        make_lightgbm(n_estimators=40),
        make_xgboost(
            n_estimators=20, enable_categorical=True, monotone_constraints={"size [m]: net": 1}
        ),
        make_catboost(
            iterations=40, learning_rate=0.3, cat_features=[1], monotone_constraints=[1, 0]
        ),
    ],
    ids=type,
)
def test_booster_accepts_any_column_names_and_categories(booster, tmp_path):
    def convert_frame(frame):
        towns = frame["town"].map({"Köln": 0.5, "Bonn": 1.5, "Ulm": 2.5})
        return pd.DataFrame({"size [m]: net": frame["area"], 7: pd.cut(towns, range(4))})

    model = clone(make_regressor(booster, 2)).fit(convert_frame(SHOPS), SALES)
    assert compute_rmse(model, convert_frame(NEW_SHOPS)) < 0.7
    if not isinstance(booster, catboost.CatBoost):
        model.save(tmp_path / "model.jaxcp")
        assert compute_rmse(jaxcp.load(tmp_path / "model.jaxcp"), convert_frame(NEW_SHOPS)) < 0.7


def test_xgboost_distinguishes_non_ascii_categories():
    def convert_frame(frame):
        towns = frame["town"].map({"Köln": "è", "Bonn": "é", "Ulm": "ê"})
        return frame.assign(town=towns.astype("category"))

    model = make_regressor(make_xgboost(n_estimators=20, enable_categorical=True)).fit(
        convert_frame(SHOPS), SALES
    )
    assert model.array_path_ and compute_rmse(model, convert_frame(NEW_SHOPS)) < 0.7


@pytest.mark.parametrize("to_table", [np.asarray, pd.DataFrame])
def test_gradient_boosting_accepts_missing_values(to_table):
    rows = to_table(np.where(X > 0.8, np.nan, X))
    targets = 5.0 * (X[:, 0] > 0.8) + X[:, 1]
    model = make_regressor(make_gradient_boosting(learning_rate=0.5)).fit(rows, targets)
    assert model.array_path_ and compute_rmse(model, rows, targets) < 0.3


def test_histogram_booster_accepts_sparse_matrix():
    model = make_regressor(make_hist_boosting()).fit(scipy.sparse.csr_array(X), y)
    assert model.array_path_
    np.testing.assert_allclose(model.predict(X_val), model.estimator_.predict(X_val), atol=1e-5)


def test_declared_categorical_column_accepts_any_name_and_missing_values():
    def convert_frame(frame):
        frame = frame.assign(town=frame["town"].where(frame["town"] != "Bonn"))
        return frame.rename(columns={"town": "town: name"})

    booster = make_catboost(iterations=40, learning_rate=0.3, cat_features=["town: name"])
    assert (
        compute_rmse(
            make_regressor(booster).fit(convert_frame(SHOPS), SALES), convert_frame(NEW_SHOPS)
        )
        < 0.7
    )
    model = make_regressor(make_lightgbm(lightgbm.LGBMRegressor, n_estimators=40))
    model.fit(convert_frame(SHOPS), SALES, categorical_feature=["town: name"])
    assert model.array_path_ and compute_rmse(model, convert_frame(NEW_SHOPS)) < 0.7


@pytest.mark.parametrize(("declared", "expected"), [(["town"], [1]), ("from_dtype", [False, True])])
def test_forest_categorical_features_are_resolved_to_indices(declared, expected):
    class CategoricalForest(RandomForestRegressor):
        def __init__(self, categorical_features=None):
            super().__init__(10)
            self.categorical_features = categorical_features

    model = make_regressor(CategoricalForest(declared), 2)
    model.fit(SHOPS.astype({"town": "category"}), SALES)
    assert model.estimators_[0].categorical_features == expected


DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta((SHOPS["area"] * 200).round(), "D")
TIMES = pd.DataFrame(
    {
        "listed": DAYS,
        "local": DAYS.dt.tz_localize("Asia/Tokyo"),
        "month": DAYS.dt.to_period("M"),
        "waited": DAYS - DAYS.min() + pd.Timedelta("90min"),
    }
)


def get_calendar_fields(frame):
    return np.column_stack(
        [frame.listed.dt.day, frame.local.dt.day, frame.month.dt.month, frame.waited.dt.days]
    )


@pytest.mark.parametrize("steps", [[], [FunctionTransformer(get_calendar_fields)]], ids=len)
def test_iso_8601_strings_are_parsed_as_times(steps):
    model = make_regressor(make_pipeline(*steps, make_forest()) if steps else make_forest())
    model.fit(TIMES, SALES)
    text = TIMES.astype({"month": str}).to_json(orient="records", date_format="iso")
    records, expected = json.loads(text), model.encode(TIMES)
    for rows in records, pd.DataFrame(records):
        np.testing.assert_array_equal(model.encode(rows), expected)
    np.testing.assert_array_equal(model.encode(records[3]), expected[3:4])
    for invalid_fields in {"listed": "today"}, {"listed": "2024-13-01"}, {"waited": "P1M"}:
        with pytest.raises(ValueError, match="not ISO 8601"):
            model.encode(records[0] | invalid_fields)


def test_date_strings_are_parsed_in_dicts_and_polars_frames():
    model = make_regressor(make_forest()).fit(TIMES[["listed"]], SALES)
    date_strings, expected = DAYS.dt.strftime("%Y-%m-%d").tolist(), model.encode(TIMES)
    np.testing.assert_array_equal(model.encode(pl.DataFrame({"listed": date_strings})), expected)
    np.testing.assert_array_equal(model.encode({"listed": date_strings[0]}), expected[:1])


def test_unseen_later_period_is_encoded_as_larger_value():
    model = make_regressor(make_forest()).fit(TIMES[["month"]], SALES)
    later = pd.DataFrame({"month": [TIMES["month"].max() + 1]})
    assert model.encode(later)[0, 0] > model.encode(TIMES).max()


def test_unseen_label_warns_once_per_call_across_folds():
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["town"]))
    model = make_regressor(make_pipeline(encoder, Ridge()), 3).fit(SHOPS, SALES)
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as records:
            model.predict(SHOPS.assign(town="Kiel"))
        assert sum("Kiel" in str(record.message) for record in records) == 1


def test_positional_metadata_and_survival_targets_are_rejected():
    model = make_regressor(Ridge()).fit(X, y)
    with pytest.raises(TypeError, match="positional"):
        model.recalibrate(X_val, y_val, WEIGHTS)
    survival = np.rec.fromarrays([y > 2, y], names="event,time")
    for method in model.fit, model.recalibrate:
        with pytest.raises(ValueError, match="survival target"):
            method(X, survival)
