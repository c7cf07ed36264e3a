"""`explain_width(grouped=True)`."""

import numpy as np
import pytest

import jaxcp
from jaxcp.estimators.width_groups import SIGNALS_BY_GROUP, group_width_factors
from tests.support.regression import make_forest, make_regression_data


@pytest.mark.slow
def test_groups_partition_the_factors_of_the_default_method():
    X, y = make_regression_data(300)
    model = jaxcp.ConformalRegressor(make_forest(), random_state=0).fit(X, y)
    X_new = 1.5 * make_regression_data(200, seed=1)[0]  # Some rows are extrapolated.
    factors, grouped = model.explain_width(X_new), model.explain_width(X_new, grouped=True)
    assert list(grouped) == [*SIGNALS_BY_GROUP, "feature values"]
    np.testing.assert_allclose(grouped.prod(axis=1), factors.prod(axis=1))
    for group, signals in SIGNALS_BY_GROUP.items():
        np.testing.assert_allclose(grouped[group], factors.filter(signals).prod(axis=1))


def test_custom_signal_keeps_its_column_and_the_product():
    by_signal = {"extrapolation": np.array([2.0]), "custom": np.array([3.0])}
    grouped = group_width_factors(by_signal, np.array([[5.0, 7.0]]))
    assert grouped["custom"] == 3 and grouped["feature values"] == 35
    assert np.prod(list(grouped.values())) == 210
