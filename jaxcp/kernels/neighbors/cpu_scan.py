"""Brute-force neighbour search on a CPU, for when bounding boxes prune little or cost too much.

Rows are quantized to int16, which multiplies twice as fast as float32. The products give a lower
bound on every distance, and exact distances are computed only within the current radius.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32
from numpy import float32, int16, int32, uint32, uint64

from jaxcp.kernels import simd
from jaxcp.kernels.neighbors import cpu_top_k as top_k
from jaxcp.kernels.neighbors.cpu_top_k import INF, TopKBuffer
from jaxcp.kernels.simd import WIDTH, Vector
from jaxcp.runtime.cpu import compile_inline, compile_kernel, get_read_only_view

MIN_QUERIES_TO_QUANTIZE = 8
QUERY_TILE = 32  # queries that reuse a block while it is in cache
SPAN_BLOCKS = 128  # with more, a query tile's bounds would not stay in cache
SPAN_VALUES = 2**21  # reference values that a thread copies at once
CENTRE_SAMPLE_SIZE = 32
SEGMENTS_PER_NEIGHBOR = 2  # more would tighten the first limit, and take longer to rank
LIMIT_BITS = 16  # leading float bits, which determine that limit to within 1%

QUANTIZED_NORM = 32_000  # Each value then fits 16 bits, and any sum of products fits 32.
SUM_ERROR = 2**-22  # per term of a float32 sum, as a fraction of the two squared norms
INF_BITS = INF.view(int32)
UNDERFLOW, OVERFLOW = float32(1e-30), float32(1e37)


class _Quantized(NamedTuple):
    """A squared distance is at least `floor_a + floor_b - 2 * step_a * step_b * dot(a, b)`."""

    pairs: Int32[np.ndarray, "rows pairs"]
    """Two int16 features per word, as multiples of `steps` from the centre."""
    steps: Float32[np.ndarray, " rows"]
    floors: Float32[np.ndarray, " rows"]
    """The squared norm, minus this row's part of the rounding error bound."""


class LabeledRows(NamedTuple):
    values: Float32[np.ndarray, "rows features"]
    labels: Int32[np.ndarray, " rows"]


class Span(NamedTuple):
    """A slice of the references, with their row indices."""

    rows: LabeledRows
    ids: Int32[np.ndarray, " rows"]


def split_rows(references: Float32[np.ndarray, "size features"]) -> Iterator[Span]:
    """Split references into spans. Each reference's label is its row index."""
    span_size = WIDTH * _count_span_blocks(references.shape[1])
    for start in range(0, len(references), span_size):
        values = references[start : start + span_size]
        ids = get_read_only_view(np.arange(start, start + len(values), dtype=int32))
        yield Span(LabeledRows(values, ids), ids)


