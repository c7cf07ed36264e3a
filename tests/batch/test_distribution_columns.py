"""The `probabilities` and `quantiles` of `predict_file` and `jaxcp predict`."""

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest

import jaxcp
from jaxcp.batch import predict_file
from tests.cli.test_commands import run_cli
from tests.estimators.test_multioutput import X, X_new, Y, make_regressor
from tests.support.storage_fixtures import ROWS, VERSION_1_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore:Column 'colour' has values")

REGRESSOR_PATH = VERSION_1_DIRECTORY / "absolute.jaxcp"
CLASSIFIER_PATH = VERSION_1_DIRECTORY / "lac.jaxcp"


@pytest.fixture(autouse=True)
def write_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_parquet("in.parquet")


def read_output(name):
    if name.endswith(".csv"):
        return pyarrow.csv.read_csv(name).to_pandas()  # It parses floats exactly.
    return pd.read_parquet(name)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_probabilities_equal_predict_proba(output):
    run_cli("predict", CLASSIFIER_PATH, "in.parquet", "--probabilities", "--output", output)
    model, actual = jaxcp.load(CLASSIFIER_PATH), read_output(output)
    assert list(actual) == ["prediction", "set", *(f"probability_{c}" for c in model.classes_)]
    np.testing.assert_array_equal(actual.iloc[:, 2:], model.predict_proba(ROWS))


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out.csv", "--quantiles 0.9 .25 0.5"),
        ("out.parquet", "--quantiles=0.9 --quantiles 0.25 0.5"),
    ],
)
def test_quantiles_equal_predict_quantiles(output, options):
    run_cli("predict", *options.split(), REGRESSOR_PATH, "in.parquet", "--output", output)
    actual = read_output(output)
    assert list(actual)[2:] == ["upper", "quantile_0.9", "quantile_0.25", "quantile_0.5"]
    expected = jaxcp.load(REGRESSOR_PATH).predict_quantiles(ROWS, [0.9, 0.25, 0.5])
    np.testing.assert_array_equal(actual.iloc[:, 3:], expected)


@pytest.mark.slow
def test_quantiles_of_several_targets_use_categories():
    model = make_regressor().fit(X, Y, categories=(X["a"] > 0.5) * 1)
    zones = (X_new["a"] > 0.5) * 1
    X_new.assign(zone=zones).to_parquet("in.parquet")
    predict_file(model, "in.parquet", "out.csv", quantiles=np.array([0.1, 0.9]), category="zone")
    actual = read_output("out.csv").iloc[:, 6:]
    assert list(actual) == [f"{name}_quantile_{level}" for name in Y for level in (0.1, 0.9)]
    expected = model.predict_quantiles(X_new, [0.1, 0.9], categories=zones)
    np.testing.assert_array_equal(actual, expected.reshape(-1, 4))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (REGRESSOR_PATH, {"probabilities": True}, "is for a classifier"),
        (CLASSIFIER_PATH, {"quantiles": [0.5]}, "is for a regressor"),
        (REGRESSOR_PATH, {"quantiles": [5, 95]}, "quantiles must lie strictly between 0 and 1"),
        (REGRESSOR_PATH, {"confidence": [0.8, 0.9]}, "Pass one level"),
    ],
)
def test_invalid_outputs_are_rejected(path, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        predict_file(jaxcp.load(path), "in.parquet", "out.csv", **options)
    assert not (tmp_path / "out.csv").exists()
