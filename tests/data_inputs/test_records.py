"""Dicts, lists of dicts and series as input rows, and `categories` given as a column name."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import jaxcp
from jaxcp.batch import predict_file
from jaxcp.evaluation import backtest
from tests.support.regression import make_forest
from tests.version_1 import sales


def make_shop_data(row_count, seed):
    frame = sales(row_count, seed)[0]
    noise = np.where(frame["colour"] == "red", 5, 0.2) * np.random.default_rng(seed).normal(
        size=row_count
    )
    return frame, frame["size"].fillna(0).to_numpy() + noise


FRAME, y = make_shop_data(200, seed=0)
NEW_FRAME, y_new = make_shop_data(60, seed=1)
RECORDS = NEW_FRAME.to_dict("records")


def make_regressor(estimator=None, **parameters):
    estimator = make_forest() if estimator is None else estimator
    return jaxcp.ConformalRegressor(estimator, method="absolute", random_state=0, **parameters)


@pytest.fixture(scope="module")
def model():
    return make_regressor().fit(FRAME, y)


@pytest.mark.parametrize(
    "rows",
    [
        RECORDS,
        NEW_FRAME.to_dict("list"),
        NEW_FRAME.to_dict(),
        dict(NEW_FRAME.items()),
        pl.from_pandas(NEW_FRAME).to_dict(),
    ],
    ids=["records", "lists", "dicts", "series", "polars"],
)
def test_dict_inputs_match_frame_predictions(model, rows):
    np.testing.assert_array_equal(model.predict_interval(rows), model.predict_interval(NEW_FRAME))


@pytest.mark.parametrize("rows", [FRAME.to_dict("records"), FRAME.to_dict("list")], ids=type)
def test_fit_on_dicts_matches_fit_on_frame(model, rows):
    fitted_model = make_regressor().fit(rows, y)
    assert fitted_model.feature_names_in_.tolist() == list(FRAME)
    np.testing.assert_array_equal(
        fitted_model.predict_interval(NEW_FRAME), model.predict_interval(NEW_FRAME)
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"extra": [1, 2]},
        dict.fromkeys(NEW_FRAME),
        {"colour": " RED", "new": 1, "size": np.float32(0.3)},
        {"sold": datetime.date(2024, 2, 1), "waited": datetime.timedelta(hours=3)},
        {"sold": datetime.datetime.fromisoformat("2024-02-01T03:00+05:00")},
    ],
)
def test_single_dict_matches_frame_without_constructing_frame(model, changes, monkeypatch):
    record = RECORDS[0] | changes
    frame = pd.DataFrame([record])
    features, interval = model.encode(frame), model.predict_interval(frame)
    series = pd.Series(record)
    monkeypatch.setattr(pd.DataFrame, "__init__", None)
    for row in (record, [record]):
        np.testing.assert_array_equal(model.encode(row), features)
        np.testing.assert_array_equal(model.predict_interval(row), interval)
    np.testing.assert_array_equal(model.predict_interval(series), interval)


def test_record_with_special_values_matches_frame_encoding(model):
    record = RECORDS[0] | {"size": pd.NA, "sold": pd.NaT, "waited": np.timedelta64(2, "h")}
    np.testing.assert_array_equal(model.encode(record), model.encode(pd.DataFrame([record])))
    with pytest.warns(UserWarning, match="'colour' has values that training did not: 'pink'"):
        assert np.isnan(model.encode(record | {"colour": "pink"})[0, 1])
    with pytest.warns(UserWarning, match=r"lack the keys \['new'\]"):
        features = model.encode(
            [RECORDS[0], {key: RECORDS[1][key] for key in list(NEW_FRAME)[:-1]}]
        )
    assert np.isnan(features[:, -1]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"size": 1}, r"lacks the columns \['colour'"),
        ([{"size": 1}] * 2, r"lacks the columns \['colour'"),
        (NEW_FRAME.iloc[0].drop("new"), r"lacks the columns \['new'"),
        (RECORDS[0] | {"size": "big"}, "'size' was of kind number"),
        (RECORDS[0] | {"size": np.inf}, "'size' of X holds infinity"),
        (RECORDS[0] | {"size": [1, 2]}, "several values under 'size', but one under 'colour'"),
        (NEW_FRAME.to_dict("list") | {"new": [True]}, "60 values under 'size', but 1 under 'new'"),
        ([RECORDS[0], None], "row 1 is a NoneType"),
    ],
)
def test_invalid_records_are_rejected(model, rows, message):
    with pytest.raises(ValueError, match=message):
        model.predict(rows)


def test_model_without_feature_names_accepts_series_and_rejects_dict():
    numeric_frame = FRAME[["size", "new"]].astype(float)
    fitted_model = make_regressor().fit(numeric_frame.to_numpy(), y)
    assert fitted_model.predict(numeric_frame.iloc[3]) == fitted_model.predict(
        numeric_frame.to_numpy()[3:4]
    )
    with pytest.raises(ValueError, match="fitted on an array"):
        fitted_model.predict(numeric_frame.iloc[3].to_dict())


def test_single_feature_model_accepts_series_as_column():
    fitted_model = make_regressor().fit(FRAME[["size"]], y)
    np.testing.assert_array_equal(
        fitted_model.predict(NEW_FRAME["size"]), fitted_model.predict(NEW_FRAME)
    )
    assert fitted_model.predict(NEW_FRAME.iloc[3]) == fitted_model.predict(NEW_FRAME)[3]


@pytest.mark.parametrize(
    "step",
    [DictVectorizer(), FunctionTransformer(lambda rows: [[len(row["colour"])] for row in rows])],
    ids=type,
)
def test_pipeline_step_for_dicts_receives_record_list(step):
    records = FRAME[["colour", "new"]].to_dict("records")
    fitted_model = make_regressor(make_pipeline(step, make_forest())).fit(records, y)
    np.testing.assert_allclose(
        fitted_model.predict(records), fitted_model.estimator_.predict(records), atol=1e-5
    )
    assert fitted_model.predict(records[5]) == fitted_model.predict(records)[5]


def test_pipeline_step_for_frames_receives_training_dtypes():
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), ["colour"]),
        (SimpleImputer(), ["size"]),
    )
    fitted_model = make_regressor(make_pipeline(transformer, make_forest())).fit(
        FRAME.to_dict("records"), y
    )
    imputed = {"colour": FRAME["colour"].mode()[0], "size": FRAME["size"].mean()}
    assert fitted_model.predict(dict.fromkeys(NEW_FRAME)) == fitted_model.predict(
        RECORDS[0] | imputed
    )


@pytest.mark.slow
def test_online_update_accepts_single_dict(model):
    dict_online = jaxcp.Online(model).update(RECORDS[0], y_new[0])
    frame_online = jaxcp.Online(model).update(NEW_FRAME[:1], y_new[:1])
    np.testing.assert_array_equal(
        dict_online.predict_table(RECORDS[1]), frame_online.predict_table(NEW_FRAME[1:2])
    )


def test_boosted_trees_accept_single_dict():
    booster = HistGradientBoostingRegressor(max_iter=5)
    fitted_model = make_regressor(booster, calibration="split").fit(
        FRAME.astype({"colour": "category"}), y
    )
    per_record_predictions = [fitted_model.predict(record)[0] for record in RECORDS[:8]]
    np.testing.assert_array_equal(per_record_predictions, fitted_model.predict(NEW_FRAME[:8]))


@pytest.fixture(scope="module")
def mondrian_model():
    return make_regressor(categories="colour").fit(FRAME, y)


@pytest.mark.slow
def test_category_column_applies_to_every_call(mondrian_model, tmp_path):
    explicit_model = make_regressor().fit(FRAME, y, categories=FRAME["colour"])
    expected = explicit_model.predict_interval(NEW_FRAME, categories=NEW_FRAME["colour"])
    mondrian_model.save(tmp_path / "model")
    for fitted_model in (
        mondrian_model,
        jaxcp.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(mondrian_model)),
    ):
        for rows in (NEW_FRAME, RECORDS, pl.from_pandas(NEW_FRAME)):
            np.testing.assert_array_equal(fitted_model.predict_interval(rows), expected)
    for row in (RECORDS[7], NEW_FRAME.iloc[7]):
        np.testing.assert_array_equal(mondrian_model.predict_interval(row), expected[7:8])
    NEW_FRAME.to_parquet(tmp_path / "in.parquet")
    predict_file(mondrian_model, tmp_path / "in.parquet", tmp_path / "out.parquet")
    np.testing.assert_array_equal(
        pd.read_parquet(tmp_path / "out.parquet")["upper"], expected[:, 1]
    )
    np.testing.assert_array_equal(
        mondrian_model.select(NEW_FRAME, above=-1),
        explicit_model.select(NEW_FRAME, above=-1, categories=NEW_FRAME["colour"]),
    )
    red_intervals = mondrian_model.predict_interval(NEW_FRAME, categories=["red"] * 60)
    assert np.diff(red_intervals).min() > 0.99 * np.diff(expected).max()


@pytest.mark.slow
def test_category_column_need_not_be_feature():
    features = ["size", "new"]
    frozen = FrozenEstimator(make_forest().fit(FRAME[features], y))
    column_model = (
        make_regressor(frozen, categories="colour").fit(FRAME, y).recalibrate(NEW_FRAME, y_new)
    )
    explicit_model = (
        make_regressor(frozen)
        .fit(FRAME, y)
        .recalibrate(NEW_FRAME, y_new, categories=NEW_FRAME["colour"])
    )
    X_test, y_test = make_shop_data(40, seed=2)
    category_arguments = {"categories": X_test["colour"]}
    np.testing.assert_array_equal(
        jaxcp.Online(column_model).update(X_test, y_test).predict_interval(X_test),
        jaxcp.Online(explicit_model)
        .update(X_test, y_test, **category_arguments)
        .predict_interval(X_test, **category_arguments),
    )
    np.testing.assert_array_equal(
        jaxcp.drift_test(column_model, X_test, y_test).evidence,
        jaxcp.drift_test(explicit_model, X_test, y_test, **category_arguments).evidence,
    )
    np.testing.assert_array_equal(
        backtest(column_model, X_test, y_test).static.answers,
        backtest(explicit_model, X_test, y_test, **category_arguments).static.answers,
    )
    assert column_model.predict(X_test[features]).shape == (40,)
    with pytest.raises(ValueError, match="lacks the column 'colour', which holds"):
        column_model.predict_interval(X_test[features])


def test_classifier_accepts_category_column_index():
    X = FRAME[["size", "new"]].to_numpy(float)
    explicit_model = jaxcp.ConformalClassifier(RandomForestClassifier(30), random_state=0)
    column_model = clone(explicit_model).set_params(categories=1).fit(X, y > 0.5)
    explicit_model.fit(X, y > 0.5, categories=X[:, 1])
    np.testing.assert_array_equal(
        column_model.predict_p_values(X), explicit_model.predict_p_values(X, categories=X[:, 1])
    )


def test_date_category_matches_across_types():
    monthly_frame = FRAME.assign(sold=FRAME["sold"].dt.to_period("M").dt.to_timestamp())
    fitted_model = make_regressor(categories="sold").fit(monthly_frame, y)
    assert fitted_model.predictor_.labels == ("2024-01-01", "2024-02-01", "2024-03-01")
    assert np.isfinite(
        fitted_model.predict_interval(RECORDS[0] | {"sold": datetime.date(2024, 2, 1)})
    ).all()


@pytest.mark.parametrize(
    ("categories", "error", "message"),
    [("town", ValueError, "lacks the column 'town'"), (("red",) * 200, TypeError, "name of one")],
)
def test_invalid_category_column_is_rejected(categories, error, message):
    with pytest.raises(error, match=message):
        make_regressor(categories=categories).fit(FRAME, y)
