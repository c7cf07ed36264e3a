"""Parity with crepes and MAPIE on the same scores or bootstrap samples, if installed."""

import numpy as np
import pytest
from sklearn.ensemble import BaggingRegressor
from sklearn.tree import DecisionTreeRegressor

from tests.support.regression import calibrate_forest, make_forest, make_regression_data

crepes = pytest.importorskip("crepes")
mapie = pytest.importorskip("mapie.regression")

X, y = make_regression_data(204)
X_new, y_new = make_regression_data(50, seed=1)
FOREST = make_forest(oob_score=True).fit(X, y)


@pytest.mark.parametrize("confidence", [0.5, 0.9, 0.99])
def test_absolute_intervals_match_crepes(confidence):
    expected = (
        crepes.WrapRegressor(FOREST)
        .calibrate(X, y, oob=True)
        .predict_int(X_new, confidence=confidence)
    )
    actual = calibrate_forest(FOREST, X, y).predict_interval(X_new, confidence)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_quantiles_and_cdf_match_crepes():
    reference, model = (
        crepes.WrapRegressor(FOREST).calibrate(X, y, oob=True, cps=True),
        calibrate_forest(FOREST, X, y),
    )
    expected = reference.predict_percentiles(
        X_new, lower_percentiles=[5, 25], higher_percentiles=[50, 95]
    )
    actual = model.predict_quantiles(X_new, [0.05, 0.25, 0.5, 0.95])
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    # crepes gives the test row weight 1, or a random weight, in its CDF; jaxcp gives it 1/2.
    expected = reference.predict_p(X_new, y_new, smoothing=False) - 0.5 / 205
    np.testing.assert_allclose(model.predict_cdf(X_new, y_new), expected)


def test_jackknife_plus_matches_mapie():
    forest = BaggingRegressor(DecisionTreeRegressor(max_depth=3), 30, random_state=0).fit(
        X[:, :1], y
    )
    bootstrap_samples = forest.estimators_samples_

    class FixedSubsample(mapie.regression.Subsample):
        def split(self, X, *args, **kwargs):
            return (
                (indices, np.setdiff1d(np.arange(204), indices)) for indices in bootstrap_samples
            )

    reference = mapie.JackknifeAfterBootstrapRegressor(
        forest.estimator, resampling=FixedSubsample(30)
    )
    _, expected = reference.fit_conformalize(X[:, :1], y).predict_interval(X_new[:, :1])
    actual = calibrate_forest(forest, X[:, :1], y, "jackknife+").predict_interval(X_new[:, :1])
    np.testing.assert_allclose(actual, expected[..., 0], atol=1e-4)
