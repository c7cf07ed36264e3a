"""Runs a compiled row-wise function on any number of rows, on all devices.

A batch is split into chunks of a few fixed sizes, so that few shapes are compiled.
"""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree
from numpy.typing import DTypeLike

from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.padding import RowCount, pad_with_last_row, with_valid_row_count
from jaxcp.runtime.batching.sharding import disable_user_mesh, get_user_mesh, map_shards
from jaxcp.runtime.batching.tiles import count_rows, get_accelerator_tile_bytes, map_tiles
from jaxcp.runtime.compilation.programs import is_outermost, jit_with_lru_cache
from jaxcp.runtime.devices import check_not_forked
from jaxcp.runtime.threads import (
    defer_interrupt,
    get_thread_count,
    run_parallel_over_rows,
    run_pipelined,
)

# These sizes are untuned estimates. No result depends on them.
MIN_CHUNK_ROWS = 16
MIN_SPLIT_ROWS = 1024  # from this size, two full chunks beat one that is mostly padding
CPU_CHUNK_ROWS = 2**18  # routing sorts each chunk, and large trees benefit from many rows
CPU_CHUNK_BYTES = 2**28 if (os.cpu_count() or 1) > 8 else 2**26
CPU_INPUT_BYTES = CPU_CHUNK_BYTES // 8  # wide rows are checked and copied while still in cache
ACCELERATOR_CHUNK_ROWS = 2**20
MIN_SHARDED_CHUNK_ROWS = 2**12  # below this, copying the model costs more than sharding saves

ALIGNMENT = 64  # bytes
MIN_VALUES_TO_ALIGN = 2**18  # smaller arrays gain nothing from threads or alignment
VALUES_PER_SLICE = 2**17  # a slice stays in cache between conversion and validation

ROW_AXIS = "rows"


_REPLICATED, _BY_ROW = PartitionSpec(), PartitionSpec(ROW_AXIS)

# Postprocessing on the host takes about as long as a GPU's computation, so worker threads do it.
MAX_WORKER_COUNT = 4
MIN_ROWS_PER_WORKER = 2**18  # smaller chunks would leave a GPU partly idle


@dataclasses.dataclass(frozen=True)
class LazyRows:
    """Host rows that are converted a chunk at a time, so that no full copy is ever held."""

    shape: tuple[int, int]
    load: Callable[[Any], PyTree[np.ndarray]]
    """Takes a slice or an array of row indices."""

    def __getitem__(self, row_slice: slice) -> PyTree[np.ndarray]:
        return self.load(row_slice)


class _ChunkPlan(NamedTuple):
    chunk_size: int
    """The row count of a chunk over all devices, including padding."""
    mesh: Mesh | None
    """The devices over which each chunk is sharded, or None for a single device."""


