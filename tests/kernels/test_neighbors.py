import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import jaxcp
from jaxcp.kernels.masked_means import compute_masked_means
from jaxcp.kernels.neighbors import NeighborIndex, cpu, cpu_scan, nearest, search_neighbors


def select_nearest_by_sorting(distances, k):
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), order


@given(
    seed=st.integers(0, 10**6),
    reference_count=st.sampled_from([1, 33, 1500, 1500, 34_000]),
    feature_count=st.sampled_from([1, 3, 20, 77]),
    k=st.sampled_from([1, 25, 100]),
    query_count=st.sampled_from([3, 200, 600]),
)
def test_every_backend_matches_stable_sort(seed, reference_count, feature_count, k, query_count):
    generator, k = np.random.default_rng(seed), min(k, reference_count)
    # Small integers make every distance exact, and ties common.
    references, queries = (
        generator.integers(12, size=(n, feature_count)) for n in (reference_count, query_count)
    )
    expected = select_nearest_by_sorting(cdist(queries, references), k)
    index = jaxcp.ReferenceIndex.of(references)
    for name, reference_input in ("auto", references), ("auto", index), ("jax", references):
        with jaxcp.backend(name):
            distances, ids = jaxcp.nearest_neighbors(reference_input, queries, k)
        np.testing.assert_array_equal(ids, expected[1])
        np.testing.assert_allclose(distances, expected[0], rtol=1e-6)


def make_worst_case_rounding_rows(generator, shape):
    """Return rows whose 16-bit quantization errors are all close to half a step."""
    steps = np.floor(cpu_scan.QUANTIZED_NORM / np.sqrt(shape[1] + 1)) + generator.uniform(
        0.4, 0.6, shape
    )
    steps[:, 0] = np.sqrt(cpu_scan.QUANTIZED_NORM**2 - np.square(steps[:, 1:]).sum(axis=1))
    return np.where(np.arange(shape[0])[:, None] < 0.7 * shape[0], 0, steps)


ROW_GENERATORS = {
    "even": lambda generator, shape: generator.random(shape),
    "heavy tails": lambda generator, shape: generator.standard_cauchy(shape),
    "far clusters": lambda generator, shape: (
        generator.random(shape) + 1e4 * generator.integers(3, size=(shape[0], 1))
    ),
    "any size of row": lambda generator, shape: (
        generator.normal(size=shape) * 10 ** generator.uniform(-25, 19, (shape[0], 1))
    ),
    "one large feature": lambda generator, shape: generator.random(shape) * np.eye(1, shape[1]),
    "halves": make_worst_case_rounding_rows,
}


@pytest.mark.parametrize("kind", ROW_GENERATORS)
@pytest.mark.parametrize("feature_count, k", [(5, 3), (33, 40), (301, 1)])
def test_16_bit_quantization_does_not_change_neighbors(kind, feature_count, k, monkeypatch):
    monkeypatch.setattr(cpu_scan, "SPAN_BLOCKS", 8)
    generator = np.random.default_rng(feature_count)
    references, queries = (
        np.float32(ROW_GENERATORS[kind](generator, (n, feature_count))) for n in (700, 75)
    )
    references[5], queries[6] = np.nan, np.inf
    quantized = cpu.search_on_host(references, queries, k)
    monkeypatch.setattr(cpu_scan, "MIN_QUERIES_TO_QUANTIZE", np.inf)
    exact = cpu.search_on_host(references, queries, k)
    np.testing.assert_array_equal(quantized, exact)


def test_scan_and_box_search_match_bitwise_up_to_32_features(monkeypatch):
    references, queries = np.random.default_rng(0).random((2, 500, 32), np.float32)
    scanned = jaxcp.nearest_neighbors(references, queries, 7)
    monkeypatch.setattr(nearest, "MIN_QUERIES_TO_INDEX", 0)
    monkeypatch.setattr(cpu, "_is_scan_cheaper", lambda *_: False)
    np.testing.assert_array_equal(jaxcp.nearest_neighbors(references, queries, 7), scanned)


