import math

import jax
import numpy as np
import pytest
from sklearn.ensemble import BaggingRegressor, ExtraTreesRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.forest.training_rows import recover_leaf_weights
from jaxcp.kernels.order_statistics import LeafContents, find_leaf_quantiles
from tests.support.regression import (
    calibrate_forest,
    count_in_bag,
    make_forest,
    make_regression_data,
    predict_per_tree,
)

X, y = make_regression_data(150)
X_new, y_new = make_regression_data(60, seed=1)
WEIGHTS = 0.1 + np.random.default_rng(0).exponential(size=150)


def compute_meinshausen_quantiles(forest, X, y, queries, levels, tree_mask=True, sample_weight=1):
    counts = count_in_bag(forest, len(y)) * np.reshape(sample_weight, (-1, 1))
    same_leaf_counts = (forest.apply(queries)[:, None] == forest.apply(X)) * counts
    weights = (same_leaf_counts / same_leaf_counts.sum(axis=1, keepdims=True) * tree_mask).sum(
        axis=2
    )[:, np.argsort(y)]
    cdf = np.cumsum(weights, axis=1) / weights.sum(axis=1, keepdims=True)
    reaches_level = cdf[:, None] >= np.maximum(np.array(levels) - 1e-9, 1e-12)[:, None]
    return np.sort(y)[reaches_level.argmax(axis=2)]


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"min_samples_leaf": 5}, {"max_depth": 1}])
def test_quantiles_match_meinshausen_definition(parameters, backend):
    forest, levels = make_forest(**parameters).fit(X, y), [0, 0.05, 0.5, 0.9, 1]
    quantiles = jaxcp.quantile_forest(forest, X, y)
    np.testing.assert_array_equal(
        quantiles.predict(X_new, levels), compute_meinshausen_quantiles(forest, X, y, X_new, levels)
    )
    tree_mask = count_in_bag(forest, 150)[:, None] == 0
    expected = compute_meinshausen_quantiles(forest, X, y, X, levels, tree_mask)
    np.testing.assert_array_equal(quantiles.predict_out_of_bag(X, levels), expected)
    assert quantiles._contents.remove_padding().ranks.size == 150 * 30


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e60])
@pytest.mark.parametrize("parameters", [{"min_samples_leaf": 8}, {"max_depth": 1}])
def test_quantiles_use_sample_weight_without_bootstrap(parameters, unit, backend):
    weights, levels = unit * WEIGHTS * (np.arange(150) % 7 > 0), [0, 0.05, 0.5, 0.9, 1]
    forest = ExtraTreesRegressor(30, random_state=0, **parameters).fit(X, y, weights)
    expected = compute_meinshausen_quantiles(forest, X, y, X_new, levels, sample_weight=weights)
    assert (expected != compute_meinshausen_quantiles(forest, X, y, X_new, levels)).mean() > 0.3
    actual = jaxcp.quantile_forest(forest, X, y, sample_weight=weights).predict(X_new, levels)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("bootstrap", [True, False])
def test_quantiles_average_to_weighted_forest_prediction(bootstrap, backend):
    weights = np.where(y > np.median(y), 9.0, 1.0)
    forest = make_forest(max_depth=2, bootstrap=bootstrap).fit(X, y, weights)
    levels = (np.arange(1000) + 0.5) / 1000
    quantiles = jaxcp.quantile_forest(forest, X, y, sample_weight=weights).predict(
        X_new[:8], levels
    )
    np.testing.assert_allclose(quantiles.mean(axis=1), forest.predict(X_new[:8]), atol=0.005)


