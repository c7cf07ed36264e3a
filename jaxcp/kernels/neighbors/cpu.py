"""Neighbour search on a CPU: visits bounding boxes nearest first, until the rest are too far.

If the boxes prune little, as with many features, `cpu_scan` is used instead.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float32, Int32
from numpy import float32, int32, uint32, uint64

from jaxcp.kernels import simd
from jaxcp.kernels.neighbors import cpu_scan
from jaxcp.kernels.neighbors import cpu_top_k as top_k
from jaxcp.kernels.neighbors.cpu_top_k import INF, TopKBuffer
from jaxcp.kernels.neighbors.index import NO_LABEL, NeighborIndex, order_spatially
from jaxcp.kernels.simd import WIDTH, Vector
from jaxcp.runtime.cpu import call_cpu_kernel, compile_inline, compile_kernel, get_read_only_view
from jaxcp.runtime.threads import get_thread_count, run_parallel_over_rows

TASK_ROWS = 2**12  # more would unbalance the threads
MAX_CACHED_VALUES = 2**19  # with more reference values, queries are sorted to reuse blocks
SORTED_TASK_ROWS = 2**15  # queries that are sorted together reuse more blocks
MIN_TASK_PRODUCTS = 2**20  # fewer do not justify waking a thread
MIN_QUERIES_TO_SORT = 128
SAMPLE_SIZE = 8  # queries that search by boxes first, to estimate the pruning rate
SCAN_SETUP_COST = 200_000  # nanoseconds; overestimated, so small fits never compile the scan
ORDERED_BLOCKS = 8  # visited nearest first; the radius is then tight enough for any order
ALL_LANES = uint32(0xFFFFFFFF)
MAX_DISTANCE = np.finfo(float32).max

Queries: TypeAlias = Float32[np.ndarray, "rows features"]
Blocks: TypeAlias = Float32[np.ndarray, "blocks features 32"]
Boxes: TypeAlias = Float32[np.ndarray, "_ 2 features 32"]


class _References(NamedTuple):
    """The fields of a `NeighborIndex`, without the blocks that hold only padding."""

    blocks: Blocks
    ids: Int32[np.ndarray, "blocks 32"]
    labels: Int32[np.ndarray, "blocks 32"]
    size: int


class _LowerBounds(NamedTuple):
    """A query's squared distance to each unvisited bounding box; `INF` for visited ones."""

    groups: Float32[np.ndarray, " groups"]
    blocks: Float32[np.ndarray, " 32"]
    """The bounds of the blocks in the current group."""


def search(
    index: NeighborIndex,
    queries: Float32[Array, "rows features"],
    labels: Int32[Array, " rows"],
    k: int,
    active_k: Int32[Array, ""],
) -> list[Array]:
    """Squared distances and ids. Only the first `active_k` columns of each are written."""
    shared = *jax.tree.leaves(index), active_k.clip(1, k)
    outputs = [jax.ShapeDtypeStruct((len(queries), k), dtype) for dtype in (float32, int32)]
    task_rows = _get_task_rows(index.blocks.size)
    return call_cpu_kernel(_search_or_scan, shared, (queries, labels), outputs, task_rows=task_rows)


def search_on_host(
    references: NeighborIndex | Float32[np.ndarray, "size features"], queries: Queries, k: int
) -> tuple[Float32[np.ndarray, "rows k"], Int32[np.ndarray, "rows k"]]:
    """`search` without labels, outside an XLA program. An array of references is scanned."""
    if isinstance(references, NeighborIndex):
        index = map(get_read_only_view, jax.tree.leaves(references))
        kernel = functools.partial(_search_or_scan, *index, np.int32(k))
        values = references.blocks.size
    else:
        rows = get_read_only_view(np.ascontiguousarray(references))
        kernel, values = functools.partial(_scan_rows, rows, k), rows.size
    queries = get_read_only_view(np.ascontiguousarray(queries))
    labels = get_read_only_view(np.full(len(queries), NO_LABEL, int32))
    squared, ids = np.empty((len(queries), k), float32), np.empty((len(queries), k), int32)

    def run_task(row_slice: slice) -> None:
        kernel(queries[row_slice], labels[row_slice], squared[row_slice], ids[row_slice])

    if len(queries) == 1:  # Skip the cost of counting threads.
        kernel(queries, labels, squared, ids)
    else:
        run_parallel_over_rows(run_task, len(queries), _get_task_rows(values), get_thread_count())
    return squared, ids


