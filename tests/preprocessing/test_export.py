"""Exported steps give exactly scikit-learn's output on new rows, or the reason is named."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import preprocessing as steps
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from jaxcp.data.arrays import CastingPolicy
from jaxcp.data.columns import Columns
from jaxcp.training.trainers.verification import select_test_rows
from jaxcp.training.wrappers.input_encoder import InputEncoder
from tests.support.pipelines import make_listing_encoder, make_listings

pytestmark = pytest.mark.filterwarnings("ignore:Found unknown categories")

X, y = make_listings(300, seed=0)
X_new = make_listings(200, seed=1)[0].astype({"heating": object})
X_new.loc[:9, "city"], X_new.loc[5:14, "heating"], X_new.loc[20:24, "rooms"] = "Nice", "solar", 9
X_new.loc[30:34, "heating"] = np.nan
NUMBERS, LABELS = ["area", "rooms"], ["city", "heating", "rooms", "has_lift"]


def select(transformer, columns, **options):
    return make_column_transformer((transformer, columns), **options)


def export(step, rows=X, targets=y, **casting):
    table = step.fit(rows, targets).transform(rows)
    encoding = Columns.from_table(table)
    policy = CastingPolicy(keeps_float64=not casting, **casting)
    encoding = Columns(encoding.column_count, encoding.named_columns, policy)
    encoder = InputEncoder(Columns.from_table(rows), (step,), encoding, normalizes_labels=True)
    return encoder.export_steps(select_test_rows(rows, encoder))


def assert_matches_steps(encoder, rows):
    assert encoder.preprocessor, encoder.export_error
    expected = encoder.encoding.encode(encoder.transformers[0].transform(rows))
    actual = encoder.encoding.encode(encoder.preprocessor.transform(rows))
    np.testing.assert_array_equal(actual, expected)


STEPS = {
    "mixed": make_listing_encoder(uses_target=True),
    "sparse": make_listing_encoder(sparse_threshold=1),
    "infrequent": select(
        steps.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=0.12), LABELS
    ),
    "dropped": select(steps.OneHotEncoder(handle_unknown="ignore", drop="if_binary"), LABELS),
    "ordinal": select(
        steps.OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        ),
        LABELS,
    ),
    "constant label": select(
        make_pipeline(
            SimpleImputer(strategy="constant", fill_value="none", add_indicator=True),
            steps.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            steps.StandardScaler(),
        ),
        ["city"],
    ),
    "indicator": select(SimpleImputer(strategy="median", add_indicator=True), NUMBERS),
    "marker": select(SimpleImputer(missing_values=1, add_indicator=True), ["rooms"]),
    "float32": select(steps.StandardScaler(), ["age"]),
    "uncentred": select(steps.StandardScaler(with_mean=False), slice(0, 3)),
    "robust": select(steps.RobustScaler(), make_column_selector(dtype_include="number")),
    "clipped": select(steps.MinMaxScaler((-1, 2), clip=True), [0, 2]),
    "max abs": select(steps.MaxAbsScaler(), NUMBERS),
    "remainder": make_column_transformer(
        ("drop", ["id", "city", "heating"]), (PCA(), []), remainder=steps.StandardScaler()
    ),
    "weights": select("passthrough", NUMBERS).set_params(transformer_weights={"passthrough": 3}),
    "selector": make_pipeline(make_listing_encoder(), SelectKBest(f_regression, k=5)),
    "frame output": make_pipeline(
        select(steps.TargetEncoder(), ["city"], remainder="passthrough"),
        select(steps.StandardScaler(), ["targetencoder__city", "remainder__area"]),
    ).set_output(transform="pandas"),
}


@pytest.mark.parametrize("name", STEPS)
def test_exported_steps_match_scikit_learn(name):
    assert_matches_steps(export(STEPS[name]), X_new)


def test_multiclass_target_encoder_matches():
    assert_matches_steps(export(select(steps.TargetEncoder(), LABELS), X, y.round() % 3), X_new)


def test_absent_sparse_entries_are_missing_if_the_model_reads_them_so():
    encoder = export(make_listing_encoder(sparse_threshold=1), absent_is_missing=True)
    assert np.isnan(encoder.preprocessor.transform(X_new)).mean() > 0.5
    assert_matches_steps(encoder, X_new)


@pytest.mark.parametrize("dtype", [float, object])
def test_array_input_matches(dtype):
    names = ["area", "rooms" if dtype is float else "city"]
    step = make_column_transformer(
        (SimpleImputer(), [0]), (steps.OneHotEncoder(handle_unknown="ignore"), [1])
    )
    assert_matches_steps(export(step, X[names].to_numpy(dtype)), X_new[names].to_numpy(dtype))


def test_polars_input_with_nulls_matches():
    step = select(steps.OneHotEncoder(handle_unknown="ignore"), ["city", "rooms"])
    assert_matches_steps(export(step, pl.from_pandas(X)), pl.from_pandas(X_new))


def test_values_that_the_steps_reject_are_rejected():
    step = make_column_transformer(
        (steps.OneHotEncoder(), ["heating"]),
        (steps.OneHotEncoder(handle_unknown="ignore"), ["city"]),
    )
    encoder = export(step)
    assert_matches_steps(encoder, X_new[:5])
    with pytest.raises(ValueError, match="Column 'heating' has the value 'solar'"):
        encoder.preprocessor.transform(X_new[:10])
    with pytest.raises(ValueError, match="Column 'heating' has a missing value"):
        encoder.preprocessor.transform(X_new[30:])


def test_one_hot_table_grows_linearly_with_the_labels():
    rows = pd.DataFrame({"code": np.arange(300)})
    (lookup,) = export(steps.OneHotEncoder(), rows).preprocessor.lookups
    assert lookup.changed_values.shape == (302, 2)


class ShiftedScaler(steps.StandardScaler):
    def transform(self, X):
        return super().transform(X) + 1


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (select(PCA(), ["rooms", "age"]), "has a PCA"),
        (select(ShiftedScaler(), NUMBERS), "has a ShiftedScaler"),
        (select(steps.FunctionTransformer(lambda X: X + 1), NUMBERS), "of <lambda>"),
        (select(make_pipeline(steps.MinMaxScaler(), steps.OneHotEncoder()), ["rooms"]), "after"),
        (select("passthrough", ["heating"]).set_output(transform="pandas"), "unencoded"),
    ],
)
def test_unsupported_step_is_named(step, reason):
    encoder = export(step)
    assert encoder.preprocessor is None and reason in encoder.export_error


def test_inexact_export_is_discarded(monkeypatch):
    monkeypatch.setattr(steps.MaxAbsScaler, "transform", lambda self, X: X / self.scale_ + 1e-9)
    assert "differs" in export(select(steps.MaxAbsScaler(), NUMBERS)).export_error