@pytest.mark.parametrize("shift, unit", [(1.7e9, 1), (0, 1e-25), (0, 1e30), (0, [1e6, 1, 0])])
def test_distances_are_accurate_for_large_offsets_and_extreme_scales(shift, unit, backend):
    references, queries = shift + np.random.default_rng(0).normal(size=(2, 200, 3)) * unit
    distances, _ = jaxcp.nearest_neighbors(references, queries, 5)
    expected = select_nearest_by_sorting(cdist(queries, references), 5)[0]
    np.testing.assert_allclose(distances, expected, atol=1e-6 * np.max(unit))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["boxes", "boxes for sorted queries", "scan"])
def test_search_excludes_references_with_query_label(strategy, backend, monkeypatch):
    monkeypatch.setattr(cpu, "MAX_CACHED_VALUES", 0 if "sorted" in strategy else np.inf)
    monkeypatch.setattr(cpu, "_is_scan_cheaper", lambda *_: strategy == "scan")
    rows = np.float32(np.random.default_rng(0).integers(5, size=(600, 2)))
    labels = np.minimum(np.arange(600, dtype=np.int32), 6)
    squared, ids = search_neighbors(NeighborIndex.build(rows, labels), rows, labels, k=10)
    masked_distances = np.where(labels[:, None] == labels, np.inf, cdist(rows, rows, "sqeuclidean"))
    expected = select_nearest_by_sorting(masked_distances, 10)
    np.testing.assert_array_equal(squared, expected[0])
    np.testing.assert_array_equal(ids, np.where(np.isfinite(expected[0]), expected[1], 0))


@pytest.mark.slow
def test_jit_vmap_and_gradients_at_zero_distance():
    rows = jnp.float32(np.random.default_rng(0).normal(size=(50, 3)))
    expected = jaxcp.nearest_neighbors(np.asarray(rows), np.asarray(rows), 4)
    search_per_row = jax.jit(jax.vmap(lambda row: jaxcp.nearest_neighbors(rows, row[None], 4)))
    np.testing.assert_array_equal(search_per_row(rows)[1][:, 0], expected[1])
    compute_gradient = jax.grad(
        lambda scale: jaxcp.nearest_neighbors(scale * rows, scale * rows, 4)[0].sum()
    )
    np.testing.assert_allclose(compute_gradient(1.0), expected[0].sum(), rtol=1e-4)


def test_invalid_input_is_rejected_and_empty_batch_is_accepted():
    rows = np.ones((5, 2))
    assert jaxcp.nearest_neighbors(rows, rows[:0], 2)[1].shape == (0, 2)
    for k in (0, 6, 1.5):
        with pytest.raises(ValueError, match="from 1 to 5"):
            jaxcp.nearest_neighbors(rows, rows, k)
    with pytest.raises(ValueError, match="same features"):
        jaxcp.nearest_neighbors(rows, rows.T, 1)
    with pytest.raises(ValueError, match="NaN, infinity"):
        jaxcp.nearest_neighbors(rows, rows * np.nan, 1)


def test_masked_means_match_numpy(backend):
    generator = np.random.default_rng(0)
    table = np.float32(np.where(generator.random((40, 9)) < 0.6, np.nan, generator.random((40, 9))))
    ids, mask = np.int32(generator.integers(40, size=(600, 3))), generator.random((600, 9)) < 0.4
    expected = np.ma.masked_invalid(np.where(mask[:, None], table[ids], np.nan)).mean(axis=2)
    assert expected.mask.any()
    means = jax.jit(compute_masked_means)(table, ids, mask)
    np.testing.assert_allclose(means, expected.filled(np.nan), rtol=1e-5)


def test_search_traces_once_per_index_capacity(backend):
    generator, traces = np.random.default_rng(0), []

    @jax.jit
    def find_neighbors(index, queries, active_k):
        traces.append(index.capacity)
        return search_neighbors(index, queries, k=40, active_k=active_k)

    for reference_count, active_k in ((130, 40), (200, 1), (256, 33), (161, 0)):
        rows = np.float32(generator.integers(9, size=(reference_count, 3)))
        squared, ids = find_neighbors(NeighborIndex.build(rows), rows[:50], np.int32(active_k))
        expected = select_nearest_by_sorting(cdist(rows[:50], rows, "sqeuclidean"), active_k)
        np.testing.assert_array_equal(squared[:, :active_k], expected[0])
        np.testing.assert_array_equal(ids[:, :active_k], expected[1])
        assert np.isposinf(squared[:, active_k:]).all() and not ids[:, active_k:].any()
    assert traces == [256]


