"""Calls a CPU kernel directly, where an XLA program would only add copies and latency."""

from collections.abc import Callable

import jax
import numpy as np

from jaxcp.runtime.batching.batches import CPU_CHUNK_ROWS, CPU_INPUT_BYTES, LazyRows
from jaxcp.runtime.compilation.programs import is_outermost
from jaxcp.runtime.devices import check_not_forked
from jaxcp.runtime.dispatch import uses_backend_kernels


def can_run_on_host() -> bool:
    """Whether a program called here would run the CPU kernels on concrete host arrays."""
    check_not_forked()
    return _is_on_cpu() and uses_backend_kernels() and is_outermost()


def map_on_host(function: Callable[[np.ndarray], np.ndarray], rows: LazyRows) -> np.ndarray:
    """Apply a row-wise `function` in chunks. `rows` must not be empty."""
    row_count, column_count = rows.shape
    chunk_size = max(1, min(CPU_CHUNK_ROWS, CPU_INPUT_BYTES // (4 * column_count)))
    first_results = function(rows[:chunk_size])
    if row_count <= chunk_size:
        return first_results
    results = np.empty((row_count, *first_results.shape[1:]), first_results.dtype)
    results[:chunk_size] = first_results
    for start in range(chunk_size, row_count, chunk_size):
        results[start : start + chunk_size] = function(rows[start : start + chunk_size])
    return results


def _is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"
