"""Input conversion and validation: no value is cast or dropped silently."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import jaxcp
from jaxcp import ConformalClassifier, ConformalRegressor
from jaxcp.data.arrays import CastingPolicy, to_features
from jaxcp.methods import KNN
from tests.support.regression import make_forest, make_regression_data

X, y = make_regression_data(200)
SIDES = np.array(["north", "south", "west"])[np.arange(200) % 3]
FRAME = pd.DataFrame({"side": SIDES, "size": X[:, 3]})
DAYS = np.datetime64("2024-01-01") + np.arange(200)


def fit_regressor(X, y=y, estimator=None, **arguments):
    estimator = make_forest() if estimator is None else estimator
    return ConformalRegressor(estimator, method="absolute", random_state=0).fit(X, y, **arguments)


def test_masked_array_entries_are_treated_as_missing():
    mask = X > 0.9
    masked, X_with_nan = np.ma.array(np.where(mask, -999, X), mask=mask), np.where(mask, np.nan, X)
    model = fit_regressor(masked)
    np.testing.assert_array_equal(
        model.predict(masked), fit_regressor(X_with_nan).predict(X_with_nan)
    )
    np.testing.assert_array_equal(model.forest_.predict(masked), model.forest_.predict(X_with_nan))
    with pytest.raises(ValueError, match="y contains NaN"):
        fit_regressor(X, np.ma.masked_greater(y, 4))
    with pytest.raises(ValueError, match="sample_weight must be finite"):
        fit_regressor(X, sample_weight=np.ma.masked_greater(X[:, 0], 0.9))
    with pytest.raises(ValueError, match="groups has missing"):
        fit_regressor(X, groups=np.ma.masked_equal(SIDES, "west"))


def test_forest_accepts_pandas_missing_values():
    forest = jaxcp.Forest.from_sklearn(make_forest().fit(X, y))
    nullable = pd.DataFrame(X).astype("Float64").mask(X > 0.9)
    for rows in (nullable, nullable.to_numpy()):
        np.testing.assert_array_equal(
            forest.predict(rows), forest.predict(np.where(X > 0.9, np.nan, X))
        )


@pytest.mark.parametrize(
    "call",
    [
        lambda: fit_regressor(X, pd.Series(pd.to_timedelta(np.where(y > 4, np.nan, y), unit="h"))),
        lambda: fit_regressor(X, DAYS),
        lambda: fit_regressor(X, np.array(list(DAYS), object)),
        lambda: fit_regressor(DAYS[:, None]),
        lambda: fit_regressor(X[:, :1]).predict(DAYS[:, None].astype("M8[ns]")),
        lambda: fit_regressor(X).predict_cdf(X, np.timedelta64(1, "h")),
        lambda: fit_regressor(X, sample_weight=DAYS - DAYS[0]),
    ],
)
def test_dates_and_durations_are_rejected_as_numeric_input(call):
    with pytest.raises(ValueError, match="dates or durations"):
        call()


def test_frame_time_encoding_is_independent_of_unit():
    def make_frame(unit):
        days = np.where(y > 4, np.datetime64("NaT"), DAYS).astype(f"M8[{unit}]")
        return pd.DataFrame({"day": days, "wait": days - DAYS[0]})

    features = fit_regressor(make_frame("ns")).encode(make_frame("s"))
    np.testing.assert_array_equal(features[:, 1], np.where(y > 4, np.nan, 86400 * np.arange(200)))
    np.testing.assert_array_equal(np.isnan(features[:, 0]), y > 4)


@pytest.mark.filterwarnings("error")
def test_mixed_type_labels_encode_consistently_in_any_batch():
    frame = FRAME.assign(side=np.array([1, 2, "3+", None] * 50, object))
    model = fit_regressor(frame)
    batches = [frame[:1], frame[:2].astype(int), frame.iloc[[0, 1, 3]].astype(float)]
    codes = [model.encode(batch)[:, 0] for batch in batches]
    np.testing.assert_array_equal(np.concatenate(codes), [0, 0, 1, 0, 1, np.nan])


@pytest.mark.parametrize("cell", [[1.0, 2.0], np.ones(2), {"a": 1}, (1, 2)])
def test_column_of_containers_is_rejected(cell):
    with pytest.raises(ValueError, match="'embedding' holds lists"):
        fit_regressor(FRAME.assign(embedding=[cell] * 200))


def test_column_empty_in_training_accepts_any_value():
    model = fit_regressor(FRAME.assign(note=None))
    with pytest.warns(UserWarning, match="'note' has values"):
        actual = model.predict(FRAME.assign(note="text"))
    np.testing.assert_array_equal(actual, model.predict(FRAME.assign(note=np.nan)))


def test_ordered_categories_preserve_order():
    order = ["west", "unused", "north", "south"]
    frames = (
        FRAME.assign(side=pd.Categorical(SIDES, order, ordered=True)),
        pl.from_pandas(FRAME).cast({"side": pl.Enum(order)}),
    )
    for frame in frames:
        assert fit_regressor(frame).encode(FRAME)[:3, 0].tolist() == [2, 3, 0]


ONE_HOT = FunctionTransformer(
    lambda frame: np.c_[np.asarray(frame["side"], str)[:, None] == np.unique(SIDES), frame["size"]]
)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [None, make_pipeline(ONE_HOT, make_forest())])
@pytest.mark.parametrize(
    "convert_frame",
    [pd.DataFrame, lambda frame: frame.astype({"side": "category"}), pl.from_pandas],
)
def test_labels_match_case_insensitively_and_unseen_labels_warn(estimator, convert_frame):
    model = fit_regressor(FRAME, y + 10 * (SIDES == "north"), estimator, categories=SIDES)
    case_variants = np.char.add(np.char.title(SIDES), " ")
    rows = convert_frame(FRAME.assign(side=case_variants).set_index(np.arange(200) * 3))
    actual = model.predict_interval(rows, categories=case_variants)
    np.testing.assert_array_equal(actual, model.predict_interval(FRAME, categories=SIDES))
    assert list(rows["side"][:1]) == ["North "]
    with pytest.warns(UserWarning, match="'side' has values that training did not: 'east'"):
        model.predict(convert_frame(FRAME.assign(side="east")))


def test_case_variants_distinct_in_training_remain_distinct():
    model = fit_regressor(FRAME.assign(side=["us", "US"] * 100))
    with pytest.warns(UserWarning, match="'Us'"):
        codes = model.encode(FRAME[:3].assign(side=["US", "us", "Us"]))[:, 0]
    np.testing.assert_array_equal(codes, [0, 1, np.nan])


def test_class_labels_are_normalized_to_model_classes():
    frozen = FrozenEstimator(RandomForestClassifier(30).fit(X, SIDES))
    model = ConformalClassifier(frozen, calibration="split")
    model.fit(make_regression_data(200, seed=1)[0], np.char.upper(SIDES))
    assert model.classes_.tolist() == ["north", "south", "west"]


def test_forest_scales_each_output_separately():
    forest = make_forest().fit(X, np.c_[1e9 + y, 1e-3 * y])
    actual = jaxcp.Forest.from_sklearn(forest).predict(X)
    assert (np.abs(actual - forest.predict(X)).max(axis=0) < [1e-5, 1e-8]).all()


def test_target_scale_is_robust_to_outlier():
    assert fit_regressor(X, np.r_[1e6, y[1:]]).predictor_.target_scale.unit <= 8


def test_subclass_overriding_predict_proba_is_called_directly():
    class ReversedClassifier(RandomForestClassifier):
        def predict_proba(self, X):
            return super().predict_proba(X)[:, ::-1]

    model = ConformalClassifier(ReversedClassifier(10), calibration="split").fit(X, y > 2)
    np.testing.assert_allclose(model.predict_proba(X), model.estimator_.predict_proba(X), atol=1e-6)


def test_pipeline_mixes_frozen_and_unfitted_steps():
    scaler = StandardScaler().fit(X)
    forest = make_forest().fit(scaler.transform(X), y)
    for steps in (
        (StandardScaler(), FrozenEstimator(forest)),
        (FrozenEstimator(scaler), make_forest()),
    ):
        model = fit_regressor(X, estimator=make_pipeline(*steps))
        np.testing.assert_allclose(model.predict(X), forest.predict(scaler.transform(X)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, 1 + X[:, 0]])
def test_bagging_fits_with_metadata_routing_enabled(weights):
    bagging = BaggingRegressor(n_estimators=30)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = fit_regressor(X, estimator=bagging, sample_weight=weights)
    np.testing.assert_array_equal(
        routed.predict(X), fit_regressor(X, y, bagging, sample_weight=weights).predict(X)
    )


def test_grid_search_sets_default_forest_and_method_parameters():
    grid = {"estimator__n_estimators": [30], "method__k": [3]}
    best = GridSearchCV(ConformalRegressor(method="knn"), grid, cv=2).fit(X, y).best_estimator_
    assert (best.method, best.forest_.n_trees, best.estimator.max_features) == (KNN(3), 30, 1 / 3)
    with pytest.raises(ValueError, match="Adaptive has no setting 'k'"):
        ConformalRegressor().set_params(method__k=3)


def test_recalibrate_applies_changed_limits_and_rejects_changed_bins():
    model, (rows, targets) = fit_regressor(X), make_regression_data(200, seed=1)
    model.set_params(limits=(0, None)).recalibrate(rows, targets.clip(0))
    assert model.predict_interval(rows).min() == 0
    with pytest.raises(ValueError, match="bins has changed"):
        model.set_params(bins=2).recalibrate(rows, targets.clip(0))


def test_bin_edges_are_fitted_on_rows_excluded_from_calibration():
    frozen = FrozenEstimator(make_forest().fit(*make_regression_data(100, seed=1)))
    model = ConformalRegressor(frozen, method="absolute", calibration="split", bins=2).fit(X, y)
    assert model.predictor_.calibrator.get_sample_sizes().counts.sum() == 160


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("casting", [CastingPolicy(), CastingPolicy(keeps_float64=True)])
@pytest.mark.parametrize("dtype, order", [("f4", "C"), ("f4", "F"), ("f8", "C"), ("i8", "F")])
def test_large_array_is_converted_and_validated_in_every_row(dtype, order, casting):
    rows = np.asarray(1e6 * np.random.default_rng(0).random((100_003, 7)), dtype, order=order)
    features = to_features(rows, casting=casting)
    assert features.flags.c_contiguous
    np.testing.assert_array_equal(
        features, rows.astype(casting.get_float_type(rows.dtype)), strict=True
    )
    if dtype != "i8":
        rows[-1, 5] = -np.inf if dtype == "f4" else 1e39
        with pytest.raises(ValueError, match="Feature 5 of X holds infinity or a value too large"):
            to_features(rows, casting=casting)