def _get_task_rows(values: int) -> tuple[int, int]:
    max_rows = TASK_ROWS if values <= MAX_CACHED_VALUES else SORTED_TASK_ROWS
    return -(-MIN_TASK_PRODUCTS // values), max_rows


def _search_or_scan(*arrays: Any) -> None:
    blocks, ids, ref_labels, block_boxes, group_boxes, size, active_k, *rows = arrays
    index, k = (blocks, ids, ref_labels, block_boxes, group_boxes, int(size)), int(active_k)
    queries, rest = rows[0], slice(SAMPLE_SIZE, None)
    order = np.arange(len(queries), dtype=int32)
    visited = _search(*index, k, order[:SAMPLE_SIZE], *rows)
    if len(queries) <= SAMPLE_SIZE:
        return
    if _is_scan_cheaper(int(size), visited / SAMPLE_SIZE, *queries[rest].shape):
        spans = cpu_scan.split_blocks(blocks, ids, ref_labels, int(size))
        _scan(spans, k, *(array[rest] for array in rows))
        return
    if blocks.size > MAX_CACHED_VALUES and len(queries) > MIN_QUERIES_TO_SORT:
        order[rest] = SAMPLE_SIZE + order_spatially(queries[rest])
    _search(*index, k, order[rest], *rows)


def _scan_rows(references: Float32[np.ndarray, "size features"], k: int, *rows: np.ndarray) -> None:
    _scan(cpu_scan.split_rows(references), k, *rows)


def _scan(spans: Iterator[cpu_scan.Span], k: int, *rows: np.ndarray) -> None:
    queries, labels, squared, nearest = rows
    buffer = cpu_scan.scan(spans, cpu_scan.LabeledRows(queries, labels), k)
    squared[:, :k], nearest[:, :k] = buffer.squared[:, :k], buffer.nearest[:, :k]


def _is_scan_cheaper(size: int, blocks_visited: float, queries: int, features: int) -> bool:
    """Estimate both in nanoseconds. A scan is faster per block, but first quantizes every row."""
    rounding = SCAN_SETUP_COST + size * (50 + 1.5 * features)
    scan = rounding + queries * size / WIDTH * (12 + 0.65 * features)
    return scan < queries * blocks_visited * (18 + 2.4 * features)


@compile_kernel
def _search(
    blocks: Blocks,
    ids: Int32[np.ndarray, "blocks 32"],
    ref_labels: Int32[np.ndarray, "blocks 32"],
    block_boxes: Boxes,
    group_boxes: Boxes,
    size: int,
    k: int,
    order: Int32[np.ndarray, " chosen"],
    queries: Queries,
    labels: Int32[np.ndarray, " rows"],
    squared: Float32[np.ndarray, "rows slots"],
    nearest: Int32[np.ndarray, "rows slots"],
) -> int:
    """Search for the queries indexed by `order`, and return the number of blocks visited."""
    # Skip the padding of the index.
    n_blocks = -(-size // WIDTH)
    n_groups = -(-n_blocks // WIDTH)
    references = _References(blocks[:n_blocks], ids[:n_blocks], ref_labels[:n_blocks], size)
    block_boxes, group_boxes = block_boxes[:n_groups], group_boxes[: -(-n_groups // WIDTH)]
    bounds = _LowerBounds(np.empty(len(group_boxes) * WIDTH, float32), np.empty(WIDTH, float32))
    best, scratch, visited = top_k.make_buffer(1, k), np.empty(WIDTH, float32), 0
    for row in order:
        best.squared[:], best.nearest[:] = INF, 0
        visited += _visit_boxes(
            references, block_boxes, group_boxes, bounds, queries, row, labels[row], scratch, best
        )
        for slot in range(uint64(k)):
            squared[row, slot], nearest[row, slot] = best.squared[0, slot], best.nearest[0, slot]
    return visited


@compile_inline
def _visit_boxes(
    references: _References,
    block_boxes: Boxes,
    group_boxes: Boxes,
    bounds: _LowerBounds,
    queries: Queries,
    row: int,
    label: int32,
    scratch: Float32[np.ndarray, " 32"],
    best: TopKBuffer,
) -> int:
    """Fill the single row of `best`, and return the number of blocks visited."""
    group_bounds, block_bounds = bounds
    scanned = 0
    for chunk in range(len(group_boxes)):
        simd.store(group_bounds, chunk * WIDTH, _bound_boxes(group_boxes, chunk, queries, row))
    group_bounds[len(block_boxes) :] = INF
    for _ in range(len(block_boxes)):
        group = _pop_nearest(group_bounds, top_k.get_radius(best, 0))
        if group < 0:
            break
        simd.store(block_bounds, 0, _bound_boxes(block_boxes, group, queries, row))
        for unused in range(len(references.blocks) - group * WIDTH, WIDTH):
            block_bounds[unused] = INF
        pending = ALL_LANES  # a bit for each block of the group
        for _ in range(WIDTH):
            radius = min(top_k.get_radius(best, 0), MAX_DISTANCE)
            within_radius = simd.compare_le(simd.load(block_bounds, 0), simd.splat(radius))
            pending = uint32(pending & within_radius)
            if not pending:
                break
            if scanned < ORDERED_BLOCKS:
                slot = _pop_nearest(block_bounds, radius)
                if slot < 0:  # only if a reference is NaN
                    break
            else:
                slot = np.int64(simd.find_lowest_bit(pending))
            pending = uint32(pending & ~(1 << slot))
            block = group * WIDTH + slot
            distances = _measure_block(references.blocks, block, queries, row)
            _insert_block(references, block, distances, label, scratch, best)
            scanned += 1
    return scanned


@compile_inline
def _measure_block(blocks: Blocks, block: int, queries: Queries, row: int) -> Vector:
    features, total = queries.shape[1], simd.splat(0)
    for feature in range(features):
        column = simd.load(blocks, (block * features + feature) * WIDTH)
        value = simd.splat(queries[uint64(row), uint64(feature)])
        total = simd.add_squared_difference(total, column, value)
    return total


@compile_inline
def _bound_boxes(boxes: Boxes, chunk: int, queries: Queries, row: int) -> Vector:
    """Squared distances to 32 boxes, rounded like those to the rows inside them."""
    features, total = queries.shape[1], simd.splat(0)
    for feature in range(features):
        low = simd.load(boxes, (2 * chunk * features + feature) * WIDTH)
        high = simd.load(boxes, ((2 * chunk + 1) * features + feature) * WIDTH)
        value = simd.splat(queries[uint64(row), uint64(feature)])
        total = simd.add_squared_difference(total, simd.clamp(value, low, high), value)
    return total


@compile_inline
def _pop_nearest(bounds: Float32[np.ndarray, " boxes"], radius: float32) -> int:
    """Remove the smallest bound and return its index, or -1 if it exceeds `radius`."""
    minimum, index = INF, 0
    for start in range(0, len(bounds), WIDTH):
        bound = simd.reduce_min(simd.load(bounds, start))
        if bound < minimum:
            minimum, index = bound, start
    if minimum > min(radius, MAX_DISTANCE):
        return -1
    index += simd.find_lowest_bit(simd.compare_le(simd.load(bounds, index), simd.splat(minimum)))
    bounds[uint64(index)] = INF
    return index


@compile_inline
def _insert_block(
    references: _References,
    block: int,
    distances: Vector,
    label: int32,
    scratch: Float32[np.ndarray, " 32"],
    best: TopKBuffer,
) -> None:
    close = simd.compare_le(distances, simd.splat(top_k.get_radius(best, 0)))
    if close:
        simd.store(scratch, 0, distances)
    while close:
        lane = simd.find_lowest_bit(close)
        close = uint32(close & (close - uint32(1)))
        candidate = references.ids[uint64(block), lane]
        if candidate < references.size and references.labels[uint64(block), lane] != label:
            top_k.insert_candidate(best, 0, scratch[lane], candidate)
