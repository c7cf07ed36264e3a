"""`predict_table` with several confidences."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxcp
from tests.estimators.test_multioutput import X, X_new, Y, make_regressor
from tests.support.storage_fixtures import ROWS, VERSION_1_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore:Column 'colour' has values")

LEVELS = [0.9, 0.5]


def test_regressor_columns_match_single_confidence_tables():
    model = jaxcp.load(VERSION_1_DIRECTORY / "absolute.jaxcp")
    table = model.predict_table(ROWS, LEVELS)
    assert list(table) == ["prediction", "lower_0.9", "upper_0.9", "lower_0.5", "upper_0.5"]
    for level in LEVELS:
        expected = model.predict_table(ROWS, level)
        assert list(expected) == ["prediction", "lower", "upper"]
        np.testing.assert_allclose(
            table[["prediction", f"lower_{level}", f"upper_{level}"]], expected, rtol=1e-6
        )
    assert model.predict_table(pl.from_pandas(ROWS), np.float32(LEVELS)).columns == list(table)
    assert model.predict_table(ROWS[:0], LEVELS).shape == (0, 5)
    assert list(model.predict_table(ROWS, [0.9])) == list(table)[:3]


@pytest.mark.slow
def test_multioutput_columns_match_predict_interval():
    model = make_regressor().fit(X, Y)
    table, intervals = model.predict_table(X_new, LEVELS), model.predict_interval(X_new, LEVELS)
    assert table.shape[1] == 10
    for level, bounds in zip(LEVELS, intervals, strict=True):
        for index, name in enumerate(Y):
            actual = table[[f"{name}_lower_{level}", f"{name}_upper_{level}"]]
            np.testing.assert_array_equal(actual, bounds[:, index])


@pytest.mark.parametrize("random_state", [None, 0])
def test_classifier_columns_match_single_confidence_tables(random_state):
    model = jaxcp.load(VERSION_1_DIRECTORY.with_name("version-2") / "raps.jaxcp")
    table = model.predict_table(ROWS, LEVELS, random_state=random_state)
    set_names = ["set_size", *(f"in_set_{label}" for label in model.classes_)]
    assert table.shape[1] == 2 + len(LEVELS) * len(set_names)
    for level in LEVELS:
        expected = model.predict_table(ROWS, level, random_state=random_state)
        assert list(expected) == ["prediction", "probability", *set_names]
        expected = expected.rename(columns={name: f"{name}_{level}" for name in set_names})
        pd.testing.assert_frame_equal(table[list(expected)], expected)