def split_blocks(
    blocks: Float32[np.ndarray, "blocks features 32"],
    ids: Int32[np.ndarray, "blocks 32"],
    labels: Int32[np.ndarray, "blocks 32"],
    size: int,
) -> Iterator[Span]:
    """Split these fields of a `NeighborIndex` into spans."""
    span_size = WIDTH * _count_span_blocks(blocks.shape[1])
    for start in range(0, size, span_size):
        slots = slice(start, min(start + span_size, size))
        values = get_read_only_view(_unblock_rows(blocks[start // WIDTH :], slots.stop - start))
        yield Span(LabeledRows(values, labels.ravel()[slots]), ids.ravel()[slots])


def scan(spans: Iterable[Span], queries: LabeledRows, k: int) -> TopKBuffer:
    buffer = top_k.make_buffer(len(queries.values), k)
    for span in spans:
        if len(queries.values) < MIN_QUERIES_TO_QUANTIZE:
            _measure_all(span, queries, buffer)
            continue
        # The error grows with the norms, so the origin is moved to the references' median.
        sample = span.rows.values[:: len(span.ids) // CENTRE_SAMPLE_SIZE + 1]
        centre = np.sort(sample, axis=0)[len(sample) // 2]
        references = _quantize(span.rows.values, centre)
        quantized = _quantize(queries.values, centre)
        _measure_near(span, references, queries, quantized, buffer)
    return buffer


def _count_span_blocks(features: int) -> int:
    return max(1, min(SPAN_BLOCKS, SPAN_VALUES // WIDTH // features))


@compile_kernel
def _unblock_rows(
    blocks: Float32[np.ndarray, "blocks features 32"], n_rows: int
) -> Float32[np.ndarray, "rows features"]:
    rows = np.empty((n_rows, blocks.shape[1]), float32)
    for row in range(uint64(n_rows)):
        for feature in range(uint64(rows.shape[1])):
            rows[row, feature] = blocks[row // uint64(WIDTH), feature, row % uint64(WIDTH)]
    return rows


@compile_kernel
def _quantize(
    rows: Float32[np.ndarray, "rows features"], centre: Float32[np.ndarray, " features"]
) -> _Quantized:
    """Quantize `rows`, and pad them to whole blocks with infinitely distant rows."""
    n_rows, features = rows.shape
    padded, centre_row = n_rows + -n_rows % WIDTH, centre.reshape(1, -1)
    integers = np.zeros((padded, features + features % 2), int16)
    steps, floors = np.zeros(padded, float32), np.full(padded, INF)
    # Rounding moves a row by at most half a step in each feature.
    max_shift = np.sqrt(features) / 2 / QUANTIZED_NORM
    error = 2 * max_shift + max_shift**2 + (features + 16) * SUM_ERROR
    for row in range(n_rows):
        squared_length = _get_distance(rows, row, centre_row, 0) + UNDERFLOW
        is_bounded = squared_length < OVERFLOW
        steps[row] = np.sqrt(squared_length) / QUANTIZED_NORM if is_bounded else 0
        floors[row] = (1 - error) * squared_length - 2 * UNDERFLOW if is_bounded else -INF
    for row in range(uint64(n_rows)):
        per_step = float32(1) / steps[row]
        for feature in range(uint64(features if steps[row] else 0)):
            integers[row, feature] = np.rint((rows[row, feature] - centre[feature]) * per_step)
    return _Quantized(integers.view(int32), steps, floors)


@compile_kernel
def _measure_all(span: Span, queries: LabeledRows, buffer: TopKBuffer) -> None:
    for row in range(len(queries.values)):
        for slot in range(len(span.ids)):
            _measure(span, slot, queries, row, buffer)


@compile_kernel
def _measure_near(
    span: Span,
    references: _Quantized,
    queries: LabeledRows,
    quantized: _Quantized,
    buffer: TopKBuffer,
) -> None:
    slots, pairs = references.pairs.shape
    blocks = np.empty((slots // WIDTH, pairs, WIDTH), int32)
    for slot in range(uint64(slots)):
        for pair in range(uint64(pairs)):
            blocks[slot // uint64(WIDTH), pair, slot % uint64(WIDTH)] = references.pairs[slot, pair]
    # Rows that are a power of two apart would compete for the same cache sets.
    bounds = np.empty((QUERY_TILE, slots + WIDTH), float32)
    minima = np.empty(min(slots, -(-SEGMENTS_PER_NEIGHBOR * buffer.k // WIDTH) * WIDTH), float32)
    for first in range(0, len(queries.values), QUERY_TILE):
        stop = min(first + QUERY_TILE, len(queries.values))
        _fill_bounds(blocks, references, quantized, first, stop, bounds)
        for row in range(first, stop):
            lower = bounds[row - first, :slots]
            limit = _estimate_limit(lower, buffer.k, minima)
            _measure_nearest_first(span, lower, limit, queries, row, buffer)


@compile_inline
def _fill_bounds(
    blocks: Int32[np.ndarray, "blocks pairs 32"],
    references: _Quantized,
    queries: _Quantized,
    first: int,
    stop: int,
    bounds: Float32[np.ndarray, "rows slots"],
) -> None:
    """Two queries at a time fill the registers of a processor with AVX2."""
    pairs, slots = blocks.shape[1], bounds.shape[1]
    for block in range(len(blocks)):
        for row in range(first, stop, 2):
            other = min(row + 1, stop - 1)
            row_products = other_products = simd.splat(0)
            for pair in range(pairs):
                column = simd.load(blocks, (block * pairs + pair) * WIDTH)
                row_pair = queries.pairs[uint64(row), uint64(pair)]
                other_pair = queries.pairs[uint64(other), uint64(pair)]
                row_products = simd.add_pair_products(row_products, column, row_pair)
                other_products = simd.add_pair_products(other_products, column, other_pair)
            for query, products in ((row, row_products), (other, other_products)):
                bound = _compute_bound(products, references, block, queries, query)
                simd.store(bounds, (query - first) * slots + block * WIDTH, bound)


@compile_inline
def _compute_bound(
    products: Vector, references: _Quantized, block: int, queries: _Quantized, row: int
) -> Vector:
    steps = simd.load(references.steps, block * WIDTH)
    floors = simd.load(references.floors, block * WIDTH)
    query_floor = simd.splat(queries.floors[uint64(row)])
    query_step = simd.splat(float32(-2) * queries.steps[uint64(row)])
    scaled = simd.multiply(simd.to_floats(products), steps)
    return simd.add_product(simd.add(floors, query_floor), scaled, query_step)


@compile_inline
def _measure_nearest_first(
    span: Span,
    bounds: Float32[np.ndarray, " slots"],
    limit: float32,
    queries: LabeledRows,
    row: int,
    buffer: TopKBuffer,
) -> None:
    """Measure bounds up to `limit` first, so that few inserted references are later evicted."""
    for beyond_limit in (False, True):
        for start in range(0, len(bounds), WIDTH):
            lower = simd.load(bounds, start)
            radius = top_k.get_radius(buffer, row)
            radius = radius if beyond_limit else min(limit, radius)
            mask = simd.compare_le(lower, simd.splat(radius))
            if beyond_limit and mask:
                mask = uint32(mask & ~simd.compare_le(lower, simd.splat(limit)))
            while mask:
                slot = start + np.int64(simd.find_lowest_bit(mask))
                mask = uint32(mask & (mask - uint32(1)))
                if slot < len(span.ids):
                    _measure(span, slot, queries, row, buffer)
        if top_k.get_radius(buffer, row) <= limit:
            break


@compile_inline
def _measure(span: Span, slot: int, queries: LabeledRows, row: int, buffer: TopKBuffer) -> None:
    if span.rows.labels[uint64(slot)] != queries.labels[uint64(row)]:
        distance = _get_distance(span.rows.values, slot, queries.values, row)
        top_k.insert_candidate(buffer, row, distance, span.ids[uint64(slot)])


@compile_inline
def _estimate_limit(
    bounds: Float32[np.ndarray, " slots"], k: int, minima: Float32[np.ndarray, " segments"]
) -> float32:
    """A value that `k` of the `bounds` do not exceed, and few more. `minima` is scratch space."""
    for first in range(0, len(minima), WIDTH):
        lowest = simd.splat(INF)
        for start in range(first, len(bounds), len(minima)):
            lowest = simd.clamp(simd.load(bounds, start), simd.splat(0), lowest)
        simd.store(minima, first, lowest)
    # Non-negative floats order like their bits, so the search fixes one bit at a time.
    too_low = int32(0)
    for bit in range(30, 30 - LIMIT_BITS, -1):
        guess, within = int32(too_low | 1 << bit), 0
        for first in range(0, len(minima), WIDTH):
            within += simd.count_bits(simd.compare_keys_le(simd.load(minima, first), uint32(guess)))
        too_low = guess if within < k else too_low
    return int32(min(too_low + (1 << 31 - LIMIT_BITS), INF_BITS)).view(float32)


@compile_inline
def _get_distance(
    rows: Float32[np.ndarray, "rows features"],
    row: int,
    others: Float32[np.ndarray, "others features"],
    other: int,
) -> float32:
    """The squared distance. Up to 32 features are summed in order, as in the search by boxes."""
    features, sums = rows.shape[1], simd.splat(0)
    in_vectors = features // WIDTH * WIDTH if features > WIDTH else 0
    for start in range(0, in_vectors, WIDTH):
        part = simd.load(rows, row * features + start)
        sums = simd.add_squared_difference(sums, part, simd.load(others, other * features + start))
    total = simd.reduce_add(sums) if in_vectors else float32(0)
    for feature in range(uint64(in_vectors), uint64(features)):
        total = simd.add_square(total, rows[uint64(row), feature] - others[uint64(other), feature])
    return total
