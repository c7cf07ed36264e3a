"""Kernels skip a chunk's padding rows where possible, without changing the results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.runtime import cpu
from jaxcp.runtime.batching.batches import ALIGNMENT, map_rows, slice_chunk
from jaxcp.runtime.batching.tiles import map_tiles, wrap_rowwise
from jaxcp.runtime.cpu import call_cpu_kernel
from jaxcp.runtime.dispatch import dispatch
from tests.support.regression import make_forest, make_regression_data

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU kernels")

COMPUTED_ROW_COUNTS = []


def double(values):
    """Double `values` with a CPU kernel that records its row count."""

    def run_kernel(values, doubled):
        COMPUTED_ROW_COUNTS.append(len(values))
        doubled[:] = 2 * values

    def run_on_cpu(values):
        output = jax.ShapeDtypeStruct(values.shape, values.dtype)
        return call_cpu_kernel(run_kernel, [], [values], [output], task_rows=(64, 64))[0]

    def dispatch_kernel(_, values):
        return dispatch(values, reference=lambda values: 2 * values, cpu=run_on_cpu, cuda=None)

    return wrap_rowwise(dispatch_kernel)(None, values)


def double_untiled(_, values):
    return double(values)


def double_in_three_tiles(_, values):
    return map_tiles(double, values, row_bytes=1, cpu_bytes=6)


@pytest.mark.parametrize(
    "function, row_count, expected_counts",
    [
        (double_untiled, 1, [1]),
        (double_untiled, 5, [5]),
        (double_untiled, 16, [16]),
        (double_in_three_tiles, 4, [4, 1, 1]),
        (double_in_three_tiles, 13, [6, 6, 3]),  # the tiles start at rows 0, 6 and 10
    ],
)
def test_kernel_receives_valid_row_count_when_rows_equal_padding(
    function, row_count, expected_counts
):
    COMPUTED_ROW_COUNTS.clear()
    assert map_rows(function, None, np.ones(row_count, np.float32)).tolist() == [2] * row_count
    assert expected_counts == COMPUTED_ROW_COUNTS


CALLERS = {
    "jit": jax.jit(double),
    "vmap of rows": jax.vmap(lambda value: double(value[None])[0]),
    "vmap of batches": lambda values: jax.vmap(double)(jnp.stack([-values, values]))[1],
    "grad": jax.grad(lambda values: (values * double(values)).sum()),
    "reversed": lambda values: double(values[::-1])[::-1],
    "reads the padding": lambda values: double(values).at[0].set(2 + 0 / double(values)[-1]),
    "other rows": lambda values: double(jnp.arange(16.0))[::-1][15 - jnp.int32(values)],
}


@pytest.mark.parametrize("caller", CALLERS)
def test_results_are_correct_under_transformations_and_across_programs(caller):
    def call(_, values, program):
        return CALLERS[caller](values)

    for program, row_count in (0, 3), (1, 9), (0, 12):
        values = np.arange(1, row_count + 1, dtype=np.float32)
        np.testing.assert_array_equal(map_rows(call, None, values, program=program), 2 * values)


@pytest.mark.slow
def test_every_kernel_of_default_method_receives_valid_row_count(monkeypatch):
    X, y = make_regression_data(100)
    model = jaxcp.ConformalRegressor(make_forest()).fit(X, y)
    counts, count_rows = set(), cpu._count_rows_to_compute

    def record_row_count(inputs, valid_count):
        counts.add(row_count := count_rows(inputs, valid_count))
        return row_count

    monkeypatch.setattr(cpu, "_count_rows_to_compute", record_row_count)
    model.predict_interval(X[:3])
    assert counts == {3}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU reads host rows in place")
@pytest.mark.parametrize("row_count", [700, 1024])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_host_chunk_is_aligned_and_padded_with_last_row(row_count, order):
    rows = np.asarray(
        np.random.default_rng(0).random((1 + row_count, 501), np.float32), order=order
    )
    chunk = slice_chunk(rows, slice(1, 1 + row_count), 1024)
    assert chunk.ctypes.data % ALIGNMENT == 0
    expected = np.pad(rows[1:], ((0, 1024 - row_count), (0, 0)), "edge")
    np.testing.assert_array_equal(chunk, expected, strict=True)
