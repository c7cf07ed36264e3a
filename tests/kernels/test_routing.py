import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import jaxcp
from jaxcp import Forest
from jaxcp.kernels.routing import cpu as routing_cpu
from jaxcp.runtime.cpu import get_read_only_view
from jaxcp.trees import packing
from tests.support.regression import make_forest, make_regression_data, predict_per_tree


def assert_matches_sklearn(model, X):
    for name in ("auto", "jax"):
        with jaxcp.backend(name):
            forest = Forest.from_sklearn(model)
            np.testing.assert_array_equal(forest.apply(X), model.apply(X))
            expected = model.predict(X)
            spread = np.ptp(model.estimators_[0].tree_.value) + 1e-7 * np.abs(expected).max()
            np.testing.assert_allclose(forest.predict(X), expected, rtol=0, atol=1e-5 * spread)


def make_threshold_rows(model, X):
    """Return rows at each split threshold, and one ULP below and above it."""
    tree = model.estimators_[0].tree_
    splits = np.flatnonzero((tree.feature >= 0) & np.isfinite(tree.threshold))
    rows = np.float32(X[tree.decision_path(np.float32(X)).tocsc().argmax(axis=0).A1[splits]])
    rows[np.arange(len(splits)), tree.feature[splits]] = tree.threshold[splits]
    return np.concatenate(
        [rows, *(np.nextafter(rows, np.float32(direction)) for direction in (-1e38, 1e38))]
    )


@given(
    seed=st.integers(0, 10**6),
    feature_count=st.sampled_from([1, 3, 8, 70]),
    row_count=st.sampled_from([1, 7, 600]),
    nan_fraction=st.sampled_from([0, 0.2]),
    model_class=st.sampled_from([ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor]),
    max_leaf_nodes=st.sampled_from([None, 9]),
)
def test_leaves_match_sklearn(
    seed, feature_count, row_count, nan_fraction, model_class, max_leaf_nodes
):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(150 + row_count, feature_count)).round(seed % 4)
    y = X[:, 0] + generator.normal(size=len(X))
    X[generator.random(X.shape) < nan_fraction] = np.nan
    model = model_class(5, max_leaf_nodes=max_leaf_nodes, random_state=seed).fit(X[:150], y[:150])
    assert_matches_sklearn(
        model, np.concatenate([X[150:], make_threshold_rows(model, X[:150])][: row_count + 1 >> 1])
    )


def test_nan_unseen_in_training_and_splits_on_missingness_alone():
    X, y = make_regression_data(200)
    X_with_nan = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)
    assert_matches_sklearn(make_forest(5).fit(X, y), np.concatenate([X_with_nan, -X_with_nan]))
    model = make_forest(5).fit(X_with_nan, np.isnan(X_with_nan[:, 0]) * 1.0)
    assert any(np.isinf(tree.tree_.threshold).any() for tree in model.estimators_)
    assert_matches_sklearn(model, np.concatenate([X_with_nan, X_with_nan * 3e38]))


def test_denormals_and_negative_zero():
    model = make_forest(3, bootstrap=False).fit([[-1.0], [1.0]], [0, 1])
    assert_matches_sklearn(model, np.float32([[1e-40], [-1e-40], [0.0], [-0.0], [1e-45]]))


def test_root_only_and_very_deep_trees():
    X = np.arange(300.0)[:, None]
    assert_matches_sklearn(make_forest(3).fit(X, np.ones(300)), X)
    deep = make_forest(2, bootstrap=False).fit(X, np.arange(300) % 2)
    assert deep.estimators_[0].get_depth() > 250
    assert_matches_sklearn(deep, X)


def test_thousands_of_features():
    X, y = make_regression_data(60, 5000)
    assert_matches_sklearn(make_forest(4, max_features=5).fit(X, y), X)


@pytest.mark.slow
def test_batch_large_enough_for_every_routing_strategy():
    X, y = make_regression_data(300)
    assert_matches_sklearn(make_forest(20).fit(X, y), make_regression_data(70_001, seed=1)[0])


@pytest.mark.parametrize("shift, unit", [(1e9, 1), (0, 1e-7), (-3, 1e30)])
def test_predictions_keep_precision_at_any_magnitude(shift, unit):
    X, y = make_regression_data(200)
    model = make_forest(10).fit(X, shift + unit * y)
    difference = Forest.from_sklearn(model).predict(X) - model.predict(X)
    assert np.abs(difference).max() < 1e-5 * unit * y.std()


def test_bagging_maps_repeated_and_shuffled_features():
    X, y = make_regression_data(200, 6)
    model = ensemble.BaggingRegressor(max_features=4, bootstrap_features=True, random_state=0)
    forest = Forest.from_sklearn(model.fit(X, y))
    np.testing.assert_allclose(forest.predict(X), model.predict(X), atol=1e-5)


def test_vector_leaves_match_sklearn(backend):
    X, y = make_regression_data(200)
    multioutput_model = make_forest(8).fit(X, np.c_[y, -2 * y])
    np.testing.assert_allclose(
        Forest.from_sklearn(multioutput_model).predict(X), multioutput_model.predict(X), atol=1e-5
    )
    labels = np.array(list("abc"))[np.digitize(y, [1, 5.2])]
    for model_class in (ensemble.RandomForestClassifier, ensemble.BaggingClassifier):
        model = model_class(n_estimators=8, max_samples=20, random_state=0).fit(X, labels)
        probabilities = Forest.from_sklearn(model).predict(X)
        np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"max_samples": 0.5}])