def test_search_excludes_padding_and_restore_order_recovers_rows(backend):
    rows, labels = np.float32(np.random.default_rng(0).integers(9, size=(70, 2))), np.arange(70) % 3
    index, weights = NeighborIndex.build(rows, labels), np.float32([2, -1])
    for index_variant in (index, jax.device_put(index), jax.jit(NeighborIndex.build)(rows, labels)):
        restored = index_variant.restore_order()
        np.testing.assert_array_equal(restored.references[:70], rows)
        np.testing.assert_array_equal(restored.labels[:70], labels)
    squared, ids = jax.jit(
        lambda w: search_neighbors(index.scale_features(w), rows * w[None], k=200)
    )(weights)
    expected = select_nearest_by_sorting(cdist(rows * weights, rows * weights, "sqeuclidean"), 70)
    np.testing.assert_array_equal(ids[:, :70], expected[1])
    assert np.isposinf(squared[:, 70:]).all()
    with pytest.raises(ValueError, match=r"Pass \(rows, 2\)"):
        search_neighbors(index, rows[:, :1], k=1)


@pytest.mark.parametrize("nan_fraction", [0.3, 1])
def test_nan_rows_terminate_search_and_are_never_neighbors(nan_fraction, backend):
    generator = np.random.default_rng(0)
    rows = np.float32(np.where(generator.random((300, 2)) < nan_fraction, np.nan, 1))
    index, has_nan = NeighborIndex.build(rows), np.isnan(rows).any(axis=1)
    np.testing.assert_array_equal(index.restore_order().references[:300], rows)
    squared, ids = jax.device_get(jax.jit(lambda rows: search_neighbors(index, rows, k=5))(rows))
    assert np.isposinf(squared[has_nan]).all() and not has_nan[ids[squared < np.inf]].any()


@pytest.mark.parametrize("dtype, shift, unit", [("f4", 0, 1), ("f8", 1.7e9, 1), ("f8", 0, 1e-25)])
def test_reference_index_matches_full_sort_for_any_batch_size(dtype, shift, unit, backend):
    generator = np.random.default_rng(0)
    references, queries = (shift + unit * generator.normal(size=(2, 700, 3))).astype(dtype)
    index = jaxcp.ReferenceIndex.of(references)
    expected = select_nearest_by_sorting(cdist(queries, references), 5)
    references[:] = 0  # the index holds a copy
    distances, ids = jaxcp.nearest_neighbors(index, queries, 5)
    np.testing.assert_array_equal(ids, expected[1])
    np.testing.assert_allclose(distances, expected[0], atol=1e-6 * unit)
    for batch in (queries[:0], queries[:1], np.asfortranarray(queries[:9])):
        actual = jaxcp.nearest_neighbors(index, batch, 5)
        np.testing.assert_array_equal(actual.indices, ids[: len(batch)], strict=True)
        np.testing.assert_array_equal(actual.distances, distances[: len(batch)], strict=True)


def test_reference_index_supports_jit_and_query_gradients():
    references, queries = 1e-6 * np.random.default_rng(0).normal(size=(2, 50, 3))
    index = jaxcp.ReferenceIndex.of(references)
    offsets = queries - references[cdist(queries, references).argmin(axis=1)]

    def sum_distances(queries, index):
        return jaxcp.nearest_neighbors(index, queries, 1).distances.sum()

    value, gradient = jax.jit(jax.value_and_grad(sum_distances))(jnp.float32(queries), index)
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
    np.testing.assert_allclose(value, lengths.sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient, offsets / lengths, atol=1e-4)


def test_reference_index_rejects_invalid_input():
    rows = np.eye(5)
    index = jaxcp.ReferenceIndex.of(rows)
    for queries, k, message in (
        (rows, 6, "from 1 to 5"),
        (rows[:, :2], 1, "same features"),
        (rows * np.nan, 1, "NaN, infinity"),
        (rows * 1e30, 1, "so far from the references"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxcp.nearest_neighbors(index, queries, k)
    for references, message in (rows[0], "has shape"), (rows + np.inf, "NaN"), (rows[:0], "shape"):
        with pytest.raises(ValueError, match=message), np.errstate(invalid="ignore"):
            jaxcp.ReferenceIndex.of(references)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(jaxcp.ReferenceIndex.of)(rows)
