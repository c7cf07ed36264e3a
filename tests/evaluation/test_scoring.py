"""CRPS, conditional and joint coverage, and `interval_scorer`."""

import pickle

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxcp
from jaxcp import evaluation
from jaxcp.evaluation import coverage_by_score, crps, interval_scorer, worst_coverage
from tests.support.regression import make_forest, make_regression_data

PERCENTILE_LEVELS = np.arange(1, 100) / 100


@pytest.mark.parametrize("y", [-1.5, 0.0, 0.7])
def test_crps_of_normal_distribution_matches_closed_form(y):
    expected = y * (2 * norm.cdf(y) - 1) + 2 * norm.pdf(y) - np.pi**-0.5
    nonuniform_levels = norm.cdf(np.linspace(3, -3, 61))
    for levels in (PERCENTILE_LEVELS, nonuniform_levels):
        assert crps([y], norm.ppf(levels)[None], levels) == pytest.approx(expected, rel=0.005)
    samples = np.random.default_rng(0).normal(size=(100, 2000))
    assert crps([y] * 100, samples) == pytest.approx(expected, rel=0.01)


def test_crps_of_samples_matches_pairwise_formula():
    y, samples = np.array([0.3, 2.0]), np.random.default_rng(0).normal(size=(2, 7))
    expected = (
        np.abs(samples - y[:, None]).mean()
        - np.abs(samples[..., None] - samples[:, None]).mean() / 2
    )
    assert crps(y, samples) == pytest.approx(expected)
    assert crps(y, [[1, 1], [1, 1]], [0.1, 0.3]) == pytest.approx(0.85)
    assert crps(y, [[-np.inf, 1], [1, 1]], [0.1, 0.3]) == np.inf


def test_worst_coverage_finds_lowest_coverage_decile():
    age = np.arange(200.0)
    y, intervals = np.where((age >= 60) & (age < 65), 9, 0), np.tile([-1, 1], (200, 1))
    table = coverage_by_score(y, intervals, age)
    assert table["coverage"].tolist() == [1, 1, 1, 0.75, 1, 1, 1, 1, 1, 1]
    assert table.loc[3, ["lowest", "highest", "rows"]].tolist() == [60, 79, 20]
    assert worst_coverage(y, intervals) == (0.975, "width", 0, 200)
    scores = pl.DataFrame({"odd": age % 2, "age": age})
    assert worst_coverage(y, intervals, scores) == (0.75, "age", 3, 20)
    with pytest.raises(ValueError, match="'town' is not numeric"):
        worst_coverage(y, intervals, {"town": ["Bern"] * len(y)})
    table_with_missing = coverage_by_score(y, intervals, np.where(y > 0, np.nan, age > 99))
    assert table_with_missing["rows"].tolist() == [95, 100, 5]


def test_multioutput_coverage_is_joint():
    intervals = np.tile([-1, 1], (4, 2, 1))
    y = [[0, 0], [0, 2], [2, 0], [1, 1]]
    assert evaluation.coverage(y, intervals) == 0.5
    assert evaluation.coverage(y, np.stack([intervals, 2 * intervals])).tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: crps([1], [1, 2]), r"shape \(rows, count\)"),
        (lambda: crps([1], [[1, 2]], [0.5]), "2 quantiles for 1 distinct"),
        (lambda: crps([1], [[1, 2]], [0.5, 0.5]), "each once"),
        (lambda: worst_coverage([1], [[0, 2]], np.ones(1)), "needs names"),
        (lambda: evaluation.coverage([[1, 2]], [[0, 2]]), "y has 2 targets"),
        (lambda: evaluation.interval_score([[1, 2]], [[[0, 2]] * 2], 0.9), "one target"),
        (lambda: interval_scorer(90), "between 0 and 1"),
        (lambda: interval_scorer(0.9)(make_forest(), [[1]], [1]), "ConformalRegressor"),
    ],
)
def test_invalid_input_raises_with_hint(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_interval_scorer_supports_pipeline_search_and_multioutput():
    X, y = make_regression_data(300)
    model = jaxcp.ConformalRegressor(jaxcp.StoredPredictions(3), method="absolute")
    pipeline = make_pipeline(
        FunctionTransformer(np.negative), model.set_params(calibration="split")
    )
    stored = [jaxcp.StoredPredictions(1), jaxcp.StoredPredictions(3)]
    search = GridSearchCV(
        pipeline, {"conformalregressor__estimator": stored}, scoring=interval_scorer(0.8), cv=2
    )
    search = pickle.loads(pickle.dumps(search.fit(-4 * X, y)))
    assert search.best_index_ == 1
    intervals = search.best_estimator_[-1].predict_interval(4 * X, 0.8)
    assert interval_scorer(0.8)(search, -4 * X, y) == -evaluation.interval_score(y, intervals, 0.8)

    single_target_scores = cross_val_score(model, 4 * X, y, scoring=interval_scorer(0.8), cv=2)
    model.set_params(estimator=jaxcp.StoredPredictions([3, 3]))
    two_target_scores = cross_val_score(
        model, 4 * X, np.c_[y, y], scoring=interval_scorer(0.8), cv=2
    )
    np.testing.assert_array_equal(two_target_scores, single_target_scores)
