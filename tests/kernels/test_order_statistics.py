"""The order-statistics kernels against sorting."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcp
from jaxcp.kernels.order_statistics import LeafContents, find_leaf_quantiles, select_kth_smallest


@given(
    seed=st.integers(0, 10**6), value_count=st.sampled_from([1, 40, 3000]), has_ties=st.booleans()
)
def test_kth_smallest_matches_sorting(seed, value_count, has_ties):
    generator = np.random.default_rng(seed)
    values = np.float32(generator.normal(size=(20, value_count)).round(0 if has_ties else 9))
    values[generator.random(values.shape) < 0.2] = np.inf
    values[0, :: int(value_count**0.35)] = -9  # biases the strided sample
    k = np.int32(generator.integers(1, value_count + 2, size=(20, 3)))
    expected = np.take_along_axis(np.c_[np.sort(values), np.full(20, np.inf)], k - 1, axis=1)
    for name in ("auto", "jax"):
        with jaxcp.backend(name):
            np.testing.assert_allclose(
                jax.jit(select_kth_smallest)(values, k), expected, atol=1e-37
            )


def test_kth_smallest_skips_nan(backend):
    values = np.float32([[np.nan] * 64, [np.nan, 2] * 31 + [1, 3]])
    actual = jax.jit(select_kth_smallest)(values, np.int32([[1, 2, 33, 34]] * 2))
    np.testing.assert_array_equal(actual, [[np.inf] * 4, [1, 2, 3, np.inf]])


def test_weights_multiply_draw_counts_and_zero_weight_leaves_are_skipped(backend):
    arrays = np.array([0, 1, 1, 3, 2, 2]), np.array([0, 4, 6, 6]), 4, np.array([0, 1, 0, 6.0])
    contents = LeafContents.from_ranks(*arrays)
    actual = jax.jit(find_leaf_quantiles)(
        contents, np.int32([[0, 1, 2]]), np.float32([0, 0.25, 0.26, 1])
    )
    np.testing.assert_array_equal(actual, [[1, 1, 3, 3]])
    np.testing.assert_equal(tuple(jax.device_put(contents).remove_padding()), arrays)


@pytest.mark.parametrize(
    ("ranks", "starts", "weights", "message"),
    [
        ([0, 3], [0, 2], None, "does not exist"),
        ([-1, 0], [0, 2], None, "does not exist"),
        ([0, 1], [0, 3], None, "non-decreasing from 0"),
        ([0, 1], [0, -5, 2], None, "non-decreasing from 0"),
        ([1, 0], [0, 2], None, "not sorted"),
        ([0.0, 1.0], [0, 2], None, "integer arrays"),
        ([0, 1], [0, 2], np.ones(2), "one number for each rank"),
        ([0, 1], [0, 2], np.array([1, -1.0, 1]), "negative"),
        ([0, 1], [0, 2], np.array([1, np.nan, 1]), "not finite"),
    ],
)
def test_invalid_leaf_contents_are_rejected(ranks, starts, weights, message):
    with pytest.raises(ValueError, match=message):
        LeafContents.from_ranks(np.array(ranks), np.array(starts), 3, weights)
