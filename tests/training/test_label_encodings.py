"""Labels absent from the training rows are encoded as unseen in calibration too."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import jaxcp
from jaxcp import ConformalRegressor, StoredPredictions
from jaxcp.training.label_encodings import infer_columns
from tests.support.boosters import make_lightgbm
from tests.support.regression import is_covered, make_forest

pytestmark = pytest.mark.filterwarnings("ignore::jaxcp.data.columns.UnseenLabelWarning")

DTYPES = {
    "text": lambda labels: labels,
    "category": pd.Categorical,
    "ordered": lambda labels: pd.Categorical(labels, ordered=True),
}


class ForecastModel:
    def predict(self, X):
        return X["forecast"].to_numpy()


def make_supplier_data(row_count, seed, dtype="text"):
    """A quarter of the rows have a unique supplier and five times the noise scale."""
    generator = np.random.default_rng(seed)
    is_rare = generator.random(row_count) < 0.25
    labels = [f"s{seed}-{row}" if rare else "abc"[row % 3] for row, rare in enumerate(is_rare)]
    X = pd.DataFrame({"forecast": generator.normal(size=row_count)})
    noise = np.where(is_rare, 5, 1) * generator.normal(size=row_count)
    return X.assign(supplier=DTYPES[dtype](labels)), X.forecast.to_numpy() + noise


def make_encoder(encoder):
    return make_column_transformer((encoder, ["supplier"]), remainder="passthrough")


def make_ordinal_encoder():
    return make_encoder(OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1))


def make_regressor(estimator, calibration="split", method="absolute"):
    return ConformalRegressor(estimator, method=method, calibration=calibration, random_state=0)


def capture_calibration_split(model, X, y, monkeypatch):
    splits, calibrate = [], ConformalRegressor._calibrate

    def record_split(self, plan, split):
        splits.append(split)
        return calibrate(self, plan, split)

    monkeypatch.setattr(ConformalRegressor, "_calibrate", record_split)
    model.fit(X, y)
    return splits[0]


def test_stored_predictions_cover_with_rare_labels_and_round_trip(tmp_path):
    model = make_regressor(StoredPredictions("forecast"), method="linear").fit(
        *make_supplier_data(2000, 0)
    )
    X, y = make_supplier_data(2000, 1)
    intervals = model.predict_interval(X)
    assert 0.875 < is_covered(intervals, y).mean() < 0.93
    np.testing.assert_allclose(model.predict(X), X.forecast, atol=1e-5)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(jaxcp.load(tmp_path / "model").predict_interval(X), intervals)


@pytest.mark.slow_except(
    "estimator0-split-absolute-text",
    "estimator1-split-knn-ordered",
    "estimator5-2-absolute-category",
    "estimator8-oob-absolute-ordered",
)
@pytest.mark.parametrize(
    ("estimator", "calibration", "method", "dtype"),
    [
        (StoredPredictions("forecast"), "split", "absolute", "text"),
        (StoredPredictions("forecast"), "split", "knn", "ordered"),
        (ForecastModel(), "split", "knn", "category"),
        ([ForecastModel(), ForecastModel()], "split", "knn", "text"),
        (make_lightgbm(), "split", "absolute", "category"),
        (make_lightgbm(), 2, "absolute", "category"),
        (make_lightgbm(), [(np.arange(0, 400, 2), np.arange(1, 400, 2))], "absolute", "text"),
        (make_forest(), "split", "absolute", "ordered"),
        (make_forest(), "oob", "absolute", "ordered"),
    ],
)
def test_only_rare_labels_of_scored_rows_are_encoded_as_missing(
    estimator, calibration, method, dtype, monkeypatch
):
    X, y = make_supplier_data(400, 0, dtype)
    scored = capture_calibration_split(
        make_regressor(estimator, calibration, method), X, y, monkeypatch
    ).scored
    is_rare = ~scored.dataset.X.supplier.isin(list("abc"))
    np.testing.assert_array_equal(np.isnan(scored.features[:, 1]), is_rare)


@pytest.mark.parametrize("is_numeric", [False, True])
def test_out_of_bag_rows_get_unknown_code_of_pipeline_encoder(is_numeric, monkeypatch):
    X, y = make_supplier_data(400, 0)
    is_rare = ~X.supplier.isin(list("abc"))
    X = X.assign(supplier=X.supplier.factorize()[0]) if is_numeric else X
    model = make_regressor(make_pipeline(make_ordinal_encoder(), make_forest()), "oob")
    scored = capture_calibration_split(model, X, y, monkeypatch).scored
    np.testing.assert_array_equal(scored.features[:, 0] == -1, is_rare[scored.dataset.row_indices])


def test_ordered_categorical_keeps_code_of_unobserved_level():
    X, y = make_supplier_data(400, 0)
    sizes = pd.Categorical(np.where(y > 0, "small", "large"), ["small", "medium", "large"], True)
    model = make_regressor(make_forest()).fit(X.assign(supplier=sizes), y)
    assert model.encode(X[:1].assign(supplier="medium"))[0, 1] == 1


def test_labels_are_normalized_to_frozen_pipeline_vocabulary():
    X, y = make_supplier_data(400, 0)
    X = X.assign(supplier=np.resize(["a", "A", "b", "c"], 400))
    y = y + 20 * (X.supplier == "A")
    pipeline = make_pipeline(make_encoder(OneHotEncoder(handle_unknown="ignore")), Ridge())
    pipeline.fit(X[:200], y[:200])
    is_calibration_row = (X.index >= 200) & (X.supplier != "A")
    model = make_regressor(FrozenEstimator(pipeline)).fit(
        X[is_calibration_row], y[is_calibration_row]
    )
    expected = pipeline.predict(X[:4])
    misspelled = X[:4].assign(supplier=["a", "A", " B", "c"])
    np.testing.assert_allclose(model.predict(misspelled), expected, atol=1e-4)


def test_unfitted_steps_before_frozen_model_exclude_scored_rows(monkeypatch):
    X, y = make_supplier_data(400, 0)
    frozen = FrozenEstimator(Ridge().fit(make_ordinal_encoder().fit_transform(X), y))
    with pytest.raises(ValueError, match="Freeze the whole pipeline"):
        make_regressor(make_pipeline(make_ordinal_encoder(), frozen)).fit(
            *make_supplier_data(400, 1)
        )
    X = np.random.default_rng(0).normal(size=(400, 2))
    model = make_regressor(make_pipeline(StandardScaler(), frozen))
    is_scored = np.isin(
        np.arange(400),
        capture_calibration_split(model, X, y, monkeypatch).scored.dataset.row_indices,
    )
    np.testing.assert_allclose(model.estimator_[0].mean_, X[~is_scored].mean(axis=0))


def test_infer_columns_uses_selected_rows_and_keeps_text_kind():
    X = pd.DataFrame({"day": pd.to_datetime([0, 1, 2], unit="D"), "rooms": ["3+", 1, 2]})
    day, rooms = infer_columns(X, np.array([False, True, True])).named_columns
    assert (day.origin, rooms.kind, rooms.levels) == (86_400, "text", ("1", "2"))