def _plan_chunks(row_count: int, row_bytes: int, input_bytes: int) -> _ChunkPlan:
    """Choose a power of four rows per device. `row_bytes` and `input_bytes` are per row."""
    if jax.default_backend() == "cpu":
        max_rows = min(CPU_CHUNK_ROWS, CPU_CHUNK_BYTES // row_bytes, CPU_INPUT_BYTES // input_bytes)
    else:
        max_rows = min(ACCELERATOR_CHUNK_ROWS, get_accelerator_tile_bytes() // row_bytes)
    devices = jax.local_devices()
    rows_per_device = -(-row_count // len(devices))
    size = MIN_CHUNK_ROWS
    while rows_per_device > (size if size < MIN_SPLIT_ROWS else 2 * size) and 4 * size <= max_rows:
        size *= 4
    if len(devices) == 1 or size < MIN_SHARDED_CHUNK_ROWS:
        return _ChunkPlan(size, None)
    return _ChunkPlan(size * len(devices), Mesh(np.array(devices), (ROW_AXIS,)))


def slice_chunk(array: Tensor | LazyRows, row_slice: slice, chunk_size: int) -> PyTree[Tensor]:
    """The rows in `row_slice`, padded to `chunk_size`."""
    row_count = row_slice.stop - row_slice.start
    if not isinstance(array, jax.Array):
        return jax.tree.map(lambda rows: _pad_on_host(rows, chunk_size), array[row_slice])
    if row_count == chunk_size == len(array):  # Even a full slice would be a device call.
        return array
    return _slice_on_device(array, row_slice.start, row_count, chunk_size)


def _pad_on_host(rows: np.ndarray, chunk_size: int) -> np.ndarray:
    """On a CPU, XLA reads aligned arrays in place. It copies others, more slowly than NumPy."""
    if rows.size < MIN_VALUES_TO_ALIGN:
        return rows if len(rows) == chunk_size else pad_with_last_row(rows, chunk_size)
    is_aligned = rows.ctypes.data % ALIGNMENT == 0
    if len(rows) == chunk_size and (is_aligned or jax.default_backend() != "cpu"):
        return rows
    padded = allocate_aligned((chunk_size, *rows.shape[1:]), rows.dtype)
    run_over_slices(lambda row_slice: np.copyto(padded[row_slice], rows[row_slice]), rows)
    padded[len(rows) :] = rows[-1]
    return padded


@functools.partial(jit_with_lru_cache, static_argnames=("row_count", "chunk_size"))
def _slice_on_device(array: jax.Array, start: int, row_count: int, chunk_size: int) -> Tensor:
    return pad_with_last_row(lax.dynamic_slice_in_dim(array, start, row_count), chunk_size)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(byte_count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:byte_count].view(dtype).reshape(shape)


def run_over_slices(function: Callable[[slice], object], rows: np.ndarray) -> None:
    """Call `function` on cache-sized slices of `rows`, in parallel to keep up with the device."""
    slice_length = max(1, VALUES_PER_SLICE // rows[0].size)
    run_parallel_over_rows(function, len(rows), (slice_length, slice_length), get_thread_count())


@dataclasses.dataclass(frozen=True)
class _Job:
    """A function with its static arguments. Unlike partials, equal jobs share a program."""

    function: Callable
    static: tuple[tuple[str, Hashable], ...]

    def __call__(self, shared: PyTree, *rows: PyTree) -> PyTree:
        return self.function(shared, *rows, **dict(self.static))


class _Chunk(NamedTuple):
    row_slice: slice
    results: PyTree
    """Includes padding. The device may still be computing them."""


def is_traced(tree: PyTree) -> bool:
    """Whether any array of a pytree is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def take_batch_rows(rows: PyTree, indices: np.ndarray) -> PyTree:
    """Select the rows at `indices` from each array of a pytree. `LazyRows` stay lazy."""

    def take_from_array(array: np.ndarray | LazyRows) -> np.ndarray | LazyRows:
        if isinstance(array, LazyRows):
            return LazyRows((len(indices), array.shape[1]), lambda key: array.load(indices[key]))
        return array[indices]

    return jax.tree.map(take_from_array, rows)


def map_rows(
    function: Callable,
    shared: PyTree,
    *rows: PyTree,
    values_per_row: int = 0,
    postprocess: Callable = lambda results: results,
    **static: Hashable,
) -> Any:
    """Compute `postprocess(function(shared, *rows, **static))`, with one result entry per row.

    If the first of `rows` is a JAX array, so are the results. Otherwise they are NumPy arrays, and
    `postprocess` runs on the host for each chunk. `values_per_row` is a row's working memory beyond
    its inputs. `function` is the compilation cache key, so it must not be a new closure.
    """
    check_not_forked()
    job = _Job(function, tuple(static.items()))
    leaves = jax.tree.leaves(rows)
    row_count, is_on_device = leaves[0].shape[0], isinstance(leaves[0], jax.Array)
    input_bytes = 4 * sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    row_bytes = 4 * values_per_row + input_bytes

    has_tracers = not is_outermost() and is_traced((shared, rows))
    if has_tracers or (is_on_device and (row_count == 0 or get_user_mesh(leaves[0]) is not None)):
        rows = jax.tree.map(lambda leaf: leaf[:] if isinstance(leaf, LazyRows) else leaf, rows)
        return postprocess(_run_unchunked(job, row_bytes, shared, rows))

    worker_count = 0 if is_on_device else _count_workers(row_count)
    plan = _plan_chunks(row_count // max(worker_count, 1), row_bytes, input_bytes)
    if is_on_device and row_count == 1:  # Padding and slicing would take two more programs.
        plan = _ChunkPlan(1, None)
    chunks = _launch_chunks(job, shared, rows, row_count, plan)
    if is_on_device:
        parts = [chunk.results for chunk in chunks]
        is_single = row_count == plan.chunk_size and not plan.mesh
        return postprocess(parts[0] if is_single else _concatenate_chunks(parts, row_count))
    with disable_user_mesh():
        return _collect_on_host(chunks, row_count, postprocess, worker_count)


def _count_workers(row_count: int) -> int:
    """The number of threads that collect an accelerator's results. A CPU has no idle cores."""
    if row_count <= MIN_ROWS_PER_WORKER or jax.default_backend() == "cpu":
        return 0
    return min(MAX_WORKER_COUNT, get_thread_count() - 1, -(-row_count // MIN_ROWS_PER_WORKER))


@functools.partial(jit_with_lru_cache, static_argnames=("job", "row_bytes"))
def _run_unchunked(job: _Job, row_bytes: int, shared: PyTree, rows: PyTree) -> PyTree:
    """Compute all rows in one program, in tiles that are no larger than chunks."""
    row_bytes = max(row_bytes, CPU_CHUNK_BYTES // CPU_CHUNK_ROWS)

    def run_shard(shared: PyTree, rows: PyTree) -> PyTree:
        function = functools.partial(job, shared)
        if count_rows(rows) == 0:
            one_row = jax.tree.map(lambda array: pad_with_last_row(array, 1), rows)
            results = jax.eval_shape(function, *one_row)
            return jax.tree.map(lambda leaf: jnp.zeros((0, *leaf.shape[1:]), leaf.dtype), results)
        return map_tiles(function, *rows, row_bytes=row_bytes, cpu_bytes=CPU_CHUNK_BYTES)

    return map_shards(run_shard, shared, rows)


def _launch_chunks(
    job: _Job, shared: PyTree, rows: PyTree, row_count: int, plan: _ChunkPlan
) -> Iterator[_Chunk]:
    """Dispatch the chunks asynchronously, one per iteration."""
    if plan.mesh is not None:
        shared = jax.device_put(shared, NamedSharding(plan.mesh, _REPLICATED))
    run_chunk = _run_chunk if plan.chunk_size > MIN_CHUNK_ROWS else _run_small_chunk
    for start in range(0, max(row_count, 1), plan.chunk_size):
        row_slice = slice(start, min(start + plan.chunk_size, row_count))
        get_chunk = functools.partial(slice_chunk, row_slice=row_slice, chunk_size=plan.chunk_size)
        padded = jax.tree.map(get_chunk, rows)
        if plan.mesh is not None:
            padded = jax.device_put(padded, NamedSharding(plan.mesh, _BY_ROW))
        with defer_interrupt():
            results = run_chunk(job, plan.mesh, shared, padded, np.int32(row_slice.stop - start))
        yield _Chunk(row_slice, results)


def _compute_chunk(
    job: _Job, mesh: Mesh | None, shared: PyTree, rows: PyTree, valid_count: RowCount
) -> PyTree:
    def run_shard(shared: PyTree, rows: PyTree, valid_count: RowCount) -> PyTree:
        shard_size = count_rows(rows)
        start = 0 if mesh is None else shard_size * lax.axis_index(ROW_AXIS)
        return with_valid_row_count(job, valid_count - start, shard_size)(shared, *rows)

    if mesh is None:
        return run_shard(shared, rows, valid_count)
    specs = _REPLICATED, _BY_ROW, _REPLICATED
    run = jax.shard_map(run_shard, mesh=mesh, in_specs=specs, out_specs=_BY_ROW, check_vma=False)
    return run(shared, rows, valid_count)


_jit_chunk = functools.partial(jit_with_lru_cache, _compute_chunk, ("job", "mesh"))
_run_chunk, _run_small_chunk = _jit_chunk(), _jit_chunk(is_sequential=True)


@functools.partial(jit_with_lru_cache, static_argnames="row_count")
def _concatenate_chunks(parts: list[PyTree], row_count: int) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[:row_count], *parts)


def _collect_on_host(
    chunks: Iterator[_Chunk], row_count: int, postprocess: Callable, worker_count: int
) -> PyTree:
    """Load and transfer each chunk while earlier chunks are computed and postprocessed.

    Loading stays on the calling thread, since it may run a user's pipeline or model.
    """
    outputs, allocation_lock = None, threading.Lock()

    def start_transfer(chunk: _Chunk) -> _Chunk:
        # A single chunk is read immediately.
        if chunk.row_slice.stop - chunk.row_slice.start < row_count:
            jax.copy_to_host_async(chunk.results)
        return chunk

    def collect_chunk(chunk: _Chunk) -> None:
        nonlocal outputs
        length = chunk.row_slice.stop - chunk.row_slice.start
        part = postprocess(jax.tree.map(lambda array: np.asarray(array)[:length], chunk.results))
        with allocation_lock:
            if outputs is None:
                outputs = jax.tree.map(lambda a: np.empty((row_count, *a.shape[1:]), a.dtype), part)
        jax.tree.map(lambda output, array: np.copyto(output[chunk.row_slice], array), outputs, part)

    run_pipelined(collect_chunk, map(start_transfer, chunks), worker_count)
    return outputs