def test_out_of_bag_predictions_match_sklearn(parameters, backend):
    X, y = make_regression_data(200)
    model = make_forest(oob_score=True, **parameters).fit(X, y)
    forest = Forest.from_sklearn(model)
    np.testing.assert_allclose(forest.predict_out_of_bag(X), model.oob_prediction_, atol=1e-5)
    np.testing.assert_allclose(forest.predict_trees(X), predict_per_tree(model, X), atol=1e-5)


def test_predictions_are_independent_of_input_container():
    X, y = make_regression_data(100)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = make_forest(5).fit(frame, y)
    forest = Forest.from_sklearn(model)
    expected = forest.predict(X)
    for rows in (np.asfortranarray(X), X.tolist(), scipy.sparse.csc_array(X), frame[list("dbca")]):
        np.testing.assert_array_equal(forest.predict(rows), expected)
    on_device = forest.predict(jnp.float32(X))
    assert isinstance(on_device, jax.Array)
    np.testing.assert_allclose(on_device, expected, atol=1e-5)
    assert forest.predict(X[:0]).shape == forest.predict(jnp.zeros((0, 4))).shape == (0,)
    with pytest.raises(ValueError, match=r"lacks the columns \['d'\]"):
        forest.predict(frame[list("abc")])


def test_unsupported_models_are_rejected():
    X, y = make_regression_data(50)
    for model in (ensemble.GradientBoostingRegressor(), ensemble.BaggingRegressor(Ridge())):
        with pytest.raises(TypeError, match=type(model).__name__):
            Forest.from_sklearn(model.fit(X, y))
    with pytest.raises(TypeError, match="DecisionTreeRegressor"):
        Forest.from_sklearn(DecisionTreeRegressor().fit(X, y))
    with pytest.raises(NotFittedError):
        Forest.from_sklearn(make_forest())
    with pytest.raises(ValueError, match="several labels"):
        Forest.from_sklearn(ensemble.RandomForestClassifier(2).fit(X, np.c_[y > 1, y > 2]))


def test_categorical_splits_are_rejected():
    if "categorical_features" not in make_forest().get_params():
        pytest.skip("this scikit-learn has no categorical splits")
    X, y = make_regression_data(50)
    model = make_forest(2, categorical_features=[0]).fit((X * 4).round(), y)
    with pytest.raises(ValueError, match="categorical splits"):
        Forest.from_sklearn(model)


def test_size_limits_are_enforced(monkeypatch):
    X, y = make_regression_data(300)
    with pytest.raises(ValueError, match="1,048,576 features, past the limit"):
        jaxcp.ConformalRegressor().fit(scipy.sparse.eye_array(3, 2**20), y[:3])
    with pytest.raises(ValueError, match="4,097 classes"):
        jaxcp.ConformalClassifier().fit(np.zeros((8194, 1)), np.arange(8194) // 2)
    monkeypatch.setattr(packing, "LINK_BITS", 8)
    with pytest.raises(ValueError, match="nodes on one level"):
        Forest.from_sklearn(make_forest(2).fit(X, y))


@pytest.mark.parametrize("value", [np.inf, -1e39])
def test_infinite_features_are_rejected(value):
    X, y = make_regression_data(50)
    forest = Forest.from_sklearn(make_forest(2).fit(X, y))
    X[7, 2] = value
    with pytest.raises(ValueError, match="Feature 2 of X holds infinity"):
        forest.predict(X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature_count, nan_fraction, output_count", [(3, 0, 1), (5, 0.2, 5), (200, 0.1, 2)]
)
def test_predictions_are_identical_in_small_and_sorted_batches(
    feature_count, nan_fraction, output_count
):
    generator = np.random.default_rng(feature_count)
    X = generator.normal(size=(5000, feature_count)).round(2)
    y = X[:, :1] + generator.normal(size=(len(X), output_count))
    X[generator.random(X.shape) < nan_fraction] = np.nan
    model = make_forest(9, max_features=2).fit(X[:1500], y[:1500].squeeze())
    forest = Forest.from_sklearn(model)
    np.testing.assert_array_equal(forest.apply(X), model.apply(X))
    batch_predictions = forest.predict(X)
    np.testing.assert_allclose(batch_predictions, model.predict(X), atol=1e-5)
    for row_count in (1, 7, 64, 65, 300):
        np.testing.assert_array_equal(
            forest.predict(X[-row_count:]), batch_predictions[-row_count:], strict=True
        )


def test_rows_are_ordered_by_leaf_when_leaf_count_exceeds_16_bits():
    X = np.random.default_rng(0).random((70_000, 1), np.float32)
    trees = Forest.from_sklearn(make_forest(1, bootstrap=False).fit(X, X[:, 0])).trees
    roots = np.zeros(routing_cpu.MIN_TREES_TO_SORT, np.uint32)
    order = routing_cpu._order_rows(*map(get_read_only_view, (trees.nodes, roots, X)), threads=2)
    assert np.array_equal(np.sort(order), np.arange(len(X)))
    assert np.abs(X[order] - np.sort(X, axis=0)).max() < 1e-3


def test_multi_chunk_batch_preserves_row_order(monkeypatch):
    X = np.random.default_rng(0).random((250, 3))
    model = ensemble.RandomForestRegressor(5, random_state=0).fit(X, X[:, 0])
    monkeypatch.setattr("jaxcp.runtime.host.CPU_CHUNK_ROWS", 100)
    np.testing.assert_allclose(Forest.from_sklearn(model).predict(X), model.predict(X), atol=1e-6)
