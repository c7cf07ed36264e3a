"""Means of indexed table rows over a column mask, without materializing the gathered rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Int32

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.tiles import map_tiles, wrap_rowwise
from jaxcp.runtime.cpu import call_cpu_kernel, compile_kernel
from jaxcp.runtime.dispatch import dispatch

TASK_ROWS = 256, 4096  # fewer rows do not justify a thread; more unbalance the threads


def compute_masked_means(
    table: Float[Tensor, "entries columns"],
    ids: Int[Tensor, "rows k"],
    allowed: Bool[Tensor, "rows columns"],
) -> Float[Array, "rows k"]:
    """The mean of `table[ids[i, j]]` over the non-NaN columns where `allowed[i]` is true."""

    def dispatch_means(table: Array, rows: tuple[Array, Array]) -> Array:
        return dispatch(table, *rows, reference=_compute_reference, cpu=_run_on_cpu, cuda=None)

    # Adding the mask turns excluded columns into NaN, so one NaN test drops both kinds.
    mask = jnp.where(allowed, jnp.float32(0), jnp.nan)
    return wrap_rowwise(dispatch_means)(table, (ids, mask))


def _compute_reference(
    table: Float[Array, "entries columns"],
    ids: Int[Array, "rows k"],
    mask: Float[Array, "rows columns"],
) -> Float[Array, "rows k"]:
    def compute_tile(ids: Array, mask: Array) -> Array:
        return jnp.nanmean(table[ids] + mask[:, None], axis=2)

    return map_tiles(compute_tile, ids, mask, row_bytes=4 * ids.shape[1] * table.shape[1])


def _run_on_cpu(table: Array, ids: Array, mask: Array) -> Array:
    output = jax.ShapeDtypeStruct(ids.shape, np.float32)
    return call_cpu_kernel(_fill_means, [table], [ids, mask], [output], task_rows=TASK_ROWS)[0]


@functools.partial(compile_kernel, fastmath={"reassoc"})
def _fill_means(
    table: Float32[np.ndarray, "entries columns"],
    ids: Int32[np.ndarray, "rows k"],
    mask: Float32[np.ndarray, "rows columns"],
    means: Float32[np.ndarray, "rows k"],
) -> None:
    for row in range(len(ids)):
        for slot in range(ids.shape[1]):
            entry, total, count = np.uint64(ids[row, slot]), np.float32(0), np.float32(0)
            for column in range(np.uint64(table.shape[1])):
                value = table[entry, column] + mask[row, column]
                is_number = value == value
                total += value if is_number else np.float32(0)
                count += np.float32(1) if is_number else np.float32(0)
            means[row, slot] = total / count
