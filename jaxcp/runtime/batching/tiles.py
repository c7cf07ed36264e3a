"""Bounds the memory of row-wise JAX code, and merges a `vmap` axis into the row axis."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxcp.runtime.batching import padding
from jaxcp.runtime.batching.sharding import mark_varying_like
from jaxcp.runtime.compilation.platforms import dispatch_by_platform
from jaxcp.runtime.compilation.programs import is_outermost, jit_with_lru_cache

CPU_TILE_BYTES = 2**22  # chosen to stay in cache
ASSUMED_DEVICE_BYTES = 2**33  # for lowering to an accelerator that is not present


@functools.cache
def get_accelerator_tile_bytes() -> int:
    """The number of bytes of accelerator memory that one tile may use."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit", ASSUMED_DEVICE_BYTES) // 16


def map_tiles(
    function: Callable,
    *rows: PyTree,
    row_bytes: int,
    cpu_bytes: int = CPU_TILE_BYTES,
    axis: int = 0,
) -> PyTree:
    """Apply a row-wise `function` in tiles that are sized for the device.

    `row_bytes` is the working memory of one row, and `axis` is the row axis of the results.
    """

    def make_branch(max_bytes: int) -> Callable:
        branch = functools.partial(map_fixed_tiles, function, max(1, max_bytes // row_bytes), axis)
        return padding.propagate_padding_context(branch)

    row_count = count_rows(rows)
    if isinstance(row_count, int) and row_count * row_bytes <= cpu_bytes:
        return function(*rows)
    on_accelerator = make_branch(get_accelerator_tile_bytes())
    return dispatch_by_platform(*rows, cpu=make_branch(cpu_bytes), default=on_accelerator)


def map_fixed_tiles(function: Callable, max_tile_size: int, axis: int, *rows: PyTree) -> PyTree:
    """Apply a row-wise `function` to tiles of at most `max_tile_size` rows."""
    row_count = count_rows(rows)
    tile_count = (row_count + max_tile_size - 1) // max_tile_size
    if not isinstance(row_count, int):  # a symbolic size, under jax.export
        tile_size = jax.core.min_dim(row_count, max_tile_size)
    elif tile_count <= 1:
        return function(*rows)
    else:
        tile_size = -(-row_count // tile_count)
    valid_count = padding.get_valid_row_count(row_count)
    index_type = jax.ShapeDtypeStruct((), jnp.result_type(int))

    @functools.partial(jax.jit, inline=True)  # traced once, for both `eval_shape` and the loop
    def compute_tile(start: Int[Array, ""]) -> PyTree:
        tile = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, tile_size), rows)
        remaining = None if valid_count is None else valid_count - start
        return padding.with_valid_row_count(function, remaining, tile_size)(*tile)

    def store_tile(tile: Int[Array, ""], results: PyTree) -> PyTree:
        # The last tile overlaps the one before.
        start = jnp.minimum(tile * tile_size, row_count - tile_size).astype(index_type.dtype)
        update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(update, results, compute_tile(start))

    def allocate_output(part: jax.ShapeDtypeStruct) -> Array:
        shape = (*part.shape[:axis], row_count, *part.shape[axis + 1 :])
        return mark_varying_like(jnp.zeros(shape, part.dtype), part)

    outputs = jax.tree.map(allocate_output, jax.eval_shape(compute_tile, index_type))
    return lax.fori_loop(0, tile_count, store_tile, outputs)


def wrap_rowwise(function: Callable, axis: int = 0) -> Callable:
    """Wrap `function(shared, rows)` so that `vmap` over `rows` makes one larger call.

    The result has no gradient. `axis` is the row axis of the results.
    """

    def call_kernel(shared: PyTree, rows: PyTree) -> PyTree:
        if is_outermost():  # JAX would recompile the kernel at each call and keep every copy.
            return _run_standalone(function, shared, rows)
        batchable = jax.custom_batching.custom_vmap(padding.propagate_padding_context(function))
        batchable.def_vmap(merge_into_rows)
        return batchable(*lax.stop_gradient((shared, rows)))

    def merge_into_rows(batch_size: int, batched: list, shared: PyTree, rows: PyTree) -> tuple:
        def broadcast_batch(is_batched: bool, array: Array) -> Array:
            return array if is_batched else jnp.broadcast_to(array, (batch_size, *array.shape))

        def split_batch_axis(array: Array) -> Array:
            shape = (*array.shape[:axis], batch_size, -1, *array.shape[axis + 1 :])
            return jnp.moveaxis(array.reshape(shape), axis, 0)

        shared_batched, rows_batched = batched
        rows = jax.tree.map(broadcast_batch, rows_batched, rows)
        if any(jax.tree.leaves(shared_batched)):
            shared = jax.tree.map(broadcast_batch, shared_batched, shared)
            results = lax.map(lambda pair: call_kernel(*pair), (shared, rows))
        else:
            merged = jax.tree.map(lambda array: lax.collapse(array, 0, 2), rows)
            results = jax.tree.map(split_batch_axis, call_kernel(shared, merged))
        return results, jax.tree.map(lambda _: True, results)

    return call_kernel


@functools.partial(jit_with_lru_cache, static_argnames="function")
def _run_standalone(function: Callable, shared: PyTree, rows: PyTree) -> PyTree:
    return function(shared, rows)


def count_rows(rows: PyTree) -> int:
    """The length of the first axis, which all arrays of the pytree share."""
    return jax.tree.leaves(rows)[0].shape[0]
