"""Compiles numba kernels, and calls them from a JAX program on jaxcp's thread pool."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.padding import get_valid_row_count
from jaxcp.runtime.callbacks import call_host_callback
from jaxcp.runtime.compilation.kernel_cache import enable_disk_cache, select_supported_options
from jaxcp.runtime.threads import get_thread_count, run_parallel_over_rows


def compile_kernel(function: Callable, **options: object) -> Any:
    """Compile with numba, without the GIL, with a disk cache if a directory is writable."""
    function = inspect.unwrap(function)  # numba cannot compile a type checker's wrapper
    kernel = numba.njit(function, nogil=True, error_model="numpy", forceinline=True, **options)
    enable_disk_cache(kernel)
    return kernel


def compile_inline(function: Callable) -> Any:
    """Compile a function that kernels inline. It can neither allocate nor return an array.

    Reference counting is disabled, since it costs atomic instructions for each array at every call.
    """
    options = select_supported_options(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return numba.njit(inspect.unwrap(function), error_model="numpy", forceinline=True, **options)


def get_read_only_view(array: Tensor) -> np.ndarray:
    """A read-only view, like a program's inputs. numba would recompile for a writable array."""
    view = np.asarray(array)
    if view.flags.writeable:
        view = view.view()
        view.flags.writeable = False
    return view


def call_cpu_kernel(
    kernel: Callable[..., None],
    shared: Sequence[jax.Array],
    rows: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    task_rows: tuple[int, int] | None,
    output_axis: int = 0,
) -> list[jax.Array]:
    """Call `kernel(*shared, *rows, *outputs)` on NumPy views, with a slice of rows per task.

    `task_rows` is as in `run_parallel_over_rows`, or None if `kernel` starts its own tasks.
    `output_axis` is the row axis of the outputs. Padding rows are skipped and receive the results
    of the last valid row.
    """
    max_threads, shared_count = get_thread_count(), len(shared)

    def callback(_context: object, output_buffers: Sequence, *input_buffers: object) -> None:
        valid_count, *arrays = map(np.asarray, input_buffers)
        shared_arrays, inputs = arrays[:shared_count], arrays[shared_count:]
        results = [np.asarray(buffer).swapaxes(0, output_axis) for buffer in output_buffers]
        row_count = _count_rows_to_compute(inputs, int(valid_count))

        def run_task(row_slice: slice) -> None:
            parts = (result[row_slice].swapaxes(0, output_axis) for result in results)
            kernel(*shared_arrays, *(array[row_slice] for array in inputs), *parts)

        limits = task_rows or (row_count, row_count)
        run_parallel_over_rows(run_task, row_count, limits, max_threads)
        for result in results:
            result[row_count:] = result[row_count - 1].copy()

    context_count = get_valid_row_count(len(rows[0]))
    valid_count = jnp.int32(len(rows[0]) if context_count is None else context_count)
    return call_host_callback(callback, [valid_count, *shared, *rows], outputs)


def _count_rows_to_compute(inputs: Sequence[np.ndarray], valid_count: int) -> int:
    """Return `valid_count` if the later rows are padding. Unrelated rows may match in length."""
    padded_count = len(inputs[0])
    stop = min(max(valid_count, 1), padded_count)
    is_padded = all(rows[stop - 1 : -1].tobytes() == rows[stop:].tobytes() for rows in inputs)
    return stop if is_padded else padded_count
