import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from jaxcp import ConformalRegressor
from tests.support.regression import calibrate_forest, make_forest, make_regression_data

X, y = make_regression_data(200)
FRAME = pd.DataFrame(
    {
        "size": pd.array(np.where(X[:, 0] < 0.1, None, X[:, 0]), "Float64"),
        "town": np.array(["b", "a", None, "=c"])[np.int64(4 * X[:, 3])],
        "grade": pd.Categorical(np.where(X[:, 1] < 0.5, "low", "high")),
        "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(200), "s"),
        "new": X[:, 2] < 0.5,
    },
    index=np.arange(200) * 7,
)


@pytest.fixture(scope="module")
def model():
    return ConformalRegressor(make_forest(), method="knn", random_state=0).fit(FRAME, y)


def test_encoded_columns_match_manual_encoding(model):
    towns = FRAME["town"].map({"=c": 0, "a": 1, "b": 2}).astype(float)
    expected = np.c_[
        FRAME["size"].astype(float), towns, X[:, 1] < 0.5, np.arange(200), FRAME["new"]
    ]
    np.testing.assert_array_equal(model.encode(FRAME), np.float32(expected))


def test_columns_are_matched_by_name_in_pandas_and_polars(model):
    expected = model.predict_table(FRAME)
    assert list(expected) == ["prediction", "lower", "upper"]
    assert expected.index.equals(FRAME.index)
    np.testing.assert_array_equal(expected["prediction"], model.predict(FRAME))
    shuffled = FRAME[FRAME.columns[::-1]].assign(extra="ignored")
    pd.testing.assert_frame_equal(model.predict_table(shuffled), expected)
    polars_frame = pl.from_pandas(shuffled)
    assert model.predict_table(polars_frame).equals(pl.from_pandas(expected))
    split_model = ConformalRegressor(
        make_forest(), method="knn", calibration="split", random_state=0
    )
    from_polars = split_model.fit(pl.from_pandas(FRAME), pl.Series(y)).predict_interval(FRAME)
    np.testing.assert_array_equal(
        from_polars, split_model.fit(FRAME, y).predict_interval(polars_frame)
    )


def test_row_encoding_is_independent_of_batch(model):
    expected = model.encode(FRAME)
    for row_index in range(0, 200, 11):
        single_row = pd.DataFrame(FRAME.iloc[[row_index]].to_dict("records"))
        np.testing.assert_array_equal(model.encode(single_row), expected[[row_index]])
    with pytest.warns(UserWarning, match="'town' has values that training did not: 'unseen'"):
        assert np.isnan(model.encode(FRAME.assign(town="unseen"))[:, 1]).all()


@pytest.mark.parametrize(
    "rows, message",
    [
        (FRAME.drop(columns="town"), r"lacks the columns \['town'\]"),
        (FRAME.assign(size="big"), "'size' was of kind number"),
        (FRAME.assign(town=1), "'town' was of kind text"),
        (FRAME.assign(size=np.inf), "'size' of X holds infinity"),
        (pd.concat([FRAME, FRAME[["size"]]], axis=1), "several columns named 'size'"),
        (np.ones((2, 5)), "must be a data frame"),
    ],
)
def test_incompatible_frame_is_rejected(model, rows, message):
    with pytest.raises(ValueError, match=message):
        model.predict(rows)


def test_frozen_forest_matches_columns_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    forest = make_forest().fit(frame, y)
    model = calibrate_forest(forest, frame[list("cadb")], y)
    np.testing.assert_allclose(model.predict(frame[list("dcba")]), forest.predict(frame), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sparse_threshold", [0, 1])
def test_pipeline_matches_manual_transformation(sparse_threshold):
    def assert_original_dtypes(frame):
        assert frame.dtypes.equals(FRAME.dtypes)
        return frame

    encoder = make_column_transformer(
        (OneHotEncoder(), ["town", "grade"]),
        ("passthrough", ["new"]),
        sparse_threshold=sparse_threshold,
    )
    pipeline = make_pipeline(FunctionTransformer(assert_original_dtypes), encoder, make_forest())
    pipeline_model = ConformalRegressor(pipeline, method="absolute").fit(FRAME, y)
    encoded = encoder.fit_transform(FRAME)
    forest_model = ConformalRegressor(make_forest(), method="absolute").fit(encoded, y)
    np.testing.assert_array_equal(
        pipeline_model.predict_interval(FRAME), forest_model.predict_interval(encoded)
    )
    frozen = calibrate_forest(pipeline_model.estimator_, FRAME, y)
    np.testing.assert_array_equal(
        frozen.predict_interval(FRAME), pipeline_model.predict_interval(FRAME)
    )


def test_text_pipeline_accepts_list_of_documents():
    documents = [" ".join(["good"] * int(4 * row[3]) + ["film"]) for row in X]
    pipeline = make_pipeline(CountVectorizer(), Ridge())
    model = ConformalRegressor(pipeline, method="knn", calibration="split").fit(documents, y)
    np.testing.assert_allclose(model.predict(documents), model.estimator_.predict(documents), 1e-5)
