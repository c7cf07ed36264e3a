"""The logic of the CUDA kernels, in numba's simulator, and their self-tests."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier

pytest.importorskip("numba_cuda")

import jaxcp
from jaxcp.kernels.boosting import reference as boosting
from jaxcp.kernels.cuda import launch, self_test, tree_walks
from jaxcp.kernels.neighbors import NeighborIndex, search_neighbors
from jaxcp.kernels.neighbors import cuda as neighbors_cuda
from jaxcp.kernels.neighbors import reference as neighbors
from jaxcp.kernels.routing import cuda as routing_cuda
from jaxcp.kernels.routing import cuda_windows
from jaxcp.kernels.routing import reference as routing
from jaxcp.runtime import dispatch
from tests.support import simulated_gpu
from tests.support.boosters import make_catboost, make_edge_case_data, make_lightgbm, make_xgboost
from tests.support.regression import make_forest, make_regression_data, predict_per_tree

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="with a GPU, all tests use it"),
    pytest.mark.filterwarnings("error:jaxcp's GPU kernel"),
]


@pytest.fixture
def gpu(monkeypatch):
    """Install a simulated GPU, and yield the names of the kernels that programs launch."""
    launched = []

    def record_launch(kernel, *arguments):
        launched.append(kernel.name.removeprefix("jaxcp_"))
        return simulated_gpu.simulate_launch(kernel, *arguments)

    simulated_gpu.install_simulator(monkeypatch)
    monkeypatch.setattr(launch, "_call_ptx", record_launch)
    monkeypatch.setattr(dispatch, "_is_cuda_available", lambda: True)
    cache_clearers = jax.clear_caches, self_test._passes_self_test.cache_clear
    for clear_cache in cache_clearers:
        clear_cache()
    yield launched
    for clear_cache in cache_clearers:
        clear_cache()


@pytest.fixture
def unverified_gpu(gpu, monkeypatch):
    """`gpu` without self-tests, which would replace a faulty kernel with its reference."""
    monkeypatch.setattr(self_test, "_run_self_test", lambda *_: None)
    return gpu


def make_data_with_nan(row_count, feature_count):
    X, y = make_regression_data(row_count, feature_count)
    X[np.random.default_rng(1).random(X.shape) < 0.15] = np.nan
    return np.float32(X), y


def assert_matches_sklearn(model, X_new):
    forest = jaxcp.Forest.from_sklearn(model)
    leaves, moments = jax.jit(lambda f, X: (f.find_leaves(X), f.compute_moments(X)))(forest, X_new)
    np.testing.assert_array_equal(forest.leaf_nodes[leaves].T, model.apply(X_new))
    values = forest.target_scale.normalize(predict_per_tree(model, X_new))
    np.testing.assert_allclose(moments.mean[:, 0], values.mean(axis=1), atol=1e-6)
    np.testing.assert_allclose(moments.variance, values.var(axis=1), atol=1e-6)


@pytest.mark.parametrize(("feature_count", "row_count"), [(3, 1), (4, 150), (40, 20)])
def test_forest_kernels_compute_leaves_mean_and_variance(unverified_gpu, feature_count, row_count):
    X, y = make_data_with_nan(200 + row_count, feature_count)
    assert_matches_sklearn(make_forest(5).fit(X[:200], 1e4 + y[:200]), X[200:])
    assert unverified_gpu == [f"forest_leaves_{feature_count}", f"forest_offsets_{feature_count}"]


@pytest.mark.parametrize(("depth", "row_count", "multiprocessor_count"), [(None, 70, 4), (3, 9, 1)])
def test_large_batch_uses_windowed_kernels(
    unverified_gpu, monkeypatch, depth, row_count, multiprocessor_count
):
    monkeypatch.setattr(cuda_windows, "MIN_TREE_ROW_PAIRS", 0)
    monkeypatch.setattr(routing_cuda, "MIN_ROWS_TO_SORT", 0)
    monkeypatch.setattr(
        launch.DeviceProperties,
        "from_default_device",
        lambda: launch.DeviceProperties(multiprocessor_count, 2**16),
    )
    X, y = make_data_with_nan(80 + row_count, 3)
    model, X_new = make_forest(17, max_depth=depth).fit(X[:80], 1e4 + y[:80]), X[80:]
    assert_matches_sklearn(model, X_new)
    assert {name.rstrip("_0123456789") for name in unverified_gpu} == {
        "windowed_leaves",
        "windowed_offsets",
    }


def test_window_plan_is_none_when_shared_memory_is_exceeded(gpu):
    trees = jaxcp.Forest.from_sklearn(make_forest(3).fit(*make_regression_data(20))).trees
    assert cuda_windows.WindowPlan.from_trees(trees, 10**7)
    for change in {"max_node_count": 10**5}, {"n_features": 10**4}:
        assert (
            cuda_windows.WindowPlan.from_trees(dataclasses.replace(trees, **change), 10**7) is None
        )


def test_identical_tree_predictions_give_exact_mean_and_zero_variance(unverified_gpu):
    X, y = make_regression_data(30)
    forest = jaxcp.Forest.from_sklearn(make_forest(7, bootstrap=False).fit(X, y))
    moments = forest.compute_moments(np.float32(X))
    np.testing.assert_array_equal(moments.mean[:, 0], forest.target_scale.normalize(y))
    np.testing.assert_array_equal(moments.variance, 0)


@pytest.mark.parametrize("class_count", [2, 35])
def test_sorted_batch_preserves_row_order_of_probabilities(
    unverified_gpu, monkeypatch, class_count
):
    monkeypatch.setattr(routing_cuda, "MIN_ROWS_TO_SORT", 0)
    monkeypatch.setattr(tree_walks, "SATURATING_THREAD_COUNT", 0)
    X, _ = make_data_with_nan(200, 4)
    model = RandomForestClassifier(17, random_state=0).fit(X, np.arange(200) % class_count)
    actual = jaxcp.Forest.from_sklearn(model).predict(X[:50])
    np.testing.assert_allclose(actual, model.predict_proba(X[:50]), atol=1e-6)
    assert unverified_gpu == ["forest_leaves_4", f"forest_sums_4_{class_count}"]


def make_model_factories():
    X, y = make_edge_case_data(400, seed=0)
    X = np.float32(X)
    labels, X_wide = np.digitize(y, np.quantile(y, [0.3, 0.6])), make_data_with_nan(400, 60)[0]
    return {
        "categories": lambda: (make_lightgbm().fit(X, y, categorical_feature=[3]), X),
        "a tree per class": lambda: (
            make_lightgbm(LGBMClassifier, n_estimators=5).fit(X, labels),
            X,
        ),
        "classes in a leaf": lambda: (
            make_catboost(CatBoostClassifier, iterations=3).fit(X, np.arange(400) % 35),
            X,
        ),
        "many features": lambda: (make_xgboost(max_depth=6).fit(X_wide, y), X_wide),
    }


@pytest.mark.parametrize("name", make_model_factories())
def test_boosted_trees_match_library_predictions(unverified_gpu, name):
    model, X = make_model_factories()[name]()
    expected = getattr(model, "predict_proba", model.predict)(X[:16])
    actual = jaxcp.BoostedTrees.from_model(model).predict(jnp.asarray(X[:16]))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert [name[:12] for name in unverified_gpu] == ["boosted_bins", "boosted_sums"]


@pytest.mark.parametrize(
    ("reference_count", "feature_count", "row_count", "k", "active_k"),
    [
        (1, 1, 1, 1, 1),
        (33_000, 2, 2, 3, 3),  # more than one set of groups of boxes
        (300, 5, 5, 45, 20),
        (900, 2, 1, 45, 45),  # entries shift between rows of the top-k buffer
        (130, 3, 1, 130, 130),  # fewer than k references have another label
        (170, 17, 9, 2, 2),
        (100, 70, 1, 70, 66),
    ],
)
def test_neighbors_match_stable_sort(
    unverified_gpu, reference_count, feature_count, row_count, k, active_k
):
    generator = np.random.default_rng(0)
    points = np.float32(
        generator.integers(
            4 + reference_count // 300, size=(reference_count + row_count, feature_count)
        )
    )
    references, queries = points[:reference_count], points[reference_count:]
    queries[-1] = references.max(axis=0)
    labels, excluded_labels = np.arange(reference_count) % 5, 1 + np.arange(row_count) % 4
    actual = search_neighbors(
        NeighborIndex.build(references, labels), queries, excluded_labels, k=k, active_k=active_k
    )

    squared = np.square(queries[:, None] - references[None]).sum(axis=2)
    squared[excluded_labels[:, None] == labels[None]] = np.inf
    ids = np.argsort(squared, axis=1, kind="stable")[:, :k]
    nearest = np.where(np.arange(k) < active_k, np.take_along_axis(squared, ids, axis=1), np.inf)
    np.testing.assert_array_equal(actual.squared_distances, nearest)
    np.testing.assert_array_equal(actual.ids, np.where(nearest < np.inf, ids, 0))
    assert unverified_gpu == [
        f"neighbors_by_{'products' if feature_count > 16 else 'boxes'}_{feature_count}"
    ]


def test_sorted_queries_preserve_row_order_of_neighbors(unverified_gpu, monkeypatch):
    monkeypatch.setattr(neighbors_cuda, "MIN_QUERIES_TO_SORT", 0)
    points = np.float32(make_regression_data(40)[0])
    actual = search_neighbors(NeighborIndex.build(points), points[:6], k=1)
    np.testing.assert_array_equal(actual.ids[:, 0], np.arange(6))


@pytest.mark.parametrize("distance", [10, 30, 1000])
def test_tensor_core_rounding_does_not_change_neighbors(unverified_gpu, monkeypatch, distance):
    def truncate_to_tf32(factor):
        return (factor.view(jnp.uint32) >> 13 << 13).view(jnp.float32)

    monkeypatch.setattr(
        jnp,
        "matmul",
        lambda left, right, precision: truncate_to_tf32(left) @ truncate_to_tf32(right),
    )
    points = np.float32(make_regression_data(152, 17)[0])
    points[::2] += distance  # two clusters, of which one lies far from the centre
    queries, references = points[:4], points[4:]
    actual = search_neighbors(NeighborIndex.build(references), queries, k=3)
    squared = np.square(queries[:, None] - references[None]).sum(axis=2)
    np.testing.assert_array_equal(actual.ids, np.argsort(squared, axis=1)[:, :3])


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        (routing.LEAVES_SELF_TEST, [3]),
        (routing.MOMENTS_SELF_TEST, [1, 1]),
        (routing.MOMENTS_SELF_TEST, [40, 3]),
        (routing_cuda.LEAVES_SELF_TEST, [3, 16, 2, 6]),
        (routing_cuda.SUMS_SELF_TEST, [1, 16, 1, 6]),
        (boosting.BINS_SELF_TEST, []),
        (boosting.SUMS_SELF_TEST, [5, 2]),
        (neighbors.SEARCH_SELF_TEST, [1]),
        (neighbors.SEARCH_SELF_TEST, [17]),
    ],
    ids=lambda value: getattr(value, "description", None),
)
def test_correct_kernel_passes_self_test_once(gpu, kernel, sizes):
    assert kernel.get_verified(*sizes) is kernel.get_verified(*sizes) is kernel.implementation
    assert len(gpu) == len(set(gpu)) > 0


def test_jax_backend_runs_no_self_test(gpu):
    with jaxcp.backend("jax"):
        jaxcp.nearest_neighbors([[0.0], [1.0]], [[2.0]], k=1)
    assert not gpu


def call_with_corrupt_output(*arguments):
    return simulated_gpu.simulate_launch(*arguments).at[0, -1, 1].add(0.01)


CALLERS = {
    "plain": lambda forest, X: forest.predict(X),
    "jit": jax.jit(lambda forest, X: forest.predict(X)),
    "vmap in jit": jax.jit(lambda forest, X: jax.vmap(forest.predict)(X[:, None])[:, 0]),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_first_use_under_trace_runs_self_test_then_kernel(gpu, caller):
    X, y = make_regression_data(10)
    model = make_forest(3).fit(X, y)
    actual = CALLERS[caller](jaxcp.Forest.from_sklearn(model), jnp.float32(X))
    np.testing.assert_allclose(actual, model.predict(X), atol=1e-5)
    assert set(gpu) == {"forest_offsets_4"}
    assert len(gpu) > 1


@pytest.mark.parametrize("caller", ["plain", "jit"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (launch._call_ptx, "could not be launched"),  # XLA rejects the real call on a CPU
        (call_with_corrupt_output, "returned incorrect results"),
    ],
)
def test_faulty_kernel_falls_back_to_reference(gpu, monkeypatch, caller, call, message):
    monkeypatch.setattr(launch, "_call_ptx", call)
    X, y = make_regression_data(40)
    model = make_forest(3).fit(X, y)
    forest = jaxcp.Forest.from_sklearn(model)
    with pytest.warns(RuntimeWarning, match=f"a forest's means {message}") as warning_records:
        actual = CALLERS[caller](forest, jnp.float32(X))
        CALLERS[caller](forest, jnp.float32(X[:5]))
    np.testing.assert_allclose(actual, model.predict(X), atol=1e-5)
    assert len(warning_records) == 1