def test_leaf_weights_are_recovered_from_model_and_validated():
    def recover_weights(model, weights=None):
        return recover_leaf_weights(model, jaxcp.Forest.from_sklearn(model), np.float32(X), weights)

    model = ExtraTreesRegressor(30, min_samples_leaf=8, random_state=0)
    assert recover_weights(model.fit(X, y)) is None
    assert recover_weights(model.fit(X, y, 2.5), 2.5) is None
    model.fit(X, y, WEIGHTS)
    if hasattr(model, "_sample_weight"):  # from scikit-learn 1.9 on
        np.testing.assert_array_equal(recover_weights(model), WEIGHTS)
        model._sample_weight = None
    for invalid_weights in (None, WEIGHTS[::-1], WEIGHTS[1:], -WEIGHTS):
        with pytest.raises(ValueError, match="weight"):
            recover_weights(model, invalid_weights)


@pytest.mark.slow
def test_quantiles_use_every_row_in_leaf(backend):
    rows, targets = np.zeros((4, 1)), [3, 1, 4, 2]
    forest = make_forest(1, bootstrap=False).fit(rows, targets)
    actual = jaxcp.quantile_forest(forest, rows, targets).predict(rows[:1], [0.25, 0.5, 0.75, 1])
    np.testing.assert_array_equal(actual, [[1, 2, 3, 4]])


def test_trees_are_weighted_equally(backend):
    contents = LeafContents.from_ranks(np.arange(4), np.array([0, 1, 4, 4]), 4)
    levels = np.float32([1 / 2, 0.51, 4 / 6, 0.67, 5 / 6, 0.84])
    actual = jax.jit(find_leaf_quantiles)(contents, np.int32([[0, 1, 2]]), levels)
    np.testing.assert_array_equal(actual, [[0, 1, 1, 2, 2, 3]])


def test_quantile_forest_rejects_non_training_rows_and_invalid_levels():
    forest = make_forest().fit(X, y)
    with pytest.raises(ValueError, match="not the forest's training rows"):
        jaxcp.quantile_forest(forest, X[::-1], y[::-1])
    with pytest.raises(ValueError, match="fractions from 0 to 1"):
        jaxcp.quantile_forest(forest, X, y).predict(X, [5, 95])


@pytest.mark.parametrize("confidence", [0.6, 0.95])
def test_quantile_method_conformalizes_forest_quantiles(confidence):
    forest = make_forest(min_samples_leaf=3).fit(X, y)
    levels = [(1 - confidence) / 2, (1 + confidence) / 2]
    low, high = compute_meinshausen_quantiles(
        forest, X, y, X, levels, count_in_bag(forest, 150)[:, None] == 0
    ).T
    threshold = np.sort(np.maximum(low - y, y - high))[math.ceil(151 * confidence) - 1]
    expected = compute_meinshausen_quantiles(forest, X, y, X_new, levels) + np.array(
        [-threshold, threshold]
    )
    actual = calibrate_forest(forest, X, y, "quantile").predict_interval(X_new, confidence)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_jackknife_plus_matches_definition_per_category(backend, monkeypatch):
    forest = BaggingRegressor(n_estimators=30, random_state=0).fit(X, y)
    monkeypatch.setattr(BaggingRegressor, "fit", None)
    labels, new_labels = np.arange(150) % 2, np.arange(60) % 2
    model = jaxcp.ConformalRegressor(FrozenEstimator(forest), method="jackknife+")
    actual = model.fit(X, y, categories=labels).predict_interval(X_new, 0.8, categories=new_labels)
    p_values = model.predict_p_values(X_new, y_new, categories=new_labels)
    out_of_bag = count_in_bag(forest, 150) == 0
    weights = out_of_bag / out_of_bag.sum(axis=1, keepdims=True)
    errors = np.abs(y - (predict_per_tree(forest, X) * weights).sum(axis=1))
    for row_index, centres in enumerate(predict_per_tree(forest, X_new) @ weights.T):
        in_category = labels == new_labels[row_index]
        lower = np.sort((centres - errors)[in_category])[math.floor(76 * 0.2) - 1]
        upper = np.sort((centres + errors)[in_category])[math.ceil(76 * 0.8) - 1]
        np.testing.assert_allclose(actual[row_index], [lower, upper], atol=1e-4)
        assert (
            p_values[row_index]
            == (1 + (np.abs(y_new[row_index] - centres) <= errors)[in_category].sum()) / 76
        )
